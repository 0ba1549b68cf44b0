/* This file finds each method's best setting, and says where the choice is in doubt. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "evaluate/compare/methods.h"

/* A contest is a set of rows that are scored alike. */
typedef struct {
    lm_table_row **rows;      /* [count] */
    lm_candidate *candidates; /* [count] */
    int count;
    double step;          /* The scores are of this step. It is NaN for each run's last. */
    int64_t shared_seeds; /* With none, each row counts by all of its own. */
} contest;

static void free_contest(contest *t) {
    free((void *)t->rows);
    free(t->candidates);
}

static double score_of(const contest *t, const lm_record *run) {
    if (run->has_diverged) return INFINITY;
    const lm_evaluation *found = lm_evaluation_at(run, isnan(t->step) ? run->last_step : t->step);
    return found ? found->perplexity : NAN;
}

static bool has_finite_score(const contest *t, const lm_table_row *row) {
    for (const lm_record *run = row->first; run; run = run->next_in_row)
        if (isfinite(score_of(t, run))) return true;
    return false;
}

static void score_on_shared_seeds(contest *t) {
    json_t *columns = json_object(); /* It maps a run's seeds to their column of the perplexities. */
    for (int i = 0; i < t->count; i++)
        for (const lm_record *run = t->rows[i]->first; run; run = run->next_in_row) {
            lm_path key = lm_json_key(run->seeds);
            if (!json_object_get(columns, key.text))
                json_object_set_new(columns, key.text, json_integer((json_int_t)json_object_size(columns)));
        }
    int64_t seeds = (int64_t)json_object_size(columns);
    double *perplexities = lm_alloc(t->count * seeds, sizeof *perplexities);
    for (int64_t i = 0; i < t->count * seeds; i++)
        perplexities[i] = NAN;
    for (int i = 0; i < t->count; i++)
        for (const lm_record *run = t->rows[i]->first; run; run = run->next_in_row)
            perplexities[i * seeds + json_integer_value(json_object_get(columns, lm_json_key(run->seeds).text))] =
                score_of(t, run);
    t->shared_seeds = lm_candidates_score(t->candidates, t->count, perplexities, seeds);
    free(perplexities);
    json_decref(columns);
}

/* The contest has row `first`, and every later row that `belongs` with it and is not yet `taken`. Methods that a study
 * names apart stay apart, however alike they are. */
static contest gather(lm_comparison *c, bool *taken, int first,
                      bool (*belongs)(const lm_table_row *, const lm_table_row *)) {
    contest t = {(lm_table_row **)lm_alloc(c->all_row_count, sizeof(lm_table_row *)),
                 lm_alloc(c->all_row_count, sizeof *t.candidates), .step = NAN};
    const char *name = "";
    for (int i = first; i < c->all_row_count; i++) {
        lm_table_row *row = &c->rows[i];
        bool is_named_apart = name[0] && row->study_method[0] && strcmp(name, row->study_method) != 0;
        if (taken[i] || is_named_apart || (i > first && !belongs(&c->rows[first], row))) continue;
        if (!name[0]) name = row->study_method;
        taken[i] = true;
        t.candidates[t.count].lr = row->lr;
        t.rows[t.count++] = row;
    }
    score_on_shared_seeds(&t);
    return t;
}

/* While no setting has finished, they are compared at the last step that all have scored. */
static void score_early(contest *t) {
    for (int i = 0; i < t->count; i++)
        if (has_finite_score(t, t->rows[i])) return;
    for (int i = 0; i < t->count; i++)
        t->step = fmin(t->step, t->rows[i]->scored_step);
    score_on_shared_seeds(t);
}

static bool differ_only_in(const lm_table_row *a, const lm_table_row *b, const char *option) {
    const char *key;
    json_t *value;
    json_object_foreach(a->tuned, key, value) {
        const json_t *theirs = json_object_get(b->tuned, key);
        if (strcmp(key, option) != 0 && lm_option_has_grid(key) && !(theirs && lm_json_same_value(value, theirs)))
            return false;
    }
    return true;
}

typedef struct {
    double lowest, highest;
    bool has_tie; /* Another value gave the very same score, as it does for an option that the method ignores. */
} grid;

static grid grid_of(const contest *t, int64_t best, const char *option, bool others_are_equal) {
    double own = lm_number_in(t->rows[best]->tuned, option);
    grid g = {own, own, false};
    for (int i = 0; i < t->count; i++) {
        double value = lm_number_in(t->rows[i]->tuned, option), score = t->candidates[i].score;
        if (isnan(score + value) || value == own) continue;
        if (others_are_equal && !differ_only_in(t->rows[best], t->rows[i], option)) continue;
        g = (grid){fmin(g.lowest, value), fmax(g.highest, value), g.has_tie || score == t->candidates[best].score};
    }
    return g;
}

