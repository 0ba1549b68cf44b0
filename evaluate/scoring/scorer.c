#include "evaluate/scoring/scorer.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/data/division.h"
#include "common/model/scoring.h"

int32_t *lm_eval_requests_add(lm_eval_requests *requests, lm_eval_request request) {
    assert(request.scored > 0 && request.scored <= request.positions);
    int32_t *ids = lm_ids_reserve(&requests->ids, request.positions + 1);
    request.first = requests->ids.count;
    requests->ids.count += request.positions + 1;
    requests->items = lm_grow(requests->items, &requests->capacity, requests->count + 1, sizeof *requests->items);
    requests->items[requests->count++] = request;
    requests->positions += request.positions;
    requests->targets += request.scored;
    requests->max_seqlen = lm_max(requests->max_seqlen, request.positions);
    return ids;
}

void lm_eval_requests_clear(lm_eval_requests *requests) {
    requests->ids.count = requests->count = requests->positions = requests->targets = requests->max_seqlen = 0;
}

void lm_eval_requests_free(lm_eval_requests *requests) {
    free(requests->ids.data);
    free(requests->items);
    *requests = (lm_eval_requests){0};
}

/* A round has the size that it has in lm-train's evaluation, which gives the same micro-batches, and so the same
 * rounding. All of a round's losses are in memory at once, which is the reason for an upper bound. */
enum { MAX_ROUND_POSITIONS = 1 << 26 };

lm_status lm_scorer_open(lm_scorer *scorer, lm_loading *loading, lm_workload work, int64_t batch_positions,
                         lm_error *err) {
    const lm_device *device = &loading->device;
    int64_t capacity = batch_positions == LM_UNSET ? device->micro_batch_tokens : batch_positions;
    capacity = lm_max(capacity, work.max_seqlen);
    LM_TRY(lm_loader_check_capacity(capacity, work.max_seqlen, err));
    LM_TRY(lm_model_config_check_length(&loading->source.config, work.max_seqlen, "--max_length", err));
    capacity = lm_min(capacity, work.positions);
    *scorer = (lm_scorer){
        .model_name = loading->source.folder.text,
        .work = work,
        .capacity = capacity,
        .round_requests = lm_min(LM_MICRO_BATCHES_A_ROUND * (capacity / work.max_seqlen) * device->comm->world_size,
                                 MAX_ROUND_POSITIONS / work.max_seqlen),
        .batch = lm_batch_alloc(capacity),
        .host_rows = lm_alloc(capacity, sizeof(int32_t)),
        .host_losses = lm_alloc(capacity, sizeof(float)),
    };
    scorer->model = &loading->model;
    lm_model_plan_activations(scorer->model, &loading->plan, capacity, work.max_seqlen, LM_RECOMPUTE_NOTHING);
    lm_plan_add(&loading->plan, &scorer->scored_rows, LM_MEMORY_ACTIVATIONS, LM_I32, 1, capacity);
    LM_TRY(lm_loading_commit(loading, work.max_seqlen, err));
    scorer->started = lm_now();
    return LM_OK;
}

void lm_scorer_close(lm_scorer *scorer) {
    lm_batch_free_arrays(&scorer->batch);
    free(scorer->host_rows);
    free(scorer->host_losses);
    free(scorer->losses);
    *scorer = (lm_scorer){0};
}

/* The batch's targets are only the scored ones, without gaps. The result is their new count. */
static int64_t append(lm_scorer *scorer, const lm_eval_request *request, const int32_t *ids, int64_t targets) {
    lm_batch *batch = &scorer->batch;
    ids += request->first;
    for (int32_t i = 0; i < request->positions; i++, batch->count++) {
        batch->tokens[batch->count] = ids[i];
        batch->positions[batch->count] = i;
        if (i < request->positions - request->scored) continue;
        scorer->host_rows[targets] = (int32_t)batch->count;
        batch->targets[targets++] = ids[i + 1];
    }
    batch->cu_seqlens[++batch->sequences] = (int32_t)batch->count;
    return targets;
}

