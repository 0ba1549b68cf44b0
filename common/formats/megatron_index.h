/* Megatron, GPT-NeoX, NeMo and datatrove write PREFIX.bin, which holds nothing but tokens, and this index, PREFIX.idx:
 *   9 bytes    "MMIDIDX\0\0"
 *   uint64     the version, 1
 *   uint8      the code of the tokens' type
 *   uint64     S, the number of sequences
 *   uint64     D, the number of documents plus one
 *   int32[S]   the sequences' lengths, in tokens
 *   int64[S]   their offsets in the .bin, in bytes
 *   int64[D]   0, and then the number of sequences up to the end of each document
 *   int8[S]    the sequences' modes, which only a multimodal set has, and which we ignore */
#pragma once

#include "common/base/files.h"
#include "common/formats/stored_tokens.h"

typedef struct {
    lm_path bin, index;
} lm_megatron_paths;

/* `path` is either file, or the prefix alone. */
lm_megatron_paths lm_megatron_paths_of(const char *path);

/* This tells whether the file starts as an index does. */
bool lm_megatron_is_index(const char *path);

enum { LM_MEGATRON_WINDOW = 1024 };

/* The index is read from first to last, a window of each array at a time. A zeroed index is closed. */
typedef struct {
    lm_input in;
    lm_integer_type type;
    int64_t sequences, boundaries; /* These are S and D. */
    int64_t tokens;                /* The .bin must hold this many. */
    int64_t next_sequence, next_boundary, tokens_before;
    int32_t lengths[LM_MEGATRON_WINDOW];
    int64_t offsets[LM_MEGATRON_WINDOW], ends[LM_MEGATRON_WINDOW];
} lm_megatron_index;

/* This checks the header against the file's size. The caller closes `index` in any case. */
LM_CHECKED lm_status lm_megatron_index_open(lm_megatron_index *index, const char *path, lm_error *err);

/* This gives the length of the next document, which may be 0, or -1 after the last. The lengths add up to
 * index->tokens, or a call is refused. Older writers lost the boundaries when they merged files, so each sequence after
 * the last boundary is a document, as it is to their GPT loader. */
LM_CHECKED lm_status lm_megatron_index_next(int64_t *tokens, lm_megatron_index *index, lm_error *err);

void lm_megatron_index_close(lm_megatron_index *index);
