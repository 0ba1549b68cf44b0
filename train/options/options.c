#include "train/options/options.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/memory.h"

#define OPTION(field, type) LM_OPTION(lm_train_options, field, type)
#define ROWS .min = 1, .max = LM_MAX_BATCH_ROWS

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
    {OPTION(layout, LM_OPT_CHOICE), NULL, "how rows are cut; by default pad, or stream for a bare .bin",
     .choices = lm_layout_names, .shapes_result = true},
    {OPTION(max_length, LM_OPT_COUNT), "256", "tokens in a row", .min = 1, .max = LM_MAX_LENGTH, .shapes_result = true},
    {OPTION(shuffle, LM_OPT_SWITCH), "true", "false takes the rows in file order", .shapes_result = true},
    {OPTION(total_batch_size, LM_OPT_COUNT), NULL,
     "rows in an update; by default batch_size x gradient_accumulation x ranks", .min = 1, .shapes_result = true},
    {OPTION(batch_size, LM_OPT_COUNT), NULL,
     "a micro-batch holds at most batch_size x max_length tokens; by default about 4,096, or 16,384 on a GPU. auto "
     "takes the most that fit",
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

/* The command line beats --config, and that beats --recipe, also where they say one thing with different options. */
/* A recipe's period that equals another of its periods, or stands in for it, follows the user's value of that one. */
static lm_status follow_periods(lm_command *command, lm_error *err) {
    if (lm_command_source(command, "loro_period") == LM_FROM_RECIPE)
        lm_command_overrule(command, "cycle_length", "loro_period");
    const char *cycle = lm_command_text(command, "cycle_length", LM_FROM_RECIPE);
    const char *merges = lm_command_text(command, "relora", LM_FROM_RECIPE);
    if (!cycle || !merges || strcmp(cycle, merges) != 0) return LM_OK;
    lm_option_source source = lm_command_source(command, "relora");
    if (source <= lm_command_source(command, "cycle_length")) return LM_OK;
    return lm_command_set(command, "cycle_length", lm_command_text(command, "relora", source), source, err);
}

static void settle_rivals(lm_command *command) {
    static const char *const rivals[][2] = {
        {"init_from", "continue_from"},
        {"total_batch_size", "gradient_accumulation"},
        {"keep_checkpoints", "keep_only_last_model"},
        {"optimizer_random_pruning", "optimizer_magnitude_pruning"},
    };
    static const char *const models[] = {"init_from", "continue_from", "model_config"};
    for (int i = 0; i < LM_COUNT_OF(rivals); i++) {
        lm_command_overrule(command, rivals[i][0], rivals[i][1]);
        lm_command_overrule(command, rivals[i][1], rivals[i][0]);
    }
    for (int i = 0; i < LM_COUNT_OF(models); i++) {
        lm_command_overrule(command, models[i], "model_config");
        for (const lm_option *size = lm_shape_option_table; size->name; size++)
            lm_command_overrule(command, models[i], size->name);
    }
    lm_command_overrule(command, "num_training_steps", "max_train_tokens");
    if (lm_command_source(command, "max_epochs") != LM_FROM_RECIPE) return; /* a user's own bound holds */
    lm_command_overrule(command, "num_training_steps", "max_epochs");
    lm_command_overrule(command, "max_train_tokens", "max_epochs");
}

/* Afterwards total_batch_size alone fixes the update, so saved settings mean the same on any number of ranks. */
static lm_status resolve_batch(lm_train_options *o, int ranks, lm_error *err) {
    if (o->total_batch_size > LM_MAX_BATCH_ROWS)
        return lm_refuse(err, "--total_batch_size: %" PRId64 " rows are too many; give at most %d", o->total_batch_size,
                         LM_MAX_BATCH_ROWS);
    bool accumulation_given = o->gradient_accumulation != LM_UNSET;
    if (o->batch_size == LM_AUTO && (o->total_batch_size == LM_UNSET || accumulation_given))
        return lm_refuse(
            err, "--batch_size auto: the rows of an update must not depend on the memory; give --total_batch_size%s",
            accumulation_given ? ", and leave --gradient_accumulation out" : "");
    if (o->batch_size == LM_UNSET && ((o->total_batch_size == LM_UNSET && !o->plan) || accumulation_given))
        return lm_refuse(err, "--batch_size is missing; give it, or --total_batch_size alone");
    if (o->batch_size < 1) return LM_OK;
    double product = (double)o->batch_size * (double)(accumulation_given ? o->gradient_accumulation : 1) * ranks;
    if (o->total_batch_size == LM_UNSET && product > LM_MAX_BATCH_ROWS)
        return lm_refuse(err, "--batch_size: an update of %.0f rows is over the limit of %d; lower it", product,
                         LM_MAX_BATCH_ROWS);
    if (o->total_batch_size == LM_UNSET) o->total_batch_size = (int64_t)product;
    if (accumulation_given && product != (double)o->total_batch_size)
        return lm_refuse(err,
                         "--gradient_accumulation: with --batch_size and %d ranks it gives %.0f rows, but "
                         "--total_batch_size is %" PRId64 "; leave one out",
                         ranks, product, o->total_batch_size);
    o->gradient_accumulation = LM_UNSET;
    return LM_OK;
}

static void declare(lm_command *command, lm_train_options *o, lm_optimizer *optimizer) {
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
    lm_translation_add_options(&o->foreign, command);
}

lm_status lm_train_options_parse(lm_train_options *o, lm_optimizer *optimizer, lm_command *command, int ranks, int argc,
                                 char **argv, lm_error *err) {
    declare(command, o, optimizer);
    LM_TRY(lm_command_read(command, argc, argv, err));
    if (command->answered || o->list_methods || o->list_recipes) return LM_OK;
    LM_TRY(lm_recipe_apply(&o->recipe, command, err));
    if (!o->plan && o->ranks != LM_UNSET)
        return lm_refuse(err, "--ranks is for --plan; a run has the ranks that mpiexec -n or srun starts");
    if (!o->plan && o->json) return lm_refuse(err, "--json is for --plan; give that too");
    if (o->ranks == LM_UNSET) o->ranks = ranks;
    LM_TRY(lm_command_check_required(command, err));
    settle_rivals(command);
    LM_TRY(follow_periods(command, err));
    LM_TRY(lm_translate(o, command, ranks, err));
    if (o->self_test) return LM_OK;
    if (o->self_test_only) return lm_refuse(err, "--self_test_only narrows --self_test; give that too");

    if (!o->model_config && !o->init_from && !o->continue_from)
        return lm_refuse(err, "there is no model; give --recipe, --model_config, --init_from or --continue_from");
    if (o->init_from && o->continue_from)
        return lm_refuse(err, "--init_from and --continue_from both name the first weights; leave one out");
    LM_TRY(resolve_batch(o, (int)o->ranks, err));
    LM_TRY(lm_optimizer_resolve(optimizer, err));
    o->schedule.restart_period = lm_layers_periods(&o->layers, &o->schedule).restart;
    return lm_layers_resolve(&o->layers, optimizer->method, &o->schedule, err);
}

/* Epochs count from the first row of this data, which a continued run reaches at a later update than 0. */
static lm_status last_update_within_epochs(int64_t *last, const lm_train_options *o, int64_t rows_in_epoch,
                                           lm_progress_counts start, lm_error *err) {
    double rows = floor(o->max_epochs * (double)rows_in_epoch + 1e-6); /* 0.29 x 100 falls just short of 29 */
    if (rows < (double)o->total_batch_size)
        return lm_refuse(err,
                         "--max_epochs: %g epochs of %" PRId64
                         " rows are less than one update; raise it, or lower --total_batch_size",
                         o->max_epochs, rows_in_epoch);
    *last = start.update_step + lm_max(0, (int64_t)fmin(rows, 1e18) - start.rows_seen) / o->total_batch_size;
    return LM_OK;
}

/* An option that sets the length is folded into num_training_steps, so that in a replay it overrides nothing. */
lm_status lm_train_options_fix_length(lm_train_options *o, int64_t *last_update, const lm_command *command,
                                      int64_t rows_in_epoch, lm_progress_counts start, lm_error *err) {
    int64_t *steps = &o->schedule.num_training_steps, within_epochs = INT64_MAX;
    if (!isnan(o->max_epochs)) LM_TRY(last_update_within_epochs(&within_epochs, o, rows_in_epoch, start, err));
    if (o->max_train_tokens != LM_UNSET) {
        *steps = o->max_train_tokens / (o->total_batch_size * o->max_length);
        if (*steps < 1)
            return lm_refuse(err, "--max_train_tokens: less than one update's %" PRId64 " tokens; raise it",
                             o->total_batch_size * o->max_length);
    } else if (!isnan(o->max_epochs) && !lm_command_given(command, "num_training_steps")) {
        *steps = within_epochs;
        o->max_epochs = NAN;
    }
    o->max_train_tokens = LM_UNSET;
    *last_update = lm_min(*steps, within_epochs);
    return LM_OK;
}
