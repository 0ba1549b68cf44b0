/* lm-shard verify reads all of a data path, and names every file that is not what its index says. */
#include <inttypes.h>

#include "common/base/command.h"
#include "common/base/results.h"
#include "common/foreign/advice.h"
#include "common/formats/token_index.h"
#include "kernels/counts.h"
#include "shard/commands.h"
#include "shard/operands.h"
#include "shard/survey.h"

typedef struct {
    const char *tokenizer, *eos_token;
    bool json;
} verify_options;

static const lm_option option_table[] = {
    {LM_OPTION(verify_options, tokenizer, LM_OPT_TEXT), NULL,
     "also check that the data fits this tokenizer, or that of a dataset's .h5", "FILE|DIR"},
    {LM_OPTION(verify_options, eos_token, LM_OPT_TEXT), NULL, "the tokenizer's end token, if its files name none"},
    {LM_OPTION(verify_options, json, LM_OPT_SWITCH), NULL,
     "print a line of JSON for each path, with the keys ok, checksums and problems"},
    {0},
};

static const char NOTES[] =
    "It checks the checksums, the order of the offsets and the ids. Any problem gives exit status 2. A shard that "
    "is named alone is checked against its dataset's index, if that lies beside it.\n"
    "Any other bare .bin has no checksum. The hash by which a run recognises it covers only its size and 256 "
    "blocks of 4 KiB, and so can miss an edit.\n"
    "Data from the first release has no block checksums, so lm-train and lm-eval read it once in full before its "
    "first use. They record that in $XDG_CACHE_HOME/lmsuite/checked, by default under ~/.cache. To add block "
    "checksums, run the commands that made the data again, with --force for lm-tokenize. The data's hash stays the "
    "same, so stopped runs still resume.\n";

typedef struct {
    const char *path;
    lm_listing listing;
    lm_tokenizer_files tokenizer;
    int64_t first_file, end_file, tokens; /* The path names this part of the listing. */
    bool is_shard;
    int64_t highest_id;
    json_t *problems;
    lm_error error; /* This belongs to the check under way. */
} inspection;

static void note(inspection *data, lm_status status) {
    if (status) json_array_append_new(data->problems, lm_json_string(data->error.message));
}

static lm_status read_file(inspection *data, lm_token_stream *stream, int64_t file) {
    lm_input in;
    /* The file may have no token for the stream to read. */
    lm_status status = lm_listing_open(&in, &data->listing, file, &data->error);
    lm_input_close(&in);
    LM_TRY(status);
    lm_token_stream_choose_file(stream, file);
    for (int64_t left = data->listing.files.items[file].file.tokens, count; left > 0; left -= count) {
        const void *tokens;
        LM_TRY(lm_token_stream_take(stream, &tokens, &count, left, &data->error));
        int64_t highest = lm_highest_token(tokens, stream->token_bytes, count);
        data->highest_id = lm_max(data->highest_id, highest);
    }
    return LM_OK;
}

static void read_files(inspection *data) {
    lm_meter meter = lm_meter_start("checking", data->tokens);
    lm_token_stream stream;
    lm_token_stream_open(&stream, &data->listing, lm_listing_token_bytes(&data->listing), &meter);
    for (int64_t file = data->first_file; file < data->end_file; file++)
        note(data, read_file(data, &stream, file));
    lm_token_stream_close(&stream);
    lm_meter_stop(&meter);
}

static lm_status check_index(const lm_listing *listing, lm_error *err) {
    lm_h5 index;
    lm_h5_format format = listing->kind == LM_DATASET ? lm_dataset_format : lm_token_index_format;
    lm_status status = lm_h5_open(&index, listing->index_path, format, err);
    if (!status) status = lm_h5_check_arrays(&index, err);
    lm_h5_close(&index);
    LM_TRY(status);
    return lm_visit_lengths(listing, NULL, NULL, NULL, err);
}

static lm_status check_ids(const inspection *data, const lm_tokenizer_files *named, const char *named_path,
                           lm_error *err) {
    const lm_document_table *table = &data->listing.table;
    if (!data->is_shard && table->documents > 0 && table->highest_id != data->highest_id)
        return lm_refuse(err, "%s: the highest id is %" PRId64 ", but the index says %" PRId64 "; make it again",
                         data->path, data->highest_id, table->highest_id);
    LM_TRY(lm_check_same_tokenizer(&data->tokenizer, data->path, named, named_path, err));
    return lm_check_highest_id(data->highest_id, named->json ? named : &data->tokenizer, data->path, err);
}

