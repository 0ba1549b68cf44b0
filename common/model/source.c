#include "common/model/source.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/model/importing.h"

/* The reference trainers also call their folders model_<step>. */
static bool is_another_trainers(const char *folder) {
    return !lm_checkpoint_has(folder, LM_CHECKPOINT_WEIGHTS) &&
           (lm_weight_files_exist(folder) || lm_path_exists(lm_path_join(folder, "pytorch_model.bin").text));
}

lm_status lm_model_source_find(lm_path *folder, const char *path, lm_checkpoint_part needs, lm_readers readers,
                               lm_error *err) {
    /* Checkpoints come first, since an export that lies beside them may be older. */
    lm_status status = lm_save_dir_find(folder, path, needs, readers, err);
    if (status && folder->text[0] && is_another_trainers(folder->text))
        lm_error_set(err, "%s: holds another trainer's checkpoints; name one of them, such as %s", path, folder->text);
    LM_TRY(status);
    if (folder->text[0]) return LM_OK;
    *folder = lm_path_of("%s", path);
    bool is_model = lm_checkpoint_has(path, LM_CHECKPOINT_WEIGHTS) || lm_weight_files_exist(path);
    LM_TRY(readers.agree(readers.comm, is_model ? LM_OK : lm_import_refuse(path, err), err));
    struct {
        bool is_checkpoint;
        lm_checkpoint_part needs;
    } seen = {lm_checkpoint_has_state(path) && lm_checkpoint_has(path, LM_CHECKPOINT_WEIGHTS),
              lm_checkpoint_has(path, needs) ? needs : LM_CHECKPOINT_WEIGHTS};
    readers.broadcast(readers.comm, &seen, sizeof seen, 0);
    return seen.is_checkpoint ? lm_checkpoint_verify(path, seen.needs, readers, err) : LM_OK;
}

lm_status lm_model_source_open(lm_model_source *source, const char *folder, lm_error *err) {
    *source = (lm_model_source){.folder = lm_path_of("%s", folder)};
    source->is_checkpoint = lm_checkpoint_has(folder, LM_CHECKPOINT_WEIGHTS);
    LM_TRY(lm_model_config_load(&source->config, lm_path_join(folder, LM_CONFIG_FILE).text, err));
    lm_path generation = lm_path_join(folder, LM_GENERATION_FILE);
    if (lm_input_may_exist(generation.text))
        LM_TRY(lm_model_config_add_generation(&source->config, generation.text, err));
    if (lm_input_may_exist(lm_path_join(folder, "tokenizer.json").text))
        LM_TRY(lm_tokenizer_files_load(&source->tokenizer, folder, NULL, err));
    lm_parameters_lay_out(&source->parameters, &source->config, 1);
    return source->is_checkpoint ? LM_OK : lm_import_weights(source, err);
}

lm_status lm_model_source_hash(uint64_t *hash, lm_model_source *source, lm_error *err) {
    if (!source->is_checkpoint) return lm_weight_files_hash(hash, &source->weights, err);
    return lm_checkpoint_weights_hash(hash, source->folder.text, source->parameters.unit_count, err);
}

bool lm_model_source_has_layers(const lm_model_source *source, const lm_linear_config *layers) {
    const lm_linear_config *own = &source->config.linear;
    if (own->form != layers->form) return false;
    if (own->form == LM_LAYERS_DENSE) return true;
    if (own->train_scaling != layers->train_scaling) return false;
    if (!own->train_scaling && !isnan(own->scale) && (float)own->scale != (float)layers->scale) return false;

    lm_model_config config = source->config;
    lm_parameters wanted;
    bool same = true;
    config.linear = *layers;
    lm_parameters_lay_out(&wanted, &config, 1);
    for (int i = 0; i < wanted.count; i++) {
        lm_region a = wanted.list[i].slice.region, b = source->parameters.list[i].slice.region;
        same &= a.rows == b.rows && a.cols == b.cols;
    }
    lm_parameters_free(&wanted);
    return same;
}

lm_safetensor lm_parameter_safetensor(const lm_parameter *parameter) {
    lm_h5_shape shape = lm_parameter_shape(parameter);
    return (lm_safetensor){parameter->name, shape.ndim, {shape.dims[0], shape.dims[1]}};
}

/* A checkpoint whose config.json has lost its layers would otherwise load as another function. */
static lm_status refuse_other_parts(lm_model_source *source, lm_error *err) {
    const lm_unit *unit = &source->parameters.units[source->unit];
    for (const lm_parameter *p = unit->first; p < unit->end; p++)
        for (lm_part_kind part = 0; p->linear && part < LM_PARTS; part++) {
            lm_tensor_name name = lm_linear_tensor_name(p->linear, lm_part_names[part]);
            if (!p->linear->parts[part] && lm_h5_has_array(&source->unit_file, name.text))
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
        return lm_weight_files_read(&source->weights, values, lm_parameter_safetensor(parameter), err);
    LM_TRY(open_unit(source, parameter->slice.unit, err));
    return lm_h5_get_checked(&source->unit_file, parameter->name, lm_parameter_shape(parameter), values, err);
}

static lm_status read_integers(lm_model_source *source, int64_t *values, const char *name, int64_t count, int unit,
                               lm_error *err) {
    if (!source->is_checkpoint)
        return lm_weight_files_read_integers(&source->weights, values, (lm_safetensor){name, 1, {count}}, err);
    LM_TRY(open_unit(source, unit, err));
    return lm_h5_get_checked(&source->unit_file, name, (lm_h5_shape){LM_I64, 1, {count}}, values, err);
}

lm_status lm_model_source_read_support(lm_model_source *source, int32_t *places, const lm_parameter *values,
                                       lm_error *err) {
    lm_tensor_name name = lm_linear_tensor_name(values->linear, LM_SUPPORT_NAME);
    int64_t count = values->slice.region.cols, size = values->linear->outputs * values->linear->inputs;
    int64_t *stored = lm_alloc(count, sizeof *stored);
    lm_status status = read_integers(source, stored, name.text, count, values->slice.unit, err);
    for (int64_t i = 0; i < count && !status; i++) {
        if (stored[i] <= (i > 0 ? stored[i - 1] : -1) || stored[i] >= size)
            status = lm_refuse(err,
                               "%s: %s: entry %" PRId64 " is %" PRId64 "; save distinct places from 0 to %" PRId64
                               ", in rising order",
                               source->is_checkpoint ? source->unit_file.path : source->weights.path.text, name.text, i,
                               stored[i], size - 1);
        places[i] = (int32_t)stored[i];
    }
    free(stored);
    return status;
}

void lm_model_source_close(lm_model_source *source) {
    lm_h5_close(&source->unit_file);
    lm_weight_files_close(&source->weights);
    lm_tokenizer_files_free(&source->tokenizer);
    lm_parameters_free(&source->parameters);
    *source = (lm_model_source){0};
}

void lm_model_source_compare_tokenizer(const lm_model_source *source, const lm_tokenizer_files *tokenizer,
                                       const char *data_path) {
    if (!lm_tokenizer_encodes_like(&source->tokenizer, tokenizer))
        lm_log("warning: %s was made with another tokenizer than the one in %s; check that their ids agree", data_path,
               source->folder.text);
}
