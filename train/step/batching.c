#include "train/step/batching.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"

enum { ARENA_ALIGNMENT = 256 };

int64_t lm_arena_bytes(lm_tensor t) {
    return lm_ceil_div(t.rows * t.stride * lm_dtype_bytes(t.dtype), ARENA_ALIGNMENT) * ARENA_ALIGNMENT;
}

static lm_recorded_buffer *used_buffer(const lm_recorder *r, int64_t i) {
    return &r->buffers[r->used_buffers[i]];
}

static void require_memory(lm_recorder *r, lm_recorded_buffer *buffer) {
    if (!buffer->usage.needs_memory) r->needed_bytes += lm_arena_bytes(buffer->handle);
    buffer->usage.needs_memory = true;
}

/* A bf16 buffer is used in place unless an operation needs fp32, or a call would read what an earlier one has rounded.
 * Either way the stored result is the fp32 one, rounded once. */
static void add_uses(lm_recorder *r, const lm_tensor_use *uses, int count) {
    for (const lm_tensor_use *use = uses; use < uses + count; use++) {
        lm_recorded_buffer *buffer = &r->buffers[use->buffer];
        if (!buffer->usage.is_used) {
            r->used_buffers = lm_grow(r->used_buffers, &r->used_capacity, r->used_count + 1, sizeof(int));
            r->used_buffers[r->used_count++] = use->buffer;
            buffer->usage.is_used = true;
        }
        bool needs_fp32 = !use->works_in_place || (use->reads && buffer->usage.holds_rounded_values);
        if (buffer->is_scratch || (lm_buffer_is_widened(buffer) && needs_fp32)) require_memory(r, buffer);
    }
    for (const lm_tensor_use *use = uses; use < uses + count; use++) {
        lm_recorded_buffer *buffer = &r->buffers[use->buffer];
        if (!use->writes) continue;
        buffer->was_written = buffer->usage.is_written = true;
        buffer->usage.holds_rounded_values = !use->writes_zeros;
    }
}

/* A probe reads its tensor wherever the other calls have put it. */
static void add_call(lm_recorder *r, const lm_recorded_call *call) {
    if (call->kind != LM_CALL_PROBE) add_uses(r, call->uses, call->use_count);
}

/* Other modules reuse the arena, so scratch that this module has not written holds their data. Only a formula says
 * exactly whether it reads a tensor that it writes: a matmul with a beta of 0, for one, does not. */
static bool reads_unwritten_scratch(const lm_recorder *r, const lm_recorded_call *call) {
    for (const lm_tensor_use *use = call->uses; use < call->uses + call->use_count; use++) {
        const lm_recorded_buffer *buffer = &r->buffers[use->buffer];
        bool surely_reads = use->reads && (!use->writes || call->kind == LM_CALL_FORMULA);
        if (surely_reads && buffer->is_scratch && !buffer->usage.is_written) return true;
    }
    return false;
}

void lm_batching_add_last_call(lm_recorder *r) {
    const lm_recorded_call *call = &r->calls[r->call_count - 1];
    if (!r->device.failure && reads_unwritten_scratch(r, call))
        r->device.failure = "the optimizer reads scratch that the same call of refresh, precondition or update has not "
                            "written; write it first, or declare it as state";
    add_call(r, call);
}

/* This turns a handle into the real tensor: in the arena if its buffer has memory there, and else where it
 * is stored. */
static lm_tensor resolve(const lm_recorder *r, lm_tensor t) {
    const lm_recorded_buffer *buffer = &r->buffers[lm_buffer_index(t)];
    int64_t offset = lm_handle_offset(t);
    if (buffer == r->buffers) return t;
    if (!buffer->usage.memory && lm_buffer_is_widened(buffer)) {
        t.dtype = buffer->stored.dtype;
        offset = offset / lm_dtype_bytes(LM_F32) * lm_dtype_bytes(t.dtype);
    }
    char *base = buffer->usage.memory ? buffer->usage.memory : buffer->stored.data;
    t.data = base ? base + offset : NULL;
    return t;
}

