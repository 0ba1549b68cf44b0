#include "convert/export.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/model/source.h"

/* In the order of publication: config.json is what makes a folder a model. */
static const char *const file_names[] = {"model.safetensors", "tokenizer.json", "tokenizer_config.json",
                                         "generation_config.json", "config.json"};

/* Dense, and with none of our own keys. */
static lm_model_config stock_config(const lm_model_source *source) {
    lm_model_config config = source->config;
    config.layers = (lm_layers){0};
    config.dropout = 0;
    config.residual_initializer_range = config.initializer_range;
    return config;
}

/* One tensor at a time, so memory stays at the largest one. */
static lm_status write_weights(const char *path, lm_model_source *source, lm_dtype dtype, lm_error *err) {
    lm_model_config config = stock_config(source);
    lm_parameters parameters;
    lm_parameters_lay_out(&parameters, &config, 1);
    lm_safetensor *tensors = lm_alloc(parameters.count, sizeof *tensors);
    float *values = lm_alloc(parameters.largest, sizeof *values);
    for (int i = 0; i < parameters.count; i++)
        tensors[i] = lm_parameter_safetensor(&parameters.list[i]);

    lm_output out;
    lm_status status = lm_output_open(&out, path, err);
    if (!status) status = lm_safetensors_begin(&out, tensors, parameters.count, dtype, err);
    for (int i = 0; i < parameters.count && !status; i++) {
        status = lm_model_source_read_merged(source, values, &parameters.list[i], err);
        if (status) break;
        status = lm_safetensors_append(&out, values, tensors[i], dtype, err);
        if (status == LM_BAD_INPUT) lm_error_set(err, "%s: %s", source->folder.text, err->message);
    }
    if (!status) status = lm_output_publish(&out, err);
    lm_output_close(&out);
    free(values);
    free(tensors);
    lm_parameters_free(&parameters);
    return status;
}

static lm_status write_generation_config(const char *path, const lm_model_config *config, lm_error *err) {
    json_t *file = json_object();
    if (config->bos_token_id >= 0) json_object_set_new(file, "bos_token_id", json_integer(config->bos_token_id));
    if (config->eos_token_id >= 0) json_object_set_new(file, "eos_token_id", json_integer(config->eos_token_id));
    if (config->pad_token_id >= 0) json_object_set_new(file, "pad_token_id", json_integer(config->pad_token_id));
    lm_status status = lm_json_save(path, file, err);
    json_decref(file);
    return status;
}

static lm_status write_folder(const char *folder, lm_model_source *source, lm_dtype dtype, lm_error *err) {
    lm_model_config config = stock_config(source);
    LM_TRY(lm_make_folders(folder, err));
    LM_TRY(write_weights(lm_path_join(folder, "model.safetensors").text, source, dtype, err));
    if (source->tokenizer.json) LM_TRY(lm_tokenizer_files_save(&source->tokenizer, folder, err));
    LM_TRY(write_generation_config(lm_path_join(folder, "generation_config.json").text, &config, err));
    return lm_model_config_save(&config, lm_path_join(folder, "config.json").text, lm_float_dtype_names[dtype], err);
}

/* The old config goes first, so that a kill half-way leaves no mixture of two models that would load. */
static lm_status move_files(const char *output, const char *draft, lm_error *err) {
    remove(lm_path_join(output, "config.json").text);
    for (int i = 0; i < LM_COUNT_OF(file_names); i++) {
        lm_path from = lm_path_join(draft, file_names[i]), to = lm_path_join(output, file_names[i]);
        if (lm_path_exists(from.text))
            LM_TRY(lm_publish(from.text, to.text, err));
        else if (lm_path_exists(to.text))
            lm_log("warning: %s is not from this model; remove it unless it fits", to.text);
    }
    return LM_OK;
}

static lm_status add_tokenizer(lm_model_source *source, const char *path, lm_error *err) {
    lm_tokenizer_files own = source->tokenizer;
    source->tokenizer = (lm_tokenizer_files){0};
    lm_status status = lm_tokenizer_files_load(&source->tokenizer, path, NULL, err);
    if (!status && lm_tokenizers_differ(&own, &source->tokenizer))
        status = lm_refuse(err, "%s: is not the tokenizer that %s was trained with; leave --tokenizer_path out", path,
                           source->folder.text);
    if (!status && source->tokenizer.vocab_size > source->config.vocab_size)
        lm_log("warning: %s has more ids than the model's vocab_size; check that it is the right one", path);
    lm_tokenizer_files_free(&own);
    return status;
}

static lm_status export_source(const char *output, lm_model_source *source, const lm_export_options *options,
                               lm_error *err) {
    if (lm_same_file(output, source->folder.text) || lm_checkpoint_has(output, LM_CHECKPOINT_WEIGHTS))
        return lm_refuse(err, "%s: is the input or a checkpoint, which the export would overwrite; name another folder",
                         output);
    bool exists = lm_is_folder(output);
    if (!exists && lm_path_exists(output)) return lm_refuse(err, "%s: is a file; name a folder", output);
    if (options->tokenizer_path) LM_TRY(add_tokenizer(source, options->tokenizer_path, err));
    if (options->tokenizer_path || source->config.eos_token_id < 0)
        lm_model_config_use_tokenizer(&source->config, &source->tokenizer);

    lm_path draft = lm_temporary_path(exists ? lm_path_join(output, "export").text : output);
    lm_status status = write_folder(draft.text, source, (lm_dtype)options->dtype, err);
    if (!status) status = exists ? move_files(output, draft.text, err) : lm_publish(draft.text, output, err);
    lm_remove_tree(draft.text);
    if (!status)
        lm_log("exported %s to %s in %s, %s", source->folder.text, output, lm_float_dtype_names[options->dtype],
               source->tokenizer.json ? "with its tokenizer" : "with no tokenizer (--tokenizer_path adds one)");
    return status;
}

lm_status lm_export(const char *output, const char *input, const lm_export_options *options, lm_error *err) {
    lm_model_source source;
    lm_path folder;
    LM_TRY(lm_model_source_find(&folder, input, LM_CHECKPOINT_WEIGHTS, lm_lone_reader, err));
    lm_status status = lm_model_source_open(&source, folder.text, err);
    if (!status) status = export_source(output, &source, options, err);
    lm_model_source_close(&source);
    return status;
}