/* This fills host_losses[targets]. */
static void score_batch(lm_scorer *scorer, int64_t targets) {
    lm_model *model = scorer->model;
    lm_device *device = model->device;
    lm_tensor hidden = lm_forward(model, &scorer->batch, LM_EVAL);
    if (targets < hidden.rows) {
        lm_tensor rows = lm_cols(scorer->scored_rows, 0, targets), picked = lm_rows(model->branch, 0, targets);
        device->upload(device, rows, scorer->host_rows);
        device->embed(device, picked, hidden, rows);
        hidden = picked;
    }
    device->download(device, scorer->host_losses, lm_head_losses(&model->pass, &model->head, hidden));
}

static void show_progress(const lm_scorer *scorer, double positions_done) {
    double done = positions_done / (double)scorer->work.positions, elapsed = lm_now() - scorer->started;
    if (elapsed > 1)
        lm_progress(done, "scoring, %.0f%%, %s left", 100 * done, lm_duration_text(elapsed / done - elapsed).text);
}

/* Request i has losses[offsets[i]] and on. */
static void score_own_requests(lm_scorer *scorer, const lm_eval_request *requests, int64_t count, const int32_t *ids,
                               const int64_t *offsets) {
    const lm_comm *comm = scorer->model->device->comm;
    lm_division division;
    lm_division_open(
        &division, (lm_division_spec){count, scorer->work.max_seqlen, scorer->capacity, comm->rank, comm->world_size});
    int64_t positions = 0;
    for (int64_t i = 0; i < count; i++)
        positions += division.sizes[i] = requests[i].positions;
    lm_divide(&division, count);
    for (int64_t index = 0; index < division.micro_batches; index++) {
        const int32_t *first = division.sequences + division.starts[index],
                      *end = division.sequences + division.starts[index + 1];
        int64_t targets = 0;
        scorer->batch.count = scorer->batch.sequences = 0;
        for (const int32_t *i = first; i < end; i++)
            targets = append(scorer, &requests[*i], ids, targets);
        if (targets > 0) score_batch(scorer, targets);
        const float *loss = scorer->host_losses;
        for (const int32_t *i = first; i < end; i++)
            for (int64_t at = offsets[*i]; at < offsets[*i + 1]; at++)
                scorer->losses[at] = *loss++;
        show_progress(scorer, (double)scorer->positions_done +
                                  (double)(positions * (index + 1)) / (double)division.micro_batches);
    }
    scorer->positions_done += positions;
    lm_division_close(&division);
}

lm_status lm_scorer_run(const double **losses, lm_scorer *scorer, const lm_eval_request *requests, int64_t count,
                        const int32_t *ids, lm_error *err) {
    const lm_device *device = scorer->model->device;
    int64_t *offsets = lm_alloc(count + 1, sizeof *offsets);
    for (int64_t i = 0; i < count; i++)
        offsets[i + 1] = offsets[i] + requests[i].scored;
    int64_t targets = offsets[count];
    *losses = scorer->losses = lm_grow(scorer->losses, &scorer->loss_capacity, targets, sizeof *scorer->losses);
    memset(scorer->losses, 0, (size_t)targets * sizeof *scorer->losses);
    score_own_requests(scorer, requests, count, ids, offsets);
    free(offsets);
    LM_TRY(lm_device_status(device, err));

    /* All ranks but one add a zero, so the sum is exact. */
    lm_comm_all_reduce(device->comm, scorer->losses, targets, LM_F64, LM_REDUCE_SUM);
    for (int64_t i = 0; i < targets; i++)
        if (!isfinite(scorer->losses[i]))
            return lm_fail(err,
                           "%s: the loss is not finite, so the model has diverged; use an earlier checkpoint, or "
                           "train with a lower learning rate",
                           scorer->model_name);
    return LM_OK;
}
