#include "train/optimizers/parts/muon_step.h"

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
    {OPTION(muon_lr, LM_OPT_REAL), "0.02",
     "the peak learning rate of the blocks' matrices; the other tensors use AdamW with --lr", .shapes_result = true},
    {OPTION(muon_momentum, LM_OPT_REAL), "0.95", "the momentum coefficient", .max = 0.999999, .shapes_result = true},
    {OPTION(muon_nesterov, LM_OPT_SWITCH), "true", "use Nesterov momentum", .shapes_result = true},
    {OPTION(muon_scaling, LM_OPT_CHOICE), "original",
     "how the update of an m x n matrix is scaled: original multiplies it by sqrt(max(1, m / n)), and match_rms_adamw "
     "by 0.2 sqrt(max(m, n))",
     .choices = scalings, .shapes_result = true},
    {NULL},
};

const lm_option_group lm_muon_option_group = {"Muon and NorMuon", option_table, &options};

void lm_muon_declare(lm_muon *muon, lm_slot *slot) {
    int64_t rows = slot->weight.rows, cols = slot->weight.cols, smaller = lm_min(rows, cols);
    lm_dtype dtype = slot->setup->model->dtype;
    lm_declare_moment(slot, &muon->momentum, LM_MOMENTUM_NAME, LM_F32, rows, cols);
    lm_workspace_add(slot->setup->workspace, &muon->x, dtype, rows, cols);
    lm_workspace_add(slot->setup->workspace, &muon->gram, dtype, smaller, smaller);
    lm_workspace_add(slot->setup->workspace, &muon->polynomial, dtype, smaller, smaller);
    lm_declare_scratch(slot->setup, &muon->norm, 1, 1);
}

/* Each of five Newton-Schulz iterations sets X = 3.4445 X + (-4.7750 A + 2.0315 A^2) X with A = X X^T, or the mirror
 * image of that if X is tall. X starts in muon->x and goes back and forth, so it ends in `result`. */
static void newton_schulz(const lm_muon *muon, lm_device *device, lm_tensor result) {
    lm_tensor x = muon->x, next = result, gram = muon->gram, polynomial = muon->polynomial;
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

lm_tensor lm_muon_direction(const lm_slot *slot) {
    return lm_slot_gradient_memory(slot, slot->setup->model->dtype);
}

void lm_muon_orthogonalize(const lm_muon *muon, lm_slot *slot, lm_step *step) {
    lm_device *device = step->device;
    lm_tensor g = lm_slot_gradient(slot, step), b = muon->momentum, x = muon->x, norm = muon->norm;
    double beta = options.muon_momentum, ahead = options.muon_nesterov ? beta : 1;
    LM_COMPUTE(device, "b = beta * b + (1 - beta) * g;  g = ahead * b + (1 - ahead) * g", b, g, beta, ahead);
    if (lm_take_turn(step->workspace)) {
        device->summarize(device, norm, g, LM_NORM);
        LM_COMPUTE(device, "x = g / (norm + 1e-7)", x, g, norm);
        newton_schulz(muon, device, lm_muon_direction(slot));
    }
    lm_share(step->workspace, lm_muon_direction(slot));
}

static double learning_rate(const lm_step *step) {
    return options.muon_lr * step->schedule_factor;
}

double lm_muon_step_size(const lm_slot *slot, const lm_step *step) {
    double m = (double)slot->weight.rows, n = (double)slot->weight.cols;
    return learning_rate(step) * (options.muon_scaling == ORIGINAL ? sqrt(fmax(1, m / n)) : 0.2 * sqrt(fmax(m, n)));
}

double lm_muon_decay(const lm_step *step) {
    return 1 - learning_rate(step) * step->options->weight_decay;
}
