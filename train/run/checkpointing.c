#include "train/run/checkpointing.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"
#include "train/checkpoint/writing.h"
#include "train/run/settings.h"

static lm_status take_claim(lm_run *run, lm_error *err) {
    LM_TRY(lm_claim_take(&run->claim, run->options.save_dir, run->options.claim_timeout, run->ranks, err));
    return lm_agree(run->ranks, run->claim.ousted_live_job ? lm_metrics_replace_by_copy(&run->claim, err) : LM_OK, err);
}

lm_status lm_claim_existing_save_dir(lm_run *run, lm_error *err) {
    bool exists = run->options.save_dir && lm_is_folder(run->options.save_dir);
    lm_ranks_broadcast(run->ranks, &exists, sizeof exists, 0);
    return exists ? take_claim(run, err) : LM_OK;
}

static lm_status check_still_new(const char *save_dir, lm_error *err) {
    int64_t step;
    LM_TRY(lm_save_dir_newest_step(&step, save_dir, err));
    if (step < 0) return LM_OK;
    return lm_fail(err, "%s: another job saved a checkpoint there while this one was starting; run it again", save_dir);
}

static lm_status claim_new_save_dir(lm_run *run, lm_error *err) {
    const char *save_dir = run->options.save_dir;
    bool first = run->ranks->rank == 0;
    LM_TRY(lm_agree(run->ranks, first ? lm_make_folders(save_dir, err) : LM_OK, err));
    LM_TRY(take_claim(run, err));
    return lm_agree(run->ranks, first ? check_still_new(save_dir, err) : LM_OK, err);
}

/* A checkpoint from among bad updates may hold diverged weights, and so replaces none. */
static void delete_surplus(const lm_run *run) {
    int64_t count = run->options.keep_only_last_model ? 1 : run->options.keep_checkpoints;
    if (count > 0 && run->counts.bad_updates_in_a_row == 0)
        lm_save_dir_keep_newest(run->claim.folder.text, run->saved_update, count);
}

/* Skipped checkpoints leave before their lines in the metrics do, so no later start can resume beyond those. */
static lm_status put_in_order(lm_run *run, lm_error *err) {
    const char *folder = run->claim.folder.text;
    lm_save_dir_clear_leftovers(folder);
    if (run->was_in_save_dir) {
        LM_TRY(lm_save_dir_set_aside_after(folder, run->saved_update, err));
        delete_surplus(run);
    }
    LM_TRY(lm_settings_save(run, err));
    return lm_metrics_open(&run->metrics, &run->claim, run->was_in_save_dir ? run->saved_update : -1, err);
}

lm_status lm_open_save_dir(lm_run *run, lm_error *err) {
    if (!lm_claim_is_held(&run->claim)) LM_TRY(claim_new_save_dir(run, err));
    lm_status status = run->ranks->rank == 0 ? lm_claim_check(&run->claim, put_in_order(run, err), err) : LM_OK;
    LM_TRY(lm_agree(run->ranks, status, err));
    lm_ranks_broadcast(run->ranks, &run->metrics.resumes_after_score, sizeof(bool), 0);
    return LM_OK;
}

/* Not with the folders above it, which would bring a lost claim back. */
static lm_status make_draft(const char *draft, lm_error *err) {
    return mkdir(draft, 0777) == 0 ? LM_OK : lm_write_failure(draft, err);
}

static lm_status complete(lm_run *run, const char *draft, const lm_unit_checksums *checksums, lm_error *err) {
    LM_TRY(lm_model_config_save(&run->model.config, lm_path_join(draft, "config.json").text,
                                lm_float_dtype_names[LM_F32], err));
    if (run->tokenizer->json) LM_TRY(lm_tokenizer_files_save(run->tokenizer, draft, err));
    LM_TRY(lm_metrics_sync(&run->metrics, err));
    lm_training_state state = {run->counts, run->loss_scale, lm_settings_shaping_result(run),
                               run->options.schedule.origin};
    lm_status status = lm_checkpoint_write_state(draft, &state, checksums, run->model.parameters.unit_count, err);
    json_decref(state.settings);
    return status ? status : lm_save_dir_publish(run->claim.folder.text, run->counts.update_step, err);
}

static lm_status write_checkpoint(lm_run *run, const char *draft, lm_error *err) {
    const lm_ranks *ranks = run->ranks;
    lm_unit_checksums *checksums = lm_alloc(run->model.parameters.unit_count, sizeof *checksums);
    lm_status status = lm_agree(ranks, ranks->rank == 0 ? make_draft(draft, err) : LM_OK, err);
    if (!status) status = lm_write_tensor_files(checksums, &run->optimizer, draft, err);
    if (!status && ranks->rank == 0) status = complete(run, draft, checksums, err);
    free(checksums);
    return lm_agree(ranks, lm_claim_check(&run->claim, status, err), err);
}

lm_status lm_save_checkpoint(lm_run *run, lm_error *err) {
    lm_path draft = lm_checkpoint_draft_path(run->claim.folder.text, run->counts.update_step);
    bool first = run->ranks->rank == 0;
    double started = lm_now();
    lm_parallel_settle(&run->parallel);

    lm_status status = write_checkpoint(run, draft.text, err);
    if (status) {
        if (first) lm_remove_tree(draft.text);
        return status;
    }
    run->saved_update = run->counts.update_step;
    lm_log("saved %s in %s", lm_checkpoint_path(run->options.save_dir, run->saved_update).text,
           lm_duration_text(lm_now() - started).text);
    if (first) delete_surplus(run);
    return LM_OK;
}
