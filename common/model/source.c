#include "common/model/source.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"

static const char HEAD_NAME[] = "lm_head.weight";

static bool holds(const char *folder, const char *name) {
    return lm_path_exists(lm_path_join(folder, name).text);
}

static lm_status check_model_folder(const char *path, lm_error *err) {
    static const char remedy[] = "name a model_<step> folder, a save_dir or a Hugging Face folder";
    if (!lm_is_folder(path))
        return lm_refuse(err, "%s: %s; %s", path, lm_path_exists(path) ? "is a file" : "no such folder", remedy);
    if (lm_checkpoint_has(path, LM_CHECKPOINT_WEIGHTS) || holds(path, "model.safetensors")) return LM_OK;
    if (holds(path, "model.safetensors.index.json") || holds(path, "pytorch_model.bin"))
        return lm_refuse(err,
                         "%s: the weights are split or pickled; save them as one model.safetensors, with "
                         "save_pretrained(DIR, max_shard_size=\"1000GB\")",
                         path);
    return lm_refuse(err, "%s: holds no checkpoint and no weights; %s", path, remedy);
}

lm_status lm_model_source_find(lm_path *folder, const char *path, lm_checkpoint_part needs, lm_readers readers,
                               lm_error *err) {
    /* Checkpoints come first, since an export that lies beside them may be older. */
    LM_TRY(lm_save_dir_find(folder, path, needs, readers, err));
    if (folder->text[0]) return LM_OK;
    *folder = lm_path_of("%s", path);
    LM_TRY(readers.agree(readers.ranks, check_model_folder(path, err), err));
    struct {
        bool is_checkpoint;
        lm_checkpoint_part needs;
    } seen = {lm_checkpoint_has_state(path) && lm_checkpoint_has(path, LM_CHECKPOINT_WEIGHTS),
              lm_checkpoint_has(path, needs) ? needs : LM_CHECKPOINT_WEIGHTS};
    readers.broadcast(readers.ranks, &seen, sizeof seen, 0);
    return seen.is_checkpoint ? lm_checkpoint_verify(path, seen.needs, readers, err) : LM_OK;
}

/* Some writers store a tied head twice. Where the two differ, transformers keeps both, and the config is wrong. */
static lm_status check_tied_head(const lm_model_source *source, const lm_parameter *embedding, lm_error *err) {
    lm_safetensor tensor = lm_parameter_safetensor(embedding), head = tensor;
    head.name = HEAD_NAME;
    if (!source->config.tie_word_embeddings || !json_object_get(source->safetensors.header, head.name)) return LM_OK;
    int64_t count = tensor.dims[0] * tensor.dims[1];
    if (count > source->safetensors.file.bytes) return LM_OK; /* the shape is wrong, and reading will say so */
    float *values = lm_alloc(2 * count, sizeof *values);
    lm_status status = lm_safetensors_read(&source->safetensors, values, tensor, err);
    if (!status) status = lm_safetensors_read(&source->safetensors, values + count, head, err);
    if (!status && memcmp((const void *)values, values + count, (size_t)count * sizeof *values) != 0)
        status = lm_refuse(err, "%s: %s differs from the embedding; set tie_word_embeddings to false in config.json",
                           source->safetensors.file.path, head.name);
    free(values);
    return status;
}

/* A tensor that we would not read, such as a bias, means that the model is another function. */
static lm_status refuse_other_tensors(const lm_model_source *source, lm_error *err) {
    const lm_parameters *parameters = &source->parameters;
    json_t *others = json_copy(source->safetensors.header), *entry;
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++) {
        json_object_del(others, p->name);
        if (p->part == LM_PART_SPARSE_VALUES)
            json_object_del(others, lm_projection_tensor_name(p->projection, LM_SUPPORT_NAME).text);
    }
    json_object_del(others, HEAD_NAME);
    lm_status status = check_tied_head(source, &parameters->list[0], err);
    const char *name;
    json_object_foreach(others, name, entry) {
        if (!status && !lm_ends_with(name, "rotary_emb.inv_freq"))
            status = lm_refuse(err, "%s: %s is no part of the LLaMA that config.json describes; use a stock model",
                               source->safetensors.file.path, name);
    }
    json_decref(others);
    return status;
}

