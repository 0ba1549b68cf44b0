#include "train/run/settings.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/base/output.h"
#include "common/formats/evaluations.h"
#include "common/formats/run_record.h"
#include "train/options/former_defaults.h"
#include "train/options/length.h"
#include "train/run/origin.h"

static const char RECIPE[] = "recipe";
static const char REMEDY[] = "or go on with --continue_from in a new --save_dir";

lm_status lm_settings_load_earlier(json_t **settings, const lm_run *run, lm_error *err) {
    *settings = NULL;
    lm_status status = lm_json_load(settings, lm_path_join(run->options.save_dir, LM_SETTINGS_FILE).text, 0, err);
    return status == LM_BAD_INPUT ? LM_OK : status;
}

/* The ranks and the device may change at a resume, and device-hours need each update's. */
static json_t *hardware_history(const lm_run *run, const json_t *earlier) {
    json_int_t next = run->counts.step + 1;
    json_t *history = json_array(), *entry, *last = NULL;
    size_t index;
    json_array_foreach(json_object_get(earlier, LM_HARDWARE_KEY), index, entry) {
        if (json_integer_value(json_object_get(entry, "from_update")) < next) json_array_append(history, last = entry);
    }
    if (!json_object_get(earlier, LM_HARDWARE_KEY) && json_object_get(earlier, LM_RANKS_KEY))
        json_array_append_new(
            history, json_pack("{s:i, s:O}", "from_update", 1, "ranks", json_object_get(earlier, LM_RANKS_KEY)));
    entry = json_pack("{s:I, s:i, s:o}", "from_update", next, "ranks", run->comm->world_size, "device",
                      lm_json_string(run->device.description));
    if (!json_equal(json_object_get(last, "ranks"), json_object_get(entry, "ranks")) ||
        !json_equal(json_object_get(last, "device"), json_object_get(entry, "device")))
        json_array_append(history, entry);
    json_decref(entry);
    return history;
}

/* Defaults that follow from the method, the model or the ranks. A replay with others must not inherit them. */
static json_t *derived_defaults(const lm_run *run, const json_t *options) {
    const lm_command *command = &run->command;
    static const char *const names[] = {"adam_eps", "lora_alpha",   "factor_init",
                                        "dropout",  "attn_dropout", "optimizer_batch_memory"};
    json_t *derived = json_object();
    for (int i = 0; i < LM_COUNT_OF(names); i++)
        if (!lm_command_given(command, names[i]))
            json_object_set(derived, names[i], json_object_get(options, names[i]));
    if (run->model.storage.per_layer && (run->chose_batch_size || !lm_command_given(command, "batch_size")))
        json_object_set(derived, "batch_size", json_object_get(options, "batch_size"));
    return derived;
}

lm_status lm_settings_save(const lm_run *run, lm_error *err) {
    lm_path path = lm_path_join(run->claim.folder.text, LM_SETTINGS_FILE);
    lm_remove_temporaries(path.text);
    if (lm_run_is_finished(run) && lm_path_exists(path.text)) return LM_OK;
    json_t *earlier = NULL;
    if (run->was_in_save_dir) LM_TRY(lm_settings_load_earlier(&earlier, run, err));
    if (run->was_in_save_dir && !earlier && lm_file_bytes(path.text) > 0) LM_TRY(lm_move_aside(path.text, err));
    json_t *file =
        json_pack("{s:i, s:s, s:i, s:o, s:o?, s:o?, s:o}", "format_version", LM_SETTINGS_VERSION, "version",
                  lm_version(), LM_RANKS_KEY, run->comm->world_size, LM_DATA_HASH_KEY, lm_json_hash(run->corpus.hash),
                  LM_VAL_DATA_HASH_KEY, run->options.val_data_path ? lm_json_hash(run->validation.corpus.hash) : NULL,
                  LM_TOKENIZER_HASH_KEY, run->tokenizer->json ? lm_json_hash(run->tokenizer->hash) : NULL, "options",
                  lm_command_json(&run->command, false));
    json_object_set_new(file, LM_DERIVED_KEY, derived_defaults(run, json_object_get(file, "options")));
    if (run->options.recipe.name)
        json_object_set_new(file, RECIPE, lm_recipe_json(&run->options.recipe, &run->command));
    /* A replay is the run, not this one stretch of it. */
    json_object_set_new(json_object_get(file, "options"), "stop_after", json_null());
    if (run->start == LM_START_RESUMED && json_object_get(earlier, RECIPE))
        json_object_set(file, RECIPE, json_object_get(earlier, RECIPE));
    lm_origin_record(file, run, earlier);
    lm_length_record(file, &run->options, &run->command);
    json_object_set_new(file, LM_DEFAULTS_VERSION_KEY, json_integer(run->options.defaults_version));
    json_object_set_new(file, LM_MODEL_KEY, lm_model_config_identity(&run->model.config));
    json_object_set_new(file, LM_CHANGED_OPTIONS_KEY, lm_options_changed_from_first_defaults(&run->command));
    json_object_set_new(file, LM_UNLABELLED_KEY, lm_label_of_unlabelled(earlier));
    json_object_set_new(file, LM_PARAMETERS_KEY, json_integer(run->model.parameters.values));
    json_object_set_new(file, LM_TRAINED_KEY, json_integer(run->model.parameters.trained_values));
    json_object_set_new(file, LM_LAST_UPDATE_KEY, json_integer(run->last_update));
    json_object_set_new(file, LM_HARDWARE_KEY, hardware_history(run, earlier));
    json_decref(earlier);
    lm_status status = lm_json_save(path.text, file, err);
    json_decref(file);
    return status;
}

