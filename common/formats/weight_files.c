#include "common/formats/weight_files.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/formats/file_hash.h"

/* These come from DDP, torch.compile, FSDP, activation checkpointing, and ReLoRA and SLTrain. */
static const char *const wrappers[] = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module",
                                       "wrapped_model"};

static const char *const argonne_words[][2] = {{"blocks", "layers"},
                                               {"attn", "self_attn"},
                                               {"input_norm", "input_layernorm"},
                                               {"post_norm", "post_attention_layernorm"}};

/* This returns NULL for a word that the usual name lacks. */
static const char *usual_word(const char *word, const char *name_so_far) {
    for (int i = 0; i < LM_COUNT_OF(wrappers); i++)
        if (strcmp(word, wrappers[i]) == 0) return NULL;
    for (int i = 0; i < LM_COUNT_OF(argonne_words); i++)
        if (strcmp(word, argonne_words[i][0]) == 0) return argonne_words[i][1];
    bool in_factor = lm_ends_with(name_so_far, ".lora_A") || lm_ends_with(name_so_far, ".lora_B");
    return in_factor && strcmp(word, "weight") == 0 ? NULL : word;
}

static lm_path usual_name(const char *stored) {
    lm_path words = lm_path_of("%s", stored), name = {0};
    char *rest;
    for (char *word = strtok_r(words.text, ".", &rest); word; word = strtok_r(NULL, ".", &rest)) {
        const char *usual = usual_word(word, name.text);
        if (!usual) continue;
        bool lacks_top = !name.text[0] && strcmp(usual, "model") != 0 && strcmp(usual, "lm_head") != 0;
        name = lm_path_of("%s%s%s", name.text, name.text[0] ? "." : lacks_top ? "model." : "", usual);
    }
    return name;
}

static lm_status open_part(lm_weight_files *files, const char *part, lm_error *err) {
    lm_path path = lm_path_join(lm_path_folder(files->path.text).text, part);
    if (files->part.header && strcmp(files->part.file.path, path.text) == 0) return LM_OK;
    lm_safetensors_close(&files->part);
    if (!lm_input_may_exist(path.text))
        return lm_refuse(err, "%s: this part of the weights is missing; copy or download it", path.text);
    return lm_safetensors_open(&files->part, path.text, err);
}

static lm_status add_part(lm_weight_files *files, const char *part, lm_error *err) {
    LM_TRY(open_part(files, part, err));
    const char *stored, *path = files->part.file.path;
    json_t *entry;
    json_object_foreach(files->part.header, stored, entry) {
        if (strlen(stored) > LM_MAX_STORED_NAME || json_object_size(files->tensors) == LM_MAX_STORED_TENSORS)
            return lm_refuse(err, "%s: %.60s: a model may have %d tensors, with names of %d bytes; use a stock model",
                             path, stored, LM_MAX_STORED_TENSORS, LM_MAX_STORED_NAME);
        lm_path name = usual_name(stored);
        const json_t *earlier = json_object_get(files->tensors, name.text);
        if (earlier)
            return lm_refuse(err, "%s: %s is also in %s, as %s; keep one of them", path, stored,
                             json_string_value(json_object_get(earlier, "part")),
                             json_string_value(json_object_get(earlier, "name")));
        lm_dtype type = lm_safetensors_narrow_type(&files->part, stored);
        files->narrow_type = json_object_size(files->tensors) == 0 || type == files->narrow_type ? type : LM_F32;
        json_object_set_new(files->tensors, name.text,
                            json_pack("{s:s, s:s, s:I}", "part", part, "name", stored, "first_dim",
                                      (json_int_t)lm_safetensors_first_dim(&files->part, stored)));
    }
    return LM_OK;
}

/* `added` has the parts whose tensors are known. */
static lm_status follow_entry(lm_weight_files *files, json_t *added, const char *stored, const char *part,
                              lm_error *err) {
    if (!part || !part[0] || strchr(part, '/') || strlen(stored) > LM_MAX_STORED_NAME)
        return lm_refuse(err, "%s: weight_map: %.200s does not name a tensor and a file beside it; copy it again",
                         files->path.text, stored);
    if (!json_object_get(added, part)) LM_TRY(add_part(files, part, err));
    json_object_set_new(added, part, json_true());
    const json_t *found = json_object_get(json_object_get(files->tensors, usual_name(stored).text), "part");
    if (found && strcmp(json_string_value(found), part) == 0) return LM_OK;
    return lm_refuse(err, "%s: puts %s in %s, which lacks it; copy the index and its parts from one place",
                     files->path.text, stored, part);
}

