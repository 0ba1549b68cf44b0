#include "common/model/loading/source.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/spelling.h"
#include "common/formats/hub_cache.h"
#include "common/formats/tokenizer_conversion.h"
#include "common/model/config/layers_key.h"
#include "common/model/loading/hf_import.h"

/* The reference trainers also call their folders model_<step>. */
static bool is_another_trainers(const char *folder) {
    return !lm_checkpoint_has(folder, LM_CHECKPOINT_WEIGHTS) &&
           (lm_weight_files_exist(folder) || lm_path_exists(lm_path_join(folder, "pytorch_model.bin").text));
}

lm_status lm_model_source_find(lm_path *folder, const char *path, lm_checkpoint_part needs, lm_readers readers,
                               lm_error *err) {
    /* The first rank's snapshot holds for all, since the cache's ref may move while they look. */
    lm_path resolved;
    if (lm_hub_is_name(path)) {
        LM_TRY(readers.agree(readers.comm, lm_hub_resolve(&resolved, path, LM_HUB_MODEL, err), err));
        readers.broadcast(readers.comm, &resolved, sizeof resolved, 0);
        path = resolved.text;
    }
    /* Checkpoints come first, since an export that lies beside them may be older. */
    lm_status status = lm_save_dir_find(folder, path, needs, readers, err);
    if (status && folder->text[0] && is_another_trainers(folder->text))
        lm_error_set(err, "%s: holds another trainer's checkpoints; name one of them, such as %s", path, folder->text);
    LM_TRY(status);
    if (folder->text[0]) return LM_OK;
    *folder = lm_path_of("%s", path);
    bool is_model = lm_checkpoint_has(path, LM_CHECKPOINT_WEIGHTS) || lm_weight_files_exist(path);
    LM_TRY(readers.agree(readers.comm, is_model ? LM_OK : lm_hf_import_refuse(path, err), err));
    struct {
        bool is_checkpoint;
        lm_checkpoint_part needs;
    } seen = {lm_checkpoint_has_state(path) && lm_checkpoint_has(path, LM_CHECKPOINT_WEIGHTS),
              lm_checkpoint_has(path, needs) ? needs : LM_CHECKPOINT_WEIGHTS};
    readers.broadcast(readers.comm, &seen, sizeof seen, 0);
    return seen.is_checkpoint ? lm_checkpoint_verify(path, seen.needs, readers, err) : LM_OK;
}

/* The weights are of use without a tokenizer that cannot be converted. */
static lm_status load_tokenizer(lm_model_source *source, const char *folder, lm_error *err) {
    lm_path file = lm_tokenizer_file_in(folder);
    bool is_json = lm_ends_with(file.text, LM_TOKENIZER_FILE);
    if (!file.text[0] || (source->is_checkpoint && !is_json)) return LM_OK;
    lm_status status = lm_tokenizer_files_load(&source->tokenizer, folder, NULL, err);
    if (status != LM_BAD_INPUT || is_json) return status;
    lm_log("warning: the model is read without its tokenizer: %s", err->message);
    return LM_OK;
}

lm_status lm_model_source_open(lm_model_source *source, const char *folder, lm_error *err) {
    *source = (lm_model_source){.folder = lm_path_of("%s", folder)};
    source->is_checkpoint = lm_checkpoint_has(folder, LM_CHECKPOINT_WEIGHTS);
    LM_TRY(lm_model_config_load(&source->config, lm_path_join(folder, LM_CONFIG_FILE).text, err));
    lm_path generation = lm_path_join(folder, LM_GENERATION_FILE);
    if (lm_input_may_exist(generation.text))
        LM_TRY(lm_model_config_add_generation(&source->config, generation.text, err));
    LM_TRY(load_tokenizer(source, folder, err));
    lm_model_declare(&source->model, &source->config, NULL, LM_F32);
    source->states_form = source->is_checkpoint || !lm_linear_is_dense(&source->config.linear);
    return source->is_checkpoint ? LM_OK : lm_hf_import_weights(source, err);
}

