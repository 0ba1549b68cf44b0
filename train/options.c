#include "train/options.h"

#include <inttypes.h>
#include <math.h>

static const char *const shardings[] = {"none", NULL};

#define OPTION(field, type) LM_OPTION(lm_train_options, field, type)
#define ROWS .min = 1, .max = LM_MAX_BATCH_ROWS

static const lm_option model_options[] = {
    {OPTION(model_config, LM_OPT_TEXT), NULL, "a Hugging Face config.json, to start from random weights", "FILE"},
    {OPTION(init_from, LM_OPT_TEXT), NULL, "start from the weights of a checkpoint or a Hugging Face folder", "DIR"},
    {OPTION(continue_from, LM_OPT_TEXT), NULL,
     "go on from another run's weights, optimizer state, update and data position", "DIR"},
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
     "rows in an update; by default batch_size x gradient_accumulation x ranks", ROWS, .shapes_result = true},
    {OPTION(batch_size, LM_OPT_COUNT), NULL,
     "a micro-batch holds at most batch_size x max_length tokens; by default about 4,096, or 16,384 on a GPU", ROWS},
    {OPTION(gradient_accumulation, LM_OPT_COUNT), NULL, "another way to give total_batch_size", ROWS},
    {OPTION(sharding, LM_OPT_CHOICE), "none", "what is divided among the ranks beside the rows", .choices = shardings},
    {NULL},
};

static const lm_option run_options[] = {
    {OPTION(save_dir, LM_OPT_TEXT), NULL, "for checkpoints and metrics; a run there is resumed", "DIR",
     .required = true},
    {OPTION(save_every, LM_OPT_COUNT), "10000", "updates between checkpoints; 0 saves only at the end"},
    {OPTION(stop_after, LM_OPT_COUNT), NULL, "save after this update and exit 75", .min = 1},
    {OPTION(max_train_tokens, LM_OPT_COUNT), NULL, "sets num_training_steps to this over total_batch_size x max_length",
     .min = 1},
    {OPTION(max_epochs, LM_OPT_REAL), NULL, "bounds the run, and sets its length when nothing else does", .max = 1e6},
    {OPTION(val_data_path, LM_OPT_TEXT), NULL, "data to evaluate on, periodically and at the end", "PATH"},
    {OPTION(eval_every, LM_OPT_COUNT), "5000", "updates between evaluations; 0 evaluates only at the end"},
    {OPTION(eval_max_tokens, LM_OPT_COUNT), "10M", "evaluate on whole rows, in file order, until this many targets",
     .min = 1},
    {OPTION(eval_at_begining, LM_OPT_SWITCH), NULL, "evaluate before the first update too"},
    {NULL},
};

static const lm_option self_test_options[] = {
    {OPTION(self_test, LM_OPT_SWITCH), NULL,
     "compare the device's operations with the CPU's, in every type or in --dtype", .stands_alone = true},
    {OPTION(list_methods, LM_OPT_SWITCH), NULL, "print each optimizer and form of layer as JSON", .stands_alone = true},
    {OPTION(self_test_only, LM_OPT_TEXT), NULL, "only the checks with this in their names, such as attention"},
    {NULL},
};

static const lm_option carried_options[] = {
    {OPTION(wandb_project_name, LM_OPT_TEXT), NULL, "only recorded in settings.json"},
    {OPTION(model_name, LM_OPT_TEXT), NULL, "only recorded in settings.json"},
    {OPTION(name, LM_OPT_TEXT), NULL, "only recorded in settings.json"},
    {OPTION(tags, LM_OPT_TEXT), NULL, "only recorded in settings.json"},
    {"workers", LM_OPT_IGNORED, .help = "token files need no loader processes", .value_name = "N"},
    {"single_gpu", LM_OPT_IGNORED, .help = "a run without mpiexec or srun has one rank"},
    {"use_hf_model", LM_OPT_IGNORED, .help = "the model always equals Hugging Face's"},
    {"hf_dataset", LM_OPT_IGNORED, .help = "the data comes from --data_path"},
    {"no_slice", LM_OPT_IGNORED, .help = "no document is ever skipped"},
    {NULL},
};

/* Other trainers' spellings. */
static const lm_option_alias aliases[] = {
    {"dataset_path", "data_path"},
    {"learning_rate", "lr"},
    {"eval_at_beginning", "eval_at_begining"},
    {NULL},
};

/* Afterwards total_batch_size alone fixes the update, so saved settings mean the same on any number of ranks. */
static lm_status resolve_batch(lm_train_options *o, int ranks, lm_error *err) {
    bool accumulation_given = o->gradient_accumulation != LM_UNSET;
    if (o->batch_size == LM_UNSET && (o->total_batch_size == LM_UNSET || accumulation_given))
        return lm_refuse(err, "--batch_size is missing; give it, or --total_batch_size alone");
    if (o->batch_size == LM_UNSET) return LM_OK;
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

lm_status lm_train_options_parse(lm_train_options *o, lm_optimizer *optimizer, lm_command *command, int ranks, int argc,
                                 char **argv, lm_error *err) {
    *command = (lm_command){
        .program = "lm-train",
        .summary = "Trains a LLaMA-style model. Runs alone, or under mpiexec or srun. The same command resumes a run.",
        .usage = "--model_config FILE | --init_from DIR  --data_path PATH --save_dir DIR [options]",
        .examples = "  mpiexec -n 4 lm-train --model_config configs/llama_60m.json --data_path data/train.h5 \\\n"
                    "      --val_data_path data/validation.h5 --total_batch_size 512 --lr 1e-3 --save_dir runs/60m\n"
                    "  lm-train --config runs/60m/settings.json --seed 1 --save_dir runs/60m-seed1\n",
        .groups = {{"Model", model_options, o},
                   {"Data and batches", data_options, o},
                   {"Saving, stopping and evaluating", run_options, o},
                   {"Length and rate", lm_schedule_option_table, &o->schedule}},
        .aliases = aliases,
        .takes_config = true,
    };
    lm_layers_add_options(&o->layers, command);
    lm_optimizer_add_options(optimizer, command);
    lm_command_add_group(command, (lm_option_group){"Device", lm_device_option_table, &o->device});
    lm_command_add_group(command,
                         (lm_option_group){"Loss scaling, in float16", lm_loss_scale_option_table, &o->loss_scale});
    lm_command_add_group(command, (lm_option_group){"Instead of training", self_test_options, o});
    lm_command_add_group(command, (lm_option_group){"For scripts written for PyTorch trainers", carried_options, o});
    LM_TRY(lm_command_parse(command, argc, argv, err));
    if (command->answered || o->self_test || o->list_methods) return LM_OK;
    if (o->self_test_only) return lm_refuse(err, "--self_test_only narrows --self_test; give that too");

    if (!o->model_config && !o->init_from && !o->continue_from)
        return lm_refuse(err, "there is no model; give --model_config, --init_from or --continue_from");
    if (o->init_from && o->continue_from)
        return lm_refuse(err, "--init_from and --continue_from both name the first weights; leave one out");
    if (o->eval_at_begining && !o->val_data_path)
        return lm_refuse(err, "--eval_at_begining: there is no data to evaluate on; give --val_data_path");
    LM_TRY(resolve_batch(o, ranks, err));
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
    bool steps_win = lm_command_typed(command, "num_training_steps") && !lm_command_typed(command, "max_train_tokens");
    if (o->max_train_tokens != LM_UNSET && !steps_win) {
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
