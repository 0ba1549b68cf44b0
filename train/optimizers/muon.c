/* Muon (Jordan et al., 2024): a target's momentum is made nearly orthogonal by a Newton-Schulz iteration, in the
 * compute type. The other tensors take AdamW's step. */
#include <math.h>

#include "train/optimizers/parts/moments.h"

enum { ORIGINAL, MATCH_RMS_ADAMW };
static const char *const scalings[] = {"original", "match_rms_adamw", NULL};

static struct muon_options {
    double muon_lr, muon_momentum;
    bool muon_nesterov;
    int muon_scaling;
} options;

#define OPTION(field, type) LM_OPTION(struct muon_options, field, type)

static const lm_option option_table[] = {
    {OPTION(muon_lr, LM_OPT_REAL), "0.02", "the peak learning rate of the blocks' matrices; other tensors take --lr",
     .shapes_result = true},
    {OPTION(muon_momentum, LM_OPT_REAL), "0.95", "the decay of the momentum", .max = 0.999999, .shapes_result = true},
    {OPTION(muon_nesterov, LM_OPT_SWITCH), "true", "use Nesterov momentum", .shapes_result = true},
    {OPTION(muon_scaling, LM_OPT_CHOICE), "original",
     "the update is multiplied by sqrt(max(1, m / n)), or by 0.2 sqrt(max(m, n))", .choices = scalings,
     .shapes_result = true},
    {NULL},
};

static const lm_option_group option_group = {"Muon", option_table, &options};

typedef struct {
    lm_moments moments; /* A tensor that is no target has these. */
    lm_tensor momentum;
    lm_tensor x, gram, polynomial, norm; /* These are scratch. */
} state;

static void declare(lm_slot *slot) {
    state *s = slot->own;
    if (!slot->is_target) {
        lm_moments_declare(&s->moments, slot, LM_ADAM_TORCH, slot->weight);
        return;
    }
    int64_t rows = slot->weight.rows, cols = slot->weight.cols, smaller = lm_min(rows, cols);
    lm_dtype dtype = slot->setup->model->dtype;
    lm_declare_moment(slot, &s->momentum, LM_MOMENTUM_NAME, LM_F32, rows, cols);
    lm_workspace_add(slot->setup->workspace, &s->x, dtype, rows, cols);
    lm_workspace_add(slot->setup->workspace, &s->gram, dtype, smaller, smaller);
    lm_workspace_add(slot->setup->workspace, &s->polynomial, dtype, smaller, smaller);
    lm_declare_scratch(slot->setup, &s->norm, 1, 1);
}

/* Each of five Newton-Schulz iterations sets X = 3.4445 X + (-4.7750 A + 2.0315 A^2) X with A = X X^T, or the mirror
 * image of that if X is tall. X starts in s->x and goes back and forth, so it ends in `result`. */
static void orthogonalize(const state *s, lm_device *device, lm_tensor result) {
    lm_tensor x = s->x, next = result, gram = s->gram, polynomial = s->polynomial;
    bool tall = x.rows > x.cols;
    for (int i = 0; i < 5; i++) {
        device->matmul(device, gram, x, x, (lm_product){.transpose_a = tall, .transpose_b = !tall, .alpha = 1});
        LM_COMPUTE(device, "polynomial = gram", polynomial, gram);
        device->matmul(device, polynomial, gram, gram, (lm_product){.alpha = 2.0315f, .beta = -4.7750f});
        LM_COMPUTE(device, "next = x", next, x);
        device->matmul(device, next, tall ? x : polynomial, tall ? polynomial : x,
                       (lm_product){.alpha = 1, .beta = 3.4445f});
        lm_tensor last = x;
        x = next;
        next = last;
    }
}

/* The orthogonalised momentum is kept in the gradient's memory. */
static lm_tensor direction_of(const lm_slot *slot) {
    return lm_slot_gradient_memory(slot, slot->setup->model->dtype);
}

/* Every rank keeps the momentum, and one of them runs the iteration. */
static void precondition(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    if (!slot->is_target) return;
    lm_device *device = step->device;
    lm_tensor g = lm_slot_gradient(slot, step), b = s->momentum, x = s->x, norm = s->norm;
    double beta = options.muon_momentum, ahead = options.muon_nesterov ? beta : 1;
    LM_COMPUTE(device, "b = beta * b + (1 - beta) * g;  g = ahead * b + (1 - ahead) * g", b, g, beta, ahead);
    if (lm_take_turn(step->workspace)) {
        device->summarize(device, norm, g, LM_NORM);
        LM_COMPUTE(device, "x = g / (norm + 1e-7)", x, g, norm);
        orthogonalize(s, device, direction_of(slot));
    }
    lm_share(step->workspace, direction_of(slot));
}

static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    if (!slot->is_target) {
        lm_moments_update(&s->moments, slot, step);
        return;
    }
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), x = direction_of(slot);
    slot->steps++;
    double m = (double)w.rows, n = (double)w.cols, lr = options.muon_lr * step->schedule_factor;
    double size = lr * (options.muon_scaling == ORIGINAL ? sqrt(fmax(1, m / n)) : 0.2 * sqrt(fmax(m, n)));
    double decay = 1 - lr * step->options->weight_decay;
    LM_COMPUTE(step->device, "w = decay * w - size * x;  rounded = w", w, rounded, x, decay, size);
}

const lm_method lm_method_muon = {.name = "muon",
                                  .summary = "orthogonalised momentum for the blocks' matrices, AdamW for the rest",
                                  .default_eps = 1e-8,
                                  .option_groups = {&option_group},
                                  .own_bytes = sizeof(state),
                                  .split_grain = lm_any_split,
                                  .declare = declare,
                                  .precondition = precondition,
                                  .update = update};
