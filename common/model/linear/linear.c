/* What all forms of linear layer share: their declaration, their biases, and the call of the form's passes. */
#include "common/model/linear/linear.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/base/spelling.h"

lm_linear_config lm_linear_config_of(const lm_linear_form *form) {
    lm_linear_config config = {.form = form, .scale = form->fixed_scale};
    for (const lm_option *option = form->options; option && option->name; option++) {
        assert(option->offset + sizeof(double) <= sizeof config.options && "raise the size of lm_form_options");
        assert(option->type != LM_OPT_TEXT && "a config outlives its texts, so use LM_OPT_CHOICE");
        lm_option_reset(option, &config.options);
    }
    return config;
}

bool lm_form_states_option(const lm_linear_form *form, const lm_option *option) {
    return !form->training_options || !lm_is_listed(form->training_options, option->name);
}

void lm_linear_describe(lm_part parts[LM_PARTS], lm_linear layer, const lm_linear_config *config) {
    memset(parts, 0, LM_PARTS * sizeof *parts);
    layer.config = config;
    layer.rank = config->rank;
    lm_form_of(config)->declare(parts, &layer);
}

const lm_parameter *lm_first_in_module(const lm_parameter *parameter) {
    for (int part = 0; parameter->linear && part < LM_PARTS; part++)
        if (parameter->linear->parts[part]) return parameter->linear->parts[part];
    return parameter;
}

void lm_linear_layers_open(lm_linear_layers *layers, const lm_linear_config *config, int64_t blocks) {
    *layers = (lm_linear_layers){.config = *config,
                                 .list = lm_alloc(blocks * LM_MAX_BLOCK_LAYERS, sizeof(lm_linear)),
                                 .scratch = lm_alloc(1, lm_form_of(config)->scratch_bytes)};
}

void lm_linear_layers_free(lm_linear_layers *layers) {
    free(layers->list);
    free(layers->scratch);
    *layers = (lm_linear_layers){0};
}

/* This leaves out the unit's prefix, which the declaration adds again. */
static lm_tensor_name name_in_unit(const lm_linear_spec *spec, int64_t member, const char *last_word) {
    lm_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", spec->layers[member].name, last_word);
    return name;
}

static void declare_part(lm_parameters *parameters, const lm_linear_spec *spec, int member, lm_linear *layer,
                         lm_part_kind kind, const lm_part *part) {
    lm_width outputs = spec->layers[member].outputs, rank = {layer->rank, lm_aligned(layer->rank)};
    lm_width rows = lm_exact_width(lm_max(1, part->rows)), cols = lm_exact_width(part->cols);
    if (kind < LM_PART_OWN) {
        rows = kind == LM_PART_A ? rank : outputs;
        cols = kind == LM_PART_B ? rank : spec->inputs;
    }
    assert(rows.size > 0 && cols.size > 0 && "a part of the form's own needs cols, and a factor needs has_rank");
    lm_parameter *p =
        lm_declare_matrix(parameters, name_in_unit(spec, member, part->name).text, spec->role, rows, cols, part->init);
    p->training = part->training;
    p->is_vector = kind >= LM_PART_OWN && part->rows == 0;
    p->is_target = !p->is_vector && !part->is_not_target && !lm_is_frozen(p);
    p->linear = layer;
    p->part = kind;
    p->buffer_kind = part->buffer;
    p->backward_may_skip = part->backward_may_skip;
    p->backward_may_use_strips = part->backward_may_use_strips;
    layer->parts[kind] = p;
}

bool lm_is_target_module(const char *words, const char *module) {
    for (size_t length; *words; words += length + (words[length] != '\0')) {
        length = strcspn(words, LM_MODULE_SEPARATORS);
        if (length > 0 && memmem(module, strlen(module), words, length)) return true;
    }
    return false;
}

static void start_layer(lm_linear *layer, lm_part parts[LM_PARTS], lm_linear_layers *all, const char *prefix,
                        const lm_linear_spec *spec, int member) {
    static const lm_linear_config dense;
    *layer = (lm_linear){.index = all->count++,
                         .outputs = spec->layers[member].outputs.size,
                         .inputs = spec->inputs.size,
                         .init_std = spec->init_std};
    snprintf(layer->name, sizeof layer->name, "%s%s", prefix, spec->layers[member].name);
    const char *words = all->config.target_modules;
    bool has_form = lm_linear_is_dense(&all->config) || !words[0] || lm_is_target_module(words, layer->name);
    layer->config = has_form ? &all->config : &dense;
    layer->rank = layer->config->rank;
    lm_form_of(layer->config)->declare(parts, layer);
}

/* This has a bit for each part that the user has frozen. */
static unsigned frozen_parts(const lm_parameters *parameters, const lm_linear *layer, const lm_part parts[LM_PARTS]) {
    unsigned bits = 0;
    for (int i = 0; i < LM_PARTS; i++)
        if (parts[i].name && lm_parameters_freezes(parameters, lm_linear_tensor_name(layer, parts[i].name).text))
            bits |= 1U << i;
    return bits;
}

