/* Naming the runs, and gathering seeds into rows. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/files.h"
#include "common/base/memory.h"
#include "common/formats/run_record.h"
#include "evaluate/compare/comparison.h"

enum { MAX_NAMED_DIFFERENCES = 3 };

/* Options that change no figure of a row. Hashes stand for the paths of data. */
static const char INCIDENTAL[] =
    " seed save_dir data_path val_data_path tokenizer_path save_every checkpoint_interval keep_checkpoints"
    " keep_only_last_model claim_timeout wall_time stop_after max_bad_updates eval_every eval_at_begining"
    " watchdog_timeout watchdog_slow_timeout wandb_project_name model_name name tags"
    " prompt max_new_tokens temperature top_k top_p ";

static bool differs_in(const lm_record *a, const lm_record *b, const char *option) {
    const json_t *ours = json_object_get(a->options, option), *theirs = json_object_get(b->options, option);
    if (!ours || !theirs) return false; /* an older version had no such option */
    if (strstr(INCIDENTAL, lm_path_of(" %s ", option).text)) return false;
    if (json_is_number(ours) && json_is_number(theirs)) return json_number_value(ours) != json_number_value(theirs);
    if (strcmp(option, "model_config") == 0 && a->parameters == b->parameters)
        return strcmp(lm_path_stem(lm_text_in(a->options, option)).text,
                      lm_path_stem(lm_text_in(b->options, option)).text) != 0;
    return !json_equal(ours, theirs);
}

static bool is_same_setting(const lm_record *a, const lm_record *b) {
    static const char *const hashes[] = {LM_DATA_HASH_KEY, LM_VAL_DATA_HASH_KEY, LM_TOKENIZER_HASH_KEY};
    for (int i = 0; i < LM_COUNT_OF(hashes); i++)
        if (strcmp(lm_text_in(a->settings, hashes[i]), lm_text_in(b->settings, hashes[i])) != 0) return false;
    if (fabs(a->parameters - b->parameters) > 0) return false;
    const char *option;
    json_t *value;
    json_object_foreach(a->options, option, value) {
        if (differs_in(a, b, option)) return false;
    }
    return true;
}

/* A repeat of a seed says nothing about the spread, so it opens another row. */
static bool belongs(const lm_comparison *c, int index, int row) {
    const lm_record *run = &c->runs[index];
    for (const lm_record *other = c->runs; other < run; other++)
        if (other->row == row && (lm_number_in(run->options, "seed") == lm_number_in(other->options, "seed") ||
                                  !is_same_setting(run, other)))
            return false;
    return true;
}

static size_t shared_length(const char *a, const char *b, size_t limit) {
    size_t length = 0;
    while (length < limit && a[length] && a[length] == b[length])
        length++;
    while (length > 0 && (a[length] & 0xc0) == 0x80)
        length--;
    return length;
}

/* Of the ends of two names, leaving their first `start` bytes alone. */
static size_t shared_ending(const char *a, const char *b, size_t start, size_t limit) {
    size_t ours = strlen(a), theirs = strlen(b), length = 0;
    while (length < limit && start + length < ours && start + length < theirs &&
           a[ours - length - 1] == b[theirs - length - 1])
        length++;
    while (length > 0 && (a[ours - length] & 0xc0) == 0x80)
        length--;
    return length;
}

/* A pattern such as "seed*-adamw". */
static char *name_of_row(const lm_comparison *c, const lm_row *row) {
    const char *name = row->first->name;
    if (row->runs == 1) return lm_format("%s", name);
    size_t start = SIZE_MAX, end = SIZE_MAX;
    for (const lm_record *run = c->runs; run < c->runs + c->run_count; run++)
        if (run->row == row->first->row) start = shared_length(name, run->name, start);
    for (const lm_record *run = c->runs; run < c->runs + c->run_count; run++)
        if (run->row == row->first->row) end = shared_ending(name, run->name, start, end);
    if (start + end < 2) return lm_format("%s and %d more", name, row->runs - 1);
    return lm_format("%.*s*%s", (int)start, name, name + strlen(name) - end);
}

/* A run's name is its path, less the folders that all paths begin with. */
static void name_runs(lm_comparison *c) {
    size_t shared = SIZE_MAX;
    for (int i = 0; i < c->run_count; i++) {
        char *name = c->runs[i].name = lm_printable(c->runs[i].path);
        for (size_t end = strlen(name); end > 1 && name[end - 1] == '/';)
            name[--end] = '\0';
        shared = shared_length(c->runs[0].name, name, shared);
    }
    while (shared > 0 && c->runs[0].name[shared - 1] != '/')
        shared--;
    for (int i = 0; i < c->run_count; i++)
        memmove(c->runs[i].name, c->runs[i].name + shared, strlen(c->runs[i].name + shared) + 1);
}

static const lm_evaluation *evaluation_at(const lm_record *run, int64_t update) {
    for (int64_t i = run->evaluation_count - 1; i >= 0 && run->evaluations[i].update >= update; i--)
        if (run->evaluations[i].update == update) return &run->evaluations[i];
    return NULL;
}

