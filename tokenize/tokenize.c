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
    {LM_OPTION(tokenize_options, dtype, LM_OPT_CHOICE), "auto",
     "the integer type of a token; auto is uint16 if every id of the tokenizer fits", .choices = WIDTHS},
    {LM_OPTION(tokenize_options, eos_token, LM_OPT_TEXT), NULL,
     "the token that ends each document, in place of the one that the tokenizer's files name", "TEXT"},
    {LM_OPTION(tokenize_options, specials_as_text, LM_OPT_SWITCH), NULL,
     "tokenize a special token that is spelt out in a document, such as </s>, as ordinary text"},
    {LM_OPTION(tokenize_options, stdin_name, LM_OPT_TEXT), "stdin",
     "write standard input's tokens to NAME.bin. The next pipe with the same name replaces that file", "NAME"},
    {LM_OPTION(tokenize_options, force, LM_OPT_SWITCH), NULL,
     "replace token files even if they are finished, or came from another input"},
    {0},
};

static const lm_option DIVISION_OPTIONS[] = {
    {LM_OPTION(tokenize_options, threads, LM_OPT_COUNT), NULL,
     "the number of threads. The default is one for each core that the job may use, up to 32", .min = 1,
     .max = MAX_THREADS},
    {LM_OPTION(tokenize_options, divide, LM_OPT_SWITCH), NULL,
     "share out the files between the tasks of a job array, or between the ranks that run this script"},
    {LM_OPTION(tokenize_options, tasks, LM_OPT_COUNT), NULL,
     "the number of processes that share out the files. The default is the number of ranks of mpiexec or srun",
     .min = 1},
    {LM_OPTION(tokenize_options, task, LM_OPT_COUNT), NULL, "this process's number among --tasks, from 0"},
    {0},
};

static const char OUTPUT_NOTES[] =
    "A document is the tokenizer's ids, with its own special tokens, and then the end token unless it already ends "
    "in it. The end token is the first that is found among: --eos_token; lmsuite_document_end or eos_token in "
    "tokenizer_config.json; special_tokens_map.json; the last token that the post-processor appends; the first "
    "eos_token_id in config.json; and, without a tokenizer.json, the default of the tokenizer's class.\n"
    "An output is named after its input. The file en/x.json in an input folder becomes en-x.bin. Inputs with equal "
    "names get as many of their folders as it takes, as in a-x.bin and b-x.bin, or keep their suffixes, as in "
    "x.json.bin and x.txt.bin.\n"
    "When you run a command again, it reads each input and compares checksums, and keeps an output that would come "
    "out the same. Time stamps play no part, but a kept .bin that is older than its input is touched, for make. "
    "Without --force, a token file is replaced only for the input that made it: a file at the same path, or one "
    "that starts with the same bytes. The first release did not record the path, so its outputs need --force once "
    "after an input was edited.\n";

static const char INPUT_NOTES[] =
    "A folder gives all files in and below it, in the byte order of their names, and links are followed. Hidden "
    "files are left out, as are READMEs, scripts, checksums, partial downloads and the like. A file that you name "
    "is always read. A save_to_disk folder gives the files in its state.json. For a DatasetDict with several "
    "splits, name the folder of one.\n"
    "In JSON, the text is a top-level string of each record, and an array may also hold plain strings. Python's "
    "NaN and Infinity are accepted. A record may be 64 MiB long and nested 1,024 levels deep. A .json, .jsonl or "
    ".ndjson file is never taken for plain text.\n"
    "In Parquet and Arrow, the text is a top-level column of strings or binary values, and no other column is "
    "read. An Arrow stream may also come from a pipe, gzip or zstd. Messages count rows from 1, and columns of "
    "text in bytes.\n"
    "In plain text, every line end becomes LF, and blank lines and line ends are removed from both ends of a "
    "document. Use JSON to keep them. Byte-order marks are ignored, and NUL is kept.\n"
    "Stray invalid bytes become U+FFFD, and the log counts them. A file is refused as not UTF-8 if it has at least "
    "16 invalid sequences, more than one in 200 bytes, in documents that make up at least a twentieth of its text. "
    "UTF-8 that was only cut inside a character does not count. This is tested at the end of the file, and "
    "continually after its first 64 MiB.\n"
    "With --skip_bad, a file gets no output if its compressed data is damaged, if it is a truncated Parquet or "
    "Arrow file, or if it has no documents, no text column, another encoding or another format. The exit status is "
    "0 unless every input was skipped. In a JSON array, an element with unpaired brackets hides the elements after "
    "it, so check the skipped bytes in the log. A missing file and a file that is named twice are refused even "
    "with --skip_bad.\n";