static void resolve_call(const lm_recorder *r, lm_recorded_call *call) {
    for (const lm_tensor_use *use = call->uses; use < call->uses + call->use_count; use++) {
        lm_tensor *tensor = (lm_tensor *)((char *)call + use->tensor_offset), real = resolve(r, *tensor);
        if (real.dtype != LM_F32 && use->rounding_offset > 0)
            *(lm_rounding *)((char *)call + use->rounding_offset) = r->buffers[use->buffer].rounding;
        *tensor = real;
    }
}

static void *reserve_jobs(lm_recorder *r, int64_t bytes) {
    return r->jobs = lm_grow(r->jobs, &r->jobs_capacity, bytes, 1);
}

static bool can_run(lm_recorder *r) {
    if (r->is_dry_run) return false;
    if (!r->target->failure) r->target->failure = r->device.failure;
    return !r->target->failure;
}

/* The plan covers what a dry run has shown. A method that asks for more on a rare branch gets it from the device. */
static void give_memory(lm_recorder *r, lm_recorded_buffer *buffer) {
    int64_t bytes = lm_arena_bytes(buffer->handle);
    if (r->assigned_bytes + bytes <= r->arena.cols) {
        buffer->usage.memory = lm_element(r->arena, 0, r->assigned_bytes);
        r->assigned_bytes += bytes;
        return;
    }
    if (!r->has_overflowed)
        lm_log("the optimizer needs an fp32 copy that its first two steps do not, so the plan lacks it and it is "
               "allocated for each use; update a bf16 tensor and use it in one formula");
    r->has_overflowed = true;
    buffer->usage.memory = r->target->allocate(r->target, bytes);
    buffer->usage.owns_memory = buffer->usage.memory != NULL;
    if (!buffer->usage.memory && !r->target->failure)
        r->target->failure = "the optimizer's step ran out of memory for an fp32 copy; lower --batch_size";
}

static void assign_and_load_buffers(lm_recorder *r) {
    lm_formula *loads = reserve_jobs(r, r->used_count * (int64_t)sizeof *loads);
    int64_t count = 0;
    for (int64_t i = 0; i < r->used_count; i++) {
        lm_recorded_buffer *buffer = used_buffer(r, i);
        if (!buffer->usage.needs_memory || buffer->usage.memory) continue;
        give_memory(r, buffer);
        if (!buffer->is_scratch)
            loads[count++] = lm_copy_formula(resolve(r, buffer->handle), buffer->stored, (lm_rounding){0});
    }
    if (count > 0 && can_run(r)) r->target->compute(r->target, loads, count);
}

static void store_copies(lm_recorder *r) {
    lm_formula *stores = reserve_jobs(r, r->used_count * (int64_t)sizeof *stores);
    int64_t count = 0;
    for (int64_t i = 0; i < r->used_count; i++) {
        const lm_recorded_buffer *buffer = used_buffer(r, i);
        if (buffer->usage.memory && buffer->usage.is_written && !buffer->is_scratch)
            stores[count++] = lm_copy_formula(buffer->stored, resolve(r, buffer->handle), buffer->rounding);
    }
    if (count > 0) r->target->compute(r->target, stores, count);
}

/* Calls that agree in all but `index` form one list of jobs. */
typedef struct {
    int level, kind, variant, index;
} launch_key;

static int compare_keys(const void *first, const void *second) {
    const launch_key *a = first, *b = second;
    if (a->level != b->level) return b->level - a->level;
    if (a->kind != b->kind) return a->kind - b->kind;
    return a->variant != b->variant ? a->variant - b->variant : a->index - b->index;
}

static bool share_a_launch(launch_key a, launch_key b) {
    return a.level == b.level && a.kind == b.kind && a.variant == b.variant;
}

/* Calls of one kind and level share a list only if their variants are equal too. */
static int variant_of(const lm_recorder *r, int index) {
    const lm_recorded_call *call = &r->calls[index];
    bool runs_alone = r->splits_matmuls || (r->ranks_differ && !call->is_own_work);
    if (call->kind == LM_CALL_MATMUL) return runs_alone ? 1 + index : 0;
    return call->kind == LM_CALL_ADAM_8BIT ? (int)call->job.adam_8bit.block : 0;
}