static int64_t stored_length(const lm_model_source *source, const lm_projection *projection, lm_part_kind part) {
    return lm_safetensors_first_dim(&source->safetensors,
                                    lm_projection_tensor_name(projection, lm_part_names[part]).text);
}

/* The middle of the ratios that give every projection its count of sparse values. */
static lm_status infer_sp_ratio(lm_model_source *source, lm_error *err) {
    const lm_parameters *dense = &source->parameters;
    double low = 0, high = 1;
    for (const lm_projection *p = dense->projections; p < dense->projections + dense->projection_count; p++) {
        double count = (double)stored_length(source, p, LM_PART_SPARSE_VALUES), size = (double)(p->outputs * p->inputs);
        low = fmax(low, count / size);
        high = fmin(high, (count + 1) / size);
        if (low >= high)
            return lm_refuse(err,
                             "%s: %s has %.0f sparse values of %.0f; give every projection floor(sp_ratio x its size), "
                             "with one ratio below 1",
                             source->safetensors.file.path, p->name, count, size);
    }
    source->config.layers.sp_ratio = (low + high) / 2;
    return LM_OK;
}

/* The first projection tells the form and the rank. Reading holds the others to it. */
static lm_status infer_layers(lm_model_source *source, lm_error *err) {
    const lm_projection *first = source->parameters.projections;
    lm_layers layers = {.form = stored_length(source, first, LM_PART_WEIGHT)          ? LM_LAYERS_LORA
                                : stored_length(source, first, LM_PART_SPARSE_VALUES) ? LM_LAYERS_SLTRAIN
                                                                                      : LM_LAYERS_LOW_RANK,
                        .rank = stored_length(source, first, LM_PART_A),
                        .scale = NAN,
                        .train_scaling = stored_length(source, first, LM_PART_SCALING) != 0};
    if (layers.rank == 0) return LM_OK;
    source->config.layers = layers;
    if (layers.form == LM_LAYERS_SLTRAIN) LM_TRY(infer_sp_ratio(source, err));
    if (lm_model_config_check_layers(&source->config, err))
        return lm_refuse(err, "%s: %s", source->safetensors.file.path, err->message);
    lm_parameters_free(&source->parameters);
    lm_parameters_lay_out(&source->parameters, &source->config, 1);
    return LM_OK;
}

lm_status lm_model_source_open(lm_model_source *source, const char *folder, lm_error *err) {
    *source = (lm_model_source){.folder = lm_path_of("%s", folder)};
    source->is_checkpoint = lm_checkpoint_has(folder, LM_CHECKPOINT_WEIGHTS);
    LM_TRY(lm_model_config_load(&source->config, lm_path_join(folder, "config.json").text, err));
    lm_path generation = lm_path_join(folder, "generation_config.json");
    if (lm_path_exists(generation.text)) LM_TRY(lm_model_config_add_generation(&source->config, generation.text, err));
    if (holds(folder, "tokenizer.json")) LM_TRY(lm_tokenizer_files_load(&source->tokenizer, folder, NULL, err));
    lm_parameters_lay_out(&source->parameters, &source->config, 1);
    if (source->is_checkpoint) return LM_OK;
    LM_TRY(lm_safetensors_open(&source->safetensors, lm_path_join(folder, "model.safetensors").text, err));
    if (source->config.layers.form == LM_LAYERS_DENSE) LM_TRY(infer_layers(source, err));
    return refuse_other_tensors(source, err);
}

bool lm_model_source_has_layers(const lm_model_source *source, const lm_layers *layers) {
    const lm_layers *own = &source->config.layers;
    if (own->form != layers->form) return false;
    if (own->form == LM_LAYERS_DENSE) return true;
    if (own->train_scaling != layers->train_scaling) return false;
    if (!own->train_scaling && !isnan(own->scale) && (float)own->scale != (float)layers->scale) return false;

    lm_model_config config = source->config;
    lm_parameters wanted;
    bool same = true;
    config.layers = *layers;
    lm_parameters_lay_out(&wanted, &config, 1);
    for (int i = 0; i < wanted.count; i++) {
        lm_region a = wanted.list[i].place.region, b = source->parameters.list[i].place.region;
        same &= a.rows == b.rows && a.cols == b.cols;
    }
    lm_parameters_free(&wanted);
    return same;
}

