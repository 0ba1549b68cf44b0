#include "common/runtime/plan.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/runtime/runtime.h"

enum { ARENA_ALIGNMENT = 256 };

const char *const lm_memory_category_names[] = {"weights",     "gradients", "optimizer",
                                                "activations", "workspace", "buffers"};

struct lm_plan_entry {
    lm_tensor *tensor;
    int64_t bytes; /* This is 0 for a tensor in an arena. */
    void *memory;
    const lm_arena *arena; /* If this is set, the tensor lies in the arena at `offset`. */
    int64_t offset;
};

static int64_t give_shape(lm_tensor *tensor, lm_dtype dtype, int64_t rows, int64_t cols) {
    assert(rows > 0 && cols > 0);
    *tensor = (lm_tensor){.dtype = dtype, .rows = rows, .cols = cols, .stride = lm_aligned(cols)};
    return rows * tensor->stride * lm_dtype_bytes(dtype);
}

static void add_entry(lm_plan *plan, lm_plan_entry entry) {
    assert(!plan->device);
    plan->entries = lm_grow(plan->entries, &plan->capacity, plan->count + 1, sizeof *plan->entries);
    plan->entries[plan->count++] = entry;
}

void lm_plan_add(lm_plan *plan, lm_tensor *tensor, lm_memory_category category, lm_dtype dtype, int64_t rows,
                 int64_t cols) {
    int64_t bytes = give_shape(tensor, dtype, rows, cols);
    add_entry(plan, (lm_plan_entry){.tensor = tensor, .bytes = bytes});
    plan->bytes[category] += bytes;
}

void lm_arena_rewind(lm_arena *arena) {
    arena->next = 0;
}

void lm_arena_add(lm_plan *plan, lm_arena *arena, lm_tensor *tensor, lm_dtype dtype, int64_t rows, int64_t cols) {
    add_entry(plan, (lm_plan_entry){.tensor = tensor, .arena = arena, .offset = arena->next});
    arena->next += lm_ceil_div(give_shape(tensor, dtype, rows, cols), ARENA_ALIGNMENT) * ARENA_ALIGNMENT;
    arena->bytes = lm_max(arena->bytes, arena->next);
}

void lm_plan_add_arena(lm_plan *plan, lm_arena *arena, lm_memory_category category) {
    if (arena->bytes > 0) lm_plan_add(plan, &arena->memory, category, LM_U8, 1, arena->bytes);
}

void lm_plan_add_transient(lm_plan *plan, lm_tensor *tensor, lm_memory_category category, lm_dtype dtype, int64_t rows,
                           int64_t cols) {
    int64_t before = plan->transient.bytes;
    lm_arena_add(plan, &plan->transient, tensor, dtype, rows, cols);
    plan->bytes[category] += plan->transient.bytes - before;
}

static int64_t unused_part_of_pages(int64_t bytes, int64_t page) {
    return page > 0 && bytes > page / 2 ? lm_ceil_div(bytes, page) * page - bytes : 0;
}

lm_need lm_plan_need(const lm_plan *plan, const lm_device *device) {
    lm_need need = {.process = lm_device_process_bytes(device, plan->compute_dtype)};
    need.total = need.process;
    for (int category = 0; category < LM_MEMORY_CATEGORIES; category++)
        need.total += need.bytes[category] = plan->bytes[category];
    need.available = device->memory_bytes + device->peak_bytes;
    need.available -= unused_part_of_pages(plan->transient.bytes, device->page_bytes);
    for (const lm_plan_entry *entry = plan->entries; entry < plan->entries + plan->count; entry++)
        need.available -= unused_part_of_pages(entry->bytes, device->page_bytes);
    need.available = lm_max(0, need.available);
    return need;
}

lm_path lm_need_text(const lm_need *need) {
    lm_path text = lm_path_of("%s (", lm_bytes_text((double)need->total).text);
    for (int category = 0; category < LM_MEMORY_CATEGORIES; category++)
        if (need->bytes[category] > 0)
            text = lm_path_of("%s%s %s, ", text.text, lm_memory_category_names[category],
                              lm_bytes_text((double)need->bytes[category]).text);
    return lm_path_of("%sprocess %s)", text.text, lm_bytes_text((double)need->process).text);
}

lm_status lm_refuse_need(const lm_need *need, const lm_device *device, const char *remedy, lm_error *err) {
    return lm_refuse(err, "a rank needs %s but has %s on %s; %s", lm_need_text(need).text,
                     lm_bytes_text((double)need->available).text, device->description, remedy);
}

lm_status lm_plan_commit(lm_plan *plan, lm_device *device, lm_error *err) {
    static const char remedy[] = "use smaller batches, shorter sequences or a smaller model";
    lm_need need = lm_plan_need(plan, device);
    if (need.total > need.available) return lm_refuse_need(&need, device, remedy, err);
    lm_arena *transient = &plan->transient;
    if (transient->bytes > 0)
        add_entry(plan, (lm_plan_entry){.tensor = &transient->memory,
                                        .bytes = give_shape(&transient->memory, LM_U8, 1, transient->bytes)});
    plan->device = device;
    for (lm_plan_entry *entry = plan->entries; entry < plan->entries + plan->count; entry++) {
        if (entry->arena) continue;
        entry->memory = entry->tensor->data = device->allocate(device, entry->bytes);
        if (!entry->memory) LM_TRY(lm_device_status(device, err));
        if (!entry->memory) return lm_fail(err, "cannot allocate %s; %s", lm_need_text(&need).text, remedy);
    }
    /* The entries go in reverse, since an arena may lie in one that was declared later. */
    for (lm_plan_entry *entry = plan->entries + plan->count; entry > plan->entries;)
        if ((--entry)->arena) entry->tensor->data = lm_element(entry->arena->memory, 0, entry->offset);
    return LM_OK;
}

void lm_plan_free(lm_plan *plan) {
    for (int64_t i = 0; i < plan->count; i++)
        if (plan->entries[i].memory)
            plan->device->release(plan->device, plan->entries[i].memory, plan->entries[i].bytes);
    free(plan->entries);
    *plan = (lm_plan){0};
}
