#include "common/model/config/layers_key.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/memory.h"
#include "common/model/config/config_keys.h"
#include "kernels/tensor.h"

const char *const lm_layer_form_names[] = {"dense", "low-rank", "lora", "sltrain", "golore", NULL};

#define LAYERS_KEY(field, type) LM_OPTION(lm_linear_config, field, type)

/* Inside LM_LAYERS_KEY. */
static const lm_option layer_keys[] = {
    {LAYERS_KEY(form, LM_OPT_CHOICE), .choices = lm_layer_form_names, .required = true},
    {LAYERS_KEY(rank, LM_OPT_COUNT), .min = 1, .max = LM_MAX_WIDTH, .required = true},
    {LAYERS_KEY(train_scaling, LM_OPT_SWITCH), "false"},
    {LAYERS_KEY(scale, LM_OPT_REAL), .min = -1e30, .max = 1e30},
    {LAYERS_KEY(sp_ratio, LM_OPT_REAL), "0", .max = 1},
};

lm_status lm_model_config_check_layers(const lm_model_config *c, lm_error *err) {
    const lm_linear_config *layers = &c->linear;
    if (layers->form != LM_LAYERS_DENSE && (layers->rank < 1 || layers->rank > LM_MAX_WIDTH))
        return lm_refuse(err, "rank: is %" PRId64 "; keep it from 1 to %d", layers->rank, LM_MAX_WIDTH);
    if (layers->form != LM_LAYERS_SLTRAIN) return LM_OK;
    int64_t narrowest = lm_min(c->intermediate_size, c->num_key_value_heads * c->head_dim);
    int64_t widest = lm_max(c->intermediate_size, c->num_attention_heads * c->head_dim);
    if (widest * c->hidden_size > INT32_MAX)
        return lm_refuse(err,
                         "sp_ratio: a sparse matrix has at most %d places, and a projection of this model has %" PRId64
                         "; use other layers",
                         INT32_MAX, widest * c->hidden_size);
    if (lm_layers_sparse_count(layers, narrowest, c->hidden_size) < 1)
        return lm_refuse(err,
                         "sp_ratio: %g leaves a projection of %" PRId64 " x %" PRId64 " with no sparse entry; raise it",
                         layers->sp_ratio, narrowest, c->hidden_size);
    return LM_OK;
}

/* Every key here changes the function, so an unknown one is refused. */
lm_status lm_layers_key_read(lm_model_config *config, json_t *object, lm_error *err) {
    lm_linear_config *layers = &config->linear;
    for (const lm_option *key = layer_keys; key < layer_keys + LM_COUNT_OF(layer_keys); key++) {
        LM_TRY(lm_config_read_key(layers, key, object, err));
        json_object_del(object, key->name);
    }
    if (json_object_size(object) > 0)
        return lm_refuse(err, "%.60s: unknown key; mend its spelling, or use a newer version",
                         json_object_iter_key(json_object_iter(object)));
    if (layers->form == LM_LAYERS_DENSE) *layers = (lm_linear_config){0};
    if (isnan(layers->scale) && !layers->train_scaling) return lm_refuse(err, "scale: missing; add it");
    return lm_model_config_check_layers(config, err);
}

json_t *lm_layers_key_json(const lm_linear_config *layers) {
    json_t *object = json_object();
    for (const lm_option *key = layer_keys; key < layer_keys + LM_COUNT_OF(layer_keys); key++)
        json_object_set_new(object, key->name, lm_option_json(key, layers));
    json_object_del(object, layers->train_scaling ? "scale" : "train_scaling");
    if (layers->form != LM_LAYERS_SLTRAIN) json_object_del(object, "sp_ratio");
    return object;
}
