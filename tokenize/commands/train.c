/* lm-tokenize train counts the words of a corpus, learns merges from them, and saves the tokenizer. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/command.h"
#include "common/base/log.h"
#include "common/base/output.h"
#include "common/base/results.h"
#include "common/documents/reading.h"
#include "common/text/word_patterns.h"
#include "tokenize/commands/bpe_file.h"
#include "tokenize/commands/commands.h"

enum { MAX_VOCAB_SIZE = 1 << 20, MAX_TOKEN_BYTES = 1024, QUIET_SECONDS = 3 };

typedef struct {
    const char *output, *eos_token, *special_tokens;
    int64_t vocab_size, max_text, min_frequency, max_token_bytes;
    lm_reading reading;
} train_options;

static const lm_option OPTIONS[] = {
    {LM_OPTION(train_options, output, LM_OPT_TEXT), NULL, "the folder for tokenizer.json and tokenizer_config.json",
     "DIR", .required = true},
    {LM_OPTION(train_options, vocab_size, LM_OPT_COUNT), "32000",
     "the size of the vocabulary, including the 256 bytes and the special tokens. It comes out smaller if the text has "
     "too few pairs",
     .min = LM_BYTE_TOKENS + 1, .max = MAX_VOCAB_SIZE},
    {LM_OPTION(train_options, eos_token, LM_OPT_TEXT), "<|endoftext|>", "the special token that ends a document"},
    {LM_OPTION(train_options, special_tokens, LM_OPT_TEXT), NULL,
     "more special tokens, separated by commas or spaces, or as a JSON list", "LIST"},
    {LM_OPTION(train_options, max_text, LM_OPT_BYTES), "1G",
     "stop reading after this much text, which must be at least 1M"},
    {LM_OPTION(train_options, min_frequency, LM_OPT_COUNT), "1", "merge only pairs that occur at least this often",
     .min = 1},
    {LM_OPTION(train_options, max_token_bytes, LM_OPT_COUNT), "256", "the most bytes in a token", .min = 2,
     .max = MAX_TOKEN_BYTES},
    {0},
};

static const char NOTES[] =
    "The inputs are read as 'lm-tokenize --help' describes. There is no normalizer, so every text decodes to "
    "itself.\n"
    "The special tokens get the first ids in the order that you list them, and the end token comes first unless "
    "you list it. The bytes follow, and then one token for each merge. Special tokens that are spelt out in the "
    "text are not learnt from.\n"
    "Each merge joins the most frequent pair of neighbouring tokens within words, and a tie goes to the lowest "
    "ids. The result equals that of Hugging Face's BpeTrainer with the whole byte alphabet, as long as no token "
    "would exceed --max_token_bytes.\n"
    "Training runs on one thread. It needs memory for about 40 times the total length of the distinct words, and "
    "reading stops when that length reaches 512 MiB.\n"
    "A tokenizer that this command trained into the folder before is renamed to NAME.replaced. A folder with any "
    "other tokenizer, or with a model, is refused.\n";

static int64_t occurrences(const json_t *list, const json_t *value) {
    int64_t count = 0;
    for (size_t i = 0; i < json_array_size(list); i++)
        count += json_equal(json_array_get(list, i), value);
    return count;
}

/* An item that is not UTF-8 becomes null. */
static json_t *split_list(const char *text) {
    static const char SEPARATORS[] = ", \t\r\n";
    json_t *list = json_array();
    for (size_t length; *(text += strspn(text, SEPARATORS)); text += length) {
        length = strcspn(text, SEPARATORS);
        json_t *item = json_stringn(text, length);
        json_array_append_new(list, item ? item : json_null());
    }
    return list;
}

/* The special tokens come in the order of their ids: as listed, and the end token first unless it is listed. The caller
 * releases them. */
