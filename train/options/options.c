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
     "the model to train from random weights: a stock model such as llama_60m, or a Hugging Face config.json",
     "NAME|FILE"},
    {OPTION(init_from, LM_OPT_TEXT), NULL,
     "start from the weights of a checkpoint, a Hugging Face folder or a model on the Hub", "DIR"},
    {OPTION(continue_from, LM_OPT_TEXT), NULL,
     "continue another run under this command's settings, with its weights, optimizer state, step count and position "
     "in the data",
     "DIR"},
    {OPTION(reset_schedule, LM_OPT_SWITCH), NULL,
     "start the learning rate schedule and the data again from their beginning. It applies after --continue_from, or "
     "when the run in --save_dir trained on other data"},
    {OPTION(seed, LM_OPT_COUNT), "42", "the seed of the initial weights, the data order and all other random numbers",
     .shapes_result = true},
    {NULL},
};

#define SIZE(field) LM_OPTION(lm_size_options, field, LM_OPT_COUNT), NULL

static const lm_option size_options[] = {
    {SIZE(embeddings_dims), "the hidden size. Changing it also sets the MLP's intermediate size to 8/3 of it", .min = 2,
     .max = 1 << 16},
    {SIZE(no_of_heads), "the number of attention heads", .min = 1, .max = 1024},
    {SIZE(no_kv_heads), "the number of key/value heads", .min = 1, .max = 1024},
    {SIZE(no_of_decoder_layers), "the number of transformer blocks", .min = 1, .max = 1024},
    {SIZE(vocab_size), "the vocabulary size; 0 takes the tokenizer's, if the data has a tokenizer", .max = 1 << 24},
    {NULL},
};

static const lm_option data_options[] = {
    {OPTION(data_path, LM_OPT_TEXT), NULL, "the training data: an .h5 dataset from lm-shard, or a .bin token file",
     "PATH", .required = true},
    {OPTION(tokenizer_path, LM_OPT_TEXT), NULL,
     "the tokenizer of a .bin file that names none; it is saved with the model", "FILE|DIR"},
    {OPTION(layout, LM_OPT_CHOICE), NULL,
     "how documents become sequences. pad takes one truncated document for each sequence, pack fills sequences and "
     "masks attention between documents, and stream fills them without a mask. The default is pad, or stream for a "
     ".bin without an index. If pad would use under a tenth of the tokens, you must ask for it",
     .choices = lm_layout_names, .shapes_result = true},
    {OPTION(max_length, LM_OPT_COUNT), "256", "the sequence length, in tokens", .min = 1, .max = LM_MAX_LENGTH,
     .shapes_result = true},
    {OPTION(shuffle, LM_OPT_SWITCH), "true", "shuffle the sequences; false reads them in file order",
     .shapes_result = true},
    {OPTION(total_batch_size, LM_OPT_COUNT), NULL,
     "the global batch size: the sequences in one step, over all ranks. Gradient accumulation is automatic. The "
     "default is batch_size x gradient_accumulation x ranks",
     .min = 1, .shapes_result = true},
    {OPTION(batch_size, LM_OPT_COUNT), NULL,
     "the micro-batch size on each rank, in sequences of --max_length tokens; auto takes the largest that fits. The "
     "default holds about 4,096 tokens on a CPU, and 16,384 to 65,536 on a GPU",
     "N|auto", SEQUENCES, .takes_auto = true},
    {OPTION(gradient_accumulation, LM_OPT_COUNT), NULL,
     "the micro-batches in one step on each rank; this is another way to set --total_batch_size", SEQUENCES},
    {NULL},
};

static const lm_option length_options[] = {
    {OPTION(max_train_tokens, LM_OPT_COUNT), NULL,
     "the length of the run in tokens; it sets --num_training_steps to N / (total_batch_size x max_length)", .min = 1},
    {OPTION(max_epochs, LM_OPT_REAL), NULL,
     "stop after this many passes over the data. Without --num_training_steps or --max_train_tokens, it also sets the "
     "length of the schedule",
     .max = 1e6},
    {NULL},
};

