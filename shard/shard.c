/* This is the main command: its options, the checks that come before any token is read, and the summary. */
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/base/command.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/results.h"
#include "common/formats/dataset_handover.h"
#include "shard/commands.h"
#include "shard/copy.h"

/* Memory beside the sorter's goes to the buffers of one reader and two writers, and to code that has not run yet. */
enum { MIB = 1 << 20, BUFFER_BYTES = 6 * MIB, BYTES_FOR_A_SHARD = 256, LEAST_SORTER_BYTES = MIB };
/* Disk space goes to both offsets of a document, a file's last block, and all else in an index but the tokenizer. */
enum { INDEX_BYTES_FOR_A_DOCUMENT = 16, FILE_SLACK_BYTES = 4096, INDEX_SLACK_BYTES = 64 << 10 };

typedef enum { WIDEST_INPUT, UINT16, UINT32 } dtype_choice;
static const char *const dtype_names[] = {"auto", "uint16", "uint32", NULL};

typedef struct {
    const char *output, *val_output;
    int64_t shard_tokens, memory;
    dtype_choice dtype;
    bool shuffle, json;
    lm_mix_options mix;
    lm_input_options input;
} shard_options;

#define MIX_OPTION(field, type) #field, type, offsetof(shard_options, mix.field)

static const lm_option output_options[] = {
    {LM_OPTION(shard_options, output, LM_OPT_TEXT), NULL,
     "the dataset's index. Its shards are written beside it, as NAME-00000.bin and so on", "DIR/NAME.h5",
     .required = true},
    {LM_OPTION(shard_options, shard_tokens, LM_OPT_COUNT), "100M",
     "the tokens in each shard but the last. A document may span shards", .min = 1},
    {LM_OPTION(shard_options, dtype, LM_OPT_CHOICE), "auto",
     "the integer type of a token; auto is the widest type among the inputs, or uint32 for shards of 2^31 tokens or "
     "more",
     .choices = dtype_names},
    {MIX_OPTION(seed, LM_OPT_COUNT), "42", "the seed that chooses the documents and their order"},
    {LM_OPTION(shard_options, shuffle, LM_OPT_SWITCH), "true",
     "shuffle the documents; false keeps the order of the inputs"},
    {LM_OPTION(shard_options, memory, LM_OPT_BYTES), "1G",
     "the most memory that the process may use, from about 20M. It does not change the result"},
    {LM_OPTION(shard_options, json, LM_OPT_SWITCH), NULL,
     "print one JSON object with documents, tokens, val_documents, val_tokens, max_memory and sources. Each source has "
     "the first four, and name, weight and epochs"},
    {0},
};

static const lm_option validation_options[] = {
    {LM_OPTION(shard_options, val_output, LM_OPT_TEXT), NULL,
     "also write a validation set, of documents that the training set does not get", "DIR/NAME.h5"},
    {MIX_OPTION(val_share, LM_OPT_REAL), NULL,
     "hold out this fraction of each source's tokens, whatever the weights are", .max = 1},
    {MIX_OPTION(val_tokens, LM_OPT_COUNT), NULL,
     "hold out this many tokens, from the sources in proportion to their weights", .min = 1, .max = 1e15},
    {0},
};

static const lm_option mixing_options[] = {
    {MIX_OPTION(weights, LM_OPT_TEXT), NULL,
     "make each INPUT a source with this share of the dataset's tokens. The weights are scaled to a sum of 1",
     "W1,W2,..."},
    {MIX_OPTION(tokens, LM_OPT_COUNT), NULL,
     "the size of the training set, by default as much as the scarcest source allows. Without --weights, this draws a "
     "random sample",
     .min = 1, .max = 1e15},
    {MIX_OPTION(max_epochs, LM_OPT_REAL), "1", "how many times a source may be used, up to 1,000", .min = 1,
     .max = LM_MAX_EPOCHS},
    {0},
};

