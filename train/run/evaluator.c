#include "train/run/evaluator.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/generation/continuation.h"
#include "common/generation/generator.h"

bool lm_evaluator_is_due(const lm_evaluator *e) {
    const lm_train_options *o = e->trainer->options;
    int64_t step = e->trainer->counts.step;
    return o->validation.count > 0 &&
           (step == e->trainer->last_step || (o->eval_every > 0 && step % o->eval_every == 0));
}

/* The result has no score yet. */
static lm_set_score describe_set(const lm_evaluator *e, int index) {
    const lm_scoring_data *data = &e->validation[index];
    lm_validation validation = {.max_length = data->loader.spec.max_length, .targets = data->targets};
    snprintf(validation.data_hash, sizeof validation.data_hash, "%016" PRIx64, data->corpus.hash);
    snprintf(validation.layout, sizeof validation.layout, "%s", lm_layout_names[data->loader.spec.layout]);
    return (lm_set_score){e->trainer->options->validation.list[index].name, validation};
}

static void enter_evaluation(const lm_evaluator *e) {
    lm_watchdog_enter("the evaluation after step", e->trainer->counts.step);
}

static bool gives_way(void *evaluator) {
    const lm_evaluator *e = evaluator;
    return e->must_stop(e->clock);
}

static lm_status before_round(void *evaluator, lm_error *err) {
    const lm_evaluator *e = evaluator;
    lm_status status = e->between_rounds(e->context, err);
    enter_evaluation(e);
    return status;
}

lm_status lm_evaluator_score(lm_evaluator *e, lm_clock_poll *must_stop, lm_error *err) {
    int64_t step = e->trainer->counts.step;
    int count = e->trainer->options->validation.count;
    lm_set_score sets[LM_MAX_VAL_SETS];
    lm_status status = LM_OK;
    enter_evaluation(e);
    e->must_stop = must_stop;
    lm_trainer_swap_weights(e->trainer);
    for (int i = 0; i < count && !status; i++) {
        sets[i] = describe_set(e, i);
        e->validation[i].gives_way = gives_way;
        e->validation[i].before_round = before_round;
        e->validation[i].context = e;
        e->validation[i].legacy_rows = step == e->trainer->last_step ? e->trainer->options->total_batch_size : 0;
        status = lm_score_model(&sets[i].score, &e->trainer->model, &e->validation[i], err);
        e->has_diverged = !isfinite(sets[i].score.loss);
    }
    lm_trainer_swap_weights(e->trainer);
    LM_TRY(status);
    for (const lm_set_score *set = sets; set < sets + count; set++)
        lm_log("step %" PRId64 ": validation loss %.4f, perplexity %.2f, over %" PRId64 " tokens%s%s", step,
               set->score.loss, set->score.perplexity, set->score.tokens, set->name[0] ? " of " : "", set->name);
    return lm_agree(e->clock->comm, lm_metrics_add_scores(e->metrics, step, sets, count, err), err);
}

/* A score of other data does not stand in for the one that this command asks for, even in a finished run. */
static bool evaluation_is_missing(const lm_evaluator *e) {
    if (!lm_evaluator_is_due(e)) return false;
    bool is_missing = false;
    for (int i = 0; i < e->trainer->options->validation.count; i++) {
        lm_set_score wanted = describe_set(e, i);
        if (i == 0) is_missing = !lm_same_validation(&wanted.validation, &e->metrics->resumed_score);
        if (wanted.name[0]) is_missing |= !lm_line_has_set(e->metrics->resumed_line, wanted.name, &wanted.validation);
    }
    lm_comm_broadcast(e->clock->comm, &is_missing, sizeof is_missing, 0);
    return is_missing;
}

/* A new run has no checkpoint to stop at yet. A resumed job ignores --wall_time here, so that every job
 * makes progress. */
lm_status lm_evaluator_score_at_start(lm_evaluator *e, bool is_resumed, lm_error *err) {
    const lm_train_options *o = e->trainer->options;
    if (!is_resumed)
        return o->validation.count > 0 && o->eval_at_begining ? lm_evaluator_score(e, lm_clock_poll_never_stop, err)
                                                              : LM_OK;
    return evaluation_is_missing(e) ? lm_evaluator_score(e, lm_clock_poll_signal, err) : LM_OK;
}

