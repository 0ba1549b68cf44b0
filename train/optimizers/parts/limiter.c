#include "train/optimizers/parts/limiter.h"

void lm_limiter_declare(lm_limiter *limiter, lm_slot *slot) {
    lm_declare_state(slot, &limiter->last_norm, "limiter_norm", LM_F32, 1, 1);
    lm_declare_scratch(slot->setup, &limiter->norm, 1, 1);
}

void lm_limit(const lm_limiter *limiter, lm_device *device, lm_tensor x, lm_tensor measured, double scale) {
    lm_tensor last = limiter->last_norm, norm = limiter->norm, excess = norm;
    device->summarize(device, norm, measured, LM_NORM);
    LM_COMPUTE(device,
               "excess = last > 0 ? max(scale * norm / (last + 1e-8), 1.01) / 1.01 : 1;  last = scale * norm / excess",
               excess, last, norm, scale);
    LM_COMPUTE(device, "x = x / excess", x, excess);
}
