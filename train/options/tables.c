/* The rows of lm-train's own options, and the groups of its command line. */
#include "train/options/options.h"

#define OPTION(field, type) LM_OPTION(lm_train_options, field, type)
#define ROWS .min = 1, .max = LM_MAX_BATCH_SEQUENCES

static const lm_option model_options[] = {
    {OPTION(model_config, LM_OPT_TEXT), NULL,
     "a stock model such as llama_60m, or a Hugging Face config.json, to start from random weights", "NAME|FILE"},
    {OPTION(init_from, LM_OPT_TEXT), NULL, "start from the weights of a checkpoint or a Hugging Face folder", "DIR"},
    {OPTION(continue_from, LM_OPT_TEXT), NULL,
     "go on from another run's weights, optimizer state, update and data position", "DIR"},
    {OPTION(reset_schedule, LM_OPT_SWITCH), NULL,
     "start the schedule and the rows again: after --continue_from, or where save_dir's run had other data"},
    {OPTION(seed, LM_OPT_COUNT), "42", "for the initial weights, the order of rows and other draws",
     .shapes_result = true},
    {NULL},
};

static const lm_option data_options[] = {
    {OPTION(data_path, LM_OPT_TEXT), NULL, "a dataset .h5 or a token .bin", "PATH", .required = true},
    {OPTION(tokenizer_path, LM_OPT_TEXT), NULL, "the tokenizer of a bare .bin, for the export", "FILE|DIR"},
    {OPTION(layout, LM_OPT_CHOICE), NULL,
     "how rows are cut; by default pad, which must be named if it uses under a tenth of the tokens, or stream for a "
     "bare .bin",
     .choices = lm_layout_names, .shapes_result = true},
    {OPTION(max_length, LM_OPT_COUNT), "256", "tokens in a row", .min = 1, .max = LM_MAX_LENGTH, .shapes_result = true},
    {OPTION(shuffle, LM_OPT_SWITCH), "true", "false takes the rows in file order", .shapes_result = true},
    {OPTION(total_batch_size, LM_OPT_COUNT), NULL,
     "rows in an update; by default batch_size x gradient_accumulation x ranks", .min = 1, .shapes_result = true},
    {OPTION(batch_size, LM_OPT_COUNT), NULL,
     "a micro-batch holds at most batch_size x max_length tokens; by default about 4,096, or on a GPU 16,384 to "
     "65,536. auto takes the most that fit",
     "N|auto", ROWS, .takes_auto = true},
    {OPTION(gradient_accumulation, LM_OPT_COUNT), NULL, "another way to give total_batch_size", ROWS},
    {NULL},
};

static const lm_option run_options[] = {
    {OPTION(save_dir, LM_OPT_TEXT), NULL,
     "for checkpoints and metrics; a run there is resumed. By default a new folder in checkpoints/", "DIR"},
    {OPTION(save_every, LM_OPT_COUNT), "10000", "updates between checkpoints; 0 saves only at the end"},
    {OPTION(checkpoint_interval, LM_OPT_REAL), "0", "also save after this long without a checkpoint; 0 is off",
     "SECONDS"},
    {OPTION(keep_checkpoints, LM_OPT_COUNT), "0",
     "once a checkpoint is safe, delete all but the newest N; 0 keeps all"},
    {OPTION(keep_only_last_model, LM_OPT_SWITCH), NULL, "keep one checkpoint, whatever --keep_checkpoints says"},
    {OPTION(claim_timeout, LM_OPT_REAL), "60", "another job may take save_dir over when this one is silent for so long",
     "SECONDS", .min = 0.1, .max = 86400},
    {OPTION(wall_time, LM_OPT_REAL), "0", "save and exit 75 before this time limit; 0 is off", "SECONDS"},
    {OPTION(stop_after, LM_OPT_COUNT), NULL, "save after this update and exit 75", .min = 1},
    {OPTION(max_bad_updates, LM_OPT_COUNT), "5",
     "an update whose loss or gradient is not finite is skipped; this many in a row end the run", .min = 1},
    {OPTION(max_train_tokens, LM_OPT_COUNT), NULL, "sets num_training_steps to this over total_batch_size x max_length",
     .min = 1},
    {OPTION(max_epochs, LM_OPT_REAL), NULL, "bounds the run, and sets its length when nothing else does", .max = 1e6},
    {OPTION(val_data_path, LM_OPT_TEXT), NULL, "data to evaluate on, periodically and at the end", "PATH"},
    {OPTION(allow_val_overlap, LM_OPT_SWITCH), NULL,
     "accept a --val_data_path that is the training data, or shares a source file with it"},
    {OPTION(eval_every, LM_OPT_COUNT), "5000", "updates between evaluations; 0 evaluates only at the end"},
    {OPTION(eval_max_tokens, LM_OPT_COUNT), "10M", "evaluate on whole rows, in file order, until this many targets",
     .min = 1},
    {OPTION(eval_at_begining, LM_OPT_SWITCH), NULL, "evaluate before the first update too"},
    {OPTION(prompt, LM_OPT_TEXT), NULL, "log how the model continues this text at each checkpoint",
     .may_be_empty = true},
    {NULL},
};