/* A call's level is the length of the longest chain of later calls that must follow it, so the calls of one level are
 * independent. Counting from the end lines up the last calls of all modules, which tend to be alike. A probe
 * lengthens no chain: it opens the level of the next call that writes its tensor, or else runs last. */
static launch_key *order_calls(const lm_recorder *r, int64_t count) {
    launch_key *keys = lm_alloc(count, sizeof *keys);
    for (int64_t i = 0; i < r->used_count; i++)
        used_buffer(r, i)->usage.read_level = used_buffer(r, i)->usage.write_level = 0;
    for (int i = (int)count - 1; i >= 0; i--) {
        const lm_recorded_call *call = &r->calls[i];
        const lm_tensor_use *end = call->uses + call->use_count;
        if (call->kind == LM_CALL_PROBE) {
            keys[i] = (launch_key){r->buffers[call->uses->buffer].usage.write_level, LM_CALL_PROBE, 0, i};
            continue;
        }
        int level = 1;
        for (const lm_tensor_use *use = call->uses; use < end; use++) {
            const lm_buffer_usage *later = &r->buffers[use->buffer].usage;
            level = (int)lm_max(level, 1 + lm_max(later->write_level, use->writes ? later->read_level : 0));
        }
        for (const lm_tensor_use *use = call->uses; use < end; use++) {
            lm_buffer_usage *usage = &r->buffers[use->buffer].usage;
            int *highest = use->writes ? &usage->write_level : &usage->read_level;
            *highest = (int)lm_max(*highest, level);
        }
        keys[i] = (launch_key){level, (int)call->kind, variant_of(r, i), i};
    }
    qsort(keys, (size_t)count, sizeof *keys, compare_keys);
    return keys;
}

static void launch(const lm_recorder *r, lm_call_kind kind, const void *jobs, int64_t count) {
    lm_device *device = r->target;
    switch (kind) {
    case LM_CALL_FILL: device->multi_fill(device, jobs, count); break;
    case LM_CALL_FORMULA: device->compute(device, jobs, count); break;
    case LM_CALL_PROBE:
    case LM_CALL_SUMMARY: device->multi_summarize(device, jobs, count); break;
    case LM_CALL_SUM: device->add_sums(device, jobs, count); break;
    case LM_CALL_GATHER: device->gather(device, jobs, count); break;
    case LM_CALL_SCATTER_ADD: device->scatter_add(device, jobs, count); break;
    case LM_CALL_MATMUL: device->batched_matmul(device, jobs, count); break;
    case LM_CALL_SVD: device->singular_vectors(device, jobs, count, r->linalg_workspace); break;
    case LM_CALL_EIGH: device->eigh(device, jobs, count, r->linalg_workspace); break;
    case LM_CALL_QR:
        for (int64_t i = 0; i < count; i++)
            device->qr(device, (const lm_qr_job *)jobs + i, r->linalg_workspace);
        break;
    case LM_CALL_BATCHED_QR: device->batched_qr(device, jobs, count, r->linalg_workspace); break;
    case LM_CALL_ADAM: device->adam(device, jobs, count); break;
    case LM_CALL_ADAM_8BIT: device->adam_8bit(device, jobs, count); break;
    }
}

/* This runs the first `count` calls, and takes them off the list. */
static void run_calls(lm_recorder *r, int64_t count) {
    if (can_run(r)) assign_and_load_buffers(r);
    if (count == 0) return;
    launch_key *keys = order_calls(r, count);
    for (int64_t first = 0, end = 0; first < count && can_run(r); first = end) {
        while (end < count && share_a_launch(keys[first], keys[end]))
            end++;
        int64_t job_bytes = r->calls[keys[first].index].job_bytes;
        char *jobs = reserve_jobs(r, (end - first) * job_bytes);
        for (int64_t i = first; i < end; i++) {
            lm_recorded_call *call = &r->calls[keys[i].index];
            resolve_call(r, call);
            memcpy(jobs + (i - first) * job_bytes, &call->job, (size_t)job_bytes);
        }
        launch(r, (lm_call_kind)keys[first].kind, jobs, end - first);
    }
    free(keys);
    r->call_count -= count;
    memmove(r->calls, r->calls + count, (size_t)r->call_count * sizeof *r->calls);
}