static const char OUTPUT_NOTES[] =
    "A folder gives its .bin files other than shards, or else its only dataset, or else its Parquet and Arrow "
    "files. Folders and patterns are read in the byte order of the names. The same inputs in the same order, with "
    "the same options, give the same bytes.\n"
    "For llm.c's GPT-2 trainer, write uint16 and give it 'DIR/NAME-*.bin'; check that the last shard holds a whole "
    "batch. Its Llama 3 trainer needs --dtype uint32. Argonne's trainer reads one file, so give it --dtype uint32 "
    "--shard_tokens 1000B.\n";

static const char VALIDATION_NOTES[] =
    "The seed puts each source's documents in a random order, and the validation set takes the fewest from the "
    "front that reach its size. With the same seed, a larger validation set contains a smaller one.\n"
    "lm-train accepts two datasets as separate sides of a split only if they came from the same inputs and seed. A "
    "split of data that was already repeated separates nothing. Different shards of one dataset count as separate. "
    "A dataset from the first release records no sources, so it overlaps only with its own shards, or with data "
    "that has exactly its documents.\n";

static const char MIXING_NOTES[] =
    "A source meets its share with whole documents. One that is needed 2.3 times gives every document twice, and a "
    "random part of them a third time.\n";

static const char BARE_NOTES[] =
    "A bare file has llm.c's header and no index. Given only --tokenizer, lm-shard divides it at the start token "
    "or the end token, whichever is more frequent among the first 2^20 tokens. An end token that opens the data is "
    "taken to start documents.\n"
    "Consecutive bare files are one run of tokens, because llm.c cuts them anywhere. A partial document at either "
    "end is kept. To mix bare files with indexed ones, give --tokenizer. The length of their text is unknown, and "
    "is stored as 0.\n";

static const char FOREIGN_NOTES[] =
    "A Megatron document has all the sequences that its .idx gives it. Older merge tools lost the boundaries, so "
    "each sequence after the last boundary is a document. In a table, tokens whose attention_mask is 0 are "
    "dropped, and a DatasetDict stands for its train split. An array that no token divides stays one document, and "
    "its default layout is stream. Empty documents are dropped, and a negative id or one beyond --tokenizer is "
    "refused.\n"
    "ReLoRA's pre-tokenizer cuts the joined documents into rows of one length. With that length as --max_length, "
    "lm-train sees the same sequences as ReLoRA's trainer. --join_rows recovers the documents, but only if the "
    "rows were never shuffled. Where the pre-tokenizer dropped the end of a batch, two documents become one.\n";

static const char NOTES[] =
    "The shuffle reads and writes the tokens twice. With m MiB of --memory above the first 20, that is enough for "
    "3.2 m^2 MiB of input, or 3 TiB by default. A larger input takes more passes. Temporary files beside the "
    "output take about 1/32 of the tokens' size, and 16 bytes for each document. Too little free space gives exit "
    "status 1.\n"
    "Run only one lm-shard at a time for each --output. If it fails or is interrupted, it removes what it has "
    "written. After SIGKILL or a power cut, the next run cleans up. Keep any folder named NAME.h5.incoming-HASH: "
    "it holds shards that the dataset already uses, and the next lm-shard moves them into place. The validation "
    "set is published just before the training set, so after a kill, run the command again.\n";

typedef struct {
    const shard_options *options;
    int splits;
    lm_shard_inputs inputs;
    lm_mix mix;
    int64_t resident_bytes; /* This is measured once the inputs are open. */
    lm_copy_spec copy;
    lm_sorter_spec sorter;
} shard_run;

static lm_status check_options(const shard_options *options, int operands, lm_error *err) {
    if (operands == 0) return lm_refuse(err, "no input; name the .bin files that lm-tokenize wrote (see --help)");
    if (!lm_ends_with(options->output, ".h5"))
        return lm_refuse(err, "--output %s: does not end in .h5; name the index, as in DIR/train.h5", options->output);
    int sizes = !isnan(options->mix.val_share) + (options->mix.val_tokens != LM_UNSET);
    if (sizes != (options->val_output != NULL))
        return lm_refuse(err, "a validation split takes --val_output, and either --val_share or --val_tokens");
    if (options->mix.val_share == 0)
        return lm_refuse(err, "--val_share: 0 is too small; give a fraction such as 0.001");
    if (!options->val_output || lm_ends_with(options->val_output, ".h5")) return LM_OK;
    return lm_refuse(err, "--val_output %s: does not end in .h5; name the index, as in DIR/val.h5",
                     options->val_output);
}

