#include "train/run/start.h"

#include <inttypes.h>
#include <time.h>
#include <unistd.h>

#include "train/checkpoint/restoring.h"
#include "train/options/length.h"
#include "train/run/origin.h"
#include "train/run/settings.h"

/* The process id keeps apart the jobs of an array, which may start in the same second. */
static void name_save_dir(lm_run *run) {
    lm_train_options *o = &run->options;
    time_t now = time(NULL);
    struct tm local;
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%d-%H-%M-%S", localtime_r(&now, &local));
    run->new_save_dir = lm_path_of("checkpoints/%s-%s-%d",
                                   lm_path_stem(o->model_config ? o->model_config : "model").text, date, (int)getpid());
    lm_comm_broadcast(run->comm, &run->new_save_dir, sizeof run->new_save_dir, 0);
    o->save_dir = run->new_save_dir.text;
}

static lm_status find_folder(lm_path *folder, lm_run *run, lm_error *err) {
    const lm_train_options *o = &run->options;
    lm_readers readers = lm_readers_of(run->comm);
    readers.checks_sizes_only = o->plan;
    LM_TRY(lm_save_dir_find(folder, o->save_dir, LM_CHECKPOINT_OPTIMIZER, readers, err));
    run->start = folder->text[0]                    ? LM_START_RESUMED
                 : o->init_from || o->continue_from ? LM_START_WEIGHTS
                                                    : LM_START_RANDOM;
    if (run->start != LM_START_WEIGHTS) return LM_OK;
    if (o->init_from) return lm_model_source_find(folder, o->init_from, LM_CHECKPOINT_WEIGHTS, readers, err);
    LM_TRY(lm_model_source_find(folder, o->continue_from, LM_CHECKPOINT_OPTIMIZER, readers, err));
    if (lm_checkpoint_has(folder->text, LM_CHECKPOINT_OPTIMIZER)) run->start = LM_START_CONTINUED;
    lm_comm_broadcast(run->comm, &run->start, sizeof run->start, 0);
    return LM_OK;
}

static bool has_state(const lm_run *run) {
    return run->start == LM_START_CONTINUED || run->start == LM_START_RESUMED;
}

/* The default type depends on the device, which may change at a resume, while the type may not. */
static void keep_dtype(lm_device_options *options, const json_t *settings) {
    const char *name = json_string_value(json_object_get(settings, "dtype"));
    for (int dtype = 0; lm_float_dtype_names[dtype] && options->dtype < 0; dtype++)
        if (strcmp(name ? name : lm_float_dtype_names[LM_F32], lm_float_dtype_names[dtype]) == 0)
            options->dtype = dtype;
}

static lm_status open_source(lm_run *run, const char *folder, lm_error *err) {
    LM_TRY(lm_model_source_open(&run->source, folder, err));
    if (has_state(run)) LM_TRY(lm_checkpoint_read_state(&run->saved, run->source.folder.text, err));
    if (run->start == LM_START_RESUMED) keep_dtype(&run->options.device, run->saved.settings);
    return LM_OK;
}

lm_status lm_start_find(lm_run *run, lm_error *err) {
    lm_path folder;
    if (!run->options.save_dir) name_save_dir(run);
    run->named_source = lm_named_source_of(run->options.init_from, run->options.continue_from);
    LM_TRY(find_folder(&folder, run, err));
    run->was_in_save_dir = run->start == LM_START_RESUMED;
    if (run->start == LM_START_RANDOM) return LM_OK;
    LM_TRY(lm_agree(run->comm, open_source(run, folder.text, err), err));
    return lm_agree(run->comm, run->comm->rank == 0 ? lm_origin_check(run, err) : LM_OK, err);
}

