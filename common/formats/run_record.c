#include "common/formats/run_record.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/files.h"
#include "common/base/memory.h"
#include "common/base/paths.h"
#include "common/base/spelling.h"
#include "common/formats/checkpoint.h"

static const char INCIDENTAL[] =
    "seed save_dir init_from continue_from reset_schedule data_path val_data_path val_set allow_val_overlap "
    "tokenizer_path save_every checkpoint_interval background_save keep_checkpoints keep_only_last_model claim_timeout "
    "wall_time "
    "stop_after max_bad_updates max_lr_after_reset eval_every eval_max_tokens eval_at_begining watchdog_timeout "
    "watchdog_slow_timeout log_tensors_every log_spectra_every save_gradients_every wandb_project_name entity "
    "model_name name tags prompt max_new_tokens temperature top_k top_p refresh_memory " LM_DEFAULTS_VERSION_KEY;

bool lm_option_is_incidental(const char *name) {
    return lm_is_listed(INCIDENTAL, name);
}

/* The values of `extension`, which may be NULL, stand in for the file's. */
static bool has_settings(const json_t *file, const json_t *extension, json_t *shaping) {
    const json_t *options = json_object_get(file, "options");
    const char *name;
    json_t *value;
    json_object_foreach(shaping, name, value) {
        const json_t *saved = json_object_get(extension, name);
        if (!saved) saved = json_object_get(strcmp(name, LM_DATA_HASH_KEY) == 0 ? file : options, name);
        if (saved && !lm_json_same_value(saved, value)) return false;
    }
    return options != NULL;
}

/* A checkpoint from before an extension has the length that the run had then. */
static bool is_same_run(const json_t *file, json_t *shaping) {
    json_t *extension;
    size_t index;
    json_array_foreach(json_object_get(file, LM_EXTENSIONS_KEY), index, extension) {
        if (has_settings(file, extension, shaping)) return true;
    }
    return has_settings(file, NULL, shaping);
}

lm_status lm_run_record_of_checkpoint(json_t **settings, const char *checkpoint, json_t *shaping, lm_error *err) {
    json_t *file;
    lm_status status = lm_json_load(&file, lm_path_join(checkpoint, "../" LM_SETTINGS_FILE).text, 0, err);
    *settings = !status && is_same_run(file, shaping) ? json_incref(file) : NULL;
    json_decref(file);
    return status == LM_BAD_INPUT ? LM_OK : status;
}

bool lm_run_record_validates_on(const json_t *settings, uint64_t data_hash) {
    json_t *hash = lm_json_hash(data_hash), *named;
    bool found = json_equal(json_object_get(settings, LM_VAL_DATA_HASH_KEY), hash);
    const char *name;
    json_object_foreach(json_object_get(settings, LM_VAL_SET_HASHES_KEY), name, named) {
        found |= json_equal(named, hash);
    }
    json_decref(hash);
    return found;
}

enum { MAX_LINE_BYTES = 16 << 20 };

/* A last line without its newline may be half written, which is no damage. */
static void take_line(lm_line_reader *reader, const char *text, int64_t bytes, int64_t number) {
    if (number == 1 && strncmp(text, "\xef\xbb\xbf", 3) == 0) text += 3, bytes -= 3;
    if ((int64_t)strspn(text, " \t\r\n") == bytes || (reader->only_with && !strstr(text, reader->only_with))) return;
    json_t *line = json_loadb(text, (size_t)bytes, 0, NULL);
    int64_t step;
    bool is_taken =
        lm_json_whole_number(json_object_get(line, "update_step"), &step) && reader->take(reader->context, line, step);
    if (!is_taken && (text[bytes - 1] == '\n' || text[bytes - 1] == '\r') && reader->damaged_lines++ == 0)
        reader->first_damaged_line = number;
    json_decref(line);
}

lm_status lm_record_lines_read(lm_line_reader *reader, const char *path, lm_error *err) {
    if (!lm_input_may_exist(path)) return LM_OK;
    lm_input in;
    LM_TRY(lm_input_open(&in, path, err));
    lm_input_close(&in);
    /* A resume may shorten the file meanwhile, so it is read to whatever end it has. */
    FILE *file = fopen(path, "rbe");
    if (!file) return lm_read_failure(path, errno, err);
    char *text = NULL;
    int64_t bytes = 0, capacity = 0, number = 1;
    for (int c = 0; c != EOF && bytes < MAX_LINE_BYTES;) {
        if (bytes + 2 > capacity) text = lm_grow(text, &capacity, bytes + 2, 1);
        if ((c = getc_unlocked(file)) != EOF) text[bytes++] = (char)c;
        if (c != EOF && c != '\n' && c != '\r') continue;
        text[bytes] = '\0';
        take_line(reader, text, bytes, number);
        number += c == '\n';
        bytes = 0;
    }
    lm_status status = LM_OK;
    if (ferror(file)) status = lm_fail(err, "%s: %s", path, strerror(errno));
    if (bytes > 0) status = lm_refuse(err, "%s: line %" PRId64 ": longer than 16 MiB; remove it", path, number);
    free(text);
    fclose(file);
    return status;
}

static const char LAYOUT[] = "layout", MAX_LENGTH[] = "max_length";

