#include "train/run/start.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/formats/hub_cache.h"
#include "common/formats/run_record.h"
#include "common/formats/save_dir.h"
#include "train/checkpoint/contents.h"
#include "train/options/former_defaults.h"
#include "train/options/length.h"
#include "train/run/extension.h"

static const char REMEDY[] = "or go on with --continue_from in a new --save_dir";

lm_named_source lm_start_named_source(const char *init_from, const char *continue_from) {
    if (init_from) return (lm_named_source){"init_from", init_from};
    return (lm_named_source){continue_from ? "continue_from" : NULL, continue_from};
}

/* The process id keeps apart the jobs of an array, which may start in the same second. */
static void name_save_dir(lm_start *start, lm_train_options *o, const lm_comm *comm) {
    time_t now = time(NULL);
    struct tm local;
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%d-%H-%M-%S", localtime_r(&now, &local));
    start->new_save_dir = lm_path_of(
        "checkpoints/%s-%s-%d", lm_path_stem(o->model_config ? o->model_config : "model").text, date, (int)getpid());
    lm_comm_broadcast(comm, &start->new_save_dir, sizeof start->new_save_dir, 0);
    o->save_dir = start->new_save_dir.text;
}

static lm_status find_folder(lm_path *folder, lm_start *start, const lm_train_options *o, const lm_comm *comm,
                             lm_error *err) {
    lm_readers readers = lm_readers_of(comm);
    readers.checks_sizes_only = o->plan;
    LM_TRY(lm_save_dir_find(folder, o->save_dir, LM_CHECKPOINT_OPTIMIZER, readers, err));
    start->kind = folder->text[0]                    ? LM_START_RESUMED
                  : o->init_from || o->continue_from ? LM_START_WEIGHTS
                                                     : LM_START_RANDOM;
    if (start->kind != LM_START_WEIGHTS) return LM_OK;
    if (o->init_from) return lm_model_source_find(folder, o->init_from, LM_CHECKPOINT_WEIGHTS, readers, err);
    LM_TRY(lm_model_source_find(folder, o->continue_from, LM_CHECKPOINT_OPTIMIZER, readers, err));
    if (lm_checkpoint_has(folder->text, LM_CHECKPOINT_OPTIMIZER)) start->kind = LM_START_CONTINUED;
    lm_comm_broadcast(comm, &start->kind, sizeof start->kind, 0);
    return LM_OK;
}

static bool has_state(const lm_start *start) {
    return start->kind == LM_START_CONTINUED || start->kind == LM_START_RESUMED;
}

/* The default type depends on the device, which may change at a resume, while the type may not. */
static void keep_dtype(lm_device_options *options, const json_t *settings) {
    const char *name = json_string_value(json_object_get(settings, "dtype"));
    for (int dtype = 0; name && lm_float_dtype_names[dtype] && options->dtype < 0; dtype++)
        if (strcmp(name, lm_float_dtype_names[dtype]) == 0) options->dtype = dtype;
}

static lm_status open_source(lm_start *start, lm_train_options *o, const char *folder, lm_error *err) {
    LM_TRY(lm_model_source_open(&start->source, folder, err));
    if (has_state(start)) LM_TRY(lm_checkpoint_read_state(&start->saved, start->source.folder.text, err));
    if (start->kind != LM_START_RESUMED) return LM_OK;
    keep_dtype(&o->device, start->saved.settings);
    lm_status status = lm_json_load(&start->last_settings, lm_path_join(o->save_dir, LM_SETTINGS_FILE).text, 0, err);
    return status == LM_BAD_INPUT ? LM_OK : status;
}

lm_status lm_start_find(lm_start *start, lm_train_options *o, const lm_comm *comm, lm_error *err) {
    lm_path folder;
    if (!o->save_dir) name_save_dir(start, o, comm);
    start->named = lm_start_named_source(o->init_from, o->continue_from);
    LM_TRY(find_folder(&folder, start, o, comm, err));
    start->is_in_save_dir = start->kind == LM_START_RESUMED;
    return start->kind == LM_START_RANDOM ? LM_OK : lm_agree(comm, open_source(start, o, folder.text, err), err);
}

bool lm_start_repeats_hub_name(const lm_start *start, const char *option, const char *value) {
    const char *last = json_string_value(json_object_get(json_object_get(start->last_settings, "options"), option));
    return start->kind == LM_START_RESUMED && value && last && strcmp(last, value) == 0 && lm_hub_is_meant(value);
}

bool lm_start_has_same_data(const lm_start *start, const lm_corpus *corpus) {
    json_t *hash = lm_json_hash(corpus->hash);
    bool same = json_equal(json_object_get(start->saved.settings, LM_DATA_HASH_KEY), hash);
    json_decref(hash);
    return same;
}

