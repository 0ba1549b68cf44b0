#include "train/sharding/gradient_pool.h"

#include <stdlib.h>

#include "common/base/memory.h"

static lm_pool_entry *entry_of(const lm_gradient_pool *pool, const lm_parameter *p) {
    return &pool->entries[p - pool->shards->model->parameters.list];
}

bool lm_gradient_pool_projects(const lm_gradient_pool *pool, const lm_parameter *p) {
    return pool->entries && entry_of(pool, p)->projected.rows > 0;
}

/* Backward writes some gradients in every pass, and a tied embedding's at both ends of one, so no window can borrow
 * their memory. */
static bool is_pinned(const lm_model *model, const lm_parameter *p) {
    return !p->backward_may_skip || (p->role == LM_ROLE_EMBEDDING && model->config.tie_word_embeddings);
}

/* These count elements of gradients: those that last until the update, and the whole ones of projected parameters. */
typedef struct {
    int64_t kept, whole;
} gradient_sizes;

static gradient_sizes unsharded_sizes(const lm_gradient_pool *pool, const lm_parameter *p) {
    lm_region projected = entry_of(pool, p)->projected;
    if (projected.rows > 0) return (gradient_sizes){projected.rows * projected.stride, lm_extent(p)};
    return (gradient_sizes){lm_is_frozen(p) ? 0 : lm_extent(p), 0};
}

/* A projected parameter is never split, so a rank has all of it or none. */
static gradient_sizes local_sizes(const lm_gradient_pool *pool, const lm_parameter *p) {
    const lm_shards *shards = pool->shards;
    gradient_sizes sizes = unsharded_sizes(pool, p);
    if (!lm_shards_split_gradients(shards)) return sizes;
    int64_t owned = lm_owned_elements(shards, p, shards->model->device->comm->rank).count;
    return (gradient_sizes){lm_min(sizes.kept, owned), lm_min(sizes.whole, owned)};
}

static gradient_sizes unit_sizes(const lm_gradient_pool *pool, const lm_unit *unit) {
    gradient_sizes sum = {0};
    for (const lm_parameter *p = unit->first; p < unit->end; p++) {
        if (is_pinned(pool->shards->model, p)) continue;
        sum.kept += unsharded_sizes(pool, p).kept;
        sum.whole += unsharded_sizes(pool, p).whole;
    }
    return sum;
}

/* Each window takes as many units as fit. The sizes are unsharded, so that all ranks find the same windows. */
static void choose_windows(lm_gradient_pool *pool, lm_direction direction, int64_t spare) {
    const lm_parameters *parameters = &pool->shards->model->parameters;
    int units = parameters->unit_count, count = 0;
    lm_interval *windows = pool->windows[direction] = lm_alloc(units, sizeof *windows);
    int64_t unassigned = 0, borrowed = 0;
    for (int unit = 0; unit < units; unit++) {
        gradient_sizes sizes = unit_sizes(pool, &parameters->units[unit]);
        unassigned += sizes.kept;
        spare = lm_max(spare, sizes.whole);
    }
    for (int i = 0; i < units; i++) {
        int unit = direction == LM_BOTTOM_UP ? i : units - 1 - i;
        gradient_sizes sizes = unit_sizes(pool, &parameters->units[unit]);
        unassigned -= sizes.kept;
        borrowed += sizes.whole;
        if (count == 0 || borrowed > unassigned + spare) {
            windows[count++] = (lm_interval){unit, 0};
            borrowed = sizes.whole;
        }
        windows[count - 1] = (lm_interval){lm_min(windows[count - 1].first, unit), windows[count - 1].count + 1};
    }
    pool->window_count[direction] = count;
}

static int64_t keep(const lm_gradient_pool *pool, const lm_parameter *p, lm_direction direction, int64_t offset) {
    entry_of(pool, p)->kept_offset[direction] = entry_of(pool, p)->whole_offset[direction] = offset;
    return offset + local_sizes(pool, p).kept;
}

