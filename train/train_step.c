#include "train/train_step.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/log.h"
#include "train/parallel/windows.h"

/* These are a step's totals over all ranks. */
typedef struct {
    int64_t tokens;
    double flops;
    const lm_parameter *first_bad_gradient;
} step_totals;

void lm_train_step_prefetch(const lm_trainer *trainer, lm_train_data *data, int steps_ahead) {
    lm_feed *feed = &data->feed;
    int64_t sequences = trainer->options->total_batch_size;
    int64_t first = trainer->counts.sequences_seen + steps_ahead * sequences;
    feed->loader = &data->loader;
    feed->status = lm_loader_select(feed->loader, &feed->global, first, sequences, &feed->error);
    if (!feed->status) feed->status = lm_loader_read(feed->loader, &feed->first, 0, &feed->error);
}

/* Dynamic loss scaling keeps small gradients from underflowing in fp16. The backward pass runs on this multiple of the
 * loss, which is halved after a step that overflows, and doubled after a window of steps that do not. */
static double loss_scale_of(const lm_trainer *trainer) {
    return trainer->loss_scale.scale > 0 ? trainer->loss_scale.scale : 1;
}

static void multiply_loss_scale(lm_loss_scale *state, double factor) {
    state->scale = fmax(1, fmin(LM_HIGHEST_LOSS_SCALE, factor * state->scale));
    state->clean_steps = 0;
}

/* Early projection and GoLore's layers leave out gradients that the inspector must see. It then gets passes of its own
 * over the same batch, with the same dropout masks, so that the step's passes compute what they always do. */
static lm_status run_passes_for_inspector(lm_trainer *trainer, lm_feed *feed, const lm_step *step, lm_error *err) {
    if (!trainer->inspector.awaits_gradients || !lm_request_whole_gradients(&trainer->optimizer)) return LM_OK;
    lm_status status = lm_windows_run_passes(&trainer->parallel, feed, NULL, loss_scale_of(trainer), err);
    lm_request_gradients(&trainer->optimizer, step->refreshes);
    LM_TRY(lm_accumulator_take(&trainer->model.accumulator, &(lm_totals){0}, err));
    if (!status) status = lm_loader_read(feed->loader, &feed->first, 0, err);
    return lm_agree(trainer->device->comm, status, err);
}

/* This runs the forward and backward passes with gradient accumulation over the micro-batches, during which
 * train/parallel/ all-reduces the gradients and takes any per-layer steps. It fills in the loss and the
 * gradient norm. */
static lm_status forward_backward(lm_trainer *trainer, lm_train_data *data, lm_step *step, lm_step_metrics *metrics,
                                  step_totals *done, lm_error *err) {
    double scale = loss_scale_of(trainer);
    lm_global_batch global = data->feed.global;
    if (data->feed.status) *err = data->feed.error;
    LM_TRY(lm_agree(trainer->device->comm, data->feed.status, err));
    LM_TRY(run_passes_for_inspector(trainer, &data->feed, step, err));
    const lm_storage *storage = &trainer->shards.storage;
    if (step->refreshes && (storage->per_layer || storage->pooled_gradients)) lm_watchdog_allow_slow_work();
    lm_status status = lm_windows_run_passes(&trainer->parallel, &data->feed, step, scale, err);
    if (metrics->step < trainer->last_step) lm_train_step_prefetch(trainer, data, 1);

    lm_totals totals;
    LM_TRY(lm_accumulator_take(&trainer->model.accumulator, &totals, err));
    metrics->loss = totals.loss / (double)lm_max(1, global.targets);
    metrics->gradnorm = sqrt(totals.gradient_squares) / scale;
    *done = (step_totals){global.tokens, totals.flops, totals.first_bad_gradient};
    return lm_agree(trainer->device->comm, status, err);
}

/* The gradient scale undoes the loss scale and applies gradient clipping. */
static void optimizer_step(lm_trainer *trainer, lm_step *step, lm_step_metrics *metrics) {
    lm_optimizer *optimizer = &trainer->optimizer;
    double bound = optimizer->options.grad_clipping;
    double clipping = bound > 0 ? fmin(1, bound / (metrics->gradnorm + 1e-6)) : 1;
    if (step->refreshes) lm_watchdog_allow_slow_work();
    if (!trainer->shards.storage.per_layer)
        lm_parallel_step(&trainer->parallel, step, lm_all_units(&trainer->model), clipping / loss_scale_of(trainer));
    lm_optimizer_end(optimizer, step);
    if (step->refreshes) metrics->refresh_seconds = step->refresh_seconds;
    if (trainer->loss_scale.scale > 0 && ++trainer->loss_scale.clean_steps >= trainer->options->loss_scale_window)
        multiply_loss_scale(&trainer->loss_scale, 2);
    trainer->counts.consecutive_bad_steps = 0;
}

