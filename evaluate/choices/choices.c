/* lm-eval choices prints the fraction of questions whose right ending the model finds likeliest. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/results.h"
#include "evaluate/choices/questions.h"
#include "evaluate/commands.h"
#include "evaluate/scoring/series.h"

typedef struct {
    const char *data_path;
    int64_t max_questions, max_length, batch_size;
    bool verbatim, per_question;
} choices_options;

static const lm_option option_table[] = {
    {LM_OPTION(choices_options, data_path, LM_OPT_TEXT), NULL,
     "the questions, as JSON (also in gzip or zstd), Parquet, Arrow, a save_to_disk folder, or - for standard input",
     "FILE", .required = true},
    {LM_OPTION(choices_options, max_questions, LM_OPT_COUNT), NULL, "score only the first N questions", .min = 1},
    {LM_OPTION(choices_options, max_length, LM_OPT_COUNT), NULL,
     "the sequence length, by default the model's max_position_embeddings. A longer context loses its start", .min = 1,
     .max = LM_MAX_LENGTH},
    {LM_OPTION(choices_options, verbatim, LM_OPT_SWITCH), NULL,
     "use the texts as they are, without the prompts and the cleaning of EleutherAI's harness"},
    {LM_OPTION(choices_options, per_question, LM_OPT_SWITCH), NULL,
     "first print a line of JSON for each question, with the keys line, label, pick, pick_norm, log_likelihoods and "
     "tokens"},
    {LM_OPTION(choices_options, batch_size, LM_OPT_COUNT), NULL,
     "the full-length sequences in a micro-batch, which changes no result. The default holds about 4,096 tokens, or "
     "16,384 on a GPU",
     .min = 1, .max = LM_MAX_BATCH_SEQUENCES},
    {NULL},
};

static const char QUESTION_NOTES[] =
    "A record may have 1 MiB and from 2 to 1,024 choices. A null counts as a missing field. The fields decide "
    "which of the harness's prompts is used:\n"
    "  HellaSwag    activity_label, ctx_a and ctx_b (or ctx), endings\n"
    "  ARC          question, and choices with text and label; or both inside question\n"
    "  PIQA         goal, sol1, sol2\n"
    "  SIQA         context, question, answerA to answerC\n"
    "  WinoGrande   sentence, option1, option2\n"
    "  your own     ctx, context, query, prompt or question_stem; endings, choices or options\n"
    "Your own context is used as it is. A field named question follows it in ARC's form, which is 'Question: ...', "
    "a line break and 'Answer:'.\n"
    "The answer stands in label, gold, answerKey or answer. If the choices have labels, it is one of them. "
    "Otherwise it is a number from 0 (from 1 in SIQA and WinoGrande), a letter from A, or the correct choice's "
    "text. An ambiguous answer is refused. If the records of NAME.jsonl have no answers, they are read from "
    "NAME-labels.lst, which has a line for each question and at most 16 MiB.\n";

static const char NOTES[] =
    "Each choice gets the log-likelihood of a space and its text, after the context. The highest wins, and a tie "
    "goes to the first. acc uses the log-likelihood as it is. acc_norm divides it by the choice's characters, "
    "acc_bytes by its UTF-8 bytes, and acc_tokens by its tokens.\n"
    "As in the harness, a choice's tokens are those of the whole text after as many as the context has alone, and "
    "spaces at the end of the context belong to the choice. A tokenizer's start token is kept, and an end token "
    "that it appends is left out.\n";

/* An ending's log-likelihood is divided by one of these. */
typedef enum { BY_NOTHING, BY_CHARACTERS, BY_BYTES, BY_TOKENS, NORMALIZATIONS } normalization;

static const char *const ACCURACY_NAMES[NORMALIZATIONS] = {"acc", "acc_norm", "acc_bytes", "acc_tokens"};

typedef struct {
    choices_options options;
    lm_series_options series;
    lm_loading loading;
    lm_questions questions;
    lm_scorer scorer;
    double *log_likelihoods; /* [questions.choices.count] */
    bool has_scored;
} examination;

static lm_status read_questions(void *context, lm_error *err) {
    examination *e = context;
    const choices_options *o = &e->options;
    int64_t model_length = lm_min(e->loading.source.config.max_position_embeddings, LM_MAX_LENGTH);
    lm_question_reading reading = {o->data_path, o->max_questions,
                                   o->max_length == LM_UNSET ? model_length : o->max_length, o->verbatim};
    lm_status status = lm_loading_open_tokenizer(&e->loading, e->series.tokenizer_path, NULL, err);
    LM_TRY(lm_agree(e->loading.device.comm, status, err));
    LM_TRY(lm_questions_read(&e->questions, &reading, &e->loading, err));
    e->log_likelihoods = lm_alloc(e->questions.choices.count, sizeof *e->log_likelihoods);
    return LM_OK;
}

static lm_status score_choices(examination *e, lm_error *err) {
    const lm_eval_requests *choices = &e->questions.choices;
    for (int64_t first = 0, end = 0; first < choices->count; first = end) {
        const double *loss;
        end = lm_min(first + e->scorer.round_requests, choices->count);
        LM_TRY(lm_scorer_run(&loss, &e->scorer, choices->items + first, end - first, choices->ids.data, err));
        for (int64_t i = first; i < end; i++) {
            e->log_likelihoods[i] = 0;
            for (int32_t target = 0; target < choices->items[i].scored; target++)
                e->log_likelihoods[i] -= *loss++;
        }
    }
    return LM_OK;
}

static double normalized(const examination *e, int64_t choice, normalization by) {
    lm_ending_size size = e->questions.sizes[choice];
    int32_t lengths[NORMALIZATIONS] = {1, size.characters, size.bytes, e->questions.choices.items[choice].scored};
    return lengths[by] > 0 ? e->log_likelihoods[choice] / lengths[by] : -INFINITY;
}

