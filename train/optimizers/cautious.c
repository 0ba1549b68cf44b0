/* Cautious AdamW (Liang et al., 2024) moves only the entries whose new first moment has the sign of their gradient, and
 * divides the step by their share of the tensor. That share is of the whole tensor, so no tensor may be split. */
#include "train/optimizers/parts/moments.h"

typedef struct {
    lm_moments moments;
    lm_tensor mask,
        kept; /* These are scratch. bf16 holds the mask's zeros and ones exactly, and `kept` is their sum. */
} state;

static void declare(lm_slot *slot) {
    state *s = slot->own;
    lm_moments_declare(&s->moments, slot, LM_ADAM_HUGGING_FACE, slot->weight);
    lm_workspace_add(slot->setup->workspace, &s->mask, LM_BF16, slot->weight.rows, slot->weight.cols);
    lm_declare_scratch(slot->setup, &s->kept, 1, 1);
}

/* The first formula does not store the new first moment. The second computes it again, so that each moment is written
 * once, and in place if it is stored in bf16. */
static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    lm_device *device = step->device;
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), raw = slot->raw_gradient;
    lm_tensor m = s->moments.m, v = s->moments.v, mask = s->mask, kept = s->kept;
    double beta1 = step->options->adam_beta1, beta2 = step->options->adam_beta2, eps = step->options->adam_eps;
    double scale = slot->gradient_scale, decay = step->decay, count = (double)(w.rows * w.cols);
    double h = lm_moments_advance(&s->moments, slot, step);
    LM_COMPUTE(device, "g = scale * raw;  mask = (m + (1 - beta1) * (g - m)) * g > 0", mask, raw, m, scale, beta1);
    device->summarize(device, kept, mask, LM_SUM);
    lm_tensor step_size = kept;
    LM_COMPUTE(device, "step_size = h / max(kept / count, 1e-3)", step_size, kept, h, count);
    LM_COMPUTE(device,
               "g = scale * raw;" LM_MOMENTS_FORMULA
               "w = decay * w - (m * g > 0 ? step_size * m / (sqrt(v) + eps) : 0);"
               "rounded = w",
               w, rounded, raw, m, v, step_size, scale, beta1, beta2, eps, decay);
}

const lm_method lm_method_cautious_adamw = {.name = "cautious_adamw",
                                            .summary = "AdamW, moving only where its step agrees with the gradient",
                                            .default_lr = 1e-3,
                                            .default_eps = 1e-6,
                                            .own_bytes = sizeof(state),
                                            .declare = declare,
                                            .update = update};
