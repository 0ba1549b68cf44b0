#include "train/options/options.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/runtime/agreement.h"
#include "train/options/authors.h"
#include "train/options/cluster.h"
#include "train/options/former_defaults.h"
#include "train/options/length.h"
#include "train/options/memory_options.h"
#include "train/options/translation.h"

#define OPTION(field, type) LM_OPTION(lm_train_options, field, type)
#define SEQUENCES .min = 1, .max = LM_MAX_BATCH_SEQUENCES

static const lm_option model_options[] = {
    {OPTION(model_config, LM_OPT_TEXT), NULL,
     "a stock model such as llama_60m, or a Hugging Face config.json, to start from random weights", "NAME|FILE"},
    {OPTION(init_from, LM_OPT_TEXT), NULL, "start from the weights of a checkpoint, or a Hugging Face folder or name",
     "DIR"},
    {OPTION(continue_from, LM_OPT_TEXT), NULL,
     "go on from another run's weights, optimizer state, step and data position", "DIR"},
    {OPTION(reset_schedule, LM_OPT_SWITCH), NULL,
     "start the schedule and the sequences again: after --continue_from, or where save_dir's run had other data"},
    {OPTION(seed, LM_OPT_COUNT), "42", "seeds the initial weights, the order of sequences and other draws",
     .shapes_result = true},
    {NULL},
};

#define SIZE(field) LM_OPTION(lm_size_options, field, LM_OPT_COUNT), NULL

static const lm_option size_options[] = {
    {SIZE(embeddings_dims), "hidden_size; another one makes intermediate_size 8/3 of it", .min = 2, .max = 1 << 16},
    {SIZE(no_of_heads), "num_attention_heads", .min = 1, .max = 1024},
    {SIZE(no_kv_heads), "num_key_value_heads", .min = 1, .max = 1024},
    {SIZE(no_of_decoder_layers), "num_hidden_layers", .min = 1, .max = 1024},
    {SIZE(vocab_size), "0 takes the tokenizer's length, where there is a tokenizer", .max = 1 << 24},
    {NULL},
};

static const lm_option data_options[] = {
    {OPTION(data_path, LM_OPT_TEXT), NULL, "a dataset .h5 or a token .bin", "PATH", .required = true},
    {OPTION(tokenizer_path, LM_OPT_TEXT), NULL, "the tokenizer of a bare .bin, for the export", "FILE|DIR"},
    {OPTION(layout, LM_OPT_CHOICE), NULL,
     "how sequences are cut; by default pad, which must be named if it uses under a tenth of the tokens, or stream for "
     "a bare .bin",
     .choices = lm_layout_names, .shapes_result = true},
    {OPTION(max_length, LM_OPT_COUNT), "256", "the sequence length, in tokens", .min = 1, .max = LM_MAX_LENGTH,
     .shapes_result = true},
    {OPTION(shuffle, LM_OPT_SWITCH), "true", "false takes the sequences in file order", .shapes_result = true},
    {OPTION(total_batch_size, LM_OPT_COUNT), NULL,
     "the global batch, in sequences per step; by default batch_size x gradient_accumulation x ranks", .min = 1,
     .shapes_result = true},
    {OPTION(batch_size, LM_OPT_COUNT), NULL,
     "a micro-batch holds at most batch_size x max_length tokens; by default about 4,096, or on a GPU 16,384 to "
     "65,536. auto takes the most that fit",
     "N|auto", SEQUENCES, .takes_auto = true},
    {OPTION(gradient_accumulation, LM_OPT_COUNT), NULL,
     "gradient accumulation steps, as another way to give total_batch_size", SEQUENCES},
    {NULL},
};

