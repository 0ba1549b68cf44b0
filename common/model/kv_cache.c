#include "common/model/kv_cache.h"

#include <stdlib.h>

#include "common/base/memory.h"

void lm_kv_cache_plan(lm_kv_cache *cache, lm_plan *plan, const lm_model_config *config, lm_dtype dtype,
                      int64_t capacity) {
    *cache = (lm_kv_cache){.layers = lm_alloc(config->num_hidden_layers, sizeof *cache->layers)};
    for (int64_t layer = 0; layer < config->num_hidden_layers; layer++)
        lm_plan_add(plan, &cache->layers[layer], LM_MEMORY_ACTIVATIONS, dtype, capacity,
                    2 * config->num_key_value_heads * config->head_dim);
}

void lm_kv_cache_free(lm_kv_cache *cache) {
    free(cache->layers);
    *cache = (lm_kv_cache){0};
}

void lm_kv_cache_attend(const lm_kv_cache *cache, lm_device *device, int64_t layer, const lm_attention_args *a) {
    int64_t width = a->kv_heads * a->head_dim;
    lm_tensor all = lm_rows(cache->layers[layer], 0, cache->length + a->qkv.rows);
    lm_tensor kept = lm_rows(all, cache->length, a->qkv.rows), fresh = lm_cols(a->qkv, a->out.cols, 2 * width);
    LM_COMPUTE(device, "kept = fresh", kept, fresh);
    if (a->qkv.rows > LM_FEW_ROWS) {
        assert(cache->length == 0);
        device->attention(device, a);
        return;
    }
    for (int64_t r = 0; r < a->qkv.rows; r++) {
        lm_tensor seen = lm_rows(all, 0, cache->length + r + 1);
        device->attention_decode(device, lm_rows(a->out, r, 1), lm_cols(lm_rows(a->qkv, r, 1), 0, a->out.cols),
                                 lm_cols(seen, 0, width), lm_cols(seen, width, width), a->head_dim);
    }
}