lm_status lm_start_choose_config(lm_model_config *config, lm_run *run, lm_error *err) {
    const char *path = run->options.model_config;
    const lm_model_config *resumed = run->start == LM_START_RESUMED ? &run->source.config : NULL;
    if (path)
        LM_TRY(lm_model_config_load_strictly(config, path, resumed, err));
    else
        *config = run->source.config;
    LM_TRY(lm_shape_apply(config, &run->options.shape, run->tokenizer, err));
    const char *key = run->start == LM_START_RANDOM ? NULL : lm_model_config_difference(config, &run->source.config);
    if (key)
        return lm_refuse(err, "%s: %s differs from the model in %s; %s", path ? path : "the size flags", key,
                         run->source.folder.text,
                         run->start == LM_START_RESUMED ? "use another --save_dir"
                                                        : "leave --model_config and the size flags out");
    if (resumed) { /* The weights were drawn long ago, so an edited config must not relabel them. */
        config->initializer_range = resumed->initializer_range;
        config->residual_initializer_range = resumed->residual_initializer_range;
    }
    LM_TRY(lm_model_config_check_length(config, run->options.max_length, "--max_length", err));
    config->max_position_embeddings = lm_max(config->max_position_embeddings, run->options.max_length);
    return lm_layers_configure(config, &run->options.layers, err);
}

/* As in ReLoRA's own trainer, LoRA layers that are put on a trained model start a schedule of their own. */
static int64_t schedule_origin(const lm_run *run, const lm_linear_config *layers) {
    if (run->start != LM_START_CONTINUED) return run->saved.schedule_origin;
    bool same_layers = lm_model_source_has_layers(&run->source, layers);
    if (run->options.reset_schedule || (!same_layers && layers->form == LM_LAYERS_LORA)) return run->saved.counts.step;
    return same_layers ? run->saved.schedule_origin : 0;
}

/* On the same data the run is only resumed, so a job that is started again does not reset its schedule twice. */
static void continue_in_place_on_new_data(lm_run *run) {
    lm_train_options *o = &run->options;
    if (run->start != LM_START_RESUMED || !o->reset_schedule || lm_settings_same_data(run, run->saved.settings)) return;
    run->start = LM_START_CONTINUED;
    o->init_from = NULL;
    o->continue_from = run->source.folder.text;
}

lm_status lm_start_place(lm_run *run, const lm_linear_config *layers, lm_error *err) {
    const lm_training_state *state = &run->saved;
    continue_in_place_on_new_data(run);
    run->counts = state->counts;
    run->loss_scale = state->loss_scale;
    lm_loss_scale_start(&run->loss_scale, &run->options.loss_scale, (lm_dtype)run->options.device.dtype,
                        run->start == LM_START_CONTINUED && lm_command_typed(&run->command, "loss_scale"));
    run->saved_update = state->counts.step;
    bool keeps_rows = !run->options.reset_schedule && lm_settings_same_rows(run, state->settings);
    if (run->start == LM_START_CONTINUED && !keeps_rows) run->counts.sequences_seen = 0;
    LM_TRY(lm_length_resolve(&run->options, &run->last_update, &run->command, run->loader.sequences, run->counts, err));
    if (run->start == LM_START_RESUMED) LM_TRY(lm_settings_check_unchanged(run, state->settings, err));
    if (run->start == LM_START_RESUMED && run->comm->rank == 0) LM_TRY(lm_origin_check_reset(run, err));
    run->options.schedule.origin = schedule_origin(run, layers);
    if (run->start == LM_START_RESUMED || !lm_run_is_finished(run))
        return lm_schedule_check(&run->options.schedule, err);
    return lm_refuse(err,
                     "%s: is already at update %" PRId64
                     ", where this run would end; make the run longer, or use --init_from to count from 0",
                     run->source.folder.text, run->counts.step);
}

static lm_status restore_state(lm_run *run, lm_error *err) {
    const char *folder = run->source.folder.text;
    if (run->start == LM_START_CONTINUED) {
        const char *name = json_string_value(json_object_get(run->saved.settings, "optimizer"));
        bool fits = name && lm_method_continues(run->optimizer.method, name) &&
                    lm_model_source_has_layers(&run->source, &run->model.config.linear);
        if (fits) LM_TRY(lm_optimizer_state_fits(&fits, &run->optimizer, folder, err));
        run->state_is_new = !fits;
    }
    return run->state_is_new ? LM_OK : lm_restore_optimizer(&run->optimizer, folder, err);
}

lm_status lm_start_fill_tensors(lm_run *run, lm_error *err) {
    run->model.seed = (uint64_t)run->options.seed;
    if (run->start == LM_START_RANDOM)
        lm_model_randomize(&run->model, run->model.seed);
    else
        LM_TRY(lm_model_load(&run->model, &run->source, err));
    return has_state(run) ? restore_state(run, err) : LM_OK;
}
