#include "train/run/progress.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/log.h"
#include "train/checkpoint/signals.h"

lm_pace lm_pace_start(const lm_run *run) {
    return (lm_pace){lm_now(), run->counts.step};
}

static void show_progress(const lm_run *run, const lm_update_metrics *update, double seconds_an_update) {
    int64_t rows = run->counts.sequences_seen, rows_before = rows - run->options.total_batch_size;
    if (rows_before <= run->loader.sequences && rows > run->loader.sequences)
        lm_log("update %" PRId64 ": every row has been used, and the data wraps round; --max_epochs bounds that",
               update->update_step);
    char mfu[32] = "";
    if (!isnan(update->mfu)) snprintf(mfu, sizeof mfu, "  MFU %.1f%%", 100 * update->mfu);
    lm_progress((double)update->update_step / (double)run->last_update,
                "%" PRId64 "/%" PRId64 "  loss %.4f  %s tokens/s%s  %s left", update->update_step, run->last_update,
                update->loss, lm_count_text(update->throughput_tokens).text, mfu,
                lm_duration_text(seconds_an_update * (double)(run->last_update - update->update_step)).text);
}

lm_status lm_report_update(lm_run *run, const lm_update_metrics *update, lm_pace pace, lm_error *err) {
    LM_TRY(lm_agree(run->comm, lm_metrics_add_update(&run->metrics, update, err), err));
    show_progress(run, update, (lm_now() - pace.started) / (double)(update->update_step - pace.updates_before));
    return LM_OK;
}

void lm_report_stop(lm_run *run) {
    lm_verdict verdict = lm_clock_agree(&run->clock);
    const char *cause = verdict.signal       ? lm_signal_name(verdict.signal)
                        : verdict.time_is_up ? "--wall_time"
                                             : "--stop_after";
    lm_log("stopped after update %" PRId64 " by %s; the same command resumes%s%s", run->counts.step, cause,
           run->new_save_dir.text[0] ? ", with --save_dir " : "", run->new_save_dir.text);
}

/* Papers count either. The slots of a run that began on other rows are not known. */
static void log_exact_tokens(const lm_run *run) {
    const lm_progress_counts *counts = &run->counts;
    if (counts->sequences_seen == counts->step * run->options.total_batch_size)
        lm_log("exactly %" PRId64 " real tokens in %" PRId64 " slots", counts->tokens_seen,
               counts->sequences_seen * run->options.max_length);
}

void lm_report_finish(const lm_run *run, bool was_finished) {
    if (run->counts.consecutive_bad_steps > 0)
        lm_log("warning: the last %" PRId64
               " updates were not finite, so the model may have diverged; check it with lm-eval",
               run->counts.consecutive_bad_steps);
    lm_log("%sfinished %" PRId64 " updates and %s tokens", was_finished ? "the run had already " : "", run->counts.step,
           lm_count_text((double)run->counts.tokens_seen).text);
    log_exact_tokens(run);
}
