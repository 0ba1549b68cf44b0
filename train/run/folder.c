#include "train/run/folder.h"

#include "common/base/output.h"
#include "train/run/saving.h"
#include "train/run/settings.h"

static lm_status take_claim(lm_run *run, lm_error *err) {
    LM_TRY(lm_claim_take(&run->claim, run->options.save_dir, run->options.claim_timeout, run->comm, err));
    return lm_agree(run->comm, run->claim.ousted_live_job ? lm_metrics_replace_by_copy(&run->claim, err) : LM_OK, err);
}

lm_status lm_claim_existing_save_dir(lm_run *run, lm_error *err) {
    bool exists = run->options.save_dir && lm_is_folder(run->options.save_dir);
    lm_comm_broadcast(run->comm, &exists, sizeof exists, 0);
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
    bool first = run->comm->rank == 0;
    LM_TRY(lm_agree(run->comm, first ? lm_make_folders(save_dir, err) : LM_OK, err));
    LM_TRY(take_claim(run, err));
    return lm_agree(run->comm, first ? check_still_new(save_dir, err) : LM_OK, err);
}

/* Skipped checkpoints leave before their lines in the metrics do, so no later start can resume beyond those. */
static lm_status put_in_order(lm_run *run, lm_error *err) {
    const char *folder = run->claim.folder.text;
    lm_save_dir_clear_leftovers(folder);
    if (run->was_in_save_dir) {
        LM_TRY(lm_save_dir_set_aside_after(folder, run->saved_update, err));
        lm_delete_surplus_checkpoints(run);
    }
    LM_TRY(lm_settings_save(run, err));
    return lm_metrics_open(&run->metrics, &run->claim, run->was_in_save_dir ? run->saved_update : -1, err);
}

lm_status lm_open_save_dir(lm_run *run, lm_error *err) {
    if (!lm_claim_is_held(&run->claim)) LM_TRY(claim_new_save_dir(run, err));
    lm_status status = run->comm->rank == 0 ? lm_claim_check(&run->claim, put_in_order(run, err), err) : LM_OK;
    LM_TRY(lm_agree(run->comm, status, err));
    lm_comm_broadcast(run->comm, &run->metrics.resumed_score, sizeof run->metrics.resumed_score, 0);
    return LM_OK;
}
