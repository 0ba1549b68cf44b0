#include "train/run/settings.h"

#include "common/base/memory.h"
#include "common/base/output.h"
#include "common/base/ownership.h"
#include "common/formats/run_record.h"
#include "train/options/former_defaults.h"
#include "train/options/length.h"
#include "train/run/extension.h"
#include "train/run/provenance.h"

static const char RECIPE[] = "recipe";

/* A copy of some run's settings, such as one that was edited for --config, has neither checkpoints nor metrics beside
 * it. Damaged settings beside the run's checkpoints pass, since lm_settings_save keeps them under another name. */
static lm_status prove_settings(const char *path, const void *context, lm_error *err) {
    const lm_start *start = context;
    lm_path save_dir = lm_path_folder(path);
    const char *written_for;
    json_t *settings, *unused;
    lm_status status = lm_json_load(&settings, path, 0, err);
    if (status) return status == LM_BAD_INPUT && start->is_in_save_dir ? LM_OK : status;
    bool is_ours = json_unpack(settings, "{s:o, s:o, s:{s:s}}", "format_version", &unused, LM_DATA_HASH_KEY, &unused,
                               "options", "save_dir", &written_for) == 0 &&
                   (start->is_in_save_dir || lm_same_file(written_for, save_dir.text) ||
                    lm_path_exists(lm_path_join(save_dir.text, LM_METRICS_FILE).text));
    json_decref(settings);
    return lm_proved_if(is_ours);
}

lm_status lm_settings_check_replaceable(const char *save_dir, const lm_start *start, lm_error *err) {
    lm_proof proof = {"the record of a run in this folder", "choose another --save_dir", prove_settings, start};
    return lm_check_replaceable(lm_path_join(save_dir, LM_SETTINGS_FILE).text, proof, err);
}

/* A job that has lost its GPUs would otherwise spend its whole time limit on a few steps. */
lm_status lm_settings_check_device(const lm_train_options *o, lm_error *err) {
    if (!o->device.why_cpu.message[0]) return LM_OK;
    json_t *earlier; /* A job that saved no checkpoint counts too, so the start may not have read the file. */
    lm_status status = lm_json_load(&earlier, lm_path_join(o->save_dir, LM_SETTINGS_FILE).text, 0, err);
    if (status) return status == LM_BAD_INPUT ? LM_OK : status;
    const json_t *history = json_object_get(earlier, LM_HARDWARE_KEY);
    const char *last =
        json_string_value(json_object_get(json_array_get(history, json_array_size(history) - 1), "device"));
    if (last && strncmp(last, "cuda", strlen("cuda")) == 0)
        status = lm_refuse(err,
                           "%s: its run was on GPUs, and this job has none (%s); ask for GPUs, or give --device cpu to "
                           "go on without them",
                           o->save_dir, o->device.why_cpu.message);
    json_decref(earlier);
    return status;
}

/* The ranks and the device may change at a resume, and device-hours need each step's. */
static json_t *hardware_history(const lm_trainer *trainer, const json_t *earlier) {
    json_int_t next = trainer->counts.step + 1;
    json_t *history = json_array(), *entry, *last = NULL;
    size_t index;
    json_array_foreach(json_object_get(earlier, LM_HARDWARE_KEY), index, entry) {
        if (json_integer_value(json_object_get(entry, "from_update")) < next) json_array_append(history, last = entry);
    }
    entry = json_pack("{s:I, s:i, s:o}", "from_update", next, "ranks", trainer->device->comm->world_size, "device",
                      lm_json_string(trainer->device->description));
    if (!json_equal(json_object_get(last, "ranks"), json_object_get(entry, "ranks")) ||
        !json_equal(json_object_get(last, "device"), json_object_get(entry, "device")))
        json_array_append(history, entry);
    json_decref(entry);
    return history;
}

/* These defaults follow from the method, the model or the ranks. A replay with others must not inherit them. */
static json_t *derived_defaults(const lm_trainer *trainer, const json_t *options) {
    const lm_command *command = &trainer->options->command;
    static const char *const names[] = {"lr",          "weight_decay", "adam_beta1",   "adam_beta2",
                                        "beta1",       "rank",         "adam_eps",     "lora_alpha",
                                        "factor_init", "dropout",      "attn_dropout", "optimizer_batch_memory"};
    json_t *derived = json_object();
    for (int i = 0; i < LM_COUNT_OF(names); i++)
        if (!lm_command_given(command, names[i]))
            json_object_set(derived, names[i], json_object_get(options, names[i]));
    if (trainer->shards.storage.per_layer &&
        (trainer->options->batch_size_was_auto || !lm_command_given(command, "batch_size")))
        json_object_set(derived, "batch_size", json_object_get(options, "batch_size"));
    return derived;
}

