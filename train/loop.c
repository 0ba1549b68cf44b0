/* The training loop. */
#include <inttypes.h>
#include <math.h>

#include "common/base/log.h"
#include "train/checkpointing.h"
#include "train/update.h"

static lm_status evaluate(lm_run *run, lm_error *err) {
    lm_score score;
    LM_TRY(lm_score_model(&score, &run->pass, &run->validation, false, err));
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

static bool is_due(const lm_run *run, int64_t every) {
    return run->counts.update_step == run->last_update || (every > 0 && run->counts.update_step % every == 0);
}

typedef enum { GO_ON, SAVE, SAVE_AND_STOP } clock_verdict;

/* Collective: the ranks' clocks differ, and all must act at the same update. */
static clock_verdict read_clock(const lm_run *run, double saved_at, double seconds_an_update) {
    const double margin = 180; /* for the last save */
    double interval = run->options.checkpoint_interval, limit = run->options.wall_time, now = lm_now();
    if (interval == 0 && limit == 0) return GO_ON;
    bool time_is_up = limit > 0 && now - run->launched + seconds_an_update >= limit - fmin(margin, limit / 2);
    int64_t verdict = time_is_up ? SAVE_AND_STOP : interval > 0 && now - saved_at >= interval ? SAVE : GO_ON;
    lm_ranks_reduce(run->ranks, &verdict, 1, LM_I64, LM_REDUCE_MAX);
    return (clock_verdict)verdict;
}

static lm_status train(lm_run *run, lm_error *err) {
    const lm_train_options *o = &run->options;
    bool missed_evaluation = is_due(run, o->eval_every) && !run->metrics.resumes_after_score;
    if (o->val_data_path && (run->start == LM_START_RESUMED ? missed_evaluation : o->eval_at_begining))
        LM_TRY(evaluate(run, err));
    lm_update_prefetch(run);
    double started = lm_now(), saved_at = started;
    for (int64_t done = 1; run->counts.update_step < run->last_update; done++) {
        lm_update_metrics update;
        LM_TRY(lm_update(run, &update, err));
        LM_TRY(lm_agree(run->ranks, lm_metrics_add_update(&run->metrics, &update, err), err));
        double seconds_an_update = (lm_now() - started) / (double)done;
        show_progress(run, &update, seconds_an_update);
        if (o->val_data_path && is_due(run, o->eval_every)) LM_TRY(evaluate(run, err));

        clock_verdict verdict =
            update.update_step == o->stop_after ? SAVE_AND_STOP : read_clock(run, saved_at, seconds_an_update);
        if (verdict == GO_ON && !is_due(run, o->save_every)) continue;
        LM_TRY(lm_save_checkpoint(run, err));
        saved_at = lm_now();
        if (verdict == SAVE_AND_STOP && update.update_step < run->last_update) return LM_STOPPED;
    }
    return LM_OK;
}

lm_status lm_run_train(lm_run *run, lm_error *err) {
    bool was_finished = run->counts.update_step >= run->last_update;
    lm_status status = train(run, err);
    /* Bad data met on the way does not cost the updates before it. */
    lm_error unsaved;
    if (status == LM_BAD_INPUT && run->counts.update_step > run->saved_update && lm_save_checkpoint(run, &unsaved))
        lm_log("cannot save the updates so far: %s", unsaved.message);
    if (status == LM_STOPPED)
        lm_log("stopped after update %" PRId64 "; the same command resumes%s%s", run->counts.update_step,
               run->new_save_dir.text[0] ? ", with --save_dir " : "", run->new_save_dir.text);
    if (status == LM_OK)
        lm_log("%sfinished %" PRId64 " updates and %s tokens", was_finished ? "the run had already " : "",
               run->counts.update_step, lm_count_text((double)run->counts.tokens_seen).text);
    return status;
}
