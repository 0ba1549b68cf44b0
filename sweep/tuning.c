#include "sweep/tuning.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/formats/run_outcome.h"

static const double LEAST_FACTOR = 1.05; /* Three digits tell such neighbours apart. */

static void add_trial(lm_search *search, const char *text) {
    lm_trial trial = {.lr = strtod(text, NULL)};
    snprintf(trial.text.text, sizeof trial.text.text, "%s", text);
    search->trials = lm_grow(search->trials, &search->capacity, search->count + 1, sizeof *search->trials);
    int64_t index = search->count++;
    for (; index > 0 && search->trials[index - 1].lr > trial.lr; index--)
        search->trials[index] = search->trials[index - 1];
    search->trials[index] = trial;
}

static void climb(lm_search *search, lm_ladder *ladder) {
    double rounded = strtod(lm_path_of("%.3g", ladder->anchor * pow(ladder->factor, ++ladder->rungs)).text, NULL);
    add_trial(search, lm_path_of("%.15g", rounded).text);
}

lm_search lm_tuning_start(const lm_setting *s, const lm_study_options *o) {
    lm_search search = {0};
    for (size_t i = 0; i < json_array_size(s->lrs); i++)
        add_trial(&search, lm_words_at(s->lrs, i));
    if (search.count == 0)
        add_trial(&search, lm_path_of("%.15g", json_number_value(json_object_get(s->options, s->main_lr))).text);
    const lm_trial *first = search.trials, *last = first + search.count - 1;
    double below = isnan(o->tune_factor) ? sqrt(10) : o->tune_factor, above = below;
    if (isnan(o->tune_factor) && search.count > 1) {
        below = fmax(LEAST_FACTOR, first[1].lr / first->lr);
        above = fmax(LEAST_FACTOR, last->lr / last[-1].lr);
    }
    search.down = (lm_ladder){first->lr, 1 / below};
    search.up = (lm_ladder){last->lr, above};
    if (search.count > 1) return search;
    if (o->tune_budget > 1) climb(&search, &search.down);
    if (o->tune_budget > 2) climb(&search, &search.up);
    return search;
}

void lm_tuning_choose(lm_search *search, const double *perplexities, int64_t seeds) {
    lm_candidate *candidates = lm_alloc(search->count, sizeof *candidates);
    for (int64_t i = 0; i < search->count; i++)
        candidates[i].lr = search->trials[i].lr;
    lm_candidates_score(candidates, search->count, perplexities, seeds);
    search->best = lm_candidates_best(candidates, search->count);
    search->perplexity = candidates[search->best].score;
    free(candidates);
}

bool lm_tuning_is_at_edge(const lm_search *search) {
    return search->best == 0 || search->best == search->count - 1;
}

bool lm_tuning_extend(lm_search *search, int64_t budget) {
    if (!lm_tuning_is_at_edge(search) || search->count >= budget) return false;
    climb(search, search->best == 0 ? &search->down : &search->up);
    return true;
}
