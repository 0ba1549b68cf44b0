#include "train/layers/pruning.h"

#include <stdlib.h>

#include "common/base/memory.h"

static const lm_tensor *moment_named(const lm_slot *slot, const char *name) {
    for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++)
        if (strcmp(state->name, name) == 0 && state->tensor->dtype == LM_F32) return state->tensor;
    return NULL;
}

const lm_tensor *lm_prunable_moment(const lm_slot *slot) {
    return moment_named(slot, LM_SECOND_MOMENT_NAME) ? moment_named(slot, LM_FIRST_MOMENT_NAME) : NULL;
}

void lm_prune_at_random(const lm_slot *slot, lm_device *device, double share, lm_tensor draws, uint64_t key) {
    lm_tensor m = *moment_named(slot, LM_FIRST_MOMENT_NAME), v = *moment_named(slot, LM_SECOND_MOMENT_NAME);
    device->fill_uniform(device, draws, key, 0, 1);
    LM_COMPUTE(device, "m = draws > share ? m : 0;  v = draws > share ? v : 0", m, v, draws, share);
}

/* Magnitudes are ordered as their bits are, so the one with `place` others before it is found a bit at a time. */
static float magnitude_at(const uint32_t *values, int64_t count, int64_t place) {
    uint32_t found = 0;
    for (uint32_t bit = 1u << 30; bit > 0; bit >>= 1) {
        int64_t below = 0;
        for (int64_t i = 0; i < count; i++)
            below += (values[i] & INT32_MAX) < (found | bit);
        if (below <= place) found |= bit;
    }
    float magnitude;
    memcpy(&magnitude, &found, sizeof magnitude);
    return magnitude;
}

/* No value lies between an interpolated quantile and the value below it. */
static void prune_smallest(lm_device *device, lm_tensor x, double share) {
    int64_t count = x.rows * x.cols;
    uint32_t *values = lm_alloc(count, sizeof *values);
    device->download(device, values, x);
    double bound = magnitude_at(values, count, (int64_t)(share * (double)(count - 1)));
    free(values);
    LM_COMPUTE(device, "x = abs(x) > bound ? x : 0", x, bound);
}

void lm_prune_smallest(const lm_slot *slot, lm_device *device, double share) {
    prune_smallest(device, *moment_named(slot, LM_FIRST_MOMENT_NAME), share);
    prune_smallest(device, *moment_named(slot, LM_SECOND_MOMENT_NAME), share);
}
