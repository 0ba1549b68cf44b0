/* Batches. A global batch is a range of the endless sequence sequence, a pure function of the data and the seed;
 * ranks and micro-batches only divide it. */
#pragma once

#include "common/data/corpus.h"

typedef enum {
    LM_LAYOUT_DEFAULT = -1, /* pad where there are documents, else stream */
    LM_LAYOUT_PAD,          /* a sequence is a document's first max_length - 1 tokens and its end token */
    LM_LAYOUT_PACK,         /* sequences cut as in stream, with one sequence for each piece of a document */
    LM_LAYOUT_STREAM,       /* sequence j is tokens jT to jT + T, as one sequence */
} lm_layout;

extern const char *const lm_layout_names[]; /* ends with NULL */

/* The layout of this name, or LM_LAYOUT_DEFAULT if there is none or `name` is NULL. */
lm_layout lm_layout_named(const char *name);
/* Turns LM_LAYOUT_DEFAULT into the layout that it means for this corpus. */
lm_layout lm_layout_resolve(lm_layout layout, const lm_corpus *corpus);

typedef struct {
    lm_layout layout;
    int64_t max_length; /* T, at most LM_MAX_LENGTH */
    bool shuffle;       /* a new permutation of the sequences for each epoch */
    uint64_t seed;
    int64_t vocab_size;    /* the model's; a higher id is refused, with its document and the remedy */
    int64_t capacity;      /* positions in a micro-batch, at least max_length */
    int64_t max_sequences; /* in a global batch */
    int rank, world_size;
} lm_loader_spec;

enum { LM_MAX_LENGTH = 1 << 20, LM_MAX_BATCH_SEQUENCES = 1 << 22, LM_MAX_CAPACITY = 1 << 26 };

/* A ragged micro-batch. A run of n tokens gives n - 1 positions: its last token is a target only, and nothing would
 * attend to it. So every position has a target, and no sequence is empty. */
typedef struct {
    int64_t count; /* of positions; 0 for an empty micro-batch */
    int64_t sequences;
    int32_t *tokens;     /* [count] */
    int32_t *targets;    /* [count] */
    int32_t *positions;  /* [count], from 0 in each sequence */
    int32_t *cu_seqlens; /* [sequences + 1], from 0 to count */
    int64_t
        *token_index; /* [count]: the sequence's number in the endless sequence times T, plus the offset, mod 2^64 */
} lm_batch;

/* An empty one, with room for `capacity` positions. */
lm_batch lm_batch_alloc(int64_t capacity);
void lm_batch_free_arrays(lm_batch *batch);

/* The same on every rank. */
typedef struct {
    int64_t targets;       /* over all ranks */
    int64_t tokens;        /* over all ranks, padding not counted: a pad sequence's length, else T a sequence */
    int64_t micro_batches; /* for each rank; at least 1 */
} lm_global_batch;

typedef struct lm_loader_state lm_loader_state;

/* Zeroed means closed. */
typedef struct {
    lm_loader_spec spec; /* with the layout resolved */
    int64_t sequences;   /* in an epoch; at least 1 */
    lm_loader_state *state;
} lm_loader;

LM_CHECKED lm_status lm_loader_check_capacity(int64_t capacity, int64_t max_length, lm_error *err);

/* The corpus must outlive the loader. All memory is taken here. */
LM_CHECKED lm_status lm_loader_open(lm_loader *loader, lm_corpus *corpus, lm_loader_spec spec, lm_error *err);
void lm_loader_close(lm_loader *loader);

/* Chooses sequences [first_sequence, first_sequence + sequences) of the endless sequence, in which sequence i belongs
 * to epoch i / loader->sequences, and divides them evenly by positions: among the ranks, and then into as few
 * micro-batches as the capacity allows. Needs no communication, and takes the same time for any first_sequence. */
LM_CHECKED lm_status lm_loader_select(lm_loader *loader, lm_global_batch *global, int64_t first_sequence,
                                      int64_t sequences, lm_error *err);

/* This rank's micro-batch `index` of the selection, valid until the next call. It is empty after a failure. */
LM_CHECKED lm_status lm_loader_read(lm_loader *loader, lm_batch *batch, int64_t index, lm_error *err);

/* The fewest leading sequences that hold at least `targets` targets, or a whole epoch if it has fewer. */
LM_CHECKED lm_status lm_loader_sequences_for(lm_loader *loader, int64_t *sequences, int64_t targets, lm_error *err);