static const lm_option evaluation_options[] = {
    {OPTION(val_data_path, LM_OPT_TEXT), NULL,
     "the validation data. Repeat the option with NAME=PATH to add named sets, up to 16 in all", "[NAME=]PATH",
     .diverted_to = lm_val_sets_divert},
    {OPTION(val_set, LM_OPT_TEXT), NULL,
     "add a named validation set, even if a file has the name NAME=PATH. The value none drops the named sets of a "
     "--config",
     "NAME=PATH", .is_repeatable = true},
    {OPTION(allow_val_overlap, LM_OPT_SWITCH), NULL,
     "allow validation data that is the training data, or that shares a source file with it"},
    {OPTION(eval_every, LM_OPT_COUNT), "5000", "steps between evaluations; 0 evaluates only at the end"},
    {OPTION(eval_max_tokens, LM_OPT_COUNT), "10M",
     "the tokens to score in each evaluation, taken as whole sequences from the start of the validation data",
     .min = 1},
    {OPTION(eval_at_begining, LM_OPT_SWITCH), NULL, "also evaluate before the first step"},
    {NULL},
};

static const lm_option prompt_options[] = {
    {OPTION(prompt, LM_OPT_TEXT), NULL, "at each checkpoint, log how the model continues this text",
     .may_be_empty = true},
    {NULL},
};

static const lm_option saving_options[] = {
    {OPTION(save_dir, LM_OPT_TEXT), NULL,
     "the folder for checkpoints and metrics. If it holds a run, that run is resumed. The default is a new folder, "
     "checkpoints/CONFIG-DATE-TIME-PID",
     "DIR"},
    {OPTION(save_every, LM_OPT_COUNT), "10000", "steps between checkpoints; 0 saves only at the end"},
    {OPTION(checkpoint_interval, LM_OPT_REAL), "0", "also save whenever the last checkpoint is this old; 0 is off",
     "SECONDS"},
    {OPTION(background_save, LM_OPT_SWITCH), "true",
     "keep training while a checkpoint is written, if host memory has room for a copy of it"},
    {OPTION(keep_checkpoints, LM_OPT_COUNT), "0",
     "keep only the newest N checkpoints; older ones are deleted once the new one is on disk. 0 keeps all"},
    {OPTION(keep_only_last_model, LM_OPT_SWITCH), NULL,
     "keep only the newest checkpoint; this overrides --keep_checkpoints"},
    {OPTION(claim_timeout, LM_OPT_REAL), "60",
     "if this job's heartbeat stops for this long, another job may take over its lease on --save_dir", "SECONDS",
     .min = 0.1, .max = 86400},
    {OPTION(wall_time, LM_OPT_REAL), "0",
     "the job's time limit: the run saves a checkpoint in time and exits with status 75; 0 is off", "SECONDS"},
    {OPTION(stop_after, LM_OPT_COUNT), NULL, "save a checkpoint after step N and exit with status 75", .min = 1},
    {OPTION(max_bad_updates, LM_OPT_COUNT), "5",
     "end the run after this many steps in a row have been skipped for a NaN or infinite loss or gradient", .min = 1},
    {NULL},
};

static const lm_option loss_options[] = {
    {OPTION(z_loss, LM_OPT_REAL), "0",
     "the weight of the z-loss, logsumexp(logits)^2, which is added to each token's loss. The logged losses do not "
     "include it",
     .max = 1, .shapes_result = true},
    {NULL},
};

static const lm_option loss_scale_options[] = {
    {OPTION(loss_scale, LM_OPT_REAL), "65536", "float16: the initial loss scale", .min = 1,
     .max = LM_HIGHEST_LOSS_SCALE, .shapes_result = true},
    {OPTION(loss_scale_window, LM_OPT_COUNT), "2000",
     "float16: the loss scale doubles after this many steps without an overflow", .min = 1, .shapes_result = true},
    {NULL},
};