static const lm_option run_options[] = {
    {OPTION(save_dir, LM_OPT_TEXT), NULL,
     "the folder for checkpoints and metrics; a run there is resumed. By default a new folder in checkpoints/", "DIR"},
    {OPTION(save_every, LM_OPT_COUNT), "10000", "steps between checkpoints; 0 saves only at the end"},
    {OPTION(checkpoint_interval, LM_OPT_REAL), "0", "also save after this long without a checkpoint; 0 is off",
     "SECONDS"},
    {OPTION(background_save, LM_OPT_SWITCH), "true",
     "write checkpoints behind the next steps, from a copy in host memory, where there is room for one"},
    {OPTION(keep_checkpoints, LM_OPT_COUNT), "0",
     "once a checkpoint is safe, delete all but the newest N; 0 keeps all"},
    {OPTION(keep_only_last_model, LM_OPT_SWITCH), NULL, "keep one checkpoint, whatever --keep_checkpoints says"},
    {OPTION(claim_timeout, LM_OPT_REAL), "60",
     "another job may take save_dir over when this one's lease has had no heartbeat for so long", "SECONDS", .min = 0.1,
     .max = 86400},
    {OPTION(wall_time, LM_OPT_REAL), "0", "save and exit 75 before this time limit; 0 is off", "SECONDS"},
    {OPTION(stop_after, LM_OPT_COUNT), NULL, "save after this step and exit 75", .min = 1},
    {OPTION(max_bad_updates, LM_OPT_COUNT), "5",
     "a step whose loss or gradient is not finite is skipped; this many in a row end the run", .min = 1},
    {OPTION(max_train_tokens, LM_OPT_COUNT), NULL,
     "sets num_training_steps to this value divided by total_batch_size x max_length", .min = 1},
    {OPTION(max_epochs, LM_OPT_REAL), NULL, "bounds the run, and sets its length when nothing else does", .max = 1e6},
    {OPTION(val_data_path, LM_OPT_TEXT), NULL,
     "data to evaluate on, periodically and at the end. Each NAME=PATH adds a set, up to 16 in all", "[NAME=]PATH",
     .diverted_to = lm_val_sets_divert},
    {OPTION(val_set, LM_OPT_TEXT), NULL,
     "a named set, even if a file is called NAME=PATH; none drops the named sets of a --config", "NAME=PATH",
     .is_repeatable = true},
    {OPTION(allow_val_overlap, LM_OPT_SWITCH), NULL,
     "accept a --val_data_path that is the training data, or shares a source file with it"},
    {OPTION(eval_every, LM_OPT_COUNT), "5000", "steps between evaluations; 0 evaluates only at the end"},
    {OPTION(eval_max_tokens, LM_OPT_COUNT), "10M",
     "evaluate on whole sequences, in file order, until this many targets", .min = 1},
    {OPTION(eval_at_begining, LM_OPT_SWITCH), NULL, "evaluate before the first step too"},
    {OPTION(prompt, LM_OPT_TEXT), NULL, "log how the model continues this text at each checkpoint",
     .may_be_empty = true},
    {NULL},
};

static const lm_option loss_options[] = {
    {OPTION(z_loss, LM_OPT_REAL), "0",
     "the weight of logsumexp(logits)^2 in each token's objective; reported losses leave it out", .max = 1,
     .shapes_result = true},
    {NULL},
};

static const lm_option loss_scale_options[] = {
    {OPTION(loss_scale, LM_OPT_REAL), "65536", "the initial loss scale", .min = 1, .max = LM_HIGHEST_LOSS_SCALE,
     .shapes_result = true},
    {OPTION(loss_scale_window, LM_OPT_COUNT), "2000",
     "the loss scale doubles after this many steps without an overflow", .min = 1, .shapes_result = true},
    {NULL},
};

