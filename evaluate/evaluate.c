#include "evaluate/evaluate.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/command.h"
#include "common/base/log.h"
#include "common/model/scoring.h"
#include "common/runtime/runtime.h"
#include "common/runtime/watchdog.h"

typedef struct {
    const char *checkpoint, *data_path;
    lm_layout layout;
    int64_t max_length, max_tokens, batch_size;
    bool json;
} eval_options;

static const lm_option option_table[] = {
    {LM_OPTION(eval_options, checkpoint, LM_OPT_TEXT), NULL,
     "a model_<step> folder, a save_dir or a Hugging Face folder", "DIR", .required = true},
    {LM_OPTION(eval_options, data_path, LM_OPT_TEXT), NULL, "a dataset .h5 or a token .bin", "PATH", .required = true},
    {LM_OPTION(eval_options, layout, LM_OPT_CHOICE), NULL,
     "how rows are cut; by default pad, or stream for a bare .bin", .choices = lm_layout_names},
    {LM_OPTION(eval_options, max_length, LM_OPT_COUNT), "256", "tokens in a row", .min = 1, .max = LM_MAX_LENGTH},
    {LM_OPTION(eval_options, max_tokens, LM_OPT_COUNT), "10M",
     "take whole rows, in file order, until this many targets", .min = 1},
    {LM_OPTION(eval_options, batch_size, LM_OPT_COUNT), NULL,
     "full rows in a micro-batch, by default about 4,096 tokens, or 16,384 on a GPU; it does not change the result",
     .min = 1, .max = LM_MAX_BATCH_ROWS},
    {LM_OPTION(eval_options, json, LM_OPT_SWITCH), NULL, "print one JSON object with loss, perplexity and tokens"},
    {NULL},
};

typedef struct {
    eval_options options;
    lm_device_options device_options;
    lm_watchdog_options watchdog;
    lm_device device;
    lm_model_source source;
    lm_scoring_data data;
    lm_plan plan;
    lm_model model;
    lm_pass pass;
} evaluation;

static lm_status prepare(evaluation *e, const char *folder, const lm_ranks *ranks, lm_error *err) {
    const eval_options *o = &e->options;
    int64_t rows = o->batch_size != LM_UNSET ? o->batch_size : lm_max(1, e->device.micro_batch_tokens / o->max_length);

    LM_TRY(lm_model_source_open(&e->source, folder, err));
    lm_loader_spec spec = {.layout = o->layout,
                           .max_length = o->max_length,
                           .vocab_size = e->source.config.vocab_size,
                           .capacity = rows * o->max_length,
                           .rank = ranks->rank,
                           .ranks = ranks->count};
    LM_TRY(lm_scoring_data_open(&e->data, o->data_path, spec, o->max_tokens, err));

    lm_model_config merged = e->source.config;
    merged.layers = (lm_layers){0};
    lm_model_plan(&e->model, &e->plan, &e->device, &merged, (lm_dtype)e->device_options.dtype, (lm_storage){0});
    lm_pass_plan(&e->pass, &e->plan, &e->model, lm_min(rows, e->data.rows) * o->max_length, o->max_length,
                 LM_RECOMPUTE_NOTHING);
    LM_TRY(lm_plan_commit(&e->plan, &e->device, err));
    lm_pass_prepare(&e->pass);
    return lm_model_load(&e->model, &e->source, err);
}

static lm_status print_score(const lm_score *score, bool as_json, lm_error *err) {
    json_t *object = json_pack("{s:f, s:f, s:I}", "loss", score->loss, "perplexity", score->perplexity, "tokens",
                               (json_int_t)score->tokens);
    char *text = lm_json_text(object, 0);
    if (as_json)
        printf("%s\n", text);
    else
        printf("loss %.6f  perplexity %.4f  tokens %" PRId64 "\n", score->loss, score->perplexity, score->tokens);
    free(text);
    json_decref(object);
    return lm_flush_results(err);
}

static lm_status run(evaluation *e, const lm_ranks *ranks, lm_error *err) {
    lm_score score;
    lm_watchdog_set_timeouts(e->watchdog);
    lm_path folder;
    LM_TRY(lm_model_source_find(&folder, e->options.checkpoint, LM_CHECKPOINT_WEIGHTS, lm_readers_of(ranks), err));
    LM_TRY(lm_device_open(&e->device, ranks, &e->device_options, err));
    LM_TRY(lm_agree(ranks, prepare(e, folder.text, ranks, err), err));
    lm_model_source_compare_tokenizer(&e->source, &e->data.corpus.tokenizer, e->options.data_path);
    lm_device_log_choice(&e->device_options);
    lm_log("%s: %" PRId64 " rows of %" PRId64 " in the %s layout, in %s, on %d x %s", e->source.folder.text,
           e->data.rows, e->options.max_length, lm_layout_names[e->data.loader.spec.layout],
           lm_float_dtype_names[e->model.dtype], ranks->count, e->device.description);
    lm_watchdog_enter("the evaluation", -1);
    LM_TRY(lm_score_model(&score, &e->pass, &e->data, true, err));
    return ranks->rank == 0 ? print_score(&score, e->options.json, err) : LM_OK;
}

lm_status lm_evaluate(const lm_ranks *ranks, int argc, char **argv, lm_error *err) {
    evaluation e = {0};
    lm_command command = {
        .program = "lm-eval",
        .summary = "Prints a model's token-weighted loss and perplexity. Runs alone, or under mpiexec or srun.",
        .usage = "--checkpoint DIR --data_path PATH [options]",
        .examples = "  lm-eval --checkpoint runs/60m --data_path data/validation.h5\n"
                    "  mpiexec -n 4 lm-eval --checkpoint export --data_path val.bin --max_length 1024 --json\n",
        .groups = {{"Scoring", option_table, &e.options},
                   {"Device", lm_device_option_table, &e.device_options},
                   {"Dead or frozen ranks", lm_watchdog_option_table, &e.watchdog}},
    };
    lm_status status = lm_agree(ranks, lm_command_parse(&command, argc, argv, err), err);
    if (!status && !command.answered) status = run(&e, ranks, err);
    lm_plan_free(&e.plan);
    lm_pass_free(&e.pass);
    lm_model_free(&e.model);
    lm_scoring_data_close(&e.data);
    lm_model_source_close(&e.source);
    lm_device_close(&e.device);
    lm_command_free(&command);
    return status;
}
