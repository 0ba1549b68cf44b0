/* lm-eval's own command prints loss and perplexity, on token data or on text. */
#include <inttypes.h>

#include "common/base/log.h"
#include "common/foreign/advice.h"
#include "common/model/data_check.h"
#include "evaluate/commands.h"
#include "evaluate/scoring/loss_stats.h"
#include "evaluate/scoring/raw_text.h"
#include "evaluate/scoring/series.h"

typedef struct {
    const char *data_path, *eos_token;
    lm_layout layout;
    int64_t max_length, stride, max_tokens, legacy_rows, batch_size;
} eval_options;

static const lm_option option_table[] = {
    {LM_OPTION(eval_options, data_path, LM_OPT_TEXT), NULL,
     "a dataset .h5, a token .bin, or text in any form that lm-tokenize reads: a file, a folder, a pattern or -",
     "PATH", .required = true},
    {LM_OPTION(eval_options, layout, LM_OPT_CHOICE), NULL,
     "how documents are cut into sequences. The default is pad, or stream for a bare .bin", .choices = lm_layout_names},
    {LM_OPTION(eval_options, max_length, LM_OPT_COUNT), "256", "the sequence length, in tokens", .min = 1,
     .max = LM_MAX_LENGTH},
    {LM_OPTION(eval_options, stride, LM_OPT_COUNT), NULL,
     "score whole documents, or a stream as one text, in windows of --max_length that advance by this many tokens",
     .min = 1, .max = LM_MAX_LENGTH},
    {LM_OPTION(eval_options, max_tokens, LM_OPT_COUNT), "10M",
     "score whole sequences from the start of the data until they hold this many targets. With --stride, take whole "
     "documents",
     .min = 1},
    {LM_OPTION(eval_options, legacy_rows, LM_OPT_COUNT), NULL,
     "also print legacy_perplexity, the slightly too low figure of GaLore's evaluation loop. N is the paper's batch "
     "size times its ranks",
     .min = 1, .max = LM_MAX_BATCH_SEQUENCES},
    {LM_OPTION(eval_options, batch_size, LM_OPT_COUNT), NULL,
     "the sequences in a micro-batch, which changes no result. The default holds about 4,096 tokens, or 16,384 on a "
     "GPU",
     .min = 1, .max = LM_MAX_BATCH_SEQUENCES},
    {LM_OPTION(eval_options, eos_token, LM_OPT_TEXT), NULL,
     "the token that ends each document of text, in place of the tokenizer's own", "TOKEN"},
    {NULL},
};

static const char SCORING_NOTES[] =
    "If pad would use under a tenth of the tokens, and you give none of --layout, --stride and --legacy_rows, a "
    "checkpoint of a pack or stream run is scored in its run's layout. A pad run keeps pad on its own training or "
    "validation data. In any other case you must name a layout.\n"
    "A sequence longer than the model's max_position_embeddings gets a warning, and one longer than its "
    "sliding_window is refused.\n"
    "With --stride, a document that does not open with a start token gets the end token before it, so that its "
    "first token is scored too. bits_per_byte includes the end tokens. It is printed only if no token goes "
    "unscored: with --stride over documents, or for whole pad sequences that open with a start token.\n"
    "--legacy_rows takes batches of pad sequences until they hold more than --max_tokens tokens, and changes no "
    "other figure. The papers also shuffle the documents, compute in bf16 and take a mean on each rank. Those "
    "steps are not repeated.\n";

static const char READING_NOTES[] =
    "Text is read as 'lm-tokenize --help' describes, and only as far as --max_tokens needs. Each rank holds 4 "
    "bytes for each of its tokens. Even with --skip_bad, text that is not UTF-8 is refused if it comes from a "
    "pipe, or shows only after 64 MiB.\n";

static const char NOTES[] =
    "With D documents, of which one has n targets and the summed loss l, the standard errors are:\n"
    "  loss_stderr = sqrt(D / (D - 1) * sum((l - loss * n)^2)) / sum(n)\n"
    "  perplexity_stderr = perplexity * loss_stderr\n"
    "They overstate the error of a difference between two models on the same documents. A bare .bin has no "
    "documents, so its sequences take their place, under the key rows.\n"
    "Low-rank factors are merged in fp32 and then rounded, whereas a 16-bit run rounds each factor. Such a run's "
    "eval_loss therefore agrees only within that rounding.\n";

typedef struct {
    eval_options options;
    lm_series_options series;
    lm_reading reading;
    lm_loading loading;
    lm_corpus corpus;
    lm_eval_spec spec;
    lm_coverage coverage;
    bool has_scored;

    /* These are opened anew for each model. */
    lm_eval_loader loader;
    lm_scorer scorer;
    lm_eval_requests requests;
} evaluation;

