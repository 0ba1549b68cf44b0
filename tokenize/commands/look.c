/* lm-tokenize encode and decode give a quick look at one text or one list of ids. Each reads what the other writes. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/command.h"
#include "common/base/files.h"
#include "common/base/log.h"
#include "common/base/results.h"
#include "common/documents/encoding.h"
#include "common/text/tokenizer.h"
#include "tokenize/commands/commands.h"
#include "tokenize/commands/id_list.h"

enum { MAX_INPUT_BYTES = 64 << 20 };

typedef struct {
    const char *tokenizer;
    bool tokens, json, specials_as_text, skip_special_tokens;
} look_options;

static const lm_option SHARED_OPTIONS[] = {
    {LM_OPTION(look_options, tokenizer, LM_OPT_TEXT), NULL,
     "a tokenizer's file, folder or hub name, a dataset's .h5, or 'bytes'", "FILE|DIR", .required = true},
    {LM_OPTION(look_options, tokens, LM_OPT_SWITCH), NULL,
     "print a line for each token: its id, a tab, and its spelling as a JSON string"},
    {LM_OPTION(look_options, json, LM_OPT_SWITCH), NULL,
     "print one JSON object with the keys ids, tokens (their spellings) and text"},
    {0},
};

static const lm_option ENCODE_OPTIONS[] = {
    {LM_OPTION(look_options, specials_as_text, LM_OPT_SWITCH), NULL,
     "encode a special token that is spelt out in the text, such as </s>, as ordinary text"},
    {0},
};

static const lm_option DECODE_OPTIONS[] = {
    {LM_OPTION(look_options, skip_special_tokens, LM_OPT_SWITCH), NULL, "leave special tokens out of the text"},
    {0},
};

static const char ENCODE_NOTES[] =
    "The ids include the tokenizer's own special tokens, but not the end token that a token file adds to each "
    "document.\n"
    "Several arguments are joined by spaces. Put -- before text that starts with a dash. Standard input may have "
    "64 MiB, and its final newline is part of the text.\n";

static const char DECODE_NOTES[] =
    "The input may be anything that encode, NumPy or PyTorch prints, or a JSON object with ids or input_ids. An id "
    "that the tokenizer lacks is refused.\n"
    "Into a pipe or a file, decode writes exactly the text. On a terminal it adds a newline, and shows control "
    "characters as ?.\n";

/* A look has a text and its ids. One is given, and the other is found. */
typedef struct {
    bool decodes;
    look_options options;
    lm_tokenizer_files files;
    lm_tokenizer *tokenizer;
    const char *input_name;
    lm_text text;
    lm_ids ids;
} look;

static json_t *json_of_span(lm_span text) {
    return json_stringn((const char *)text.data, (size_t)text.bytes);
}

/* This takes over `value`. */
static void print_json_line(const char *prefix, json_t *value) {
    char *json = json_dumps(value, JSON_ENCODE_ANY);
    fputs(prefix, stdout);
    lm_print_text((const uint8_t *)json, (int64_t)strlen(json));
    putchar('\n');
    free(json);
    json_decref(value);
}

static void print_object(look *l) {
    json_t *ids = json_array(), *tokens = json_array();
    for (int64_t i = 0; i < l->ids.count; i++) {
        json_array_append_new(ids, json_integer(l->ids.data[i]));
        json_array_append_new(tokens, json_of_span(lm_token_spelling(l->tokenizer, l->ids.data[i])));
    }
    json_t *text = json_of_span(lm_text_span(&l->text));
    print_json_line("", json_pack("{so so so}", "ids", ids, "tokens", tokens, "text", text));
}

static void print_tokens(const look *l) {
    for (int64_t i = 0; i < l->ids.count; i++) {
        char id[16];
        snprintf(id, sizeof id, "%" PRId32 "\t", l->ids.data[i]);
        print_json_line(id, json_of_span(lm_token_spelling(l->tokenizer, l->ids.data[i])));
    }
}

static void print_ids(look *l) {
    for (int64_t i = 0; i < l->ids.count; i++)
        printf("%s%" PRId32, i > 0 ? " " : "", l->ids.data[i]);
    putchar('\n');
}

static void print_decoded(look *l) {
    lm_span text = lm_text_span(&l->text);
    lm_print_text(text.data, text.bytes);
    if (isatty(STDOUT_FILENO) && (text.bytes == 0 || text.data[text.bytes - 1] != '\n')) putchar('\n');
}

