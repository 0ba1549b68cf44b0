/* The keys and values of one sequence, kept so that a further position costs one row of a pass. */
#pragma once

#include "common/model/model.h"

/* Zeroed means empty. */
typedef struct {
    lm_tensor *layers; /* each [capacity, 2 * kv_heads * head_dim]: keys after RoPE, then values */
    int64_t length;
} lm_kv_cache;

void lm_kv_cache_plan(lm_kv_cache *cache, lm_plan *plan, const lm_model *model, int64_t capacity);
void lm_kv_cache_free(lm_kv_cache *cache);

/* Attention for the rows that follow the cached ones, whose keys it stores: any number at first, then a few at a time.
 * The caller advances `length` after the last layer. */
void lm_kv_cache_attend(const lm_kv_cache *cache, lm_device *device, int64_t layer, const lm_attention_args *attention);
