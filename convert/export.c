#include "convert/export.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/spelling.h"
#include "common/model/config/families.h"
#include "convert/card.h"
#include "convert/ownership.h"

typedef struct {
    lm_average *inputs;
    const lm_parameters *dense;
    lm_safetensor *tensors; /* [dense->count] */
    lm_dtype dtype;
    int64_t max_part_bytes;
    float *values; /* It can take the largest tensor. */
} writer;

static lm_path name_of(const lm_average *inputs) {
    return inputs->count == 1 ? inputs->list->folder : lm_path_of("the mean of %d checkpoints", inputs->count);
}

static int64_t bytes_of(const writer *w, int index) {
    lm_region shape = w->dense->list[index].region;
    return shape.rows * shape.cols * lm_dtype_bytes(w->dtype);
}

static int end_of_part(const writer *w, int first) {
    int end = first + 1;
    for (int64_t bytes = bytes_of(w, first); end < w->dense->count; end++) {
        bytes += bytes_of(w, end);
        if (bytes > w->max_part_bytes) break;
    }
    return end;
}

/* A model with biases only in q, k and v that is exported as a LLaMA gets a bias in o_proj, which is 0. */
static lm_status read_values(const writer *w, const lm_parameter *parameter, lm_error *err) {
    if (w->inputs->list->config.output_bias || !lm_ends_with(parameter->name, "o_proj.bias"))
        return lm_average_read(w->inputs, w->values, parameter, w->dtype, err);
    memset(w->values, 0, (size_t)parameter->region.cols * sizeof *w->values);
    return LM_OK;
}

static lm_status write_part(const writer *w, const char *path, int first, int end, lm_error *err) {
    lm_output out;
    lm_status status = lm_output_open(&out, path, err);
    if (!status) status = lm_safetensors_begin(&out, w->tensors + first, end - first, w->dtype, NULL, err);
    for (int i = first; i < end && !status; i++) {
        status = read_values(w, &w->dense->list[i], err);
        if (status) break;
        status = lm_safetensors_append(&out, w->values, w->tensors[i], w->dtype, err);
        if (status == LM_BAD_INPUT) lm_error_set(err, "%s: %s", name_of(w->inputs).text, err->message);
    }
    if (!status) status = lm_output_publish(&out, err);
    lm_output_close(&out);
    return status;
}

static lm_status write_parts(const writer *w, const char *folder, lm_error *err) {
    int parts = 0, count = w->dense->count;
    for (int first = 0; first < count; first = end_of_part(w, first))
        parts++;
    if (parts == 1) return write_part(w, lm_path_join(folder, LM_WEIGHTS_FILE).text, 0, count, err);

    json_int_t values = w->dense->values;
    json_t *map = json_object(), *index = json_pack("{s:{s:I, s:I}, s:o}", "metadata", "total_parameters", values,
                                                    "total_size", values * lm_dtype_bytes(w->dtype), "weight_map", map);
    lm_status status = LM_OK;
    for (int part = 1, next = 0; part <= parts && !status; part++) {
        lm_path name = lm_path_of("model-%05d-of-%05d.safetensors", part, parts);
        int end = end_of_part(w, next);
        status = write_part(w, lm_path_join(folder, name.text).text, next, end, err);
        for (; next < end; next++)
            json_object_set_new(map, w->tensors[next].name, json_string(name.text));
    }
    if (!status) status = lm_json_save(lm_path_join(folder, LM_WEIGHTS_INDEX).text, index, err);
    json_decref(index);
    return status;
}

/* This writes the `dense` parameters, merged, with one of them in memory at a time: as model.safetensors, or as
 * numbered parts with an index. A part has up to `max_part_bytes` of tensors, or one tensor that is larger. */
static lm_status write_weights(const char *folder, lm_average *inputs, const lm_parameters *dense, lm_dtype dtype,
                               int64_t max_part_bytes, lm_error *err) {
    writer w = {inputs, dense,          lm_alloc(dense->count, sizeof *w.tensors),
                dtype,  max_part_bytes, lm_alloc(dense->largest, sizeof *w.values)};
    for (int i = 0; i < dense->count; i++)
        w.tensors[i] = lm_parameter_safetensor(&dense->list[i]);
    lm_status status = write_parts(&w, folder, err);
    free(w.values);
    free(w.tensors);
    return status;
}

/* The stock config is dense, and has none of our own keys. */
static lm_model_config stock_config(const lm_model_source *source) {
    lm_model_config config = source->config;
    config.linear = (lm_linear_config){0};
    config.dropout = 0;
    config.residual_initializer_range = config.initializer_range;
    return config;
}

/* This avoids a family on which transformers 5 forces Qwen's tokenizer. A LLaMA with attention_bias, whose o_proj has a
 * bias of 0, is the same function up to the length of any sliding window. */
