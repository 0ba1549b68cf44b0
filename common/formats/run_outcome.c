#include "common/formats/run_outcome.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/formats/checkpoint.h"
#include "common/formats/save_dir.h"

/* From random weights, the batches' losses differ by less than this factor. */
static const double RISE = 1.05;

static double number_in(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

/* The first release's settings.json does not describe the model, but its last checkpoint does. */
static double vocab_size(const char *save_dir, const json_t *settings) {
    json_t *model = json_incref(json_object_get(settings, LM_MODEL_KEY));
    lm_path checkpoint =
        lm_checkpoint_path(save_dir, json_integer_value(json_object_get(settings, LM_LAST_UPDATE_KEY)));
    if (!model && lm_json_load(&model, lm_path_join(checkpoint.text, LM_CONFIG_FILE).text, 0, &(lm_error){0}))
        return NAN;
    double size = number_in(model, "vocab_size");
    json_decref(model);
    return size;
}

lm_outcome lm_outcome_start(const char *save_dir, const json_t *settings) {
    bool has_failed = json_object_get(settings, LM_DIVERGED_KEY);
    return (lm_outcome){.last_step = number_in(settings, LM_LAST_UPDATE_KEY),
                        .chance_loss = log(vocab_size(save_dir, settings)),
                        .records_failure = has_failed || json_object_get(settings, LM_MAIN_LR_KEY),
                        .has_failed = has_failed,
                        .first_step = NAN,
                        .step = NAN,
                        .first_loss = NAN,
                        .highest_loss = NAN,
                        .lowest_late_loss = NAN,
                        .latest_loss = NAN,
                        .final_perplexity = NAN};
}

/* In float16, a gradient that overflows only lowers the loss scale. */
static bool is_bad_step(const json_t *line) {
    bool has_bad_gradient =
        json_is_null(json_object_get(line, "gradnorm")) || json_is_null(json_object_get(line, "projected_gradnorm"));
    return json_is_null(json_object_get(line, "loss")) || (has_bad_gradient && !(number_in(line, "loss_scale") > 1));
}

void lm_outcome_add_line(lm_outcome *o, const json_t *line, int64_t step) {
    double at = (double)step, loss = number_in(line, "loss");
    if (at == o->last_step && number_in(line, LM_PERPLEXITY_KEY) > 0)
        o->final_perplexity = number_in(line, LM_PERPLEXITY_KEY);
    if (!json_object_get(line, "loss") || at <= o->step) return;
    o->step = at;
    if (!o->records_failure) o->has_failed = is_bad_step(line) && at < o->last_step;
    if (isnan(o->first_loss)) o->first_step = at, o->first_loss = loss;
    o->highest_loss = fmax(o->highest_loss, loss);
    o->latest_loss = json_is_null(json_object_get(line, "loss")) ? INFINITY : loss;
    if (10 * (o->last_step - at) <= o->last_step - o->first_step) o->lowest_late_loss = fmin(o->lowest_late_loss, loss);
}

/* Random weights begin a little above chance. A run that stays there without rising has a learning rate that is too
 * low, and calling it diverged would send a tuning the wrong way. A run from trained weights can be ruined far below
 * chance. Its batches differ more, and its validation data may be of another kind, so only training losses count. */
bool lm_outcome_has_diverged(const lm_outcome *o) {
    if (o->has_failed || o->step != o->last_step) return o->has_failed;
    double end = isnan(o->final_perplexity) ? o->latest_loss : log(o->final_perplexity);
    bool has_risen = fmax(o->highest_loss, end) > RISE * o->first_loss;
    return (has_risen && end >= o->chance_loss) || o->lowest_late_loss > o->first_loss + M_LN2;
}

static bool has_finite(const double *values, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (isfinite(values[i])) return true;
    return false;
}

/* After tuning only the winner has further seeds, and their mean must not stand against another's single run. A
 * candidate that has only diverged is the worst on any seeds, so it does not narrow them. */
int64_t lm_candidates_score(lm_candidate *candidates, int64_t count, const double *perplexities, int64_t seeds) {
    bool *is_lacking = lm_alloc(seeds, sizeof *is_lacking);
    int64_t shared = seeds;
    for (const double *own = perplexities; own < perplexities + count * seeds; own += seeds)
        for (int64_t seed = has_finite(own, seeds) ? 0 : seeds; seed < seeds; seed++)
            if (isnan(own[seed]) && !is_lacking[seed]) is_lacking[seed] = true, shared--;
    for (int64_t i = 0; i < count; i++) {
        const double *own = perplexities + i * seeds;
        bool takes_all = shared == 0 || !has_finite(own, seeds);
        double sum = 0, taken = 0, results = 0, diverged = 0;
        for (int64_t seed = 0; seed < seeds; seed++) {
            if (isnan(own[seed])) continue;
            results++, diverged += isinf(own[seed]) != 0;
            if (takes_all || !is_lacking[seed]) sum += own[seed], taken++;
        }
        candidates[i].score = taken > 0 ? sum / taken : NAN;
        candidates[i].diverged_share = results > 0 ? diverged / results : 0;
    }
    free(is_lacking);
    return shared;
}

/* Learning rates that end on the very same score are too low to change anything, so the higher one wins. Of those that
 * diverge, the lower one does. */
static bool beats(const lm_candidate *a, const lm_candidate *b) {
    if (a->score != b->score) return a->score < b->score || (isnan(b->score) && !isnan(a->score));
    if (a->diverged_share != b->diverged_share) return a->diverged_share < b->diverged_share;
    return isinf(a->score) ? a->lr < b->lr : a->lr > b->lr;
}

int64_t lm_candidates_best(const lm_candidate *candidates, int64_t count) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++)
        if (beats(&candidates[i], &candidates[best])) best = i;
    return best;
}
