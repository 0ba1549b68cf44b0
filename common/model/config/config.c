#include "common/model/config/config.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/spelling.h"
#include "common/formats/file_hash.h"
#include "common/model/config/config_keys.h"
#include "kernels/device.h"

#define KEY(field, type) LM_OPTION(lm_model_config, field, type)

/* config.json's keys are read like options; shapes_result marks those that define the function. */
static const lm_option keys[] = {
    {KEY(vocab_size, LM_OPT_COUNT), .min = 2, .max = LM_MAX_VOCABULARY, .required = true, .shapes_result = true},
    {KEY(hidden_size, LM_OPT_COUNT), .min = 1, .max = LM_MAX_WIDTH, .required = true, .shapes_result = true},
    {KEY(intermediate_size, LM_OPT_COUNT), .min = 1, .max = LM_MAX_WIDTH, .required = true, .shapes_result = true},
    {KEY(num_hidden_layers, LM_OPT_COUNT), .min = 1, .max = LM_MAX_LAYERS, .required = true, .shapes_result = true},
    {KEY(num_attention_heads, LM_OPT_COUNT), .min = 1, .max = LM_MAX_HEADS, .required = true, .shapes_result = true},
    {KEY(num_key_value_heads, LM_OPT_COUNT), .min = 1, .max = LM_MAX_HEADS, .shapes_result = true},
    {KEY(head_dim, LM_OPT_COUNT), .min = 2, .max = LM_WIDEST_HEAD, .shapes_result = true},
    {KEY(rms_norm_eps, LM_OPT_REAL), "1e-6", .min = 1e-30, .max = 1, .shapes_result = true},
    {KEY(rope_theta, LM_OPT_REAL), "10000", .min = 1, .max = 1e30, .shapes_result = true},
    {KEY(max_position_embeddings, LM_OPT_COUNT), "2048", .min = 1},
    {KEY(initializer_range, LM_OPT_REAL), "0.02", .max = 100},
    {KEY(residual_initializer_range, LM_OPT_REAL), .max = 100},
    {KEY(attention_dropout, LM_OPT_REAL), "0", .max = 0.999},
    {KEY(dropout, LM_OPT_REAL), "0", .max = 0.999},
};

/* From qk_norm on, these are keys of later Argonne models. */
static const lm_fixed_key fixed_keys[] = {
    {"hidden_act", "\"silu\""},
    {"partial_rotary_factor", "1.0"},
    {"quantization_config", "null"},
    {"qk_norm", "false"},
    {"v_norm", "false"},
    {"sandwich_norm", "false"},
    {"logit_softcap", "0"},
    {"interleaved_local_attention", "false"},
};

/* Brings RoPE's nested spellings, and the reference trainers' name for the length, to the top level. */
static lm_status flatten(json_t *file, lm_error *err) {
    static const char *const nests[] = {"rope_parameters", "rope_scaling"};
    for (int i = 0; i < LM_COUNT_OF(nests); i++) {
        json_t *nest = lm_config_member(file, nests[i]), *value;
        const char *key;
        if (nest && !json_is_object(nest)) return lm_refuse(err, "%s: must be an object or null", nests[i]);
        json_object_foreach(nest, key, value) {
            const char *name = strcmp(key, "type") == 0 ? "rope_type" : key;
            if (strcmp(name, nests[i]) == 0 || json_is_null(value)) continue;
            if (lm_config_member(file, name) && !lm_json_same_value(lm_config_member(file, name), value))
                return lm_refuse(err, "%s and %s.%s disagree; keep one of them", name, nests[i], key);
            json_object_set(file, name, value);
        }
    }
    if (!lm_config_member(file, "max_position_embeddings") && lm_config_member(file, "max_sequence_length"))
        json_object_set(file, "max_position_embeddings", lm_config_member(file, "max_sequence_length"));
    return LM_OK;
}

