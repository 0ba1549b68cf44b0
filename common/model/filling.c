/* A model's first values, drawn or loaded. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/model.h"
#include "common/model/support.h"
#include "kernels/random.h"

typedef struct {
    enum { CONSTANT, NORMAL, UNIFORM } kind;
    double size; /* the value, the standard deviation, or the bound on either side */
} distribution;

static const distribution ZEROS = {CONSTANT, 0};

static distribution kaiming(int64_t fan_in) {
    return (distribution){UNIFORM, 1 / sqrt((double)fan_in)};
}

static distribution distribution_of(const lm_linear_config *layers, const lm_parameter *p) {
    lm_region shape = p->slice.region;
    if (p->role == LM_ROLE_NORM || p->part == LM_PART_SCALING) return (distribution){CONSTANT, 1};
    if (p->role == LM_ROLE_BIAS) return ZEROS;
    if (p->part == LM_PART_SPARSE_VALUES) return kaiming(p->linear->inputs);
    if (p->part == LM_PART_WEIGHT)
        return p->frozen && layers->start == LM_FACTORS_ALONE ? ZEROS : (distribution){NORMAL, p->init_std};
    if (layers->start == LM_FACTORS_XAVIER) return (distribution){NORMAL, sqrt(2 / (double)(shape.rows + shape.cols))};
    if (layers->start == LM_FACTORS_ALONE || layers->form == LM_LAYERS_LOW_RANK) return kaiming(shape.cols);
    return p->part == LM_PART_A && layers->form != LM_LAYERS_GOLORE ? kaiming(shape.cols) : ZEROS;
}

static void fill_from(lm_device *device, lm_tensor x, distribution from, uint64_t key) {
    switch (from.kind) {
    case CONSTANT: device->fill(device, x, from.size); break;
    case NORMAL: device->fill_normal(device, x, key, (float)from.size); break;
    case UNIFORM: device->fill_uniform(device, x, key, (float)-from.size, (float)from.size); break;
    }
}

static lm_interval own_rows(const lm_model *model, const lm_parameter *p) {
    return lm_held_rows(model, p, model->device->comm->rank);
}

/* A parameter that is split is drawn whole, where its gradient will be. */
static void draw(const lm_model *model, const lm_parameter *p, distribution from) {
    uint64_t key = lm_named_key(model->seed, LM_RANDOM_INITIAL_WEIGHTS, p->name);
    lm_interval rows = own_rows(model, p);
    if (rows.count == 0) return;
    lm_tensor weight = lm_held_weight(model, p), master = lm_holding_of(model, p)->master;
    if (rows.count == p->slice.region.rows) {
        fill_from(model->device, weight, from, key);
        if (master.data) fill_from(model->device, master, from, key);
        return;
    }
    lm_tensor whole = lm_gradient(model, p->slice), drawn = lm_rows(whole, rows.first, rows.count);
    fill_from(model->device, whole, from, key);
    LM_COMPUTE(model->device, "weight = drawn;  master = drawn", weight, master, drawn);
}

static void draw_support(const lm_model *model, const lm_linear *p) {
    lm_tensor support = model->supports[p->index];
    uint64_t key = lm_named_key(model->seed, LM_RANDOM_SUPPORT, lm_linear_tensor_name(p, LM_SUPPORT_NAME).text);
    int32_t *places = lm_alloc(support.cols, sizeof *places);
    lm_support_of_size(places, support.cols, p->outputs * p->inputs, key);
    model->device->upload(model->device, support, places);
    free(places);
}

void lm_model_randomize(lm_model *model, uint64_t seed) {
    model->seed = seed;
    for (const lm_parameter *p = model->parameters.list; p < model->parameters.list + model->parameters.count; p++) {
        draw(model, p, distribution_of(&model->config.linear, p));
        if (p->part == LM_PART_SPARSE_VALUES) draw_support(model, p->linear);
    }
}

