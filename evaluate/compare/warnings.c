/* This file finds what makes a comparison unfair. */
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "evaluate/compare/comparison.h"

void lm_comparison_warn(lm_comparison *c, const char *format, ...) {
    char text[2 * sizeof(lm_path)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    char *line = lm_printable(text);
    json_array_append_new(c->warnings, json_string(line));
    free(line);
}

/* Each of the next functions gives a text that fair runs share, or an empty one where the run does not say. */

static lm_path training_data(const lm_record *run) {
    return lm_path_of("%s", lm_text_in(run->settings, LM_DATA_HASH_KEY));
}

static lm_path validation_data(const lm_record *run) {
    return lm_path_of("%s", lm_record_validation(run).data_hash);
}

static lm_path tokenizer(const lm_record *run) {
    return lm_path_of("%s", lm_text_in(run->settings, LM_TOKENIZER_HASH_KEY));
}

static lm_path sequence_shape(const lm_record *run) {
    return lm_path_of("%s sequences of %.0f", lm_text_in(run->options, "layout"),
                      lm_number_in(run->options, "max_length"));
}

/* No column counts what went into --init_from's weights. A --continue_from that finds no optimizer's state is one. */
static lm_path first_weights(const lm_record *run) {
    const json_t *source = json_object_get(run->settings, LM_SOURCE_KEY);
    if (json_is_false(json_object_get(source, LM_CONTINUED_KEY))) return lm_path_of("those of --init_from");
    if (lm_text_in(run->options, "continue_from")[0]) return (lm_path){""};
    return lm_path_of(lm_text_in(run->options, "init_from")[0] ? "those of --init_from" : "random ones");
}

static lm_path scored_targets(const lm_record *run) {
    if (run->evaluation_count == 0) return (lm_path){""};
    return lm_path_of("%" PRId64, lm_last_evaluation(run)->validation.targets);
}

static const struct {
    const char *subject;
    lm_path (*of)(const lm_record *);
} SHARED[] = {
    {"training data", training_data},     {"validation data", validation_data},  {"tokenizer", tokenizer},
    {"layout or length", sequence_shape}, {"validation tokens", scored_targets}, {"first weights", first_weights},
};

static void compare_texts(lm_comparison *c, const char *subject, lm_path (*of)(const lm_record *)) {
    const lm_record *first = NULL, *odd = NULL;
    int others = -1;
    for (const lm_record *run = c->runs; run < c->runs + c->run_count; run++) {
        if (!of(run).text[0]) continue;
        if (!first) first = run;
        if (strcmp(of(run).text, of(first).text) != 0 && ++others == 0) odd = run;
    }
    if (odd)
        lm_comparison_warn(c, "the runs differ in %s: %s has %s, but %s has %s%s", subject, first->name, of(first).text,
                           odd->name, of(odd).text, others ? lm_path_of(" (and %d more differ)", others).text : "");
}

static double padded_tokens_per_step(const lm_record *run) {
    return lm_number_in(run->options, "total_batch_size") * lm_number_in(run->options, "max_length");
}

static double budget(const lm_record *run) {
    return run->last_step * padded_tokens_per_step(run);
}

/* One budget gives lengths that differ by less than a step, when the batches differ. Under --by_size, each size has its
 * own budget. */
static void compare_budgets(lm_comparison *c, int size) {
    const lm_record *least = NULL, *most = NULL;
    for (const lm_table_row *row = c->rows; row < c->rows + c->row_count; row++) {
        const lm_record *run = row->first;
        if (c->options.by_size && row->size != size) continue;
        if (!least || budget(run) < budget(least) || isnan(budget(least))) least = run;
        if (!most || budget(run) > budget(most) || isnan(budget(most))) most = run;
    }
    if (least && most &&
        budget(most) - budget(least) >= fmax(padded_tokens_per_step(most), padded_tokens_per_step(least)))
        lm_comparison_warn(
            c, "the runs differ in token budget: %s has %.0f padded tokens, but %s has %.0f, or %.1f%% more",
            least->name, budget(least), most->name, budget(most), 100 * (budget(most) / budget(least) - 1));
}

static const char *option_known_by_path(const lm_table_row *row) {
    for (const lm_record *run = row->first; run; run = run->next_in_row)
        if (run->known_by_path) return run->known_by_path;
    return NULL;
}

static lm_path describe(const lm_evaluation *evaluation) {
    const lm_validation *v = &evaluation->validation;
    return lm_path_of("step %" PRId64 " scored %" PRId64 " tokens of %s in %s sequences of %" PRId64, evaluation->step,
                      v->targets, v->data_hash[0] ? v->data_hash : "unknown data", v->layout, v->max_length);
}

void lm_comparison_find_warnings(lm_comparison *c) {
    for (int i = 0; i < LM_COUNT_OF(SHARED); i++)
        compare_texts(c, SHARED[i].subject, SHARED[i].of);
    for (int size = 0; size < (c->options.by_size ? (int)json_array_size(c->sizes) : 1); size++)
        compare_budgets(c, size);
    for (const lm_table_row *row = c->rows; row < c->rows + c->row_count; row++) {
        if (row->scored_step < row->first->last_step)
            lm_comparison_warn(c, "%s: its perplexity is that of step %.0f of %.0f", row->name, row->scored_step,
                               row->first->last_step);
        if (row->first->first_step > 1 && lm_text_in(row->first->options, "continue_from")[0])
            lm_comparison_warn(c, "%s: continues another run, so its time and memory leave out steps 1 to %" PRId64,
                               row->name, row->first->first_step - 1);
        if (row->diverged_runs > 0 && row->diverged_runs < row->runs)
            lm_comparison_warn(c, "%s: %d of its %d seeds diverged, and its perplexity is that of the others",
                               row->name, row->diverged_runs, row->runs);
        if (row->scored_runs > 0 && row->scored_runs + row->diverged_runs < row->runs)
            lm_comparison_warn(c, "%s: only %d of its %d seeds were evaluated at step %.0f", row->name,
                               row->scored_runs, row->runs, row->scored_step);
        if (row->runs > 1 && option_known_by_path(row))
            lm_comparison_warn(c, "%s: its seeds are pooled by the path of --%s, whose content was not recorded",
                               row->name, option_known_by_path(row));
    }
    for (const lm_record *run = c->runs; run < c->runs + c->run_count; run++) {
        if (run->other_evaluations > 0)
            lm_comparison_warn(
                c, "%s: %" PRId64 " of its scores cannot be compared with its last, and are left out: %s, but %s",
                run->name, run->other_evaluations, describe(&run->last_other).text,
                describe(lm_last_evaluation(run)).text);
        if (run->damaged_lines > 0)
            lm_comparison_warn(c, "%s: line %" PRId64 ": damaged or out of order, so left out (%" PRId64 " in all)",
                               lm_path_join(run->path, LM_METRICS_FILE).text, run->first_damaged_line,
                               run->damaged_lines);
    }
}
