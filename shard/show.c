/* lm-shard show prints documents as text or as ids. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/command.h"
#include "common/base/log.h"
#include "common/base/results.h"
#include "common/data/corpus.h"
#include "common/foreign/advice.h"
#include "common/text/tokenizer.h"
#include "kernels/counts.h"
#include "shard/bare.h"
#include "shard/commands.h"

typedef struct {
    int64_t document, count, max_tokens;
    bool ids, skip_special_tokens, json;
    lm_bare_options bare;
} show_options;

static const lm_option option_table[] = {
    {LM_OPTION(show_options, document, LM_OPT_COUNT), "0",
     "the first document to show, counting from 0. The number may also follow PATH"},
    {LM_OPTION(show_options, count, LM_OPT_COUNT), "1", "the number of documents to show", .min = 1},
    {LM_OPTION(show_options, max_tokens, LM_OPT_COUNT), "1M", "show at most this many tokens of each document",
     .min = 1, .max = 1e9},
    {LM_OPTION(show_options, ids, LM_OPT_SWITCH), NULL,
     "print ids instead of text, which is the default without a tokenizer"},
    {LM_OPTION(show_options, skip_special_tokens, LM_OPT_SWITCH), NULL, "leave special tokens out of the text"},
    {LM_OPTION(show_options, json, LM_OPT_SWITCH), NULL,
     "print a line of JSON for each document, with the keys document, first_token, tokens, ids and text"},
    {0},
};

typedef struct {
    const show_options *options;
    lm_corpus corpus;
    lm_tokenizer_files named;
    lm_tokenizer *decoder; /* It is NULL for ids alone. */
    lm_meter meter;
    lm_splitter splitter; /* It divides bare files, and has passed `found` documents. */
    int64_t found;
    lm_ids ids;
    lm_text text;
} viewer;

static lm_status open_viewer(viewer *view, const char *path, lm_error *err) {
    const show_options *options = view->options;
    const lm_corpus *corpus = &view->corpus;
    LM_TRY(lm_advise_conversion(lm_corpus_open(&view->corpus, path, err), path, (lm_data_use){0}, err));
    LM_TRY(lm_bare_tokenizer_load(&view->named, &options->bare, err));
    LM_TRY(lm_check_same_tokenizer(&corpus->tokenizer, path, &view->named, options->bare.tokenizer, err));
    if (corpus->listing.kind == LM_BARE_FILES) {
        lm_marker marker;
        LM_TRY(lm_choose_marker(&marker, &corpus->listing, &options->bare, &view->named, err));
        view->meter = lm_meter_start("finding the document", corpus->tokens);
        lm_splitter_open(&view->splitter, &corpus->listing, marker, &view->meter);
    }
    const lm_tokenizer_files *files = view->named.json ? &view->named : &corpus->tokenizer;
    if (options->ids || !files->json) return LM_OK;
    return lm_tokenizer_load(&view->decoder, files, view->named.json ? options->bare.tokenizer : path, err);
}

/* This sets view->found to no more than `number` if there is no such document. */
static lm_status locate(viewer *view, int64_t bounds[2], int64_t number, lm_error *err) {
    if (view->corpus.listing.kind != LM_BARE_FILES) {
        view->found = view->corpus.documents;
        return number < view->found ? lm_corpus_document_starts(&view->corpus, bounds, number, 2, err) : LM_OK;
    }
    for (; view->found <= number && view->splitter.end < view->corpus.tokens; view->found++) {
        bounds[0] = view->splitter.end;
        LM_TRY(lm_splitter_next(&view->splitter, err));
        bounds[1] = view->splitter.end;
    }
    return LM_OK;
}

