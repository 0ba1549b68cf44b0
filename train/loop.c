/* The training loop. */
#include "train/loop.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/log.h"
#include "train/checkpoint/signals.h"
#include "train/run/checkpointing.h"
#include "train/run/clock.h"
#include "train/update.h"

static bool only_keeps_time(void *clock) {
    lm_clock_read(clock);
    return false;
}

static bool is_signalled(void *clock) {
    return lm_clock_read(clock).signal;
}

static bool must_stop(void *clock) {
    return lm_verdict_stops(lm_clock_read(clock));
}

/* One that gives way leaves no line, and the resumed run makes it again. */
static lm_status evaluate(lm_run *run, bool (*gives_way)(void *), lm_clock *clock, lm_error *err) {
    lm_score score;
    lm_watchdog_enter("the evaluation after update", run->counts.update_step);
    run->validation.gives_way = gives_way;
    run->validation.context = clock;
    LM_TRY(lm_score_model(&score, &run->pass, &run->validation, err));
    lm_log("update %" PRId64 ": validation loss %.4f, perplexity %.2f, over %" PRId64 " tokens",
           run->counts.update_step, score.loss, score.perplexity, score.tokens);
    return lm_agree(run->ranks, lm_metrics_add_score(&run->metrics, run->counts.update_step, &score, err), err);
}

static void show_progress(const lm_run *run, const lm_update_metrics *update, double seconds_an_update) {
    int64_t rows = run->counts.rows_seen, rows_before = rows - run->options.total_batch_size;
    if (rows_before <= run->loader.rows && rows > run->loader.rows)
        lm_log("update %" PRId64 ": every row has been used, and the data wraps round; --max_epochs bounds that",
               update->update_step);
    char mfu[32] = "";
    if (!isnan(update->mfu)) snprintf(mfu, sizeof mfu, "  MFU %.1f%%", 100 * update->mfu);
    lm_progress((double)update->update_step / (double)run->last_update,
                "%" PRId64 "/%" PRId64 "  loss %.4f  %s tokens/s%s  %s left", update->update_step, run->last_update,
                update->loss, lm_count_text(update->throughput_tokens).text, mfu,
                lm_duration_text(seconds_an_update * (double)(run->last_update - update->update_step)).text);
}

static bool evaluation_is_due(const lm_run *run) {
    int64_t update = run->counts.update_step, every = run->options.eval_every;
    return run->options.val_data_path && (update == run->last_update || (every > 0 && update % every == 0));
}

/* The first rank goes on to delete old checkpoints, so the time-out stays slow until the next collective is over. */
static lm_status save(lm_run *run, lm_error *err) {
    lm_watchdog_enter("the save of update", run->counts.update_step);
    lm_watchdog_allow_slow_work();
    return lm_save_checkpoint(run, err);
}

/* A new run has no checkpoint to stop at before its first update. Every job makes headway, whatever its --wall_time. */
static lm_status begin(lm_run *run, lm_clock *clock, lm_error *err) {
    const lm_train_options *o = &run->options;
    if (run->start != LM_START_RESUMED)
        return o->val_data_path && o->eval_at_begining ? evaluate(run, only_keeps_time, clock, err) : LM_OK;
    if (evaluation_is_due(run) && !run->metrics.resumes_after_score) LM_TRY(evaluate(run, is_signalled, clock, err));
    return lm_clock_agree(clock).signal && run->counts.update_step < run->last_update ? LM_STOPPED : LM_OK;
}

/* Weights that give nothing finite may have diverged, and must not push the sound checkpoints out. */
static bool save_is_due(const lm_run *run, lm_verdict verdict) {
    int64_t update = run->counts.update_step, every = run->options.save_every;
    bool is_time = verdict.save || (every > 0 && update / every > run->saved_update / every);
    return update == run->last_update || (is_time && run->counts.bad_updates_in_a_row == 0);
}

static lm_status after_update(lm_run *run, lm_clock *clock, lm_error *err) {
    lm_status scoring = evaluation_is_due(run) ? evaluate(run, must_stop, clock, err) : LM_OK;
    if (scoring != LM_STOPPED) LM_TRY(scoring);

    lm_verdict verdict = lm_clock_agree(clock);
    bool stops = lm_verdict_stops(verdict) || run->counts.update_step == run->options.stop_after;
    if (stops || save_is_due(run, verdict)) {
        LM_TRY(save(run, err));
        lm_clock_note_save(clock);
        verdict = lm_clock_agree(clock);
        if (run->samples.is_on && !lm_verdict_stops(verdict)) {
            LM_TRY(lm_samples_take(run, must_stop, clock, err));
            verdict = lm_clock_agree(clock);
        }
        stops |= lm_verdict_stops(verdict);
    }
    return stops && run->counts.update_step < run->last_update ? LM_STOPPED : scoring;
}

static lm_status train(lm_run *run, lm_clock *clock, lm_error *err) {
    LM_TRY(begin(run, clock, err));
    lm_update_prefetch(run);
    double started = lm_now();
    for (int64_t done = 1; run->counts.update_step < run->last_update; done++) {
        lm_update_metrics update;
        LM_TRY(lm_update(run, &update, err));
        LM_TRY(lm_agree(run->ranks, lm_metrics_add_update(&run->metrics, &update, err), err));
        show_progress(run, &update, (lm_now() - started) / (double)done);
        LM_TRY(after_update(run, clock, err));
    }
    return LM_OK;
}

static void log_stop(const lm_run *run, lm_verdict verdict) {
    const char *cause = verdict.signal       ? lm_signal_name(verdict.signal)
                        : verdict.time_is_up ? "--wall_time"
                                             : "--stop_after";
    lm_log("stopped after update %" PRId64 " by %s; the same command resumes%s%s", run->counts.update_step, cause,
           run->new_save_dir.text[0] ? ", with --save_dir " : "", run->new_save_dir.text);
}

/* Papers count either. The slots of a run that began on other rows are not known. */
static void log_exact_tokens(const lm_run *run) {
    const lm_progress_counts *counts = &run->counts;
    if (counts->rows_seen == counts->update_step * run->options.total_batch_size)
        lm_log("exactly %" PRId64 " real tokens in %" PRId64 " slots", counts->tokens_seen,
               counts->rows_seen * run->options.max_length);
}

lm_status lm_run_train(lm_run *run, lm_error *err) {
    bool was_finished = run->counts.update_step >= run->last_update;
    lm_clock clock = lm_clock_start(run);
    lm_status status = train(run, &clock, err);
    /* Bad data met on the way does not cost the updates before it. */
    lm_error unsaved;
    if (status == LM_BAD_INPUT && run->counts.update_step > run->saved_update && save(run, &unsaved))
        lm_log("cannot save the updates so far: %s", unsaved.message);
    if (status == LM_STOPPED) log_stop(run, lm_clock_agree(&clock));
    if (status == LM_OK && run->counts.bad_updates_in_a_row > 0)
        lm_log("warning: the last %" PRId64
               " updates were not finite, so the model may have diverged; check it with lm-eval",
               run->counts.bad_updates_in_a_row);
    if (status == LM_OK)
        lm_log("%sfinished %" PRId64 " updates and %s tokens", was_finished ? "the run had already " : "",
               run->counts.update_step, lm_count_text((double)run->counts.tokens_seen).text);
    if (status == LM_OK) log_exact_tokens(run);
    return status;
}
