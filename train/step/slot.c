/* A slot during an update: its fp32 tensors, and how they are stored again. */
#include "kernels/random.h"
#include "train/step/optimizer.h"

int64_t lm_any_split(void) {
    return 1;
}

lm_dtype lm_stored_dtype(const lm_state *state, const lm_setup *setup) {
    return setup->narrow_state && !state->keeps_dtype ? LM_BF16 : state->tensor->dtype;
}

static void open_tensor(lm_device *device, lm_tensor *working, lm_tensor stored) {
    lm_tensor copy = *working;
    if (copy.dtype == stored.dtype)
        *working = stored;
    else
        LM_COMPUTE(device, "copy = stored", copy, stored);
}

lm_slot *lm_slot_of(const lm_step *step, const lm_parameter *parameter) {
    const lm_model *model = step->setup->model;
    lm_slot *slot = &step->slots[parameter - model->parameters.list];
    if (slot->is_open) return slot;
    slot->is_open = true;
    slot->raw_gradient = lm_held_gradient(model, parameter);
    slot->gradient_is_projected = lm_model_bases(model, parameter) != NULL;
    if (lm_model_has_masters(model)) slot->unrounded = lm_held_weight(model, parameter);
    open_tensor(step->device, &slot->weight, lm_stored(model, parameter));
    for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++)
        open_tensor(step->device, state->tensor, state->stored);
    return slot;
}

/* Most steps, and most changes to a second moment, are below half of bf16's spacing, and rounding to the nearest would
 * lose them. `stream` is 0 for the weight. */
static void store_at_random(const lm_slot *slot, const lm_step *step, lm_tensor stored, lm_tensor working, int stream) {
    const lm_model *model = step->setup->model;
    uint64_t key = lm_update_key(model->seed, LM_RANDOM_ROUNDING, slot->parameter->name, step->update);
    int64_t first_row = lm_held_rows(model, slot->parameter, step->device->ranks->rank).first;
    step->device->round_at_random(step->device, stored, working,
                                  lm_random_bits(lm_random_bits(key, (uint64_t)step->rounding), (uint64_t)stream),
                                  first_row * stored.cols);
}

void lm_slot_close(lm_slot *slot, const lm_step *step) {
    if (!slot->is_open) return;
    slot->is_open = false;
    lm_tensor weight = slot->weight, rounded = lm_slot_take_rounded(slot);
    if (rounded.data) LM_COMPUTE(step->device, "rounded = weight", rounded, weight);
    if (step->setup->model->storage.without_masters)
        store_at_random(slot, step, lm_stored(step->setup->model, slot->parameter), weight, 0);
    for (int i = 0; i < slot->state_count; i++) {
        lm_tensor stored = slot->states[i].stored, working = *slot->states[i].tensor;
        if (stored.dtype == working.dtype) continue;
        if (slot->states[i].is_moment)
            store_at_random(slot, step, stored, working, i + 1);
        else
            LM_COMPUTE(step->device, "stored = working", stored, working);
    }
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
        zero(device, slot->states[i].stored);
    slot->steps = 0;
}

uint64_t lm_update_key(uint64_t seed, int purpose, const char *name, int64_t update) {
    return lm_random_bits(lm_named_key(seed, purpose, name), (uint64_t)update);
}
