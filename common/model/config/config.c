#include "common/model/config/config.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/formats/file_hash.h"
#include "common/model/config/config_checks.h"
#include "common/model/config/families.h"
#include "common/model/config/layers_key.h"
#include "kernels/device.h"

const char *lm_model_class_name(const lm_model_config *config) {
    return lm_family_of(config)->class_name;
}

/* An id outside the vocabulary, such as the reference trainers' pad id of -1, names no token. */
static int64_t valid_id(const lm_model_config *config, int64_t id) {
    return id >= 0 && id < config->vocab_size ? id : -1;
}

static int64_t read_id(const lm_model_config *config, const json_t *value) {
    int64_t id;
    lm_error unused;
    bool is_number = json_is_string(value)
                         ? !lm_option_set(&(lm_option){.type = LM_OPT_COUNT}, &id, json_string_value(value), &unused)
                         : lm_json_whole_number(value, &id);
    return is_number ? valid_id(config, id) : -1;
}

bool lm_model_config_is_eos(const lm_model_config *config, int64_t id) {
    for (int i = 0; i < config->eos_token_count; i++)
        if (config->eos_token_ids[i] == id) return true;
    return false;
}

static lm_status add_special_ids(lm_model_config *config, const json_t *file, lm_error *err) {
    if (config->bos_token_id < 0) config->bos_token_id = read_id(config, lm_config_member(file, "bos_token_id"));
    if (config->pad_token_id < 0) config->pad_token_id = read_id(config, lm_config_member(file, "pad_token_id"));
    const json_t *ends = lm_config_member(file, "eos_token_id");
    for (size_t i = 0; i < (json_is_array(ends) ? json_array_size(ends) : 1); i++) {
        int64_t id = read_id(config, json_is_array(ends) ? json_array_get(ends, i) : ends);
        if (id < 0 || lm_model_config_is_eos(config, id)) continue;
        if (config->eos_token_count == LM_MAX_EOS_IDS)
            return lm_refuse(err, "eos_token_id: a model may have up to %d; shorten the list", LM_MAX_EOS_IDS);
        config->eos_token_ids[config->eos_token_count++] = id;
    }
    config->eos_token_id = config->eos_token_count > 0 ? config->eos_token_ids[0] : -1;
    return LM_OK;
}

lm_status lm_model_config_add_generation(lm_model_config *config, const char *path, lm_error *err) {
    json_t *file;
    LM_TRY(lm_json_load(&file, path, 0, err));
    lm_status status = add_special_ids(config, file, err);
    json_decref(file);
    return status ? lm_refuse(err, "%s: %s", path, err->message) : LM_OK;
}

lm_status lm_model_config_check_length(const lm_model_config *config, int64_t length, const char *flag, lm_error *err) {
    if (config->sliding_window == 0 || length <= config->sliding_window) return LM_OK;
    return lm_refuse(err,
                     "%s: %" PRId64 " positions are more than the model's sliding_window of %" PRId64
                     ", and attention that slides is not supported; stay within the window",
                     flag, length, config->sliding_window);
}

lm_status lm_model_config_derive(lm_model_config *c, lm_error *err) {
    lm_family_drop_unused_window(c);
    if (c->num_key_value_heads == LM_UNSET) c->num_key_value_heads = c->num_attention_heads;
    if (!(c->residual_initializer_range >= 0)) c->residual_initializer_range = c->initializer_range;
    if (c->num_attention_heads % c->num_key_value_heads != 0)
        return lm_refuse(
            err, "num_key_value_heads: %" PRId64 " does not divide num_attention_heads, %" PRId64 "; change one",
            c->num_key_value_heads, c->num_attention_heads);
    if (lm_family_of(c)->heads_divide_hidden_size && c->hidden_size % c->num_attention_heads != 0)
        return lm_refuse(err, "num_attention_heads: %" PRId64 " does not divide hidden_size, %" PRId64 "; change one",
                         c->num_attention_heads, c->hidden_size);
    if (c->head_dim == LM_UNSET) c->head_dim = c->hidden_size / c->num_attention_heads;
    if (c->head_dim == 0 || c->head_dim % 2 != 0 || c->head_dim > LM_WIDEST_HEAD)
        return lm_refuse(
            err,
            "head_dim: is %" PRId64
            "; RoPE needs an even number from 2 to %d, so choose other sizes or state head_dim in a config.json",
            c->head_dim, LM_WIDEST_HEAD);
    return LM_OK;
}

