/* This is lm-tokenize's own command, which turns text into token files: its options, its stages and its summary. */
#include <inttypes.h>
#include <stdio.h>

#include "common/base/command.h"
#include "common/base/launcher.h"
#include "common/base/log.h"
#include "common/base/output.h"
#include "common/base/results.h"
#include "common/documents/file_names.h"
#include "common/documents/reader.h"
#include "common/formats/tokenizer_in_index.h"
#include "kernels/counts.h"
#include "tokenize/commands/commands.h"
#include "tokenize/ownership.h"
#include "tokenize/parts.h"
#include "tokenize/threads.h"

/* A thread holds about 4 MB, and the default keeps a process under 300 MB. */
enum { MAX_DEFAULT_THREADS = 32, MAX_THREADS = 1024 };

typedef enum { WIDTH_AUTO, WIDTH_UINT16, WIDTH_UINT32 } token_width;

typedef struct {
    const char *tokenizer, *output, *eos_token, *stdin_name;
    token_width dtype;
    bool specials_as_text, force, divide;
    int64_t threads, task, tasks;
    lm_reading reading;
} tokenize_options;

static const char *const WIDTHS[] = {"auto", "uint16", "uint32", NULL};

static const lm_option OUTPUT_OPTIONS[] = {
    {LM_OPTION(tokenize_options, tokenizer, LM_OPT_TEXT), NULL,
     "a tokenizer's file, folder or hub name, a dataset's .h5, or 'bytes' for the built-in byte tokenizer", "FILE|DIR",
     .required = true},
    {LM_OPTION(tokenize_options, output, LM_OPT_TEXT), NULL, "the folder where x.json.gz becomes x.bin and x.h5", "DIR",
     .required = true},
    {LM_OPTION(tokenize_options, dtype, LM_OPT_CHOICE), "auto", "the type of a token; auto is uint16 if all ids fit",
     .choices = WIDTHS},
    {LM_OPTION(tokenize_options, eos_token, LM_OPT_TEXT), NULL,
     "the token that ends each document, where the tokenizer's files name none", "TEXT"},
    {LM_OPTION(tokenize_options, specials_as_text, LM_OPT_SWITCH), NULL,
     "a special token that is spelt out in a document, such as </s>, stays ordinary text"},
    {LM_OPTION(tokenize_options, stdin_name, LM_OPT_TEXT), "stdin", "standard input becomes NAME.bin", "NAME"},
    {LM_OPTION(tokenize_options, force, LM_OPT_SWITCH), NULL,
     "replace token files even if they are finished, or came from another input"},
    {0},
};

static const lm_option DIVISION_OPTIONS[] = {
    {LM_OPTION(tokenize_options, threads, LM_OPT_COUNT), NULL,
     "by default, one for each core that the job may use, up to 32", .min = 1, .max = MAX_THREADS},
    {LM_OPTION(tokenize_options, divide, LM_OPT_SWITCH), NULL,
     "all tasks of the job array, and all ranks that run this script, get the same inputs and share them out"},
    {LM_OPTION(tokenize_options, tasks, LM_OPT_COUNT), NULL,
     "how many processes share out the files; by default the ranks of mpiexec or srun", .min = 1},
    {LM_OPTION(tokenize_options, task, LM_OPT_COUNT), NULL, "which of --tasks this one is, from 0"},
    {0},
};

static lm_status choose_partition(lm_partition *partition, const tokenize_options *options, int64_t files,
                                  lm_error *err) {
    if (options->tasks == LM_UNSET && options->task == LM_UNSET)
        return lm_partition_find(partition, options->divide, files, err);
    *partition =
        (lm_partition){options->tasks == 1 && options->task == LM_UNSET ? 0 : options->task, options->tasks, true};
    if (partition->index >= 0 && partition->index < partition->count) return LM_OK;
    return lm_refuse(err, "--task and --tasks go together, and --task counts from 0 to one less than --tasks");
}

/* This finds the file's form. Without --skip_bad, a file that cannot be read is refused before any work, by one of the
 * processes that share it. */
static lm_status sniff_file(const lm_tokenize_work *work, lm_planned_file *file, lm_error *err) {
    if (file->input->bytes < 0) return LM_OK;
    lm_reader reader;
    lm_status status = lm_reader_open(&reader, file->input->path, work->reading, err);
    file->form = reader.framer.form;
    file->groups = reader.table.groups;
    lm_reader_close(&reader);
    return status == LM_BAD_INPUT && (work->reading->skip_bad || file->share > 0) ? LM_OK : status;
}

