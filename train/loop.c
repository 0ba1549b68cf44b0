/* The training loop takes a step, reports it, evaluates and saves when those are due, and stops when it is asked to. */
#include "train/run.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/log.h"
#include "train/run/settings.h"
#include "train/train_step.h"

static bool must_stop(const lm_run *run) {
    bool is_asked = lm_clock_says_stop(run->clock.agreed) || run->trainer.counts.step == run->options.stop_after;
    return is_asked && !lm_trainer_is_finished(&run->trainer);
}

/* On a GPU, the host's memory is in no plan, so this much is kept free for a rank's libraries, data and samples. */
static const int64_t GPU_HOST_GROWTH = 1 << 30;

static void reserve_snapshot(lm_run *run) {
    int64_t growth = lm_device_is_gpu(&run->device) ? GPU_HOST_GROWTH : lm_memory_meter_untouched(run->need.total);
    /* The inspector's copy is in fp32, and so at most twice as large as the weights. */
    if (run->options.inspection.copies_to_host) growth += 2 * run->need.bytes[LM_MEMORY_WEIGHTS];
    lm_memory_meter_pause(&run->memory, &run->device);
    lm_checkpointer_reserve(&run->checkpointer, run->trainer.last_step, growth);
    lm_memory_meter_resume(&run->memory, &run->device);
    lm_clock_note_pause(&run->clock, false);
}

static void tell_clock_of_save(lm_run *run) {
    lm_clock_note_save(&run->clock, run->checkpointer.save.seconds, lm_checkpointer_is_saving(&run->checkpointer));
}

/* This moves a save in flight along, or with `waits` takes it to its end. */
static lm_status advance_save(lm_run *run, bool waits, lm_error *err) {
    lm_checkpointer *checkpointer = &run->checkpointer;
    if (!lm_checkpointer_is_saving(checkpointer)) return LM_OK;
    double started = lm_now();
    if (!run->memory.is_beside_save) lm_memory_meter_begin_background_save(&run->memory);
    LM_TRY(lm_checkpointer_advance(checkpointer, waits, err));
    if (!lm_checkpointer_is_saving(checkpointer)) lm_memory_meter_end_background_save(&run->memory, &run->device);
    tell_clock_of_save(run);
    waits |= !checkpointer->save.is_in_background;
    if (waits) lm_clock_note_pause(&run->clock, false);
    if (waits && lm_now() - started >= 1)
        lm_log("waited %s for the save of step %" PRId64, lm_duration_text(lm_now() - started).text,
               checkpointer->saved_step);
    return LM_OK;
}

static lm_status advance_save_in_evaluation(void *run, lm_error *err) {
    return advance_save(run, false, err) ? LM_FAILED : LM_OK;
}

static lm_status save(lm_run *run, bool is_last, lm_error *err) {
    lm_trainer *trainer = &run->trainer;
    lm_save_request request = {trainer->counts, trainer->loss_scale, is_last, lm_now()};
    lm_watchdog_enter("the save of step", trainer->counts.step);
    lm_watchdog_allow_slow_work();
    lm_parallel_settle(&trainer->parallel);
    LM_TRY(lm_agree(run->comm, lm_metrics_sync(&run->metrics, err), err));
    lm_trainer_swap_weights(trainer);
    lm_status status = lm_checkpointer_save(&run->checkpointer, request, err);
    lm_trainer_swap_weights(trainer);
    LM_TRY(status);
    tell_clock_of_save(run);
    lm_clock_note_pause(&run->clock, true);
    return LM_OK;
}

/* Saving and sampling both take time, so the clock is read again after each. A save's thread starts only once the
 * meter has resumed, which would otherwise take that thread's buffers for memory that stays. */
static lm_status save_and_sample(lm_run *run, bool is_last, lm_error *err) {
    LM_TRY(advance_save(run, true, err));
    lm_memory_meter_pause(&run->memory, &run->device);
    LM_TRY(save(run, is_last, err));
    if (!lm_clock_says_stop(lm_clock_agree(&run->clock)) && run->evaluator.has_prompt) {
        LM_TRY(lm_evaluator_sample(&run->evaluator, err));
        lm_clock_agree(&run->clock);
    }
    lm_memory_meter_resume(&run->memory, &run->device);
    return advance_save(run, false, err);
}