static int64_t count_shards(const shard_run *run, int split) {
    return (run->mix.total[split].tokens - 1) / run->options->shard_tokens + 1;
}

static lm_status choose_width(shard_run *run, lm_error *err) {
    const shard_options *options = run->options;
    int64_t largest = lm_max(run->mix.total[LM_TRAINING].tokens, run->mix.total[LM_VALIDATION].tokens);
    bool uncounted = lm_min(options->shard_tokens, largest) > INT32_MAX;
    bool wide = options->dtype == WIDEST_INPUT ? uncounted || run->inputs.token_bytes == 4 : options->dtype == UINT32;
    run->copy.token_bytes = wide ? 4 : 2;
    if (options->dtype != UINT16) return LM_OK;
    if (uncounted)
        return lm_refuse(err, "--dtype uint16: such a file holds at most %d tokens; lower --shard_tokens", INT32_MAX);
    if (run->inputs.highest_id <= UINT16_MAX) return LM_OK;
    return lm_refuse(err, "--dtype uint16: the inputs' ids go up to %" PRId64 ", past %d; use --dtype uint32",
                     run->inputs.highest_id, UINT16_MAX);
}

static int scratch_files_allowed(void) {
    struct rlimit limit;
    bool low = getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur / 4 < LM_SORTER_FILES;
    return low ? (int)lm_max(1, (int64_t)limit.rlim_cur / 4) : LM_SORTER_FILES;
}

/* A split may double the records of the inputs' source files, and so may the array that grows to hold them. */
static int64_t source_files_bytes(const lm_shard_inputs *inputs) {
    int64_t words = 0;
    for (int64_t i = 0; i < inputs->part_count; i++)
        words += inputs->parts[i].listing.source_files.count;
    return 4 * words * (int64_t)sizeof(int64_t);
}

/* The index is written once the sorter's memory is free again, and takes a copy of the tokenizer. */
static lm_status divide_memory(shard_run *run, lm_error *err) {
    const lm_amount *total = run->mix.total;
    int64_t shards = count_shards(run, LM_TRAINING) + count_shards(run, LM_VALIDATION);
    int64_t others = run->resident_bytes + BUFFER_BYTES + shards * BYTES_FOR_A_SHARD + source_files_bytes(&run->inputs);
    int64_t least = others + lm_max(LEAST_SORTER_BYTES, run->inputs.tokenizer.json_bytes);
    if (run->options->memory < least)
        return lm_refuse(err, "--memory: %s is too little for the program and these inputs; give at least %" PRId64 "M",
                         lm_bytes_text((double)run->options->memory).text, least / MIB + 2);
    run->sorter = (lm_sorter_spec){total[LM_TRAINING].documents + total[LM_VALIDATION].documents,
                                   (total[LM_TRAINING].tokens + total[LM_VALIDATION].tokens) * run->copy.token_bytes,
                                   run->options->memory - others, scratch_files_allowed(), run->options->output};
    run->copy.sorter = run->options->shuffle ? &run->sorter : NULL;
    return LM_OK;
}

static lm_status check_spares_inputs(const char *path, const lm_shard_inputs *inputs, lm_error *err) {
    const char *input = lm_shard_inputs_find(inputs, path);
    return input ? lm_refuse(err, "%s: would overwrite the input %s; choose another --output", path, input) : LM_OK;
}

/* The split's index and shards may overwrite no input, and nothing but the dataset of that name. This also tidies up
 * after a writer of that dataset that was killed. */
