#include "evaluate/loading.h"

#include "common/base/log.h"
#include "common/self_test/startup_check.h"

void lm_loading_add_options(lm_command *command, lm_loading *loading) {
    lm_command_add_group(command, (lm_option_group){"Device", lm_device_option_table, &loading->device_options});
    lm_command_add_group(command,
                         (lm_option_group){"Dead or frozen ranks", lm_watchdog_option_table, &loading->watchdog});
}

lm_status lm_loading_open_device(lm_loading *loading, const lm_comm *comm, lm_error *err) {
    if (loading->has_device) return LM_OK;
    lm_watchdog_set_timeouts(loading->watchdog);
    LM_TRY(lm_device_open(&loading->device, comm, &loading->device_options, err));
    loading->has_device = true;
    return LM_OK;
}

/* Factors that are merged give sums that 16 bits do not hold. */
static lm_dtype weight_dtype(const lm_loading *loading) {
    bool stays_narrow = loading->generates && loading->device.widens_weights &&
                        loading->device_options.dtype == LM_F32 && lm_linear_is_dense(&loading->source.config.linear);
    return stays_narrow ? loading->source.weights.narrow_type : (lm_dtype)loading->device_options.dtype;
}

lm_status lm_loading_plan(lm_loading *loading, const char *checkpoint, const lm_comm *comm, lm_error *err) {
    lm_path folder;
    lm_watchdog_set_timeouts(loading->watchdog);
    LM_TRY(lm_model_source_find(&folder, checkpoint, LM_CHECKPOINT_WEIGHTS, lm_readers_of(comm), err));
    LM_TRY(lm_loading_open_device(loading, comm, err));
    LM_TRY(lm_agree(comm, lm_model_source_open(&loading->source, folder.text, err), err));

    /* Linear layers are merged into dense ones where they can be, since those are the fastest. */
    lm_model_config config = loading->source.config;
    if (lm_linear_is_mergeable(&config.linear)) config.linear = (lm_linear_config){0};
    lm_model_declare(&loading->model, &config, &loading->device, (lm_dtype)loading->device_options.dtype);
    lm_model_plan_weights(&loading->model, &loading->plan, weight_dtype(loading), false);
    return LM_OK;
}

lm_status lm_loading_open_tokenizer(lm_loading *loading, const char *path, const char *eos_token, lm_error *err) {
    const lm_model_source *source = &loading->source;
    if (!path && !source->tokenizer.json)
        return lm_refuse(err, "%s: has no tokenizer.json; name the model's tokenizer with --tokenizer_path",
                         source->folder.text);
    LM_TRY(lm_tokenizer_open(&loading->tokenizer, &loading->tokenizer_files, path ? path : source->folder.text,
                             eos_token, err));
    if (path && !lm_tokenizer_encodes_like(&source->tokenizer, &loading->tokenizer_files))
        lm_log("warning: %s is another tokenizer than the one in %s; check that their ids agree", path,
               source->folder.text);
    return LM_OK;
}

/* Formulas add biases and fill the KV cache. */
static lm_status check_kernels(lm_loading *loading, int64_t max_seqlen, lm_error *err) {
    bool has_factors = !lm_linear_is_dense(&loading->source.config.linear);
    lm_kernel_usage usage = {.config = &loading->model.config,
                             .dtype = loading->model.dtype,
                             .weight_dtype =
                                 weight_dtype(loading) == loading->model.dtype ? LM_F32 : weight_dtype(loading),
                             .tf32 = loading->device_options.tf32,
                             .max_seqlen = max_seqlen,
                             .groups = {.generation = loading->generates, .factors = has_factors}};
    lm_status status = lm_startup_check(&loading->device, &usage, err);
    loading->device_is_faulty = status != LM_OK;
    return status;
}

lm_status lm_loading_commit(lm_loading *loading, int64_t max_seqlen, lm_error *err) {
    LM_TRY(check_kernels(loading, max_seqlen, err));
    lm_status status = lm_plan_commit(&loading->plan, &loading->device, err);
    if (!status) status = lm_model_load(&loading->model, &loading->source, NULL, err);
    if (!status) lm_model_prepare(&loading->model);
    return lm_agree(loading->device.comm, status, err);
}

void lm_loading_unload(lm_loading *loading) {
    lm_plan_free(&loading->plan);
    lm_model_free(&loading->model);
    lm_model_source_close(&loading->source);
}

void lm_loading_close(lm_loading *loading) {
    lm_loading_unload(loading);
    lm_tokenizer_free(loading->tokenizer);
    lm_tokenizer_files_free(&loading->tokenizer_files);
    lm_device_close(&loading->device);
}

enum { BYTES_AT_ONCE = 1 << 30 };

void *lm_broadcast_array(const lm_comm *comm, void *items, int64_t count, size_t item_bytes) {
    char *copy = comm->rank == 0 ? items : lm_alloc(count, item_bytes);
    for (int64_t at = 0, bytes = count * (int64_t)item_bytes; at < bytes; at += BYTES_AT_ONCE)
        lm_comm_broadcast(comm, copy + at, (int)lm_min(bytes - at, BYTES_AT_ONCE), 0);
    return copy;
}
