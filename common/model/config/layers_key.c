#include "common/model/config/layers_key.h"

#include <inttypes.h>
#include <math.h>

#include "common/model/config/config_keys.h"

#define KEY(field, type) LM_OPTION(lm_linear_config, field, type)

static const lm_option rank_key = {KEY(rank, LM_OPT_COUNT), .min = 1, .max = LM_MAX_WIDTH, .required = true};
static const lm_option train_scaling_key = {KEY(train_scaling, LM_OPT_SWITCH), "false"};
static const lm_option scale_key = {KEY(scale, LM_OPT_REAL), .min = -1e30, .max = 1e30};

lm_status lm_model_config_check_linear(const lm_model_config *c, lm_error *err) {
    const lm_linear_form *form = lm_form_of(&c->linear);
    if (form->has_rank && (c->linear.rank < 1 || c->linear.rank > LM_MAX_WIDTH))
        return lm_refuse(err, "rank: is %" PRId64 "; keep it from 1 to %d", c->linear.rank, LM_MAX_WIDTH);
    if (!form->check) return LM_OK;
    int64_t queries = c->num_attention_heads * c->head_dim, keys = c->num_key_value_heads * c->head_dim;
    const int64_t widths[] = {lm_max(c->intermediate_size, queries), lm_min(c->intermediate_size, keys), queries, keys,
                              c->intermediate_size};
    for (size_t i = 0; i < sizeof widths / sizeof *widths; i++) {
        LM_TRY(form->check(&c->linear, widths[i], c->hidden_size, err));
        LM_TRY(form->check(&c->linear, c->hidden_size, widths[i], err));
    }
    return LM_OK;
}

static lm_status take_key(void *values, const lm_option *key, json_t *object, lm_error *err) {
    LM_TRY(lm_config_read_key(values, key, object, err));
    json_object_del(object, key->name);
    return LM_OK;
}

static lm_status take_target_modules(lm_linear_config *linear, json_t *object, lm_error *err) {
    const json_t *words = lm_config_member(object, "target_modules");
    if (words && (!json_is_string(words) || json_string_length(words) >= sizeof linear->target_modules))
        return lm_refuse(err, "target_modules: must be one text of under %zu bytes, such as \"q_proj,v_proj\"",
                         sizeof linear->target_modules);
    if (words) snprintf(linear->target_modules, sizeof linear->target_modules, "%s", json_string_value(words));
    json_object_del(object, "target_modules");
    return LM_OK;
}

/* Every key here changes the function, so an unknown one is refused. */
lm_status lm_layers_key_read(lm_model_config *config, json_t *object, lm_error *err) {
    const char *names[LM_MAX_FORMS + 1] = {NULL};
    int row;
    for (int i = 0; lm_linear_forms[i]; i++)
        names[i] = lm_linear_forms[i]->name;
    LM_TRY(take_key(&row, &(lm_option){"form", LM_OPT_CHOICE, .choices = names, .required = true}, object, err));

    const lm_linear_form *form = lm_linear_forms[row];
    lm_linear_config *linear = &config->linear;
    *linear = lm_linear_config_of(form);
    if (lm_linear_is_dense(linear)) return LM_OK;
    LM_TRY(take_target_modules(linear, object, err));
    if (form->has_rank) LM_TRY(take_key(linear, &rank_key, object, err));
    if (form->has_scale) LM_TRY(take_key(linear, &train_scaling_key, object, err));
    if (lm_form_multiplies_by_scale(form)) LM_TRY(take_key(linear, &scale_key, object, err));
    for (const lm_option *option = form->options; option && option->name; option++)
        if (lm_form_states_option(form, option)) LM_TRY(take_key(&linear->options, option, object, err));
    if (json_object_size(object) > 0)
        return lm_refuse(err, "%.60s: unknown key; mend its spelling, or use a newer version",
                         json_object_iter_key(json_object_iter(object)));
    if (isnan(linear->scale) && !linear->train_scaling) return lm_refuse(err, "scale: missing; add it");
    return lm_model_config_check_linear(config, err);
}

static void put_key(json_t *object, const lm_option *key, const void *values) {
    json_object_set_new(object, key->name, lm_option_json(key, values));
}

json_t *lm_layers_key_json(const lm_linear_config *linear) {
    const lm_linear_form *form = lm_form_of(linear);
    json_t *object = json_pack("{s:s}", "form", form->name);
    if (form->has_rank) put_key(object, &rank_key, linear);
    if (lm_form_multiplies_by_scale(form))
        put_key(object, linear->train_scaling ? &train_scaling_key : &scale_key, linear);
    for (const lm_option *option = form->options; option && option->name; option++)
        if (lm_form_states_option(form, option)) put_key(object, option, &linear->options);
    if (linear->target_modules[0])
        json_object_set_new(object, "target_modules", lm_json_string(linear->target_modules));
    return object;
}