static lm_status check_destination(const shard_run *run, int split, lm_error *err) {
    const char *index_path = run->copy.outputs[split];
    int64_t shards = count_shards(run, split);
    if (shards > LM_MAX_SHARDS)
        return lm_refuse(err, "%s: %" PRId64 " shards, but the limit is %d; set --shard_tokens to at least %" PRId64,
                         index_path, shards, LM_MAX_SHARDS, lm_ceil_div(run->mix.total[split].tokens, LM_MAX_SHARDS));
    LM_TRY(check_spares_inputs(index_path, &run->inputs, err));
    /* Past the new shards lie those of an older dataset, which are removed. */
    for (int64_t shard = 0;; shard++) {
        lm_path path = lm_dataset_shard_path(index_path, shard);
        if (shard >= shards && !lm_path_exists(path.text)) break;
        LM_TRY(check_spares_inputs(path.text, &run->inputs, err));
    }
    LM_TRY(lm_dataset_check_index_replaceable(index_path, err));
    LM_TRY(lm_dataset_tidy_up(index_path, err));
    return lm_dataset_check_replaceable(index_path, shards, err);
}

/* The file system of the index's folder must have `bytes` free. `temporary` is the part that is given back. */
static lm_status check_free_space(const char *index_path, int64_t bytes, int64_t temporary, lm_error *err) {
    lm_path folder = lm_path_folder(index_path);
    struct statvfs disk;
    /* Some file systems give no size. A write that fails there is still cleaned up after. */
    if (statvfs(folder.text, &disk) != 0 || disk.f_blocks == 0) return LM_OK;
    double free_bytes = (double)disk.f_bavail * (double)disk.f_frsize;
    if ((double)bytes <= free_bytes) return LM_OK;
    return lm_fail(err,
                   "%s: needs %s of free space, %s of it for temporary files, but %s has %s; free some space or "
                   "choose another place",
                   index_path, lm_bytes_text((double)bytes).text, lm_bytes_text((double)temporary).text, folder.text,
                   lm_bytes_text(free_bytes).text);
}

static int count_missing_folders(const char *index_path) {
    int count = 0;
    for (lm_path folder = lm_path_folder(index_path); !lm_path_exists(folder.text) && strcmp(folder.text, ".") != 0;
         folder = lm_path_folder(folder.text))
        count++;
    return count;
}

/* This removes `count` folders above the index, as far as they are empty. */
static void remove_made_folders(const char *index_path, int count) {
    for (lm_path folder = lm_path_folder(index_path); count-- > 0; folder = lm_path_folder(folder.text))
        rmdir(folder.text);
}

/* The scratch lies beside the training dataset and holds both. The offsets and the block checksums are spooled
 * before the index takes them. */
static lm_status check_space(const shard_run *run, lm_error *err) {
    lm_sorter_spec sorter = run->sorter;
    /* The survey has not counted them yet. */
    if (sorter.documents == 0) sorter.documents = lm_ceil_div(sorter.bytes, FILE_SLACK_BYTES);
    int64_t kept = 0, temporary = 0;
    for (int split = run->splits - 1; split >= 0; split--) {
        const lm_amount *total = &run->mix.total[split];
        int64_t offsets = total->documents * INDEX_BYTES_FOR_A_DOCUMENT;
        int64_t data = total->tokens * run->copy.token_bytes + count_shards(run, split) * FILE_SLACK_BYTES + offsets;
        int64_t checksums = lm_block_count(data) * LM_BLOCK_CHECKSUM_BYTES;
        kept +=
            data + checksums + source_files_bytes(&run->inputs) + run->inputs.tokenizer.json_bytes + INDEX_SLACK_BYTES;
        temporary +=
            offsets + checksums + (split == LM_TRAINING && run->copy.sorter ? lm_sorter_extra_disk(&sorter) : 0);
        LM_TRY(check_free_space(run->copy.outputs[split], kept + temporary, temporary, err));
    }
    return LM_OK;
}