/* This sets the offsets for one direction, and returns the elements that the pool then needs. */
static int64_t lay_out(const lm_gradient_pool *pool, lm_direction direction) {
    const lm_model *model = pool->shards->model;
    const lm_parameters *parameters = &model->parameters;
    int64_t kept = 0, needed = 1;
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++)
        if (is_pinned(model, p)) kept = keep(pool, p, direction, kept);
    for (int i = 0; i < pool->window_count[direction]; i++) {
        lm_interval window = pool->windows[direction][i];
        const lm_parameter *first = parameters->units[window.first].first;
        const lm_parameter *end = parameters->units[window.first + window.count - 1].end;
        for (const lm_parameter *p = first; p < end; p++)
            if (!is_pinned(model, p)) kept = keep(pool, p, direction, kept);
        int64_t whole = kept;
        for (const lm_parameter *p = first; p < end; p++) {
            if (lm_gradient_pool_projects(pool, p)) entry_of(pool, p)->whole_offset[direction] = whole;
            whole += local_sizes(pool, p).whole;
        }
        needed = lm_max(needed, whole);
    }
    return needed;
}

void lm_gradient_pool_plan(lm_gradient_pool *pool, const lm_shards *shards, lm_plan *plan, int64_t spare_bytes) {
    const lm_parameters *parameters = &shards->model->parameters;
    lm_dtype dtype = lm_shards_gradient_dtype(shards);
    *pool = (lm_gradient_pool){shards, .entries = lm_alloc(parameters->count, sizeof(lm_pool_entry))};
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++)
        if (p->bases && p->bases->left.rows + p->bases->right.rows > 0)
            entry_of(pool, p)->projected = lm_gradient_region(p);
    int64_t elements = 0;
    for (lm_direction direction = 0; direction < LM_DIRECTIONS; direction++) {
        choose_windows(pool, direction, spare_bytes / lm_dtype_bytes(dtype));
        elements = lm_max(elements, lay_out(pool, direction));
    }
    lm_arena_add(plan, &pool->arena, &pool->memory, dtype, 1, elements);
    for (int unit = 0; unit < parameters->unit_count && !lm_shards_reuse_gradient_buffers(shards); unit++) {
        lm_arena_rewind(&pool->arena);
        lm_arena_add(plan, &pool->arena, &parameters->units[unit].gradients, dtype, 1, elements);
    }
    lm_plan_add_arena(plan, &pool->arena, LM_MEMORY_GRADIENTS);
}

void lm_gradient_pool_free(lm_gradient_pool *pool) {
    free(pool->entries);
    for (lm_direction direction = 0; direction < LM_DIRECTIONS; direction++)
        free(pool->windows[direction]);
    *pool = (lm_gradient_pool){0};
}

void lm_gradient_pool_assign(const lm_gradient_pool *pool) {
    if (!pool->entries) return;
    const lm_parameters *parameters = &pool->shards->model->parameters;
    for (lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++) {
        const lm_pool_entry *entry = entry_of(pool, p);
        gradient_sizes sizes = local_sizes(pool, p);
        bool is_whole = sizes.whole > 0 && !p->bases;
        int64_t offset = (is_whole ? entry->whole_offset : entry->kept_offset)[pool->direction];
        if (!lm_shards_reuse_gradient_buffers(pool->shards))
            p->gradient_offset = offset;
        else if (pool->memory.data && sizes.kept > 0)
            lm_local_shard_of(pool->shards, p)->gradient =
                lm_cols(pool->memory, offset, is_whole ? sizes.whole : sizes.kept);
    }
}

lm_tensor lm_gradient_pool_projected(const lm_gradient_pool *pool, const lm_parameter *p) {
    lm_region region = entry_of(pool, p)->projected;
    region.offset = entry_of(pool, p)->kept_offset[pool->direction];
    return lm_view(pool->memory, region);
}
