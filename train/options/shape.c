#include "train/options/shape.h"

#include <inttypes.h>

#include "common/base/log.h"

#define OPTION(field) LM_OPTION(lm_shape_options, field, LM_OPT_COUNT), NULL

const lm_option lm_shape_option_table[] = {
    {OPTION(embeddings_dims), "hidden_size; another one makes intermediate_size 8/3 of it", .min = 2, .max = 1 << 16},
    {OPTION(no_of_heads), "num_attention_heads", .min = 1, .max = 1024},
    {OPTION(no_kv_heads), "num_key_value_heads", .min = 1, .max = 1024},
    {OPTION(no_of_decoder_layers), "num_hidden_layers", .min = 1, .max = 1024},
    {OPTION(vocab_size), "0 takes the tokenizer's length, where there is a tokenizer", .max = 1 << 24},
    {NULL},
};

/* The queries keep their share of the width, which is twice it in SmolLlama, and their number to a key/value head. */
static void resize_attention(lm_model_config *c, const lm_model_config *old, const lm_shape_options *o) {
    if (o->no_of_heads != LM_UNSET) c->num_attention_heads = o->no_of_heads;
    int64_t heads = c->num_attention_heads, group = old->num_attention_heads / old->num_key_value_heads;
    c->num_key_value_heads = o->no_kv_heads != LM_UNSET ? o->no_kv_heads : heads % group == 0 ? heads / group : heads;
    c->head_dim = old->head_dim * old->num_attention_heads * c->hidden_size / (old->hidden_size * heads);
    if (c->head_dim == 0) c->head_dim = LM_UNSET;
}

void lm_shape_log_notices(const lm_model_config *c, const lm_shape_options *o) {
    int64_t theirs = c->num_attention_heads / c->num_key_value_heads;
    if (o->no_kv_heads != LM_UNSET && theirs != o->no_kv_heads)
        lm_log("--no_kv_heads counts key/value heads; SmolLlama's own code would build %" PRId64 " of them from it",
               theirs);
}

lm_status lm_shape_apply(lm_model_config *c, const lm_shape_options *o, const lm_tokenizer_files *tokenizer,
                         lm_error *err) {
    const lm_model_config old = *c;
    if (o->vocab_size == 1) return lm_refuse(err, "--vocab_size: 1 is too small; give at least 2");
    if (o->vocab_size > 0) c->vocab_size = o->vocab_size;
    if (o->vocab_size == 0 && tokenizer->json) c->vocab_size = tokenizer->vocab_size;
    if (o->no_of_decoder_layers != LM_UNSET) c->num_hidden_layers = o->no_of_decoder_layers;
    if (o->embeddings_dims != LM_UNSET && o->embeddings_dims != old.hidden_size) {
        c->hidden_size = o->embeddings_dims;
        c->intermediate_size = 8 * c->hidden_size / 3;
    }
    resize_attention(c, &old, o);
    if (lm_model_config_derive(c, err) == LM_OK) return LM_OK;
    return lm_refuse(err, "--embeddings_dims, --no_of_heads and --no_kv_heads: %s", err->message);
}
