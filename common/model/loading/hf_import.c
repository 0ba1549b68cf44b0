#include "common/model/loading/hf_import.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "common/base/memory.h"
#include "common/model/config/layers_key.h"

static const char HEAD_NAME[] = "lm_head.weight";

/* The command clones each tensor, since safetensors refuses tensors that share memory. */
#define UNPICKLING(how, tensors)                                                                                       \
    "is pickled, and is never opened here; to make safetensors of it, run this in its folder" how                      \
    ": python -c \"import "                                                                                            \
    "glob, torch, safetensors.torch as s; s.save_file({k: v.contiguous().clone() for " tensors                         \
    ".items()}, '" LM_WEIGHTS_FILE "')\""

/* These are searched for in this order. */
static const struct {
    const char *pattern, *message;
} foreign_files[] = {
    {"pytorch_model*.bin",
     UNPICKLING("", "f in glob.glob('pytorch_model*.bin') for k, v in torch.load(f, 'cpu', weights_only=True)")},
    {"*.safetensors.index.json", "is a variant's index; rename it to " LM_WEIGHTS_INDEX},
    {"adapter_model.*", "is a PEFT adapter without its base model; save the result of merge_and_unload()"},
    {"consolidated*",
     "is in Meta's or Mistral's own layout, which is not supported; use the model's Hugging Face version"},
    {"*.gguf", "is GGUF, which is not supported; use the model's safetensors"},
    {"model-*-of-*.safetensors", "is one part of a model; name its folder, which must hold " LM_WEIGHTS_INDEX " too"},
    {"*.safetensors", "is not a whole model; name a folder that holds it as " LM_WEIGHTS_FILE ", beside a config.json"},
    {"*.pt",
     UNPICKLING(", with its name for FILE.pt",
                "d in [torch.load('FILE.pt', 'cpu', weights_only=True)] for k, v in d.get('model_state_dict', d)")},
};

/* This gives the path of a file that matches, which is `path` itself or one inside it, or else an empty path. */
static lm_path find_file(const char *path, const char *pattern) {
    lm_path found = {0};
    lm_path_list names;
    if (!lm_list_folder(&names, path, pattern))
        return fnmatch(pattern, lm_path_name(path).text, 0) == 0 ? lm_path_of("%s", path) : found;
    if (names.count > 0) found = lm_path_join(path, names.items[0]);
    lm_path_list_free(&names);
    return found;
}

lm_status lm_hf_import_refuse(const char *path, lm_error *err) {
    for (int i = 0; i < LM_COUNT_OF(foreign_files) && lm_path_exists(path); i++) {
        lm_path found = find_file(path, foreign_files[i].pattern);
        if (found.text[0]) return lm_refuse(err, "%s: %s", found.text, foreign_files[i].message);
    }
    return lm_refuse(err, "%s: %s; name a model_<step> folder, a save_dir or a Hugging Face folder", path,
                     lm_is_folder(path)     ? "holds no checkpoint and no weights"
                     : lm_path_exists(path) ? "is a file"
                                            : "no such folder");
}

/* A tied matrix may be stored under either name, or under both. Where the two differ, transformers keeps both, and the
 * config is wrong. They are compared by hash, so that only one is in memory. */
static lm_status settle_tied_head(lm_model_source *source, lm_error *err) {
    lm_weight_files *weights = &source->weights;
    lm_safetensor embedding = lm_parameter_safetensor(&source->model.parameters.list[0]), head = embedding;
    head.name = HEAD_NAME;
    json_t *stored_head = json_object_get(weights->tensors, head.name);
    if (!source->config.tie_word_embeddings || !stored_head) return LM_OK;
    if (!json_object_get(weights->tensors, embedding.name)) {
        json_object_set(weights->tensors, embedding.name, stored_head);
        return LM_OK;
    }
    LM_TRY(lm_weight_files_check(weights, embedding, err));
    size_t bytes = (size_t)(embedding.dims[0] * embedding.dims[1]) * sizeof(float);
    float *values = lm_alloc((int64_t)bytes, 1);
    lm_status status = lm_weight_files_read(weights, values, embedding, err);
    XXH128_hash_t hash = XXH3_128bits(values, bytes);
    if (!status) status = lm_weight_files_read(weights, values, head, err);
    if (!status && !XXH128_isEqual(hash, XXH3_128bits(values, bytes)))
        status = lm_refuse(err, "%s: %s differs from the embedding; set tie_word_embeddings to false in config.json",
                           weights->path.text, head.name);
    free(values);
    return status;
}

/* Older versions of transformers saved RoPE's tables, which follow from the config. */
static bool is_rope_table(const char *name) {
    return lm_ends_with(name, "rotary_emb.inv_freq") || lm_ends_with(name, "rotary_emb.cos_cached") ||
           lm_ends_with(name, "rotary_emb.sin_cached");
}

