#include "common/model/parameters.h"

#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "common/base/memory.h"
#include "kernels/random.h"

enum { PROJECTIONS_IN_BLOCK = 7, NORMS_IN_BLOCK = 2, PARAMETERS_OUTSIDE_BLOCKS = 3, LARGEST_GROUP = 3 };

const char *const lm_part_names[LM_PARTS] = {"weight", "lora_A", "lora_B", "sparse_value", "scaling"};

typedef enum { TRAINED, FROZEN_WITH_GRADIENT, FROZEN, SECTIONS } section;

typedef struct {
    lm_parameters *out;
    const lm_model_config *config;
    int64_t width_multiple;
    char prefix[32];        /* of the names in this unit */
    int64_t next[SECTIONS]; /* offsets in this unit */
} builder;

/* A width, and the room that it takes. */
typedef struct {
    int64_t size, room;
} width;

typedef struct {
    lm_role role;
    double init_std;
    bool has_bias;
    width inputs;
    struct {
        const char *name; /* NULL ends the list */
        width outputs;
    } members[LARGEST_GROUP];
} group_spec;

static width exact(int64_t size) {
    return (width){size, size};
}

static width padded(const builder *b, int64_t size) {
    return (width){size, lm_ceil_div(size, b->width_multiple) * b->width_multiple};
}

static lm_unit *current_unit(const builder *b) {
    return &b->out->units[b->out->unit_count - 1];
}

static void begin_unit(builder *b) {
    lm_parameter *next = b->out->list + b->out->count;
    b->out->units[b->out->unit_count++] = (lm_unit){.first = next, .end = next};
    memset(b->next, 0, sizeof b->next);
}

static void end_unit(builder *b) {
    lm_unit *unit = current_unit(b);
    unit->trained_elements = b->next[TRAINED];
    unit->gradient_elements = lm_max(unit->trained_elements, b->next[FROZEN_WITH_GRADIENT]);
    unit->elements = lm_max(unit->gradient_elements, b->next[FROZEN]);
    for (const lm_parameter *p = unit->first; p < unit->end; p++) {
        int64_t values = p->slice.region.rows * p->slice.region.cols;
        b->out->count++;
        b->out->values += values;
        b->out->trained_values += p->frozen ? 0 : values;
        b->out->largest = lm_max(b->out->largest, values);
    }
}

/* Takes the next rows of a section for `parameter`, and gives their place with its padding. */
static lm_param_slice declare(builder *b, lm_parameter parameter, const char *module, section in, width rows,
                              width cols) {
    lm_param_slice place = {b->out->unit_count - 1, {b->next[in], rows.room, cols.room, lm_aligned(cols.room)}};
    parameter.extent = rows.room * place.region.stride;
    b->next[in] += parameter.extent;
    parameter.slice = (lm_param_slice){place.unit, {place.region.offset, rows.size, cols.size, place.region.stride}};
    parameter.frozen = in != TRAINED;
    snprintf(parameter.name, sizeof parameter.name, "%s%s.%s", b->prefix, module,
             parameter.role == LM_ROLE_BIAS ? "bias" : lm_part_names[parameter.part]);
    *current_unit(b)->end++ = parameter;
    return place;
}

static lm_param_slice add_norm(builder *b, const char *name) {
    return declare(b, (lm_parameter){.role = LM_ROLE_NORM}, name, TRAINED, exact(1), exact(b->config->hidden_size));
}

static lm_param_slice add_vocabulary_matrix(builder *b, const char *name, lm_role role) {
    const lm_model_config *c = b->config;
    return declare(b, (lm_parameter){.role = role, .init_std = c->initializer_range}, name, TRAINED,
                   padded(b, c->vocab_size), exact(c->hidden_size));
}

static bool has_part(const lm_linear_config *layers, lm_part_kind part) {
    if (part == LM_PART_WEIGHT) return lm_layers_have_weight(layers);
    if (part == LM_PART_SPARSE_VALUES) return layers->form == LM_LAYERS_SLTRAIN;
    return layers->form != LM_LAYERS_DENSE && (part != LM_PART_SCALING || layers->train_scaling);
}

