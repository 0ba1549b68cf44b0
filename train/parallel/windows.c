/* With one micro-batch, a unit's gradient is complete as soon as backward leaves it, so one pass serves all windows,
 * from the top down. With several, each window repeats them all. Those windows go from the bottom up, so that backward
 * stops at the window and never crosses a finished one. The first of them also sees any overflow, which spreads
 * downwards, before a basis has changed. No weight changes before the last window, and dropout draws by the token, so
 * all passes compute the same values. */
#include "train/parallel/windows.h"

typedef struct {
    lm_parallel *parallel;
    lm_step *step;
    const lm_interval *window, *end; /* The windows from `window` on are not finished. */
    bool is_sound;                   /* All ranks have had their data, and all is finite so far. */
} sweep;

static bool needs_windows(const lm_optimizer *optimizer) {
    return optimizer->pool.entries && optimizer->requests_whole;
}

/* From the top down, the first windows are refreshed before an overflow in a later one can skip the step. Where such a
 * refresh would do harm, an ordinary pass looks for overflows first. */
static bool needs_check(const lm_optimizer *optimizer, int64_t micro_batches, bool refreshes) {
    return refreshes && micro_batches == 1 && !optimizer->method->refresh_is_repeatable &&
           optimizer->pool.window_count[LM_TOP_DOWN] > 1;
}

int lm_windows_passes(const lm_optimizer *optimizer, int64_t micro_batches) {
    if (!optimizer->pool.entries) return 1;
    return micro_batches > 1 ? optimizer->pool.window_count[LM_BOTTOM_UP] : 1 + needs_check(optimizer, 1, true);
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

/* The check leaves its totals in the accumulator only if they are not finite. */
static lm_status check_for_overflow(sweep *s, lm_feed *feed, double loss_scale, lm_error *err) {
    lm_parallel *parallel = s->parallel;
    lm_request_projected_gradients(parallel->optimizer);
    lm_status status = lm_parallel_run_passes(parallel, feed, NULL, loss_scale, err);
    lm_request_whole_gradients(parallel->optimizer);
    s->is_sound = lm_accumulator_is_finite(&parallel->model->accumulator);
    if (s->is_sound) lm_accumulator_clear(&parallel->model->accumulator);
    return status;
}

lm_status lm_windows_run_passes(lm_parallel *parallel, lm_feed *feed, lm_step *step, double loss_scale, lm_error *err) {
    lm_optimizer *optimizer = parallel->optimizer;
    parallel->payload = (lm_payload){0};
    parallel->lacks_data = false;
    if (!needs_windows(optimizer)) return lm_parallel_run_passes(parallel, feed, step, loss_scale, err);

    /* The inspector takes the units from the top down, and needs no gradient to outlast its window. */
    bool repeats = feed->global.micro_batches > 1;
    lm_gradient_pool *pool = &optimizer->pool;
    pool->direction = repeats && step ? LM_BOTTOM_UP : LM_TOP_DOWN;
    lm_gradient_pool_assign(pool);
    const lm_interval *first = pool->windows[pool->direction];
    sweep s = {parallel, step, first, first + pool->window_count[pool->direction], true};
    lm_status status = LM_OK;
    if (step && needs_check(optimizer, feed->global.micro_batches, step->refreshes))
        status = check_for_overflow(&s, feed, loss_scale, err);

    while (s.window < s.end && s.is_sound) {
        if (s.window > first) {
            lm_accumulator_clear_losses(&parallel->model->accumulator);
            if (!status) status = lm_loader_read(feed->loader, &feed->first, 0, err);
            if (status) feed->first = (lm_batch){0};
            if (status) parallel->lacks_data = true;
        }
        lm_interval units = repeats ? *s.window : lm_all_units(parallel->model);
        parallel->window = (lm_window){units, (int)s.window->first, finish_window, &s};
        lm_status of_pass = lm_parallel_run_passes(parallel, feed, NULL, loss_scale, status ? &(lm_error){0} : err);
        if (!status) status = of_pass;
    }
    parallel->window = (lm_window){lm_all_units(parallel->model)};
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
    for (int i = 0; i < (repeats ? optimizer->pool.window_count[LM_BOTTOM_UP] : 1); i++)
        lm_parallel_add_passes_payload(&payload, parallel, repeats ? optimizer->pool.windows[LM_BOTTOM_UP][i] : all,
                                       micro_batches);
    if (needs_windows(optimizer) && needs_check(optimizer, micro_batches, refreshes)) {
        lm_request_projected_gradients(optimizer);
        lm_parallel_add_passes_payload(&payload, parallel, all, 1);
    }
    lm_request_gradients(optimizer, false);
    return payload;
}
