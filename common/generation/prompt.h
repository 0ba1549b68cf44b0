#pragma once

#include "common/model/config/config.h"
#include "common/text/tokenizer.h"

/* Encodes a prompt as the tokenizer encodes a document, but without the end token that some add after it. Special
 * tokens may be spelt out. A prompt without any token becomes what precedes a document: the model's start token, or
 * else its end token. */
LM_CHECKED lm_status lm_prompt_encode(lm_ids *ids, const char *prompt, const lm_tokenizer *tokenizer, int32_t eos_id,
                                      const lm_model_config *config, lm_error *err);