static lm_status choose_width(lm_tokenize_work *work, const tokenize_options *options, lm_error *err) {
    int64_t highest = work->files->vocab_size - 1;
    if (options->dtype == WIDTH_UINT16 && highest > UINT16_MAX)
        return lm_refuse(err, "--dtype: the ids of %s reach %" PRId64 ", but uint16 ends at 65535; use uint32 or auto",
                         options->tokenizer, highest);
    work->token_bytes = highest > UINT16_MAX || options->dtype == WIDTH_UINT32 ? 4 : 2;
    return LM_OK;
}

/* An input that shares its name with a newcomer gets a longer one, and lm-shard would then read its tokens twice. */
static void log_older_names(const lm_tokenize_plan *plan, const lm_inputs *inputs) {
    if (plan->count < inputs->count) return;
    for (const lm_planned_file *file = plan->files; file < plan->files + plan->count; file++) {
        lm_path plain = lm_path_of("%s.bin", lm_path_join(plan->folder, lm_bare_name(file->input->path).text).text);
        if (file->is_finished || strcmp(plain.text, file->bin) == 0 || !lm_path_exists(plain.text)) continue;
        bool is_planned = false;
        for (int64_t i = 0; i < plan->count; i++)
            is_planned |= strcmp(plain.text, plan->files[i].bin) == 0;
        if (!is_planned)
            lm_log("%s became %s; remove %s if an earlier run made it from the same text", file->input->path, file->bin,
                   plain.text);
    }
}

static void log_choices(const lm_tokenize_plan *plan, const lm_reading *reading) {
    int64_t replaced = 0, plain = 0, json = 0, tables = 0;
    for (const lm_planned_file *file = plan->files; file < plan->files + plan->count; file++) {
        bool replaces = file->replaces && file->counts.files > 0, is_pipe = file->input->bytes < 0;
        if (replaces && is_pipe)
            lm_log("%s: replaced an earlier output; to keep several pipes, give each its own --stdin_name", file->bin);
        replaced += replaces && !is_pipe;
        plain += file->form == LM_FORM_TEXT;
        json += file->form == LM_FORM_JSON_LINES || file->form == LM_FORM_JSON_ARRAY;
        tables += file->form == LM_FORM_ROWS;
    }
    bool by_line = reading->split == LM_SPLIT_LINE && !reading->separator;
    if (by_line && plain > 0)
        lm_log("files read as plain text with a document on each line (see --split): %" PRId64, plain);
    if (!by_line && plain == 0 && json + tables > 0)
        lm_log("--%s has no effect, as the inputs are %s is a document", reading->separator ? "separator" : "split",
               json > 0 ? "JSON, where each record" : "tables, where each row");
    if (json + tables == 0 && plain > 0 && strcmp(reading->text_field, "text") != 0)
        lm_log("--text_field has no effect, as the inputs are read as plain text (see --format)");
    if (replaced > 0)
        lm_log("outputs replaced, which were damaged, or whose input, tokenizer or options have changed: %" PRId64,
               replaced);
}

/* The result goes to stdout, and what the user should know of it to the log. `seconds` were spent on the files that
 * were not finished. */
static lm_status summarize(const lm_tokenize_work *work, const lm_inputs *inputs, lm_partition partition,
                           double seconds, lm_error *err) {
    const lm_tokenize_plan *plan = work->plan;
    lm_text_counts total = {0}, earlier = {0};
    for (const lm_planned_file *file = plan->files; file < plan->files + plan->count; file++) {
        if (file->is_finished && file->share > 0) continue;
        lm_text_counts_add(&total, &file->counts);
        if (file->is_finished) lm_text_counts_add(&earlier, &file->counts);
    }
    if (total.flaws.dropped_files == inputs->count && inputs->count > 0)
        return lm_refuse(err, "every input was skipped; see the lines above");
    if (partition.is_first_rank) lm_inputs_log_strays(inputs);
    log_choices(plan, work->reading);
    log_older_names(plan, inputs);
    lm_flaws_log(&total.flaws);

    printf("%s: %" PRId64 " file%s, %" PRId64 " documents, %" PRId64 " tokens (uint%d), from %s of text", plan->folder,
           total.files, total.files == 1 ? "" : "s", total.documents, total.tokens, 8 * work->token_bytes,
           lm_bytes_text((double)total.text_bytes).text);
    if (total.documents > earlier.documents)
        printf(" in %s (%.0f MB/s)", lm_duration_text(seconds).text,
               (double)(total.text_bytes - earlier.text_bytes) / seconds / 1e6);
    if (earlier.files > 0) printf("; %" PRId64 " already finished", earlier.files);
    if (work->reading->skip_bad)
        printf("; skipped %" PRId64 " records, %" PRId64 " files and the ends of %" PRId64, total.flaws.skipped_records,
               total.flaws.dropped_files, total.flaws.cut_files);
    if (partition.count > 1)
        printf("; task %" PRId64 " of %" PRId64 ", with %" PRId64 " of the %" PRId64 " inputs", partition.index,
               partition.count, plan->count, inputs->count);
    for (const lm_planned_file *file = plan->files; file < plan->files + plan->count; file++)
        if (file->awaits_others && file->counts.flaws.dropped_files == 0)
            printf("; the last of %" PRId64 " tasks to finish joins their parts into %s", file->shares,
                   lm_path_name(file->bin).text);
    printf("\n");
    return lm_flush_results(err);
}