const lm_linear_group *lm_linear_declare(lm_linear_block *block, lm_parameters *parameters, lm_linear_spec spec) {
    lm_linear *first = block->all->list + block->all->count;
    if (block->group_count == 0) block->first = first;
    assert(block->group_count < LM_MAX_BLOCK_GROUPS);
    lm_linear_group *group = &block->groups[block->group_count++], *sub = NULL;
    *group = (lm_linear_group){.block = block,
                               .first = first,
                               .inputs = spec.inputs.padded,
                               .subgroups = block->subgroups + block->subgroup_count};

    lm_part parts[LM_MAX_GROUP_LAYERS][LM_PARTS] = {0};
    int count = 0;
    for (; count < LM_MAX_GROUP_LAYERS && spec.layers[count].name; count++) {
        lm_linear *layer = &first[count];
        assert(layer - block->first < LM_MAX_BLOCK_LAYERS);
        start_layer(layer, parts[count], block->all, parameters->prefix, &spec, count);
        if (!sub || layer->config != layer[-1].config ||
            frozen_parts(parameters, layer, parts[count]) != frozen_parts(parameters, layer - 1, parts[count - 1])) {
            sub = &block->subgroups[block->subgroup_count++];
            *sub = (lm_linear_group){.block = block, .first = layer, .inputs = group->inputs, .whole = group};
        }
        layer->first_output = group->outputs;
        layer->output_cols = (lm_interval){sub->outputs, spec.layers[count].outputs.padded};
        layer->saved_cols = (lm_interval){sub->saved.cols, lm_aligned(layer->saved_width)};
        sub->end = layer + 1;
        sub->outputs += layer->output_cols.count;
        sub->saved.cols += layer->saved_cols.count;
        group->outputs += layer->output_cols.count;
        parameters->largest = lm_max(parameters->largest, layer->outputs * layer->inputs);
    }
    block->end = group->end = first + count;
    group->subgroups_end = block->subgroups + block->subgroup_count;

    /* The declaration goes part by part, so that the W of a subgroup form one matrix, and so do its A. */
    for (lm_part_kind kind = 0; kind < LM_PARTS; kind++)
        for (int i = 0; i < count; i++)
            if (parts[i][kind].name) declare_part(parameters, &spec, i, &first[i], kind, &parts[i][kind]);
    for (int i = 0; i < count && spec.has_bias; i++)
        first[i].bias = lm_declare_vector(parameters, name_in_unit(&spec, i, "bias").text, LM_ROLE_BIAS,
                                          first[i].outputs, lm_init_constant(0));
    return group;
}

static const lm_linear_form *form_of_block(const lm_linear_block *block) {
    return lm_form_of(&block->all->config);
}

static const lm_linear_form *form_of_subgroup(const lm_linear_group *sub) {
    return lm_form_of(sub->first->config);
}

/* A subgroup's temporaries have its layers' side by side, if the form takes the layers together. */
static int64_t temporary_width(const lm_linear_group *sub) {
    int64_t sum = 0, widest = 0;
    for (const lm_linear *layer = sub->first; layer < sub->end; layer++) {
        sum += lm_aligned(layer->temporary_width);
        widest = lm_max(widest, layer->temporary_width);
    }
    assert(form_of_subgroup(sub)->temporaries <= (widest > 0 ? LM_MAX_TEMPORARIES : 0) && "set temporary_width");
    return form_of_subgroup(sub)->group_forward ? sum : widest;
}

void lm_linear_plan_block(lm_linear_block *block, const lm_planner *planner) {
    int64_t widest = 0;
    for (lm_linear_group *sub = block->subgroups; sub < block->subgroups + block->subgroup_count; sub++) {
        if (sub->saved.cols > 0) lm_plan_activation(planner, &sub->saved, LM_COSTLY, sub->saved.cols);
        widest = lm_max(widest, temporary_width(sub));
    }
    for (int i = 0; i < form_of_block(block)->temporaries && widest > 0; i++)
        lm_plan_activation(planner, &block->temporaries[i], LM_TEMPORARY, widest);
}

void lm_linear_plan_scratch(const lm_linear_block *first_block, const lm_planner *planner) {
    if (form_of_block(first_block)->plan) form_of_block(first_block)->plan(first_block, planner);
}

void lm_linear_begin_block(const lm_pass *pass, const lm_linear_block *block) {
    if (form_of_block(block)->begin_block) form_of_block(block)->begin_block(block, pass);
}

void lm_linear_end_block_backward(const lm_pass *pass, const lm_linear_block *block) {
    if (form_of_block(block)->end_block_backward) form_of_block(block)->end_block_backward(block, pass);
}

static lm_linear_call group_call(const lm_pass *pass, const lm_linear_group *group, lm_tensor x) {
    lm_linear_call call = {.pass = pass,
                           .device = pass->device,
                           .group = group,
                           .x = x,
                           .saved = lm_in_use(pass, group->saved),
                           .scratch = group->block->all->scratch,
                           .gradient_beta = lm_gradient_beta(pass),
                           .d_x_beta = group == group->whole->subgroups ? 0 : 1};
    for (int i = 0; i < form_of_subgroup(group)->temporaries; i++)
        call.temporaries[i] = lm_cols(lm_in_use(pass, group->block->temporaries[i]), 0, temporary_width(group));
    return call;
}