/* Seeds are compared at one update, so a run that is behind holds its row back. */
static void score(lm_row *row, const lm_comparison *c, int index) {
    const lm_record *behind = NULL, *end = c->runs + c->run_count;
    for (const lm_record *run = c->runs; run < end; run++) {
        if (run->row != index || run->evaluation_count == 0) continue;
        if (!behind || run->evaluations[run->evaluation_count - 1].update < (int64_t)row->scored_update) behind = run;
        row->scored_update = (double)behind->evaluations[behind->evaluation_count - 1].update;
    }
    double mean = 0, squares = 0; /* Welford's */
    for (const lm_record *run = c->runs; behind && run < end; run++) {
        const lm_evaluation *found = run->row == index ? evaluation_at(run, (int64_t)row->scored_update) : NULL;
        if (!found) continue;
        double step = found->perplexity - mean;
        mean += step / ++row->scored_runs;
        squares += step * (found->perplexity - mean);
    }
    row->perplexity = row->scored_runs > 0 ? mean : NAN;
    row->spread = row->scored_runs > 1 ? sqrt(squares / (row->scored_runs - 1)) : NAN;
}

static char *method_of(const json_t *options) {
    const char *optimizer = lm_text_in(options, "optimizer"), *layers = lm_text_in(options, "peft_model");
    bool is_dense = !layers[0] || strcmp(layers, "full-rank") == 0;
    bool projects = strstr(optimizer, "lore") || strstr(optimizer, "fira") || strstr(optimizer, "apollo");
    double rank = lm_number_in(options, "rank");
    if (is_dense && lm_number_in(options, "opt_rank") > 0) rank = lm_number_in(options, "opt_rank");
    lm_path method = is_dense ? lm_path_of("%s", optimizer) : lm_path_of("%s + %s", layers, optimizer);
    if ((projects || !is_dense) && rank > 0) method = lm_path_of("%s, rank %.0f", method.text, rank);
    return lm_printable(method.text);
}

static lm_row make_row(const lm_comparison *c, int index) {
    lm_row row = {.scored_update = NAN, .peak_memory = NAN, .progress = 1};
    double timed_tokens = 0, seconds = 0;
    for (const lm_record *run = c->runs; run < c->runs + c->run_count; run++) {
        if (run->row != index) continue;
        if (row.runs++ == 0) row.first = run;
        row.tokens += run->tokens;
        row.slots += (double)run->update * lm_number_in(run->options, "total_batch_size") *
                     lm_number_in(run->options, "max_length");
        row.device_hours += run->device_seconds / 3600;
        row.peak_memory = fmax(row.peak_memory, run->peak_memory);
        row.progress = fmin(row.progress, (double)run->update / run->last_update);
        timed_tokens += run->timed_tokens;
        seconds += run->seconds;
    }
    assert(row.first);
    row.tokens /= row.runs, row.slots /= row.runs, row.device_hours /= row.runs;
    row.speed = timed_tokens / seconds;
    row.name = name_of_row(c, &row);
    row.method = method_of(row.first->options);
    score(&row, c, index);
    return row;
}

static bool sets_apart(const lm_comparison *c, const lm_row *row, const char *option) {
    for (const lm_row *other = c->rows; other < c->rows + c->row_count; other++)
        if (strcmp(row->method, other->method) == 0 && differs_in(row->first, other->first, option)) return true;
    return false;
}

/* The method, with the options in which the rows of that method differ. The rate has its own column. */
static char *method_in_full(const lm_comparison *c, const lm_row *row) {
    lm_path method = lm_path_of("%s", row->method);
    const char *option;
    json_t *value;
    int named = 0;
    json_object_foreach(row->first->options, option, value) {
        if (json_is_null(value) || strcmp(option, "lr") == 0 || !sets_apart(c, row, option)) continue;
        char *text = lm_json_text(value, 0);
        const char *shown = json_is_string(value) ? json_string_value(value) : text;
        if (named < MAX_NAMED_DIFFERENCES)
            method = lm_path_of("%s, %s %s", method.text, option, lm_path_name(shown).text);
        if (named++ == MAX_NAMED_DIFFERENCES) method = lm_path_of("%s, ...", method.text);
        free(text);
    }
    return lm_printable(method.text);
}

static int by_perplexity(const void *first, const void *second) {
    const lm_row *a = first, *b = second;
    double ours = fmin(a->perplexity, INFINITY), theirs = fmin(b->perplexity, INFINITY);
    return ours != theirs ? (ours > theirs) - (ours < theirs) : (a->first > b->first) - (a->first < b->first);
}

void lm_comparison_make_rows(lm_comparison *c) {
    name_runs(c);
    for (int i = 0; i < c->run_count; i++) {
        while (!belongs(c, i, c->runs[i].row))
            c->runs[i].row++;
        if (c->runs[i].row == c->row_count) c->row_count++;
    }
    c->rows = lm_alloc(c->row_count, sizeof *c->rows);
    for (int i = 0; i < c->row_count; i++)
        c->rows[i] = make_row(c, i);
    qsort(c->rows, (size_t)c->row_count, sizeof *c->rows, by_perplexity);

    int *places = lm_alloc(c->row_count, sizeof *places);
    char **methods = (char **)lm_alloc(c->row_count, sizeof *methods);
    for (int i = 0; i < c->row_count; i++) {
        places[c->rows[i].first->row] = i;
        methods[i] = method_in_full(c, &c->rows[i]);
    }
    for (int i = 0; i < c->row_count; i++) {
        free(c->rows[i].method);
        c->rows[i].method = methods[i];
    }
    for (int i = 0; i < c->run_count; i++)
        c->runs[i].row = places[c->runs[i].row];
    free((void *)methods);
    free(places);
}
