/* The training loop: update, report, evaluate if it is due, save if it is due, and stop if asked. */
#include "train/loop.h"

#include "common/base/log.h"
#include "train/run/evaluation.h"
#include "train/run/progress.h"
#include "train/run/saving.h"
#include "train/update.h"

static bool must_stop(const lm_run *run) {
    bool is_asked = lm_verdict_stops(run->clock.agreed) || run->counts.step == run->options.stop_after;
    return is_asked && !lm_run_is_finished(run);
}

/* Both take time, so the clock is read again after each. */
static lm_status save_and_sample(lm_run *run, lm_error *err) {
    LM_TRY(lm_save_checkpoint(run, err));
    if (lm_verdict_stops(lm_clock_agree(&run->clock)) || !run->samples.is_on) return LM_OK;
    LM_TRY(lm_samples_take(run, err));
    lm_clock_agree(&run->clock);
    return LM_OK;
}

static lm_status train(lm_run *run, lm_error *err) {
    LM_TRY(lm_run_evaluate_at_start(run, err));
    bool has_checkpoint = run->start == LM_START_RESUMED;
    if (has_checkpoint && lm_clock_agree(&run->clock).signal && !lm_run_is_finished(run)) return LM_STOPPED;

    lm_update_prefetch(run);
    for (lm_pace pace = lm_pace_start(run); !lm_run_is_finished(run);) {
        lm_update_metrics update;
        lm_range_push(&run->device, "step", run->counts.step + 1);
        lm_status updating = lm_update(run, &update, err);
        lm_range_pop(&run->device);
        LM_TRY(updating);
        LM_TRY(lm_report_update(run, &update, pace, err));

        lm_status scoring = lm_evaluation_is_due(run) ? lm_run_evaluate(run, lm_gives_way_to_any_stop, err) : LM_OK;
        if (scoring != LM_STOPPED) LM_TRY(scoring);

        lm_clock_agree(&run->clock);
        if (must_stop(run) || lm_save_is_due(run)) LM_TRY(save_and_sample(run, err));
        if (must_stop(run) || scoring == LM_STOPPED) return LM_STOPPED;
    }
    return LM_OK;
}

lm_status lm_run_train(lm_run *run, lm_error *err) {
    bool was_finished = lm_run_is_finished(run);
    lm_status status = train(run, err);
    lm_error unsaved; /* bad data met on the way does not cost the updates before it */
    if (status == LM_BAD_INPUT && run->counts.step > run->saved_update && lm_save_checkpoint(run, &unsaved))
        lm_log("cannot save the updates so far: %s", unsaved.message);
    if (status == LM_STOPPED) lm_report_stop(run);
    if (status == LM_OK) lm_report_finish(run, was_finished);
    return status;
}