/* The result is max_position_embeddings as transformers reads it, or LM_UNSET if the family's default is not known. The
 * reference trainers' name for that key is read afterwards, because transformers ignores it. */
static lm_status read_max_positions(int64_t *result, lm_model_config *config, const json_t *file, lm_error *err) {
    static const lm_option alias = {"max_sequence_length", LM_OPT_COUNT, .min = 1};
    bool is_stated = lm_config_member(file, "max_position_embeddings") != NULL;
    bool has_default = lm_family_lists_key(lm_family_of(config), "max_position_embeddings");
    *result = is_stated || has_default ? config->max_position_embeddings : LM_UNSET;
    if (is_stated || !lm_config_member(file, alias.name)) return LM_OK;
    return lm_config_read_key(&config->max_position_embeddings, &alias, file, err);
}

static lm_status read_config(lm_model_config *config, json_t *file, lm_error *err) {
    int64_t max_positions;
    LM_TRY(lm_family_read_model_type(config, file, err));
    LM_TRY(lm_rope_flatten_keys(file, err));
    LM_TRY(lm_config_check_spelling(file, err));
    LM_TRY(lm_family_read_keys(config, file, err));
    LM_TRY(lm_config_check_supported(config, file, err));
    LM_TRY(read_max_positions(&max_positions, config, file, err));
    LM_TRY(lm_rope_read_scaling(&config->rope_scaling, file, max_positions, err));
    if (config->rope_scaling.rope_type == LM_ROPE_YARN && config->rope_theta == 1)
        return lm_refuse(err, "rope_theta: is 1, and YaRN divides by its logarithm; raise it");
    config->bos_token_id = config->pad_token_id = -1;
    LM_TRY(add_special_ids(config, file, err));
    LM_TRY(lm_model_config_derive(config, err));
    json_t *layers = lm_config_member(file, LM_LAYERS_KEY);
    if (layers && !json_is_object(layers)) return lm_refuse(err, LM_LAYERS_KEY ": must be an object or null");
    return layers && lm_layers_key_read(config, layers, err) ? lm_refuse(err, LM_LAYERS_KEY ".%s", err->message)
                                                             : LM_OK;
}

typedef enum { CHECK_NOTHING, CHECK_AS_PUBLISHED, CHECK_EVERY_KEY } key_checks;

static lm_status load(lm_model_config *config, const char *path, key_checks checks, lm_error *err) {
    json_t *file;
    *config = (lm_model_config){0};
    LM_TRY(lm_json_load(&file, path, JSON_REJECT_DUPLICATES, err));
    json_t *flattened = json_deep_copy(file);
    lm_status status = read_config(config, flattened, err);
    if (!status && checks >= CHECK_AS_PUBLISHED) status = lm_config_check_published(config, file, err);
    if (!status && checks == CHECK_EVERY_KEY) status = lm_config_check_unread(config, file, err);
    config->has_unchecked_keys = checks == CHECK_NOTHING;
    config->may_have_unchecked_keys =
        !json_object_get(file, LM_CHECKSUM_KEY) || json_is_true(json_object_get(file, LM_UNCHECKED_KEY));
    json_decref(flattened);
    json_decref(file);
    return status ? lm_refuse(err, "%s: %s", path, err->message) : LM_OK;
}

