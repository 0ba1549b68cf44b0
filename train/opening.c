#include "train/opening.h"

#include <stdlib.h>

#include "common/model/data_check.h"
#include "train/checkpoint/contents.h"
#include "train/checkpoint/signals.h"
#include "train/planning/sizing.h"
#include "train/run/announcement.h"
#include "train/run/folder.h"
#include "train/run/inputs.h"
#include "train/run/kernel_check.h"
#include "train/run/memory.h"
#include "train/run/ownership.h"
#include "train/run/settings.h"
#include "train/run/start.h"

/* open_inputs, plan_run and allocate_run hold no collective, so they may fail on one rank alone. */
static lm_status open_inputs(lm_run *run, lm_model_config *config, lm_error *err) {
    LM_TRY(lm_corpus_open(&run->corpus, run->options.data_path, err));
    return lm_run_choose_model(run, config, err);
}

static lm_status plan_run(lm_run *run, lm_model_config *config, lm_error *err) {
    LM_TRY(lm_run_open_data(run, config->vocab_size, err));
    lm_model_config_use_tokenizer(config, run->tokenizer);
    LM_TRY(lm_start_place(run, &config->linear, err));
    LM_TRY(lm_check_records_replaceable(run, err));
    if (!lm_run_is_finished(run)) {
        LM_TRY(lm_settings_check_device(run, err));
        LM_TRY(lm_run_try_first_batch(run, err));
    }

    return lm_run_plan_memory(run, config, run->loader.spec.capacity, err);
}

static lm_status check_data(lm_run *run, lm_error *err) {
    if (!lm_run_is_finished(run)) LM_TRY(lm_check_data_once(&run->corpus, run->comm, lm_signal_received, err));
    return lm_check_data_once(&run->validation.corpus, run->comm, lm_signal_received, err);
}

static lm_status allocate_run(lm_run *run, lm_error *err) {
    LM_TRY(lm_plan_commit(&run->plan, &run->device, err));
    LM_TRY(lm_start_fill_tensors(run, err));
    return lm_device_check(&run->device, err);
}

lm_status lm_run_open(lm_run *run, lm_error *err) {
    lm_model_config config = {0};
    LM_TRY(lm_claim_existing_save_dir(run, err));
    LM_TRY(lm_start_find(run, err));
    LM_TRY(lm_device_open(&run->device, run->comm, &run->options.device, err));
    LM_TRY(lm_agree(run->comm, open_inputs(run, &config, err), err));
    LM_TRY(lm_run_fit(run, &config, err));
    LM_TRY(lm_agree(run->comm, plan_run(run, &config, err), err));
    LM_TRY(check_data(run, err));
    LM_TRY(lm_run_check_kernels(run, err));
    LM_TRY(lm_agree(run->comm, allocate_run(run, err), err));
    lm_run_prepare_memory(run);
    LM_TRY(lm_open_save_dir(run, err));
    lm_run_announce(run);
    lm_samples_open(run);
    lm_time_limits limits = {run->launched, run->options.wall_time, run->options.checkpoint_interval};
    run->clock = lm_clock_start(run->comm, limits, lm_checkpoint_bytes(&run->optimizer));
    return LM_OK;
}

void lm_run_close(lm_run *run) {
    lm_samples_close(&run->samples);
    lm_metrics_close(&run->metrics);
    lm_claim_release(&run->claim);
    free(run->kept_checkpoints.items);
    lm_run_free_memory(run);
    lm_model_source_close(&run->source);
    json_decref(run->source_identity);
    json_decref(run->saved.settings);
    lm_tokenizer_files_free(&run->named_tokenizer);
    lm_scoring_data_close(&run->validation);
    lm_loader_close(&run->loader);
    lm_corpus_close(&run->corpus);
    lm_device_close(&run->device);
    lm_recipe_free(&run->options.recipe);
    lm_command_free(&run->command);
}
