#include "train/run/evaluation.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/log.h"

bool lm_evaluation_is_due(const lm_run *run) {
    int64_t update = run->counts.step, every = run->options.eval_every;
    return run->options.val_data_path && (update == run->last_update || (every > 0 && update % every == 0));
}

static lm_validation validation_of(const lm_run *run) {
    const lm_scoring_data *data = &run->validation;
    lm_validation validation = {.max_length = data->loader.spec.max_length, .targets = data->targets};
    snprintf(validation.data_hash, sizeof validation.data_hash, "%016" PRIx64, data->corpus.hash);
    snprintf(validation.layout, sizeof validation.layout, "%s", lm_layout_names[data->loader.spec.layout]);
    return validation;
}

lm_status lm_run_evaluate(lm_run *run, lm_gives_way *gives_way, lm_error *err) {
    lm_score score;
    lm_watchdog_enter("the evaluation after update", run->counts.step);
    run->validation.gives_way = gives_way;
    run->validation.context = &run->clock;
    LM_TRY(lm_score_model(&score, &run->pass, &run->validation, err));
    lm_log("update %" PRId64 ": validation loss %.4f, perplexity %.2f, over %" PRId64 " tokens", run->counts.step,
           score.loss, score.perplexity, score.tokens);
    lm_validation validation = validation_of(run);
    return lm_agree(run->comm, lm_metrics_add_score(&run->metrics, run->counts.step, &score, &validation, err), err);
}

/* A score of other data does not stand in for the one that this command asks for, even in a finished run. */
static bool owes_evaluation(const lm_run *run) {
    if (!lm_evaluation_is_due(run)) return false;
    lm_validation wanted = validation_of(run);
    return !lm_same_validation(&wanted, &run->metrics.resumed_score);
}

/* A new run has no checkpoint to stop at yet. Every job makes headway, whatever its --wall_time. */
lm_status lm_run_evaluate_at_start(lm_run *run, lm_error *err) {
    const lm_train_options *o = &run->options;
    if (run->start != LM_START_RESUMED)
        return o->val_data_path && o->eval_at_begining ? lm_run_evaluate(run, lm_gives_way_never, err) : LM_OK;
    return owes_evaluation(run) ? lm_run_evaluate(run, lm_gives_way_to_signal, err) : LM_OK;
}
