#include "train/checkpoint/checkpointer.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"
#include "train/checkpoint/writer.h"

/* A checkpoint that is saved while steps are being skipped for NaN may hold diverged weights, so it never causes an
 * older one to be deleted. */
static void delete_surplus(lm_checkpointer *c, lm_progress_counts counts) {
    int64_t keep = c->options->keep_only_last_model ? 1 : c->options->keep_checkpoints;
    if (keep > 0 && counts.consecutive_bad_steps == 0)
        lm_save_dir_keep_newest(&c->kept, c->lease->folder.text, c->saved_step, keep);
}

lm_status lm_checkpointer_tidy(lm_checkpointer *c, bool starts_in_save_dir, lm_progress_counts counts, lm_error *err) {
    lm_save_dir_clear_leftovers(c->lease->folder.text);
    if (!starts_in_save_dir) return LM_OK;
    LM_TRY(lm_save_dir_set_aside_after(c->lease->folder.text, c->saved_step, err));
    delete_surplus(c, counts);
    return LM_OK;
}

/* A periodic checkpoint waits while steps are being skipped for NaN, since the weights may have diverged. */
bool lm_checkpointer_is_due(const lm_checkpointer *c, lm_progress_counts counts, bool interval_has_passed) {
    int64_t every = c->options->save_every;
    bool is_time = interval_has_passed || (every > 0 && counts.step / every > c->saved_step / every);
    return is_time && counts.consecutive_bad_steps == 0;
}

/* The folders above the draft are not made, since that would bring a lost lease back. */
static lm_status make_draft(const char *draft, lm_error *err) {
    return mkdir(draft, 0777) == 0 ? LM_OK : lm_write_failure(draft, err);
}

static lm_status complete_draft(const lm_checkpointer *c, const lm_model *model, const lm_training_state *state,
                                const lm_unit_checksums *checksums, const char *draft, lm_error *err) {
    LM_TRY(lm_model_config_save(&model->config, lm_path_join(draft, LM_CONFIG_FILE).text, lm_float_dtype_names[LM_F32],
                                err));
    if (c->tokenizer->json) LM_TRY(lm_tokenizer_files_save(c->tokenizer, draft, err));
    LM_TRY(lm_checkpoint_write_state(draft, state, checksums, model->parameters.unit_count, err));
    return lm_save_dir_publish(c->lease->folder.text, state->counts.step, err);
}

/* Rank 0 goes on to delete old checkpoints, so the watchdog's time-out stays long until the next collective is over. */
lm_status lm_checkpointer_save(lm_checkpointer *c, const lm_optimizer *optimizer, lm_progress_counts counts,
                               lm_loss_scale loss_scale, lm_error *err) {
    const lm_model *model = optimizer->model;
    const lm_comm *comm = model->device->comm;
    lm_training_state state = {counts, loss_scale, c->settings, c->options->schedule.origin, c->source};
    lm_path draft = lm_checkpoint_draft_path(c->lease->folder.text, counts.step);
    double started = lm_now();
    lm_watchdog_allow_slow_work();

    lm_unit_checksums *checksums = lm_alloc(model->parameters.unit_count, sizeof *checksums);
    lm_status status = lm_agree(comm, comm->rank == 0 ? make_draft(draft.text, err) : LM_OK, err);
    if (!status) status = lm_writer_save_tensors(checksums, optimizer, draft.text, err);
    if (!status && comm->rank == 0) status = complete_draft(c, model, &state, checksums, draft.text, err);
    free(checksums);
    status = lm_agree(comm, lm_lease_check(c->lease, status, err), err);
    if (status && comm->rank == 0) lm_remove_tree(draft.text);
    LM_TRY(status);

    c->saved_step = counts.step;
    lm_log("saved %s in %s", lm_checkpoint_path(c->options->save_dir, c->saved_step).text,
           lm_duration_text(lm_now() - started).text);
    if (comm->rank == 0) delete_surplus(c, counts);
    return LM_OK;
}

void lm_checkpointer_close(lm_checkpointer *c) {
    free(c->kept.items);
    json_decref(c->settings);
    json_decref(c->source);
    *c = (lm_checkpointer){0};
}
