/* A record is an lm_document and then its tokens. A bucket is a run of records, cut into blocks with no regard for
 * them. A full block ends with the offset of the next, whose space is reserved then, so no list of blocks is kept. */
#include "shard/sorter.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/memory.h"
#include "common/base/output.h"
#include "kernels/tensor.h"

enum { SMALLEST_BLOCK = 256 << 10, LARGEST_BLOCK = 4 << 20, PAGE = 4096, REPLAY_BYTES = 256 << 10 };
enum { HEADER_BYTES = sizeof(lm_document), LINK_BYTES = sizeof(int64_t), PREFETCH_DISTANCE = 4 };
/* An average bucket fills this much of the memory. Buckets differ as their documents do. */
static const double BUCKET_FILL = 0.8;

typedef struct {
    int64_t bytes; /* This is the size of its records. */
    /* The chain, and the block being filled, start at these offsets in its file. */
    int64_t first_block, own_block;
    int64_t filled; /* That block has this many bytes. */
} bucket;

typedef struct {
    int64_t buckets;
    int64_t bucket_documents, block_bytes;
    int files; /* It is 0 if all fits in memory, as one block of one bucket. */
} layout;

struct lm_sorter {
    lm_sorter_spec spec;
    layout layout;
    int64_t first_position;
    /* It has a block for each bucket while dealing, and then one bucket's records and where each starts. */
    char *memory;
    bool owns_memory;
    bucket *buckets;
    lm_scratch files[LM_SORTER_FILES];
    int64_t file_ends[LM_SORTER_FILES];
};

/* Ordering takes the records, space for the link of the last block read, and an aligned pointer for each. */
static int64_t memory_to_order(int64_t documents, int64_t record_bytes) {
    return lm_ceil_div(record_bytes + LINK_BYTES, 8) * 8 + documents * (int64_t)sizeof(char *);
}

static int64_t record_bytes_of(const lm_sorter_spec *spec) {
    return spec->bytes + spec->documents * HEADER_BYTES;
}

static layout choose_layout(const lm_sorter_spec *spec) {
    int64_t memory = spec->memory_bytes, needed = memory_to_order(spec->documents, record_bytes_of(spec));
    if (needed <= memory) return (layout){1, spec->documents, record_bytes_of(spec) + LINK_BYTES};
    int64_t wanted = (int64_t)((double)needed / (BUCKET_FILL * (double)memory)) + 1;
    int64_t buckets = lm_max(LM_SORTER_FILES, lm_min(wanted, memory / SMALLEST_BLOCK));
    int64_t block_bytes = lm_min(memory / buckets, LARGEST_BLOCK);
    block_bytes -= block_bytes % (block_bytes >= PAGE ? PAGE : LINK_BYTES);
    int64_t bucket_documents = lm_ceil_div(spec->documents, buckets);
    buckets = lm_ceil_div(spec->documents, bucket_documents);
    return (layout){buckets, bucket_documents, block_bytes, (int)lm_min(spec->files, buckets)};
}

/* The extra space is one file's share, since a file goes only when all of it is in the output; a bucket that is dealt
 * out again; and the unused ends of the last blocks. */
int64_t lm_sorter_extra_disk(const lm_sorter_spec *spec) {
    layout chosen = choose_layout(spec);
    if (chosen.files == 0) return 0;
    int64_t bucket_bytes = record_bytes_of(spec) / chosen.buckets;
    int64_t at_once = lm_ceil_div(chosen.buckets, chosen.files) + 1;
    return at_once * bucket_bytes + chosen.buckets * chosen.block_bytes;
}

static int file_of(const lm_sorter *sorter, int64_t number) {
    return (int)(number * sorter->layout.files / sorter->layout.buckets);
}

static int64_t reserve_block(lm_sorter *sorter, int64_t number) {
    int64_t *end = &sorter->file_ends[file_of(sorter, number)];
    *end += sorter->layout.block_bytes;
    return *end - sorter->layout.block_bytes;
}

static lm_status start(lm_sorter *sorter, lm_error *err) {
    sorter->layout = choose_layout(&sorter->spec);
    sorter->buckets = lm_alloc(sorter->layout.buckets, sizeof *sorter->buckets);
    for (int64_t i = 0; i < sorter->layout.buckets; i++)
        sorter->buckets[i].first_block = sorter->buckets[i].own_block = reserve_block(sorter, i);
    for (int i = 0; i < sorter->layout.files; i++)
        LM_TRY(lm_scratch_open(&sorter->files[i], sorter->spec.beside, err));
    return LM_OK;
}

