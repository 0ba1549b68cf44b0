#include "common/model/loading/init.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "kernels/random.h"

void lm_upload_weight(lm_device *device, lm_tensor weight, float *values) {
    lm_round_in_place(values, weight.dtype, weight.rows * weight.cols);
    device->upload(device, weight, values);
}

static void draw(const lm_model *model, const lm_weight_sink *sink, const lm_parameter *p, lm_init init) {
    if (!sink)
        lm_parameter_draw(model->device, lm_weight(p), p, init, model->seed);
    else if (sink->wants(sink->context, p))
        sink->draw(sink->context, p, init);
}

static void draw_buffer(const lm_model *model, const lm_parameter *owner) {
    if (!owner->buffer_kind) return;
    int32_t *values = lm_alloc(owner->buffer.cols, sizeof *values);
    owner->buffer_kind->draw(values, owner, lm_named_key(model->seed, LM_RANDOM_SUPPORT, lm_buffer_name(owner).text));
    model->device->upload(model->device, owner->buffer, values);
    free(values);
}

void lm_model_initialize(const lm_model *model, const lm_weight_sink *sink) {
    for (const lm_parameter *p = model->parameters.list; p < model->parameters.list + model->parameters.count; p++) {
        draw(model, sink, p, p->init);
        draw_buffer(model, p);
    }
}

static bool loads_as_stored(const lm_model *model, const lm_model_source *source) {
    lm_linear_config linear = model->config.linear;
    const lm_linear_form *stored = lm_form_of(&source->config.linear);
    if (stored->special_case_of == lm_form_of(&linear)) linear.form = stored;
    return lm_model_source_has_linear(source, &linear);
}

bool lm_model_merges_source(const lm_model *model, const lm_model_source *source) {
    return !lm_linear_is_dense(&source->config.linear) && !loads_as_stored(model, source);
}

static lm_status check_merge(const lm_model *model, const lm_model_source *source, lm_error *err) {
    const char *folder = source->folder.text, *form = lm_form_of(&model->config.linear)->name;
    lm_path remedy = lm_path_of("use %s", lm_model_source_flags(source).text);
    bool have_weights = true;
    for (int i = 0; i < model->linears.count; i++)
        have_weights &= model->linears.list[i].parts[LM_PART_WEIGHT] != NULL;
    if (have_weights) return lm_model_source_check_mergeable(source, remedy.text, err);
    if (lm_linear_is_dense(&source->config.linear))
        return lm_refuse(err,
                         "%s: its layers are dense, and %s layers have no W to hold them; leave --peft_model out, or "
                         "use --peft_model lora",
                         folder, form);
    return lm_refuse(err, "%s: its layers are not this run's %s layers, which have no W to merge them into; %s", folder,
                     form, remedy.text);
}

/* `host` can hold the largest parameter. */
static lm_status load_parameter(const lm_model *model, lm_model_source *source, const lm_weight_sink *sink,
                                const lm_parameter *p, bool as_stored, void *host, lm_error *err) {
    if (as_stored && p->linear && !source->model.linears.list[p->linear->index].parts[p->part]) {
        draw(model, sink, p, lm_init_constant(0));
        draw_buffer(model, p);
        return LM_OK;
    }
    if (!as_stored && p->part != LM_PART_WEIGHT) {
        lm_part parts[LM_PARTS];
        lm_linear_describe(parts, *p->linear, p->linear->config);
        draw(model, sink, p, parts[p->part].is_zero_beside_loaded_weight ? lm_init_constant(0) : p->init);
        draw_buffer(model, p);
        return LM_OK;
    }
    if (!sink || sink->wants(sink->context, p)) {
        LM_TRY((as_stored ? lm_model_source_read : lm_model_source_read_merged)(source, host, p, err));
        if (sink)
            sink->upload(sink->context, p, host);
        else
            lm_upload_weight(model->device, lm_weight(p), host);
    }
    if (!p->buffer_kind) return LM_OK;
    LM_TRY(lm_model_source_read_buffer(source, host, p, err));
    model->device->upload(model->device, p->buffer, host);
    return LM_OK;
}

lm_status lm_model_load(const lm_model *model, lm_model_source *source, const lm_weight_sink *sink, lm_error *err) {
    bool as_stored = loads_as_stored(model, source);
    if (!as_stored) LM_TRY(check_merge(model, source, err));
    void *host = lm_alloc(model->parameters.largest, sizeof(float));
    lm_status status = LM_OK;
    for (int i = 0; i < model->parameters.count && !status; i++)
        status = load_parameter(model, source, sink, &model->parameters.list[i], as_stored, host, err);
    lm_free_large(host);
    lm_h5_close(&source->unit_file); /* An open file keeps its cache for the rest of the job. */
    return status;
}