static void become_llama(lm_model_config *config) {
    lm_log("the tokenizer is not Qwen's, so this %s model is exported as an equal LLaMA%s",
           lm_family_of(config)->model_type, config->sliding_window > 0 ? ", for texts up to its sliding_window" : "");
    if (config->sliding_window > 0)
        config->max_position_embeddings = lm_min(config->max_position_embeddings, config->sliding_window);
    config->sliding_window = config->max_window_layers = 0;
    config->family = LM_FAMILY_LLAMA;
    config->output_bias = true;
}

/* Without do_sample, transformers warns of the settings that only sampling uses. */
static lm_status keep_generation_settings(json_t *file, const char *path, lm_error *err) {
    static const char *const always[] = {"max_length", "max_new_tokens", "repetition_penalty", "no_repeat_ngram_size"};
    static const char *const sampling[] = {"do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"};
    if (!lm_input_may_exist(path)) return LM_OK;
    json_t *own;
    LM_TRY(lm_json_load(&own, path, 0, err));
    for (int i = 0; i < LM_COUNT_OF(always); i++)
        if (json_object_get(own, always[i])) json_object_set(file, always[i], json_object_get(own, always[i]));
    for (int i = 0; i < LM_COUNT_OF(sampling) && json_is_true(json_object_get(own, "do_sample")); i++)
        if (json_object_get(own, sampling[i])) json_object_set(file, sampling[i], json_object_get(own, sampling[i]));
    json_decref(own);
    return LM_OK;
}

/* With no pad id, generate() would take the end id too, but with a warning. */
static lm_status write_generation_config(const char *folder, const lm_model_source *source, lm_error *err) {
    const lm_model_config *config = &source->config;
    int64_t pad = config->pad_token_id >= 0 ? config->pad_token_id : config->eos_token_id;
    json_t *file = json_object();
    if (config->bos_token_id >= 0) json_object_set_new(file, "bos_token_id", json_integer(config->bos_token_id));
    if (config->eos_token_id >= 0) json_object_set_new(file, "eos_token_id", lm_model_config_eos_json(config));
    if (pad >= 0) json_object_set_new(file, "pad_token_id", json_integer(pad));
    lm_status status = keep_generation_settings(file, lm_path_join(source->folder.text, LM_GENERATION_FILE).text, err);
    if (!status) status = lm_json_save(lm_path_join(folder, LM_GENERATION_FILE).text, file, err);
    json_decref(file);
    return status;
}

static lm_status write_folder(const char *folder, lm_average *inputs, const lm_export_options *options, lm_error *err) {
    const lm_model_source *source = inputs->list;
    lm_dtype dtype = (lm_dtype)options->dtype;
    lm_model_config config = stock_config(source);
    lm_model dense;
    LM_TRY(lm_make_folders(folder, err));
    bool fits_qwen2;
    LM_TRY(lm_tokenizer_files_export(&source->tokenizer, folder, &fits_qwen2, err));
    if (lm_family_of(&config)->forces_qwen_tokenizer && !fits_qwen2) become_llama(&config);
    lm_model_declare(&dense, &config, NULL, LM_F32);
    lm_status status = lm_card_write(folder, inputs, lm_model_class_name(&config), dense.parameters.values, dtype, err);
    if (!status) status = write_weights(folder, inputs, &dense.parameters, dtype, options->max_shard_size, err);
    lm_model_free(&dense);
    LM_TRY(status);
    LM_TRY(write_generation_config(folder, source, err));
    return lm_model_config_save(&config, lm_path_join(folder, LM_CONFIG_FILE).text, lm_float_dtype_names[dtype], err);
}

static const char READ_BY_TRANSFORMERS[] =
    "tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json chat_template.jinja";

/* `name` is a file that the output had. An earlier model.safetensors would be loaded in place of new parts. */
static lm_status clear_name(const char *output, const char *draft, const char *name, lm_error *err) {
    lm_path path = lm_path_join(output, name);
    if (lm_path_exists(lm_path_join(draft, name).text)) return LM_OK;
    if (lm_is_weights_name(name) && remove(path.text) != 0) return lm_write_failure(path.text, err);
    if (lm_is_listed(READ_BY_TRANSFORMERS, name))
        lm_log("warning: %s is not from this model; remove it unless it fits", path.text);
    return LM_OK;
}

static lm_status move_file(const char *output, const char *draft, const char *name, lm_error *err) {
    lm_path to = lm_path_join(output, name);
    if (strcmp(name, LM_CARD_FILE) != 0 || !lm_path_exists(to.text) || lm_card_is_untouched(to.text))
        return lm_publish(lm_path_join(draft, name).text, to.text, err);
    lm_log("%s was written or edited by hand, and stays; move it away to get a new model card", to.text);
    return LM_OK;
}

/* config.json is what makes a folder a model. The old one goes first and the new one comes last, so that a kill
 * half-way leaves no mixture of two models that would load. */