static lm_status add_indexed_parts(lm_weight_files *files, lm_error *err) {
    json_t *index, *part;
    LM_TRY(lm_json_load(&index, files->path.text, JSON_REJECT_DUPLICATES | JSON_DECODE_INT_AS_REAL, err));
    json_t *map = json_object_get(index, "weight_map"), *added = json_object();
    lm_status status = LM_OK;
    if (json_object_size(map) == 0) status = lm_refuse(err, "%s: has no weight_map; copy it again", files->path.text);
    const char *stored;
    json_object_foreach(map, stored, part) {
        if (!status) status = follow_entry(files, added, stored, json_string_value(part), err);
    }
    json_decref(added);
    json_decref(index);
    return status;
}

bool lm_weight_files_exist(const char *folder) {
    return lm_path_exists(lm_path_join(folder, LM_WEIGHTS_FILE).text) ||
           lm_path_exists(lm_path_join(folder, LM_WEIGHTS_INDEX).text);
}

/* Where both are there, transformers also takes the one file. */
lm_status lm_weight_files_open(lm_weight_files *files, const char *folder, lm_error *err) {
    *files = (lm_weight_files){.path = lm_path_join(folder, LM_WEIGHTS_FILE), .tensors = json_object()};
    if (lm_input_may_exist(files->path.text)) return add_part(files, LM_WEIGHTS_FILE, err);
    files->path = lm_path_join(folder, LM_WEIGHTS_INDEX);
    return add_indexed_parts(files, err);
}

void lm_weight_files_close(lm_weight_files *files) {
    lm_safetensors_close(&files->part);
    json_decref(files->tensors);
    *files = (lm_weight_files){0};
}

lm_status lm_weight_files_hash(uint64_t *hash, lm_weight_files *files, lm_error *err) {
    json_t *hashed = json_object(), *facts;
    const char *name;
    lm_status status = LM_OK;
    *hash = 0;
    json_object_foreach(files->tensors, name, facts) {
        const char *part = json_string_value(json_object_get(facts, "part"));
        if (status || json_object_get(hashed, part)) continue;
        json_object_set_new(hashed, part, json_true());
        uint64_t checksum = 0;
        status = open_part(files, part, err);
        if (!status) status = lm_file_checksum(&checksum, &files->part.file, 0, files->part.file.bytes, err);
        *hash += checksum;
    }
    json_decref(hashed);
    return status;
}

static const json_t *fact_of(const lm_weight_files *files, const char *name, const char *key) {
    return json_object_get(json_object_get(files->tensors, name), key);
}

const char *lm_weight_files_stored_name(const lm_weight_files *files, const char *name) {
    return json_string_value(fact_of(files, name, "name"));
}

int64_t lm_weight_files_first_dim(const lm_weight_files *files, const char *name) {
    return json_integer_value(fact_of(files, name, "first_dim"));
}

/* This opens the tensor's part, and gives the tensor the name that it has there. */
static lm_status find(lm_weight_files *files, lm_safetensor *tensor, lm_error *err) {
    const char *part = json_string_value(fact_of(files, tensor->name, "part"));
    if (!part)
        return lm_refuse(err, "%s: has no tensor %s; use the weights' own config.json", files->path.text, tensor->name);
    tensor->name = lm_weight_files_stored_name(files, tensor->name);
    return open_part(files, part, err);
}

lm_status lm_weight_files_check(lm_weight_files *files, lm_safetensor tensor, lm_error *err) {
    LM_TRY(find(files, &tensor, err));
    return lm_safetensors_check(&files->part, tensor, err);
}

lm_status lm_weight_files_read(lm_weight_files *files, float *values, lm_safetensor tensor, lm_error *err) {
    LM_TRY(find(files, &tensor, err));
    return lm_safetensors_read(&files->part, values, tensor, err);
}

lm_status lm_weight_files_read_integers(lm_weight_files *files, int64_t *values, lm_safetensor tensor, lm_error *err) {
    LM_TRY(find(files, &tensor, err));
    return lm_safetensors_read_integers(&files->part, values, tensor, err);
}
