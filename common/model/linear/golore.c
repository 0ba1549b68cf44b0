/* GoLore's layers (He et al., 2024): y = W x - B A dropout(x). The factor on the smaller side is a frozen basis, so the
 * other's gradient is W's, projected. W itself needs a gradient only at a refresh, when the optimizer merges the
 * factors into it and chooses a new basis. */
#include "common/model/linear/lora.h"

static void declare(lm_part parts[LM_PARTS], lm_linear *layer) {
    layer->rank = lm_min(layer->rank, lm_min(layer->outputs, layer->inputs));
    layer->saved_width = layer->temporary_width = layer->rank;
    parts[LM_PART_WEIGHT] =
        (lm_part){"weight", lm_init_normal(layer->init_std), LM_FROZEN_WITH_GRADIENT, .backward_may_use_strips = true};
    lm_lora_declare_factors(parts, layer, lm_init_constant(0), lm_init_constant(0));
    parts[LM_PART_A].backward_may_use_strips = true;
    parts[layer->outputs >= layer->inputs ? LM_PART_A : LM_PART_B].training = LM_FROZEN;
}

const lm_linear_form lm_form_golore = {.name = "golore",
                                       .summary = "y = W x - B A x, for the golore optimizers",
                                       .fixed_scale = -1,
                                       .declare = declare,
                                       .basis_optimizer = "golore",
                                       LM_LORA_PASSES};
