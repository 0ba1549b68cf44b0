/* This file names the runs, and gathers seeds into rows. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "evaluate/compare/setting.h"

static size_t shared_length(const char *a, const char *b, size_t limit) {
    size_t length = 0;
    while (length < limit && a[length] && a[length] == b[length])
        length++;
    while (length > 0 && (a[length] & 0xc0) == 0x80)
        length--;
    return length;
}

/* This counts the bytes that two names share at their ends, leaving their first `start` bytes alone. */
static size_t shared_ending(const char *a, const char *b, size_t start, size_t limit) {
    size_t ours = strlen(a), theirs = strlen(b), length = 0;
    while (length < limit && start + length < ours && start + length < theirs &&
           a[ours - length - 1] == b[theirs - length - 1])
        length++;
    while (length > 0 && (a[ours - length] & 0xc0) == 0x80)
        length--;
    return length;
}

/* The name of several runs is a pattern such as "seed*-adamw". */
static char *name_of_row(const lm_table_row *row) {
    const char *name = row->first->name;
    if (row->runs == 1) return lm_format("%s", name);
    size_t start = SIZE_MAX, end = SIZE_MAX;
    for (const lm_record *run = row->first; run; run = run->next_in_row)
        start = shared_length(name, run->name, start);
    for (const lm_record *run = row->first; run; run = run->next_in_row)
        end = shared_ending(name, run->name, start, end);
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

/* The papers' loop divides the sum of n batch means by n + 1. It takes batches of pad sequences until they hold more
 * than max_tokens tokens. Where a run has not recorded that figure, n is estimated from the training sequences' mean
 * length. */
static double estimate_published(const lm_record *run, const lm_evaluation *score, int64_t legacy_rows) {
    double batch = lm_number_in(run->options, "total_batch_size"), length = run->tokens / ((double)run->step * batch);
    if (strcmp(score->validation.layout, "pad") != 0 || !(length > 1) || score->validation.targets < 1) return NAN;
    double sequences = fmin((double)score->validation.targets / (length - 1),
                            floor(lm_number_in(run->options, "eval_max_tokens") / length) + 1);
    double batches = ceil(sequences / (legacy_rows > 0 ? (double)legacy_rows : batch));
    return pow(score->perplexity, batches / (batches + 1));
}

/* Seeds are compared at one step, so a run that is behind holds its row back. One that has diverged has no score. */
static void score(lm_table_row *row, int64_t legacy_rows) {
    for (const lm_record *run = row->first; run; run = run->next_in_row)
        if (run->evaluation_count > 0 && !run->has_diverged)
            row->scored_step = fmin(row->scored_step, (double)lm_last_evaluation(run)->step);
    double mean = 0, squares = 0; /* These are the sums of Welford's algorithm. */
    double published = 0;
    for (const lm_record *run = row->first; run; run = run->next_in_row) {
        const lm_evaluation *found = lm_evaluation_at(run, row->scored_step);
        if (!found || run->has_diverged) continue;
        double delta = found->perplexity - mean;
        mean += delta / ++row->scored_runs;
        squares += delta * (found->perplexity - mean);
        bool is_exact = found->legacy_perplexity > 0 &&
                        (legacy_rows <= 0 || (double)legacy_rows == lm_number_in(run->options, "total_batch_size"));
        published += is_exact ? found->legacy_perplexity : estimate_published(run, found, legacy_rows);
        row->published_is_estimate |= !is_exact;
    }
    row->perplexity = row->scored_runs > 0 ? mean : NAN;
    row->published_perplexity = row->scored_runs > 0 ? published / row->scored_runs : NAN;
    row->spread = row->scored_runs > 1 ? sqrt(squares / (row->scored_runs - 1)) : NAN;
}

/* The first release did not name the option, and only Muon's was another than --lr. */
static const char *lr_option_of(const lm_record *run) {
    const char *name = lm_text_in(run->settings, LM_MAIN_LR_KEY);
    return name[0] ? name : lm_ends_with(lm_text_in(run->options, "optimizer"), "muon") ? "muon_lr" : "lr";
}

static lm_table_row make_row(const lm_record *first, int64_t legacy_rows) {
    lm_table_row row = {.first = first, .scored_step = NAN, .peak_memory = NAN, .optimizer_bytes = NAN, .progress = 1};
    row.lr_option = lr_option_of(first);
    row.lr = lm_number_in(first->options, row.lr_option);
    row.study_method = "";
    double timed_tokens = 0, seconds = 0;
    for (const lm_record *run = first; run; run = run->next_in_row) {
        row.runs++;
        if (!row.study_method[0]) row.study_method = lm_text_in(run->sweep, LM_SWEEP_METHOD_KEY);
        row.diverged_runs += run->has_diverged;
        row.optimizer_bytes = fmax(row.optimizer_bytes, lm_number_in(run->settings, LM_OPTIMIZER_BYTES_KEY));
        row.tokens += run->tokens;
        row.padded_tokens += (double)run->step * lm_number_in(run->options, "total_batch_size") *
                             lm_number_in(run->options, "max_length");
        row.device_hours += run->device_seconds / 3600;
        row.peak_memory = fmax(row.peak_memory, run->peak_memory);
        row.progress = fmin(row.progress, (double)run->step / run->last_step);
        timed_tokens += run->timed_tokens;
        seconds += run->seconds;
    }
    row.tokens /= row.runs, row.padded_tokens /= row.runs, row.device_hours /= row.runs;
    row.speed = timed_tokens / seconds;
    row.name = name_of_row(&row);
    score(&row, legacy_rows);
    return row;
}

static int by_perplexity(const void *first, const void *second) {
    const lm_table_row *a = first, *b = second;
    double ours = fmin(a->perplexity, INFINITY), theirs = fmin(b->perplexity, INFINITY);
    return ours != theirs ? (ours > theirs) - (ours < theirs) : (a->first > b->first) - (a->first < b->first);
}

/* A repeat of a seed says nothing about the spread, so the n-th run of a setting with the same seeds goes to the n-th
 * row of that setting. */
static void gather_seeds(lm_comparison *c) {
    json_t *repeats = json_object(), *latest = json_object(); /* The second has the latest run of each row. */
    for (int i = 0; i < c->run_count; i++) {
        lm_record *run = &c->runs[i];
        lm_path setting = lm_json_key(run->setting);
        lm_path seeded = lm_path_of("%s %s", setting.text, lm_json_key(run->seeds).text);
        int repeat = (int)json_integer_value(json_object_get(repeats, seeded.text));
        json_object_set_new(repeats, seeded.text, json_integer(repeat + 1));
        lm_path row = lm_path_of("%s %d", setting.text, repeat);
        const json_t *before = json_object_get(latest, row.text);
        if (before)
            c->runs[json_integer_value(before)].next_in_row = run;
        else
            c->rows[c->row_count++].first = run;
        json_object_set_new(latest, row.text, json_integer(i));
    }
    json_decref(latest);
    json_decref(repeats);
}

void lm_comparison_make_rows(lm_comparison *c) {
    name_runs(c);
    lm_comparison_find_settings(c);
    c->rows = lm_alloc(c->run_count, sizeof *c->rows);
    gather_seeds(c);
    for (int i = 0; i < c->row_count; i++)
        c->rows[i] = make_row(c->rows[i].first, c->options.legacy_rows);
    c->all_row_count = c->row_count;
    qsort(c->rows, (size_t)c->row_count, sizeof *c->rows, by_perplexity);
}