/* Overwrites `values`. */
static void upload_parameter(const lm_model *model, const lm_parameter *p, float *values) {
    lm_tensor weight = lm_held_weight(model, p), master = lm_holding_of(model, p)->master;
    values += own_rows(model, p).first * weight.cols;
    if (master.data) model->device->upload(model->device, master, values);
    lm_round_in_place(values, weight.dtype, weight.rows * weight.cols);
    model->device->upload(model->device, weight, values);
}

/* In these two, `room` holds the largest parameter. */
static lm_status load_as_stored(const lm_model *model, lm_model_source *source, const lm_parameter *p, void *room,
                                lm_error *err) {
    if (p->linear && !source->parameters.linears[p->linear->index].parts[p->part]) {
        draw(model, p, ZEROS);
        return LM_OK;
    }
    if (own_rows(model, p).count > 0) {
        LM_TRY(lm_model_source_read(source, room, p, err));
        upload_parameter(model, p, room);
    }
    if (!p->linear || p->part != LM_PART_SPARSE_VALUES) return LM_OK;
    LM_TRY(lm_model_source_read_support(source, room, p, err));
    model->device->upload(model->device, model->supports[p->linear->index], room);
    return LM_OK;
}

static lm_status load_merged(const lm_model *model, lm_model_source *source, const lm_parameter *p, void *room,
                             lm_error *err) {
    if (p->part != LM_PART_WEIGHT) {
        draw(model, p, p->part == LM_PART_B ? ZEROS : distribution_of(&model->config.linear, p));
        return LM_OK;
    }
    if (own_rows(model, p).count == 0) return LM_OK;
    LM_TRY(lm_model_source_read_merged(source, room, p, err));
    upload_parameter(model, p, room);
    return LM_OK;
}

static bool loads_as_stored(const lm_model_source *source, lm_linear_config layers) {
    if (layers.form == LM_LAYERS_LORA && source->config.linear.form == LM_LAYERS_LOW_RANK)
        layers.form = LM_LAYERS_LOW_RANK;
    return lm_model_source_has_layers(source, &layers);
}

bool lm_model_merges_source(const lm_model *model, const lm_model_source *source) {
    return source->config.linear.form != LM_LAYERS_DENSE && !loads_as_stored(source, model->config.linear);
}

/* Names the flags that give the source's own layers. */
static lm_status refuse_layers(const lm_model_source *source, const lm_linear_config *wanted, lm_error *err) {
    const lm_linear_config *own = &source->config.linear;
    const char *folder = source->folder.text, *form = lm_layer_form_names[wanted->form];
    if (own->form == LM_LAYERS_DENSE)
        return lm_refuse(err,
                         "%s: its layers are dense, and %s layers have no W to hold them; leave --peft_model out, or "
                         "use --peft_model lora",
                         folder, form);
    lm_path flags = lm_path_of("--peft_model %s --rank %" PRId64, lm_layer_form_names[own->form], own->rank);
    if (own->form != LM_LAYERS_GOLORE)
        flags = lm_path_of("%s --train_scaling %s", flags.text, own->train_scaling ? "true" : "false");
    if (own->scale > 0 && !own->train_scaling)
        flags = lm_path_of("%s --lora_alpha %.15g", flags.text, own->scale * (double)own->rank);
    if (own->form == LM_LAYERS_SLTRAIN) flags = lm_path_of("%s --sp_ratio %.12g", flags.text, own->sp_ratio);
    return lm_refuse(err, "%s: its layers are not this run's %s layers, which have no W to merge them into; use %s",
                     folder, form, flags.text);
}

lm_status lm_model_load(lm_model *model, lm_model_source *source, lm_error *err) {
    const lm_linear_config *layers = &model->config.linear;
    bool as_stored = loads_as_stored(source, *layers);
    if (!as_stored && !lm_layers_have_weight(layers)) return refuse_layers(source, layers, err);
    void *room = lm_alloc(model->parameters.largest, sizeof(float));
    lm_status status = LM_OK;
    for (int i = 0; i < model->parameters.count && !status; i++)
        status = (as_stored ? load_as_stored : load_merged)(model, source, &model->parameters.list[i], room, err);
    free(room);
    return status;
}