static lm_status list_specials(json_t **specials, const train_options *options, lm_error *err) {
    const char *text = options->special_tokens ? options->special_tokens : "";
    bool is_json = text[0] == '[' && strchr(text, '"'); /* [PAD] is a token. */
    *specials = is_json ? json_loads(text, 0, NULL) : split_list(text);
    if (!*specials) return lm_refuse(err, "--special_tokens: is no JSON list; write it as [\"<pad>\", \"<s>\"]");
    json_t *end = json_string(options->eos_token);
    bool is_text = json_string_length(end) > 0;
    if (is_text && occurrences(*specials, end) == 0) json_array_insert(*specials, 0, end);
    json_decref(end);
    if (!is_text) return lm_refuse(err, "--eos_token: is empty or not UTF-8; give one such as '<|endoftext|>'");

    int64_t count = (int64_t)json_array_size(*specials);
    for (int64_t i = 0; i < count; i++) {
        const json_t *token = json_array_get(*specials, (size_t)i);
        if (json_string_length(token) == 0)
            return lm_refuse(err, "--special_tokens: one is empty or not UTF-8 text; give a list such as '<pad>,<s>'");
        if (occurrences(*specials, token) > 1)
            return lm_refuse(err, "--special_tokens: '%s' stands twice; name it once", json_string_value(token));
    }
    if (options->vocab_size < LM_BYTE_TOKENS + count)
        return lm_refuse(err, "--vocab_size: the bytes and the special tokens alone are %" PRId64 "; give more",
                         LM_BYTE_TOKENS + count);
    return LM_OK;
}

typedef struct {
    const json_t *specials;
    bool opens_special[LM_BYTE_TOKENS];
    int64_t max_text, text_bytes;
    double start;
    bool shows_progress;
    lm_word_counts words;
} corpus;

/* This returns the length of the longest special token that starts at `at`, or 0. */
static int64_t special_at(const corpus *c, lm_span text, int64_t at) {
    int64_t longest = 0;
    for (size_t i = 0; c->opens_special[text.data[at]] && i < json_array_size(c->specials); i++) {
        const json_t *token = json_array_get(c->specials, i);
        int64_t bytes = (int64_t)json_string_length(token);
        if (bytes > longest && bytes <= text.bytes - at &&
            memcmp(text.data + at, json_string_value(token), (size_t)bytes) == 0)
            longest = bytes;
    }
    return longest;
}

static lm_status count_words(corpus *c, lm_span text) {
    for (int64_t start = 0, end; start < text.bytes; start = end) {
        if (c->text_bytes >= c->max_text) {
            lm_log("reading stops at --max_text, after %s of text", lm_bytes_text((double)c->text_bytes).text);
            return LM_STOPPED;
        }
        end = lm_gpt2_word_end(text, start);
        if (!lm_word_counts_add(&c->words, lm_span_part(text, start, end))) {
            lm_log("reading stops after %s of text, whose different words reach the limit of %s",
                   lm_bytes_text((double)c->text_bytes).text, lm_bytes_text(LM_MAX_WORD_COUNTS_BYTES).text);
            return LM_STOPPED;
        }
        c->text_bytes += end - start;
    }
    return LM_OK;
}

/* Special tokens are cut out first, as they will be in encoding. */
static lm_status count_document(void *context, lm_span text, lm_error *err) {
    (void)err;
    corpus *c = context;
    c->shows_progress = lm_now() - c->start > QUIET_SECONDS;
    if (c->shows_progress && c->text_bytes < c->max_text)
        lm_progress((double)c->text_bytes / (double)c->max_text, "of --max_text read");
    int64_t start = 0;
    for (int64_t at = 0; at < text.bytes;) {
        int64_t special_bytes = special_at(c, text, at);
        if (special_bytes == 0) {
            at++;
            continue;
        }
        LM_TRY(count_words(c, lm_span_part(text, start, at)));
        start = at += special_bytes;
    }
    return count_words(c, lm_span_part(text, start, text.bytes));
}

