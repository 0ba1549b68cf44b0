#include "common/data/corpus.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "common/base/memory.h"
#include "kernels/counts.h"
#include "kernels/random.h"

enum { BARE_HASH_BLOCKS = 256, WINDOW_DOCUMENTS = 512, INTERPOLATION_STEPS = 6 };

struct lm_corpus_files {
    lm_documents_in_memory in_memory; /* If it has ids, it is used instead of the files. */
    lm_input *shards;                 /* [shards]; those that use `spare` are closed. */
    lm_input spare;
    int64_t *shard_starts; /* [shards + 1] */
    lm_input index;        /* For bare files it is the one that was last needed, if any. */
    struct {
        int64_t first, documents;
        int64_t starts[WINDOW_DOCUMENTS + 1];
    } window; /* These are the offsets that the last search read. */
};

/* This returns the i with starts[i] <= value < starts[i + 1], given starts[0] <= value < starts[ranges] and starts in
 * order. */
static int64_t range_containing(const int64_t *starts, int64_t ranges, int64_t value) {
    int64_t low = 0, high = ranges;
    while (high - low > 1) {
        int64_t middle = low + (high - low) / 2;
        if (starts[middle] <= value)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* Bare files need not have checksums, so blocks spread over them stand for their content. */
static lm_status add_to_hash(lm_corpus *corpus, const lm_listing *listing, int64_t shard, const lm_input *in,
                             lm_error *err) {
    uint64_t hash = listing->files.items[shard].file.checksum;
    bool bare = listing->kind == LM_BARE_FILES;
    if (bare) LM_TRY(lm_file_sample_hash(&hash, in, (int)lm_max(2, BARE_HASH_BLOCKS / listing->files.count), err));
    corpus->hash = bare && shard == 0 ? hash : lm_random_bits(corpus->hash, hash);
    return LM_OK;
}

/* A corpus takes a quarter of the descriptors that the process may have. The first shards stay open, and the rest reuse
 * one descriptor. Under uniform or sequential access no other policy does better. */
static bool may_stay_open(int64_t shard) {
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)shard < limit.rlim_cur / 4;
}

static lm_status open_shards(lm_corpus *corpus, const lm_listing *listing, lm_error *err) {
    lm_corpus_files *files = corpus->files;
    files->shards = lm_alloc(listing->files.count, sizeof *files->shards);
    files->shard_starts = lm_alloc(listing->files.count + 1, sizeof *files->shard_starts);
    for (int64_t shard = 0; shard < listing->files.count; shard++) {
        LM_TRY(lm_listing_open(&files->shards[shard], listing, shard, err));
        LM_TRY(add_to_hash(corpus, listing, shard, &files->shards[shard], err));
        if (!may_stay_open(shard)) lm_input_close(&files->shards[shard]);
        files->shard_starts[shard + 1] = files->shard_starts[shard] + listing->files.items[shard].file.tokens;
    }
    return LM_OK;
}

static lm_status open_documents(lm_corpus *corpus, const lm_listing *listing, lm_error *err) {
    const lm_document_table *table = &listing->table;
    corpus->tokens = table->tokens;
    corpus->documents = table->documents;
    corpus->text_bytes = table->text_bytes;
    corpus->highest_id = table->highest_id;
    corpus->highest_id_document = table->highest_id_document;
    if (!listing->index_path) return LM_OK;
    corpus->hash = lm_random_bits(0, table->offsets[LM_TOKEN_OFFSETS].checksum);
    return lm_input_open(&corpus->files->index, listing->index_path, err);
}

lm_status lm_corpus_open(lm_corpus *corpus, const char *path, lm_error *err) {
    *corpus = (lm_corpus){.path = lm_format("%s", path), .files = lm_alloc(1, sizeof *corpus->files)};
    lm_status status = lm_listing_load(&corpus->listing, &corpus->tokenizer, path, LM_WHOLE_TOKENIZER, err);
    if (!status) status = lm_listing_consult_datasets(&corpus->listing, err);
    if (!status) status = open_documents(corpus, &corpus->listing, err);
    if (!status) status = open_shards(corpus, &corpus->listing, err);
    if (status) lm_corpus_close(corpus);
    return status;
}

void lm_corpus_of_memory(lm_corpus *corpus, const char *name, lm_documents_in_memory in_memory,
                         const lm_tokenizer_files *tokenizer) {
    *corpus = (lm_corpus){.path = lm_format("%s", name),
                          .tokens = in_memory.offsets[LM_TOKEN_OFFSETS][in_memory.documents],
                          .documents = in_memory.documents,
                          .text_bytes = in_memory.offsets[LM_TEXT_OFFSETS][in_memory.documents],
                          .highest_id = -1,
                          .tokenizer = {.hash = tokenizer->hash, .vocab_size = tokenizer->vocab_size},
                          .files = lm_alloc(1, sizeof *corpus->files)};
    corpus->files->in_memory = in_memory;
    for (int kind = 0; kind < LM_SPECIAL_TOKENS; kind++)
        corpus->tokenizer.special[kind].id = tokenizer->special[kind].id;
}

void lm_corpus_close(lm_corpus *corpus) {
    if (corpus->files) {
        free(corpus->files->in_memory.ids);
        for (int kind = 0; kind < LM_OFFSET_KINDS; kind++)
            free(corpus->files->in_memory.offsets[kind]);
        for (int64_t shard = 0; corpus->files->shards && shard < corpus->listing.files.count; shard++)
            lm_input_close(&corpus->files->shards[shard]);
        lm_input_close(&corpus->files->spare);
        lm_input_close(&corpus->files->index);
        free(corpus->files->shards);
        free(corpus->files->shard_starts);
    }
    lm_listing_free(&corpus->listing);
    lm_tokenizer_files_free(&corpus->tokenizer);
    free(corpus->files);
    free(corpus->path);
    *corpus = (lm_corpus){0};
}

static lm_status refuse_changed(const char *path, lm_error *err) {
    return lm_refuse(err, "%s: changed while in use; restore it, or start again on the new data", path);
}

/* This gives the spare descriptor to the shard, and refuses a file that has been replaced since the corpus was
 * opened. */
static lm_status reopen(lm_input *spare, const lm_shard *shard, lm_error *err) {
    if (spare->path && strcmp(spare->path, shard->path) == 0) return LM_OK;
    uint64_t fingerprint;
    lm_input_close(spare);
    lm_status status = lm_input_open(spare, shard->path, err);
    if (!status) status = lm_file_fingerprint(&fingerprint, spare, err);
    if (!status && fingerprint != shard->file.fingerprint) status = refuse_changed(shard->path, err);
    if (status) lm_input_close(spare);
    return status;
}

static lm_status open_dataset_of(lm_corpus_files *files, const lm_shard *shard, lm_error *err) {
    if (!shard->dataset_path || (files->index.path && strcmp(files->index.path, shard->dataset_path) == 0))
        return LM_OK;
    lm_input_close(&files->index);
    return lm_input_open(&files->index, shard->dataset_path, err);
}

lm_status lm_corpus_read(lm_corpus *corpus, int32_t *ids, int64_t first, int64_t count, lm_error *err) {
    assert(first >= 0 && count >= 0 && first + count <= corpus->tokens);
    lm_corpus_files *files = corpus->files;
    if (files->in_memory.ids) {
        memcpy(ids, files->in_memory.ids + first, (size_t)count * sizeof *ids);
        return LM_OK;
    }
    int64_t shard = range_containing(files->shard_starts, corpus->listing.files.count, first);
    for (int64_t at = first, end = first + count; at < end; at = files->shard_starts[++shard]) {
        int64_t length = lm_min(end, files->shard_starts[shard + 1]) - at, inside = at - files->shard_starts[shard];
        const lm_shard *listed = &corpus->listing.files.items[shard];
        lm_input *in = files->shards[shard].path ? &files->shards[shard] : &files->spare;
        if (in == &files->spare) LM_TRY(reopen(in, listed, err));
        LM_TRY(open_dataset_of(files, listed, err));
        LM_TRY(lm_token_file_read(ids + (at - first), in, &listed->file, &files->index, inside, length, err));
    }
    return LM_OK;
}

static lm_status read_offsets(const lm_corpus *corpus, int64_t *offsets, lm_offset_kind kind, int64_t first,
                              int64_t count, lm_error *err) {
    const lm_corpus_files *files = corpus->files;
    if (!files->in_memory.ids)
        return lm_document_table_read(offsets, &corpus->listing.table, &files->index, kind, first, count, err);
    memcpy(offsets, files->in_memory.offsets[kind] + first, (size_t)count * sizeof *offsets);
    return LM_OK;
}

lm_status lm_corpus_document_starts(lm_corpus *corpus, int64_t *starts, int64_t first, int64_t count, lm_error *err) {
    return read_offsets(corpus, starts, LM_TOKEN_OFFSETS, first, count, err);
}

lm_status lm_corpus_text_bytes(lm_corpus *corpus, int64_t *bytes, int64_t documents, lm_error *err) {
    return read_offsets(corpus, bytes, LM_TEXT_OFFSETS, documents, 1, err);
}

typedef struct {
    int64_t document, start;
} boundary;

/* This moves the window to a guess at the document of `position`, inside [low.document, high.document). */
static lm_status move_window(lm_corpus *corpus, int64_t position, boundary low, boundary high, bool interpolate,
                             lm_error *err) {
    lm_corpus_files *files = corpus->files;
    int64_t span = high.document - low.document, documents = lm_min(span, WINDOW_DOCUMENTS);
    double fraction = interpolate ? (double)(position - low.start) / (double)(high.start - low.start) : 0.5;
    int64_t first = low.document + (int64_t)(fraction * (double)span) - documents / 2;
    first = lm_max(low.document, lm_min(first, high.document - documents));
    files->window.documents = 0;
    LM_TRY(lm_corpus_document_starts(corpus, files->window.starts, first, documents + 1, err));
    if ((first == low.document && files->window.starts[0] != low.start) ||
        (first + documents == high.document && files->window.starts[documents] != high.start))
        return refuse_changed(files->index.path, err);
    files->window.first = first;
    files->window.documents = documents;
    return LM_OK;
}

/* Shuffled documents have nearly linear offsets, so interpolation needs about three reads where bisection over C4
 * would need twenty. Bisection takes over on data where it does not converge. */
lm_status lm_corpus_find_document(lm_corpus *corpus, int64_t *document, int64_t position, lm_error *err) {
    assert(corpus->documents > 0 && position >= 0 && position < corpus->tokens);
    const int64_t *starts = corpus->files->window.starts;
    boundary low = {0, 0}, high = {corpus->documents, corpus->tokens};
    for (int step = 0;; step++) {
        int64_t first = corpus->files->window.first, documents = corpus->files->window.documents;
        if (documents > 0 && position < starts[0]) {
            high = (boundary){first, starts[0]};
        } else if (documents > 0 && position >= starts[documents]) {
            low = (boundary){first + documents, starts[documents]};
        } else if (documents > 0) {
            *document = first + range_containing(starts, documents, position);
            return LM_OK;
        }
        LM_TRY(move_window(corpus, position, low, high, step < INTERPOLATION_STEPS, err));
    }
}

enum { PIECE_TOKENS = 1 << 12 };

/* The sum of the documents' hashes depends on neither their order nor the tokens' width. */
static lm_status hash_documents(uint64_t *sum, lm_corpus *corpus, lm_error *err) {
    *sum = 0;
    for (int64_t document = 0; document < corpus->documents; document++) {
        int64_t bounds[2];
        int32_t ids[PIECE_TOKENS];
        uint64_t hash = 0;
        LM_TRY(lm_corpus_document_starts(corpus, bounds, document, 2, err));
        for (int64_t first = bounds[0]; first < bounds[1]; first += PIECE_TOKENS) {
            int64_t count = lm_min(bounds[1] - first, PIECE_TOKENS);
            LM_TRY(lm_corpus_read(corpus, ids, first, count, err));
            hash = XXH3_64bits_withSeed(ids, (size_t)count * sizeof *ids, hash);
        }
        *sum += hash;
    }
    return LM_OK;
}

/* The last test is for datasets of version 1, which have no source files, and for a text that was saved in another
 * form. */
lm_status lm_find_overlap(lm_overlap *overlap, lm_corpus *a, lm_corpus *b, lm_error *err) {
    *overlap = a->hash == b->hash ? LM_SAME_DOCUMENTS : LM_NO_OVERLAP;
    if (!*overlap && lm_source_files_overlap(&a->listing.source_files, &b->listing.source_files))
        *overlap = LM_SHARED_SOURCE_FILE;
    bool same_counts = a->documents == b->documents && a->tokens == b->tokens && a->text_bytes == b->text_bytes;
    if (*overlap || !same_counts || a->documents == 0) return LM_OK;
    uint64_t of_a, of_b;
    LM_TRY(hash_documents(&of_a, a, err));
    LM_TRY(hash_documents(&of_b, b, err));
    if (of_a == of_b) *overlap = LM_SAME_DOCUMENTS;
    return LM_OK;
}
