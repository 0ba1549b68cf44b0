#include "shard/inputs.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "kernels/counts.h"
#include "shard/operands.h"

struct lm_input_file {
    dev_t device;
    ino_t inode;
    const char *path;
};

/* This state lasts while the operands are read. */
typedef struct {
    lm_shard_inputs *inputs;
    const lm_bare_options *options;
    const char *with_tokenizer, *without_tokenizer; /* Each names the first input of its kind. */
} opening;

static const char *name_of(const lm_listing *listing) {
    return listing->kind == LM_DATASET ? listing->index_path : listing->files.items->path;
}

static lm_status note_tokenizer(opening *state, lm_tokenizer_files *own, const char *path, lm_error *err) {
    lm_shard_inputs *inputs = state->inputs;
    LM_TRY(lm_check_same_tokenizer(own, path, &inputs->tokenizer, state->with_tokenizer, err));
    if (own->vocab_size == 0 && !state->without_tokenizer) state->without_tokenizer = path;
    if (own->vocab_size > 0 && !state->with_tokenizer) {
        state->with_tokenizer = path;
        inputs->tokenizer = *own;
        *own = (lm_tokenizer_files){0};
    }
    return LM_OK;
}

/* llm.c cuts its files anywhere, so a document may go on in the next. */
static lm_part *add_part(lm_shard_inputs *inputs, lm_listing *listing) {
    lm_shard_source *source = &inputs->sources[inputs->source_count - 1];
    lm_part *last = source->end_part > source->first_part ? &inputs->parts[source->end_part - 1] : NULL;
    source->tokens += listing->table.tokens;
    source->documents += listing->table.documents;
    if (last && last->listing.kind == LM_BARE_FILES && listing->kind == LM_BARE_FILES &&
        last->listing.files.items->file.token_bytes == listing->files.items->file.token_bytes) {
        lm_listing_join(&last->listing, listing);
        return last;
    }
    inputs->parts = lm_grow(inputs->parts, &inputs->part_capacity, inputs->part_count + 1, sizeof *inputs->parts);
    inputs->parts[inputs->part_count] = (lm_part){*listing};
    *listing = (lm_listing){0};
    source->end_part = ++inputs->part_count;
    return &inputs->parts[inputs->part_count - 1];
}

static lm_status add_path(opening *state, const char *path, lm_error *err) {
    lm_listing listing;
    lm_tokenizer_files own;
    lm_tokenizer_detail detail = state->with_tokenizer ? LM_TOKENIZER_DESCRIPTION : LM_WHOLE_TOKENIZER;
    lm_status status = lm_listing_load(&listing, &own, path, detail, err);
    if (!status) status = note_tokenizer(state, &own, name_of(&add_part(state->inputs, &listing)->listing), err);
    lm_tokenizer_files_free(&own);
    lm_listing_free(&listing);
    return status;
}

static lm_status add_operand(opening *state, const char *operand, lm_error *err) {
    lm_path_list paths = {0};
    lm_status status = lm_expand_operand(&paths, operand, LM_ONE_SOURCE, err);
    for (int64_t i = 0; i < paths.count && !status; i++)
        status = add_path(state, paths.items[i], err);
    lm_path_list_free(&paths);
    return status;
}

static lm_status check_part(lm_part *part, const opening *state, lm_error *err) {
    lm_shard_inputs *inputs = state->inputs;
    const lm_listing *listing = &part->listing;
    const lm_document_table *table = &listing->table;
    LM_TRY(lm_listing_consult_datasets(&part->listing, err));
    inputs->token_bytes = (int)lm_max(inputs->token_bytes, lm_listing_token_bytes(listing));
    inputs->highest_id = lm_max(inputs->highest_id, table->highest_id);
    /* Bare files do not tell the size of their text, nor does a dataset that was made of them. */
    if (table->text_bytes == 0 && table->tokens > table->documents && listing->kind != LM_TOKEN_FILE)
        inputs->knows_text_bytes = false;
    if (listing->kind != LM_BARE_FILES && table->documents == 0 && table->tokens > 0)
        return lm_refuse(err, "%s: lists no documents; make it again with lm-tokenize", listing->index_path);
    LM_TRY(lm_check_highest_id(table->highest_id, &inputs->tokenizer, name_of(listing), err));
    for (int64_t i = 0; i < listing->files.count; i++) {
        lm_input in;
        lm_status status = lm_listing_open(&in, listing, i, err);
        lm_input_close(&in);
        LM_TRY(status);
    }
    if (listing->kind != LM_BARE_FILES) return LM_OK;
    return lm_choose_marker(&part->marker, listing, state->options, &inputs->tokenizer, err);
}