static void forget_buffers_from(lm_recorder *r, int64_t first) {
    while (r->used_count > first) {
        lm_recorded_buffer *buffer = used_buffer(r, --r->used_count);
        if (buffer->usage.owns_memory)
            r->target->release(r->target, buffer->usage.memory, lm_arena_bytes(buffer->handle));
        buffer->usage = (lm_buffer_usage){0};
    }
}

static void run_batch(lm_recorder *r, int64_t calls) {
    run_calls(r, calls);
    if (can_run(r)) store_copies(r);
    forget_buffers_from(r, 0);
    r->calls_before_module = r->used_before_module = r->needed_bytes = r->assigned_bytes = 0;
    r->has_started = false;
}

/* This closes the batch before the present module, whose calls then open the next batch. */
static void run_earlier_modules(lm_recorder *r) {
    if (r->calls_before_module == 0) return;
    forget_buffers_from(r, r->used_before_module);
    run_batch(r, r->calls_before_module);
    for (const lm_recorded_call *call = r->calls; call < r->calls + r->call_count; call++)
        add_call(r, call);
}

void lm_batching_run(lm_recorder *r) {
    for (int64_t i = 0; i < r->used_count; i++)
        if (lm_buffer_is_widened(used_buffer(r, i)) && used_buffer(r, i)->usage.holds_rounded_values)
            require_memory(r, used_buffer(r, i));
    run_calls(r, r->call_count);
    r->has_started = true;
}

lm_tensor lm_batching_run_for_host(lm_recorder *r, lm_tensor handle, bool writes) {
    run_earlier_modules(r);
    add_uses(r, &(lm_tensor_use){.buffer = lm_buffer_index(handle), .reads = !writes, .writes = writes}, 1);
    lm_batching_run(r);
    return can_run(r) ? resolve(r, handle) : (lm_tensor){0};
}

/* A CPU runs a list of SVDs or eigendecompositions side by side, one on each thread. */
static bool module_gains_from_lists(const lm_recorder *r) {
    for (const lm_recorded_call *call = r->calls + r->calls_before_module; call < r->calls + r->call_count; call++)
        if (call->kind == LM_CALL_SVD || call->kind == LM_CALL_EIGH) return true;
    return false;
}

void lm_batching_end_module(lm_recorder *r) {
    r->is_own_work = false;
    if (r->keeps_batch_open || (r->call_count == r->calls_before_module && !r->has_started)) return;
    if (r->needed_bytes > r->arena.cols) run_earlier_modules(r);
    if (r->has_started || (r->prefers_cache && !module_gains_from_lists(r))) lm_batching_flush(r);
    r->calls_before_module = r->call_count;
    r->used_before_module = r->used_count;
}

void lm_batching_flush(lm_recorder *r) {
    run_batch(r, r->call_count);
}

int64_t lm_batching_discard_module(lm_recorder *r) {
    int64_t copy_bytes = 0;
    for (int64_t i = 0; i < r->used_count; i++)
        if (used_buffer(r, i)->usage.needs_memory && !used_buffer(r, i)->is_scratch)
            copy_bytes += lm_arena_bytes(used_buffer(r, i)->handle);
    r->call_count = 0;
    lm_batching_flush(r);
    return copy_bytes;
}

lm_tensor lm_batching_expose(lm_recorder *r, lm_tensor handle) {
    lm_recorded_buffer *buffer = &r->buffers[lm_buffer_index(handle)];
    assert(!buffer->is_scratch && "only a weight, a gradient or a state can be shared");
    buffer->was_written = true;
    if (r->keeps_batch_open) {
        add_uses(r, &(lm_tensor_use){.buffer = lm_buffer_index(handle), .writes = true}, 1);
        if (can_run(r) && buffer->usage.needs_memory && !buffer->usage.memory) assign_and_load_buffers(r);
    }
    return resolve(r, handle);
}