static lm_status check_options(const eval_options *o, lm_error *err) {
    if (o->stride == LM_UNSET) return LM_OK;
    if (o->stride > o->max_length)
        return lm_refuse(err,
                         "--stride %" PRId64 " would leave gaps between windows of %" PRId64
                         " tokens; lower it, or raise --max_length",
                         o->stride, o->max_length);
    if (o->legacy_rows != LM_UNSET)
        return lm_refuse(err, "--legacy_rows repeats a loop that has no sliding window; leave it or --stride out");
    if (o->layout == LM_LAYOUT_PAD || o->layout == LM_LAYOUT_PACK)
        return lm_refuse(err,
                         "--stride scores whole documents, and --layout %s cuts them; leave --layout out, or give "
                         "stream to score all as one text",
                         lm_layout_names[o->layout]);
    return LM_OK;
}

static lm_status advise(const evaluation *e, lm_status status, lm_error *err) {
    const lm_model_source *model = &e->loading.source;
    lm_data_use use = {true, e->series.tokenizer_path, e->reading.text_field};
    if (!use.tokenizer && model->tokenizer.json) use.tokenizer = model->folder.text;
    return lm_advise_conversion(status, e->options.data_path, use, err);
}

static lm_status open_corpus(evaluation *e, lm_error *err) {
    const eval_options *o = &e->options;
    const lm_comm *comm = e->loading.device.comm;
    bool is_text = comm->rank == 0 && lm_is_raw_text(o->data_path);
    lm_comm_broadcast(comm, &is_text, sizeof is_text, 0);
    if (!is_text) {
        LM_TRY(lm_agree(comm, advise(e, lm_corpus_open(&e->corpus, o->data_path, err), err), err));
        return lm_check_data_once(&e->corpus, comm, NULL, err);
    }
    lm_status status = lm_loading_open_tokenizer(&e->loading, e->series.tokenizer_path, o->eos_token, err);
    LM_TRY(lm_agree(comm, e->series.tokenizer_path ? status : advise(e, status, err), err));
    return advise(e, lm_raw_text_read(&e->corpus, o->data_path, &e->reading, &e->spec, &e->loading, err), err);
}

static lm_status open_data(void *context, lm_error *err) {
    evaluation *e = context;
    const eval_options *o = &e->options;
    e->spec = (lm_eval_spec){.layout = o->layout,
                             .max_length = o->max_length,
                             .stride = lm_max(o->stride, 0),
                             .max_tokens = o->max_tokens,
                             .legacy_rows = lm_max(o->legacy_rows, 0)};
    LM_TRY(open_corpus(e, err));
    lm_status status = lm_eval_spec_choose_layout(&e->spec, &e->coverage, &e->corpus, &e->loading.source, err);
    return lm_agree(e->loading.device.comm, status, err);
}

static void log_coverage(const evaluation *e) {
    const char *layout = lm_layout_names[e->spec.layout];
    bool is_the_runs = e->spec.layout != lm_layout_resolve(e->options.layout, &e->corpus);
    lm_path subject = e->spec.stride ? lm_path_of("the sliding window")
                      : is_the_runs  ? lm_path_of("padding would lose most of it, so the run's %s layout", layout)
                                     : lm_path_of("the %s layout", layout);
    lm_token_limit limit = {e->loader.stops_early ? "--max_tokens" : NULL, e->loader.targets};
    lm_coverage_log(&e->corpus, e->coverage, subject.text, limit);
}

static void warn_of_misleading_figures(const lm_eval_loader *loader, const lm_model_config *config) {
    if (loader->max_seqlen > config->max_position_embeddings)
        lm_log("warning: the model is made for %" PRId64 " positions, and sequences have up to %" PRId64,
               config->max_position_embeddings, loader->max_seqlen);
    if (loader->legacy_lacks_data)
        lm_log("warning: %s ends before the papers' loop has its --max_tokens, so legacy_perplexity has fewer batches "
               "and is lower than theirs would be",
               loader->corpus->path);
}