static bool are_the_same(const lm_eval_requests *choices, int64_t first, int64_t second) {
    lm_eval_request a = choices->items[first], b = choices->items[second];
    return a.positions == b.positions && a.scored == b.scored &&
           memcmp(choices->ids.data + a.first, choices->ids.data + b.first, (a.positions + 1) * sizeof(int32_t)) == 0;
}

/* A choice that a question repeats must tie with itself, which the rounding in two micro-batches would not let it. */
static void equalize_repeats(examination *e, const lm_question *question) {
    for (int64_t later = question->first + 1; later < question->first + question->count; later++)
        for (int64_t earlier = question->first; earlier < later; earlier++)
            if (are_the_same(&e->questions.choices, earlier, later))
                e->log_likelihoods[later] = e->log_likelihoods[earlier];
}

/* The first of equal choices wins. */
static int pick(const examination *e, const lm_question *question, normalization by) {
    int best = 0;
    for (int i = 1; i < question->count; i++)
        if (normalized(e, question->first + i, by) > normalized(e, question->first + best, by)) best = i;
    return best;
}

static void print_question(const examination *e, const lm_question *question) {
    json_t *log_likelihoods = json_array(), *tokens = json_array();
    for (int64_t i = question->first; i < question->first + question->count; i++) {
        json_array_append_new(log_likelihoods, json_real(e->log_likelihoods[i]));
        json_array_append_new(tokens, json_integer(e->questions.choices.items[i].scored));
    }
    lm_print_json(json_pack("{s:I, s:i, s:i, s:i, s:o, s:o}", "line", (json_int_t)question->line, "label",
                            question->label, "pick", pick(e, question, BY_NOTHING), "pick_norm",
                            pick(e, question, BY_CHARACTERS), "log_likelihoods", log_likelihoods, "tokens", tokens),
                  0);
}

static json_t *accuracies(const examination *e) {
    const lm_questions *questions = &e->questions;
    json_t *figures = json_object();
    for (normalization by = 0; by < NORMALIZATIONS; by++) {
        int64_t right = 0;
        for (int64_t i = 0; i < questions->count; i++)
            right += pick(e, &questions->items[i], by) == questions->items[i].label;
        double count = (double)questions->count, accuracy = (double)right / count;
        json_object_set_new(figures, ACCURACY_NAMES[by], json_real(accuracy));
        if (count > 1 && by <= BY_CHARACTERS)
            json_object_set_new(figures, lm_path_of("%s_stderr", ACCURACY_NAMES[by]).text,
                                json_real(sqrt(accuracy * (1 - accuracy) / (count - 1))));
    }
    json_object_set_new(figures, "questions", json_integer(questions->count));
    return figures;
}

static void log_work(examination *e) {
    const lm_loading *loading = &e->loading;
    if (loading->device.comm->rank != 0) return;
    if (!e->has_scored) lm_device_log_choice(&loading->device_options);
    if (!e->has_scored && e->questions.shortened > 0)
        lm_log("warning: %" PRId64 " choices lose the start of their context to --max_length", e->questions.shortened);
    e->has_scored = true;
    lm_log("%s: %" PRId64 " questions, prompted by %s, in %s, on %d x %s", loading->source.folder.text,
           e->questions.count, e->questions.form, lm_float_dtype_names[loading->model.dtype],
           loading->device.comm->world_size, loading->device.description);
}

static lm_status score_model(json_t **figures, void *context, lm_error *err) {
    examination *e = context;
    const lm_eval_requests *choices = &e->questions.choices;
    int64_t sequences = e->options.batch_size;
    lm_scorer_close(&e->scorer);
    lm_watchdog_enter("the evaluation", -1);
    LM_TRY(lm_scorer_open(&e->scorer, &e->loading, (lm_workload){choices->positions, choices->max_seqlen},
                          sequences == LM_UNSET ? LM_UNSET : sequences * choices->max_seqlen, err));
    log_work(e);
    LM_TRY(score_choices(e, err));
    for (int64_t i = 0; i < e->questions.count; i++) {
        equalize_repeats(e, &e->questions.items[i]);
        if (e->options.per_question && e->loading.device.comm->rank == 0) print_question(e, &e->questions.items[i]);
    }
    *figures = accuracies(e);
    return LM_OK;
}

lm_status lm_choices(const lm_comm *comm, int argc, char **argv, lm_error *err) {
    examination e = {0};
    lm_command command = {
        .program = "lm-eval choices",
        .summary = "Prints a model's zero-shot accuracy on multiple-choice questions, such as HellaSwag's.",
        .usage = "--checkpoint DIR --data_path FILE [options]",
        .examples =
            "  lm-eval choices --checkpoint runs/60m --data_path hellaswag_val.jsonl\n"
            "  mpiexec -n 4 lm-eval choices --checkpoint runs/60m --all_checkpoints --data_path arc.jsonl --json\n",
        .notes = NOTES,
        .groups = {{"Model and result", lm_series_option_table, &e.series},
                   {"Questions", option_table, &e.options, .notes = QUESTION_NOTES}},
    };
    lm_loading_add_options(&command, &e.loading);
    lm_status status = lm_agree(comm, lm_command_parse(&command, argc, argv, err), err);
    if (!status && !command.answered)
        status = lm_series_run(&e.series, (lm_series_task){&e, read_questions, score_model}, &e.loading, comm, err);
    lm_loading_close(&e.loading);
    lm_scorer_close(&e.scorer);
    lm_questions_free(&e.questions);
    free(e.log_likelihoods);
    if (!status) lm_command_log_ignored(&command);
    lm_command_free(&command);
    return status;
}
