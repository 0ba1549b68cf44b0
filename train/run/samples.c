#include "train/run/samples.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/generation/continuation.h"
#include "common/generation/generator.h"
#include "common/generation/prompt.h"
#include "train/run/run.h"

static lm_status read_prompt(lm_run *run, lm_error *err) {
    lm_samples *samples = &run->samples;
    const lm_tokenizer_files *files = run->tokenizer;
    if (!files->json) return lm_refuse(err, "--prompt: the run has no tokenizer; name it with --tokenizer_path");
    LM_TRY(lm_tokenizer_load(&samples->tokenizer, files, "the run's tokenizer", err));
    return lm_prompt_encode(&samples->prompt, run->options.prompt, samples->tokenizer, files->special[LM_TOKEN_EOS].id,
                            &run->model.config, err);
}

void lm_samples_open(lm_run *run) {
    if (!run->options.prompt) return;
    lm_error cause;
    run->samples.is_on = lm_agree(run->comm, run->comm->rank == 0 ? read_prompt(run, &cause) : LM_OK, &cause) == LM_OK;
    if (!run->samples.is_on) lm_log("warning: no text is sampled: %s", cause.message);
}

static lm_status generate(lm_generator *generator, lm_clock *clock, lm_error *err) {
    while (!lm_generator_is_done(generator)) {
        int64_t stops = lm_gives_way_to_any_stop(clock);
        lm_comm_all_reduce(clock->comm, &stops, 1, LM_I64, LM_REDUCE_MAX);
        if (stops) return lm_fail(err, "the run has to stop");
        LM_TRY(lm_generator_step(generator, err));
    }
    return LM_OK;
}

/* Leaves a C string, in which '?' stands for NUL. */
static lm_status decode(lm_continuation *continuation, const lm_samples *samples, const lm_generator *generator,
                        lm_error *err) {
    lm_continuation_start(continuation, samples->tokenizer, &samples->prompt);
    for (int64_t i = samples->prompt.count; i < generator->ids.count - generator->met_eos; i++)
        LM_TRY(lm_continuation_add(continuation, generator->ids.data[i], err));
    LM_TRY(lm_continuation_finish(continuation, err));
    lm_text *text = &continuation->text;
    for (int64_t i = 0; i < text->bytes; i++)
        if (text->data[i] == 0) text->data[i] = '?';
    lm_text_append(text, "", 1);
    return LM_OK;
}

/* In quotes and with escapes, so that it stays one line of the log. */
static void show(int64_t update, const char *prompt, const char *text) {
    json_t *whole = json_sprintf("%s%s", prompt, text);
    char *quoted = lm_json_text(whole, JSON_ENCODE_ANY);
    lm_log("update %" PRId64 ": sample %s", update, quoted);
    free(quoted);
    json_decref(whole);
}

lm_status lm_samples_take(lm_run *run, lm_error *err) {
    const lm_train_options *o = &run->options;
    const lm_ids *prompt = &run->samples.prompt;
    int64_t update = run->counts.step;
    lm_generator generator = {.pass = &run->pass, .sampling = o->sampling, .seed = (uint64_t)o->seed};
    lm_continuation continuation = {0};
    lm_ids_reserve(&generator.ids, prompt->count);
    for (int64_t i = 0; i < prompt->count; i++)
        lm_ids_push(&generator.ids, prompt->data[i]);

    lm_watchdog_enter("the sample after update", update);
    lm_error cause;
    lm_status status = LM_OK;
    if (generate(&generator, &run->clock, &cause) ||
        (run->comm->rank == 0 && decode(&continuation, &run->samples, &generator, &cause))) {
        lm_log("warning: update %" PRId64 " has no sample: %s", update, cause.message);
    } else if (run->comm->rank == 0) {
        show(update, o->prompt, (const char *)continuation.text.data);
        status = lm_metrics_add_sample(&run->metrics, update, o->prompt, (const char *)continuation.text.data, err);
    }
    lm_continuation_free(&continuation);
    lm_generator_free(&generator);
    return lm_agree(run->comm, status, err);
}

void lm_samples_close(lm_samples *samples) {
    lm_tokenizer_free(samples->tokenizer);
    free(samples->prompt.data);
    *samples = (lm_samples){0};
}
