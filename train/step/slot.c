/* A slot during an update: the handles through which a method sees its tensors, and how narrow ones are rounded. */
#include "kernels/random.h"
#include "train/step/optimizer.h"

int64_t lm_any_split(void) {
    return 1;
}

lm_dtype lm_stored_dtype(const lm_state *state, const lm_setup *setup) {
    return setup->narrow_state && !state->keeps_dtype ? LM_BF16 : state->tensor->dtype;
}

/* Most steps, and most changes to a second moment, are below half of the spacing of bf16 or of 8-bit codes, and
 * rounding to the nearest would lose them. `stream` is 0 for the weight. */
static lm_rounding stochastic_rounding(const lm_slot *slot, const lm_step *step, lm_tensor stored, int stream) {
    const lm_model *model = step->setup->model;
    if (stored.dtype != LM_BF16 && stored.dtype != LM_U8) return (lm_rounding){0};
    uint64_t key = lm_update_key(model->seed, LM_RANDOM_ROUNDING, slot->parameter->name, step->update);
    int64_t first_row = lm_held_rows(model, slot->parameter, step->device->comm->rank).first;
    return (lm_rounding){true, lm_random_bits(lm_random_bits(key, step->phase), (uint64_t)stream),
                         first_row * stored.cols};
}

typedef struct {
    lm_tensor weight, gradient, rounded;
} model_tensors;

/* A dry run comes before there is any memory, so it has only the shapes. */
static model_tensors tensors_of(const lm_slot *slot, const lm_step *step) {
    const lm_model *model = step->setup->model;
    const lm_parameter *p = slot->parameter;
    model_tensors t = {slot->weight, slot->weight, slot->weight};
    if (step->is_dry_run) {
        t.weight.dtype = model->storage.without_masters ? model->dtype : LM_F32;
        t.rounded.dtype = model->dtype;
        t.weight.data = NULL;
    } else {
        t = (model_tensors){lm_stored(model, p), lm_held_gradient(model, p), lm_held_weight(model, p)};
    }
    if (!lm_model_has_masters(model)) t.rounded = (lm_tensor){0};
    return t;
}

void lm_slot_open(lm_slot *slot, const lm_step *step) {
    lm_recorder *recorder = &step->workspace->recorder;
    const lm_rounding nearest = {0};
    model_tensors t = tensors_of(slot, step);
    int buffer = slot->first_buffer;
    slot->weight = lm_recorder_bind(recorder, buffer++, t.weight, LM_F32, stochastic_rounding(slot, step, t.weight, 0));
    slot->raw_gradient = lm_recorder_bind(recorder, buffer++, t.gradient, LM_F32, nearest);
    slot->unrounded = lm_recorder_bind(recorder, buffer++, t.rounded, t.rounded.dtype, nearest);
    slot->gradient_is_projected = lm_model_bases(step->setup->model, slot->parameter) != NULL;
    for (int i = 0; i < slot->state_count; i++) {
        const lm_state *state = &slot->states[i];
        lm_rounding rounding = state->is_moment ? stochastic_rounding(slot, step, state->stored, i + 1) : nearest;
        *state->tensor = lm_recorder_bind(recorder, buffer++, state->stored, state->tensor->dtype, rounding);
    }
}

void lm_slot_close(lm_slot *slot, const lm_step *step) {
    lm_tensor weight = slot->weight, rounded = lm_slot_take_rounded(slot);
    if (rounded.data && lm_recorder_was_written(&step->workspace->recorder, weight))
        LM_COMPUTE(step->device, "rounded = weight", rounded, weight);
}

lm_slot *lm_slot_of(const lm_step *step, const lm_parameter *parameter) {
    return &step->slots[parameter - step->setup->model->parameters.list];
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
    lm_tensor rounded = slot->unrounded;
    slot->unrounded = (lm_tensor){0};
    return rounded;
}

void lm_slot_zero_moments(const lm_slot *slot, lm_device *device) {
    for (int i = 0; i < slot->state_count; i++)
        if (slot->states[i].is_moment) device->fill(device, *slot->states[i].tensor, 0);
}

uint64_t lm_update_key(uint64_t seed, int purpose, const char *name, int64_t update) {
    return lm_random_bits(lm_named_key(seed, purpose, name), (uint64_t)update);
}
