/* SCALE (Glentis et al., 2025) is SGD on gradients whose rows have a root mean square of 1, with momentum for the head
 * alone. The embedding's columns are normalised in place of its rows, and a tied head is the embedding. Vectors take
 * Adam's step. */
#include <math.h>

#include "common/base/log.h"
#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/vectors.h"

static const double VECTOR_LR = 0.02;

typedef struct {
    lm_moments moments; /* A vector has these. */
    lm_tensor momentum; /* Only the head has this. */
    lm_tensor factors;  /* This is scratch, with an entry for each row or each column. */
} state;

static bool by_columns(const lm_slot *slot) {
    return slot->parameter->role == LM_ROLE_EMBEDDING;
}

static void log_notices(const lm_setup *setup) {
    if (setup->model->config.tie_word_embeddings && lm_momentum() != 0)
        lm_log("the head is tied, so SCALE steps it as the embedding, and --beta1 has no effect");
}

static void declare(lm_slot *slot) {
    state *s = slot->own;
    int64_t rows = slot->weight.rows, cols = slot->weight.cols;
    if (!lm_takes_matrix_rule(slot)) {
        lm_moments_declare(&s->moments, slot, LM_ADAM_HUGGING_FACE, slot->weight);
        return;
    }
    if (slot->parameter->role == LM_ROLE_HEAD && lm_momentum() != 0)
        lm_declare_moment(slot, &s->momentum, LM_MOMENTUM_NAME, LM_F32, rows, cols);
    lm_declare_scratch(slot->setup, &s->factors, 1, by_columns(slot) ? cols : rows);
}

/* The weight decays before it moves, unlike in Hugging Face's AdamW. */
static void update_vector(const state *s, lm_slot *slot, const lm_step *step) {
    lm_step vector_step = lm_vector_step(step, step->options, VECTOR_LR);
    double h = lm_moments_advance(&s->moments, slot, &vector_step);
    lm_moments_move(&s->moments, slot, &vector_step, vector_step.decay, h);
}

/* This returns the new momentum. One that is stored in bf16 is also written over the gradient and read from there,
 * which spares the head an fp32 copy. */
static lm_tensor advance_momentum(const state *s, const lm_slot *slot, const lm_step *step) {
    lm_tensor m = s->momentum, g = slot->raw_gradient, unrounded = step->setup->bf16_state ? g : (lm_tensor){0};
    double beta = lm_momentum(), scale = slot->gradient_scale;
    LM_COMPUTE(step->device, "m = beta * m + (1 - beta) * scale * g;  unrounded = m", m, g, unrounded, beta, scale);
    return unrounded.data ? unrounded : m;
}

/* The step is X / max(rms(X), 1e-8) with X = scale * x, and the scale is folded into the factors. */
static void update_matrix(const state *s, lm_slot *slot, const lm_step *step) {
    lm_device *device = step->device;
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot);
    lm_tensor x = s->momentum.data ? advance_momentum(s, slot, step) : slot->raw_gradient;
    lm_tensor factors = by_columns(slot) ? s->factors : lm_column(s->factors);
    double scale = s->momentum.data ? 1 : slot->gradient_scale, lr = step->lr, decay = step->decay;
    double root_count = sqrt((double)(by_columns(slot) ? w.rows : w.cols));
    slot->steps++;
    device->summarize(device, factors, x, LM_NORM);
    LM_COMPUTE(device, "factors = lr * scale / max(scale / root_count * factors, 1e-8)", factors, lr, scale,
               root_count);
    LM_COMPUTE(device, "w = decay * w - factors * x;  rounded = w", w, rounded, x, factors, decay);
}

static void update(lm_slot *slot, lm_step *step) {
    if (lm_takes_matrix_rule(slot))
        update_matrix(slot->own, slot, step);
    else
        update_vector(slot->own, slot, step);
}

/* A column of the embedding spans the whole vocabulary, so there is no split_grain. */
const lm_method lm_method_scale = {.name = "scale",
                                   .summary = "SGD on normalised rows, with momentum for the head under --beta1",
                                   .default_lr = 1e-3,
                                   .default_eps = 1e-8,
                                   .default_momentum = 0.9,
                                   .option_groups = {&lm_momentum_option_group, &lm_vector_option_group},
                                   .own_bytes = sizeof(state),
                                   .log_notices = log_notices,
                                   .declare = declare,
                                   .update = update};
