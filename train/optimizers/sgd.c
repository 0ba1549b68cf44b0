/* SGD follows PyTorch: weight decay is a term of the gradient, and the momentum is not damped. */
#include "train/optimizers/parts/moments.h"

static void declare(lm_slot *slot) {
    if (lm_momentum() != 0)
        lm_declare_moment(slot, slot->own, LM_MOMENTUM_NAME, LM_F32, slot->weight.rows, slot->weight.cols);
}

static void update(lm_slot *slot, lm_step *step) {
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), g = lm_slot_gradient(slot, step);
    lm_tensor b = *(lm_tensor *)slot->own;
    double lr = step->lr, beta = lm_momentum(), weight_decay = step->options->weight_decay;
    slot->steps++;
    if (b.data)
        LM_COMPUTE(step->device, "b = beta * b + (g + weight_decay * w);  w = w - lr * b;  rounded = w", w, rounded, g,
                   b, lr, beta, weight_decay);
    else
        LM_COMPUTE(step->device, "w = w - lr * (g + weight_decay * w);  rounded = w", w, rounded, g, lr, weight_decay);
}

const lm_method lm_method_sgd = {.name = "sgd",
                                 .summary = "gradient descent, with momentum under --beta1",
                                 .option_groups = {&lm_momentum_option_group},
                                 .own_bytes = sizeof(lm_tensor),
                                 .split_grain = lm_any_split,
                                 .declare = declare,
                                 .update = update};