static lm_status carry_out(lm_tokenize_work *work, const tokenize_options *options, const lm_inputs *inputs,
                           lm_partition partition, lm_error *err) {
    if (work->files->special[LM_TOKEN_EOS].id < 0)
        return lm_refuse(err, "%s: its files name no end-of-text token; name it with --eos_token", options->tokenizer);
    LM_TRY(choose_width(work, options, err));
    LM_TRY(lm_make_folders(options->output, err));
    LM_TRY(lm_examine_earlier_outputs(work, err));
    lm_remove_leftovers(work->plan);
    LM_TRY(lm_tokenizer_files_pack(work->files, err));
    double start = lm_now();
    LM_TRY(lm_tokenize_in_parts(work, err));
    return summarize(work, inputs, partition, lm_now() - start, err);
}

static lm_status tokenize_partition(const tokenize_options *options, const lm_inputs *inputs, lm_partition partition,
                                    lm_error *err) {
    int64_t threads = options->threads == LM_UNSET ? lm_min(lm_usable_cores(), MAX_DEFAULT_THREADS) : options->threads;
    lm_tokenize_plan plan;
    lm_tokenizer_files files = {0};
    lm_tokenize_work work = {.plan = &plan,
                             .reading = &options->reading,
                             .files = &files,
                             .specials = options->specials_as_text ? LM_SPECIALS_AS_TEXT : LM_SPECIALS_PARSED,
                             .threads = (int)threads,
                             .overwrites = options->force,
                             .shows_progress = partition.is_first_rank};
    lm_status status = lm_tokenize_plan_make(&plan, inputs, partition, options->output, options->stdin_name, err);
    if (!status) status = lm_for_each_file(&work, sniff_file, NULL, err);
    lm_tokenize_plan_limit_shares(&plan);
    if (!status) status = lm_tokenizer_open(&work.tokenizer, &files, options->tokenizer, options->eos_token, err);
    if (!status) status = carry_out(&work, options, inputs, partition, err);
    lm_tokenizer_free(work.tokenizer);
    lm_tokenizer_files_free(&files);
    lm_tokenize_plan_free(&plan);
    return status;
}

static lm_status tokenize(const tokenize_options *options, const char *const *operands, int count, lm_error *err) {
    if (strchr(options->stdin_name, '/'))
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

lm_status lm_tokenize_command(int argc, char **argv, lm_error *err) {
    tokenize_options options = {0};
    lm_command command = {
        .program = "lm-tokenize",
        .summary =
            "Turns Parquet, Arrow, JSON Lines, JSON arrays or plain text, raw, gzip or zstd, into token files. An\n"
            "INPUT is a file, a folder, or - for standard input. Outputs that an earlier run finished are kept.",
        .usage = "--tokenizer FILE|DIR --output DIR [options] INPUT...",
        .examples =
            "  lm-tokenize --tokenizer t5-base --output tokens c4/en/c4-train.*.json.gz\n"
            "  lm-tokenize --tokenizer gpt2 --output tokens fineweb-edu/sample/10BT/*.parquet\n"
            "  lm-tokenize --tokenizer bytes --output tokens --split paragraph notes.txt\n"
            "  mpiexec -n 8 lm-tokenize --tokenizer gpt2 --output tokens --text_field content --skip_bad code/\n",
        .groups = {{"Options", OUTPUT_OPTIONS, &options},
                   {"Input", lm_reading_options, &options.reading},
                   {"Division", DIVISION_OPTIONS, &options}},
        .takes_operands = true,
    };
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = tokenize(&options, command.operands, command.operand_count, err);
    if (!status) lm_command_log_ignored(&command);
    lm_command_free(&command);
    return status;
}
