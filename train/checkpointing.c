#include "train/checkpointing.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "train/settings.h"

/* One file on its way to or from the device. */
typedef struct {
    lm_h5 file;
    lm_device *device;
    bool saving;
    void *staging; /* one tensor, dense */
    int64_t staging_bytes;
} transfer;

static lm_status move_host_array(transfer *t, const char *name, lm_h5_shape shape, void *data, lm_error *err) {
    return t->saving ? lm_h5_put_checked(&t->file, name, shape, data, err)
                     : lm_h5_get_checked(&t->file, name, shape, data, err);
}

static bool all_finite(const float *values, int64_t count) {
    bool finite = true;
    for (int64_t i = 0; i < count; i++)
        finite &= isfinite(values[i]) != 0;
    return finite;
}

/* What belongs to a vector, such as a norm's gain, is a vector in the file too. */
static lm_h5_shape stored_shape(lm_tensor tensor, const lm_parameter *owner) {
    if (lm_parameter_shape(owner).rank == 1 && tensor.rows == 1) return (lm_h5_shape){tensor.dtype, 1, {tensor.cols}};
    return (lm_h5_shape){tensor.dtype, 2, {tensor.rows, tensor.cols}};
}

static lm_status move_tensor(transfer *t, const char *name, lm_tensor tensor, const lm_parameter *owner,
                             lm_error *err) {
    t->staging = lm_grow(t->staging, &t->staging_bytes, tensor.rows * tensor.cols * lm_dtype_bytes(tensor.dtype), 1);
    if (t->saving) t->device->download(t->device, t->staging, tensor);
    LM_TRY(lm_device_status(t->device, err));
    if (t->saving && tensor.dtype == LM_F32 && !all_finite(t->staging, tensor.rows * tensor.cols))
        return lm_fail(err, "%s: not finite, so the run has diverged and is not saved; lower --lr", name);
    LM_TRY(move_host_array(t, name, stored_shape(tensor, owner), t->staging, err));
    if (!t->saving) t->device->upload(t->device, tensor, t->staging);
    return LM_OK;
}

static lm_path state_name(const lm_slot *slot, const char *last_word) {
    return lm_path_of("%s.%s", slot->parameter->name, last_word);
}

static lm_status move_slot(transfer *t, lm_slot *slot, lm_error *err) {
    if (slot->parameter->frozen) return LM_OK;
    for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++)
        LM_TRY(move_tensor(t, state_name(slot, state->name).text, state->stored, slot->parameter, err));
    return move_host_array(t, state_name(slot, "step").text, (lm_h5_shape){LM_I64, 1, {1}}, &slot->steps, err);
}

static lm_status move_unit(lm_optimizer *optimizer, const char *folder, lm_checkpoint_part part, int unit, bool saving,
                           lm_error *err) {
    const lm_model *model = optimizer->model;
    const lm_unit *parameters = &model->parameters.units[unit];
    transfer t = {.device = model->device, .saving = saving};
    lm_status status = (saving ? lm_checkpoint_create_file : lm_checkpoint_open_file)(&t.file, folder, part, unit, err);
    for (const lm_parameter *p = parameters->first; p < parameters->end && !status; p++)
        status = part == LM_CHECKPOINT_WEIGHTS ? move_tensor(&t, p->name, lm_stored(model, p), p, err)
                                               : move_slot(&t, &optimizer->slots[p - model->parameters.list], err);
    if (!status && saving && part == LM_CHECKPOINT_WEIGHTS) status = lm_model_save_supports(model, &t.file, unit, err);
    if (!status && saving) status = lm_h5_publish(&t.file, err);
    lm_h5_close(&t.file);
    free(t.staging);
    return status;
}

static lm_status slot_fits(bool *fits, lm_h5 *file, const lm_slot *slot, lm_error *err) {
    *fits = slot->parameter->frozen || lm_h5_has_array(file, state_name(slot, "step").text);
    for (const lm_state *state = slot->states; state < slot->states + slot->state_count && *fits; state++) {
        lm_path name = state_name(slot, state->name);
        lm_h5_shape wanted = stored_shape(*state->tensor, slot->parameter), found = {0};
        if (lm_h5_has_array(file, name.text)) LM_TRY(lm_h5_get_shape(file, name.text, &found, err));
        *fits = found.dtype == wanted.dtype && found.rank == wanted.rank && found.dims[0] == wanted.dims[0] &&
                (wanted.rank == 1 || found.dims[1] == wanted.dims[1]);
    }
    return LM_OK;
}

lm_status lm_optimizer_state_fits(bool *fits, const lm_optimizer *optimizer, const char *folder, lm_error *err) {
    const lm_parameters *parameters = &optimizer->model->parameters;
    lm_status status = LM_OK;
    *fits = true;
    for (int unit = 0; unit < parameters->unit_count && *fits && !status; unit++) {
        lm_h5 file = {0};
        status = lm_checkpoint_open_file(&file, folder, LM_CHECKPOINT_OPTIMIZER, unit, err);
        for (const lm_parameter *p = parameters->units[unit].first; p < parameters->units[unit].end && *fits && !status;
             p++)
            status = slot_fits(fits, &file, &optimizer->slots[p - parameters->list], err);
        lm_h5_close(&file);
    }
    return status;
}

lm_status lm_restore_optimizer(lm_optimizer *optimizer, const char *folder, lm_error *err) {
    for (int unit = 0; unit < optimizer->model->parameters.unit_count; unit++)
        LM_TRY(move_unit(optimizer, folder, LM_CHECKPOINT_OPTIMIZER, unit, false, err));
    return LM_OK;
}

static lm_status write_own_units(lm_run *run, const char *draft, lm_error *err) {
    for (int unit = run->ranks->rank; unit < run->model.parameters.unit_count; unit += run->ranks->count) {
        LM_TRY(move_unit(&run->optimizer, draft, LM_CHECKPOINT_WEIGHTS, unit, true, err));
        LM_TRY(move_unit(&run->optimizer, draft, LM_CHECKPOINT_OPTIMIZER, unit, true, err));
    }
    return lm_device_check(&run->device, err);
}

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
    if (!status) status = lm_agree(ranks, write_own_units(run, draft.text, err), err);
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
