#include "common/model/parameters.h"

#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "common/base/memory.h"
#include "kernels/random.h"

enum { PARAMETERS_IN_BLOCK = 9, PARAMETERS_OUTSIDE_BLOCKS = 3 };

typedef struct {
    lm_parameters *out;
    int64_t width_multiple;
    char prefix[32]; /* of the names in this unit */
} builder;

static int64_t padded(const builder *b, int64_t width) {
    return lm_ceil_div(width, b->width_multiple) * b->width_multiple;
}

static void begin_unit(builder *b) {
    lm_parameter *next = b->out->list + b->out->count;
    b->out->units[b->out->unit_count++] = (lm_unit){.first = next, .end = next};
}

static lm_place reserve(builder *b, int64_t rows, int64_t cols) {
    int unit = b->out->unit_count - 1;
    lm_place place = {unit, {b->out->units[unit].elements, rows, cols, lm_aligned(cols)}};
    b->out->units[unit].elements += rows * place.region.stride;
    return place;
}

/* Names `rows` x `cols` of a reserved matrix, from its row `first_row`. */
static void declare(builder *b, const char *name, lm_role role, double init_std, lm_place within, int64_t first_row,
                    int64_t rows, int64_t cols) {
    lm_parameter *parameter = b->out->units[within.unit].end++;
    lm_region region = {within.region.offset + first_row * within.region.stride, rows, cols, within.region.stride};
    *parameter = (lm_parameter){.role = role, .place = {within.unit, region}, .init_std = init_std};
    snprintf(parameter->name, sizeof parameter->name, "%s%s.weight", b->prefix, name);
    b->out->count++;
    b->out->values += rows * cols;
    b->out->trained_values += rows * cols;
    if (role == LM_ROLE_ATTENTION || role == LM_ROLE_MLP) b->out->product_values += rows * cols;
    b->out->largest = lm_max(b->out->largest, rows * cols);
}

static lm_place add_norm(builder *b, const char *name, int64_t width) {
    lm_place place = reserve(b, 1, width);
    declare(b, name, LM_ROLE_NORM, 0, place, 0, 1, width);
    return place;
}

static lm_place add_vocabulary_matrix(builder *b, const char *name, lm_role role, const lm_model_config *c) {
    lm_place place = reserve(b, padded(b, c->vocab_size), c->hidden_size);
    declare(b, name, role, c->initializer_range, place, 0, c->vocab_size, c->hidden_size);
    return place;
}

static lm_block_places add_block(builder *b, const lm_model_config *c) {
    int64_t hidden = c->hidden_size, inner = c->intermediate_size;
    int64_t queries = c->num_attention_heads * c->head_dim, keys = c->num_key_value_heads * c->head_dim;
    double std = c->initializer_range, residual_std = c->residual_initializer_range;
    lm_block_places block;

    block.attention_norm = add_norm(b, "input_layernorm", hidden);
    block.qkv = reserve(b, queries + 2 * keys, hidden);
    declare(b, "self_attn.q_proj", LM_ROLE_ATTENTION, std, block.qkv, 0, queries, hidden);
    declare(b, "self_attn.k_proj", LM_ROLE_ATTENTION, std, block.qkv, queries, keys, hidden);
    declare(b, "self_attn.v_proj", LM_ROLE_ATTENTION, std, block.qkv, queries + keys, keys, hidden);
    block.output = reserve(b, hidden, queries);
    declare(b, "self_attn.o_proj", LM_ROLE_ATTENTION, residual_std, block.output, 0, hidden, queries);

    block.mlp_norm = add_norm(b, "post_attention_layernorm", hidden);
    block.gate_up = reserve(b, 2 * padded(b, inner), hidden);
    declare(b, "mlp.gate_proj", LM_ROLE_MLP, std, block.gate_up, 0, inner, hidden);
    declare(b, "mlp.up_proj", LM_ROLE_MLP, std, block.gate_up, padded(b, inner), inner, hidden);
    block.down = reserve(b, hidden, padded(b, inner));
    declare(b, "mlp.down_proj", LM_ROLE_MLP, residual_std, block.down, 0, hidden, inner);
    return block;
}

void lm_parameters_lay_out(lm_parameters *parameters, const lm_model_config *config, int64_t width_multiple) {
    int64_t layers = config->num_hidden_layers;
    *parameters = (lm_parameters){
        .list = lm_alloc(layers * PARAMETERS_IN_BLOCK + PARAMETERS_OUTSIDE_BLOCKS, sizeof(lm_parameter)),
        .units = lm_alloc(layers + 2, sizeof(lm_unit)),
        .blocks = lm_alloc(layers, sizeof(lm_block_places)),
    };
    builder b = {.out = parameters, .width_multiple = width_multiple};
    begin_unit(&b);
    parameters->embedding = add_vocabulary_matrix(&b, "model.embed_tokens", LM_ROLE_EMBEDDING, config);
    for (int layer = 0; layer < layers; layer++) {
        begin_unit(&b);
        snprintf(b.prefix, sizeof b.prefix, "model.layers.%d.", layer);
        parameters->blocks[layer] = add_block(&b, config);
    }
    begin_unit(&b);
    b.prefix[0] = '\0';
    parameters->product_values += config->vocab_size * config->hidden_size;
    parameters->final_norm = add_norm(&b, "model.norm", config->hidden_size);
    parameters->head = config->tie_word_embeddings ? parameters->embedding
                                                   : add_vocabulary_matrix(&b, "lm_head", LM_ROLE_HEAD, config);
}

void lm_parameters_free(lm_parameters *parameters) {
    free(parameters->list);
    free(parameters->units);
    free(parameters->blocks);
    *parameters = (lm_parameters){0};
}

uint64_t lm_named_key(uint64_t seed, int purpose, const char *name) {
    return lm_random_bits(lm_random_bits(seed, (uint64_t)purpose), XXH3_64bits(name, strlen(name)));
}

lm_h5_shape lm_parameter_shape(const lm_parameter *parameter) {
    lm_region region = parameter->place.region;
    if (parameter->role == LM_ROLE_NORM) return (lm_h5_shape){LM_F32, 1, {region.cols}};
    return (lm_h5_shape){LM_F32, 2, {region.rows, region.cols}};
}