lm_status lm_model_config_load(lm_model_config *config, const char *path, lm_error *err) {
    return load(config, path, CHECK_AS_PUBLISHED, err);
}

lm_status lm_model_config_load_strictly(lm_model_config *config, const char *path, const lm_model_config *resumed,
                                        lm_error *err) {
    lm_status status = load(config, path, CHECK_EVERY_KEY, err);
    if (!status || !resumed || !resumed->may_have_unchecked_keys) return status;
    lm_error cause = *err;
    LM_TRY(load(config, path, CHECK_NOTHING, err));
    lm_log("warning: the run goes on with the model that it began with, but a new run would be refused: %s",
           cause.message);
    return LM_OK;
}

static json_t *id_json(int64_t id) {
    return id < 0 ? json_null() : json_integer(id);
}

json_t *lm_model_config_eos_json(const lm_model_config *config) {
    if (config->eos_token_count < 2) return id_json(config->eos_token_id);
    json_t *list = json_array();
    for (int i = 0; i < config->eos_token_count; i++)
        json_array_append_new(list, json_integer(config->eos_token_ids[i]));
    return list;
}

static json_t *config_json(const lm_model_config *config, const char *dtype, const char *transformers_version) {
    json_t *file = lm_family_json(config);
    lm_rope_write_keys(file, config->rope_theta, &config->rope_scaling);
    for (const lm_option *key = lm_config_common_keys; key->name; key++)
        if (lm_config_states_key(config, key)) json_object_set_new(file, key->name, lm_option_json(key, config));
    if (config->residual_initializer_range == config->initializer_range)
        json_object_del(file, "residual_initializer_range");
    if (!lm_linear_is_dense(&config->linear))
        json_object_set_new(file, LM_LAYERS_KEY, lm_layers_key_json(&config->linear));
    json_object_set_new(file, "bos_token_id", id_json(config->bos_token_id));
    json_object_set_new(file, "eos_token_id", lm_model_config_eos_json(config));
    json_object_set_new(file, "pad_token_id", id_json(config->pad_token_id));
    json_object_set_new(file, "transformers_version", json_string(transformers_version));
    json_object_set_new(file, "dtype", json_string(dtype));
    json_object_set_new(file, "torch_dtype", json_string(dtype));
    return file;
}

lm_status lm_model_config_save(const lm_model_config *config, const char *path, const char *dtype, lm_error *err) {
    json_t *file = config_json(config, dtype, lm_family_of(config)->transformers_version);
    if (config->has_unchecked_keys) json_object_set_new(file, LM_UNCHECKED_KEY, json_true());
    json_object_set_new(file, LM_CHECKSUM_KEY, lm_json_hash(lm_json_checksum(file)));
    lm_status status = lm_json_save(path, file, err);
    json_decref(file);
    return status;
}

json_t *lm_model_config_identity(const lm_model_config *config) {
    json_t *identity = json_object(), *family = lm_family_json(config);
    lm_rope_write_keys(family, config->rope_theta, &config->rope_scaling);
    for (const lm_option *key = lm_config_common_keys; key->name; key++)
        if (key->shapes_result && lm_config_states_key(config, key))
            json_object_set_new(identity, key->name, lm_option_json(key, config));
    json_object_set_new(identity, "initializer_range", json_real(config->initializer_range));
    if (config->residual_initializer_range != config->initializer_range)
        json_object_set_new(identity, "residual_initializer_range", json_real(config->residual_initializer_range));
    json_object_del(family, "architectures");
    json_object_del(family, "rope_parameters");
    json_object_update_new(identity, family);
    return identity;
}

lm_status lm_model_config_check_stock(const lm_model_config *config, const char *folder, lm_error *err) {
    for (const lm_option *key = lm_config_common_keys; key->name; key++)
        if (key->help && key->shapes_result && lm_config_states_key(config, key))
            return lm_refuse(err, "%s: it has %s (%s), which %s would leave out; score and sample it with lm-eval",
                             folder, key->name, key->help, lm_model_class_name(config));
    return LM_OK;
}