static lm_status check_outputs_differ(const char *a, const char *b, lm_error *err) {
    bool same = b && strcmp(lm_path_name(a).text, lm_path_name(b).text) == 0 &&
                lm_same_file(lm_path_folder(a).text, lm_path_folder(b).text);
    return same ? lm_refuse(err, "--val_output %s: is also --output; choose another name", b) : LM_OK;
}

/* This runs twice: on the estimate, which takes no time to make, and on the exact amounts. */
static lm_status prepare(shard_run *run, lm_error *err) {
    LM_TRY(choose_width(run, err));
    for (int split = 0; split < run->splits; split++)
        LM_TRY(check_destination(run, split, err));
    for (int split = 0; split < run->splits; split++)
        LM_TRY(lm_make_folders(lm_path_folder(run->copy.outputs[split]).text, err));
    LM_TRY(check_outputs_differ(run->options->output, run->options->val_output, err));
    LM_TRY(divide_memory(run, err));
    return check_space(run, err);
}

static double epochs_of(const shard_run *run, int source) {
    const lm_amount *taken = run->mix.contributions[source].taken;
    return (double)taken[LM_TRAINING].tokens /
           (double)(run->inputs.sources[source].tokens - taken[LM_VALIDATION].tokens);
}

static void log_summary(const shard_run *run, double seconds) {
    const lm_amount *total = run->mix.total;
    for (int i = 0; i < run->inputs.source_count; i++) {
        const lm_amount *taken = &run->mix.contributions[i].taken[LM_TRAINING];
        if (run->options->mix.weights || epochs_of(run, i) != 1)
            lm_log("took from %s: %" PRId64 " documents, %" PRId64 " tokens, %.4g%% of the dataset, %.4g epochs",
                   run->inputs.sources[i].name, taken->documents, taken->tokens,
                   100 * (double)taken->tokens / (double)total[LM_TRAINING].tokens, epochs_of(run, i));
    }
    lm_log_survey(&run->inputs);
    for (int split = run->splits - 1; split >= 0; split--) {
        int64_t shards = count_shards(run, split);
        lm_log("wrote %s: %" PRId64 " documents, %" PRId64 " tokens, %" PRId64 " shard%s of uint%d, %s, in %s",
               run->copy.outputs[split], total[split].documents, total[split].tokens, shards, shards == 1 ? "" : "s",
               8 * run->copy.token_bytes, lm_bytes_text((double)(total[split].tokens * run->copy.token_bytes)).text,
               lm_duration_text(seconds).text);
    }
}

static json_t *amounts_json(const lm_amount *amounts) {
    return json_pack("{sI sI sI sI}", "documents", (json_int_t)amounts[LM_TRAINING].documents, "tokens",
                     (json_int_t)amounts[LM_TRAINING].tokens, "val_documents",
                     (json_int_t)amounts[LM_VALIDATION].documents, "val_tokens",
                     (json_int_t)amounts[LM_VALIDATION].tokens);
}

static void print_summary(const shard_run *run) {
    json_t *summary = amounts_json(run->mix.total), *sources = json_array();
    for (int i = 0; i < run->inputs.source_count; i++) {
        json_t *source = amounts_json(run->mix.contributions[i].taken);
        json_object_set_new(source, "name", lm_json_string(run->inputs.sources[i].name));
        json_object_set_new(source, "weight", json_real(run->mix.contributions[i].weight));
        json_object_set_new(source, "epochs", json_real(epochs_of(run, i)));
        json_array_append_new(sources, source);
    }
    json_object_set_new(summary, "sources", sources);
    json_object_set_new(summary, "max_memory", json_integer(lm_peak_resident_bytes()));
    lm_print_json(summary, 0);
}

/* A table does not state its tokens, and what Arrow holds while it reads one counts towards --memory. */
static lm_status survey_first(shard_run *run, lm_error *err) {
    for (int split = 0; split < run->splits; split++)
        LM_TRY(lm_dataset_check_index_replaceable(run->copy.outputs[split], err));
    LM_TRY(lm_make_folders(lm_path_folder(run->options->output).text, err));
    LM_TRY(lm_survey_documents(&run->inputs, run->options->output, err));
    /* The type of a column is no choice of width: the datasets library stores any ids as int32. */
    if (run->inputs.highest_id > UINT16_MAX) run->inputs.token_bytes = 4;
    return LM_OK;
}