lm_status lm_sorter_open(lm_sorter **sorter, const lm_sorter_spec *spec, lm_error *err) {
    assert(spec->documents > 0 && spec->memory_bytes >= LM_LEAST_SORTER_MEMORY);
    assert(spec->files >= 1 && spec->files <= LM_SORTER_FILES);
    lm_sorter *made = *sorter = lm_alloc(1, sizeof *made);
    made->spec = *spec;
    int64_t bytes = lm_min(spec->memory_bytes, memory_to_order(spec->documents, record_bytes_of(spec)));
    made->spec.memory_bytes = bytes;
    made->memory = lm_alloc(bytes, 1);
    made->owns_memory = true;
    /* Documents are fetched from all over the memory. */
    size_t to_page = -(uintptr_t)made->memory % PAGE;
    if (bytes > LARGEST_BLOCK) madvise(made->memory + to_page, (size_t)bytes - PAGE, MADV_HUGEPAGE);
    return start(made, err);
}

void lm_sorter_close(lm_sorter *sorter) {
    if (!sorter) return;
    for (int i = 0; i < sorter->layout.files; i++)
        lm_scratch_close(&sorter->files[i]);
    if (sorter->owns_memory) free(sorter->memory);
    free(sorter->buckets);
    free(sorter);
}

static char *block_of(const lm_sorter *sorter, int64_t number) {
    return sorter->memory + number * sorter->layout.block_bytes;
}

static lm_status write_block(lm_sorter *sorter, int64_t number, int64_t bytes, lm_error *err) {
    lm_output *file = &sorter->files[file_of(sorter, number)].out;
    return lm_output_write_at(file, sorter->buckets[number].own_block, block_of(sorter, number), bytes, err);
}

static lm_status pass_to_next_block(lm_sorter *sorter, int64_t number, lm_error *err) {
    if (sorter->layout.files == 0) return lm_refuse(err, "an input changed while it was read; run this again");
    bucket *to = &sorter->buckets[number];
    int64_t next = reserve_block(sorter, number);
    memcpy(block_of(sorter, number) + to->filled, &next, LINK_BYTES);
    LM_TRY(write_block(sorter, number, sorter->layout.block_bytes, err));
    to->own_block = next;
    to->filled = 0;
    return LM_OK;
}

static lm_status append(lm_sorter *sorter, int64_t number, const void *data, int64_t bytes, lm_error *err) {
    bucket *to = &sorter->buckets[number];
    int64_t capacity = sorter->layout.block_bytes - LINK_BYTES;
    for (int64_t done = 0, length; done < bytes; done += length) {
        if (to->filled == capacity) LM_TRY(pass_to_next_block(sorter, number, err));
        length = lm_min(bytes - done, capacity - to->filled);
        memcpy(block_of(sorter, number) + to->filled, (const char *)data + done, (size_t)length);
        to->filled += length;
    }
    to->bytes += bytes;
    return LM_OK;
}

static lm_status scratch_damaged(const lm_sorter *sorter, lm_error *err) {
    return lm_fail(err, "%s: a temporary file beside it did not read back as written; check the disk",
                   sorter->spec.beside);
}

static lm_status deal(void *context, const lm_document *document, int64_t done, const void *data, int64_t bytes,
                      lm_error *err) {
    lm_sorter *sorter = context;
    int64_t number = (document->position - sorter->first_position) / sorter->layout.bucket_documents;
    assert(number >= 0 && number < sorter->layout.buckets);
    if (done == 0) LM_TRY(append(sorter, number, document, HEADER_BYTES, err));
    return append(sorter, number, data, bytes, err);
}

lm_document_sink lm_sorter_sink(lm_sorter *sorter) {
    return (lm_document_sink){deal, sorter};
}

/* A chain is a bucket on its way back. */
typedef struct {
    const lm_sorter *sorter;
    int64_t first_position, documents;
    const lm_input *file;
    int64_t offset, left_in_block, left;
} chain;

static chain chain_of(const lm_sorter *sorter, int64_t number) {
    int64_t skipped = number * sorter->layout.bucket_documents;
    return (chain){sorter,
                   sorter->first_position + skipped,
                   lm_min(sorter->layout.bucket_documents, sorter->spec.documents - skipped),
                   &sorter->files[file_of(sorter, number)].in,
                   sorter->buckets[number].first_block,
                   sorter->layout.block_bytes - LINK_BYTES,
                   sorter->buckets[number].bytes};
}

/* `out` has space for a link after the bytes. */
static lm_status read_chain(chain *from, char *out, int64_t bytes, lm_error *err) {
    for (int64_t done = 0, length; done < bytes; done += length) {
        length = lm_min(bytes - done, from->left_in_block);
        from->left -= length;
        from->left_in_block -= length;
        bool goes_on = from->left_in_block == 0 && from->left > 0;
        if (lm_input_read(from->file, out + done, from->offset, length + (goes_on ? LINK_BYTES : 0), err))
            return LM_FAILED;
        from->offset += length;
        if (!goes_on) continue;
        memcpy(&from->offset, out + done + length, LINK_BYTES);
        from->left_in_block = from->sorter->layout.block_bytes - LINK_BYTES;
    }
    return LM_OK;
}