static const lm_option question_options[] = {
    {OPTION(plan, LM_OPT_SWITCH), NULL,
     "print the memory, communication and checkpoint size that the run would need. This works without a GPU or data",
     .stands_alone = true},
    {OPTION(ranks, LM_OPT_COUNT), NULL, "--plan: the number of ranks (the world size)", .min = 1,
     .max = LM_MAX_PLANNED_RANKS},
    {"nodes", LM_OPT_COUNT, offsetof(lm_train_options, cluster.nodes), NULL,
     "--plan: the number of nodes. The plan then recommends a mode of --sharding", .min = 1,
     .max = LM_MAX_PLANNED_RANKS},
    {"ranks_per_node", LM_OPT_COUNT, offsetof(lm_train_options, cluster.ranks_per_node), NULL,
     "--plan: the GPUs, or CPU ranks, in each node", .min = 1, .max = LM_MAX_PLANNED_RANKS},
    {"intra_node_bandwidth", LM_OPT_REAL, offsetof(lm_train_options, cluster.intra_node_bandwidth), "200",
     "--plan: the bandwidth between two ranks of one node, in GB/s", .min = 1e-6},
    {"inter_node_bandwidth", LM_OPT_REAL, offsetof(lm_train_options, cluster.inter_node_bandwidth), "25",
     "--plan: the network bandwidth of a whole node, in GB/s; 25 is 200 Gbit/s", .min = 1e-6},
    {OPTION(json, LM_OPT_SWITCH), NULL, "--plan: print one JSON object, with exact byte counts"},
    {OPTION(self_test, LM_OPT_SWITCH), NULL,
     "check the device's kernels against the CPU's reference code, in every dtype or in --dtype. Each check that "
     "fails is named on stdout, and the exit status is then 1",
     .stands_alone = true},
    {OPTION(self_test_only, LM_OPT_TEXT), NULL,
     "--self_test: run only the checks whose names contain this text, such as attention"},
    {OPTION(list_methods, LM_OPT_SWITCH), NULL, "print the optimizers and the forms of linear layer, as JSON",
     .stands_alone = true},
    {OPTION(list_recipes, LM_OPT_SWITCH), NULL, "print each recipe's name and summary", .stands_alone = true},
    {OPTION(print_options, LM_OPT_SWITCH), NULL, "print the final value of every option, as JSON that --config reads",
     .stands_alone = true},
    {NULL},
};

static const lm_option label_options[] = {
    {OPTION(wandb_project_name, LM_OPT_TEXT), NULL,
     "the project in wandb; the default is WANDB_PROJECT, or else lmsuite"},
    {OPTION(entity, LM_OPT_TEXT), NULL, "the team in wandb; the default is WANDB_ENTITY, or else your account's"},
    {OPTION(model_name, LM_OPT_TEXT), NULL, "the run's name in wandb, if neither --name nor WANDB_NAME is set"},
    {OPTION(name, LM_OPT_TEXT), NULL, "the run's name in wandb; the default is the name of its --save_dir"},
    {OPTION(tags, LM_OPT_TEXT), NULL, "the run's tags in wandb, with commas between them"},
    {NULL},
};

/* These are not saved, so that a replay of somebody's settings.json sends nothing. */
static const lm_option reporting_options[] = {
    {OPTION(report_to, LM_OPT_CHOICE), "none",
     "wandb sends the settings and the metrics to Weights & Biases while the run trains",
     .choices = (const char *const[]){[LM_REPORT_TO_NONE] = "none", [LM_REPORT_TO_WANDB] = "wandb", NULL}},
    {OPTION(report_timeout, LM_OPT_REAL), "30", "how long a job waits at its end for the last metrics to be sent",
     "SECONDS", .min = 1, .max = 1e6},
    {NULL},
};

static const char CONTINUING_NOTES[] =
    "If --save_dir holds a run, --init_from or --continue_from must name the weights that it began from, under any "
    "path. To go back to an earlier checkpoint, give a new --save_dir.\n"
    "If the data, the layout, the sequence length, --shuffle or --seed differs from the other run's, --continue_from "
    "starts at the first sequence. Given a folder that has only weights, it acts like --init_from. A --model_config "
    "beside existing weights must describe the same model.\n";

static const char DATA_NOTES[] =
    "A layout counts as asked for if the command line, a --config, a recipe or the resumed run names it. A stock "
    "recipe's pad gives way to stream on a .bin without an index. With more than 65,536 documents, the share of "
    "the tokens that the layout uses is estimated from a sample.\n"
    "An id beyond the model's vocabulary is refused before the first step. In a .bin without an index, it is "
    "refused when it is read.\n";

static const char SAMPLE_NOTES[] =
    "Every sample takes the same random draws, so only the model differs between them, and a resumed run may "
    "change these options. Sampling uses no KV cache, so that it takes none of the device's memory; 100 tokens "
    "cost a forward pass over about 6,000 tokens. A job that has been told to stop takes no sample. A prompt that "
    "cannot be tokenized gives only a warning.\n";