static lm_status encode_prompt(lm_evaluator *e, const lm_tokenizer_files *files, lm_error *err) {
    if (!files->json) return lm_refuse(err, "--prompt: the run has no tokenizer; name it with --tokenizer_path");
    LM_TRY(lm_tokenizer_load(&e->tokenizer, files, "the run's tokenizer", err));
    return lm_prompt_encode(&e->prompt, e->trainer->options->prompt, e->tokenizer, files->special[LM_TOKEN_EOS].id,
                            &e->trainer->model.config, err);
}

void lm_evaluator_read_prompt(lm_evaluator *e, const lm_tokenizer_files *files) {
    if (!e->trainer->options->prompt) return;
    lm_error cause;
    e->has_prompt =
        lm_agree(e->clock->comm, e->clock->comm->rank == 0 ? encode_prompt(e, files, &cause) : LM_OK, &cause) == LM_OK;
    if (!e->has_prompt) lm_log("warning: no text is sampled: %s", cause.message);
}

static lm_status generate(lm_generator *generator, lm_clock *clock, lm_error *err) {
    while (!lm_generator_is_done(generator)) {
        int64_t stops = lm_clock_poll_any_stop(clock);
        lm_comm_all_reduce(clock->comm, &stops, 1, LM_I64, LM_REDUCE_MAX);
        if (stops) return lm_fail(err, "the run has to stop");
        LM_TRY(lm_generator_step(generator, err));
    }
    return LM_OK;
}

/* The continuation's text becomes a C string, in which '?' stands for NUL. */
static lm_status decode(lm_continuation *continuation, const lm_evaluator *e, const lm_generator *generator,
                        lm_error *err) {
    lm_continuation_start(continuation, e->tokenizer, &e->prompt);
    for (int64_t i = e->prompt.count; i < generator->ids.count - generator->met_eos; i++)
        LM_TRY(lm_continuation_add(continuation, generator->ids.data[i], err));
    LM_TRY(lm_continuation_finish(continuation, err));
    lm_text *text = &continuation->text;
    for (int64_t i = 0; i < text->bytes; i++)
        if (text->data[i] == 0) text->data[i] = '?';
    lm_text_append(text, "", 1);
    return LM_OK;
}

/* The sample is quoted and escaped, so that it stays one line of the log. */
static void log_sample(int64_t step, const char *prompt, const char *text) {
    json_t *whole = json_sprintf("%s%s", prompt, text);
    char *quoted = lm_json_text(whole, JSON_ENCODE_ANY);
    lm_log("step %" PRId64 ": sample %s", step, quoted);
    free(quoted);
    json_decref(whole);
}

lm_status lm_evaluator_sample(lm_evaluator *e, lm_error *err) {
    const lm_train_options *o = e->trainer->options;
    const lm_ids *prompt = &e->prompt;
    int64_t step = e->trainer->counts.step;
    lm_generator generator = {.model = &e->trainer->model, .sampling = o->sampling, .seed = (uint64_t)o->seed};
    lm_continuation continuation = {0};
    lm_ids_reserve(&generator.ids, prompt->count);
    for (int64_t i = 0; i < prompt->count; i++)
        lm_ids_push(&generator.ids, prompt->data[i]);

    lm_watchdog_enter("the sample after step", step);
    lm_error cause;
    lm_trainer_swap_weights(e->trainer);
    lm_status generating = generate(&generator, e->clock, &cause), status = LM_OK;
    lm_trainer_swap_weights(e->trainer);
    if (generating || (e->clock->comm->rank == 0 && decode(&continuation, e, &generator, &cause))) {
        lm_log("warning: step %" PRId64 " has no sample: %s", step, cause.message);
    } else if (e->clock->comm->rank == 0) {
        log_sample(step, o->prompt, (const char *)continuation.text.data);
        status = lm_metrics_add_sample(e->metrics, step, o->prompt, (const char *)continuation.text.data, err);
    }
    lm_continuation_free(&continuation);
    lm_generator_free(&generator);
    return lm_agree(e->clock->comm, status, err);
}

void lm_evaluator_close(lm_evaluator *e) {
    lm_tokenizer_free(e->tokenizer);
    free(e->prompt.data);
    *e = (lm_evaluator){0};
}