/* `left` counts from the end of the header. */
static lm_status read_header(lm_document *document, const char *record, const chain *from, int64_t left,
                             lm_error *err) {
    if (left <= 0) return scratch_damaged(from->sorter, err);
    memcpy(document, record, HEADER_BYTES);
    bool belongs =
        document->position >= from->first_position && document->position - from->first_position < from->documents;
    return belongs && document->bytes > 0 && document->bytes <= left ? LM_OK : scratch_damaged(from->sorter, err);
}

/* The bucket's records, `bytes` in all, are at the start of the memory. */
static lm_status give_in_order(const chain *from, int64_t bytes, lm_document_sink sink, lm_error *err) {
    char *memory = from->sorter->memory;
    const char **records = (const char **)(memory + memory_to_order(0, bytes));
    lm_document document;
    memset(records, 0, (size_t)from->documents * sizeof *records);
    for (int64_t at = 0; at < bytes; at += HEADER_BYTES + document.bytes) {
        LM_TRY(read_header(&document, memory + at, from, bytes - at - HEADER_BYTES, err));
        records[document.position - from->first_position] = memory + at;
    }
    for (int64_t i = 0; i < from->documents; i++) {
        if (!records[i]) return scratch_damaged(from->sorter, err);
        if (i + PREFETCH_DISTANCE < from->documents) __builtin_prefetch(records[i + PREFETCH_DISTANCE]);
        memcpy(&document, records[i], HEADER_BYTES);
        LM_TRY(sink.put(sink.context, &document, 0, records[i] + HEADER_BYTES, document.bytes, err));
    }
    return LM_OK;
}

static lm_status replay_through(char *buffer, chain *from, lm_document_sink sink, lm_error *err) {
    lm_document document = {0};
    for (int64_t at = 0, buffered = 0, done = 0; at < buffered || from->left > 0;) {
        if (buffered - at < HEADER_BYTES && from->left > 0) {
            memmove(buffer, buffer + at, (size_t)(buffered - at));
            int64_t more = lm_min(from->left, REPLAY_BYTES);
            LM_TRY(read_chain(from, buffer + buffered - at, more, err));
            buffered += more - at;
            at = 0;
        }
        if (done == document.bytes) {
            LM_TRY(read_header(&document, buffer + at, from, from->left + buffered - at - HEADER_BYTES, err));
            at += HEADER_BYTES;
            done = 0;
            if (at == buffered) continue;
        }
        int64_t length = lm_min(document.bytes - done, buffered - at);
        LM_TRY(sink.put(sink.context, &document, done, buffer + at, length, err));
        done += length;
        at += length;
    }
    return LM_OK;
}

/* This gives a bucket's documents in the order in which they came, without using the sorter's memory. */
static lm_status replay(chain *from, lm_document_sink sink, lm_error *err) {
    char *buffer = lm_alloc(HEADER_BYTES + REPLAY_BYTES + LINK_BYTES, 1);
    lm_status status = replay_through(buffer, from, sink, err);
    free(buffer);
    return status;
}

// NOLINTBEGIN(misc-no-recursion): each round divides the documents by 32 or more, or down to one
static lm_status deal_again(chain *from, lm_document_sink sink, lm_error *err) {
    const lm_sorter *outer = from->sorter;
    lm_sorter *inner = lm_alloc(1, sizeof *inner);
    inner->spec = (lm_sorter_spec){from->documents, from->left - from->documents * HEADER_BYTES,
                                   outer->spec.memory_bytes, 1, outer->spec.beside};
    inner->first_position = from->first_position;
    inner->memory = outer->memory;
    lm_status status = start(inner, err);
    if (!status) status = replay(from, lm_sorter_sink(inner), err);
    if (!status) status = lm_sorter_drain(inner, sink, err);
    lm_sorter_close(inner);
    return status;
}

static lm_status drain_bucket(lm_sorter *sorter, int64_t number, lm_document_sink sink, lm_error *err) {
    chain from = chain_of(sorter, number);
    int64_t bytes = from.left;
    if (memory_to_order(from.documents, bytes) > sorter->spec.memory_bytes)
        return from.documents == 1 ? replay(&from, sink, err) : deal_again(&from, sink, err);
    if (sorter->layout.files > 0) LM_TRY(read_chain(&from, sorter->memory, bytes, err));
    return give_in_order(&from, bytes, sink, err);
}

lm_status lm_sorter_drain(lm_sorter *sorter, lm_document_sink sink, lm_error *err) {
    for (int64_t i = 0; i < sorter->layout.buckets && sorter->layout.files > 0; i++)
        LM_TRY(write_block(sorter, i, sorter->buckets[i].filled, err));
    for (int64_t i = 0; i < sorter->layout.buckets; i++) {
        LM_TRY(drain_bucket(sorter, i, sink, err));
        if (file_of(sorter, i + 1) != file_of(sorter, i)) lm_scratch_close(&sorter->files[file_of(sorter, i)]);
    }
    return LM_OK;
}
// NOLINTEND(misc-no-recursion)
