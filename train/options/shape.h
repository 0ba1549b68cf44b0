/* Sizes on the command line, under SmolLlama's names, which replace those of the model's config. */
#pragma once

#include "common/base/option.h"
#include "common/model/config/config.h"

typedef struct {
    int64_t embeddings_dims, no_of_heads, no_kv_heads, no_of_decoder_layers, vocab_size;
} lm_shape_options;

extern const lm_option lm_shape_option_table[];

LM_CHECKED lm_status lm_shape_apply(lm_model_config *config, const lm_shape_options *options,
                                    const lm_tokenizer_files *tokenizer, lm_error *err);

void lm_shape_log_notices(const lm_model_config *config, const lm_shape_options *options);
