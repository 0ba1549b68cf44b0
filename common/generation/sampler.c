#include "common/generation/sampler.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/files.h"
#include "common/base/paths.h"
#include "common/data/loader.h"
#include "common/model/config/config_keys.h"
#include "common/model/loading/source.h"

#define OPTION(field, type) LM_OPTION(lm_sampling, field, type)

const lm_option lm_sampling_option_table[] = {
    {OPTION(max_new_tokens, LM_OPT_COUNT), "100", "stop after this many tokens, or at an end-of-text token", .min = 1,
     .max = LM_MAX_LENGTH},
    {OPTION(temperature, LM_OPT_REAL), NULL,
     "the sampling temperature; 0 is greedy decoding. The default is 0, or 1 with --top_k or --top_p", .max = 1e6},
    {OPTION(top_k, LM_OPT_COUNT), "0", "sample from the N likeliest tokens; 0 is all"},
    {OPTION(top_p, LM_OPT_REAL), "1",
     "nucleus sampling: sample from the likeliest tokens whose probabilities add up to this", .max = 1},
    {NULL},
};

static bool ranks_before(lm_candidate a, lm_candidate b) {
    return a.score > b.score || (a.score == b.score && a.id < b.id);
}

static void sift_down(lm_candidate *heap, int64_t count, int64_t at) {
    lm_candidate moving = heap[at];
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && ranks_before(heap[child + 1], heap[child]);
        if (!ranks_before(heap[child], moving)) break;
        heap[at] = heap[child];
    }
    heap[at] = moving;
}

/* This is a heap sort that stops early. It leaves the best at the end of the array, and gives how many: `most`, or
 * fewer once their scores come to `mass`. */
static int64_t take_best(lm_candidate *heap, int64_t count, int64_t most, double mass) {
    for (int64_t at = count / 2 - 1; at >= 0; at--)
        sift_down(heap, count, at);
    int64_t taken = 0;
    double sum = 0;
    do {
        lm_candidate best = heap[0];
        heap[0] = heap[count - ++taken];
        sift_down(heap, count - taken, 0);
        heap[count - taken] = best;
        sum += best.score;
    } while (taken < most && sum < mass);
    return taken;
}

static double total_score(const lm_candidate *candidates, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += candidates[i].score;
    return sum;
}

static int32_t likeliest(const float *logits, int64_t count) {
    int32_t best = 0;
    for (int32_t id = 0; id < count; id++) {
        if (isnan(logits[id])) return -1;
        if (logits[id] > logits[best]) best = id;
    }
    return isfinite(logits[best]) ? best : -1;
}

int32_t lm_sample(const lm_sampling *sampling, const float *logits, int64_t count, double uniform,
                  lm_candidate *candidates) {
    bool filters = sampling->top_k > 0 || sampling->top_p < 1;
    double temperature = isnan(sampling->temperature) ? filters : sampling->temperature;
    int32_t best = likeliest(logits, count);
    if (best < 0 || temperature == 0) return best;

    lm_candidate *kept = candidates, *end = candidates + count;
    for (int32_t id = 0; id < count; id++)
        kept[id] = (lm_candidate){logits[id], id};
    if (sampling->top_k > 0 && sampling->top_k < count) kept = end - take_best(kept, count, sampling->top_k, INFINITY);
    for (lm_candidate *c = kept; c < end; c++)
        c->score = (float)exp(((double)c->score - logits[best]) / temperature);
    if (sampling->top_p < 1)
        kept = end - take_best(kept, end - kept, end - kept, sampling->top_p * total_score(kept, end - kept));

    double left = uniform * total_score(kept, end - kept);
    for (const lm_candidate *c = kept; c < end; c++)
        if ((left -= c->score) < 0) return c->id;
    return best;
}

#define PENALTY_OPTION(field, type) LM_OPTION(lm_penalties, field, type), NULL

const lm_option lm_penalty_option_table[] = {
    {PENALTY_OPTION(repetition_penalty, LM_OPT_REAL),
     "divide the positive logits of ids that are already in the text by this, and multiply the negative ones. The "
     "default is the model's, or 1",
     .min = 1e-6, .max = 1e6},
    {PENALTY_OPTION(no_repeat_ngram_size, LM_OPT_COUNT),
     "never repeat an n-gram of this length, counting the prompt too. The default is the model's, or 0 for off"},
    {NULL},
};

lm_status lm_penalties_complete(lm_penalties *penalties, const char *folder, lm_error *err) {
    lm_path path = lm_path_join(folder, LM_GENERATION_FILE);
    if (!lm_input_may_exist(path.text)) return LM_OK;
    json_t *file;
    LM_TRY(lm_json_load(&file, path.text, 0, err));
    lm_status status = LM_OK;
    for (const lm_option *key = lm_penalty_option_table; key->name && !status; key++)
        if (lm_option_is_default(key, penalties)) status = lm_config_read_key(penalties, key, file, err);
    json_decref(file);
    return status ? lm_refuse(err, "%s: %s", path.text, err->message) : LM_OK;
}

/* An id is penalized once, however often it has come, so all logits are read before any is written. */
static void lower_seen_ids(float *logits, float penalty, const lm_ids *ids) {
    float *seen = lm_alloc(ids->count, sizeof *seen);
    for (int64_t i = 0; i < ids->count; i++)
        seen[i] = logits[ids->data[i]];
    for (int64_t i = 0; i < ids->count; i++)
        logits[ids->data[i]] = seen[i] < 0 ? seen[i] * penalty : seen[i] / penalty;
    free(seen);
}

static void ban_repeated_ngrams(float *logits, int64_t size, const lm_ids *ids) {
    int64_t lead = size - 1;
    size_t bytes = (size_t)lead * sizeof *ids->data;
    for (int64_t last = lead; last < ids->count; last++)
        if (memcmp(ids->data + last - lead, ids->data + ids->count - lead, bytes) == 0)
            logits[ids->data[last]] = -INFINITY;
}

void lm_penalize(float *logits, const lm_penalties *penalties, const lm_ids *ids) {
    if (penalties->repetition_penalty > 0) lower_seen_ids(logits, (float)penalties->repetition_penalty, ids);
    if (penalties->no_repeat_ngram_size > 0) ban_repeated_ngrams(logits, penalties->no_repeat_ngram_size, ids);
}
