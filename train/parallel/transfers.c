/* An owner's parameters travel in place in the unit's buffer. On a ring, copying each from its owner moves as many
 * bytes as an all-gather of the unit, and summing each for its owner as many as a reduce-scatter. */
#include "train/parallel/internal.h"

static bool travels(const lm_model *model, const lm_parameter *p, lm_cargo cargo) {
    return cargo == LM_GRADIENTS ? lm_model_needs_gradient(model, p) : cargo == LM_ALL_WEIGHTS || !p->frozen;
}

static lm_collective_kind kind_of(const lm_model *model, lm_cargo cargo) {
    if (cargo != LM_GRADIENTS) return LM_BROADCAST;
    return model->storage.sharding == LM_SHARD_NONE ? LM_ALL_REDUCE : LM_REDUCE;
}

lm_transfer_list lm_list_transfers(lm_parallel *parallel, int unit, lm_cargo cargo) {
    const lm_model *model = parallel->model;
    const lm_unit *parameters = &model->parameters.units[unit];
    lm_tensor buffer = (cargo == LM_GRADIENTS ? model->gradients : model->weights)[unit];
    lm_collective_kind kind = kind_of(model, cargo);
    lm_collective *list = parallel->transfers;
    int64_t count = 0, end = -1, elements = 0;
    for (const lm_parameter *p = parameters->first; p < parameters->end; p++) {
        if (!travels(model, p, cargo)) continue;
        lm_interval ranks = lm_owning_ranks(&model->owners, &model->parameters, p);
        for (int root = (int)ranks.first; root < ranks.first + ranks.count; root++) {
            lm_interval span = (cargo == LM_GRADIENTS ? lm_held_gradient_elements : lm_held_elements)(model, p, root);
            if (span.count == 0) continue;
            elements += span.count;
            if (span.first == end && list[count - 1].root == root) {
                int64_t before = list[--count].x.cols;
                span = (lm_interval){span.first - before, span.count + before};
            }
            /* While a run is only planned, the buffer has no memory to point into. */
            lm_tensor x = buffer.data ? lm_cols(buffer, span.first, span.count) : (lm_tensor){.cols = span.count};
            list[count++] = (lm_collective){kind, root, x};
            end = span.first + span.count;
        }
    }
    return (lm_transfer_list){list, count, elements * lm_dtype_bytes(buffer.dtype) * (kind == LM_ALL_REDUCE ? 2 : 1)};
}

int64_t lm_start_transfers(lm_parallel *parallel, int unit, lm_cargo cargo) {
    lm_device *device = parallel->model->device;
    lm_transfer_list list = lm_list_transfers(parallel, unit, cargo);
    parallel->payload += list.payload;
    return device->start_collectives(device, list.first, list.count);
}

static int64_t sent_by_a_rank(const lm_parallel *parallel, int64_t payload) {
    int ranks = parallel->model->device->comm->world_size;
    return payload - payload / ranks;
}

int64_t lm_parallel_bytes_just_sent(const lm_parallel *parallel, const lm_step *step) {
    return sent_by_a_rank(parallel, parallel->payload + step->shared_bytes);
}

/* Under full sharding a pass gathers each block twice, but for the last, which stays beside the head. */
static int64_t unit_payload(lm_parallel *parallel, int unit, int64_t micro_batches) {
    const lm_model *model = parallel->model;
    int64_t gradients = lm_list_transfers(parallel, unit, LM_GRADIENTS).payload;
    if (model->storage.sharding == LM_SHARD_NONE) return gradients;
    bool all = model->storage.sharding == LM_SHARD_FULL || model->dense_gradients;
    int64_t weights = lm_list_transfers(parallel, unit, all ? LM_ALL_WEIGHTS : LM_TRAINED_WEIGHTS).payload;
    if (model->storage.sharding == LM_SHARD_OPTIMIZER) return gradients + weights;
    return micro_batches * (gradients + weights * (unit > 0 && unit < model->config.num_hidden_layers ? 2 : 1));
}

int64_t lm_parallel_bytes_sent(lm_parallel *parallel, int64_t micro_batches, bool refreshing) {
    lm_model *model = parallel->model;
    bool was_dense = model->dense_gradients;
    int64_t payload = parallel->optimizer->shared_bytes;
    lm_model_expect_refresh(model, refreshing);
    for (int unit = 0; unit < model->parameters.unit_count; unit++)
        payload += unit_payload(parallel, unit, micro_batches);
    model->dense_gradients = was_dense;
    return sent_by_a_rank(parallel, payload);
}
