#include "common/foreign/advice.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/documents/inputs.h"
#include "common/documents/reader.h"
#include "common/foreign/recognition.h"
#include "common/formats/dataset_handover.h"

/* The stock model configs have this tokenizer's vocabulary. */
static const char STOCK_TOKENIZER[] = "t5-base";

typedef struct {
    lm_data_use use;
    lm_path path;    /* The command takes this file, folder or pattern. */
    lm_path operand; /* This is the path as the shell must get it. */
    lm_path first_file;
    lm_path output, tokens; /* The command makes this dataset, and this folder of token files on the way from text. */
} conversion;

/* This quotes all of a pattern but its wildcards, so that the shell expands it. */
static lm_path shell_pattern(const char *pattern) {
    lm_path word = lm_path_of("%s", pattern[0] == '-' ? "./" : "");
    while (*pattern) {
        int wildcards = (int)strspn(pattern, "*?[]");
        if (wildcards > 0 && pattern[wildcards - 1] == '[' && pattern[wildcards] == '!') wildcards++;
        int plain = (int)strcspn(pattern + wildcards, "*?[]");
        lm_path quoted = plain > 0 ? lm_shell_word(lm_path_of("%.*s", plain, pattern + wildcards).text) : (lm_path){0};
        word = lm_path_of("%s%.*s%s", word.text, wildcards, pattern, quoted.text);
        pattern += wildcards + plain;
    }
    return word;
}

/* This counts the names in a folder that match, and gives the path of the first. */
static int64_t find_names(lm_path *first, const char *folder, const char *pattern) {
    lm_path_list names;
    int64_t count = lm_list_folder(&names, folder, pattern) ? names.count : 0;
    if (count > 0) *first = lm_path_join(folder, names.items[0]);
    lm_path_list_free(&names);
    return count;
}

/* C4's folder, nanoGPT's and a DatasetDict hold both splits, which must not become one dataset. */
static void choose_split(conversion *c) {
    lm_path folder = c->path, training, held_out;
    const char *suffix = find_names(&training, folder.text, "*.bin") > 0         ? ".bin"
                         : find_names(&training, folder.text, "*train*.npy") > 0 ? ".npy"
                                                                                 : "";
    lm_path patterns[] = {lm_path_of("*train*%s", suffix), lm_path_of("*val*%s", suffix)};
    int64_t counts[] = {find_names(&training, folder.text, patterns[0].text),
                        find_names(&held_out, folder.text, patterns[1].text)};
    if (counts[1] == 0) {
        patterns[1] = lm_path_of("*test*%s", suffix);
        counts[1] = find_names(&held_out, folder.text, patterns[1].text);
    }
    if (counts[0] == 0 || counts[1] == 0 || strcmp(training.text, held_out.text) == 0) return;
    int split = c->use.is_validation;
    c->path = split ? held_out : training;
    c->operand = counts[split] == 1 ? lm_shell_path(c->path.text)
                                    : lm_path_join(lm_shell_path(folder.text).text, patterns[split].text);
}

static lm_path first_file_of(const char *path) {
    lm_path first = lm_path_of("%s", path);
    if (!lm_is_folder(path) || find_names(&first, path, "*.bin") > 0) return first;
    lm_error unused;
    lm_path_list tables = {0};
    lm_inputs inputs = {0};
    if (!lm_list_tables(&tables, path, &unused) && tables.count > 0)
        first = lm_path_of("%s", tables.items[0]);
    else if (find_names(&first, path, "*.npy") == 0 && !lm_inputs_list(&inputs, &path, 1, &unused))
        first = lm_path_of("%s", inputs.items[0].path);
    lm_inputs_free(&inputs);
    lm_path_list_free(&tables);
    return first;
}

static void find_input(conversion *c, const char *path) {
    glob_t matches;
    c->path = lm_path_of("%s", path);
    c->operand = lm_shell_path(path);
    if (lm_match_pattern(&matches, path)) {
        c->path = lm_path_of("%s", matches.gl_pathv[0]);
        c->operand = shell_pattern(path);
        globfree(&matches);
    } else if (lm_is_folder(path)) {
        choose_split(c);
    }
    c->first_file = first_file_of(c->path.text);
}

/* The outputs lie under the current folder, since the input's may be shared or read-only. They replace nothing. */
static void name_outputs(conversion *c) {
    const char *split = c->use.is_validation ? "val" : "train";
    for (int number = 1;; number++) {
        lm_path name = number == 1 ? lm_path_of("%s", split) : lm_path_of("%s_%d", split, number);
        c->output = lm_path_of("data/%s.h5", name.text);
        c->tokens = lm_path_of("tokens/%s", name.text);
        if (!lm_path_exists(c->output.text) && !lm_path_exists(c->tokens.text) &&
            !lm_path_exists(lm_dataset_shard_path(c->output.text, 0).text))
            return;
    }
}

/* A program that was started by its path need not have the others on PATH. */
static lm_path program(const char *name) {
    const char *self = program_invocation_name;
    lm_path beside = lm_path_join(lm_path_folder(self).text, name);
    return strchr(self, '/') && lm_path_exists(beside.text) ? lm_shell_path(beside.text) : lm_path_of("%s", name);
}