static const lm_option question_options[] = {
    {OPTION(plan, LM_OPT_SWITCH), NULL,
     "print the memory, communication and checkpoint size that the run would have; needs no GPU and no data",
     .stands_alone = true},
    {OPTION(ranks, LM_OPT_COUNT), NULL, "the number of ranks that --plan plans for", .min = 1,
     .max = LM_MAX_PLANNED_RANKS},
    {"nodes", LM_OPT_COUNT, offsetof(lm_train_options, cluster.nodes), NULL,
     "the number of nodes that --plan plans for, and recommends a mode of --sharding for", .min = 1,
     .max = LM_MAX_PLANNED_RANKS},
    {"ranks_per_node", LM_OPT_COUNT, offsetof(lm_train_options, cluster.ranks_per_node), NULL,
     "the cards, or CPU ranks, of each of those nodes", .min = 1, .max = LM_MAX_PLANNED_RANKS},
    {"intra_node_bandwidth", LM_OPT_REAL, offsetof(lm_train_options, cluster.intra_node_bandwidth), "200",
     "the GB/s that one rank can send to another of its node, for --plan", .min = 1e-6},
    {"inter_node_bandwidth", LM_OPT_REAL, offsetof(lm_train_options, cluster.inter_node_bandwidth), "25",
     "the GB/s that a whole node can send to other nodes, for --plan; 25 is 200 Gbit/s", .min = 1e-6},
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
    {OPTION(wandb_project_name, LM_OPT_TEXT), NULL, "the project in wandb; by default WANDB_PROJECT, or lmsuite"},
    {OPTION(entity, LM_OPT_TEXT), NULL, "the team in wandb; by default WANDB_ENTITY, or the account's own"},
    {OPTION(model_name, LM_OPT_TEXT), NULL, "the run's name in wandb, unless --name or WANDB_NAME gives one"},
    {OPTION(name, LM_OPT_TEXT), NULL, "the run's name in wandb; by default that of its save_dir"},
    {OPTION(tags, LM_OPT_TEXT), NULL, "the run's tags in wandb, with commas between them"},
    {NULL},
};

/* These are not saved, so that a replay of somebody's settings.json sends nothing. */
static const lm_option reporting_options[] = {
    {OPTION(report_to, LM_OPT_CHOICE), "none", "wandb sends the settings and the metrics live, through lm-wandb",
     .choices = (const char *const[]){[LM_REPORT_TO_NONE] = "none", [LM_REPORT_TO_WANDB] = "wandb", NULL}},
    {OPTION(report_timeout, LM_OPT_REAL), "30", "how long the end of a job waits for the last steps to be sent",
     "SECONDS", .min = 1, .max = 1e6},
    {NULL},
};

static void declare(lm_train_options *o) {
    lm_command *command = &o->command;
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
                   {"Sizes that replace the config's", size_options, &o->sizes},
                   {"Data and batches", data_options, o},
                   {"Saving, stopping and evaluating", run_options, o},
                   {"Length and learning rate", lm_schedule_option_table, &o->schedule}},
        .takes_config = true,
    };
    lm_command_add_group(command, (lm_option_group){"Memory and ranks", lm_memory_option_table, &o->memory});
    lm_peft_add_options(&o->peft, command);
    lm_command_add_group(command, (lm_option_group){"Loss", loss_options, o});
    lm_optimizer_add_options(&o->optimizer, command);
    lm_command_add_group(command, (lm_option_group){"Device", lm_device_option_table, &o->device});
    lm_command_add_group(command, (lm_option_group){"Dead or frozen ranks", lm_watchdog_option_table, &o->watchdog});
    lm_command_add_group(command, (lm_option_group){"Loss scaling, in float16", loss_scale_options, o});
    lm_command_add_group(command,
                         (lm_option_group){"Seeing inside the run", lm_inspection_option_table, &o->inspection});
    lm_command_add_group(command, (lm_option_group){"Samples, with --prompt", lm_sampling_option_table, &o->sampling});
    lm_command_add_group(command, (lm_option_group){"Labels", label_options, o});
    lm_command_add_group(command, (lm_option_group){"Weights & Biases", reporting_options, o, .is_unsaved = true});
    lm_command_add_group(command, (lm_option_group){"Instead of training", question_options, o, .is_unsaved = true});
    lm_authors_add_options(&o->authors, command);
    lm_translation_add_options(&o->foreign, command);
}

/* Precedence is the command line, then --config, then --recipe, also between options that say one thing. */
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
        for (const lm_option *size = size_options; size->name; size++)
            lm_command_overrule(command, models[i], size->name);
    }
    lm_command_overrule(command, "num_training_steps", "max_train_tokens");
    if (lm_command_source(command, "max_epochs") != LM_FROM_RECIPE) return; /* A user's own bound holds. */
    lm_command_overrule(command, "num_training_steps", "max_epochs");
    lm_command_overrule(command, "max_train_tokens", "max_epochs");
}