/* An option's grid is the values that were tried with the winner's other options. If it was only ever varied together
 * with others, all of its values count. */
static void check_edge(lm_comparison *c, const contest *t, int64_t best, const char *title, const char *option) {
    double value = lm_number_in(t->rows[best]->tuned, option);
    bool is_lr = strcmp(option, t->rows[best]->lr_option) == 0;
    if (isnan(value) || !lm_option_has_grid(option)) return;
    grid g = grid_of(t, best, option, true);
    if (g.lowest == g.highest) g = grid_of(t, best, option, false);
    if (g.lowest == g.highest && is_lr)
        lm_comparison_warn(c, "%s: only --%s %g has a result, so the method is not tuned", title, option, value);
    if (g.lowest < g.highest && (is_lr || !g.has_tie) && (value == g.lowest || value == g.highest))
        lm_comparison_warn(c, "%s: the best --%s, %g, is on the edge of its grid, %g to %g%s", title, option, value,
                           g.lowest, g.highest,
                           value == g.highest ? "; try a higher one"
                           : value != 0       ? "; try a lower one"
                                              : "");
}

static void explain(lm_comparison *c, const contest *t, int64_t best) {
    const lm_table_row *row = t->rows[best];
    lm_path title =
        lm_path_of(json_array_size(c->sizes) > 1 && !strstr(row->method, "model_config") ? "%s at %s" : "%s",
                   row->method, json_string_value(json_array_get(c->sizes, (size_t)row->size)));
    if (isnan(t->candidates[best].score)) {
        if (t->count > 1)
            lm_comparison_warn(c, "%s: no setting has a score, so %s is kept unchosen", title.text, row->name);
        return;
    }
    for (int i = 0; i < t->count; i++)
        if (isnan(t->candidates[i].score))
            lm_comparison_warn(c, "%s: has no %s yet, so --best leaves it out, though it may prove better",
                               t->rows[i]->name,
                               isnan(t->step) ? "final score" : lm_path_of("score at step %.0f", t->step).text);
    if (isinf(t->candidates[best].score)) {
        lm_comparison_warn(c, "%s: every setting with a result has diverged; try a lower --%s", title.text,
                           row->lr_option);
        return;
    }
    if (t->count > 1 && !isnan(t->step))
        lm_comparison_warn(c, "%s: no setting has finished, so the best is that of step %.0f", title.text, t->step);
    if (t->shared_seeds == 0)
        lm_comparison_warn(c, "%s: its settings share no seed, so each counts by the mean of its own", title.text);
    const char *option;
    json_t *unused;
    json_object_foreach(row->tuned, option, unused) check_edge(c, t, best, title.text, option);
}

static void keep_best(lm_comparison *c) {
    bool *taken = lm_alloc(c->all_row_count, sizeof *taken);
    for (int i = 0; i < c->all_row_count; i++) {
        if (taken[i]) continue;
        contest t = gather(c, taken, i, lm_same_method);
        score_early(&t);
        int64_t best = lm_candidates_best(t.candidates, t.count);
        t.rows[best]->is_best = true;
        explain(c, &t, best);
        free_contest(&t);
    }
    free(taken);
    lm_table_row *rows = lm_alloc(c->all_row_count, sizeof *rows), *end = rows;
    for (int i = 0; i < c->all_row_count; i++)
        if (c->rows[i].is_best) *end++ = c->rows[i];
    c->row_count = (int)(end - rows);
    for (int i = 0; i < c->all_row_count; i++)
        if (!c->rows[i].is_best) *end++ = c->rows[i];
    free(c->rows);
    c->rows = rows;
}

void lm_comparison_find_best(lm_comparison *c) {
    for (int i = 0; i < c->all_row_count; i++)
        lm_row_split_setting(&c->rows[i]);
    if (c->options.best) keep_best(c);
    bool *taken = lm_alloc(c->all_row_count, sizeof *taken);
    for (int i = 0; i < c->all_row_count; i++) {
        if (taken[i]) continue;
        contest series = gather(c, taken, i, lm_differ_only_in_lr);
        for (int j = 0; j < series.count; j++) {
            series.rows[j]->lr_series = i;
            series.rows[j]->tuning_perplexity = series.candidates[j].score;
        }
        free_contest(&series);
    }
    free(taken);
}
