/* lm-train's command line. The layers, the schedule, the optimizer and the device declare their own options. */
#pragma once

#include "common/data/loader.h"
#include "common/generation/sampler.h"
#include "common/runtime/runtime.h"
#include "common/runtime/watchdog.h"
#include "train/layers/layers.h"
#include "train/options/authors.h"
#include "train/options/fitting.h"
#include "train/options/former_defaults.h"
#include "train/options/recipe.h"
#include "train/options/shape.h"
#include "train/options/translation.h"
#include "train/step/loss_scale.h"
#include "train/step/optimizer.h"
#include "train/step/schedule.h"

typedef struct lm_train_options {
    const char *model_config, *init_from, *continue_from;
    bool reset_schedule;

    const char *data_path, *val_data_path, *tokenizer_path;
    lm_layout layout;
    int64_t max_length, batch_size, total_batch_size, gradient_accumulation, seed;
    bool shuffle;

    int64_t max_train_tokens, stop_after, max_bad_updates;
    double max_epochs;
    const char *length_from; /* the name of the one of these two that set num_training_steps, or NULL */

    const char *save_dir;
    int64_t save_every, keep_checkpoints, eval_every, eval_max_tokens;
    double checkpoint_interval, claim_timeout, wall_time;
    bool keep_only_last_model, eval_at_begining, allow_val_overlap;

    const char *prompt;
    lm_sampling sampling;

    const char *wandb_project_name, *model_name, *name, *tags;

    bool self_test, list_methods, list_recipes, print_options, plan, json;
    int64_t ranks; /* that the run has, or is planned for */
    const char *self_test_only;

    int defaults_version; /* of the run that save_dir holds, or else the newest */
    lm_recipe recipe;
    lm_foreign_options foreign;
    lm_authors_options authors;
    lm_shape_options shape;
    lm_fitting fitting;
    lm_layer_options layers;
    lm_schedule schedule;
    lm_loss_scale_options loss_scale;
    lm_device_options device;
    lm_watchdog_options watchdog;
} lm_train_options;

void lm_train_options_declare(lm_command *command, lm_train_options *options, lm_optimizer *optimizer);

/* Collective. Declares, parses, and resolves all that does not depend on the data or the device. */
LM_CHECKED lm_status lm_train_options_parse(lm_train_options *options, lm_optimizer *optimizer, lm_command *command,
                                            const lm_comm *comm, int argc, char **argv, lm_error *err);
