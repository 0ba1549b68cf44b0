#include "train/run/kernel_check.h"

#include "common/self_test/startup_check.h"

static bool has_8bit_state(const lm_run *run) {
    for (int i = 0; i < run->optimizer.held_count; i++)
        for (int state = 0; state < run->optimizer.held[i]->state_count; state++)
            if (run->optimizer.held[i]->states[state].stored.dtype == LM_U8) return true;
    return false;
}

/* A group counts as used unless the planned run rules it out, so a new optimizer is covered as it stands.
 * Samples are drawn without a KV cache. */
static lm_kernel_groups kernels_used_by(const lm_run *run) {
    const lm_model_config *config = &run->model.config;
    bool uses_linalg = run->optimizer.workspace.linalg_bytes > 0;
    return (lm_kernel_groups){.training = true,
                              .dropout = config->dropout > 0 || config->linear.dropout > 0,
                              .attention_dropout = config->attention_dropout > 0,
                              .formulas = true,
                              .batched_matmul = true,
                              .adam = true,
                              .adam_8bit = has_8bit_state(run),
                              .gather_scatter = true,
                              .svd = uses_linalg,
                              .qr = uses_linalg,
                              .eigh = uses_linalg};
}

lm_status lm_run_check_kernels(lm_run *run, lm_error *err) {
    lm_kernel_usage usage = {.config = &run->model.config,
                             .dtype = run->model.dtype,
                             .tf32 = run->options.device.tf32,
                             .max_seqlen = run->options.max_length,
                             .groups = kernels_used_by(run)};
    return lm_startup_check(&run->device, &usage, err);
}
