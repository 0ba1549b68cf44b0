#include "train/options/memory_options.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "train/options/cluster.h"

const char *const lm_sharding_names[] = {"none", "optimizer", "full", "hybrid", NULL};
static const char *const recomputings[] = {"none", "cheap", "block", NULL};
static const char *const storage_dtypes[] = {[LM_F32] = "float32", [LM_BF16] = "bfloat16", NULL};

#define OPTION(field, type) LM_OPTION(lm_memory_options, field, type)

const lm_option lm_memory_option_table[] = {
    {OPTION(sharding, LM_OPT_CHOICE), "none",
     "what is sharded over the ranks: none is DDP, optimizer is ZeRO-1, full is FSDP, and hybrid is HSDP (FSDP within "
     "each node)",
     .choices = lm_sharding_names},
    {OPTION(shard_group_size, LM_OPT_COUNT), NULL,
     "with --sharding hybrid, shard within each group of N consecutive ranks instead of within each node", .min = 1,
     .max = 1 << 20},
    {OPTION(activation_checkpointing, LM_OPT_CHOICE), "none",
     "what the backward pass recomputes to save memory: cheap recomputes the norms and SwiGLU, and block recomputes "
     "each whole block. Without a value, the option means block",
     .choices = recomputings, .acts_as_switch = true},
    {OPTION(per_layer, LM_OPT_SWITCH), NULL,
     "update each layer during the backward pass, so that the whole model's gradients are never stored"},
    {OPTION(project_early, LM_OPT_SWITCH), NULL,
     "GaLore and GoLore: compute, store and all-reduce only the projected gradient, except in steps that refresh the "
     "projector"},
    {OPTION(refresh_memory, LM_OPT_BYTES), "0",
     "with --project_early, the memory for full gradients during a refresh. More memory means fewer repeated backward "
     "passes. It is always enough for one block",
     .may_be_zero = true},
    {OPTION(master_weights, LM_OPT_SWITCH), "true",
     "keep float32 master weights; false keeps only bfloat16 weights, and updates them with stochastic rounding",
     .shapes_result = true},
    {OPTION(state_dtype, LM_OPT_CHOICE), "float32", "the dtype of the optimizer's moments and projectors",
     .choices = storage_dtypes, .shapes_result = true},
    {OPTION(grad_dtype, LM_OPT_CHOICE), "float32",
     "the dtype in which gradients are stored; bfloat16 accumulates them with stochastic rounding, and with "
     "--per_layer saves memory only on one rank",
     .choices = storage_dtypes, .shapes_result = true},
    {OPTION(reduce_dtype, LM_OPT_CHOICE), "float32",
     "the dtype in which the ranks all-reduce or reduce-scatter the gradients", .choices = storage_dtypes,
     .shapes_result = true},
    {OPTION(optimizer_batch_memory, LM_OPT_BYTES), NULL,
     "the scratch memory with which the optimizer updates many tensors in one kernel launch. It is halved until the "
     "run fits. The default is 512M on a GPU (64M with --per_layer), and 0 on a CPU",
     .may_be_zero = true},
    {NULL},
};

static lm_status check_per_layer(const lm_train_options *o, int world_size, lm_error *err) {
    const lm_method *method = o->optimizer.method;
    lm_path flag = method->per_layer ? lm_path_of("--optimizer %s", method->name) : lm_path_of("--per_layer");
    int64_t sequences = lm_ceil_div(o->total_batch_size, world_size);
    if (o->optimizer.options.grad_clipping > 0)
        return lm_refuse(err,
                         "%s: a layer is updated before the global norm is known, so clipping cannot be exact; give "
                         "--grad_clipping 0, or to clip, leave per_layer out",
                         flag.text);
    if (o->device.dtype == LM_F16)
        return lm_refuse(err,
                         "%s: a layer is updated before an overflow in float16 could skip the step; give --dtype "
                         "bfloat16",
                         flag.text);
    if (o->batch_size == LM_UNSET || o->batch_size >= sequences) return LM_OK;
    return lm_refuse(err,
                     "%s: no gradient is kept, so there is no gradient accumulation; give --%s %" PRId64
                     " and no --gradient_accumulation, or a lower --total_batch_size, or spread that over more ranks",
                     flag.text, o->foreign.micro_batch_size != LM_UNSET ? "micro_batch_size" : "batch_size", sequences);
}

static lm_status check_early_projection(const lm_train_options *o, lm_error *err) {
    const lm_linear_form *form = lm_peft_form(&o->peft);
    if (!o->optimizer.method->projects_only)
        return lm_refuse(err,
                         "--project_early: --optimizer %s needs the whole gradient; leave it out, or use a galore or "
                         "golore optimizer",
                         o->optimizer.method->name);
    if (form->basis_optimizer || form == lm_linear_forms[0]) return LM_OK;
    return lm_refuse(err,
                     "--project_early: it needs plain dense layers, and not those of --peft_model %s; leave one out",
                     lm_peft_model_of(&o->peft)->name);
}

lm_status lm_memory_options_check(const lm_train_options *o, int world_size, lm_error *err) {
    const lm_memory_options *memory = &o->memory;
    LM_TRY(lm_cluster_check_groups(o, world_size, err));
    if (!memory->master_weights && o->device.dtype != LM_BF16)
        return lm_refuse(err,
                         "--master_weights false: it keeps the weights in bfloat16, but the type is %s; give "
                         "--dtype bfloat16",
                         lm_float_dtype_names[o->device.dtype]);
    if (lm_memory_options_per_layer(memory, o->optimizer.method)) LM_TRY(check_per_layer(o, world_size, err));
    return memory->project_early ? check_early_projection(o, err) : LM_OK;
}

static void log_sharding(const lm_memory_options *memory, const lm_shards *shards) {
    const char *name = lm_sharding_names[memory->sharding];
    int replicas = lm_shards_replica_count(shards), size = shards->storage.group_size;
    if (memory->sharding != LM_SHARD_NONE && size == 1)
        lm_log("there is one rank%s, so --sharding %s has nothing to shard", replicas > 1 ? " in each group" : "",
               name);
    else if (memory->sharding == LM_SHARD_HYBRID)
        lm_log("--sharding hybrid has %d group%s of %d ranks", replicas, replicas == 1 ? "" : "s", size);
    if (memory->sharding != LM_SHARD_HYBRID && memory->shard_group_size != LM_UNSET)
        lm_log("--shard_group_size has no effect under --sharding %s", name);
}

void lm_memory_options_log_notices(const lm_memory_options *memory, const lm_optimizer *optimizer) {
    log_sharding(memory, optimizer->setup.shards);
    if (optimizer->bases && optimizer->options.grad_clipping > 0)
        lm_log("--grad_clipping needs the whole gradient in every step, so --project_early saves memory but no time; "
               "every step takes the passes that --plan shows for a refresh");
    if (memory->refresh_memory > 0 && !optimizer->pool.entries)
        lm_log("--refresh_memory has an effect only under --project_early, without per-layer updates");
    if (memory->grad_dtype == LM_BF16 && !optimizer->setup.shards->storage.bf16_gradients)
        lm_log("per-layer updates on several ranks keep a gradient only in the fp32 buffer in which it is summed, so "
               "--grad_dtype bfloat16 has no effect");
    if (memory->reduce_dtype == LM_BF16 && !optimizer->setup.shards->storage.reduces_bf16)
        lm_log("there is one rank, so --reduce_dtype bfloat16 has no effect");
    if (memory->project_early && !optimizer->bases)
        lm_log("--project_early has no effect under --peft_model %s, whose gradients are projected already",
               lm_form_of(&optimizer->model->config.linear)->name);
}
