/* These are the functions of method.h, which a method calls to declare its tensors and to reach them in a step. */
#include "train/step/method.h"

#include "kernels/random.h"

void lm_declare_state(lm_slot *slot, lm_tensor *tensor, const char *name, lm_dtype dtype, int64_t rows, int64_t cols) {
    assert(slot->state_count < LM_MAX_STATES);
    *tensor = (lm_tensor){NULL, dtype, rows, cols, lm_aligned(cols)};
    slot->states[slot->state_count++] = (lm_state){
        .name = name, .tensor = tensor, .stored = *tensor, .keeps_dtype = dtype != LM_F32 || rows * cols == 1};
}

void lm_declare_moment(lm_slot *slot, lm_tensor *tensor, const char *name, lm_dtype dtype, int64_t rows, int64_t cols) {
    lm_declare_state(slot, tensor, name, dtype, rows, cols);
    slot->states[slot->state_count - 1].is_moment = true;
}

bool lm_declare_mask(lm_slot *slot, lm_tensor *tensor, const char *name, int64_t capacity) {
    int64_t words = lm_bit_mask_words(slot->weight.rows * slot->weight.cols);
    lm_declare_state(slot, tensor, name, LM_I32, 1, lm_min(words, capacity));
    if (words < capacity) slot->states[slot->state_count - 1].listed_entries = capacity;
    return words < capacity;
}

void lm_keep_fp32(lm_slot *slot, const lm_tensor *tensor) {
    lm_state *state = slot->states, *end = state + slot->state_count;
    while (state < end && state->tensor != tensor)
        state++;
    assert(state < end && "the tensor has been declared as a state of this slot");
    state->keeps_dtype = true;
}

void lm_declare_evaluation_weight(lm_slot *slot, lm_tensor *tensor) {
    lm_declare_state(slot, tensor, "training_weight", LM_F32, slot->weight.rows, slot->weight.cols);
    slot->states[slot->state_count - 1].is_evaluation_weight = true;
}

bool lm_derive_evaluation_weight(lm_slot *slot) {
    const lm_storage *storage = &slot->setup->shards->storage;
    lm_state *state = &slot->states[slot->state_count - 1];
    assert(state->is_evaluation_weight);
    state->lies_in_gradient = storage->without_masters && storage->bf16_gradients && !storage->per_layer;
    return state->lies_in_gradient;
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

lm_tensor lm_slot_gradient_memory(const lm_slot *slot, lm_dtype dtype) {
    lm_tensor gradient = slot->raw_gradient;
    return (lm_tensor){gradient.data, dtype, gradient.rows, gradient.cols, lm_aligned(gradient.cols)};
}

lm_tensor lm_slot_take_rounded(lm_slot *slot) {
    lm_tensor rounded = slot->stale_copy;
    slot->stale_copy = (lm_tensor){0};
    return rounded;
}

void lm_slot_zero_moments(const lm_slot *slot, lm_device *device) {
    for (int i = 0; i < slot->state_count; i++)
        if (slot->states[i].is_moment) device->fill(device, *slot->states[i].tensor, 0);
}

lm_slot *lm_slot_of(const lm_step *step, const lm_parameter *parameter) {
    return &step->slots[parameter - step->setup->model->parameters.list];
}

int64_t lm_any_split(void) {
    return 1;
}

uint64_t lm_update_key(uint64_t seed, int purpose, const char *name, int64_t step_number) {
    return lm_random_bits(lm_named_key(seed, purpose, name), (uint64_t)step_number);
}