static const char SAVING_NOTES[] =
    "SIGUSR1, SIGTERM or SIGINT at any rank saves the run after the current step, and it exits with status 75. A new "
    "run first takes one step. If only the last step is left, the run finishes with status 0.\n"
    "--wall_time counts from the program's start, and keeps a margin of 2 x (the longest step + the longest save) + "
    "min(60 s, limit / 10). Until a save has been timed, it assumes 200 MB/s. Every job takes at least one step, or "
    "finishes an evaluation that was interrupted.\n"
    "A background save needs a node to keep a twentieth of its memory free beside the copies, and 1 GiB more for each "
    "GPU. Otherwise saves block.\n"
    "--keep_checkpoints neither counts nor deletes links, renamed checkpoints or those that lack a file.\n"
    "The count of --max_bad_updates survives a resume. After a skipped step, a projector's refresh waits for the next "
    "finite gradient, but a merge, an optimizer reset or a restart of layers takes place on schedule.\n";

static const char MEMORY_NOTES[] =
    "--master_weights false needs --dtype bfloat16. --state_dtype leaves 8-bit moments as they are, and also "
    "SOAP's bases and Gram matrices. Checkpoints always store float32 in place of bfloat16.\n"
    "A GPU may round the optimizer's matmuls differently in a batch of another size. With --optimizer_batch_memory 0, "
    "each runs alone.\n";

static const char WATCHDOG_NOTES[] =
    "The slow time-out is at least the ordinary one, and 0 lifts it. MPI's start-up always has 600 seconds, because it "
    "comes before the options are read.\n"
    "If a launcher has started more processes than MPI sees, each exits with status 2 instead of training alone. The "
    "launcher's count is OMPI_COMM_WORLD_SIZE, or else PMI_SIZE, or else SLURM_STEP_NUM_TASKS. A process in a batch "
    "script or in the shell of srun --pty may run alone, however many tasks the job has.\n";

static const char PLAN_NOTES[] =
    "On a GPU, --plan takes 768 MiB off --device_memory for CUDA, and on several ranks 512 MiB for NCCL, or three "
    "times that under hybrid sharding. These allowances have not been measured. On a CPU, the workspace grows with "
    "--threads.\n"
    "The categories of memory are weights, gradients, optimizer, activations, workspace (the optimizer's scratch, with "
    "that of SVDs), buffers (weights and gradients on their way between ranks, and copies of projectors) and process "
    "(the libraries). In JSON, largest_batch_size is 0 if no sequence fits, and advice is null if the run fits or "
    "nothing would help. Each of the modes has flags, fits, memory, micro_batches, seconds_sending and its bytes.\n"
    "The plan leaves out the one tensor of host memory that SPAM's masks and ReLoRA's magnitude pruning take for a "
    "moment, and the frozen weights that ReLoRA's merge sends under --sharding optimizer.\n";

static const char *const main_options[] = {
    "model_config", "recipe",     "init_from",        "data_path",    "val_data_path",
    "save_dir",     "max_length", "total_batch_size", "batch_size",   "num_training_steps",
    "optimizer",    "lr",         "warmup_steps",     "weight_decay", "grad_clipping",
    "dtype",        "sharding",   "eval_every",       "save_every",   "seed",
    NULL,
};

static const char RECIPE_NOTES[] =
    "Precedence is the command line, then the --config files from the last to the first, then --recipe. There may "
    "be 16 files, each of at most 16 MiB. An option replaces only itself, except where two options answer one "
    "question, such as --total_batch_size and --gradient_accumulation: the one from the stronger source then wins. "
    "Naming another model also drops a weaker source's model sizes.\n"
    "A run has one recipe, and none beside another run's settings.json, which sets every option. When that file is "
    "read back, the values that it lists under \"derived\", and a length that came from tokens or epochs, are "
    "worked out again.\n"
    "In a ReLoRA recipe, --relora also sets the cycle's length. In a LORO recipe, --cycle_length also sets "
    "--loro_period. In a SPAM recipe, --warmup_steps also sets the warm-up after each reset.\n"
    "Stock recipes and models lie in share/lmsuite/configs, beside the program's bin folder. If you copy the "
    "program elsewhere, copy that folder too.\n";

static const char LENGTH_NOTES[] =
    "--max_train_tokens overrides --num_training_steps, unless the latter comes from a stronger source. A length in "
    "tokens or epochs is rounded down to whole steps. After --continue_from on new data, epochs count from that "
    "data's first sequence, while steps and tokens still count from the start of the first run.\n";

static const char EVALUATION_NOTES[] =
    "A validation set's name has up to 32 letters, digits, underscores, dots and hyphens. In a --config file, "
    "val_data_path may be a list. The command line adds to the file's sets, and replaces one that has the same "
    "name.\n";

