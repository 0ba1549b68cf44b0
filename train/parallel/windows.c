/* With one micro-batch, a unit's gradient is complete as soon as backward leaves it, so one pass serves all windows,
 * from the top down. With several, each window repeats them all. Those windows go from the bottom up, so that backward
 * stops at the window and never crosses a finished one. No weight changes before the last window, and dropout draws by
 * the token, so all passes compute the same values. */
#include "train/parallel/windows.h"

typedef struct {
    lm_parallel *parallel;
    lm_feed *feed;
    double loss_scale;
    lm_step *step;                   /* This is NULL if the gradients are only measured. */
    const lm_interval *window, *end; /* The windows from `window` on are not finished. */
    bool has_run;                    /* An earlier pass has used the feed's first micro-batch. */
    bool is_sound;                   /* All ranks have had their data, and all is finite so far. */
} sweep;

static bool needs_windows(const lm_optimizer *optimizer) {
    return optimizer->pool.entries && optimizer->requests_whole;
}

/* With one micro-batch, the inspector's order serves too. The inspector needs no gradient to outlast its window. */
static lm_direction direction_of(int64_t micro_batches, bool takes_step) {
    return micro_batches > 1 && takes_step ? LM_BOTTOM_UP : LM_TOP_DOWN;
}

/* The first windows are refreshed before an overflow in a later one can skip the step. A single weight's gradient can
 * overflow while all else is finite, its projection too. So where such a refresh would do harm, a first sweep over the
 * windows only measures their gradients. */
static int sweeps_of(const lm_optimizer *optimizer, int64_t micro_batches, bool refreshes) {
    bool has_several = optimizer->pool.window_count[direction_of(micro_batches, true)] > 1;
    return refreshes && has_several && !optimizer->method->refresh_is_repeatable ? 2 : 1;
}

int lm_windows_passes(const lm_optimizer *optimizer, int64_t micro_batches) {
    if (!optimizer->pool.entries) return 1;
    return sweeps_of(optimizer, micro_batches, true) *
           (micro_batches > 1 ? optimizer->pool.window_count[LM_BOTTOM_UP] : 1);
}

/* After bad data the steps so far are saved, so no refresh may change their state. */
static bool all_have_data(const lm_parallel *parallel) {
    int64_t lacks_data = parallel->lacks_data;
    lm_comm_all_reduce(parallel->model->device->comm, &lacks_data, 1, LM_I64, LM_REDUCE_MAX);
    return !lacks_data;
}

static int finish_window(void *context) {
    sweep *s = context;
    lm_parallel *parallel = s->parallel;
    if (s->step && s->is_sound)
        s->is_sound = all_have_data(parallel) && lm_accumulator_is_finite(&parallel->model->accumulator);
    if (s->step && s->is_sound) lm_optimizer_project(parallel->optimizer, s->step, *s->window);
    return ++s->window < s->end ? (int)s->window->first : -1;
}

/* This takes all windows, unless one shows that the step is not sound. `status` is that of the step's earlier passes.
 */
static lm_status run_sweep(sweep *s, lm_status status, lm_error *err) {
    lm_parallel *parallel = s->parallel;
    const lm_gradient_pool *pool = &parallel->optimizer->pool;
    lm_feed *feed = s->feed;
    s->window = pool->windows[pool->direction];
    s->end = s->window + pool->window_count[pool->direction];
    for (; s->window < s->end && s->is_sound; s->has_run = true) {
        if (s->has_run) {
            lm_accumulator_clear_losses(&parallel->model->accumulator);
            if (!status) status = lm_loader_read(feed->loader, &feed->first, 0, err);
            if (status) feed->first = (lm_batch){0};
            if (status) parallel->lacks_data = true;
        }
        lm_interval units = feed->global.micro_batches > 1 ? *s->window : lm_all_units(parallel->model);
        parallel->window = (lm_window){units, (int)s->window->first, finish_window, s};
        lm_status of_pass = lm_parallel_run_passes(parallel, feed, NULL, s->loss_scale, status ? &(lm_error){0} : err);
        if (!status) status = of_pass;
    }
    parallel->window = (lm_window){lm_all_units(parallel->model)};
    return status;
}

lm_status lm_windows_run_passes(lm_parallel *parallel, lm_feed *feed, lm_step *step, double loss_scale, lm_error *err) {
    lm_optimizer *optimizer = parallel->optimizer;
    lm_accumulator *accumulator = &parallel->model->accumulator;
    parallel->payload = (lm_payload){0};
    parallel->lacks_data = false;
    if (!needs_windows(optimizer)) return lm_parallel_run_passes(parallel, feed, step, loss_scale, err);

    optimizer->pool.direction = direction_of(feed->global.micro_batches, step != NULL);
    lm_gradient_pool_assign(&optimizer->pool);
    sweep s = {parallel, feed, loss_scale, .is_sound = true};
    lm_status status = LM_OK;
    if (step && sweeps_of(optimizer, feed->global.micro_batches, step->refreshes) > 1) {
        status = run_sweep(&s, status, err);
        s.is_sound = lm_accumulator_is_finite(accumulator);
        if (s.is_sound) lm_accumulator_clear(accumulator);
    }
    s.step = step;
    status = run_sweep(&s, status, err);
    if (step) lm_request_projected_gradients(optimizer);
    /* Data that changes between two windows is met after a part of the refresh, so nothing may be saved. */
    bool has_changed_state =
        step && step->refreshes && step->has_projected && !optimizer->method->refresh_is_repeatable;
    return status && has_changed_state ? LM_FAILED : status;
}

lm_payload lm_windows_payload(lm_parallel *parallel, int64_t micro_batches, bool refreshes) {
    lm_optimizer *optimizer = parallel->optimizer;
    lm_interval all = lm_all_units(parallel->model);
    lm_request_gradients(optimizer, refreshes);
    bool repeats = needs_windows(optimizer) && micro_batches > 1;
    lm_payload payload = {lm_parallel_publishing_payload(parallel)};
    int sweeps = needs_windows(optimizer) ? sweeps_of(optimizer, micro_batches, refreshes) : 1;
    int windows = repeats ? optimizer->pool.window_count[LM_BOTTOM_UP] : 1;
    for (int i = 0; i < sweeps * windows; i++)
        lm_parallel_add_passes_payload(
            &payload, parallel, repeats ? optimizer->pool.windows[LM_BOTTOM_UP][i % windows] : all, micro_batches);
    lm_request_gradients(optimizer, false);
    return payload;
}