lm_status lm_start_choose_config(lm_model_config *config, const lm_start *start, lm_train_options *o,
                                 const lm_tokenizer_files *tokenizer, lm_error *err) {
    const char *path = o->model_config;
    const lm_model_config *resumed = start->kind == LM_START_RESUMED ? &start->source.config : NULL;
    if (path && !lm_start_repeats_hub_name(start, "model_config", path)) {
        lm_path file;
        LM_TRY(lm_hub_resolve(&file, path, LM_HUB_CONFIG, err));
        LM_TRY(lm_model_config_load_strictly(config, file.text, resumed, err));
    } else {
        *config = start->source.config;
    }
    LM_TRY(lm_options_apply_sizes(config, &o->sizes, tokenizer, err));
    const char *key = start->kind == LM_START_RANDOM ? NULL : lm_model_config_difference(config, &start->source.config);
    if (key)
        return lm_refuse(err, "%s: %s differs from the model in %s; %s", path ? path : "the size flags", key,
                         start->source.folder.text,
                         start->kind == LM_START_RESUMED ? "use another --save_dir"
                                                         : "leave --model_config and the size flags out");
    if (resumed) { /* The weights were drawn long ago, so an edited config must not relabel them. */
        config->initializer_range = resumed->initializer_range;
        config->residual_initializer_range = resumed->residual_initializer_range;
    }
    LM_TRY(lm_model_config_check_length(config, o->max_length, "--max_length", err));
    config->max_position_embeddings = lm_max(config->max_position_embeddings, o->max_length);
    return lm_peft_configure(config, &o->peft, err);
}

/* As in ReLoRA's own trainer, LoRA layers that are put on a trained model start a schedule of their own. */
static int64_t schedule_origin(const lm_start *start, const lm_train_options *o, const lm_linear_config *linear) {
    if (start->kind != LM_START_CONTINUED) return start->saved.schedule_origin;
    bool same_linear = lm_model_source_has_linear(&start->source, linear);
    if (o->reset_schedule || (!same_linear && lm_form_of(linear)->is_adapter)) return start->saved.counts.step;
    return same_linear ? start->saved.schedule_origin : 0;
}

/* This names the options that a setting came from, where the user gave it under another name. */
static const char *cause_of(const lm_command *command, const char *name) {
    if (lm_command_given(command, name)) return "";
    if (strcmp(name, "total_batch_size") == 0) return " (from --batch_size, --gradient_accumulation and the ranks)";
    return lm_length_cause(command, name);
}

static lm_status refuse_change(const lm_start *start, const lm_command *command, const char *name, const json_t *was,
                               const json_t *is, lm_error *err) {
    char *was_text = lm_json_text(was, 0), *is_text = lm_json_text(is, 0);
    lm_error_set(err, "%s: was trained with --%s %s, not %s%s; give that value, %s", start->source.folder.text, name,
                 json_is_null(was) ? "unset" : was_text, json_is_null(is) ? "unset" : is_text, cause_of(command, name),
                 REMEDY);
    free(is_text);
    free(was_text);
    return LM_BAD_INPUT;
}

/* Beside --continue_from, --reset_schedule says how the run begins, so a later job cannot add it. */
static lm_status check_reset_not_added(const lm_start *start, const lm_train_options *o, lm_error *err) {
    const json_t *last = json_object_get(json_object_get(start->last_settings, "options"), "reset_schedule");
    if (!o->reset_schedule || !o->continue_from || !json_is_false(last)) return LM_OK;
    return lm_refuse(
        err, "%s: its run began without --reset_schedule; leave that out to resume it, or use another --save_dir",
        o->save_dir);
}

static lm_status check_unchanged(const lm_start *start, const lm_train_options *o, const lm_corpus *corpus,
                                 const lm_tokenizer_files *tokenizer, lm_error *err) {
    const char *folder = start->source.folder.text, *name;
    LM_TRY(lm_former_defaults_complete(start->saved.settings, &o->command, o->defaults_version, folder, err));
    if (!lm_start_has_same_data(start, corpus))
        return lm_refuse(err,
                         "%s: was trained on other data than --data_path %s; name that data, give --reset_schedule, %s",
                         folder, o->data_path, REMEDY);
    if (lm_tokenizers_differ(tokenizer, &start->source.tokenizer))
        return lm_refuse(err, "%s: was trained with another tokenizer than that of --data_path %s; name that data, %s",
                         folder, o->data_path, REMEDY);
    json_t *present = lm_options_shaping_result(o, corpus->hash), *was;
    bool extends = lm_extension_is_asked(&start->saved, o);
    lm_status status = LM_OK;
    json_object_foreach(start->saved.settings, name, was) {
        if (extends && lm_extension_may_change(name)) continue;
        json_t *is = json_object_get(present, name);
        if (!status && is && !lm_json_same_value(was, is))
            status = refuse_change(start, &o->command, name, was, is, err);
    }
    json_decref(present);
    LM_TRY(status);
    LM_TRY(check_reset_not_added(start, o, err));
    LM_TRY(lm_schedule_check(&o->schedule, err));
    return extends ? lm_extension_check(&start->saved, o, folder, err) : LM_OK;
}

