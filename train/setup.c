/* The setup opens a run's parts in order. lm_run_setup, near the end, is the outline. */
#include "train/run.h"

#include <math.h>

#include "common/base/log.h"
#include "common/base/output.h"
#include "common/formats/run_record.h"
#include "common/model/data_check.h"
#include "train/checkpoint/contents.h"
#include "train/planning/scenario.h"
#include "train/records/parent_metrics.h"
#include "train/run/provenance.h"
#include "train/run/settings.h"

static lm_status acquire_lease(lm_run *run, lm_error *err) {
    LM_TRY(lm_lease_acquire(&run->lease, run->options.save_dir, run->options.claim_timeout, run->comm, err));
    return lm_agree(run->comm, run->lease.ousted_live_job ? lm_metrics_replace_by_copy(&run->lease, err) : LM_OK, err);
}

/* The lease is taken before the start is found, so that no other job can add or delete a checkpoint afterwards. */
static lm_status lease_existing_save_dir(lm_run *run, lm_error *err) {
    bool exists = run->options.save_dir && lm_is_folder(run->options.save_dir);
    lm_comm_broadcast(run->comm, &exists, sizeof exists, 0);
    return exists ? acquire_lease(run, err) : LM_OK;
}

/* choose_model, plan and allocate run no collective, so they may fail on one rank alone. */
static lm_status choose_model(lm_run *run, lm_model_config *config, lm_error *err) {
    LM_TRY(lm_data_open_corpus(&run->data, &run->options, &run->start, err));
    LM_TRY(lm_data_choose_tokenizer(&run->data, &run->options, &run->start, err));
    return lm_start_choose_config(config, &run->start, &run->options, run->data.tokenizer, err);
}

static lm_status check_save_dir(const lm_run *run, lm_error *err) {
    const char *save_dir = run->options.save_dir;
    if (run->comm->rank != 0 || !lm_is_folder(save_dir)) return LM_OK;
    bool is_finished = lm_trainer_is_finished(&run->trainer);
    if (!is_finished) LM_TRY(lm_settings_check_replaceable(save_dir, &run->start, err));
    LM_TRY(lm_metrics_check_replaceable(save_dir, run->start.is_in_save_dir, err));
    return is_finished ? LM_OK : lm_settings_check_device(&run->options, err);
}

static lm_status plan(lm_run *run, lm_model_config *config, lm_error *err) {
    lm_train_options *o = &run->options;
    lm_train_data *data = &run->data;
    lm_trainer *trainer = &run->trainer;
    LM_TRY(lm_data_open_loaders(data, o, &run->start, run->comm, config->vocab_size, err));
    lm_model_config_use_tokenizer(config, data->tokenizer);
    LM_TRY(lm_start_set_progress(trainer, &run->start, o, &data->corpus, data->loader.sequences, data->tokenizer,
                                 &config->linear, err));
    LM_TRY(check_save_dir(run, err));
    if (!lm_trainer_is_finished(trainer))
        LM_TRY(lm_data_try_batch(data, trainer->counts.sequences_seen, o->total_batch_size, err));
    LM_TRY(lm_trainer_plan(trainer, o, &run->device, config, data->loader.spec.capacity, err));
    return lm_trainer_is_finished(trainer) ? LM_OK : lm_inspector_check(&trainer->inspector, o->save_dir, err);
}

static lm_status check_data(lm_run *run, lm_error *err) {
    if (!lm_trainer_is_finished(&run->trainer))
        LM_TRY(lm_check_data_once(&run->data.corpus, run->comm, lm_clock_signal, err));
    for (int i = 0; i < run->options.validation.count; i++)
        LM_TRY(lm_check_data_once(&run->data.validation[i].corpus, run->comm, lm_clock_signal, err));
    return LM_OK;
}

static lm_status allocate(lm_run *run, lm_error *err) {
    LM_TRY(lm_plan_commit(&run->trainer.plan, &run->device, err));
    lm_memory_meter_pause(&run->memory, &run->device);
    LM_TRY(lm_start_load_tensors(&run->trainer, &run->start, err));
    lm_memory_meter_resume_with_tensors(&run->memory);
    return lm_device_check(&run->device, err);
}

static lm_status check_still_new(const char *save_dir, lm_error *err) {
    int64_t step;
    LM_TRY(lm_save_dir_newest_step(&step, save_dir, err));
    if (step < 0) return LM_OK;
    return lm_fail(err, "%s: another job saved a checkpoint there while this one was starting; run it again", save_dir);
}

static lm_status lease_new_save_dir(lm_run *run, lm_error *err) {
    const char *save_dir = run->options.save_dir;
    bool first = run->comm->rank == 0;
    LM_TRY(lm_agree(run->comm, first ? lm_make_folders(save_dir, err) : LM_OK, err));
    LM_TRY(acquire_lease(run, err));
    return lm_agree(run->comm, first ? check_still_new(save_dir, err) : LM_OK, err);
}