static section section_of(const lm_linear_config *layers, const lm_linear *p, lm_part_kind part) {
    if (layers->form == LM_LAYERS_GOLORE) {
        lm_part_kind basis = p->outputs >= p->inputs ? LM_PART_A : LM_PART_B;
        return part == LM_PART_WEIGHT ? FROZEN_WITH_GRADIENT : part == basis ? FROZEN : TRAINED;
    }
    if (part == LM_PART_WEIGHT) return layers->form == LM_LAYERS_DENSE ? TRAINED : FROZEN;
    return part == LM_PART_A && layers->freeze_a ? FROZEN : TRAINED;
}

static void add_part(builder *b, lm_projection_group *group, const group_spec *spec, lm_linear *p, lm_part_kind part) {
    const lm_linear_config *layers = &b->config->linear;
    int64_t member = p - group->first;
    width outputs = spec->members[member].outputs, rank = {p->rank, lm_aligned(p->rank)};
    const width shapes[LM_PARTS][2] = {
        [LM_PART_WEIGHT] = {outputs, spec->inputs},
        [LM_PART_A] = {rank, spec->inputs},
        [LM_PART_B] = {outputs, rank},
        [LM_PART_SPARSE_VALUES] = {exact(1), exact(layers->form == LM_LAYERS_SLTRAIN
                                                       ? lm_layers_sparse_count(layers, p->outputs, p->inputs)
                                                       : 0)},
        [LM_PART_SCALING] = {exact(1), exact(1)},
    };
    lm_parameter parameter = {.role = spec->role, .init_std = spec->init_std, .part = part, .linear = p};
    p->parts[part] = current_unit(b)->end;
    lm_param_slice place = declare(b, parameter, spec->members[member].name, section_of(layers, p, part),
                                   shapes[part][0], shapes[part][1]);
    if (part == LM_PART_WEIGHT && member == 0) {
        group->weight = place;
        group->weight.region.rows = group->outputs;
    }
    if (part == LM_PART_A) {
        p->a = place;
        group->joined_a &= p->parts[part]->frozen == group->first->parts[part]->frozen;
    }
    if (part == LM_PART_B) p->b = place;
}

static lm_projection_group add_group(builder *b, group_spec spec) {
    const lm_linear_config *layers = &b->config->linear;
    lm_linear *first = b->out->linears + b->out->linear_count, *end = first;
    lm_projection_group group = {.first = first, .inputs = spec.inputs.room, .joined_a = true};
    for (int member = 0; member < LARGEST_GROUP && spec.members[member].name; member++, end++) {
        int64_t outputs = spec.members[member].outputs.size, inputs = spec.inputs.size;
        int64_t rank = layers->form == LM_LAYERS_DENSE ? 0 : layers->rank;
        *end = (lm_linear){.index = b->out->linear_count++,
                           .outputs = outputs,
                           .inputs = inputs,
                           .rank = layers->form == LM_LAYERS_GOLORE ? lm_min(rank, lm_min(outputs, inputs)) : rank,
                           .first_output = group.outputs,
                           .first_inner = group.inner};
        snprintf(end->name, sizeof end->name, "%s%s", b->prefix, spec.members[member].name);
        group.outputs += spec.members[member].outputs.room;
        group.inner += lm_aligned(end->rank);
        b->out->largest = lm_max(b->out->largest, outputs * inputs);
    }
    group.end = end;
    /* Part by part, so that the members' W lie together, and so do their A. */
    for (lm_part_kind part = 0; part < LM_PARTS; part++)
        for (lm_linear *p = first; p < end && has_part(layers, part); p++)
            add_part(b, &group, &spec, p, part);
    for (lm_linear *p = first; p < end && spec.has_bias; p++) {
        p->bias = current_unit(b)->end;
        declare(b, (lm_parameter){.role = LM_ROLE_BIAS}, spec.members[p - first].name, TRAINED, exact(1),
                exact(p->outputs));
    }
    return group;
}