static lm_linear_call layer_call(lm_linear_call call, const lm_linear *layer) {
    call.layer = layer;
    call.x = lm_cols(call.x, 0, layer->inputs);
    if (call.saved.data) call.saved = lm_cols(call.saved, layer->saved_cols.first, layer->saved_width);
    for (int i = 0; i < LM_MAX_TEMPORARIES && call.temporaries[i].data; i++)
        call.temporaries[i] = lm_cols(call.temporaries[i], 0, layer->temporary_width);
    if (layer != call.group->first) call.d_x_beta = 1;
    return call;
}

static lm_tensor true_outputs(lm_tensor y, const lm_linear *layer) {
    return lm_cols(y, layer->output_cols.first, layer->outputs);
}

static void zero_padding(lm_device *device, lm_tensor padded, int64_t width) {
    if (padded.cols > width) device->fill(device, lm_cols(padded, width, padded.cols - width), 0);
}

static void add_biases(lm_device *device, const lm_linear_group *group, lm_tensor group_y) {
    lm_formula_list formulas = {.device = device};
    for (const lm_linear *layer = group->first; layer < group->end; layer++) {
        lm_tensor y = lm_cols(group_y, layer->first_output, layer->outputs), bias = lm_weight(layer->bias);
        LM_LIST_FORMULA(&formulas, "y = y + bias", y, bias);
    }
    lm_formula_list_run(&formulas);
}

static void biases_backward(const lm_pass *pass, const lm_linear_group *group, lm_tensor d_y) {
    lm_vector_gradient gradients[LM_MAX_GROUP_LAYERS];
    int count = 0;
    for (const lm_linear *layer = group->first; layer < group->end; layer++)
        gradients[count++] = (lm_vector_gradient){layer->bias, lm_cols(d_y, layer->first_output, layer->outputs)};
    lm_vector_backward(pass, gradients, count);
}

static void subgroup_forward(const lm_pass *pass, const lm_linear_group *sub, lm_tensor y, lm_tensor x) {
    const lm_linear_form *form = form_of_subgroup(sub);
    lm_linear_call call = group_call(pass, sub, x);
    if (form->group_forward) {
        form->group_forward(y, &call);
        return;
    }
    for (const lm_linear *layer = sub->first; layer < sub->end; layer++) {
        lm_linear_call own = layer_call(call, layer);
        form->forward(true_outputs(y, layer), &own);
        zero_padding(pass->device, lm_outputs_of(y, layer), layer->outputs);
    }
}

static void subgroup_backward(const lm_pass *pass, const lm_linear_group *sub, lm_tensor d_x, lm_tensor d_y,
                              lm_tensor x) {
    const lm_linear_form *form = form_of_subgroup(sub);
    lm_linear_call call = group_call(pass, sub, x);
    if (form->group_backward) {
        form->group_backward(d_x, d_y, &call);
        return;
    }
    for (const lm_linear *layer = sub->first; layer < sub->end; layer++) {
        lm_linear_call own = layer_call(call, layer);
        form->backward(lm_cols(d_x, 0, layer->inputs), true_outputs(d_y, layer), &own);
    }
    zero_padding(pass->device, d_x, sub->first->inputs);
}

void lm_linear_forward(const lm_pass *pass, const lm_linear_group *group, lm_tensor y, lm_tensor x) {
    for (const lm_linear_group *sub = group->subgroups; sub < group->subgroups_end; sub++)
        subgroup_forward(pass, sub, lm_cols(y, sub->first->first_output, sub->outputs), x);
    if (group->first->bias) add_biases(pass->device, group, y);
}

void lm_linear_backward(const lm_pass *pass, const lm_linear_group *group, lm_tensor d_x, lm_tensor d_y, lm_tensor x) {
    if (group->first->bias) biases_backward(pass, group, d_y);
    for (const lm_linear_group *sub = group->subgroups; sub < group->subgroups_end; sub++)
        subgroup_backward(pass, sub, d_x, lm_cols(d_y, sub->first->first_output, sub->outputs), x);
}

lm_tensor lm_group_outputs(const lm_linear_group *group, int member, lm_tensor y) {
    return lm_cols(y, group->first[member].first_output, group->first[member].output_cols.count);
}

double lm_linear_multiplications(const lm_linear *layer, double tokens) {
    if (lm_form_of(layer->config)->multiplications) return lm_form_of(layer->config)->multiplications(layer, tokens);
    double total = 0;
    for (int part = 0; part < LM_PARTS; part++) {
        const lm_parameter *p = layer->parts[part];
        if (p && !p->is_vector) total += (double)(p->region.rows * p->region.cols * (2 + p->requires_grad)) * tokens;
    }
    return total;
}