void lm_model_source_close(lm_model_source *source) {
    lm_h5_close(&source->unit_file);
    lm_weight_files_close(&source->weights);
    lm_tokenizer_files_free(&source->tokenizer);
    lm_model_free(&source->model);
    *source = (lm_model_source){0};
}

lm_status lm_model_source_hash(uint64_t *hash, lm_model_source *source, lm_error *err) {
    if (!source->is_checkpoint) return lm_weight_files_hash(hash, &source->weights, err);
    return lm_checkpoint_weights_hash(hash, source->folder.text, source->model.parameters.unit_count, err);
}

void lm_model_source_compare_tokenizer(const lm_model_source *source, const lm_tokenizer_files *tokenizer,
                                       const char *data_path) {
    if (!lm_tokenizer_encodes_like(&source->tokenizer, tokenizer))
        lm_log("warning: %s was made with another tokenizer than the one in %s; check that their ids agree", data_path,
               source->folder.text);
}

static bool have_same_options(const lm_linear_config *a, const lm_linear_config *b) {
    const lm_linear_form *form = lm_form_of(a);
    bool same = true;
    for (const lm_option *option = form->options; option && option->name; option++) {
        if (!lm_form_states_option(form, option)) continue;
        if (form->size_options && lm_is_listed(form->size_options, option->name)) continue;
        json_t *first = lm_option_json(option, &a->options), *second = lm_option_json(option, &b->options);
        same &= json_equal(first, second);
        json_decref(first);
        json_decref(second);
    }
    return same;
}

static bool has_same_tensors(const lm_model_source *source, const lm_linear_config *linear) {
    const lm_parameters *stored = &source->model.parameters;
    lm_model_config config = source->config;
    lm_model wanted;
    config.linear = *linear;
    lm_model_declare(&wanted, &config, NULL, LM_F32);
    bool same = wanted.parameters.count == stored->count;
    for (int i = 0; i < stored->count && same; i++) {
        const lm_parameter *a = &wanted.parameters.list[i], *b = &stored->list[i];
        same = strcmp(a->name, b->name) == 0 && a->region.rows == b->region.rows && a->region.cols == b->region.cols;
    }
    lm_model_free(&wanted);
    return same;
}

/* Two forms may have the same tensors. Files that state neither a form nor a scale suit any form without a scale. */
bool lm_model_source_has_linear(const lm_model_source *source, const lm_linear_config *linear) {
    const lm_linear_config *own = &source->config.linear;
    bool has_scale = own->train_scaling || (lm_form_multiplies_by_scale(lm_form_of(own)) && !isnan(own->scale));
    if (!source->states_form && !has_scale && !lm_form_multiplies_by_scale(lm_form_of(linear)))
        return has_same_tensors(source, linear);
    if (lm_form_of(own) != lm_form_of(linear) || own->train_scaling != linear->train_scaling) return false;
    if (has_scale && !own->train_scaling && (float)own->scale != (float)linear->scale) return false;
    return (!source->states_form || have_same_options(own, linear)) && has_same_tensors(source, linear);
}

static lm_path flags_of(const lm_linear_config *own) {
    const lm_linear_form *form = lm_form_of(own);
    lm_path flags = lm_path_of("--peft_model %s", form->peft_models[0].name ? form->peft_models[0].name : form->name);
    if (own->target_modules[0]) flags = lm_path_of("%s --target_modules %s", flags.text, own->target_modules);
    if (form->has_rank) flags = lm_path_of("%s --rank %" PRId64, flags.text, own->rank);
    if (form->has_scale) flags = lm_path_of("%s --train_scaling %s", flags.text, own->train_scaling ? "true" : "false");
    if (form->has_scale && own->scale > 0 && !own->train_scaling)
        flags = lm_path_of("%s --lora_alpha %.15g", flags.text, own->scale * (double)own->rank);
    for (const lm_option *option = form->options; option && option->name; option++) {
        if (!lm_form_states_option(form, option)) continue;
        json_t *value = lm_option_json(option, &own->options);
        char *text = json_is_real(value) ? lm_format("%.12g", json_real_value(value)) : lm_json_text(value, 0);
        flags = lm_path_of("%s --%s %s", flags.text, option->name, text);
        free(text);
        json_decref(value);
    }
    return flags;
}