static const char DIVISION_NOTES[] =
    "Threads share the records of a file. Only one thread at a time decompresses a file, so a single .gz file goes "
    "no faster than its decompression. A thread holds about 4 MB. A long record adds about 4 times its length, and "
    "an unbroken word about 25 times. A zstd file also needs its window, which can be 2 GiB, and a compressed or "
    "piped Arrow file needs one record batch.\n"
    "Of N processes, each takes every Nth file. They do not communicate, so any MPI's launcher works, but all of "
    "them must get the same inputs. Which files a process takes depends on how it was started:\n"
    "  by srun or mpiexec, also through a wrapper   its share, or all with --tasks 1\n"
    "  by a script that srun or mpiexec runs        all, or its share with --divide\n"
    "  as a task of a SLURM job array               all, or its share with --divide\n"
    "  by a batch script or an interactive shell    all\n"
    "  with --task I --tasks N                      share I of N\n"
    "The ids of a job array must form a range, with any start and step. Standard input goes to the first process.\n"
    "If there are more processes than files, the spare ones divide the row groups of Parquet and Arrow files. They "
    "write hidden .part-* files into the output folder, which they must share, and the last one to finish joins "
    "them. A rerun reuses the finished parts.\n";

static const char NOTES[] =
    "The ids are those of Hugging Face's tokenizers library. The files beside tokenizer.json change them as they "
    "do in transformers 5: added_tokens_decoder or added_tokens.json, the special tokens, add_prefix_space, "
    "legacy, split_special_tokens and fix_mistral_regex all apply, according to the tokenizer's class. "
    "add_bos_token and add_eos_token count only where there is no tokenizer.json. Truncation and padding are never "
    "applied. To run a tokenizer.json exactly as it is, put it in a folder of its own.\n"
    "In two cases transformers 5 drops steps that a model was trained with, and lm-tokenize keeps them. One is a "
    "byte-level file with its own pre-tokenizer, such as SmolLM2's, which splits digits. The other is a class that "
    "was made for another kind of vocabulary, such as LlamaTokenizer on a byte-level one.\n"
    "Without a tokenizer.json, lm-tokenize builds the one that transformers 5 would. It reads vocab.json and "
    "merges.txt for the classes of GPT-2 (the default), GPT-NeoX, Qwen2, RoBERTa, BART and CodeGen. It reads a "
    "SentencePiece *.model for Llama, Code Llama, T5 and TokenizersBackend. The last is the default, except for "
    "T5's spiece.model, and it puts no space before a text; to get the space, name LlamaTokenizer in "
    "tokenizer_config.json. A built tokenizer does not count as the same tokenizer as a published tokenizer.json.\n"
    "These components of a tokenizer.json are supported, and any other is refused by name:\n"
    "  normalizer       NFC, NFD, NFKC, NFKD, Precompiled, Prepend, Replace, Strip, StripAccents,\n"
    "                   Lowercase, Nmt\n"
    "  pre_tokenizer    ByteLevel (once), Split, Metaspace, Digits, Punctuation, Whitespace,\n"
    "                   WhitespaceSplit, CharDelimiterSplit\n"
    "  model            Unigram, and BPE without dropout, word prefix or word suffix\n"
    "  post_processor   ByteLevel, and one of TemplateProcessing, RobertaProcessing, BertProcessing\n"
    "  decoder          ByteLevel, ByteFallback, Metaspace, Replace, Fuse, Strip\n"
    "A section may be a Sequence of up to 64 steps, which may together make a text 16 times as long. Metaspace "
    "with the scheme 'first' may follow only steps that leave the text unchanged. A pattern may have 4,096 bytes "
    "and be nested 32 deep. It may not use back-references, POSIX classes, rare Unicode properties, or repeat a "
    "group that can be empty. A record is broken if one match takes more than 10 million steps of backtracking, "
    "plus 32 for each character.\n"
    "A tokenizer.json may have 256 MiB, 2,097,151 ids and 4,194,303 merges. One of the older files may have 64 "
    "MiB, and a SentencePiece model 1,048,576 pieces. A token may have 1,024 bytes, and the text of Prepend or "
    "Replace 64.\n"
    "Some habits of the library are kept. A BPE without an unknown token drops characters that it has no token "
    "for. A Unigram model may choose a special token's piece even under --specials_as_text. The id that an added "
    "token states is ignored: it gets the model's id for its text, or the next free one. If several added tokens "
    "are normalized to the same text, the library picks one at random, and lm-tokenize takes the last.\n";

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
            "  lm-tokenize --tokenizer gpt2 --output tokens fineweb-edu/sample/10BT/*.parquet\n"
            "  lm-tokenize --tokenizer t5-base --output tokens c4/en/c4-train.*.json.gz\n"
            "  lm-tokenize --tokenizer bytes --output tokens --split paragraph notes.txt\n"
            "  mpiexec -n 8 lm-tokenize --tokenizer gpt2 --output tokens --text_field content --skip_bad code/\n",
        .notes = NOTES,
        .groups = {{"Options", OUTPUT_OPTIONS, &options, .notes = OUTPUT_NOTES},
                   {"Input", lm_reading_options, &options.reading, .notes = INPUT_NOTES},
                   {"Division", DIVISION_OPTIONS, &options, .notes = DIVISION_NOTES}},
        .takes_operands = true,
    };
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = tokenize(&options, command.operands, command.operand_count, err);
    if (!status) lm_command_log_ignored(&command);
    lm_command_free(&command);
    return status;
}
