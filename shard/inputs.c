#include "shard/inputs.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "common/documents/file_names.h"
#include "common/foreign/recognition.h"
#include "common/formats/megatron_index.h"
#include "kernels/counts.h"
#include "shard/operands.h"

static const char *const input_dtype_names[] = {"uint16", "uint32", NULL};

const lm_option lm_foreign_option_table[] = {
    {LM_OPTION(lm_input_options, input_dtype, LM_OPT_CHOICE), NULL,
     "the type of the tokens in a file without a header, such as nanoGPT's train.bin", .choices = input_dtype_names},
    {LM_OPTION(lm_input_options, join_rows, LM_OPT_SWITCH), NULL,
     "join the rows of input_ids, and divide them into documents as a bare file is. By default each row is a document"},
    {0},
};

struct lm_input_file {
    dev_t device;
    ino_t inode;
    const char *path;
};

/* This state lasts while the operands are read. */
typedef struct {
    lm_shard_inputs *inputs;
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

/* This returns NULL while the source that is being listed has no part. */
static lm_part *last_part(const lm_shard_inputs *inputs) {
    const lm_shard_source *source = &inputs->sources[inputs->source_count - 1];
    return source->end_part > source->first_part ? &inputs->parts[source->end_part - 1] : NULL;
}

/* llm.c cuts its files anywhere, so a document may go on in the next. */
static lm_part *add_part(lm_shard_inputs *inputs, lm_listing *listing) {
    lm_shard_source *source = &inputs->sources[inputs->source_count - 1];
    lm_part *last = last_part(inputs);
    source->tokens += listing->table.tokens;
    source->documents += listing->table.documents;
    if (last && last->listing.kind == LM_BARE_FILES && listing->kind == LM_BARE_FILES &&
        last->listing.foreign == listing->foreign &&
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

/* The shell's PREFIX.* names both of Megatron's files, the index last. */
static bool is_index_of_last_file(const lm_shard_inputs *inputs, const char *path) {
    const lm_part *last = last_part(inputs);
    if (!last || last->listing.foreign != LM_MEGATRON) return false;
    const lm_shard_list *files = &last->listing.files;
    return strcmp(lm_megatron_paths_of(files->items[files->count - 1].path).index.text, path) == 0;
}

static lm_status list_path(lm_listing *listing, lm_tokenizer_files *own, const opening *state, const char *path,
                           lm_error *err) {
    lm_foreign_format format = lm_foreign_format_of(path);
    lm_input_dtype dtype = state->inputs->options->input_dtype;
    if (format && (format != LM_HEADERLESS || dtype != LM_NO_INPUT_DTYPE))
        return lm_foreign_list(listing, path, format, dtype == LM_INPUT_UINT16 ? 2 : 4, err);
    lm_tokenizer_detail detail = state->with_tokenizer ? LM_TOKENIZER_DESCRIPTION : LM_WHOLE_TOKENIZER;
    lm_status status = lm_listing_load(listing, own, path, detail, err);
    lm_array_guess guess;
    if (status != LM_BAD_INPUT || !format || lm_kind_by_name(path) != LM_NAMED_OTHER) return status;
    LM_TRY(lm_guess_array(&guess, path, err));
    if (guess.other_format) return lm_refuse(err, "%s: %s", path, guess.other_format);
    return lm_refuse(err, "%s, or give --input_dtype uint%d if it is a headerless array", err->message,
                     8 * guess.token_bytes);
}

static lm_status add_path(opening *state, const char *path, lm_error *err) {
    if (is_index_of_last_file(state->inputs, path)) return LM_OK;
    lm_listing listing = {0};
    lm_tokenizer_files own = {0};
    lm_status status = list_path(&listing, &own, state, path, err);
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

static lm_status check_foreign_part(lm_part *part, const opening *state, lm_error *err) {
    lm_shard_inputs *inputs = state->inputs;
    lm_listing *listing = &part->listing;
    listing->vocab_size = inputs->tokenizer.vocab_size;
    inputs->token_bytes = (int)lm_max(inputs->token_bytes, lm_listing_token_bytes(listing));
    inputs->knows_text_bytes = false;
    inputs->has_tables |= listing->foreign == LM_TABLE;
    part->keeps_boundaries =
        listing->foreign == LM_MEGATRON || (listing->foreign == LM_TABLE && !state->inputs->options->join_rows);
    part->marker = LM_NO_MARKER;
    if (part->keeps_boundaries) return LM_OK;
    return lm_choose_marker(&part->marker, listing, &state->inputs->options->bare, &inputs->tokenizer, err);
}

static lm_status check_part(lm_part *part, const opening *state, lm_error *err) {
    lm_shard_inputs *inputs = state->inputs;
    const lm_listing *listing = &part->listing;
    const lm_document_table *table = &listing->table;
    if (listing->foreign) return check_foreign_part(part, state, err);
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
    return lm_choose_marker(&part->marker, listing, &state->inputs->options->bare, &inputs->tokenizer, err);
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
                               const lm_input_options *options, lm_error *err) {
    *inputs = (lm_shard_inputs){options, .sources = lm_alloc(count, sizeof *inputs->sources), .knows_text_bytes = true};
    opening state = {inputs, options->bare.tokenizer};
    LM_TRY(lm_bare_tokenizer_load(&inputs->tokenizer, &options->bare, err));
    for (int i = 0; i < count; i++) {
        if (apart || i == 0)
            inputs->sources[inputs->source_count++] = (lm_shard_source){
                apart || count == 1 ? operands[i] : "the inputs", inputs->part_count, inputs->part_count};
        LM_TRY(add_operand(&state, operands[i], err));
    }
    inputs->highest_id = inputs->tokenizer.vocab_size - 1;
    for (int64_t i = 0; i < inputs->part_count; i++)
        LM_TRY(check_part(&inputs->parts[i], &state, err));
    if (state.with_tokenizer && state.without_tokenizer && !options->bare.tokenizer)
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
