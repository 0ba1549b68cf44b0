#include "train/optimizers/parts/momentum.h"

static struct momentum_options { double beta1; } options;

static const lm_option option_table[] = {
    {LM_OPTION(struct momentum_options, beta1, LM_OPT_REAL), "0", "the momentum; 0 keeps none", .max = 0.999999,
     .shapes_result = true},
    {NULL},
};

const lm_option_group lm_momentum_option_group = {"sgd, adafactor and galore_adafactor", option_table, &options};

double lm_momentum(void) {
    return options.beta1;
}
