/* The KV cache of one sequence, with which a further token costs a forward pass over that token alone. */
#pragma once

#include "common/model/config/config.h"

/* Zeroed, it is empty. */
typedef struct lm_kv_cache {
    lm_tensor *layers; /* Each is [capacity, 2 * kv_heads * head_dim]: the keys after RoPE, then the values. */
    int64_t length;
} lm_kv_cache;

void lm_kv_cache_plan(lm_kv_cache *cache, lm_plan *plan, const lm_model_config *config, lm_dtype dtype,
                      int64_t capacity);
void lm_kv_cache_free(lm_kv_cache *cache);

/* This is attention for the tokens that follow the cached ones, and stores their keys and values. The prefill may have
 * any number of tokens, and later calls up to LM_FEW_ROWS. The caller advances `length` after the last layer. */
void lm_kv_cache_attend(const lm_kv_cache *cache, lm_device *device, int64_t layer, const lm_attention_args *attention);
