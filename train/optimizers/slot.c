#include "kernels/random.h"
#include "train/optimizers/method.h"

void lm_declare_state(lm_slot *slot, const lm_setup *setup, lm_tensor *tensor, const char *name, lm_dtype dtype,
                      int64_t rows, int64_t cols) {
    assert(slot->state_count < LM_MAX_STATES);
    slot->states[slot->state_count++] = (lm_state){.name = name, .tensor = tensor};
    lm_plan_add(setup->plan, tensor, LM_MEMORY_OPTIMIZER, dtype, rows, cols);
}

void lm_declare_moment(lm_slot *slot, const lm_setup *setup, lm_tensor *tensor, const char *name, lm_dtype dtype,
                       int64_t rows, int64_t cols) {
    lm_declare_state(slot, setup, tensor, name, dtype, rows, cols);
    slot->states[slot->state_count - 1].is_moment = true;
}

void lm_declare_scratch(const lm_setup *setup, lm_tensor *tensor, int64_t rows, int64_t cols) {
    lm_workspace_add(setup->workspace, tensor, LM_F32, rows, cols);
}

lm_tensor lm_slot_gradient(lm_slot *slot, const lm_step *step) {
    lm_tensor gradient = slot->raw_gradient;
    double scale = slot->gradient_scale;
    if (scale != 1) LM_COMPUTE(step->device, "gradient = scale * gradient", gradient, scale);
    slot->gradient_scale = 1;
    return gradient;
}

lm_tensor lm_slot_take_rounded(lm_slot *slot) {
    lm_tensor rounded = slot->unrounded;
    slot->unrounded = (lm_tensor){0};
    return rounded;
}

/* Zero has the same bits in every type. */
static void zero(lm_device *device, lm_tensor state) {
    int64_t words = state.rows * state.stride * lm_dtype_bytes(state.dtype) / lm_dtype_bytes(LM_F32);
    device->fill(device, (lm_tensor){state.data, LM_F32, 1, words, lm_aligned(words)}, 0);
}

void lm_slot_zero_moments(const lm_slot *slot, lm_device *device) {
    for (int i = 0; i < slot->state_count; i++)
        if (slot->states[i].is_moment) zero(device, *slot->states[i].tensor);
}

void lm_slot_discard_state(lm_slot *slot, lm_device *device) {
    for (int i = 0; i < slot->state_count; i++)
        zero(device, *slot->states[i].tensor);
    slot->steps = 0;
}

uint64_t lm_update_key(uint64_t seed, int purpose, const char *name, int64_t update) {
    return lm_random_bits(lm_named_key(seed, purpose, name), (uint64_t)update);
}