/* Afterwards total_batch_size alone fixes the global batch, so saved settings mean the same on any number of ranks. */
static lm_status resolve_batch(lm_train_options *o, int world_size, lm_error *err) {
    if (o->total_batch_size > LM_MAX_BATCH_SEQUENCES)
        return lm_refuse(err, "--total_batch_size: %" PRId64 " sequences are too many; give at most %d",
                         o->total_batch_size, LM_MAX_BATCH_SEQUENCES);
    bool accumulation_given = o->gradient_accumulation != LM_UNSET;
    if (o->batch_size == LM_AUTO && (o->total_batch_size == LM_UNSET || accumulation_given))
        return lm_refuse(err,
                         "--batch_size auto: the global batch must not depend on the memory; give --total_batch_size%s",
                         accumulation_given ? ", and leave --gradient_accumulation out" : "");
    if (o->batch_size == LM_UNSET && ((o->total_batch_size == LM_UNSET && !o->plan) || accumulation_given))
        return lm_refuse(err, "--batch_size is missing; give it, or --total_batch_size alone");
    if (o->batch_size < 1) return LM_OK;
    double sequences = (double)o->batch_size * (double)(accumulation_given ? o->gradient_accumulation : 1) * world_size;
    if (o->total_batch_size == LM_UNSET && sequences > LM_MAX_BATCH_SEQUENCES)
        return lm_refuse(err, "--batch_size: a global batch of %.0f sequences is over the limit of %d; lower it",
                         sequences, LM_MAX_BATCH_SEQUENCES);
    if (o->total_batch_size == LM_UNSET) o->total_batch_size = (int64_t)sequences;
    if (accumulation_given && sequences != (double)o->total_batch_size)
        return lm_refuse(err,
                         "--gradient_accumulation: with --batch_size and %d ranks it gives %.0f sequences, but "
                         "--total_batch_size is %" PRId64 "; leave one out",
                         world_size, sequences, o->total_batch_size);
    o->gradient_accumulation = LM_UNSET;
    return LM_OK;
}

static bool only_answers(const lm_train_options *o) {
    return o->command.answered || o->list_methods || o->list_recipes;
}

static lm_status read_sources(lm_train_options *o, int argc, char **argv, lm_error *err) {
    lm_command *command = &o->command;
    LM_TRY(lm_command_read(command, argc, argv, err));
    if (only_answers(o)) return LM_OK;
    LM_TRY(lm_authors_add_sources(&o->authors, command, err));
    return lm_recipe_apply(&o->recipe, command, err);
}

/* Version 1 read only the last of several --config files, which therefore describes such a run by itself. */
static bool began_with_last_config_only(const lm_train_options *o) {
    return o->defaults_version < 2 && o->command.config_count > 1 && !o->authors.training_config &&
           !lm_config_is_replay(o->command.configs[0]);
}

static lm_status read_again_with_last_config(lm_train_options *o, int argc, char **argv, lm_error *err) {
    lm_log("only the last --config counts, as in the release that began this run");
    lm_options_free(o);
    declare(o);
    o->command.reads_last_config_only = true;
    return read_sources(o, argc, argv, err);
}

static lm_status resolve(lm_train_options *o, const lm_comm *comm, lm_error *err) {
    lm_command *command = &o->command;
    lm_optimizer *optimizer = &o->optimizer;
    if (o->defaults_version < LM_DEFAULTS_VERSION)
        LM_TRY(lm_former_defaults_restore(command, &o->recipe, o->defaults_version, err));
    if (!o->plan && o->ranks != LM_UNSET)
        return lm_refuse(err, "--ranks is for --plan; a run has the ranks that mpiexec -n or srun starts");
    if (!o->plan && o->json) return lm_refuse(err, "--json is for --plan; give that too");
    LM_TRY(lm_cluster_resolve(o, comm, err));
    LM_TRY(lm_authors_translate(o, err));
    LM_TRY(lm_command_check_required(command, err));
    LM_TRY(lm_length_restate(command, err));
    settle_rivals(command);
    LM_TRY(lm_peft_follow_periods(command, err));
    LM_TRY(lm_optimizer_resolve(optimizer, err)); /* --min_lr needs the method's default of --lr. */
    LM_TRY(lm_translation_apply(o, comm->world_size, err));
    if (o->self_test) return LM_OK;
    if (o->self_test_only) return lm_refuse(err, "--self_test_only narrows --self_test; give that too");

    if (!o->model_config && !o->init_from && !o->continue_from)
        return lm_refuse(err, "there is no model; give --recipe, --model_config, --init_from or --continue_from");
    if (o->init_from && o->continue_from)
        return lm_refuse(err, "--init_from and --continue_from both name the first weights; leave one out");
    LM_TRY(lm_val_sets_resolve(&o->validation, command, err));
    LM_TRY(resolve_batch(o, (int)o->ranks, err));
    o->schedule.restart_period = lm_peft_periods(&o->peft, &o->schedule).restart;
    LM_TRY(lm_peft_resolve(&o->peft, command, optimizer->method, err));
    if (o->defaults_version < 2) return LM_OK;
    LM_TRY(lm_recipe_check_use(&o->recipe, command, err));
    return lm_peft_check(&o->peft, optimizer->method, &o->schedule, err);
}

