/* Low-rank layers, y = scale B A dropout(x), which are LoRA's without W. */
#include "common/model/linear/lora.h"

static void declare(lm_part parts[LM_PARTS], lm_linear *layer) {
    lm_lora_declare_factors(parts, layer, lm_init_kaiming(layer->inputs), lm_init_kaiming(layer->rank));
    parts[LM_PART_A].backward_may_use_strips = true;
    layer->saved_width = layer->temporary_width = layer->rank;
}

const lm_linear_form lm_form_low_rank = {.name = "low-rank",
                                         .peft_models = {{"low-rank", "y = scale B A x", LM_MAY_RESTART}},
                                         .has_scale = true,
                                         .declare = declare,
                                         .special_case_of = &lm_form_lora,
                                         .settings_file = "relora_config.json",
                                         LM_LORA_PASSES};