/* Later checkpoints are set aside before their lines leave the metrics, so no job can resume past those lines. */
static lm_status open_save_dir_on_rank_0(lm_run *run, lm_error *err) {
    const lm_start *start = &run->start;
    lm_checkpointer *checkpointer = &run->checkpointer;
    checkpointer->settings = lm_options_shaping_result(&run->options, run->data.corpus.hash);
    json_object_set_new(checkpointer->settings, LM_DEFAULTS_VERSION_KEY, json_integer(run->options.defaults_version));
    checkpointer->source = lm_provenance_of_checkpoints(start, &run->options, checkpointer->settings);
    LM_TRY(lm_checkpointer_tidy(checkpointer, start->is_in_save_dir, run->trainer.counts, err));
    const char *parent = start->kind == LM_START_CONTINUED ? start->source.folder.text : NULL;
    if (!start->is_in_save_dir) LM_TRY(lm_parent_metrics_save(run->lease.folder.text, parent, err));
    LM_TRY(lm_settings_save(run->lease.folder.text, &run->trainer, start, &run->data, err));
    int64_t resumed_step = start->is_in_save_dir ? checkpointer->saved_step : -1;
    LM_TRY(lm_inspector_rewind_files(run->lease.folder.text, resumed_step, err));
    return lm_metrics_open(&run->metrics, &run->lease, resumed_step, err);
}

static lm_status open_save_dir(lm_run *run, lm_error *err) {
    if (!lm_lease_is_held(&run->lease)) LM_TRY(lease_new_save_dir(run, err));
    bool is_host_limited = !lm_device_is_gpu(&run->device) && run->options.device.device_memory != LM_UNSET;
    run->checkpointer =
        (lm_checkpointer){&run->options,
                          &run->lease,
                          &run->trainer.optimizer,
                          run->comm,
                          .saved_step = run->trainer.counts.step,
                          .tokenizer = run->data.tokenizer,
                          .snapshot_limit = is_host_limited ? run->need.available - run->need.total : INT64_MAX};
    lm_status status =
        run->comm->rank == 0 ? lm_lease_check(&run->lease, open_save_dir_on_rank_0(run, err), err) : LM_OK;
    return lm_agree(run->comm, status, err);
}

static lm_status open_inspector(lm_run *run, lm_error *err) {
    lm_trainer *trainer = &run->trainer;
    if (lm_trainer_is_finished(trainer)) return LM_OK;
    if (run->options.inspection.copies_to_host)
        lm_log("the GPU is full, so the steps that log their tensors copy the weights to the host, which is slower");
    if (run->options.inspection.log_spectra_every > 0) lm_parallel_settle(&trainer->parallel);
    return lm_inspector_open(&trainer->inspector, run->lease.folder.text, trainer->counts.step, err);
}

lm_status lm_run_setup(lm_run *run, double launched, lm_error *err) {
    lm_train_options *o = &run->options;
    lm_model_config config = {0};
    LM_TRY(lease_existing_save_dir(run, err));
    LM_TRY(lm_start_find(&run->start, o, run->comm, err));
    LM_TRY(lm_provenance_check(&run->start, o, run->comm, err));
    LM_TRY(lm_device_open(&run->device, run->comm, &o->device, err));
    LM_TRY(lm_agree(run->comm, choose_model(run, &config, err), err));
    LM_TRY(lm_scenario_fit(&run->need, o, &run->device, &config, &run->start, err));
    LM_TRY(lm_agree(run->comm, plan(run, &config, err), err));
    LM_TRY(check_data(run, err));
    LM_TRY(lm_trainer_check_kernels(&run->trainer, err));
    LM_TRY(lm_agree(run->comm, allocate(run, err), err));
    lm_trainer_prepare(&run->trainer);
    LM_TRY(open_save_dir(run, err));
    LM_TRY(open_inspector(run, err));
    lm_report_setup(run);
    run->reports_to_wandb = o->report_to == LM_REPORT_TO_WANDB;
    if (run->reports_to_wandb && run->comm->rank == 0) lm_wandb_start(&run->wandb, o->save_dir, o->report_timeout);

    lm_time_limits limits = {launched, o->wall_time, o->checkpoint_interval};
    run->clock = lm_clock_start(run->comm, limits, lm_contents_total_bytes(&run->trainer.optimizer));
    run->evaluator = (lm_evaluator){&run->trainer, run->data.validation, &run->metrics, .clock = &run->clock};
    lm_evaluator_read_prompt(&run->evaluator, run->data.tokenizer);
    return LM_OK;
}

/* The wait must end before the job's time limit, and before the other ranks take rank 0 for dead. */
static void wait_for_wandb(lm_run *run, lm_status status) {
    lm_time_limits limits = run->clock.limits;
    double seconds = run->options.report_timeout, slow_timeout = run->options.watchdog.watchdog_slow_timeout;
    if (limits.wall_time > 0) seconds = fmin(seconds, fmax(1, (limits.launched + limits.wall_time - lm_now()) / 2));
    if (slow_timeout > 0) seconds = fmin(seconds, slow_timeout / 2);
    lm_watchdog_enter("the wait for wandb", -1);
    lm_watchdog_allow_slow_work();
    lm_wandb_finish(&run->wandb, status, seconds);
}

void lm_run_teardown(lm_run *run, lm_status status) {
    lm_evaluator_close(&run->evaluator);
    lm_metrics_close(&run->metrics);
    lm_checkpointer_close(&run->checkpointer);
    lm_inspector_free(&run->trainer.inspector); /* Only the lease leads to an unfinished gradient file. */
    lm_lease_release(&run->lease);
    lm_trainer_free(&run->trainer);
    lm_start_close(&run->start);
    lm_data_close(&run->data);
    lm_device_close(&run->device);
    if (run->reports_to_wandb) wait_for_wandb(run, status);
    lm_options_free(&run->options);
}