bool lm_config_has_key(const char *key) {
    for (int i = 0; i < LM_COUNT_OF(keys); i++)
        if (strcmp(key, keys[i].name) == 0) return true;
    return lm_config_is_fixed(key, fixed_keys, LM_COUNT_OF(fixed_keys));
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
    if (c->num_key_value_heads == LM_UNSET) c->num_key_value_heads = c->num_attention_heads;
    if (!(c->residual_initializer_range >= 0)) c->residual_initializer_range = c->initializer_range;
    if (c->num_attention_heads % c->num_key_value_heads != 0)
        return lm_refuse(
            err, "num_key_value_heads: %" PRId64 " does not divide num_attention_heads, %" PRId64 "; change one",
            c->num_key_value_heads, c->num_attention_heads);
    /* Also where head_dim is given, since transformers would refuse the export. */
    if (c->hidden_size % c->num_attention_heads != 0)
        return lm_refuse(err, "num_attention_heads: %" PRId64 " does not divide hidden_size, %" PRId64 "; change one",
                         c->num_attention_heads, c->hidden_size);
    if (c->head_dim == LM_UNSET) c->head_dim = c->hidden_size / c->num_attention_heads;
    if (c->head_dim % 2 != 0 || c->head_dim > LM_WIDEST_HEAD)
        return lm_refuse(err, "head_dim: is %" PRId64 "; RoPE needs it even, and the limit is %d", c->head_dim,
                         LM_WIDEST_HEAD);
    return LM_OK;
}

/* A folder's unknown keys are ignored, so a slip in a known one would silently give its default. */
static lm_status check_spelling(json_t *file, const char *absent, lm_error *err) {
    const char *name;
    json_t *value;
    json_object_foreach(file, name, value) {
        if (lm_edit_distance(name, absent) <= 2)
            return lm_refuse(err, "%s: unknown key, and %s is absent; mend its spelling, or remove it", name, absent);
    }
    return LM_OK;
}

static lm_status read_config(lm_model_config *config, json_t *file, lm_error *err) {
    LM_TRY(lm_config_read_model_type(config, file, err));
    if (!json_object_get(file, "tie_word_embeddings")) LM_TRY(check_spelling(file, "tie_word_embeddings", err));
    LM_TRY(flatten(file, err));
    LM_TRY(lm_config_check_fixed(file, fixed_keys, LM_COUNT_OF(fixed_keys), err));
    for (const lm_option *key = keys; key < keys + LM_COUNT_OF(keys); key++) {
        if (!json_object_get(file, key->name)) LM_TRY(check_spelling(file, key->name, err));
        LM_TRY(lm_config_read_key(config, key, file, err));
    }
    LM_TRY(lm_config_read_family(config, file, err));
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
    json_t *file = lm_config_family_json(config);
    for (const lm_option *key = keys; key < keys + LM_COUNT_OF(keys); key++)
        json_object_set_new(file, key->name, lm_option_json(key, config));
    if (config->residual_initializer_range == config->initializer_range)
        json_object_del(file, "residual_initializer_range");
    if (config->dropout == 0) json_object_del(file, "dropout");
    if (config->linear.form != LM_LAYERS_DENSE)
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
    /* 4.43 was the first to read head_dim. transformers warns of a faulty pattern in any large tokenizer if no version
     * is stated, or if a Mistral states one below 5. */
    json_t *file = config_json(config, dtype, config->family == LM_FAMILY_MISTRAL ? "5.0.0" : "4.43.0");
    if (config->has_unchecked_keys) json_object_set_new(file, LM_UNCHECKED_KEY, json_true());
    json_object_set_new(file, LM_CHECKSUM_KEY, lm_json_hash(lm_json_checksum(file)));
    lm_status status = lm_json_save(path, file, err);
    json_decref(file);
    return status;
}

json_t *lm_model_config_identity(const lm_model_config *config) {
    json_t *identity = json_object(), *family = lm_config_family_json(config);
    for (const lm_option *key = keys; key < keys + LM_COUNT_OF(keys); key++)
        if (key->shapes_result) json_object_set_new(identity, key->name, lm_option_json(key, config));
    json_object_set_new(identity, "initializer_range", json_real(config->initializer_range));
    if (config->residual_initializer_range != config->initializer_range)
        json_object_set_new(identity, "residual_initializer_range", json_real(config->residual_initializer_range));
    json_object_del(family, "architectures");
    json_object_del(family, "rope_parameters");
    json_object_update_new(identity, family);
    return identity;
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

const char *lm_model_config_difference(const lm_model_config *a, const lm_model_config *b) {
    for (const lm_option *key = keys; key < keys + LM_COUNT_OF(keys); key++) {
        json_t *first = lm_option_json(key, a), *second = lm_option_json(key, b);
        bool differs = key->shapes_result && !json_equal(first, second);
        json_decref(first);
        json_decref(second);
        if (differs) return key->name;
    }
    return lm_config_family_difference(a, b);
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