static lm_path shard_command(const conversion *c, const char *options, const char *operand) {
    return lm_path_of("%s --output %s%s%s %s", program("lm-shard").text, c->output.text,
                      c->use.is_validation ? " --shuffle false" : "", options, operand);
}

static void advise(const conversion *c, const char *path, const char *cause, const char *command, lm_error *err) {
    lm_error_set(err, "%s: %s; give %s in its place, after running: %s", path, cause, c->output.text, command);
}

static void advise_on_tokens(const conversion *c, const char *path, const char *cause, const char *options,
                             lm_error *err) {
    lm_path all = c->use.tokenizer ? lm_path_of("%s --tokenizer %s", options, lm_shell_path(c->use.tokenizer).text)
                                   : lm_path_of("%s", options);
    advise(c, path, cause, shard_command(c, all.text, c->operand.text).text, err);
}

/* If NumPy's header is damaged or of no array of tokens, the message comes to say that. */
static void advise_on_array(const conversion *c, const char *path, bool has_header, lm_error *err) {
    lm_array_guess guess;
    lm_error unused;
    if (lm_guess_array(&guess, c->first_file.text, has_header ? err : &unused)) return;
    int64_t bytes = lm_file_bytes(c->first_file.text);
    if (!has_header && (bytes < 2 * (int64_t)sizeof(uint16_t) || bytes % 2 != 0 || guess.other_format)) return;
    lm_path options = has_header ? (lm_path){0} : lm_path_of(" --input_dtype uint%d", 8 * guess.token_bytes);
    if (guess.has_gpt2_marker && !c->use.tokenizer)
        options =
            lm_path_of("%s --%s_token_id %d", options.text, guess.starts_with_it ? "bos" : "eos", LM_GPT2_END_TOKEN);
    advise_on_tokens(c, path,
                     has_header
                         ? "holds tokens in NumPy's format, which only lm-shard reads"
                         : "has no token file's magic at byte 0, and may be a headerless array such as nanoGPT's",
                     options.text, err);
}

static void advise_on_text(const conversion *c, const char *path, lm_error *err) {
    if (c->use.text_field) return;
    lm_path command = lm_path_of("%s --tokenizer %s --output %s %s && %s", program("lm-tokenize").text,
                                 lm_shell_path(c->use.tokenizer ? c->use.tokenizer : STOCK_TOKENIZER).text,
                                 c->tokens.text, c->operand.text, shard_command(c, "", c->tokens.text).text);
    advise(c, path, "holds text, not tokens", command.text, err);
}

static lm_status find_column(bool *exists, const char *path, const char *column, lm_row_kind kind, lm_error *err) {
    lm_table table;
    lm_table_request request = {path, kind, column, "name other data", .is_optional = true};
    lm_status status = lm_table_open(&table, &request, err);
    *exists = table.reader != NULL;
    lm_table_close(&table);
    return status;
}

/* If the table is damaged, or the Arrow module is missing, the message comes to say that. */
static void advise_on_table(const conversion *c, const char *path, lm_error *err) {
    const char *file = c->first_file.text, *text_field = c->use.text_field;
    bool has_ids, has_text = false;
    lm_error unused;
    if (text_field && (find_column(&has_text, file, text_field, LM_ROWS_OF_TEXT, &unused) || has_text)) return;
    if (find_column(&has_ids, file, LM_IDS_COLUMN, LM_ROWS_OF_IDS, err)) return;
    if (has_ids)
        advise_on_tokens(c, path, "holds tokens in a column " LM_IDS_COLUMN ", which only lm-shard reads", "", err);
    else
        advise_on_text(c, path, err);
}

static bool is_text(const char *path) {
    lm_reader reader;
    lm_error unused;
    lm_reading reading = {.text_field = "text"};
    if (lm_file_bytes(path) <= 0) return false; /* A pipe has no size, and reading it could wait for ever. */
    bool is_readable = lm_reader_open(&reader, path, &reading, &unused) == LM_OK;
    lm_reader_close(&reader);
    return is_readable;
}

lm_status lm_advise_conversion(lm_status status, const char *path, lm_data_use use, lm_error *err) {
    if (status != LM_BAD_INPUT) return status;
    conversion c = {use};
    find_input(&c, path);
    name_outputs(&c);
    switch (lm_foreign_format_of(c.first_file.text)) {
    case LM_MEGATRON:
        advise_on_tokens(&c, path, "holds tokens in Megatron's format, which only lm-shard reads", "", err);
        break;
    case LM_TABLE: advise_on_table(&c, path, err); break;
    case LM_NUMPY: advise_on_array(&c, path, true, err); break;
    case LM_HEADERLESS:
        if (lm_ends_with(c.first_file.text, ".bin") || lm_ends_with(c.first_file.text, ".npy"))
            advise_on_array(&c, path, false, err);
        else if (is_text(c.first_file.text))
            advise_on_text(&c, path, err);
        break;
    case LM_NOT_FOREIGN: break;
    }
    return status;
}