/* This returns whether this job draws the same sequences, in the same order, as the run that it continues. */
static bool has_same_sequences(const lm_start *start, const lm_train_options *o, const lm_corpus *corpus) {
    static const char *const names[] = {LM_DATA_HASH_KEY, "layout", "max_length", "shuffle", "seed"};
    json_t *present = lm_options_shaping_result(o, corpus->hash);
    bool same = true;
    for (int i = 0; i < LM_COUNT_OF(names); i++)
        same = same && json_equal(json_object_get(start->saved.settings, names[i]), json_object_get(present, names[i]));
    json_decref(present);
    return same;
}

/* On the same data the run is only resumed, so a job that is started again does not reset its schedule twice. */
static void continue_in_place_on_new_data(lm_start *start, lm_train_options *o, const lm_corpus *corpus) {
    if (start->kind != LM_START_RESUMED || !o->reset_schedule || lm_start_has_same_data(start, corpus)) return;
    start->kind = LM_START_CONTINUED;
    o->init_from = NULL;
    o->continue_from = start->source.folder.text;
}

lm_status lm_start_set_progress(lm_trainer *trainer, lm_start *start, lm_train_options *o, const lm_corpus *corpus,
                                int64_t epoch_sequences, const lm_tokenizer_files *tokenizer,
                                const lm_linear_config *linear, lm_error *err) {
    continue_in_place_on_new_data(start, o, corpus);
    bool is_continued = start->kind == LM_START_CONTINUED;
    trainer->counts = start->saved.counts;
    trainer->loss_scale = start->saved.loss_scale;
    if (o->device.dtype != LM_F16) { /* The options are cleared too, so that a resume need not repeat them. */
        trainer->loss_scale = (lm_loss_scale){0};
        o->loss_scale = NAN;
        o->loss_scale_window = LM_UNSET;
    } else if (trainer->loss_scale.scale == 0 || (is_continued && lm_command_typed(&o->command, "loss_scale"))) {
        trainer->loss_scale.scale = o->loss_scale;
        trainer->loss_scale.clean_steps = 0;
    }
    if (is_continued && (o->reset_schedule || !has_same_sequences(start, o, corpus)))
        trainer->counts.sequences_seen = 0;
    LM_TRY(lm_length_resolve(o, &trainer->last_step, epoch_sequences, trainer->counts, err));
    o->schedule.origin = schedule_origin(start, o, linear);
    if (start->kind == LM_START_RESUMED) return check_unchanged(start, o, corpus, tokenizer, err);
    if (!lm_trainer_is_finished(trainer)) return lm_schedule_check(&o->schedule, err);
    return lm_refuse(err,
                     "%s: is already at step %" PRId64
                     ", where this run would end; make the run longer, or use --init_from to count from 0",
                     start->source.folder.text, trainer->counts.step);
}

static lm_status load_optimizer(lm_trainer *trainer, lm_start *start, lm_error *err) {
    const char *folder = start->source.folder.text;
    if (start->kind == LM_START_CONTINUED) {
        const char *name = json_string_value(json_object_get(start->saved.settings, "optimizer"));
        bool fits = name && lm_method_continues(trainer->optimizer.method, name) &&
                    lm_model_source_has_linear(&start->source, &trainer->model.config.linear);
        if (fits) LM_TRY(lm_contents_match_optimizer(&fits, &trainer->optimizer, folder, err));
        start->has_new_optimizer = !fits;
    }
    return start->has_new_optimizer ? LM_OK : lm_contents_load_optimizer(&trainer->optimizer, folder, err);
}

lm_status lm_start_load_tensors(lm_trainer *trainer, lm_start *start, lm_error *err) {
    lm_weight_sink sink = lm_shards_sink(&trainer->shards);
    trainer->model.seed = (uint64_t)trainer->options->seed;
    if (start->kind == LM_START_RANDOM)
        lm_model_initialize(&trainer->model, &sink);
    else
        LM_TRY(lm_model_load(&trainer->model, &start->source, &sink, err));
    lm_optimizer_init_evaluation_weights(&trainer->optimizer);
    if (has_state(start)) LM_TRY(load_optimizer(trainer, start, err));
    /* A checkpoint is saved while the evaluation weights are in the model. */
    trainer->optimizer.is_swapped = has_state(start) && !start->has_new_optimizer;
    if (trainer->optimizer.is_swapped) lm_optimizer_swap_weights(&trainer->optimizer);
    return LM_OK;
}

void lm_start_close(lm_start *start) {
    lm_model_source_close(&start->source);
    json_decref(start->source_identity);
    json_decref(start->saved.settings);
    json_decref(start->last_settings);
}
