/* Opening a run: its data, its memory, and its folder. */
#include "train/run/run.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "train/planning/sizing.h"
#include "train/records/viewing.h"
#include "train/run/checkpointing.h"
#include "train/run/memory.h"
#include "train/run/settings.h"
#include "train/run/start.h"

static lm_status check_same_tokenizer(const lm_tokenizer_files *a, const char *a_path, const lm_tokenizer_files *b,
                                      const char *b_path, lm_error *err) {
    if (!lm_tokenizers_differ(a, b)) return LM_OK;
    return lm_refuse(err, "%s: its tokenizer is not that of %s; use one tokenizer for both", a_path, b_path);
}

static lm_status choose_tokenizer(lm_run *run, lm_error *err) {
    const lm_train_options *o = &run->options;
    const lm_tokenizer_files *own = &run->corpus.tokenizer, *named = &run->named_tokenizer;
    if (o->tokenizer_path) LM_TRY(lm_tokenizer_files_load(&run->named_tokenizer, o->tokenizer_path, NULL, err));
    LM_TRY(check_same_tokenizer(named, o->tokenizer_path, own, o->data_path, err));
    if (run->start == LM_START_RESUMED)
        LM_TRY(check_same_tokenizer(named, o->tokenizer_path, &run->source.tokenizer, run->source.folder.text, err));
    run->tokenizer = own->json && !named->settings ? own : named->json ? named : &run->source.tokenizer;
    /* Of equal tokenizers, one from a folder may have a chat template, which the data's lacks. */
    const lm_tokenizer_files *inherited = &run->source.tokenizer;
    if (named->settings && !lm_tokenizers_differ(inherited, named))
        lm_tokenizer_files_add_settings(&run->named_tokenizer, inherited);
    if (inherited->settings && !run->tokenizer->settings && !lm_tokenizers_differ(inherited, run->tokenizer))
        run->tokenizer = inherited;
    return LM_OK;
}

static lm_status open_data(lm_run *run, int64_t vocab_size, lm_error *err) {
    lm_train_options *o = &run->options;
    lm_loader_spec spec = {.layout = o->layout,
                           .max_length = o->max_length,
                           .shuffle = o->shuffle,
                           .seed = (uint64_t)o->seed,
                           .vocab_size = vocab_size,
                           .capacity = lm_min(o->batch_size, lm_ceil_div(o->total_batch_size, run->ranks->count)) *
                                       o->max_length,
                           .max_rows = o->total_batch_size,
                           .rank = run->ranks->rank,
                           .ranks = run->ranks->count};
    LM_TRY(lm_loader_open(&run->loader, &run->corpus, spec, err));
    o->layout = spec.layout = run->loader.spec.layout;
    if (!o->val_data_path) return LM_OK;
    LM_TRY(lm_scoring_data_open(&run->validation, o->val_data_path, spec, o->eval_max_tokens, err));
    const lm_tokenizer_files *data_tokenizer =
        run->corpus.tokenizer.json ? &run->corpus.tokenizer : &run->named_tokenizer;
    return check_same_tokenizer(&run->validation.corpus.tokenizer, o->val_data_path, data_tokenizer, o->data_path, err);
}

/* A bare .bin has no index to say what its highest id is, and the wrong vocabulary shows in its first rows. */
static lm_status try_first_batch(lm_run *run, lm_error *err) {
    lm_global_batch global;
    lm_batch batch;
    LM_TRY(lm_loader_select(&run->loader, &global, run->counts.rows_seen, run->options.total_batch_size, err));
    for (int64_t index = 0; index < global.micro_batches; index++)
        LM_TRY(lm_loader_read(&run->loader, &batch, index, err));
    return LM_OK;
}

lm_status lm_run_choose_model(lm_run *run, lm_model_config *config, lm_error *err) {
    LM_TRY(choose_tokenizer(run, err));
    return lm_start_choose_config(config, run, err);
}

/* This and the next hold no collective, so they may fail on one rank alone. */
static lm_status open_inputs(lm_run *run, lm_model_config *config, lm_error *err) {
    LM_TRY(lm_corpus_open(&run->corpus, run->options.data_path, err));
    return lm_run_choose_model(run, config, err);
}

static lm_status prepare(lm_run *run, lm_model_config *config, lm_error *err) {
    LM_TRY(open_data(run, config->vocab_size, err));
    lm_model_config_use_tokenizer(config, run->tokenizer);
    LM_TRY(lm_start_place(run, &config->layers, err));
    if (run->counts.update_step < run->last_update) LM_TRY(try_first_batch(run, err));

    LM_TRY(lm_run_plan_memory(run, config, run->loader.spec.capacity, err));
    LM_TRY(lm_plan_commit(&run->plan, &run->device, err));
    LM_TRY(lm_start_fill_tensors(run, err));
    return lm_device_check(&run->device, err);
}