static lm_status move_files(const char *output, const char *draft, lm_error *err) {
    lm_path_list earlier, drafted;
    if (!lm_list_folder(&earlier, output, "*")) return lm_write_failure(output, err);
    lm_status status = lm_list_folder(&drafted, draft, "*") ? LM_OK : lm_write_failure(draft, err);
    lm_path config = lm_path_join(output, LM_CONFIG_FILE);
    if (!status && rename(config.text, lm_export_earlier_config(draft).text) != 0 && errno != ENOENT)
        status = lm_write_failure(config.text, err);
    for (int64_t i = 0; i < earlier.count && !status; i++)
        status = clear_name(output, draft, earlier.items[i], err);
    for (int64_t i = 0; i < drafted.count && !status; i++)
        if (strcmp(drafted.items[i], LM_CONFIG_FILE) != 0) status = move_file(output, draft, drafted.items[i], err);
    lm_path_list_free(&earlier);
    lm_path_list_free(&drafted);
    return status ? status : move_file(output, draft, LM_CONFIG_FILE, err);
}

static lm_status add_tokenizer(lm_model_source *source, const char *path, lm_error *err) {
    lm_tokenizer_files named;
    LM_TRY(lm_tokenizer_files_load(&named, path, NULL, err));
    if (!source->tokenizer.json) {
        if (named.vocab_size > source->config.vocab_size)
            lm_log("warning: %s has more ids than the model's vocab_size; check that it is the right one", path);
        source->tokenizer = named;
        return LM_OK;
    }
    bool is_own = lm_tokenizer_describes(&named, &source->tokenizer);
    if (is_own) lm_tokenizer_files_overlay(&source->tokenizer, &named);
    lm_tokenizer_files_free(&named);
    if (is_own) return LM_OK;
    return lm_refuse(err, "%s: is not the tokenizer that %s was trained with; leave --tokenizer_path out", path,
                     source->folder.text);
}

/* Without OUTPUT_DIR, the last input stands in its place. An export there may be replaced only if the inputs are
 * checkpoints, since among other exports it is likely to be one more input. */
static lm_status check_not_an_input(const char *output, const lm_average *inputs, lm_error *err) {
    int64_t step = -1;
    if (lm_is_folder(output)) LM_TRY(lm_save_dir_newest_step(&step, output, err));
    const char *content = step >= 0 ? "checkpoints" : lm_checkpoint_is_recognised(output) ? "a checkpoint" : NULL;
    for (int i = 0; i < inputs->count && !content; i++)
        if (!inputs->list[i].is_checkpoint && lm_weight_files_exist(output)) content = "a model";
    if (!content) return LM_OK;
    return lm_refuse(err, "%s: holds %s, but the last folder is OUTPUT_DIR; add a new folder for the mean", output,
                     content);
}

static lm_status export_inputs(const char *output, lm_average *inputs, const lm_export_options *options,
                               lm_error *err) {
    lm_model_source *source = inputs->list;
    if (!lm_path_exists(output)) LM_TRY(lm_check_file_system(output, errno, err));
    if (options->average) LM_TRY(check_not_an_input(output, inputs, err));
    if (lm_same_file(output, source->folder.text) || lm_checkpoint_has(output, LM_CHECKPOINT_WEIGHTS))
        return lm_refuse(err, "%s: is the input or a checkpoint, which the export would overwrite; name another folder",
                         output);
    bool exists = lm_is_folder(output);
    if (!exists && lm_path_exists(output)) return lm_refuse(err, "%s: is a file; name a folder", output);
    if (options->tokenizer_path) LM_TRY(add_tokenizer(source, options->tokenizer_path, err));
    if (options->tokenizer_path || source->config.eos_token_id < 0)
        lm_model_config_use_tokenizer(&source->config, &source->tokenizer);
    if (exists) LM_TRY(lm_export_check_replaceable(output, source->tokenizer.json != NULL, err));

    lm_path stem = exists ? lm_export_draft_stem(output) : lm_path_of("%s", output),
            draft = lm_temporary_path(stem.text);
    lm_status status = write_folder(draft.text, inputs, options, err);
    if (!status) status = lm_export_list_files(draft.text, err);
    if (!status && exists) {
        LM_TRY(move_files(output, draft.text, err)); /* After a failure, the draft proves the files that have moved. */
        lm_remove_temporaries(stem.text);
    }
    if (!status && !exists) status = lm_publish(draft.text, output, err);
    lm_remove_tree(draft.text);
    if (!status)
        lm_log("exported %s to %s in %s, %s", name_of(inputs).text, output, lm_float_dtype_names[options->dtype],
               source->tokenizer.json ? "with its tokenizer" : "with no tokenizer (--tokenizer_path adds one)");
    return status;
}

lm_status lm_export(const char *output, const char *const *paths, int count, const lm_export_options *options,
                    lm_error *err) {
    lm_average inputs;
    lm_status status = lm_average_open(&inputs, paths, count, err);
    if (!status) status = export_inputs(output, &inputs, options, err);
    lm_average_close(&inputs);
    return status;
}