/* A step whose loss or gradient is not finite lowers the loss scale or counts as bad, and enough bad steps end the run.
 * `bad` is the first parameter whose gradient is not finite, or NULL. */
static lm_status skip_step(lm_trainer *trainer, const lm_step_metrics *metrics, const lm_parameter *bad,
                           lm_error *err) {
    lm_progress_counts *counts = &trainer->counts;
    counts->skipped_steps++;
    if (isfinite(metrics->loss) && trainer->loss_scale.scale > 1) {
        multiply_loss_scale(&trainer->loss_scale, 0.5);
        lm_log("step %" PRId64 ": skipped, as a gradient overflowed; the loss scale is now %.0f (%" PRId64
               " skipped so far)",
               metrics->step, trainer->loss_scale.scale, counts->skipped_steps);
        return LM_OK;
    }
    lm_path fault =
        lm_path_of("step %" PRId64 ": the loss is %g and the gradient norm %g%s", metrics->step, metrics->loss,
                   metrics->gradnorm, bad ? lm_path_of(" (first not finite in %s)", bad->name).text : "");
    if (trainer->parallel.stepped_units > 0)
        return lm_fail(err,
                       "%s, and --per_layer has already changed the layers after it, so nothing is saved; resume "
                       "without per-layer updates to skip it, or lower the learning rate",
                       fault.text);
    if (++counts->consecutive_bad_steps < trainer->options->max_bad_updates) {
        lm_log("%s, so it is skipped (%" PRId64 " in a row, %" PRId64 " so far)", fault.text,
               counts->consecutive_bad_steps, counts->skipped_steps);
        return LM_OK;
    }
    return lm_fail(
        err,
        "%s; with %" PRId64 " such in a row (--max_bad_updates), the run has diverged; lower the learning rate%s%s",
        fault.text, counts->consecutive_bad_steps, trainer->shards.storage.per_layer ? "" : " or set --grad_clipping",
        trainer->loss_scale.scale > 0 ? ", or use --dtype bfloat16, whose range is wider" : "");
}

static void measure(const lm_trainer *trainer, lm_step_metrics *metrics, step_totals done, double seconds) {
    const lm_device *device = trainer->device;
    double peak = device->peak_flops;
    lm_comm_all_reduce(trainer->device->comm, &peak, 1, LM_F64, LM_REDUCE_MIN); /* The slowest card sets the pace. */
    metrics->throughput_tokens = (double)done.tokens / seconds;
    metrics->mfu = peak > 0 ? done.flops / seconds / (peak * trainer->device->comm->world_size) : NAN;
}

lm_status lm_train_step(lm_trainer *trainer, lm_train_data *data, lm_step_metrics *metrics, lm_error *err) {
    lm_progress_counts *counts = &trainer->counts;
    double started = lm_now();
    step_totals done;
    lm_watchdog_enter("step", counts->step + 1);
    lm_step step = lm_optimizer_begin(&trainer->optimizer, counts->step + 1);
    step.skipped_steps = counts->skipped_steps;
    *metrics = (lm_step_metrics){
        .step = step.update, .lr = step.lr, .loss_scale = trainer->loss_scale.scale, .refresh_seconds = NAN};
    metrics->gradnorm_is_projected = trainer->optimizer.bases && !trainer->optimizer.requests_whole;
    trainer->parallel.at.step = step.update;
    lm_inspector_begin_step(&trainer->inspector, &step, loss_scale_of(trainer));
    LM_TRY(forward_backward(trainer, data, &step, metrics, &done, err));
    /* Every rank has the same loss and norm, and so takes the same branch. */
    if (isfinite(metrics->loss) && isfinite(metrics->gradnorm))
        optimizer_step(trainer, &step, metrics);
    else
        LM_TRY(skip_step(trainer, metrics, done.first_bad_gradient, err));
    metrics->cycles = lm_relora_after_step(&trainer->relora, &step);
    metrics->inspection = lm_inspector_end_step(&trainer->inspector);
    lm_parallel_publish_weights(&trainer->parallel, metrics->cycles.merged || trainer->optimizer.requests_refresh);
    metrics->bytes_sent = lm_parallel_bytes_just_sent(&trainer->parallel, &step);

    counts->step++;
    counts->sequences_seen += trainer->options->total_batch_size;
    counts->tokens_seen += done.tokens;
    metrics->tokens_seen = counts->tokens_seen;
    metrics->skipped_steps = counts->skipped_steps;
    measure(trainer, metrics, done, fmax(lm_now() - started, 1e-9));
    return LM_OK;
}