lm_safetensor lm_parameter_safetensor(const lm_parameter *parameter) {
    lm_h5_shape shape = lm_parameter_shape(parameter);
    return (lm_safetensor){parameter->name, shape.rank, {shape.dims[0], shape.dims[1]}};
}

/* A checkpoint whose config.json has lost its layers would otherwise load as another function. */
static lm_status refuse_other_parts(lm_model_source *source, lm_error *err) {
    const lm_unit *unit = &source->parameters.units[source->unit];
    for (const lm_parameter *p = unit->first; p < unit->end; p++)
        for (lm_part_kind part = 0; p->projection && part < LM_PARTS; part++) {
            lm_tensor_name name = lm_projection_tensor_name(p->projection, lm_part_names[part]);
            if (!p->projection->parts[part] && lm_h5_has_array(&source->unit_file, name.text))
                return lm_refuse(err,
                                 "%s: %s is no part of the layers that config.json describes; restore the checkpoint's "
                                 "own config.json",
                                 source->unit_file.path, name.text);
        }
    return LM_OK;
}

static lm_status open_unit(lm_model_source *source, int unit, lm_error *err) {
    if (source->unit_file.id > 0 && source->unit == unit) return LM_OK;
    lm_h5_close(&source->unit_file);
    source->unit = unit;
    LM_TRY(lm_checkpoint_open_file(&source->unit_file, source->folder.text, LM_CHECKPOINT_WEIGHTS, unit, err));
    return refuse_other_parts(source, err);
}

lm_status lm_model_source_read(lm_model_source *source, float *values, const lm_parameter *parameter, lm_error *err) {
    if (!source->is_checkpoint)
        return lm_safetensors_read(&source->safetensors, values, lm_parameter_safetensor(parameter), err);
    LM_TRY(open_unit(source, parameter->place.unit, err));
    return lm_h5_get_checked(&source->unit_file, parameter->name, lm_parameter_shape(parameter), values, err);
}

static lm_status read_integers(lm_model_source *source, int64_t *values, const char *name, int64_t count, int unit,
                               lm_error *err) {
    if (!source->is_checkpoint)
        return lm_safetensors_read_integers(&source->safetensors, values, (lm_safetensor){name, 1, {count}}, err);
    LM_TRY(open_unit(source, unit, err));
    return lm_h5_get_checked(&source->unit_file, name, (lm_h5_shape){LM_I64, 1, {count}}, values, err);
}

lm_status lm_model_source_read_support(lm_model_source *source, int32_t *places, const lm_parameter *values,
                                       lm_error *err) {
    lm_tensor_name name = lm_projection_tensor_name(values->projection, LM_SUPPORT_NAME);
    int64_t count = values->place.region.cols, size = values->projection->outputs * values->projection->inputs;
    int64_t *stored = lm_alloc(count, sizeof *stored);
    lm_status status = read_integers(source, stored, name.text, count, values->place.unit, err);
    for (int64_t i = 0; i < count && !status; i++) {
        if (stored[i] <= (i > 0 ? stored[i - 1] : -1) || stored[i] >= size)
            status = lm_refuse(err,
                               "%s: %s: entry %" PRId64 " is %" PRId64 "; save distinct places from 0 to %" PRId64
                               ", in rising order",
                               source->is_checkpoint ? source->unit_file.path : source->safetensors.file.path,
                               name.text, i, stored[i], size - 1);
        places[i] = (int32_t)stored[i];
    }
    free(stored);
    return status;
}

void lm_model_source_close(lm_model_source *source) {
    lm_h5_close(&source->unit_file);
    lm_safetensors_close(&source->safetensors);
    lm_tokenizer_files_free(&source->tokenizer);
    lm_parameters_free(&source->parameters);
    *source = (lm_model_source){0};
}

void lm_model_source_compare_tokenizer(const lm_model_source *source, const lm_tokenizer_files *tokenizer,
                                       const char *data_path) {
    if (lm_tokenizers_differ(&source->tokenizer, tokenizer))
        lm_log("warning: %s was made with another tokenizer than the one in %s; check that their ids agree", data_path,
               source->folder.text);
}
