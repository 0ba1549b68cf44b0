#include "train/options/translation.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"

static const lm_option_alias aliases[] = {
    {"learning_rate", "lr"},
    {"eval_at_beginning", "eval_at_begining"},
    {"dtype", "dtype", "bf16", "bfloat16"},
    {"dtype", "dtype", "fp16", "float16"},
    {"dtype", "dtype", "fp32", "float32"},
    {"state_dtype", "state_dtype", "bf16", "bfloat16"},
    {"state_dtype", "state_dtype", "fp32", "float32"},
    {"grad_dtype", "grad_dtype", "bf16", "bfloat16"},
    {"grad_dtype", "grad_dtype", "fp32", "float32"},
    {"reduce_dtype", "reduce_dtype", "bf16", "bfloat16"},
    {"reduce_dtype", "reduce_dtype", "fp32", "float32"},
    {"device", "device", "cuda:[0-9]", "cuda"},
    {"device", "device", "cuda:[0-9][0-9]", "cuda"},
    /* PEP, and the methods' authors */
    {"dataset_path", "data_path"},
    {"resume_from", "continue_from"},
    {"alpha", "galore_scale"},
    {"DeltaT", "update_gap"},
    {"scale", "galore_scale"},
    {"project", "wandb_project_name"},
    {"optimizer", "optimizer", "apollo", "apollo_adamw"},
    {"optimizer", "optimizer", "spam", "spam_adamw"},
    {"optimizer", "optimizer", "stablespam", "stable_spam_adamw"},
    {"optimizer", "optimizer", "loro_adamw", "loro_optimizer"},
    {"optimizer", "optimizer", "adamw8bit", "adam8bit"},
    {"optimizer", "optimizer", "q_*",
     .refusal = "it trains int8 weights, which lm-train does not have; leave out the q_ and the quantization flags"},
    {"peft_model", "peft_model", "full", "full-rank"},
    {"scheduler", "scheduler", "cosine_restart", "cosine_loro"},
    /* ReLoRA */
    {"lora_r", "rank"},
    {"distributed_type", "sharding"},
    {"distributed_type", "sharding", "ddp", "none"},
    {"distributed_type", "sharding", "fsdp", "full"},
    {"warmed_up_model", "continue_from"},
    {"continue_from_peft", "continue_from"},
    {"clip_grad_norm", "grad_clipping"},
    {"run_name", "name"},
    {"optimizer", "optimizer", "adam_zero", "adamw"},
    {"load_optimizer_state_on_resume", "load_optimizer_state_on_resume", "[f0]*",
     .refusal = "--continue_from always takes the optimizer's state; give --init_from for the weights alone"},
    /* PyTorch's FSDP, as Hugging Face's Trainer and Accelerate, llama-recipes and torchtitan name it */
    {"fsdp", "sharding"},
    {"fsdp_sharding_strategy", "sharding"},
    {"sharding_strategy", "sharding"},
    {"sharding", "sharding", "no_shard*", "none"},
    {"sharding", "sharding", "shard_grad_op*", "optimizer"},
    {"sharding", "sharding", "full_shard*", "full"},
    {"sharding", "sharding", "*hybrid_shard*", "hybrid"},
    {"sharding", "sharding", "hsdp", "hybrid"},
    {"sharding_group_size", "shard_group_size"},
    {"data_parallel_shard_degree", "shard_group_size"},
    /* Argonne */
    {"checkpoint_dir", "save_dir"},
    {"grad_clip", "grad_clipping"},
    {"gradient_checkpointing", "activation_checkpointing"},
    {"precision", "dtype"},
    {"schedule", "scheduler"},
    {"schedule", "scheduler", "cosine", "cosine_floor"},
    /* SmolLlama */
    {"beta_1", "adam_beta1"},
    {"beta_2", "adam_beta2"},
    {"clip", "grad_clipping"},
    {"epochs", "max_epochs"},
    {"eps", "adam_eps"},
    {"eval_iters", "eval_every"},
    {"gradient_accumulation_steps", "gradient_accumulation"},
    {"max_lr", "lr"},
    {"save_checkpoint_dir", "save_dir"},
    {"save_checkpoint_iter", "save_every"},
    {"total_iters", "num_training_steps"},
    {"warmup_iters", "warmup_steps"},
    {"weight_decay_optim", "weight_decay"},
    {NULL},
};