/* A tensor that we would not read means that the model is another function. */
static lm_status refuse_other_tensors(const lm_model_source *source, lm_error *err) {
    const lm_parameters *parameters = &source->model.parameters;
    json_t *others = json_copy(source->weights.tensors), *entry;
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++) {
        json_object_del(others, p->name);
        if (p->buffer_kind) json_object_del(others, lm_buffer_name(p).text);
    }
    json_object_del(others, HEAD_NAME);
    lm_status status = LM_OK;
    const char *name;
    json_object_foreach(others, name, entry) {
        if (!status && !is_rope_table(name))
            status = lm_refuse(err, "%s: %s is no part of the %s that config.json describes; use a stock model",
                               source->weights.path.text, lm_weight_files_stored_name(&source->weights, name),
                               lm_model_class_name(&source->config));
    }
    json_decref(others);
    return status;
}

static int64_t stored_rows(const lm_model_source *source, const lm_part *part) {
    const lm_linear *first = source->model.linears.list;
    return part->name ? lm_weight_files_first_dim(&source->weights, lm_linear_tensor_name(first, part->name).text) : 0;
}

/* This fits a config of the form to the first layer's tensors. The result is higher for each part that is stored, and
 * a little lower for each that is missing. */
static int fit_form(lm_linear_config *config, const lm_linear_form *form, const lm_model_source *source) {
    lm_part parts[LM_PARTS];
    *config = lm_linear_config_of(form);
    config->rank = 1;
    config->train_scaling = form->has_scale;
    lm_linear_describe(parts, *source->model.linears.list, config);
    config->rank = stored_rows(source, &parts[LM_PART_A]);
    config->train_scaling = stored_rows(source, &parts[LM_PART_SCALING]) > 0;
    if (form->has_scale) config->scale = NAN;
    int score = 0;
    for (int part = 0; part < LM_PARTS; part++)
        if (parts[part].name)
            score += stored_rows(source, &parts[part]) > 0 ? LM_PARTS : part == LM_PART_SCALING ? 0 : -1;
    return form->has_rank && config->rank == 0 ? 0 : score;
}

static lm_status read_trainers_scale(lm_linear_config *linear, const char *folder, lm_error *err) {
    if (!lm_form_of(linear)->settings_file || linear->train_scaling) return LM_OK;
    lm_path path = lm_path_join(folder, lm_form_of(linear)->settings_file);
    if (!lm_input_may_exist(path.text)) return LM_OK;
    json_t *file;
    LM_TRY(lm_json_load(&file, path.text, JSON_REJECT_DUPLICATES, err));
    const json_t *alpha = json_object_get(file, "lora_alpha");
    bool fits = json_number_value(json_object_get(file, "r")) == (double)linear->rank;
    if (json_is_number(alpha)) linear->scale = json_number_value(alpha) / (double)linear->rank;
    json_decref(file);
    if (fits) return LM_OK;
    return lm_refuse(err, "%s: r is not the factors' rank, %" PRId64 "; use the weights' own file", path.text,
                     linear->rank);
}

/* The first layer tells the form and the rank, and reading holds the others to it. Of forms that fit equally well, the
 * first in the registry is taken. */
static lm_status infer_form(lm_model_source *source, lm_error *err) {
    lm_linear_config *linear = &source->config.linear, candidate;
    int best = 0;
    for (const lm_linear_form *const *form = lm_linear_forms; *form; form++) {
        int score = fit_form(&candidate, *form, source);
        if (score <= best) continue;
        *linear = candidate;
        best = score;
    }
    if (lm_linear_is_dense(linear)) return LM_OK;
    const lm_linear_form *form = lm_form_of(linear);
    LM_TRY(read_trainers_scale(linear, source->folder.text, err));
    if ((form->infer_options && form->infer_options(&linear->options, &source->model.linears, &source->weights, err)) ||
        lm_model_config_check_linear(&source->config, err))
        return lm_refuse(err, "%s: %s", source->weights.path.text, err->message);
    lm_model_free(&source->model);
    lm_model_declare(&source->model, &source->config, NULL, LM_F32);
    return LM_OK;
}

lm_status lm_hf_import_weights(lm_model_source *source, lm_error *err) {
    const lm_parameters *parameters = &source->model.parameters;
    LM_TRY(lm_weight_files_open(&source->weights, source->folder.text, err));
    if (!source->states_form) LM_TRY(infer_form(source, err));
    LM_TRY(settle_tied_head(source, err));
    LM_TRY(refuse_other_tensors(source, err));
    /* The shapes are checked before any memory is sized by the config. */
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++)
        LM_TRY(lm_weight_files_check(&source->weights, lm_parameter_safetensor(p), err));
    return LM_OK;
}
