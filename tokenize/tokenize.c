#include "tokenize/tokenize.h"

#include <inttypes.h>

#include "common/base/launcher.h"
#include "common/base/log.h"
#include "common/base/output.h"
#include "common/formats/tokenizer_in_index.h"
#include "kernels/counts.h"
#include "tokenize/rerun.h"
#include "tokenize/summary.h"
#include "tokenize/workers.h"

/* A thread holds about 4 MB, and the default keeps a process under 300 MB. */
enum { MAX_DEFAULT_THREADS = 32, MAX_THREADS = 1024 };

static const char *const WIDTHS[] = {"auto", "uint16", "uint32", NULL};

static const lm_option OUTPUT_OPTIONS[] = {
    {LM_OPTION(lm_tokenize_options, tokenizer, LM_OPT_TEXT), NULL,
     "a tokenizer.json, its folder, or 'bytes' for the built-in byte tokenizer", "FILE|DIR", .required = true},
    {LM_OPTION(lm_tokenize_options, output, LM_OPT_TEXT), NULL, "the folder where x.json.gz becomes x.bin and x.h5",
     "DIR", .required = true},
    {LM_OPTION(lm_tokenize_options, dtype, LM_OPT_CHOICE), "auto", "the type of a token; auto is uint16 if all ids fit",
     .choices = WIDTHS},
    {LM_OPTION(lm_tokenize_options, eos_token, LM_OPT_TEXT), NULL,
     "the token that ends each document, where the tokenizer's files name none", "TEXT"},
    {LM_OPTION(lm_tokenize_options, specials_as_text, LM_OPT_SWITCH), NULL,
     "a special token that is spelt out in a document, such as </s>, stays ordinary text"},
    {LM_OPTION(lm_tokenize_options, stdin_name, LM_OPT_TEXT), "stdin", "standard input becomes NAME.bin", "NAME"},
    {LM_OPTION(lm_tokenize_options, force, LM_OPT_SWITCH), NULL,
     "replace token files even if they are finished, or came from another input"},
    {0},
};

static const lm_option DIVISION_OPTIONS[] = {
    {LM_OPTION(lm_tokenize_options, threads, LM_OPT_COUNT), NULL,
     "by default, one for each core that the job may use, up to 32", .min = 1, .max = MAX_THREADS},
    {LM_OPTION(lm_tokenize_options, divide, LM_OPT_SWITCH), NULL,
     "all tasks of the job array, and all ranks that run this script, get the same inputs and share them out"},
    {LM_OPTION(lm_tokenize_options, tasks, LM_OPT_COUNT), NULL,
     "how many processes share out the files; by default the ranks of mpiexec or srun", .min = 1},
    {LM_OPTION(lm_tokenize_options, task, LM_OPT_COUNT), NULL, "which of --tasks this one is, from 0"},
    {0},
};

lm_command lm_tokenize_command(lm_tokenize_options *options) {
    return (lm_command){
        .program = "lm-tokenize",
        .summary =
            "Turns JSON Lines, JSON arrays or plain text, raw, gzip or zstd, into token files. An INPUT is a file,\n"
            "a folder, or - for standard input. Outputs that an earlier run finished are kept.",
        .usage = "--tokenizer FILE|DIR --output DIR [options] INPUT...",
        .examples =
            "  lm-tokenize --tokenizer t5-base --output tokens c4/en/c4-train.*.json.gz\n"
            "  lm-tokenize --tokenizer bytes --output tokens --split paragraph notes.txt\n"
            "  mpiexec -n 8 lm-tokenize --tokenizer gpt2 --output tokens --text_field content --skip_bad code/\n",
        .groups = {{"Options", OUTPUT_OPTIONS, options},
                   {"Input", lm_reading_options, &options->reading},
                   {"Division", DIVISION_OPTIONS, options}},
        .takes_operands = true,
    };
}

