/* This file finds each method's best setting, and says where the choice is in doubt. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "evaluate/compare/methods.h"

typedef struct {
    lm_table_row *row;
    double score; /* It is infinite if a seed that counts has diverged, and NaN if the row takes no part. */
} entrant;

/* A contest is a set of rows that are scored alike. */
typedef struct {
    entrant *entrants;
    int count;
    double step;      /* The scores are of this step. It is NaN for each run's last. */
    int shared_seeds; /* With none, each row counts by all of its own. */
} contest;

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

/* After tuning only the winner has further seeds, and their mean must not stand against another row's single run. A row
 * that has only diverged is the worst on any seeds, so it does not narrow them. */
static void score_on_shared_seeds(contest *t) {
    json_t *counts = json_object(),
           *count; /* It maps a run's seeds to the number of rows that have a result for them. */
    int rows = 0;
    for (const entrant *e = t->entrants; e < t->entrants + t->count; e++) {
        if (!has_finite_score(t, e->row)) continue;
        rows++;
        for (const lm_record *run = e->row->first; run; run = run->next_in_row) {
            lm_path seeds = lm_json_key(run->seeds);
            json_int_t before = json_integer_value(json_object_get(counts, seeds.text));
            json_object_set_new(counts, seeds.text, json_integer(before + !isnan(score_of(t, run))));
        }
    }
    const char *key;
    t->shared_seeds = 0;
    json_object_foreach(counts, key, count) t->shared_seeds += json_integer_value(count) == rows;
    for (entrant *e = t->entrants; e < t->entrants + t->count; e++) {
        bool takes_all = t->shared_seeds == 0 || !has_finite_score(t, e->row);
        double sum = 0, seeds = 0;
        for (const lm_record *run = e->row->first; run; run = run->next_in_row) {
            bool is_shared = json_integer_value(json_object_get(counts, lm_json_key(run->seeds).text)) == rows;
            if ((takes_all || is_shared) && !isnan(score_of(t, run))) sum += score_of(t, run), seeds++;
        }
        e->score = seeds > 0 ? sum / seeds : NAN;
    }
    json_decref(counts);
}

/* The contest has row `first`, and every later row that `belongs` with it and is not yet `taken`. */
static contest gather(lm_comparison *c, bool *taken, int first,
                      bool (*belongs)(const lm_table_row *, const lm_table_row *)) {
    contest t = {lm_alloc(c->all_row_count, sizeof *t.entrants), .step = NAN};
    for (int i = first; i < c->all_row_count; i++) {
        if (taken[i] || (i > first && !belongs(&c->rows[first], &c->rows[i]))) continue;
        taken[i] = true;
        t.entrants[t.count++].row = &c->rows[i];
    }
    score_on_shared_seeds(&t);
    return t;
}

/* Of equal scores, the one with fewer diverged seeds wins, and then the first. */
static const entrant *winner_of(const contest *t) {
    const entrant *best = t->entrants;
    for (const entrant *e = t->entrants + 1; e < t->entrants + t->count; e++) {
        bool is_safer = e->row->diverged_runs * best->row->runs < best->row->diverged_runs * e->row->runs;
        if (e->score < best->score || (e->score == best->score && is_safer) || (isnan(best->score) && !isnan(e->score)))
            best = e;
    }
    return best;
}

/* While no setting has finished, they are compared at the last step that all have scored. */
static void score_early(contest *t) {
    for (const entrant *e = t->entrants; e < t->entrants + t->count; e++)
        if (has_finite_score(t, e->row)) return;
    double step = NAN;
    for (const entrant *e = t->entrants; e < t->entrants + t->count; e++)
        step = fmin(step, e->row->scored_step);
    t->step = step;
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

static grid grid_of(const contest *t, const entrant *best, const char *option, bool others_are_equal) {
    double own = lm_number_in(best->row->tuned, option);
    grid g = {own, own, false};
    for (const entrant *e = t->entrants; e < t->entrants + t->count; e++) {
        double value = lm_number_in(e->row->tuned, option);
        if (isnan(e->score + value) || value == own) continue;
        if (others_are_equal && !differ_only_in(best->row, e->row, option)) continue;
        g = (grid){fmin(g.lowest, value), fmax(g.highest, value), g.has_tie || e->score == best->score};
    }
    return g;
}

/* An option's grid is the values that were tried with the winner's other options. If it was only ever varied together
 * with others, all of its values count. */
static void check_edge(lm_comparison *c, const contest *t, const entrant *best, const char *title, const char *option) {
    double value = lm_number_in(best->row->tuned, option);
    if (isnan(value) || !lm_option_has_grid(option)) return;
    grid g = grid_of(t, best, option, true);
    if (g.lowest == g.highest) g = grid_of(t, best, option, false);
    if (g.lowest == g.highest && strcmp(option, best->row->lr_option) == 0)
        lm_comparison_warn(c, "%s: only --%s %g has a result, so the method is not tuned", title, option, value);
    if (g.lowest < g.highest && !g.has_tie && (value == g.lowest || value == g.highest))
        lm_comparison_warn(c, "%s: the best --%s, %g, is on the edge of its grid, %g to %g%s", title, option, value,
                           g.lowest, g.highest,
                           value == g.highest ? "; try a higher one"
                           : value != 0       ? "; try a lower one"
                                              : "");
}

static void explain(lm_comparison *c, const contest *t, const entrant *best) {
    const lm_table_row *row = best->row;
    lm_path title =
        lm_path_of(json_array_size(c->sizes) > 1 && !strstr(row->method, "model_config") ? "%s at %s" : "%s",
                   row->method, json_string_value(json_array_get(c->sizes, (size_t)row->size)));
    if (isnan(best->score)) {
        if (t->count > 1)
            lm_comparison_warn(c, "%s: no setting has a score, so %s is kept unchosen", title.text, row->name);
        return;
    }
    for (const entrant *e = t->entrants; e < t->entrants + t->count; e++)
        if (isnan(e->score))
            lm_comparison_warn(c, "%s: has no %s yet, so --best leaves it out, though it may prove better",
                               e->row->name,
                               isnan(t->step) ? "final score" : lm_path_of("score at step %.0f", t->step).text);
    if (isinf(best->score)) {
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
        const entrant *best = winner_of(&t);
        best->row->is_best = true;
        explain(c, &t, best);
        free(t.entrants);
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
        for (const entrant *e = series.entrants; e < series.entrants + series.count; e++) {
            e->row->lr_series = i;
            e->row->tuning_perplexity = e->score;
        }
        free(series.entrants);
    }
    free(taken);
}