static lm_status load(inspection *data, const char *path) {
    lm_listing_free(&data->listing);
    lm_tokenizer_files_free(&data->tokenizer);
    lm_status status = lm_listing_load(&data->listing, &data->tokenizer, path, LM_WHOLE_TOKENIZER, &data->error);
    LM_TRY(lm_advise_conversion(status, path, (lm_data_use){0}, &data->error));
    data->end_file = data->listing.files.count;
    data->tokens = data->listing.table.tokens;
    return LM_OK;
}

/* A shard has no index of its own, but its dataset's has its checksum. */
static lm_status find_files(inspection *data) {
    lm_path dataset, name = lm_path_name(data->path);
    if (!lm_find_dataset_of_shard(&dataset, data->path)) return load(data, data->path);
    LM_TRY(load(data, dataset.text));
    for (int64_t i = 0; i < data->listing.files.count; i++) {
        const lm_shard *shard = &data->listing.files.items[i];
        if (!lm_ends_with(shard->path, name.text)) continue;
        data->is_shard = true;
        data->first_file = i;
        data->end_file = i + 1;
        data->tokens = shard->file.tokens;
        return LM_OK;
    }
    return load(data, data->path);
}

static void inspect(inspection *data, const lm_tokenizer_files *named, const char *named_path) {
    note(data, find_files(data));
    if (json_array_size(data->problems) > 0) return;
    if (data->listing.kind != LM_BARE_FILES && !data->is_shard) note(data, check_index(&data->listing, &data->error));
    read_files(data);
    if (json_array_size(data->problems) == 0) note(data, check_ids(data, named, named_path, &data->error));
}

static void print_result(const inspection *data, bool as_json) {
    int64_t files = data->end_file - data->first_file;
    size_t problems = json_array_size(data->problems);
    bool has_checksums = data->listing.index_path != NULL;
    if (as_json)
        lm_print_json(json_pack("{so sb sb sO}", "path", lm_json_string(data->path), "ok", problems == 0, "checksums",
                                has_checksums, "problems", data->problems),
                      0);
    else if (problems == 0)
        lm_print_line("%s: ok, %" PRId64 " tokens in %" PRId64 " file%s%s", data->path, data->tokens, files,
                      files == 1 ? "" : "s", has_checksums ? "" : ", as far as can be told without checksums");
}

static lm_status verify_paths(const lm_path_list *paths, const verify_options *options, lm_error *err) {
    lm_tokenizer_files named;
    LM_TRY(lm_bare_tokenizer_load(&named,
                                  &(lm_bare_options){options->tokenizer, options->eos_token, LM_UNSET, LM_UNSET}, err));
    lm_status status = LM_OK;
    for (int64_t i = 0; i < paths->count; i++) {
        inspection data = {paths->items[i], .highest_id = -1, .problems = json_array()};
        inspect(&data, &named, options->tokenizer);
        print_result(&data, options->json);
        /* Each problem is a line of the log. The last is left for main. */
        for (size_t p = 0; p < json_array_size(data.problems); p++) {
            lm_report(status, err);
            status = lm_refuse(err, "%s", json_string_value(json_array_get(data.problems, p)));
        }
        json_decref(data.problems);
        lm_tokenizer_files_free(&data.tokenizer);
        lm_listing_free(&data.listing);
    }
    lm_tokenizer_files_free(&named);
    return status;
}

static lm_status verify_all(const lm_command *command, const verify_options *options, lm_error *err) {
    if (command->operand_count == 0) return lm_refuse(err, "verify: no path; name a .h5, a .bin or a folder");
    lm_path_list paths = {0};
    lm_status status = LM_OK;
    for (int i = 0; i < command->operand_count && !status; i++)
        status = lm_expand_operand(&paths, command->operands[i], LM_ALL_DATA, err);
    if (!status) status = verify_paths(&paths, options, err);
    lm_path_list_free(&paths);
    return status;
}

lm_status lm_verify_command(int argc, char **argv, lm_error *err) {
    verify_options options;
    lm_command command = {
        .program = "lm-shard verify",
        .summary = "Reads datasets and token files whole, and names each file that is missing or damaged.\n"
                   "A PATH is a .h5, a .bin, a folder of them, or a pattern in quotes.",
        .usage = "[options] PATH...",
        .examples = "  lm-shard verify data/train.h5 tokens\n",
        .notes = NOTES,
        .groups = {{"Options", option_table, &options}},
        .takes_operands = true,
    };
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = verify_all(&command, &options, err);
    lm_command_free(&command);
    return status;
}