static lm_block_places fill_block(builder *b) {
    const lm_model_config *c = b->config;
    width hidden = exact(c->hidden_size), inner = padded(b, c->intermediate_size);
    width queries = exact(c->num_attention_heads * c->head_dim), keys = exact(c->num_key_value_heads * c->head_dim);
    double std = c->initializer_range, residual_std = c->residual_initializer_range;
    lm_block_places block;

    block.attention_norm = add_norm(b, "input_layernorm");
    block.groups[LM_GROUP_QKV] = add_group(
        b, (group_spec){LM_ROLE_ATTENTION,
                        std,
                        c->qkv_bias,
                        hidden,
                        {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}}});
    block.groups[LM_GROUP_OUTPUT] = add_group(
        b, (group_spec){LM_ROLE_ATTENTION, residual_std, c->output_bias, queries, {{"self_attn.o_proj", hidden}}});
    block.mlp_norm = add_norm(b, "post_attention_layernorm");
    block.groups[LM_GROUP_GATE_UP] = add_group(
        b, (group_spec){LM_ROLE_MLP, std, c->mlp_bias, hidden, {{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}}});
    block.groups[LM_GROUP_DOWN] =
        add_group(b, (group_spec){LM_ROLE_MLP, residual_std, c->mlp_bias, inner, {{"mlp.down_proj", hidden}}});
    return block;
}

/* A first filling, which is then taken back, measures the sections. */
static void add_block(builder *b, int layer) {
    begin_unit(b);
    snprintf(b->prefix, sizeof b->prefix, "model.layers.%d.", layer);
    fill_block(b);
    current_unit(b)->end = current_unit(b)->first;
    b->out->linear_count -= PROJECTIONS_IN_BLOCK;
    b->next[FROZEN] = b->next[TRAINED] + b->next[FROZEN_WITH_GRADIENT];
    b->next[FROZEN_WITH_GRADIENT] = b->next[TRAINED];
    b->next[TRAINED] = 0;
    b->out->blocks[layer] = fill_block(b);
    b->prefix[0] = '\0';
    end_unit(b);
}

void lm_parameters_lay_out(lm_parameters *parameters, const lm_model_config *config, int64_t width_multiple) {
    int64_t layers = config->num_hidden_layers, most_in_block = PROJECTIONS_IN_BLOCK * (LM_PARTS + 1) + NORMS_IN_BLOCK;
    *parameters = (lm_parameters){
        .list = lm_alloc(layers * most_in_block + PARAMETERS_OUTSIDE_BLOCKS, sizeof(lm_parameter)),
        .units = lm_alloc(layers + 2, sizeof(lm_unit)),
        .linears = lm_alloc(layers * PROJECTIONS_IN_BLOCK, sizeof(lm_linear)),
        .blocks = lm_alloc(layers, sizeof(lm_block_places)),
    };
    builder b = {.out = parameters, .config = config, .width_multiple = width_multiple};
    begin_unit(&b);
    parameters->embedding = add_vocabulary_matrix(&b, "model.embed_tokens", LM_ROLE_EMBEDDING);
    end_unit(&b);
    for (int layer = 0; layer < layers; layer++)
        add_block(&b, layer);
    begin_unit(&b);
    parameters->final_norm = add_norm(&b, "model.norm");
    parameters->head =
        config->tie_word_embeddings ? parameters->embedding : add_vocabulary_matrix(&b, "lm_head", LM_ROLE_HEAD);
    end_unit(&b);
}

void lm_parameters_free(lm_parameters *parameters) {
    free(parameters->list);
    free(parameters->units);
    free(parameters->linears);
    free(parameters->blocks);
    *parameters = (lm_parameters){0};
}

uint64_t lm_named_key(uint64_t seed, int purpose, const char *name) {
    return lm_random_bits(lm_random_bits(seed, (uint64_t)purpose), XXH3_64bits(name, strlen(name)));
}

const lm_parameter *lm_first_in_module(const lm_parameter *parameter) {
    const lm_linear *p = parameter->linear;
    return !p ? parameter : p->parts[LM_PART_WEIGHT] ? p->parts[LM_PART_WEIGHT] : p->parts[LM_PART_A];
}

lm_h5_shape lm_parameter_shape(const lm_parameter *parameter) {
    lm_region region = parameter->slice.region;
    if (parameter->role == LM_ROLE_NORM || parameter->role == LM_ROLE_BIAS ||
        parameter->part == LM_PART_SPARSE_VALUES || parameter->part == LM_PART_SCALING)
        return (lm_h5_shape){LM_F32, 1, {region.cols}};
    return (lm_h5_shape){LM_F32, 2, {region.rows, region.cols}};
}

lm_tensor_name lm_linear_tensor_name(const lm_linear *projection, const char *last_word) {
    lm_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", projection->name, last_word);
    return name;
}