static void announce_method(const lm_run *run) {
    const lm_train_options *o = &run->options;
    const lm_method *method = run->optimizer.method;
    lm_periods periods = run->cycles.periods;
    int64_t cycle = o->schedule.cycle_length;
    lm_log("method: %s on %s layers; %s parameters are trained", method->name,
           lm_peft_models[o->layers.peft_model].name, lm_count_text((double)run->model.parameters.trained_values).text);
    lm_layers_log_notices(&o->layers, method, &o->schedule);
    lm_optimizer_log_notices(&run->optimizer);
    lm_schedule_log_notices(&o->schedule,
                            cycle > 0 && (periods.reset == cycle || periods.restart == cycle ||
                                          (method->uses_loro_period && lm_schedule_loro_period(&o->schedule) == cycle)),
                            method->uses_loro_period);
}

static void announce_start(const lm_run *run) {
    const lm_train_options *o = &run->options;
    const char *from = run->source.folder.text;
    if (run->start == LM_START_WEIGHTS)
        lm_log("starting from the weights in %s%s", from,
               o->continue_from ? ": a warm start, as it has no optimizer state" : "");
    if (run->start == LM_START_CONTINUED)
        lm_log("continuing %s after update %" PRId64 "%s", from, run->counts.update_step,
               o->reset_schedule       ? ", from the first row, with a new schedule"
               : run->counts.rows_seen ? ""
                                       : ", from the first row, as the rows are not that run's");
    else if (o->reset_schedule)
        lm_log("--reset_schedule has no effect, as %s",
               run->start == LM_START_RESUMED ? "the run in save_dir is on this data" : "no run is continued");
    if (lm_model_merges_source(&run->model, &run->source))
        lm_log("its %s layers are not this run's, so their factors are merged into W",
               lm_layer_form_names[run->source.config.layers.form]);
    if (run->state_is_new)
        lm_log("this is a warm start: that run's optimizer state is another method's, so it is left behind%s",
               o->schedule.origin == run->counts.update_step ? ", and the schedule starts here" : "");
    if (run->start == LM_START_RESUMED)
        lm_log("resuming from %s%s", from,
               lm_command_given(&run->command, "dtype") ? "" : ", in the --dtype that the run began with");
}

static void announce(const lm_run *run) {
    const lm_train_options *o = &run->options;
    lm_recipe_log(&o->recipe, &run->command);
    lm_command_log_ignored(&run->command);
    if (run->new_save_dir.text[0]) lm_log("there is no --save_dir, so the run is saved in %s", o->save_dir);
    lm_device_log_choice(&o->device);
    lm_log("model: %s parameters in %s, on %d x %s", lm_count_text((double)run->model.parameters.values).text,
           lm_float_dtype_names[o->device.dtype], run->ranks->count, run->device.description);
    if (run->device.peak_bytes > 0 && run->device.peak_flops == 0)
        lm_log("MFU is not available, as this card's peak is not known");
    lm_log("memory a rank: %s", lm_need_text(&run->need).text);
    if (run->chose_batch_size)
        lm_log("--batch_size auto chose %" PRId64 ", for %s a rank", o->batch_size,
               lm_bytes_text((double)run->need.available).text);
    lm_log("data: %s rows of %" PRId64 " in the %s layout; %" PRId64 " updates of %" PRId64 " rows",
           lm_count_text((double)run->loader.rows).text, o->max_length, lm_layout_names[o->layout], run->last_update,
           o->total_batch_size);
    announce_start(run);
    lm_model_source_compare_tokenizer(&run->source, &run->corpus.tokenizer, o->data_path);
    if (!o->val_data_path) lm_log("there is no --val_data_path, so nothing is evaluated");
    if (run->last_update < o->schedule.num_training_steps)
        lm_log("--max_epochs ends the run before the schedule's %" PRId64 " updates", o->schedule.num_training_steps);
    lm_shape_log_notices(&run->model.config, &o->shape);
    announce_method(run);
    lm_fitting_log_notices(&o->fitting, &run->model);
    lm_loss_scale_log_notices(&run->loss_scale, &run->command);
    lm_log_how_to_view(o->save_dir, o->wandb_project_name,
                       o->wandb_project_name || o->model_name || o->name || o->tags);
}

lm_status lm_run_open(lm_run *run, lm_error *err) {
    lm_model_config config = {0};
    LM_TRY(lm_claim_existing_save_dir(run, err));
    LM_TRY(lm_start_find(run, err));
    LM_TRY(lm_device_open(&run->device, run->ranks, &run->options.device, err));
    LM_TRY(lm_agree(run->ranks, open_inputs(run, &config, err), err));
    LM_TRY(lm_run_fit(run, &config, err));
    LM_TRY(lm_agree(run->ranks, prepare(run, &config, err), err));
    lm_run_prepare_memory(run);
    LM_TRY(lm_open_save_dir(run, err));
    announce(run);
    lm_samples_open(run);
    return LM_OK;
}

void lm_run_close(lm_run *run) {
    lm_samples_close(&run->samples);
    lm_metrics_close(&run->metrics);
    lm_claim_release(&run->claim);
    lm_run_free_memory(run);
    lm_model_source_close(&run->source);
    json_decref(run->saved.settings);
    lm_tokenizer_files_free(&run->named_tokenizer);
    lm_scoring_data_close(&run->validation);
    lm_loader_close(&run->loader);
    lm_corpus_close(&run->corpus);
    lm_device_close(&run->device);
    lm_recipe_free(&run->options.recipe);
    lm_command_free(&run->command);
}