json_t *lm_settings_shaping_result(const lm_run *run) {
    json_t *settings = lm_command_json(&run->command, true);
    json_object_set_new(settings, LM_DATA_HASH_KEY, lm_json_hash(run->corpus.hash));
    return settings;
}

/* For a setting that the user may have given under another name. */
static const char *cause_of(const lm_command *command, const char *name) {
    if (lm_command_given(command, name)) return "";
    if (strcmp(name, "total_batch_size") == 0) return " (from --batch_size, --gradient_accumulation and the ranks)";
    if (strcmp(name, "num_training_steps") != 0) return "";
    if (lm_command_given(command, "max_train_tokens")) return " (from --max_train_tokens)";
    return lm_command_given(command, "max_epochs") ? " (from --max_epochs)" : "";
}

static lm_status refuse_change(const lm_run *run, const char *name, const json_t *was, const json_t *is,
                               lm_error *err) {
    char *was_text = lm_json_text(was, 0), *is_text = lm_json_text(is, 0);
    lm_error_set(err, "%s: was trained with --%s %s, not %s%s; give that value, %s", run->source.folder.text, name,
                 json_is_null(was) ? "unset" : was_text, json_is_null(is) ? "unset" : is_text,
                 cause_of(&run->command, name), REMEDY);
    free(is_text);
    free(was_text);
    return LM_BAD_INPUT;
}

lm_status lm_settings_check_unchanged(const lm_run *run, json_t *saved, lm_error *err) {
    LM_TRY(
        lm_complete_stored_settings(saved, &run->command, run->options.defaults_version, run->source.folder.text, err));
    if (!lm_settings_same_data(run, saved))
        return lm_refuse(err,
                         "%s: was trained on other data than --data_path %s; name that data, give --reset_schedule, %s",
                         run->source.folder.text, run->options.data_path, REMEDY);
    if (lm_tokenizers_differ(run->tokenizer, &run->source.tokenizer))
        return lm_refuse(err, "%s: was trained with another tokenizer than that of --data_path %s; name that data, %s",
                         run->source.folder.text, run->options.data_path, REMEDY);
    json_t *present = lm_settings_shaping_result(run), *was;
    const char *name;
    lm_status status = LM_OK;
    json_object_foreach(saved, name, was) {
        json_t *is = json_object_get(present, name);
        if (!status && is && !lm_json_same_value(was, is)) status = refuse_change(run, name, was, is, err);
    }
    json_decref(present);
    return status;
}

/* A job that has lost its GPUs would otherwise spend its whole time limit on a few steps. */
lm_status lm_settings_check_device(const lm_run *run, lm_error *err) {
    if (run->comm->rank != 0 || !run->options.device.why_cpu.message[0]) return LM_OK;
    json_t *earlier;
    LM_TRY(lm_settings_load_earlier(&earlier, run, err));
    const json_t *history = json_object_get(earlier, LM_HARDWARE_KEY);
    const char *last =
        json_string_value(json_object_get(json_array_get(history, json_array_size(history) - 1), "device"));
    lm_status status = LM_OK;
    if (last && strncmp(last, "cuda", strlen("cuda")) == 0)
        status = lm_refuse(err,
                           "%s: its run was on GPUs, and this job has none (%s); ask for GPUs, or give --device cpu to "
                           "go on without them",
                           run->options.save_dir, run->options.device.why_cpu.message);
    json_decref(earlier);
    return status;
}

bool lm_settings_same_data(const lm_run *run, const json_t *saved) {
    json_t *hash = lm_json_hash(run->corpus.hash);
    bool same = json_equal(json_object_get(saved, LM_DATA_HASH_KEY), hash);
    json_decref(hash);
    return same;
}

bool lm_settings_same_rows(const lm_run *run, const json_t *saved) {
    static const char *const names[] = {LM_DATA_HASH_KEY, "layout", "max_length", "shuffle", "seed"};
    json_t *present = lm_settings_shaping_result(run);
    bool same = true;
    for (int i = 0; i < LM_COUNT_OF(names); i++)
        same = same && json_equal(json_object_get(saved, names[i]), json_object_get(present, names[i]));
    json_decref(present);
    return same;
}
