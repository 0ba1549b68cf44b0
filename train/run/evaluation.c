#include "train/run/evaluation.h"

#include <inttypes.h>

#include "common/base/log.h"

bool lm_evaluation_is_due(const lm_run *run) {
    int64_t update = run->counts.update_step, every = run->options.eval_every;
    return run->options.val_data_path && (update == run->last_update || (every > 0 && update % every == 0));
}

lm_status lm_run_evaluate(lm_run *run, lm_gives_way *gives_way, lm_error *err) {
    lm_score score;
    lm_watchdog_enter("the evaluation after update", run->counts.update_step);
    run->validation.gives_way = gives_way;
    run->validation.context = &run->clock;
    LM_TRY(lm_score_model(&score, &run->pass, &run->validation, err));
    lm_log("update %" PRId64 ": validation loss %.4f, perplexity %.2f, over %" PRId64 " tokens",
           run->counts.update_step, score.loss, score.perplexity, score.tokens);
    return lm_agree(run->ranks, lm_metrics_add_score(&run->metrics, run->counts.update_step, &score, err), err);
}

/* A new run has no checkpoint to stop at yet. Every job makes headway, whatever its --wall_time. */
lm_status lm_run_evaluate_at_start(lm_run *run, lm_error *err) {
    const lm_train_options *o = &run->options;
    if (run->start != LM_START_RESUMED)
        return o->val_data_path && o->eval_at_begining ? lm_run_evaluate(run, lm_gives_way_never, err) : LM_OK;
    bool is_missing = lm_evaluation_is_due(run) && !run->metrics.resumes_after_score;
    return is_missing ? lm_run_evaluate(run, lm_gives_way_to_signal, err) : LM_OK;
}