lm_status lm_options_parse(lm_train_options *o, const lm_comm *comm, int argc, char **argv, lm_error *err) {
    declare(o);
    LM_TRY(lm_agree(comm, read_sources(o, argc, argv, err), err));
    if (only_answers(o)) return LM_OK;
    o->defaults_version = lm_former_defaults_version(o->save_dir, comm);
    if (began_with_last_config_only(o)) LM_TRY(lm_agree(comm, read_again_with_last_config(o, argc, argv, err), err));
    lm_authors_begin_in_place(o, comm);
    LM_TRY(lm_agree(comm, resolve(o, comm, err), err));
    return lm_cluster_choose_groups(o, comm, err);
}

void lm_options_free(lm_train_options *o) {
    lm_val_sets_free(&o->validation);
    lm_recipe_free(&o->recipe);
    lm_command_free(&o->command);
}

json_t *lm_options_shaping_result(const lm_train_options *o, uint64_t data_hash) {
    json_t *settings = lm_command_json(&o->command, true);
    json_object_set_new(settings, LM_DATA_HASH_KEY, lm_json_hash(data_hash));
    return settings;
}

/* The queries keep their share of the width, which is twice it in SmolLlama, and their number to a key/value head. */
static void resize_attention(lm_model_config *c, const lm_model_config *old, const lm_size_options *o) {
    if (o->no_of_heads != LM_UNSET) c->num_attention_heads = o->no_of_heads;
    int64_t heads = c->num_attention_heads, group = old->num_attention_heads / old->num_key_value_heads;
    c->num_key_value_heads = o->no_kv_heads != LM_UNSET ? o->no_kv_heads : heads % group == 0 ? heads / group : heads;
    c->head_dim = old->head_dim * old->num_attention_heads * c->hidden_size / (old->hidden_size * heads);
    if (c->head_dim == 0) c->head_dim = LM_UNSET;
}

void lm_options_log_size_notices(const lm_model_config *c, const lm_size_options *o) {
    int64_t theirs = c->num_attention_heads / c->num_key_value_heads;
    if (o->no_kv_heads != LM_UNSET && theirs != o->no_kv_heads)
        lm_log("--no_kv_heads counts key/value heads; SmolLlama's own code would build %" PRId64 " of them from it",
               theirs);
}

lm_status lm_options_apply_sizes(lm_model_config *c, const lm_size_options *o, const lm_tokenizer_files *tokenizer,
                                 lm_error *err) {
    const lm_model_config old = *c;
    if (o->vocab_size == 1) return lm_refuse(err, "--vocab_size: 1 is too small; give at least 2");
    if (o->vocab_size > 0) c->vocab_size = o->vocab_size;
    if (o->vocab_size == 0 && tokenizer->json) c->vocab_size = tokenizer->vocab_size;
    if (o->no_of_decoder_layers != LM_UNSET) c->num_hidden_layers = o->no_of_decoder_layers;
    if (o->embeddings_dims != LM_UNSET && o->embeddings_dims != old.hidden_size) {
        c->hidden_size = o->embeddings_dims;
        c->intermediate_size = 8 * c->hidden_size / 3;
    }
    resize_attention(c, &old, o);
    if (lm_model_config_derive(c, err) == LM_OK) return LM_OK;
    return lm_refuse(err, "--embeddings_dims, --no_of_heads and --no_kv_heads: %s", err->message);
}