static lm_status learn_and_save(const char *folder, const corpus *c, const train_options *options, lm_error *err) {
    if (c->text_bytes == 0) return lm_refuse(err, "the input has no text to learn from; check it and --text_field");
    if (c->shows_progress)
        lm_progress(1, "learning from %s different words", lm_count_text((double)c->words.word_count).text);
    int64_t given = LM_BYTE_TOKENS + (int64_t)json_array_size(c->specials);
    lm_merge_limits limits = {options->vocab_size - given, options->min_frequency, options->max_token_bytes};
    uint8_t token_of_byte[LM_BYTE_TOKENS];
    lm_order_bytes(token_of_byte);
    lm_learnt_merges learnt = lm_learn_merges(&c->words, token_of_byte, limits);
    lm_status status = lm_bpe_file_save(folder, &learnt, c->specials, options->eos_token, err);
    free(learnt.merges);
    LM_TRY(status);
    if (learnt.count < limits.max_merges)
        lm_log("no pair is left to merge, so there are fewer tokens than --vocab_size; more text would give more");
    lm_print_line("%s: %" PRId64 " tokens, from %s of text with %" PRId64
                  " different words, in %s (%.2f bytes a token)",
                  folder, given + learnt.count, lm_bytes_text((double)c->text_bytes).text, c->words.word_count,
                  lm_duration_text(lm_now() - c->start).text, (double)c->text_bytes / (double)learnt.tokens);
    return lm_flush_results(err);
}

/* As for --tokenizer, the file's own path stands for its folder. */
static lm_status choose_folder(lm_path *folder, const char *output, lm_error *err) {
    bool names_file = strcmp(lm_path_name(output).text, "tokenizer.json") == 0;
    if (!names_file && lm_ends_with(output, ".json"))
        return lm_refuse(err, "--output %s: the tokenizer is two files with fixed names; name a folder", output);
    *folder = names_file ? lm_path_folder(output) : lm_path_of("%s", output);
    LM_TRY(lm_bpe_file_check_replaceable(folder->text, err));
    return lm_make_folders(folder->text, err);
}

static lm_status train(const train_options *options, const char *const *inputs, int input_count, lm_error *err) {
    json_t *specials;
    lm_path folder;
    lm_status status = list_specials(&specials, options, err);
    if (!status) status = choose_folder(&folder, options->output, err);
    corpus c = {.specials = specials, .max_text = options->max_text, .start = lm_now()};
    for (size_t i = 0; !status && i < json_array_size(specials); i++)
        c.opens_special[(uint8_t)json_string_value(json_array_get(specials, i))[0]] = true;
    if (!status) status = lm_read_documents(inputs, input_count, &options->reading, count_document, &c, err);
    if (!status) status = learn_and_save(folder.text, &c, options, err);
    lm_word_counts_free(&c.words);
    json_decref(specials);
    return status;
}

lm_status lm_train_command(int argc, char **argv, lm_error *err) {
    train_options options = {0};
    lm_command command = {
        .program = "lm-tokenize train",
        .summary = "Learns a byte-level BPE with GPT-2's pattern, for lm-tokenize and for Hugging Face.",
        .usage = "--output DIR [options] INPUT...",
        .examples = "  lm-tokenize train --output my-bpe --vocab_size 32K c4/en/c4-train.*.json.gz\n"
                    "  lm-tokenize train --output my-bpe --vocab_size 4096 --special_tokens '<pad>,<user>' notes.txt\n",
        .notes = NOTES,
        .groups = {{"Options", OPTIONS, &options}, {"Input", lm_reading_options, &options.reading}},
        .takes_operands = true,
    };
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && json_object_get(command.replaced, "special_tokens"))
        status = lm_refuse(err, "--special_tokens is given twice; give one list, such as '<pad>,<user>'");
    if (!status && !command.answered) status = train(&options, command.operands, command.operand_count, err);
    if (!status) lm_command_log_ignored(&command);
    lm_command_free(&command);
    return status;
}
