#include "train/checkpointing.h"

#include "common/base/log.h"
#include "train/checkpoint/writing.h"
#include "train/settings.h"

static lm_status complete(lm_run *run, const char *draft, lm_error *err) {
    LM_TRY(lm_model_config_save(&run->model.config, lm_path_join(draft, "config.json").text,
                                lm_float_dtype_names[LM_F32], err));
    if (run->tokenizer->json) LM_TRY(lm_tokenizer_files_save(run->tokenizer, draft, err));
    LM_TRY(lm_metrics_sync(&run->metrics, err));
    lm_training_state state = {run->counts, run->loss_scale, lm_settings_shaping_result(run),
                               run->options.schedule.origin};
    lm_status status = lm_checkpoint_publish(run->options.save_dir, &state, run->model.parameters.unit_count, err);
    json_decref(state.settings);
    return status;
}

lm_status lm_save_checkpoint(lm_run *run, lm_error *err) {
    const lm_ranks *ranks = run->ranks;
    const char *save_dir = run->options.save_dir;
    lm_path draft = lm_checkpoint_draft_path(save_dir, run->counts.update_step);
    bool first = ranks->rank == 0;
    double started = lm_now();
    lm_parallel_settle(&run->parallel);

    lm_status status =
        lm_agree(ranks, first ? lm_checkpoint_begin(save_dir, run->counts.update_step, err) : LM_OK, err);
    if (!status) status = lm_write_tensor_files(&run->optimizer, draft.text, err);
    if (!status) status = lm_agree(ranks, first ? complete(run, draft.text, err) : LM_OK, err);
    if (status) {
        if (first) lm_remove_tree(draft.text);
        return status;
    }
    run->saved_update = run->counts.update_step;
    lm_log("saved %s in %s", lm_checkpoint_path(save_dir, run->saved_update).text,
           lm_duration_text(lm_now() - started).text);
    if (first && run->options.keep_only_last_model) lm_checkpoint_remove_older(save_dir, run->saved_update);
    return LM_OK;
}