#define OPTION(field, type) LM_OPTION(lm_foreign_options, field, type), NULL

static const lm_option translated_options[] = {
    {OPTION(use_peft, LM_OPT_SWITCH), "ReLoRA: use LoRA layers, which merge if --relora is given"},
    {OPTION(force_keep_original, LM_OPT_SWITCH),
     "ReLoRA: with --use_peft from random weights, keep a frozen W of zeros beside the factors"},
    {OPTION(block_size, LM_OPT_COUNT),
     "the same as --max_length, but --total_batch_size then counts tokens instead of sequences", .min = 1,
     .max = LM_MAX_LENGTH},
    {OPTION(micro_batch_size, LM_OPT_COUNT), "the same as --batch_size, which it overrides", .min = 1,
     .max = LM_MAX_BATCH_SEQUENCES},
    {OPTION(min_lr, LM_OPT_REAL), "the final learning rate; it sets --min_lr_ratio"},
    {OPTION(eval_check, LM_OPT_COUNT),
     "the batches in each evaluation; it sets --eval_max_tokens to N x batch_size x max_length", .min = 1, .max = 1e6},
    {NULL},
};

#define IGNORED(name, value, reason) #name, LM_OPT_IGNORED, .help = (reason), .value_name = (value)

static const char NEVER_READ[] = "the trainer that has this flag never uses it";
static const char NO_WANDB[] = "--report_to alone decides whether a run is sent to wandb";
static const char NO_QUANTIZATION[] = "it tunes quantization, which is off";
static const char RESTORED[] = "--continue_from always takes the optimizer's state";

static const lm_option ignored_options[] = {
    {IGNORED(workers, "N", "token files need no loader processes")},
    {IGNORED(single_gpu, NULL, "a run without mpiexec or srun has one rank")},
    {IGNORED(use_hf_model, NULL, "the model always equals Hugging Face's")},
    {IGNORED(hf_dataset, NULL, "the data comes from --data_path")},
    {IGNORED(no_slice, NULL, "no document is ever skipped")},
    {IGNORED(start_tokenizing_idx, "N", "a continued run seeks to its next sequence")},
    {IGNORED(train_ln, NULL, "the norm weights are always trained")},
    {IGNORED(flash_attention, NULL, "there is one attention kernel for each device")},
    {IGNORED(torch_compile, NULL, "the kernels are compiled already")},
    {IGNORED(torch_compile_mode, "NAME", "the kernels are compiled already")},
    {IGNORED(base_dir, "DIR", "the data comes from --data_path")},
    {IGNORED(load_local, NULL, "the data comes from --data_path")},
    {IGNORED(distributed_port, "N", "MPI connects the ranks")},
    {IGNORED(profile, NULL, "it starts PyTorch's profiler")},
    {IGNORED(autoresume, NULL, "a run in --save_dir is always resumed")},
    {IGNORED(save_ckpt, NULL, "checkpoints are always saved")},
    {IGNORED(restore_optimizer, NULL, RESTORED)},
    {IGNORED(load_optimizer_state_on_resume, NULL, RESTORED)},
    {IGNORED(unset_wandb, NULL, NO_WANDB)},
    {IGNORED(with_tracking, NULL, NO_WANDB)},
    {IGNORED(wandb_watch, NULL, NO_WANDB)},
    {IGNORED(comment, "TEXT", NO_WANDB)},
    {IGNORED(weight_bits, "N", NO_QUANTIZATION)},
    {IGNORED(weight_group_size, "N", NO_QUANTIZATION)},
    {IGNORED(proj_bits, "N", NO_QUANTIZATION)},
    {IGNORED(proj_group_size, "N", NO_QUANTIZATION)},
    {IGNORED(act_bits, "N", NO_QUANTIZATION)},
    {IGNORED(act_group_size, "N", NO_QUANTIZATION)},
    {IGNORED(act_topk, "N", NO_QUANTIZATION)},
    {IGNORED(gamma_proj, "N", NO_QUANTIZATION)},
    {IGNORED(queue_size, "N", NO_QUANTIZATION)},
    {IGNORED(cos_threshold, "X", NO_QUANTIZATION)},
    {IGNORED(stochastic_round, NULL, NO_QUANTIZATION)},
    {IGNORED(act_stochastic, NULL, NO_QUANTIZATION)},
    {IGNORED(simulation, NULL, NO_QUANTIZATION)},
    {IGNORED(use_double_quant, NULL, NO_QUANTIZATION)},
    {IGNORED(grad_accu_steps, "N", NEVER_READ)},
    {IGNORED(precondition, NULL, NEVER_READ)},
    {IGNORED(precon_type, "NAME", NEVER_READ)},
    {IGNORED(f_decay, "X", NEVER_READ)},
    {IGNORED(n_freq, "N", NEVER_READ)},
    {IGNORED(fourier_scale, "X", NEVER_READ)},
    {IGNORED(gradient_control, NULL, NEVER_READ)},
    {IGNORED(sweep_seed, NULL, NEVER_READ)},
    {IGNORED(val_epochs, "N", NEVER_READ)},
    {NULL},
};

