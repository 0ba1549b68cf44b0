#include "train/run/memory.h"

#include "train/step/early_projection.h"

static lm_storage storage_of(const lm_run *run) {
    const lm_fitting *fitting = &run->options.fitting;
    const lm_method *method = run->optimizer.method;
    bool splits = method->split_grain && !lm_cycles_need_whole_tensors(&run->options.layers);
    return (lm_storage){.trains = true,
                        .sharding = run->comm->world_size > 1 ? fitting->sharding : LM_SHARD_NONE,
                        .split_grain = splits ? method->split_grain() : 0,
                        .per_layer = lm_updates_per_layer(fitting, method),
                        .without_masters = !fitting->master_weights};
}

/* The workspace comes before the activations, so that it is counted in full where they share their room. */
lm_status lm_run_plan_memory(lm_run *run, const lm_model_config *config, int64_t capacity, lm_error *err) {
    const lm_train_options *o = &run->options;
    lm_setup setup = {.schedule = &o->schedule,
                      .rank = o->layers.rank,
                      .resets_moments = lm_layers_periods(&o->layers, &o->schedule).reset > 0,
                      .narrow_state = o->fitting.state_dtype == LM_BF16};
    lm_model_plan(&run->model, &run->plan, &run->device, config, (lm_dtype)o->device.dtype, storage_of(run));
    LM_TRY(lm_optimizer_declare(&run->optimizer, &run->plan, &run->model, setup, err));
    LM_TRY(lm_cycles_declare(&run->cycles, &o->layers, &run->optimizer, err));
    LM_TRY(lm_optimizer_plan_batches(&run->optimizer, o->fitting.optimizer_batch_memory, err));
    if (o->fitting.project_early && config->linear.form == LM_LAYERS_DENSE) lm_early_projection_plan(&run->optimizer);
    lm_pass_plan(&run->pass, &run->plan, &run->model, capacity, o->max_length, o->fitting.activation_checkpointing);
    lm_parallel_open(&run->parallel, &run->pass, &run->optimizer);
    return LM_OK;
}

void lm_run_prepare_memory(lm_run *run) {
    lm_pass_prepare(&run->pass);
    lm_early_projection_publish(&run->optimizer);
    lm_parallel_publish_weights(&run->parallel, true);
}

void lm_run_free_memory(lm_run *run) {
    lm_parallel_close(&run->parallel);
    lm_plan_free(&run->plan);
    lm_cycles_free(&run->cycles);
    lm_optimizer_free(&run->optimizer);
    lm_pass_free(&run->pass);
    lm_model_free(&run->model);
}