static void log_work(evaluation *e) {
    const lm_loading *loading = &e->loading;
    const lm_eval_spec *spec = &e->loader.spec;
    if (!e->has_scored && !loading->tokenizer) {
        lm_model_source_compare_tokenizer(&loading->source, &e->corpus.tokenizer, e->options.data_path);
        if (e->series.tokenizer_path || e->options.eos_token)
            lm_log("%s holds tokens, so --tokenizer_path and --eos_token are not used", e->options.data_path);
    }
    if (!e->has_scored) lm_device_log_choice(&loading->device_options);
    if (!e->has_scored) warn_of_misleading_figures(&e->loader, &loading->source.config);
    if (!e->has_scored) log_coverage(e);
    e->has_scored = true;
    lm_path cut = !spec->stride
                      ? lm_path_of("in the %s layout", lm_layout_names[spec->layout])
                      : lm_path_of("over %s, with a stride of %" PRId64,
                                   spec->layout == LM_LAYOUT_PAD ? "whole documents" : "one text", spec->stride);
    lm_log("%s: %" PRId64 " %s of %" PRId64 " %s, in %s, on %d x %s", loading->source.folder.text, e->loader.sequences,
           spec->stride ? "windows" : "sequences", spec->max_length, cut.text,
           lm_float_dtype_names[loading->model.dtype], loading->device.comm->world_size, loading->device.description);
}

static lm_status score_requests(json_t **figures, evaluation *e, lm_error *err) {
    const lm_comm *comm = e->loading.device.comm;
    lm_eval_requests *requests = &e->requests;
    lm_loss_stats stats = {&e->loader};
    int64_t targets = 0;
    for (lm_status status = LM_OK;;) {
        const double *losses;
        if (!status) status = lm_eval_loader_next(requests, &e->loader, e->scorer.round_requests, err);
        LM_TRY(lm_agree(comm, status, err));
        if (requests->count == 0) break;
        LM_TRY(lm_scorer_run(&losses, &e->scorer, requests->items, requests->count, requests->ids.data, err));
        status = lm_loss_stats_add(&stats, requests, losses, err);
        targets += requests->targets;
    }
    lm_log("scored %" PRId64 " tokens, at %.1f a second", targets, (double)targets / (lm_now() - e->scorer.started));
    *figures = lm_loss_stats_finish(&stats);
    return LM_OK;
}

static lm_status score_model(json_t **figures, void *context, lm_error *err) {
    evaluation *e = context;
    const eval_options *o = &e->options;
    lm_eval_loader_close(&e->loader);
    lm_scorer_close(&e->scorer);
    e->spec.vocab_size = e->loading.source.config.vocab_size;
    lm_watchdog_enter("the evaluation", -1);
    LM_TRY(lm_agree(e->loading.device.comm, lm_eval_loader_open(&e->loader, &e->corpus, e->spec, err), err));
    LM_TRY(lm_scorer_open(&e->scorer, &e->loading, (lm_workload){e->loader.positions, e->loader.max_seqlen},
                          o->batch_size == LM_UNSET ? LM_UNSET : o->batch_size * o->max_length, err));
    log_work(e);
    return score_requests(figures, e, err);
}

lm_status lm_evaluate(const lm_comm *comm, int argc, char **argv, lm_error *err) {
    evaluation e = {0};
    lm_command command = {
        .program = "lm-eval",
        .summary = "Prints a model's token-weighted loss and perplexity. Runs alone, or under mpiexec or srun.",
        .usage = "--checkpoint DIR --data_path PATH [options]",
        .examples = "  lm-eval --checkpoint runs/60m --data_path data/validation.h5 --legacy_rows 512\n"
                    "  lm-eval --checkpoint runs/60m --all_checkpoints --data_path c4-validation.00000.json.gz --json\n"
                    "  mpiexec -n 4 lm-eval --checkpoint export --data_path book.txt --split file --max_length 1024 "
                    "--stride 512\n",
        .notes = NOTES,
        .groups = {{"Model and result", lm_series_option_table, &e.series},
                   {"Scoring", option_table, &e.options, .notes = SCORING_NOTES},
                   {"Reading text", lm_reading_options, &e.reading, .notes = READING_NOTES}},
    };
    lm_loading_add_options(&command, &e.loading);
    lm_status status = lm_agree(comm, lm_command_parse(&command, argc, argv, err), err);
    if (!status && !command.answered) status = check_options(&e.options, err);
    if (!status && !command.answered)
        status = lm_series_run(&e.series, (lm_series_task){&e, open_data, score_model}, &e.loading, comm, err);
    if (!status) lm_command_log_ignored(&command);
    if (!status && !command.answered && !e.loading.tokenizer)
        lm_command_log_idle(&command, lm_reading_options, "--data_path holds tokens");
    lm_loading_close(&e.loading);
    lm_scorer_close(&e.scorer);
    lm_eval_loader_close(&e.loader);
    lm_eval_requests_free(&e.requests);
    lm_corpus_close(&e.corpus);
    lm_command_free(&command);
    return status;
}
