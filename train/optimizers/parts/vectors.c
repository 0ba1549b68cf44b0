#include "train/optimizers/parts/vectors.h"

#include <math.h>

static struct vector_options { double lr_1d; } vectors;

static const lm_option option_table[] = {
    {LM_OPTION(struct vector_options, lr_1d, LM_OPT_REAL), NULL,
     "the peak learning rate of norm weights and biases; the default is 0.003 for MARS and 0.02 for SCALE",
     .shapes_result = true},
    {NULL},
};

const lm_option_group lm_vector_option_group = {"MARS and SCALE", option_table, &vectors};

bool lm_takes_matrix_rule(const lm_slot *slot) {
    if (slot->is_excluded) return false;
    return slot->is_target || slot->parameter->role == LM_ROLE_EMBEDDING || slot->parameter->role == LM_ROLE_HEAD;
}

lm_step lm_vector_step(const lm_step *step, const lm_optimizer_options *options, double default_lr) {
    lm_step result = *step;
    result.options = options;
    result.lr = (isnan(vectors.lr_1d) ? default_lr : vectors.lr_1d) * step->schedule_factor;
    result.decay = 1 - result.lr * options->weight_decay;
    return result;
}