static lm_path key_of(const lm_linear_config *linear) {
    json_t *key = lm_layers_key_json(linear);
    bool lacks_scale = isnan(linear->scale);
    if (lacks_scale) json_object_del(key, "scale");
    char *text = json_dumps(key, JSON_REAL_PRECISION(12));
    lm_path result =
        lm_path_of("%.*s%s}", (int)strlen(text) - 1, text, lacks_scale ? ", \"scale\": LORA_ALPHA_OVER_RANK" : "");
    free(text);
    json_decref(key);
    return result;
}

/* Files that state no form may fit several, which only their user can tell apart, so a remedy names them all. */
static lm_path describe_fitting_forms(const lm_model_source *source, lm_path (*describe)(const lm_linear_config *)) {
    const lm_linear_config *own = &source->config.linear;
    lm_path text = describe(own);
    for (const lm_linear_form *const *form = lm_linear_forms; *form; form++) {
        lm_linear_config other = lm_linear_config_of(*form);
        other.rank = own->rank;
        if (*form != lm_form_of(own) && (*form)->has_rank == lm_form_of(own)->has_rank &&
            lm_model_source_has_linear(source, &other))
            text = lm_path_of("%s (or %s, if they are %s layers)", text.text, describe(&other).text, (*form)->name);
    }
    return text;
}

lm_path lm_model_source_flags(const lm_model_source *source) {
    return describe_fitting_forms(source, flags_of);
}

/* This looks for the tensors of every other form, since a checkpoint whose config.json has lost its layers would
 * otherwise load as another function. */
static lm_status refuse_other_parts(lm_model_source *source, const lm_linear *layer, lm_error *err) {
    for (const lm_linear_form *const *form = lm_linear_forms; *form; form++) {
        lm_linear_config other = lm_linear_config_of(*form);
        lm_part parts[LM_PARTS];
        other.rank = 1;
        other.train_scaling = (*form)->has_scale;
        lm_linear_describe(parts, *layer, &other);
        for (const lm_part *part = parts; part < parts + LM_PARTS; part++) {
            if (!part->name) continue;
            lm_tensor_name name = lm_linear_tensor_name(layer, part->name);
            bool is_own = false;
            for (int i = 0; i < LM_PARTS; i++)
                is_own |= layer->parts[i] && strcmp(layer->parts[i]->name, name.text) == 0;
            if (!is_own && lm_h5_has_array(&source->unit_file, name.text))
                return lm_refuse(err,
                                 "%s: %s is no part of the layers that config.json describes; restore the checkpoint's "
                                 "own config.json",
                                 source->unit_file.path, name.text);
        }
    }
    return LM_OK;
}

static lm_status open_unit(lm_model_source *source, int unit, lm_error *err) {
    if (source->unit_file.id > 0 && source->unit == unit) return LM_OK;
    lm_h5_close(&source->unit_file);
    source->unit = unit;
    LM_TRY(lm_checkpoint_open_file(&source->unit_file, source->folder.text, LM_CHECKPOINT_WEIGHTS, unit, err));
    const lm_unit *stored = &source->model.parameters.units[unit];
    for (const lm_parameter *p = stored->first; p < stored->end; p++)
        if (p->linear && p == lm_first_in_module(p)) LM_TRY(refuse_other_parts(source, p->linear, err));
    return LM_OK;
}

lm_status lm_model_source_read(lm_model_source *source, float *values, const lm_parameter *p, lm_error *err) {
    if (!source->is_checkpoint) return lm_weight_files_read(&source->weights, values, lm_parameter_safetensor(p), err);
    LM_TRY(open_unit(source, p->unit->index, err));
    return lm_h5_get_checked(&source->unit_file, p->name, lm_parameter_shape(p), values, err);
}

