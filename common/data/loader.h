/* In the data loader, a layout cuts the corpus into sequences, and epoch after epoch of them form one endless order,
 * which is a pure function of the data and the seed. A global batch is a range of that order. Data parallelism and
 * gradient accumulation only divide it, among ranks and into micro-batches. T is the sequence length, max_length. */
#pragma once

#include "common/data/corpus.h"

typedef enum {
    LM_LAYOUT_DEFAULT = -1, /* This means pad where there are documents, and otherwise stream. */
    LM_LAYOUT_PAD,          /* A sequence is a document's first T - 1 tokens and its end token. */
    LM_LAYOUT_PACK,         /* Sequences are cut as in stream, but attention stays within each document. */
    LM_LAYOUT_STREAM,       /* Sequence j is tokens jT to jT + T, and attention crosses documents. */
} lm_layout;

extern const char *const lm_layout_names[]; /* The list ends with NULL. */

/* This returns the layout of this name, or LM_LAYOUT_DEFAULT if there is none or `name` is NULL. */
lm_layout lm_layout_named(const char *name);
/* This turns LM_LAYOUT_DEFAULT into the layout that it means for this corpus. */
lm_layout lm_layout_resolve(lm_layout layout, const lm_corpus *corpus);

typedef struct {
    lm_layout layout;
    int64_t max_length; /* T is at most LM_MAX_LENGTH. */
    bool shuffle;       /* Each epoch gets a new permutation of the sequences. */
    uint64_t seed;
    int64_t vocab_size;    /* An id beyond the model's vocabulary is refused, with its document. */
    int64_t capacity;      /* A micro-batch holds this many positions, which is at least T. */
    int64_t max_sequences; /* A global batch has at most this many sequences. */
    int rank, world_size;
} lm_loader_spec;

enum { LM_MAX_LENGTH = 1 << 20, LM_MAX_BATCH_SEQUENCES = 1 << 22, LM_MAX_CAPACITY = 1 << 26 };

/* A micro-batch has no padding: its sequences lie end to end, as in FlashAttention's varlen interface. Under the pack
 * layout, each document's segment of a sequence has its own entry in cu_seqlens. A run of n tokens gives n - 1
 * positions, since its last token is only a target. So every position has a target, and no sequence is empty. */
typedef struct {
    int64_t count; /* This counts positions, and is 0 in an empty micro-batch. */
    int64_t sequences;
    int32_t *tokens;     /* [count] */
    int32_t *targets;    /* [count] */
    int32_t *positions;  /* [count], from 0 in each sequence */
    int32_t *cu_seqlens; /* [sequences + 1], from 0 to count */
    /* token_index[count] identifies a token in the whole run, for dropout. It is T times the sequence's index in the
     * endless order, plus the token's offset, modulo 2^64. */
    int64_t *token_index;
} lm_batch;

/* This returns an empty micro-batch that can hold `capacity` positions. */
lm_batch lm_batch_alloc(int64_t capacity);
void lm_batch_free_arrays(lm_batch *batch);

/* These counts of a global batch are the same on every rank. */
typedef struct {
    int64_t targets;
    int64_t tokens;        /* Padding is not counted. A sequence of pack or stream has T tokens. */
    int64_t micro_batches; /* Each rank accumulates gradients over this many, which is at least 1. */
} lm_global_batch;

typedef struct lm_loader_state lm_loader_state;

/* A zeroed loader is closed. */
typedef struct {
    lm_loader_spec spec; /* Its layout is resolved. */
    int64_t sequences;   /* An epoch has this many sequences, which is at least 1. */
    lm_loader_state *state;
} lm_loader;

LM_CHECKED lm_status lm_loader_check_capacity(int64_t capacity, int64_t max_length, lm_error *err);

/* The corpus must outlive the loader. All memory is taken here. */
LM_CHECKED lm_status lm_loader_open(lm_loader *loader, lm_corpus *corpus, lm_loader_spec spec, lm_error *err);
void lm_loader_close(lm_loader *loader);

/* This selects the global batch of `sequences` sequences from first_sequence on, where sequence i belongs to epoch i /
 * loader->sequences. It is divided evenly by positions: among the ranks, and then into as few micro-batches as the
 * capacity allows. The call needs no communication, and takes the same time for any first_sequence. */
LM_CHECKED lm_status lm_loader_select(lm_loader *loader, lm_global_batch *global, int64_t first_sequence,
                                      int64_t sequences, lm_error *err);

/* This reads this rank's micro-batch `index` of the selection. The batch is valid until the next call, and is empty
 * after a failure. */
LM_CHECKED lm_status lm_loader_read(lm_loader *loader, lm_batch *batch, int64_t index, lm_error *err);

/* This counts the fewest leading sequences that hold at least `targets` targets, or a whole epoch if it has fewer. */
LM_CHECKED lm_status lm_loader_sequences_for(lm_loader *loader, int64_t *sequences, int64_t targets, lm_error *err);