lm_path lm_key_of_set(const char *key, const char *name) {
    return lm_path_of("%s%s%s", key, name[0] ? "/" : "", name);
}

bool lm_same_validation(const lm_validation *a, const lm_validation *b) {
    return strcmp(a->data_hash, b->data_hash) == 0 && strcmp(a->layout, b->layout) == 0 &&
           a->max_length == b->max_length && a->targets == b->targets;
}

json_t *lm_validation_label(const lm_validation *validation) {
    return json_pack("{s:s, s:s, s:I}", LM_VAL_DATA_HASH_KEY, validation->data_hash, LAYOUT, validation->layout,
                     MAX_LENGTH, (json_int_t)validation->max_length);
}

static json_t *label_in_settings(const json_t *settings) {
    const json_t *options = json_object_get(settings, "options");
    return json_pack("{s:O?, s:O?, s:O?}", LM_VAL_DATA_HASH_KEY, json_object_get(settings, LM_VAL_DATA_HASH_KEY),
                     LAYOUT, json_object_get(options, LAYOUT), MAX_LENGTH, json_object_get(options, MAX_LENGTH));
}

json_t *lm_label_of_unlabelled(const json_t *settings) {
    json_t *kept = json_object_get(settings, LM_UNLABELLED_KEY);
    return kept ? json_incref(kept) : settings ? label_in_settings(settings) : json_null();
}

/* A text that does not fit is none that lm-train wrote, and stays unknown. */
static void read_text(char *out, size_t capacity, const json_t *value) {
    if (json_is_string(value) && json_string_length(value) < capacity)
        snprintf(out, capacity, "%s", json_string_value(value));
}

static lm_validation read_label(const json_t *label) {
    lm_validation validation = {0};
    read_text(validation.data_hash, sizeof validation.data_hash, json_object_get(label, LM_VAL_DATA_HASH_KEY));
    read_text(validation.layout, sizeof validation.layout, json_object_get(label, LAYOUT));
    lm_json_whole_number(json_object_get(label, MAX_LENGTH), &validation.max_length);
    return validation;
}

bool lm_line_has_set(const json_t *line, const char *name, const lm_validation *validation) {
    lm_validation found = read_label(line);
    found.data_hash[0] = '\0';
    read_text(found.data_hash, sizeof found.data_hash,
              json_object_get(line, lm_key_of_set(LM_VAL_DATA_HASH_KEY, name).text));
    lm_json_whole_number(json_object_get(line, lm_key_of_set(LM_EVAL_TOKENS_KEY, name).text), &found.targets);
    return lm_same_validation(&found, validation);
}

lm_validation lm_planned_validation(const json_t *settings) {
    json_t *label = label_in_settings(settings);
    lm_validation validation = read_label(label);
    json_decref(label);
    return validation;
}

bool lm_evaluation_in_line(lm_evaluation *found, const json_t *line, int64_t step, const json_t *settings) {
    bool is_labelled = json_object_get(line, LM_VAL_DATA_HASH_KEY) != NULL;
    json_t *inherited = is_labelled ? NULL : lm_label_of_unlabelled(settings);
    *found = (lm_evaluation){step, json_number_value(json_object_get(line, LM_PERPLEXITY_KEY)),
                             read_label(is_labelled ? line : inherited), is_labelled,
                             json_number_value(json_object_get(line, LM_LEGACY_PERPLEXITY_KEY))};
    json_decref(inherited);
    lm_json_whole_number(json_object_get(line, LM_EVAL_TOKENS_KEY), &found->validation.targets);
    return found->perplexity > 0;
}

/* A checkpoint of the first release states no source, but its run's settings.json can show that there was none. */
static lm_status read_source(json_t **source, const char *checkpoint, json_t *shaping, lm_error *err) {
    LM_TRY(lm_checkpoint_read_source(source, checkpoint, err));
    if (*source) return LM_OK;
    json_t *settings;
    LM_TRY(lm_run_record_of_checkpoint(&settings, checkpoint, shaping, err));
    const json_t *options = json_object_get(settings, "options");
    if (json_is_null(json_object_get(options, "init_from")) && json_is_null(json_object_get(options, "continue_from")))
        *source = json_null();
    json_decref(settings);
    return LM_OK;
}

/* The list is flat, so that a long chain does not nest deeply. */
static json_t *list_runs(json_t *model, json_t *shaping, json_t *source) {
    json_t *own_source = json_copy(source);
    json_object_del(own_source, LM_SOURCE_RUNS_KEY);
    json_t *runs = json_pack("[{s:O?, s:O, s:o}]", LM_MODEL_KEY, model, "options", shaping, LM_SOURCE_KEY, own_source);
    json_array_extend(runs, json_object_get(source, LM_SOURCE_RUNS_KEY));
    return runs;
}

lm_status lm_source_runs_read(json_t **runs, const char *checkpoint, json_t *model, lm_error *err) {
    *runs = NULL;
    if (!lm_checkpoint_has_state(checkpoint)) return LM_OK;
    lm_training_state state;
    json_t *source = NULL;
    LM_TRY(lm_checkpoint_read_state(&state, checkpoint, err));
    lm_status status = read_source(&source, checkpoint, state.settings, err);
    if (source) *runs = list_runs(model, state.settings, source);
    json_decref(source);
    json_decref(state.settings);
    return status;
}