static lm_status read_integers(lm_model_source *source, int64_t *values, const char *name, const lm_parameter *owner,
                               lm_error *err) {
    int64_t count = owner->region.cols;
    if (!source->is_checkpoint)
        return lm_weight_files_read_integers(&source->weights, values, (lm_safetensor){name, 1, {count}}, err);
    LM_TRY(open_unit(source, owner->unit->index, err));
    return lm_h5_get_checked(&source->unit_file, name, (lm_h5_shape){LM_I64, 1, {count}}, values, err);
}

lm_status lm_model_source_read_buffer(lm_model_source *source, int32_t *values, const lm_parameter *owner,
                                      lm_error *err) {
    lm_tensor_name name = lm_buffer_name(owner);
    int64_t *stored = lm_alloc(owner->region.cols, sizeof *stored);
    lm_status status = read_integers(source, stored, name.text, owner, err);
    if (!status && owner->buffer_kind->check(stored, owner, err))
        status =
            lm_refuse(err, "%s: %s: %s", source->is_checkpoint ? source->unit_file.path : source->weights.path.text,
                      name.text, err->message);
    for (int64_t i = 0; i < owner->region.cols; i++)
        values[i] = (int32_t)stored[i];
    free(stored);
    return status;
}

lm_status lm_model_source_check_mergeable(const lm_model_source *source, const char *remedy, lm_error *err) {
    const lm_linear_config *own = &source->config.linear;
    const lm_linear_form *form = lm_form_of(own);
    if (!lm_linear_is_mergeable(own))
        return lm_refuse(err, "%s: its %s layers cannot be merged into dense matrices, as %s; %s", source->folder.text,
                         form->name, form->why_unmergeable, remedy);
    if (own->train_scaling || !isnan(own->scale)) return LM_OK;
    return lm_refuse(
        err,
        "%s: its factors cannot be merged, as it states no scale; train them as they are with lm-train %s, "
        "or add to its config.json \"" LM_LAYERS_KEY "\": %s",
        source->folder.text, lm_model_source_flags(source).text, describe_fitting_forms(source, key_of).text);
}

static lm_status read_part(lm_model_source *source, float **values, int32_t **buffer, const lm_parameter *p,
                           lm_error *err) {
    *values = lm_alloc(p->region.rows * p->region.cols, sizeof **values);
    LM_TRY(lm_model_source_read(source, *values, p, err));
    if (!p->buffer_kind) return LM_OK;
    *buffer = lm_alloc(p->region.cols, sizeof **buffer);
    return lm_model_source_read_buffer(source, *buffer, p, err);
}

lm_status lm_model_source_read_merged(lm_model_source *source, float *dense, const lm_parameter *p, lm_error *err) {
    assert(p->part == LM_PART_WEIGHT);
    const lm_linear *layer = p->linear ? &source->model.linears.list[p->linear->index] : NULL;
    if (!layer || lm_linear_is_dense(layer->config)) return lm_model_source_read(source, dense, p, err);
    if (layer->parts[LM_PART_WEIGHT])
        LM_TRY(lm_model_source_read(source, dense, layer->parts[LM_PART_WEIGHT], err));
    else
        memset(dense, 0, (size_t)(layer->outputs * layer->inputs) * sizeof *dense);
    lm_stored_linear stored = {layer};
    lm_status status = LM_OK;
    for (int i = LM_PART_WEIGHT + 1; i < LM_PARTS && !status; i++)
        if (layer->parts[i]) status = read_part(source, &stored.parts[i], &stored.buffers[i], layer->parts[i], err);
    if (!status) lm_form_of(layer->config)->merge(dense, &stored);
    for (int i = 0; i < LM_PARTS; i++) {
        free(stored.parts[i]);
        free(stored.buffers[i]);
    }
    return status;
}