static void print_json(viewer *view, int64_t number, const int64_t bounds[2]) {
    json_t *ids = json_array();
    for (int64_t i = 0; i < view->ids.count; i++)
        json_array_append_new(ids, json_integer((uint32_t)view->ids.data[i]));
    lm_span text = lm_text_span(&view->text);
    json_t *decoded = view->decoder ? json_stringn((const char *)text.data, (size_t)text.bytes) : json_null();
    json_t *object = json_pack("{sI sI sI so so}", "document", (json_int_t)number, "first_token", (json_int_t)bounds[0],
                               "tokens", (json_int_t)(bounds[1] - bounds[0]), "ids", ids, "text", decoded);
    json_dumpf(object, stdout, JSON_ENSURE_ASCII);
    json_decref(object);
}

static lm_status show_document(viewer *view, int64_t number, const int64_t bounds[2], lm_error *err) {
    const show_options *options = view->options;
    int64_t tokens = bounds[1] - bounds[0], count = lm_min(tokens, options->max_tokens);
    view->ids.count = view->text.bytes = 0;
    LM_TRY(lm_corpus_read(&view->corpus, lm_ids_reserve(&view->ids, count), bounds[0], count, err));
    view->ids.count = count;
    if (view->decoder &&
        lm_decode(&view->text, view->decoder, view->ids.data, count, options->skip_special_tokens, err))
        return lm_refuse(err, "%s: document %" PRId64 ": %s", view->corpus.path, number, err->message);

    if (options->count > 1 && !options->json)
        printf("--- document %" PRId64 ", %" PRId64 " tokens ---\n", number, tokens);
    if (options->json)
        print_json(view, number, bounds);
    else if (view->decoder)
        lm_print_text(lm_text_span(&view->text).data, view->text.bytes);
    else
        for (int64_t i = 0; i < count; i++)
            printf("%s%" PRIu32, i ? " " : "", (uint32_t)view->ids.data[i]);
    putchar('\n');
    if (count < tokens)
        lm_log("document %" PRId64 " has %" PRId64 " tokens; raise --max_tokens to see them all", number, tokens);
    return LM_OK;
}

static lm_status show_documents(viewer *view, lm_error *err) {
    int64_t first = view->options->document, bounds[2] = {0};
    for (int64_t number = first; number - first < view->options->count; number++) {
        LM_TRY(locate(view, bounds, number, err));
        lm_meter_stop(&view->meter);
        if (number >= view->found) break;
        LM_TRY(show_document(view, number, bounds, err));
    }
    if (first < view->found) return LM_OK;
    return lm_refuse(err, "%s: has no document %" PRId64 "; its %" PRId64 " documents count from 0", view->corpus.path,
                     first, view->found);
}

static lm_status show(lm_command *command, const show_options *options, lm_error *err) {
    if (command->operand_count < 1 || command->operand_count > 2)
        return lm_refuse(err, "show: takes one path and one document's number; see lm-shard show --help");
    if (command->operand_count == 2)
        LM_TRY(lm_command_set(command, "document", command->operands[1], LM_FROM_WORDS, err));
    viewer view = {options};
    lm_status status = open_viewer(&view, command->operands[0], err);
    if (!status) status = show_documents(&view, err);
    lm_splitter_close(&view.splitter);
    lm_tokenizer_free(view.decoder);
    lm_tokenizer_files_free(&view.named);
    lm_corpus_close(&view.corpus);
    free(view.ids.data);
    free(view.text.data);
    return status;
}

lm_status lm_show_command(int argc, char **argv, lm_error *err) {
    show_options options;
    lm_command command = {
        .program = "lm-shard show",
        .summary = "Decodes documents of a dataset or a token file.",
        .usage = "[options] PATH [DOCUMENT]",
        .examples = "  lm-shard show data/train.h5 12345\n"
                    "  lm-shard show --tokenizer gpt2 --count 3 fineweb_val_000000.bin\n",
        .groups = {{"Options", option_table, &options}, {"Bare .bin files", lm_bare_option_table, &options.bare}},
        .takes_operands = true,
        .operands_may_be_numbers = true,
    };
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = show(&command, &options, err);
    lm_command_free(&command);
    return status;
}