static const char DEVICE_NOTES[] =
    "A rank that sees several GPUs takes the one that has its own number on the node. A resumed run keeps its --dtype "
    "on any device, unless you give another, which is refused. A run that had GPUs exits with status 2 if it finds "
    "none, unless you give --device cpu.\n"
    "The loss scale stays between 1 and 2^40. --continue_from takes over the other run's scale, unless --loss_scale "
    "is on the command line.\n"
    "A CPU's bf16 instructions treat numbers below 1.2e-38 as 0. ONEDNN_MAX_CPU_ISA=AVX512_CORE turns those "
    "instructions off.\n";

static const char INSPECTION_NOTES[] =
    "The logged weights are the fp32 master weights where those exist, and under Schedule-Free the training "
    "weights. update_norm leaves out a merge or a restart that follows the step, and weight_norm includes it. In a "
    "skipped step, the gradients that overflowed have a grad_norm of null.\n"
    "If a GPU cannot hold the extra copy of the weights, the host holds it, which slows the logged steps. Under "
    "--project_early and with GoLore's layers, a logged step runs extra passes to form the whole gradients.\n";

static void declare(lm_train_options *o) {
    lm_command *command = &o->command;
    *command = (lm_command){
        .program = "lm-train",
        .summary = "Trains a LLaMA-style model. It runs alone, or under mpiexec or srun with one rank for each GPU.\n"
                   "To resume a run, give the same command again.",
        .usage = "--model_config NAME --data_path PATH --save_dir DIR [options]",
        .first_example =
            "  lm-train --model_config llama_60m --data_path data/train.h5 --val_data_path data/val.h5 \\\n"
            "      --total_batch_size 512 --num_training_steps 10000 --lr 1e-3 --save_dir runs/60m\n",
        .main_options = main_options,
        .examples = "  lm-train --recipe galore_60m --data_path data/train.h5 --save_dir runs/galore\n"
                    "  mpiexec -n 4 lm-train --recipe galore_1b --data_path data/train.h5 --save_dir runs/1b\n"
                    "  lm-train --config runs/60m/settings.json --seed 1 --save_dir runs/60m-seed1\n"
                    "  lm-train --recipe galore_7b --plan --ranks 8 --device_memory 80G --sharding full\n",
        .groups = {{"Recipe", lm_recipe_option_table, &o->recipe, .is_unsaved = true, .notes = RECIPE_NOTES},
                   {"Continuing another run", model_options, o, .notes = CONTINUING_NOTES},
                   {"Model sizes, which override the model config", size_options, &o->sizes},
                   {"Data and batches", data_options, o, .notes = DATA_NOTES},
                   {"Length of the run", length_options, o, .notes = LENGTH_NOTES},
                   {"Learning rate schedule", lm_schedule_option_table, &o->schedule},
                   {"Evaluation", evaluation_options, o, .notes = EVALUATION_NOTES},
                   {"Checkpoints and stopping", saving_options, o, .notes = SAVING_NOTES},
                   {"Device and precision", lm_device_option_table, &o->device},
                   {"Device and precision", loss_scale_options, o, .notes = DEVICE_NOTES},
                   {"Memory and sharding", lm_memory_option_table, &o->memory, .notes = MEMORY_NOTES},
                   {"Ranks that die or hang", lm_watchdog_option_table, &o->watchdog, .notes = WATCHDOG_NOTES},
                   {"Loss", loss_options, o}},
        .takes_config = true,
    };
    lm_optimizer_add_options(&o->optimizer, command);
    lm_peft_add_options(&o->peft, command);
    lm_command_add_group(command, (lm_option_group){"Logging tensors and gradients", lm_inspection_option_table,
                                                    &o->inspection, .notes = INSPECTION_NOTES});
    lm_command_add_group(command, (lm_option_group){"Text samples", prompt_options, o});
    lm_command_add_group(
        command, (lm_option_group){"Text samples", lm_sampling_option_table, &o->sampling, .notes = SAMPLE_NOTES});
    lm_command_add_group(command, (lm_option_group){"Weights & Biases", reporting_options, o, .is_unsaved = true});
    lm_command_add_group(command, (lm_option_group){"Weights & Biases", label_options, o});
    lm_command_add_group(command, (lm_option_group){"Instead of training", question_options, o, .is_unsaved = true,
                                                    .notes = PLAN_NOTES});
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
