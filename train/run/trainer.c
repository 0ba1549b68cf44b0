#include "train/run/trainer.h"

#include "common/self_test/startup_check.h"
#include "train/options/cluster.h"
#include "train/options/memory_options.h"

static lm_storage storage_of(const lm_train_options *o, bool projects_early, int world_size) {
    const lm_memory_options *memory = &o->memory;
    const lm_method *method = o->optimizer.method;
    bool splits = method->split_grain && !lm_relora_needs_whole_tensors(&o->peft);
    bool per_layer = lm_memory_options_per_layer(memory, method);
    int group_size = lm_cluster_shard_group_size(&o->cluster, memory, world_size);
    lm_sharding sharding = memory->sharding == LM_SHARD_HYBRID ? LM_SHARD_FULL : memory->sharding;
    return (lm_storage){.sharding = group_size > 1 ? sharding : LM_SHARD_NONE,
                        .group_size = group_size,
                        .split_grain = splits ? method->split_grain() : 0,
                        .per_layer = per_layer,
                        .pooled_gradients = projects_early && !per_layer,
                        .without_masters = !memory->master_weights,
                        .bf16_gradients = memory->grad_dtype == LM_BF16 && (!per_layer || world_size == 1),
                        .reduces_bf16 = memory->reduce_dtype == LM_BF16 && world_size > 1};
}

/* The workspace comes before the activations, so that it is counted in full where they share an arena. */
lm_status lm_trainer_plan(lm_trainer *trainer, const lm_train_options *o, lm_device *device,
                          const lm_model_config *config, int64_t capacity, lm_error *err) {
    trainer->options = o;
    trainer->device = device;
    trainer->optimizer = o->optimizer;
    lm_setup setup = {.shards = &trainer->shards,
                      .groups = &trainer->groups,
                      .schedule = &o->schedule,
                      .rank = o->peft.rank,
                      .resets_moments = lm_peft_periods(&o->peft, &o->schedule).reset > 0,
                      .bf16_state = o->memory.state_dtype == LM_BF16};
    LM_TRY(lm_param_groups_parse(&trainer->groups, o->optimizer.options.param_group, err));
    lm_model_declare_frozen(&trainer->model, config, device, (lm_dtype)o->device.dtype,
                            lm_param_groups_freezer(&trainer->groups));
    trainer->groups.target_modules = o->peft.target_modules;
    LM_TRY(lm_param_groups_apply(&trainer->groups, &trainer->model, err));
    trainer->model.head.z_loss = (float)o->z_loss;
    bool projects_early = o->memory.project_early && lm_linear_is_dense(&config->linear);
    lm_shards_plan(&trainer->shards, &trainer->model, &trainer->plan,
                   storage_of(o, projects_early, device->comm->world_size));
    LM_TRY(lm_optimizer_declare(&trainer->optimizer, &trainer->plan, setup, err));
    LM_TRY(lm_relora_declare(&trainer->relora, &o->peft, &trainer->optimizer, err));
    LM_TRY(lm_optimizer_plan_batches(&trainer->optimizer, o->memory.optimizer_batch_memory, err));
    if (projects_early) lm_early_projection_plan(&trainer->optimizer, o->memory.refresh_memory);
    lm_model_plan_activations(&trainer->model, &trainer->plan, capacity, o->max_length,
                              o->memory.activation_checkpointing);
    lm_inspector_plan(&trainer->inspector, o->inspection, &trainer->shards, &trainer->plan);
    lm_parallel_open(&trainer->parallel, &trainer->optimizer, &trainer->inspector);
    return LM_OK;
}

static bool has_8bit_state(const lm_trainer *trainer) {
    for (int i = 0; i < trainer->model.parameters.count; i++)
        for (int state = 0; state < trainer->optimizer.slots[i].state_count; state++)
            if (trainer->optimizer.slots[i].states[state].stored.dtype == LM_U8) return true;
    return false;
}

/* A group counts as used unless the planned run rules it out, so a new optimizer is covered as it stands.
 * Samples are drawn without a KV cache. */
lm_status lm_trainer_check_kernels(lm_trainer *trainer, lm_error *err) {
    const lm_model_config *config = &trainer->model.config;
    lm_kernel_usage usage = {.config = config,
                             .dtype = trainer->model.dtype,
                             .tf32 = trainer->options->device.tf32,
                             .reduces_bf16 = trainer->shards.storage.reduces_bf16,
                             .max_seqlen = trainer->options->max_length,
                             .groups = {.training = true,
                                        .dropout = config->dropout > 0 || config->linear.dropout > 0,
                                        .attention_dropout = config->attention_dropout > 0,
                                        .z_loss = trainer->model.head.z_loss > 0,
                                        .factors = true,
                                        .adam_8bit = has_8bit_state(trainer),
                                        .linalg = trainer->optimizer.workspace.linalg_bytes > 0 ||
                                                  trainer->options->inspection.log_spectra_every > 0}};
    return lm_startup_check(trainer->device, &usage, err);
}

void lm_trainer_prepare(lm_trainer *trainer) {
    lm_model_prepare(&trainer->model);
    lm_early_projection_publish(&trainer->optimizer);
    lm_parallel_publish_weights(&trainer->parallel, true);
}

void lm_trainer_swap_weights(lm_trainer *trainer) {
    if (!trainer->optimizer.has_evaluation_weights) return;
    lm_parallel_settle(&trainer->parallel);
    lm_optimizer_swap_weights(&trainer->optimizer);
    lm_parallel_publish_weights(&trainer->parallel, false);
    lm_parallel_settle(&trainer->parallel);
}

void lm_trainer_free(lm_trainer *trainer) {
    lm_parallel_close(&trainer->parallel);
    lm_plan_free(&trainer->plan);
    lm_inspector_free(&trainer->inspector);
    lm_relora_free(&trainer->relora);
    lm_optimizer_free(&trainer->optimizer);
    lm_shards_free(&trainer->shards);
    lm_model_free(&trainer->model);
    lm_param_groups_free(&trainer->groups);
}