static const char NOTES[] =
    "Without --relora, --use_peft means --peft_model lora on a trained model or with --force_keep_original, and "
    "low-rank otherwise. From random weights it also means --factor_init alone, except under --recipe "
    "relora_torchrun.\n"
    "The recipes argonne and smollama set --block_size, so their batch counts tokens, rounded down to whole "
    "sequences. To count sequences, give --max_length with --total_batch_size.\n"
    "SmolLlama's own code has heads / no_kv_heads key/value heads, so its default of 2 is 4 here. With a new "
    "--embeddings_dims, the queries keep their share of the width, which is twice the width in SmolLlama.\n"
    "--device cuda:N selects the Nth visible GPU. Several ranks each take their own instead.\n";

void lm_translation_add_options(lm_foreign_options *options, lm_command *command) {
    command->aliases = aliases;
    lm_command_add_group(command,
                         (lm_option_group){"Flags of other trainers", translated_options, options, true, NOTES});
    lm_command_add_group(command,
                         (lm_option_group){"Flags of other trainers that are accepted and ignored, with the reason",
                                           ignored_options, NULL, true});
}

/* This finds whether their flag is given and beats ours. One source cannot give both. */
static lm_status decides(bool *theirs_decides, lm_command *command, const char *theirs, const char *ours,
                         lm_error *err) {
    lm_option_source source = lm_command_source(command, theirs);
    if (source != LM_FROM_DEFAULT && source == lm_command_source(command, ours))
        return lm_refuse(err, "--%s and --%s set the same thing; leave one out", theirs, ours);
    *theirs_decides = source > lm_command_source(command, ours);
    return LM_OK;
}

/* --total_batch_size has the unit of the length that was given with it, or that it was given on top of. */
static bool total_counts_tokens(const lm_command *command) {
    for (lm_option_source source = lm_command_source(command, "total_batch_size"); source > LM_FROM_DEFAULT; source--) {
        if (lm_command_text(command, "block_size", source)) return true;
        if (lm_command_text(command, "max_length", source)) return false;
    }
    return lm_command_given(command, "block_size");
}

static lm_status translate_batch(lm_train_options *o, lm_command *command, lm_error *err) {
    bool by_block_size;
    LM_TRY(decides(&by_block_size, command, "block_size", "max_length", err));
    if (by_block_size) o->max_length = o->foreign.block_size;
    lm_command_overrule(command, "batch_size", "micro_batch_size");
    if (o->foreign.micro_batch_size != LM_UNSET) o->batch_size = o->foreign.micro_batch_size;

    int64_t tokens = o->total_batch_size;
    if (tokens == LM_UNSET || !total_counts_tokens(command)) return LM_OK;
    if (tokens < o->max_length)
        return lm_refuse(err,
                         "--total_batch_size: with --block_size it counts tokens, and %" PRId64
                         " are less than a sequence of %" PRId64 "; raise it, or give --max_length to count sequences",
                         tokens, o->max_length);
    o->total_batch_size = tokens / o->max_length;
    if (tokens % o->max_length != 0)
        lm_log("--total_batch_size is rounded down to %" PRId64 " whole sequences", o->total_batch_size);
    return LM_OK;
}

