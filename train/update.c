#include "train/update.h"

#include <math.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/model/totals.h"
#include "train/run/skipping.h"

/* What an update did, over all ranks. */
typedef struct {
    int64_t tokens;
    double flops;
    const lm_parameter *first_bad_gradient;
} work;

void lm_update_prefetch(lm_run *run) {
    lm_feed_prefetch(&run->feed, &run->loader, run->counts.sequences_seen, run->options.total_batch_size);
}

/* Fills in the update's loss and gradient norm. Per-layer steps are taken on the way. */
static lm_status run_passes(lm_run *run, lm_step *step, lm_update_metrics *update, work *done, lm_error *err) {
    int64_t rows = run->options.total_batch_size;
    double scale = lm_loss_scale_factor(&run->loss_scale);
    lm_global_batch global = run->feed.global;
    LM_TRY(lm_agree(run->comm, lm_feed_status(&run->feed, err), err));
    if (step->refreshes && run->model.storage.per_layer) lm_watchdog_allow_slow_work();
    lm_status status = lm_parallel_run_passes(&run->parallel, &run->feed, step, scale, err);
    if (update->update_step < run->last_update)
        lm_feed_prefetch(&run->feed, &run->loader, run->counts.sequences_seen + rows, rows);

    lm_pass_totals totals;
    LM_TRY(lm_pass_take_totals(&run->pass, &totals, err));
    update->loss = totals.loss / (double)lm_max(1, global.targets);
    update->gradnorm = sqrt(totals.gradient_squares) / scale;
    *done = (work){global.tokens, totals.flops, totals.first_bad_gradient};
    return lm_agree(run->comm, status, err);
}

static void take_step(lm_run *run, lm_step *step, lm_update_metrics *update) {
    lm_optimizer *optimizer = &run->optimizer;
    double scale = lm_loss_scale_factor(&run->loss_scale);
    if (step->refreshes) lm_watchdog_allow_slow_work();
    if (!run->model.storage.per_layer)
        lm_optimizer_step(optimizer, step, lm_all_units(&run->model),
                          lm_optimizer_gradient_scale(optimizer, update->gradnorm, scale));
    lm_optimizer_end(optimizer, step);
    if (step->refreshes) update->refresh_seconds = step->refresh_seconds;
    lm_loss_scale_advance(&run->loss_scale, &run->options.loss_scale);
    run->counts.consecutive_bad_steps = 0;
}

static void measure(const lm_run *run, lm_update_metrics *update, work done, double seconds) {
    const lm_device *device = &run->device;
    double peak = device->peak_flops;
    lm_comm_all_reduce(run->comm, &peak, 1, LM_F64, LM_REDUCE_MIN); /* the slowest card sets the pace */
    update->throughput_tokens = (double)done.tokens / seconds;
    update->mfu = peak > 0 ? done.flops / seconds / (peak * run->comm->world_size) : NAN;
    update->max_memory = device->peak_bytes > 0 ? device->peak_bytes : lm_peak_resident_bytes();
    lm_comm_all_reduce(run->comm, &update->max_memory, 1, LM_I64, LM_REDUCE_MAX);
}

lm_status lm_update(lm_run *run, lm_update_metrics *update, lm_error *err) {
    lm_progress_counts *counts = &run->counts;

    double started = lm_now();
    work done;
    lm_watchdog_enter("update", counts->step + 1);
    lm_step step = lm_optimizer_begin(&run->optimizer, counts->step + 1);
    *update = (lm_update_metrics){
        .update_step = step.update, .lr = step.lr, .loss_scale = run->loss_scale.scale, .refresh_seconds = NAN};
    update->gradnorm_is_projected = run->model.bases && !step.refreshes;
    LM_TRY(run_passes(run, &step, update, &done, err));
    /* Every rank has the same loss and norm, and so takes the same way. */
    if (isfinite(update->loss) && isfinite(update->gradnorm))
        take_step(run, &step, update);
    else
        LM_TRY(lm_skip_update(run, update, done.first_bad_gradient, err));
    update->cycles = lm_cycles_after_update(&run->cycles, &step);
    lm_parallel_publish_weights(&run->parallel, update->cycles.merged || run->model.dense_gradients);
    update->bytes_sent = lm_parallel_bytes_just_sent(&run->parallel, &step);

    counts->step++;
    counts->sequences_seen += run->options.total_batch_size;
    counts->tokens_seen += done.tokens;
    update->tokens_seen = counts->tokens_seen;
    update->skipped_updates = counts->skipped_steps;
    measure(run, update, done, fmax(lm_now() - started, 1e-9));
    return LM_OK;
}