static lm_status encode(look *l, lm_span input, lm_error *err) {
    lm_record record = {0};
    lm_status status = lm_decode_plain_text(&record, input, err);
    l->text = record.text;
    LM_TRY(status);
    lm_encoding_counts counts = {0};
    lm_encoding_count(&counts, &record, input.data, 1);
    LM_TRY(lm_check_encoding(&counts, l->input_name, "line", lm_iconv_advice("-", NULL).text, err));
    if (record.replaced > 0) lm_log("invalid UTF-8 sequences replaced by U+FFFD: %" PRId64, record.replaced);
    lm_encoder *encoder =
        lm_encoder_new(l->tokenizer, l->options.specials_as_text ? LM_SPECIALS_AS_TEXT : LM_SPECIALS_PARSED);
    status = lm_encode(&l->ids, encoder, lm_text_span(&l->text), err);
    lm_encoder_free(encoder);
    return status;
}

static lm_status decode(look *l, lm_span input, lm_error *err) {
    LM_TRY(lm_id_list_parse(&l->ids, input, err));
    for (int64_t i = 0; i < l->ids.count; i++)
        if (!lm_token_spelling(l->tokenizer, l->ids.data[i]).data)
            return lm_refuse(err,
                             "%s: has no token %" PRId32 " (item %" PRId64 "); name the tokenizer that made the ids",
                             l->options.tokenizer, l->ids.data[i], i + 1);
    return lm_decode(&l->text, l->tokenizer, l->ids.data, l->ids.count, l->options.skip_special_tokens, err);
}

static bool reads_standard_input(const lm_command *command) {
    return command->operand_count == 0 || (command->operand_count == 1 && strcmp(command->operands[0], "-") == 0);
}

/* The input is the operands with a space between each two, as echo joins them, or else all of standard input. */
static lm_status read_input(lm_text *input, const lm_command *command, lm_error *err) {
    if (reads_standard_input(command)) {
        if (isatty(STDIN_FILENO)) lm_log("reading from the terminal; end with Ctrl-D");
        char *text;
        LM_TRY(lm_read_text(&text, &input->bytes, NULL, MAX_INPUT_BYTES, err));
        input->data = (uint8_t *)text;
        input->capacity = input->bytes;
        return LM_OK;
    }
    for (int i = 0; i < command->operand_count; i++) {
        if (i > 0) lm_text_append(input, " ", 1);
        lm_text_append(input, command->operands[i], (int64_t)strlen(command->operands[i]));
    }
    return LM_OK;
}

static lm_status convert_and_print(look *l, const lm_command *command, lm_error *err) {
    LM_TRY(lm_tokenizer_open(&l->tokenizer, &l->files, l->options.tokenizer, NULL, err));
    lm_text input = {0};
    l->input_name = reads_standard_input(command) ? "standard input" : "the command line";
    lm_status status = read_input(&input, command, err);
    if (!status) status = (l->decodes ? decode : encode)(l, lm_text_span(&input), err);
    free(input.data);
    LM_TRY(status);
    if (l->options.json)
        print_object(l);
    else if (l->options.tokens)
        print_tokens(l);
    else
        (l->decodes ? print_decoded : print_ids)(l);
    return lm_flush_results(err);
}

static lm_status run(lm_command command, bool decodes, int argc, char **argv, lm_error *err) {
    look l = {.decodes = decodes};
    lm_command_add_group(&command, (lm_option_group){"Options", SHARED_OPTIONS, &l.options});
    lm_command_add_group(&command,
                         (lm_option_group){"Special tokens", decodes ? DECODE_OPTIONS : ENCODE_OPTIONS, &l.options});
    command.takes_operands = command.operands_may_be_numbers = true;
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = convert_and_print(&l, &command, err);
    lm_tokenizer_free(l.tokenizer);
    lm_tokenizer_files_free(&l.files);
    free(l.text.data);
    free(l.ids.data);
    lm_command_free(&command);
    return status;
}

lm_status lm_encode_command(int argc, char **argv, lm_error *err) {
    lm_command command = {
        .program = "lm-tokenize encode",
        .summary = "Prints the ids of the text, or of all of standard input, as Hugging Face's encode gives them.",
        .usage = "--tokenizer FILE|DIR [options] [TEXT...]",
        .examples = "  lm-tokenize encode --tokenizer gpt2 'Hello, world'\n"
                    "  lm-tokenize encode --tokenizer gpt2 --tokens < notes.txt\n",
        .notes = ENCODE_NOTES,
    };
    return run(command, false, argc, argv, err);
}

lm_status lm_decode_command(int argc, char **argv, lm_error *err) {
    lm_command command = {
        .program = "lm-tokenize decode",
        .summary = "Prints the text of the ids, or of those on standard input: 12 7, or 12,7, or [12, 7].",
        .usage = "--tokenizer FILE|DIR [options] [ID...]",
        .examples =
            "  lm-tokenize decode --tokenizer gpt2 15496 11 995\n"
            "  lm-tokenize encode --tokenizer t5-base 'Hello, world' | lm-tokenize decode --tokenizer t5-base\n",
        .notes = DECODE_NOTES,
    };
    return run(command, true, argc, argv, err);
}
