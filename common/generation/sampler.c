#include "common/generation/sampler.h"

#include <math.h>

#include "common/data/loader.h"

#define OPTION(field, type) LM_OPTION(lm_sampling, field, type)

const lm_option lm_sampling_option_table[] = {
    {OPTION(max_new_tokens, LM_OPT_COUNT), "100", "stop after this many, or at an end token", .min = 1,
     .max = LM_MAX_LENGTH},
    {OPTION(temperature, LM_OPT_REAL), NULL,
     "divides the logits; 0 takes the likeliest token. By default 0, or 1 with --top_k or --top_p", .max = 1e6},
    {OPTION(top_k, LM_OPT_COUNT), "0", "draw from this many of the likeliest tokens; 0 is all"},
    {OPTION(top_p, LM_OPT_REAL), "1", "draw from the fewest likeliest tokens that have this probability", .max = 1},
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

/* A heap sort that stops early. It leaves the best at the end of the array, and gives how many: `most`, or fewer once
 * their scores come to `mass`. */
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
