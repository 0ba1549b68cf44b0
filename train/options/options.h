/* These are lm-train's options. The layers, the schedule, the optimizer and the device declare their own options. */
#pragma once

#include "common/data/loader.h"
#include "common/generation/sampler.h"
#include "common/model/llama.h"
#include "common/runtime/runtime.h"
#include "common/runtime/watchdog.h"
#include "train/inspection/inspector.h"
#include "train/options/recipe.h"
#include "train/options/val_sets.h"
#include "train/peft/peft_options.h"
#include "train/step/optimizer.h"
#include "train/step/schedule.h"

#define LM_HIGHEST_LOSS_SCALE 0x1p40

/* These sizes, under SmolLlama's names, replace those of the model's config. */
typedef struct {
    int64_t embeddings_dims, no_of_heads, no_kv_heads, no_of_decoder_layers, vocab_size;
} lm_size_options;

enum { LM_MAX_PLANNED_RANKS = 8192 };

/* --plan is given these options, and a run takes its own node for every node. Bandwidths are in GB/s. */
typedef struct {
    int64_t nodes, ranks_per_node;
    double intra_node_bandwidth, inter_node_bandwidth;

    /* The remaining members are not command-line options. */
    bool is_described; /* The command gives one of the options. */
    bool is_this_job;  /* The ranks are the launcher's, and not planned ones. */
} lm_cluster_options;

/* These options fit a run into memory and shard it. docs/large-models.md says when to use which. */
typedef struct {
    lm_sharding sharding;
    int64_t shard_group_size;
    lm_recompute activation_checkpointing;
    bool per_layer, project_early, master_weights;
    int state_dtype, grad_dtype, reduce_dtype; /* Each is LM_F32 or LM_BF16. */
    int64_t optimizer_batch_memory, refresh_memory;
} lm_memory_options;

/* translation.c folds these flags of other trainers into our own options. */
typedef struct {
    bool use_peft, force_keep_original;
    int64_t block_size, micro_batch_size, eval_check;
    double min_lr;
} lm_foreign_options;

/* authors.c folds these flags of the methods' own trainers into our own options. */
typedef struct {
    const char *training_config, *model_name_or_path, *model_revision, *megatron_dataset_config;
    int64_t resume_step;
    double beta2, momentum, dampening;
    int model_type;
    bool Golore, Relora;

    int64_t loro_freq, loro_refresh_freq, cosine_restart_freq, loro_attn_rank, loro_mlp_rank;
    int loro_scope, loro_type, loro_refresh, loro_init, loro_lr_scaler, cosine_restart_warmup;
} lm_authors_options;

/* The command points into this struct, so a copy serves only for reading values. */
typedef struct {
    lm_command command; /* The command knows how each option was written, and in which source. */

    const char *model_config, *init_from, *continue_from;
    bool reset_schedule;

    const char *data_path, *val_data_path, *val_set, *tokenizer_path;
    lm_val_sets validation; /* These are the sets of val_data_path and val_set together. */
    lm_layout layout;
    int64_t max_length, batch_size, total_batch_size, gradient_accumulation, seed;
    bool shuffle;
    bool batch_size_was_auto; /* This is set once batch_size has the value that auto chose. */

    int64_t max_train_tokens, stop_after, max_bad_updates;
    double max_epochs;
    const char *length_from; /* This is "max_train_tokens" or "max_epochs" if that set num_training_steps. */
    double z_loss, loss_scale;
    int64_t loss_scale_window;

    const char *save_dir;
    int64_t save_every, keep_checkpoints, eval_every, eval_max_tokens;
    double checkpoint_interval, claim_timeout, wall_time;
    bool background_save, keep_only_last_model, eval_at_begining, allow_val_overlap;

    const char *prompt;
    lm_sampling sampling;

    const char *wandb_project_name, *entity, *model_name, *name, *tags;
    enum { LM_REPORT_TO_NONE, LM_REPORT_TO_WANDB } report_to;
    double report_timeout;

    bool self_test, list_methods, list_recipes, print_options, plan, json;
    int64_t ranks; /* The run has this world size, or --plan plans for it. */
    lm_cluster_options cluster;
    const char *self_test_only;

    int defaults_version; /* This is the version of the run in save_dir, or else the newest. */
    lm_recipe recipe;
    lm_foreign_options foreign;
    lm_authors_options authors;
    lm_size_options sizes;
    lm_memory_options memory;
    lm_inspection_options inspection;
    lm_peft_options peft;
    lm_schedule schedule;
    lm_optimizer optimizer; /* This has only the method and its options. A trainer declares the state in a copy. */
    lm_device_options device;
    lm_watchdog_options watchdog;
} lm_train_options;

/* The call is collective. It declares and parses the options, and resolves all that needs neither data nor device. */
LM_CHECKED lm_status lm_options_parse(lm_train_options *options, const lm_comm *comm, int argc, char **argv,
                                      lm_error *err);
void lm_options_free(lm_train_options *options);

/* This returns the settings that shape the result, which a checkpoint records. The caller releases them. */
json_t *lm_options_shaping_result(const lm_train_options *options, uint64_t data_hash);

LM_CHECKED lm_status lm_options_apply_sizes(lm_model_config *config, const lm_size_options *options,
                                            const lm_tokenizer_files *tokenizer, lm_error *err);
void lm_options_log_size_notices(const lm_model_config *config, const lm_size_options *options);