static struct lm_input_file identify(const char *path) {
    struct stat info = {0};
    if (stat(path, &info) != 0) path = NULL;
    return (struct lm_input_file){info.st_dev, info.st_ino, path};
}

static int compare_files(const void *first, const void *second) {
    const struct lm_input_file *a = first, *b = second;
    if (a->device != b->device) return a->device < b->device ? -1 : 1;
    return (a->inode > b->inode) - (a->inode < b->inode);
}

static lm_status identify_files(lm_shard_inputs *inputs, lm_error *err) {
    int64_t capacity = 0;
    for (const lm_part *part = inputs->parts; part < inputs->parts + inputs->part_count; part++) {
        const lm_shard_list *files = &part->listing.files;
        inputs->files = lm_grow(inputs->files, &capacity, inputs->file_count + files->count + 1, sizeof *inputs->files);
        for (int64_t i = 0; i < files->count; i++)
            inputs->files[inputs->file_count++] = identify(files->items[i].path);
        if (part->listing.index_path) inputs->files[inputs->file_count++] = identify(part->listing.index_path);
    }
    qsort(inputs->files, (size_t)inputs->file_count, sizeof *inputs->files, compare_files);
    for (const struct lm_input_file *file = inputs->files + 1; file < inputs->files + inputs->file_count; file++) {
        if (!file->path || compare_files(file - 1, file) != 0) continue;
        const char *other = strcmp(file->path, file[-1].path) ? file[-1].path : "its .h5 or its folder, perhaps";
        return lm_refuse(err, "%s: named twice (also as %s); name each input once, and repeat with --max_epochs",
                         file->path, other);
    }
    return LM_OK;
}

const char *lm_shard_inputs_find(const lm_shard_inputs *inputs, const char *path) {
    struct lm_input_file wanted = identify(path);
    const struct lm_input_file *found =
        wanted.path ? bsearch(&wanted, inputs->files, (size_t)inputs->file_count, sizeof wanted, compare_files) : NULL;
    return found ? found->path : NULL;
}

lm_status lm_shard_inputs_open(lm_shard_inputs *inputs, const char *const *operands, int count, bool apart,
                               const lm_bare_options *options, lm_error *err) {
    *inputs = (lm_shard_inputs){.sources = lm_alloc(count, sizeof *inputs->sources), .knows_text_bytes = true};
    opening state = {inputs, options, options->tokenizer};
    LM_TRY(lm_bare_tokenizer_load(&inputs->tokenizer, options, err));
    for (int i = 0; i < count; i++) {
        if (apart || i == 0)
            inputs->sources[inputs->source_count++] = (lm_shard_source){
                apart || count == 1 ? operands[i] : "the inputs", inputs->part_count, inputs->part_count};
        LM_TRY(add_operand(&state, operands[i], err));
    }
    inputs->highest_id = inputs->tokenizer.vocab_size - 1;
    for (int64_t i = 0; i < inputs->part_count; i++)
        LM_TRY(check_part(&inputs->parts[i], &state, err));
    if (state.with_tokenizer && state.without_tokenizer && !options->tokenizer)
        return lm_refuse(err, "%s: names no tokenizer, but %s has one; if one tokenizer made both, give --tokenizer",
                         state.without_tokenizer, state.with_tokenizer);
    return identify_files(inputs, err);
}

void lm_shard_inputs_close(lm_shard_inputs *inputs) {
    for (int64_t i = 0; i < inputs->part_count; i++)
        lm_listing_free(&inputs->parts[i].listing);
    free(inputs->parts);
    free(inputs->sources);
    free(inputs->files);
    lm_tokenizer_files_free(&inputs->tokenizer);
    lm_scratch_close(&inputs->found_offsets);
    *inputs = (lm_shard_inputs){0};
}

/* There are too many documents to keep their lengths, so those are read again for each use, a window at a time. */
enum { WINDOW_DOCUMENTS = 1 << 13 };