static lm_status make_datasets(shard_run *run, const lm_command *command, lm_error *err) {
    const shard_options *options = run->options;
    double start = lm_now();
    LM_TRY(lm_shard_inputs_open(&run->inputs, command->operands, command->operand_count, options->mix.weights != NULL,
                                &options->input, err));
    lm_catch_stop_signals();
    signal(SIGPIPE, SIG_IGN); /* The log's reader may go. */
    if (run->inputs.has_tables) LM_TRY(survey_first(run, err));
    LM_TRY(lm_mix_estimate(&run->mix, &options->mix, &run->inputs, err));
    run->resident_bytes = lm_peak_resident_bytes();
    LM_TRY(prepare(run, err));
    LM_TRY(lm_survey_documents(&run->inputs, options->output, err));
    LM_TRY(lm_mix_settle(&run->mix, err));
    LM_TRY(prepare(run, err));
    LM_TRY(lm_copy_documents(&run->mix, &run->copy, err));
    log_summary(run, lm_now() - start);
    if (options->json) print_summary(run);
    return LM_OK;
}

static lm_status run_with(const shard_options *options, const lm_command *command, lm_error *err) {
    LM_TRY(check_options(options, command->operand_count, err));
    shard_run run = {options, options->val_output ? 2 : 1,
                     .copy = {{options->output, options->val_output}, options->shard_tokens}};
    int missing_folders[LM_SPLITS] = {0};
    for (int split = 0; split < run.splits; split++)
        missing_folders[split] = count_missing_folders(run.copy.outputs[split]);
    lm_status status = make_datasets(&run, command, err);
    lm_mix_free(&run.mix);
    lm_shard_inputs_close(&run.inputs);
    for (int split = 0; split < run.splits && status; split++)
        remove_made_folders(run.copy.outputs[split], missing_folders[split]);
    return status;
}

lm_status lm_shard_command(int argc, char **argv, lm_error *err) {
    shard_options options;
    lm_command command = {
        .program = "lm-shard",
        .summary = "Shuffles the documents of token files into equal shards with one index.\n"
                   "An INPUT is a .bin, a dataset's .h5, a folder of either, or a pattern in quotes. It may also be\n"
                   "Megatron's .bin, .idx or prefix, or a Parquet file or Arrow folder with input_ids.",
        .usage = "--output DIR/train.h5 [options] INPUT...",
        .examples = "  lm-shard --output data/train.h5 tokens/c4-train.*.bin\n"
                    "  lm-shard --output data/val.h5 --shuffle false tokens/c4-validation.*.bin\n"
                    "  lm-shard --output data/train.h5 --val_output data/val.h5 --val_tokens 10M \\\n"
                    "      --weights 0.8,0.2 tokens/web tokens/code\n"
                    "  lm-shard --output data/train.h5 --bos_token_id 50256 fineweb_train_*.bin\n"
                    "  lm-shard --output data/train.h5 --tokenizer gpt2 megatron/pile_text_document\n"
                    "  lm-shard --output data/train.h5 --input_dtype uint16 --eos_token_id 50256 nanogpt/train.bin\n",
        .notes = NOTES,
        .groups = {{"Options", output_options, &options, .notes = OUTPUT_NOTES},
                   {"Validation split", validation_options, &options, .notes = VALIDATION_NOTES},
                   {"Mixing", mixing_options, &options, .notes = MIXING_NOTES},
                   {"Bare .bin files", lm_bare_option_table, &options.input.bare, .notes = BARE_NOTES},
                   {"Other programs' tokens", lm_foreign_option_table, &options.input, .notes = FOREIGN_NOTES}},
        .takes_operands = true,
    };
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = run_with(&options, &command, err);
    if (!status) lm_command_log_ignored(&command);
    lm_command_free(&command);
    return status;
}
