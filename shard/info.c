/* lm-shard info tells what a data path holds, from its index and headers. */
#include <inttypes.h>
#include <stdio.h>

#include "common/base/command.h"
#include "common/base/log.h"
#include "common/base/results.h"
#include "common/data/corpus.h"
#include "common/foreign/advice.h"
#include "shard/commands.h"
#include "shard/operands.h"

static const char *const kind_names[] = {
    [LM_DATASET] = "dataset", [LM_TOKEN_FILE] = "token file", [LM_BARE_FILES] = "bare"};

static json_t *count_or_null(int64_t count, bool known) {
    return known ? json_integer(count) : json_null();
}

static json_t *describe(const lm_corpus *corpus) {
    const lm_listing *listing = &corpus->listing;
    const lm_tokenizer_files *tokenizer = &corpus->tokenizer;
    const char *eos_token = tokenizer->special[LM_TOKEN_EOS].text;
    bool indexed = listing->kind != LM_BARE_FILES;
    int64_t bytes = indexed ? lm_file_bytes(listing->index_path) : 0;
    for (const lm_shard *shard = listing->files.items; shard < listing->files.items + listing->files.count; shard++)
        bytes += LM_TOKEN_HEADER_BYTES + shard->file.tokens * shard->file.token_bytes;

    json_t *facts = json_object();
    json_object_set_new(facts, "path", lm_json_string(corpus->path));
    json_object_set_new(facts, "kind", json_string(kind_names[listing->kind]));
    json_object_set_new(facts, "documents", count_or_null(corpus->documents, indexed));
    json_object_set_new(facts, "tokens", json_integer(corpus->tokens));
    json_object_set_new(facts, "text_bytes", count_or_null(corpus->text_bytes, corpus->text_bytes > 0));
    json_object_set_new(facts, "shards", json_integer(listing->files.count));
    json_object_set_new(facts, "dtype", json_sprintf("uint%d", 8 * lm_listing_token_bytes(listing)));
    json_object_set_new(facts, "disk_bytes", json_integer(bytes));
    json_object_set_new(facts, "highest_id", count_or_null(corpus->highest_id, corpus->highest_id >= 0));
    json_object_set_new(facts, "data_hash", lm_json_hash(corpus->hash));
    json_object_set_new(facts, "tokenizer_hash", tokenizer->json ? lm_json_hash(tokenizer->hash) : json_null());
    json_object_set_new(facts, "vocab_size", count_or_null(tokenizer->vocab_size, tokenizer->json));
    json_object_set_new(facts, "eos_token", eos_token ? lm_json_string(eos_token) : json_null());
    json_object_set_new(facts, "eos_token_id", count_or_null(tokenizer->special[LM_TOKEN_EOS].id, eos_token));
    return facts;
}

static void print_table(json_t *facts) {
    const char *key;
    json_t *value;
    json_object_foreach(facts, key, value) {
        int64_t count = json_integer_value(value);
        bool is_size = lm_ends_with(key, "_bytes");
        printf("%-16s", key);
        if (!json_is_integer(value))
            lm_print_line("%s", json_is_string(value) ? json_string_value(value) : "unknown");
        else if (count < 1000000)
            lm_print_line("%" PRId64, count);
        else
            lm_print_line("%" PRId64 " (%s)", count, (is_size ? lm_bytes_text : lm_count_text)((double)count).text);
    }
    json_decref(facts);
}

static lm_status print_facts(const char *path, bool as_json, bool is_first, lm_error *err) {
    lm_corpus corpus;
    LM_TRY(lm_advise_conversion(lm_corpus_open(&corpus, path, err), path, (lm_data_use){0}, err));
    if (!is_first && !as_json) putchar('\n');
    if (as_json)
        lm_print_json(describe(&corpus), 0);
    else
        print_table(describe(&corpus));
    lm_corpus_close(&corpus);
    return LM_OK;
}

/* A pattern of bare files is one data path, as it is for training. */
static bool is_one_path(const char *operand) {
    glob_t matches;
    if (!lm_match_pattern(&matches, operand)) return false;
    bool bare = true;
    for (size_t i = 0; i < matches.gl_pathc && bare; i++)
        bare = !lm_is_folder(matches.gl_pathv[i]) && lm_data_kind_of(matches.gl_pathv[i]) == LM_BARE_FILES;
    globfree(&matches);
    return bare;
}

static lm_status describe_all(const lm_command *command, bool as_json, lm_error *err) {
    if (command->operand_count == 0) return lm_refuse(err, "info: no path; name a .h5, a .bin or a folder");
    lm_path_list paths = {0};
    lm_status status = LM_OK;
    for (int64_t i = 0, printed = 0; i < command->operand_count && !status; i++) {
        if (is_one_path(command->operands[i]))
            lm_path_list_add(&paths, command->operands[i]);
        else
            status = lm_expand_operand(&paths, command->operands[i], LM_ALL_DATA, err);
        for (; printed < paths.count && !status; printed++)
            status = print_facts(paths.items[printed], as_json, printed == 0, err);
    }
    lm_path_list_free(&paths);
    return status;
}

lm_status lm_info_command(int argc, char **argv, lm_error *err) {
    static const lm_option option_table[] = {{"json", LM_OPT_SWITCH, 0, NULL, "print a line of JSON for each path"},
                                             {0}};
    bool as_json;
    lm_command command = {
        .program = "lm-shard info",
        .summary = "Describes datasets and token files, from their indexes and headers.\n"
                   "A PATH is a .h5, a .bin, a folder of them, or a pattern in quotes.",
        .usage = "[--json] PATH...",
        .examples = "  lm-shard info data/train.h5\n",
        .groups = {{"Options", option_table, &as_json}},
        .notes = "The JSON has the keys path, kind, documents, tokens, text_bytes, shards, dtype, disk_bytes, "
                 "highest_id, data_hash, tokenizer_hash, vocab_size, eos_token and eos_token_id. A value that is not "
                 "known is null. The two hashes are those that a run records in its settings.json.\n",
        .takes_operands = true,
    };
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = describe_all(&command, as_json, err);
    lm_command_free(&command);
    return status;
}