/* The first release wrote no checksum, so its files are known by having exactly the keys and values that it wrote. */
static bool is_as_first_release_wrote(const json_t *file, const char *path) {
    lm_model_config config;
    const char *dtype = json_string_value(json_object_get(file, "dtype"));
    if (!dtype || load(&config, path, CHECK_NOTHING, &(lm_error){0})) return false;
    json_t *written = config_json(&config, dtype, "4.43.0");
    bool same = lm_json_checksum(written) == lm_json_checksum((json_t *)file);
    json_decref(written);
    return same;
}

/* transformers keeps unknown keys when it saves a config again, so the key's mere presence would prove nothing. */
bool lm_model_config_is_ours(const char *path) {
    json_t *file;
    if (lm_json_load(&file, path, 0, &(lm_error){0})) return false;
    json_t *stated = json_incref(json_object_get(file, LM_CHECKSUM_KEY));
    json_object_del(file, LM_CHECKSUM_KEY);
    json_t *found = lm_json_hash(lm_json_checksum(file));
    bool ours = stated ? json_equal(stated, found) : is_as_first_release_wrote(file, path);
    json_decref(found);
    json_decref(stated);
    json_decref(file);
    return ours;
}

/* With the common keys, these decide the function. model_type implies the QK-norm and the position of the norms. */
static const char *const other_function_keys[] = {"model_type",          "attention_bias", "mlp_bias",
                                                  "no_rope_layers",      "sliding_window", "max_window_layers",
                                                  "tie_word_embeddings", "rope_scaling"};

static bool differ(const json_t *a, const json_t *b, const char *key) {
    const json_t *first = json_object_get(a, key), *second = json_object_get(b, key);
    return (first || second) && !json_equal(first, second);
}

const char *lm_model_config_difference(const lm_model_config *a, const lm_model_config *b) {
    json_t *first = lm_model_config_identity(a), *second = lm_model_config_identity(b);
    const char *found = NULL;
    for (const lm_option *key = lm_config_common_keys; key->name && !found; key++)
        if (key->shapes_result && differ(first, second, key->name)) found = key->name;
    for (int i = 0; i < LM_COUNT_OF(other_function_keys) && !found; i++)
        if (differ(first, second, other_function_keys[i])) found = other_function_keys[i];
    json_decref(first);
    json_decref(second);
    return found;
}

static void add_end_id(lm_model_config *config, int64_t id) {
    if (valid_id(config, id) >= 0 && !lm_model_config_is_eos(config, id) && config->eos_token_count < LM_MAX_EOS_IDS)
        config->eos_token_ids[config->eos_token_count++] = id;
}

void lm_model_config_use_tokenizer(lm_model_config *config, const lm_tokenizer_files *tokenizer) {
    bool has = tokenizer->json != NULL;
    config->bos_token_id = valid_id(config, has ? tokenizer->special[LM_TOKEN_BOS].id : config->bos_token_id);
    config->pad_token_id = valid_id(config, has ? tokenizer->special[LM_TOKEN_PAD].id : config->pad_token_id);

    /* A list that holds one of the tokenizer's end ids was made for this tokenizer, and stays behind them. */
    const lm_model_config old = *config;
    int64_t end = has ? tokenizer->special[LM_TOKEN_EOS].id : old.eos_token_id;
    int64_t model_eos = has ? lm_tokenizer_model_eos(tokenizer)->id : end;
    config->eos_token_count = 0;
    add_end_id(config, end);
    add_end_id(config, model_eos);
    if (lm_model_config_is_eos(&old, end) || lm_model_config_is_eos(&old, model_eos))
        for (int i = 0; i < old.eos_token_count; i++)
            add_end_id(config, old.eos_token_ids[i]);
    config->eos_token_id = config->eos_token_count > 0 ? config->eos_token_ids[0] : -1;
}