/* Without this, the records of a run that has diverged could be those of one that is still going. */
static void record_divergence(const lm_run *run, int64_t step) {
    lm_error cause;
    if (run->comm->rank == 0 && lm_settings_mark_diverged(run->lease.folder.text, step, &cause))
        lm_log("warning: the divergence is not recorded: %s", cause.message);
}

static lm_status record_step(lm_run *run, const lm_step_metrics *metrics, lm_error *err) {
    LM_TRY(lm_metrics_add_step(&run->metrics, metrics, err));
    lm_status status = lm_inspector_publish(&run->trainer.inspector, err);
    return status ? lm_lease_check(&run->lease, status, err) : LM_OK;
}

static lm_status train(lm_run *run, lm_error *err) {
    lm_trainer *trainer = &run->trainer;
    lm_evaluator *evaluator = &run->evaluator;
    bool is_resumed = run->start.kind == LM_START_RESUMED;
    evaluator->between_rounds = advance_save_in_evaluation;
    evaluator->context = run;
    LM_TRY(lm_evaluator_score_at_start(evaluator, is_resumed, err));
    if (is_resumed && lm_clock_agree(&run->clock).signal && !lm_trainer_is_finished(trainer)) return LM_STOPPED;

    lm_train_step_prefetch(trainer, &run->data, 0);
    double started = lm_now();
    for (int64_t steps = 1; !lm_trainer_is_finished(trainer); steps++) {
        lm_step_metrics metrics;
        lm_range_push(&run->device, "step", trainer->counts.step + 1);
        lm_status stepping = lm_train_step(trainer, &run->data, &metrics, err);
        lm_range_pop(&run->device);
        if (stepping == LM_FAILED && !isfinite(metrics.loss + metrics.gradnorm))
            record_divergence(run, trainer->counts.step);
        LM_TRY(stepping);
        metrics.max_memory = lm_memory_meter_read(&run->memory, &run->device);
        LM_TRY(lm_agree(run->comm, record_step(run, &metrics, err), err));
        lm_wandb_poll(&run->wandb);
        lm_report_step(run, &metrics, (lm_now() - started) / (double)steps);
        LM_TRY(advance_save(run, false, err));

        lm_status scoring =
            lm_evaluator_is_due(evaluator) ? lm_evaluator_score(evaluator, lm_clock_poll_any_stop, err) : LM_OK;
        if (scoring != LM_STOPPED) LM_TRY(scoring);

        bool is_due = lm_checkpointer_is_due(&run->checkpointer, trainer->counts, lm_clock_agree(&run->clock).save);
        bool is_last = must_stop(run) || lm_trainer_is_finished(trainer);
        if (steps == 1 && !is_last) reserve_snapshot(run);
        if (is_due || is_last) LM_TRY(save_and_sample(run, is_last, err));
        if (must_stop(run) || scoring == LM_STOPPED) return LM_STOPPED;
    }
    return LM_OK;
}

lm_status lm_run_loop(lm_run *run, lm_error *err) {
    bool was_finished = lm_trainer_is_finished(&run->trainer);
    lm_status status = train(run, err);
    if (run->evaluator.has_diverged) record_divergence(run, run->trainer.counts.step);
    /* However the steps ended, a save in flight is completed. Its failure is the earlier one, and so is reported. */
    lm_error unsaved;
    lm_status saving = advance_save(run, true, &unsaved);
    if (saving) status = saving, *err = unsaved;
    if (status == LM_FAILED && strstr(err->message, LM_NOT_FINITE_IN_SAVE))
        record_divergence(run, run->checkpointer.saved_step);
    /* Bad data that is met on the way does not cost the steps before it. */
    if (status == LM_BAD_INPUT && run->trainer.counts.step > run->checkpointer.saved_step && save(run, true, &unsaved))
        lm_log("cannot save the steps so far: %s", unsaved.message);
    if (status == LM_STOPPED) lm_report_stop(run, lm_clock_agree(&run->clock));
    if (status == LM_OK) lm_report_finish(run, was_finished);
    return status;
}
