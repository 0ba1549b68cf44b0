#include "common/model/importing.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "common/base/memory.h"

static const char HEAD_NAME[] = "lm_head.weight";

/* A clone, since safetensors refuses tensors that share memory. */
#define UNPICKLING(how, tensors)                                                                                       \
    "is pickled, and is never opened here; to make safetensors of it, run this in its folder" how                      \
    ": python -c \"import "                                                                                            \
    "glob, torch, safetensors.torch as s; s.save_file({k: v.contiguous().clone() for " tensors                         \
    ".items()}, '" LM_WEIGHTS_FILE "')\""

/* In the order of the search. */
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

/* The path of a file that matches: `path` itself, or one inside it. Empty if there is none. */
static lm_path find_file(const char *path, const char *pattern) {
    lm_path found = {0};
    lm_path_list names;
    if (!lm_list_folder(&names, path, pattern))
        return fnmatch(pattern, lm_path_name(path).text, 0) == 0 ? lm_path_of("%s", path) : found;
    if (names.count > 0) found = lm_path_join(path, names.items[0]);
    lm_path_list_free(&names);
    return found;
}

lm_status lm_import_refuse(const char *path, lm_error *err) {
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
    lm_safetensor embedding = lm_parameter_safetensor(&source->parameters.list[0]), head = embedding;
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

/* A tensor that we would not read, such as a query's norm, means that the model is another function. */
static lm_status refuse_other_tensors(const lm_model_source *source, lm_error *err) {
    const lm_parameters *parameters = &source->parameters;
    json_t *others = json_copy(source->weights.tensors), *entry;
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++) {
        json_object_del(others, p->name);
        if (p->part == LM_PART_SPARSE_VALUES)
            json_object_del(others, lm_linear_tensor_name(p->linear, LM_SUPPORT_NAME).text);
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

static int64_t stored_length(const lm_model_source *source, const lm_linear *projection, lm_part_kind part) {
    return lm_weight_files_first_dim(&source->weights, lm_linear_tensor_name(projection, lm_part_names[part]).text);
}

/* The middle of the ratios that give every projection its count of sparse values. */
static lm_status infer_sp_ratio(lm_model_source *source, lm_error *err) {
    const lm_parameters *dense = &source->parameters;
    double low = 0, high = 1;
    for (const lm_linear *p = dense->linears; p < dense->linears + dense->linear_count; p++) {
        double count = (double)stored_length(source, p, LM_PART_SPARSE_VALUES), size = (double)(p->outputs * p->inputs);
        low = fmax(low, count / size);
        high = fmin(high, (count + 1) / size);
        if (low >= high)
            return lm_refuse(err,
                             "%s: %s has %.0f sparse values of %.0f; give every projection floor(sp_ratio x its size), "
                             "with one ratio below 1",
                             source->weights.path.text, p->name, count, size);
    }
    source->config.linear.sp_ratio = (low + high) / 2;
    return LM_OK;
}

/* ReLoRA's and SLTrain's trainers save their layers' settings beside the model. */
static lm_status read_trainer_scale(lm_linear_config *layers, const char *folder, lm_error *err) {
    lm_path path =
        lm_path_join(folder, layers->form == LM_LAYERS_SLTRAIN ? "splora_config.json" : "relora_config.json");
    if (layers->train_scaling || !lm_input_may_exist(path.text)) return LM_OK;
    json_t *file;
    LM_TRY(lm_json_load(&file, path.text, JSON_REJECT_DUPLICATES, err));
    const json_t *alpha = json_object_get(file, "lora_alpha");
    bool fits = json_number_value(json_object_get(file, "r")) == (double)layers->rank;
    if (json_is_number(alpha)) layers->scale = json_number_value(alpha) / (double)layers->rank;
    json_decref(file);
    if (fits) return LM_OK;
    return lm_refuse(err, "%s: r is not the factors' rank, %" PRId64 "; use the weights' own file", path.text,
                     layers->rank);
}

/* The first projection tells the form and the rank. Reading holds the others to it. */
static lm_status infer_layers(lm_model_source *source, lm_error *err) {
    const lm_linear *first = source->parameters.linears;
    lm_linear_config layers = {.form = stored_length(source, first, LM_PART_WEIGHT)          ? LM_LAYERS_LORA
                                       : stored_length(source, first, LM_PART_SPARSE_VALUES) ? LM_LAYERS_SLTRAIN
                                                                                             : LM_LAYERS_LOW_RANK,
                               .rank = stored_length(source, first, LM_PART_A),
                               .scale = NAN,
                               .train_scaling = stored_length(source, first, LM_PART_SCALING) != 0};
    if (layers.rank == 0) return LM_OK;
    LM_TRY(read_trainer_scale(&layers, source->folder.text, err));
    source->config.linear = layers;
    if (layers.form == LM_LAYERS_SLTRAIN) LM_TRY(infer_sp_ratio(source, err));
    if (lm_model_config_check_layers(&source->config, err))
        return lm_refuse(err, "%s: %s", source->weights.path.text, err->message);
    lm_parameters_free(&source->parameters);
    lm_parameters_lay_out(&source->parameters, &source->config, 1);
    return LM_OK;
}

lm_status lm_import_weights(lm_model_source *source, lm_error *err) {
    const lm_parameters *parameters = &source->parameters;
    LM_TRY(lm_weight_files_open(&source->weights, source->folder.text, err));
    if (source->config.linear.form == LM_LAYERS_DENSE) LM_TRY(infer_layers(source, err));
    LM_TRY(settle_tied_head(source, err));
    LM_TRY(refuse_other_tensors(source, err));
    /* Before any memory is sized by the config. */
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++)
        LM_TRY(lm_weight_files_check(&source->weights, lm_parameter_safetensor(p), err));
    return LM_OK;
}