static lm_status choose_partition(lm_partition *partition, const lm_tokenize_options *options, int64_t files,
                                  lm_error *err) {
    if (options->tasks == LM_UNSET && options->task == LM_UNSET)
        return lm_partition_find(partition, options->divide, files, err);
    *partition =
        (lm_partition){options->tasks == 1 && options->task == LM_UNSET ? 0 : options->task, options->tasks, true};
    if (partition->index >= 0 && partition->index < partition->count) return LM_OK;
    return lm_refuse(err, "--task and --tasks go together, and --task counts from 0 to one less than --tasks");
}

static lm_status choose_width(lm_tokenize_work *work, const lm_tokenize_options *options, lm_error *err) {
    int64_t highest = work->files->vocab_size - 1;
    if (options->dtype == LM_WIDTH_UINT16 && highest > UINT16_MAX)
        return lm_refuse(err, "--dtype: the ids of %s reach %" PRId64 ", but uint16 ends at 65535; use uint32 or auto",
                         options->tokenizer, highest);
    work->token_bytes = highest > UINT16_MAX || options->dtype == LM_WIDTH_UINT32 ? 4 : 2;
    return LM_OK;
}

static lm_status carry_out(lm_tokenize_work *work, const lm_tokenize_options *options, const lm_inputs *inputs,
                           lm_partition partition, lm_error *err) {
    if (work->files->special[LM_TOKEN_EOS].id < 0)
        return lm_refuse(err, "%s: its files name no end-of-text token; name it with --eos_token", options->tokenizer);
    LM_TRY(choose_width(work, options, err));
    LM_TRY(lm_make_folders(options->output, err));
    LM_TRY(lm_examine_earlier_outputs(work, err));
    lm_remove_leftovers(work->plan);
    LM_TRY(lm_tokenizer_files_pack(work->files, err));
    double start = lm_now();
    LM_TRY(lm_tokenize_files(work, err));
    return lm_summarize(work, inputs, partition, lm_now() - start, err);
}

static lm_status tokenize_partition(const lm_tokenize_options *options, const lm_inputs *inputs, lm_partition partition,
                                    lm_error *err) {
    int threads =
        (int)(options->threads == LM_UNSET ? lm_min(lm_usable_cores(), MAX_DEFAULT_THREADS) : options->threads);
    lm_tokenize_plan plan;
    lm_tokenizer_files files = {0};
    lm_tokenizer *tokenizer = NULL;
    lm_status status = lm_tokenize_plan_make(&plan, inputs, partition, options->output, options->stdin_name, err);
    if (!status) status = lm_tokenize_plan_sniff(&plan, &options->reading, threads, err);
    if (!status) status = lm_tokenizer_open(&tokenizer, &files, options->tokenizer, options->eos_token, err);
    lm_tokenize_work work = {.plan = &plan,
                             .reading = &options->reading,
                             .files = &files,
                             .tokenizer = tokenizer,
                             .specials = options->specials_as_text ? LM_SPECIALS_AS_TEXT : LM_SPECIALS_PARSED,
                             .threads = threads,
                             .overwrites = options->force,
                             .shows_progress = partition.is_first_rank};
    if (!status) status = carry_out(&work, options, inputs, partition, err);
    lm_tokenizer_free(tokenizer);
    lm_tokenizer_files_free(&files);
    lm_tokenize_plan_free(&plan);
    return status;
}

lm_status lm_tokenize_run(const lm_tokenize_options *options, const char *const *operands, int count, lm_error *err) {
    if (!options->output[0]) return lm_refuse(err, "--output: is empty; name a folder");
    if (!options->stdin_name[0] || strchr(options->stdin_name, '/'))
        return lm_refuse(err, "--stdin_name: '%s' is no name of a file; give its folder as --output",
                         options->stdin_name);
    lm_inputs inputs;
    lm_partition partition;
    lm_status status = lm_inputs_list(&inputs, operands, count, err);
    if (!status) status = choose_partition(&partition, options, inputs.count, err);
    if (!status) status = tokenize_partition(options, &inputs, partition, err);
    lm_inputs_free(&inputs);
    return status;
}