static lm_status write_offsets(lm_document_table *table, lm_splitter *splitter, lm_output *out, lm_error *err) {
    int64_t window[WINDOW_DOCUMENTS] = {0}, buffered = 1; /* The window starts with the leading zero. */
    table->offsets[LM_TOKEN_OFFSETS].position = out->bytes;
    while (splitter->end < table->tokens) {
        LM_TRY(lm_splitter_next(splitter, err));
        table->documents++;
        window[buffered++] = splitter->end;
        if (buffered < WINDOW_DOCUMENTS && splitter->end < table->tokens) continue;
        LM_TRY(lm_output_append(out, window, buffered * (int64_t)sizeof *window, err));
        buffered = 0;
    }
    table->highest_id = splitter->highest_id;
    return LM_OK;
}

static lm_status find_documents(lm_shard_inputs *inputs, lm_part *part, lm_meter *meter, lm_error *err) {
    lm_document_table *table = &part->listing.table;
    lm_splitter splitter;
    lm_splitter_open(&splitter, &part->listing, part->marker, meter);
    lm_status status = write_offsets(table, &splitter, &inputs->found_offsets.out, err);
    lm_splitter_close(&splitter);
    LM_TRY(status);
    inputs->highest_id = lm_max(inputs->highest_id, table->highest_id);
    return lm_check_highest_id(table->highest_id, &inputs->tokenizer, part->listing.files.items->path, err);
}

static lm_status verify_offsets(const lm_listing *listing, lm_error *err) {
    lm_input index;
    LM_TRY(lm_input_open(&index, listing->index_path, err));
    lm_status status = lm_document_table_verify(&listing->table, &index, err);
    lm_input_close(&index);
    return status;
}

lm_status lm_survey_documents(lm_shard_inputs *inputs, const char *beside, lm_error *err) {
    int64_t bare_tokens = 0;
    for (int64_t i = 0; i < inputs->part_count; i++) {
        const lm_listing *listing = &inputs->parts[i].listing;
        if (listing->kind == LM_BARE_FILES)
            bare_tokens += listing->table.tokens;
        else
            LM_TRY(verify_offsets(listing, err));
    }
    if (bare_tokens == 0) return LM_OK;
    LM_TRY(lm_scratch_open(&inputs->found_offsets, beside, err));
    lm_meter meter = lm_meter_start("finding documents", bare_tokens);
    for (lm_shard_source *source = inputs->sources; source < inputs->sources + inputs->source_count; source++) {
        for (lm_part *part = inputs->parts + source->first_part; part < inputs->parts + source->end_part; part++) {
            if (part->listing.kind != LM_BARE_FILES) continue;
            LM_TRY(find_documents(inputs, part, &meter, err));
            source->documents += part->listing.table.documents;
        }
    }
    return LM_OK;
}

static lm_status visit_windows(const lm_listing *listing, const lm_input *index, lm_length_visitor *visit,
                               void *context, lm_error *err) {
    const lm_document_table *table = &listing->table;
    int64_t tokens[WINDOW_DOCUMENTS + 1], text[WINDOW_DOCUMENTS + 1] = {0};
    for (int64_t first = 0, count; first < table->documents; first += count) {
        count = lm_min(table->documents - first, WINDOW_DOCUMENTS);
        LM_TRY(lm_document_table_read(tokens, table, index, LM_TOKEN_OFFSETS, first, count + 1, err));
        if (listing->kind != LM_BARE_FILES)
            LM_TRY(lm_document_table_read(text, table, index, LM_TEXT_OFFSETS, first, count + 1, err));
        for (int64_t i = 0; i < count && visit; i++)
            LM_TRY(visit(context, tokens[i + 1] - tokens[i], text[i + 1] - text[i], err));
    }
    return LM_OK;
}

lm_status lm_visit_lengths(const lm_listing *listing, const lm_scratch *found_offsets, lm_length_visitor *visit,
                           void *context, lm_error *err) {
    if (listing->kind == LM_BARE_FILES) return visit_windows(listing, &found_offsets->in, visit, context, err);
    lm_input index;
    LM_TRY(lm_input_open(&index, listing->index_path, err));
    lm_status status = visit_windows(listing, &index, visit, context, err);
    lm_input_close(&index);
    return status;
}