static lm_status translate_evaluation(lm_train_options *o, lm_command *command, lm_error *err) {
    bool by_batches;
    LM_TRY(decides(&by_batches, command, "eval_check", "eval_max_tokens", err));
    if (!by_batches) return LM_OK;
    if (o->batch_size < 1) return lm_refuse(err, "--eval_check: it counts batches; give --batch_size too, as a number");
    o->eval_max_tokens = o->foreign.eval_check * o->batch_size * o->max_length;
    return LM_OK;
}

static lm_status translate_min_lr(lm_train_options *o, lm_command *command, lm_error *err) {
    bool is_absolute;
    double last = o->foreign.min_lr, peak = o->schedule.lr;
    LM_TRY(decides(&is_absolute, command, "min_lr", "min_lr_ratio", err));
    if (!is_absolute) return LM_OK;
    if (last > peak) return lm_refuse(err, "--min_lr: %g is above the peak learning rate of %g; lower it", last, peak);
    o->schedule.min_lr_ratio = last > 0 ? last / peak : 0;
    return LM_OK;
}

/* ReLoRA's recipe has the factors' defaults, which its full-rank runs would report as set in vain. */
static void drop_recipes_factors(lm_command *command) {
    static const char *const names[] = {"lora_alpha", "lora_dropout", "relora_reset"};
    for (int i = 0; i < LM_COUNT_OF(names); i++)
        if (lm_command_source(command, names[i]) == LM_FROM_RECIPE) lm_command_unset(command, names[i]);
    if (lm_command_source(command, "rank") == LM_FROM_RECIPE && !lm_command_given(command, "optimizer"))
        lm_command_unset(command, "rank");
}

/* From scratch, ReLoRA's trainer draws both factors, and its W is zero or absent. */
static lm_status translate_peft(lm_train_options *o, lm_command *command, lm_error *err) {
    bool by_switch;
    LM_TRY(decides(&by_switch, command, "use_peft", "peft_model", err));
    bool factored = by_switch && o->foreign.use_peft, from_scratch = !o->init_from && !o->continue_from;
    if (o->foreign.force_keep_original && !factored) lm_log("--force_keep_original has no effect without --use_peft");
    if (!by_switch) return LM_OK;
    const char *form = !factored                                         ? "full-rank"
                       : lm_command_given(command, "relora")             ? "relora"
                       : !from_scratch || o->foreign.force_keep_original ? "lora"
                                                                         : "low-rank";
    if (!factored) drop_recipes_factors(command);
    if (factored && from_scratch && o->peft.factor_init < 0) o->peft.factor_init = LM_FACTORS_ALONE;
    return lm_command_set(command, "peft_model", form, lm_command_source(command, "use_peft"), err);
}

/* --device cuda:N is the Nth of the visible cards. It is too late to narrow CUDA_VISIBLE_DEVICES: an MPI that knows
 * CUDA has started the driver, which reads that once. */
static void choose_card(lm_device_options *options, const lm_command *command, int world_size) {
    const char *device = lm_command_written(command, "device");
    const char *colon = device ? strchr(device, ':') : NULL;
    if (!colon) return;
    options->gpu_index = (int)strtol(colon + 1, NULL, 10);
    if (world_size > 1) lm_log("--device %s names one card, but each rank takes its own", device);
}

lm_status lm_translation_apply(lm_train_options *o, int world_size, lm_error *err) {
    lm_command *command = &o->command;
    LM_TRY(translate_batch(o, command, err));
    LM_TRY(translate_evaluation(o, command, err));
    LM_TRY(translate_min_lr(o, command, err));
    LM_TRY(translate_peft(o, command, err));
    choose_card(&o->device, command, world_size);
    return LM_OK;
}
