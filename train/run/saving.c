#include "train/run/saving.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"
#include "train/checkpoint/writing.h"
#include "train/run/lineage.h"
#include "train/run/settings.h"

/* Weights that give nothing finite may have diverged, and must not push the sound checkpoints out. */
bool lm_save_is_due(const lm_run *run) {
    int64_t update = run->counts.step, every = run->options.save_every;
    bool is_time = run->clock.agreed.save || (every > 0 && update / every > run->saved_update / every);
    return lm_run_is_finished(run) || (is_time && run->counts.consecutive_bad_steps == 0);
}

/* A checkpoint from among bad updates may hold diverged weights, and so replaces none. */
void lm_delete_surplus_checkpoints(lm_run *run) {
    int64_t count = run->options.keep_only_last_model ? 1 : run->options.keep_checkpoints;
    if (count > 0 && run->counts.consecutive_bad_steps == 0)
        lm_save_dir_keep_newest(&run->kept_checkpoints, run->claim.folder.text, run->saved_update, count);
}

/* Not with the folders above it, which would bring a lost claim back. */
static lm_status make_draft(const char *draft, lm_error *err) {
    return mkdir(draft, 0777) == 0 ? LM_OK : lm_write_failure(draft, err);
}

static lm_status complete(lm_run *run, const char *draft, const lm_unit_checksums *checksums, lm_error *err) {
    LM_TRY(lm_model_config_save(&run->model.config, lm_path_join(draft, LM_CONFIG_FILE).text,
                                lm_float_dtype_names[LM_F32], err));
    if (run->tokenizer->json) LM_TRY(lm_tokenizer_files_save(run->tokenizer, draft, err));
    LM_TRY(lm_metrics_sync(&run->metrics, err));
    lm_training_state state = {run->counts, run->loss_scale, lm_settings_shaping_result(run),
                               run->options.schedule.origin};
    json_object_set_new(state.settings, LM_DEFAULTS_VERSION_KEY, json_integer(run->options.defaults_version));
    state.source = lm_lineage_of_checkpoint(run, state.settings);
    lm_status status = lm_checkpoint_write_state(draft, &state, checksums, run->model.parameters.unit_count, err);
    json_decref(state.settings);
    json_decref(state.source);
    return status ? status : lm_save_dir_publish(run->claim.folder.text, run->counts.step, err);
}

static lm_status write_checkpoint(lm_run *run, const char *draft, lm_error *err) {
    const lm_comm *comm = run->comm;
    lm_unit_checksums *checksums = lm_alloc(run->model.parameters.unit_count, sizeof *checksums);
    lm_status status = lm_agree(comm, comm->rank == 0 ? make_draft(draft, err) : LM_OK, err);
    if (!status) status = lm_write_tensor_files(checksums, &run->optimizer, draft, err);
    if (!status && comm->rank == 0) status = complete(run, draft, checksums, err);
    free(checksums);
    return lm_agree(comm, lm_claim_check(&run->claim, status, err), err);
}

/* The first rank goes on to delete old checkpoints, so the time-out stays slow until the next collective is over. */
lm_status lm_save_checkpoint(lm_run *run, lm_error *err) {
    lm_watchdog_enter("the save of update", run->counts.step);
    lm_watchdog_allow_slow_work();
    lm_path draft = lm_checkpoint_draft_path(run->claim.folder.text, run->counts.step);
    bool first = run->comm->rank == 0;
    double started = lm_now();
    lm_parallel_settle(&run->parallel);

    lm_status status = write_checkpoint(run, draft.text, err);
    if (status) {
        if (first) lm_remove_tree(draft.text);
        return status;
    }
    run->saved_update = run->counts.step;
    lm_log("saved %s in %s", lm_checkpoint_path(run->options.save_dir, run->saved_update).text,
           lm_duration_text(lm_now() - started).text);
    if (first) lm_delete_surplus_checkpoints(run);
    lm_clock_note_save(&run->clock);
    return LM_OK;
}