static const lm_option question_options[] = {
    {OPTION(plan, LM_OPT_SWITCH), NULL,
     "print the memory, traffic and checkpoint size that the run would have; needs no GPU and no data",
     .stands_alone = true},
    {OPTION(ranks, LM_OPT_COUNT), NULL, "the number of ranks that --plan plans for", .min = 1, .max = 8192},
    {OPTION(json, LM_OPT_SWITCH), NULL, "print the plan as one JSON object, with exact counts of bytes"},
    {OPTION(self_test, LM_OPT_SWITCH), NULL,
     "compare the device's operations with the CPU's, in every type or in --dtype", .stands_alone = true},
    {OPTION(self_test_only, LM_OPT_TEXT), NULL, "only the checks with this in their names, such as attention"},
    {OPTION(list_methods, LM_OPT_SWITCH), NULL, "print each optimizer and form of layer as JSON", .stands_alone = true},
    {OPTION(list_recipes, LM_OPT_SWITCH), NULL, "print each recipe's name and summary", .stands_alone = true},
    {OPTION(print_options, LM_OPT_SWITCH), NULL, "print what the options come to, as JSON for --config",
     .stands_alone = true},
    {NULL},
};

static const lm_option label_options[] = {
    {OPTION(wandb_project_name, LM_OPT_TEXT), NULL,
     "the project in the wandb sync command that the log gives; nothing is sent"},
    {OPTION(model_name, LM_OPT_TEXT), NULL, "recorded in settings.json and in TensorBoard's events"},
    {OPTION(name, LM_OPT_TEXT), NULL, "recorded in settings.json and in TensorBoard's events"},
    {OPTION(tags, LM_OPT_TEXT), NULL, "recorded in settings.json and in TensorBoard's events"},
    {NULL},
};

void lm_train_options_declare(lm_command *command, lm_train_options *o, lm_optimizer *optimizer) {
    *command = (lm_command){
        .program = "lm-train",
        .summary = "Trains a LLaMA-style model. Runs alone, or under mpiexec or srun. The same command resumes a run.",
        .usage = "--recipe NAME | --model_config FILE | --init_from DIR  --data_path PATH --save_dir DIR [options]",
        .examples = "  lm-train --recipe galore_60m --data_path data/train.h5 --save_dir runs/galore\n"
                    "  mpiexec -n 4 lm-train --model_config llama_60m --data_path data/train.h5 \\\n"
                    "      --val_data_path data/validation.h5 --total_batch_size 512 --lr 1e-3 --save_dir runs/60m\n"
                    "  lm-train --config runs/60m/settings.json --seed 1 --save_dir runs/60m-seed1\n"
                    "  lm-train --recipe galore_7b --plan --ranks 8 --device_memory 80G --sharding full\n",
        .groups = {{"Recipe", lm_recipe_option_table, &o->recipe, .is_unsaved = true},
                   {"Model", model_options, o},
                   {"Sizes that replace the config's", lm_shape_option_table, &o->shape},
                   {"Data and batches", data_options, o},
                   {"Saving, stopping and evaluating", run_options, o},
                   {"Length and rate", lm_schedule_option_table, &o->schedule}},
        .takes_config = true,
    };
    lm_command_add_group(command, (lm_option_group){"Memory and ranks", lm_fitting_option_table, &o->fitting});
    lm_layers_add_options(&o->layers, command);
    lm_optimizer_add_options(optimizer, command);
    lm_command_add_group(command, (lm_option_group){"Device", lm_device_option_table, &o->device});
    lm_command_add_group(command, (lm_option_group){"Dead or frozen ranks", lm_watchdog_option_table, &o->watchdog});
    lm_command_add_group(command,
                         (lm_option_group){"Loss scaling, in float16", lm_loss_scale_option_table, &o->loss_scale});
    lm_command_add_group(command, (lm_option_group){"Samples, with --prompt", lm_sampling_option_table, &o->sampling});
    lm_command_add_group(command, (lm_option_group){"Labels", label_options, o});
    lm_command_add_group(command, (lm_option_group){"Instead of training", question_options, o, .is_unsaved = true});
    lm_authors_add_options(&o->authors, command);
    lm_translation_add_options(&o->foreign, command);
}