static void record_named_sets(json_t *file, const lm_val_sets *sets, const lm_train_data *data) {
    json_t *hashes = json_object();
    for (int i = 0; i < sets->count; i++)
        if (sets->list[i].name[0])
            json_object_set_new(hashes, sets->list[i].name, lm_json_hash(data->validation[i].corpus.hash));
    if (json_object_size(hashes) > 0) json_object_set(file, LM_VAL_SET_HASHES_KEY, hashes);
    json_decref(hashes);
}

static json_int_t optimizer_state_bytes(const lm_optimizer *optimizer) {
    int64_t bytes = 0;
    for (int i = 0; i < optimizer->model->parameters.count; i++) {
        const lm_slot *slot = &optimizer->whole_slots[i];
        for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++)
            if (!state->lies_in_gradient)
                bytes +=
                    state->stored.rows * state->stored.cols * lm_dtype_bytes(lm_stored_dtype(state, &optimizer->setup));
    }
    return bytes;
}

lm_status lm_settings_save(const char *folder, const lm_trainer *trainer, const lm_start *start,
                           const lm_train_data *data, lm_error *err) {
    const lm_train_options *o = trainer->options;
    json_t *earlier = start->last_settings;
    lm_path path = lm_path_join(folder, LM_SETTINGS_FILE);
    lm_remove_temporaries(path.text);
    if (lm_trainer_is_finished(trainer) && lm_path_exists(path.text) &&
        !lm_extension_is_withdrawn(earlier, &start->saved, o))
        return LM_OK;
    if (start->is_in_save_dir && !earlier && lm_file_bytes(path.text) > 0) LM_TRY(lm_move_aside(path.text, err));
    json_t *file = json_pack("{s:i, s:s, s:i, s:o, s:o?, s:o?, s:o}", "format_version", LM_SETTINGS_VERSION, "version",
                             lm_version(), LM_RANKS_KEY, trainer->device->comm->world_size, LM_DATA_HASH_KEY,
                             lm_json_hash(data->corpus.hash), LM_VAL_DATA_HASH_KEY,
                             o->validation.count > 0 ? lm_json_hash(data->validation[0].corpus.hash) : NULL,
                             LM_TOKENIZER_HASH_KEY, data->tokenizer->json ? lm_json_hash(data->tokenizer->hash) : NULL,
                             "options", lm_command_json(&o->command, false));
    json_object_set_new(file, LM_DERIVED_KEY, derived_defaults(trainer, json_object_get(file, "options")));
    if (o->recipe.name) json_object_set_new(file, RECIPE, lm_recipe_json(&o->recipe, &o->command));
    /* A replay is the run, not this one job of it. */
    json_object_set_new(json_object_get(file, "options"), "stop_after", json_null());
    if (start->kind == LM_START_RESUMED && json_object_get(earlier, RECIPE))
        json_object_set(file, RECIPE, json_object_get(earlier, RECIPE));
    lm_provenance_record(file, start, o);
    lm_length_record(file, o);
    if (start->kind == LM_START_RESUMED) lm_extension_record(file, earlier, &start->saved, o);
    record_named_sets(file, &o->validation, data);
    json_object_set_new(file, LM_DEFAULTS_VERSION_KEY, json_integer(o->defaults_version));
    json_object_set_new(file, LM_MAIN_LR_KEY, json_string(lm_method_main_lr(trainer->optimizer.method)));
    json_object_set_new(file, LM_MODEL_KEY, lm_model_config_identity(&trainer->model.config));
    json_object_set_new(file, LM_CHANGED_OPTIONS_KEY, lm_former_defaults_changed_options(&o->command));
    json_object_set_new(file, LM_UNLABELLED_KEY, lm_label_of_unlabelled(earlier));
    json_object_set_new(file, LM_PARAMETERS_KEY, json_integer(trainer->model.parameters.values));
    json_object_set_new(file, LM_TRAINED_KEY, json_integer(trainer->model.parameters.trained_values));
    json_object_set_new(file, LM_OPTIMIZER_BYTES_KEY, json_integer(optimizer_state_bytes(&trainer->optimizer)));
    json_object_set_new(file, LM_LAST_UPDATE_KEY, json_integer(trainer->last_step));
    json_object_set_new(file, LM_HARDWARE_KEY, hardware_history(trainer, earlier));
    lm_status status = lm_json_save(path.text, file, err);
    json_decref(file);
    return status;
}

lm_status lm_settings_mark_diverged(const char *folder, int64_t step, lm_error *err) {
    lm_path path = lm_path_join(folder, LM_SETTINGS_FILE);
    json_t *file;
    LM_TRY(lm_json_load(&file, path.text, 0, err));
    json_object_set_new(file, LM_DIVERGED_KEY, json_integer(step));
    lm_status status = lm_json_save(path.text, file, err);
    json_decref(file);
    return status;
}
