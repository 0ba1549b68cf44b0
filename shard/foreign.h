/* This module lists and reads the tokens that other programs made. Their listings count as bare files, since they have
 * no index of ours, and no token is added to them or taken away. */
#pragma once

#include "common/data/listing.h"

enum { LM_PIECE_TOKENS = 1 << 17 };

/* `array_bytes` is the width of a headerless array's tokens. The caller frees the listing in any case. */
LM_CHECKED lm_status lm_foreign_list(lm_listing *listing, const char *path, lm_foreign_format format, int array_bytes,
                                     lm_error *err);

/* A piece lies within one document, where the format has documents. */
typedef struct {
    const uint32_t *ids;
    int64_t count; /* It is at most LM_PIECE_TOKENS, and is 0 only after the last file. */
    bool ends_document;
} lm_piece;

typedef struct lm_foreign_reader lm_foreign_reader;

/* The reader goes through the listing's files from first to last, with one open. It passes over empty documents. */
lm_foreign_reader *lm_foreign_open(const lm_listing *listing);
/* The piece is valid until the next call. An id that is negative or past the listing's vocabulary is refused. */
LM_CHECKED lm_status lm_foreign_read(lm_piece *piece, lm_foreign_reader *reader, lm_error *err);
/* This accepts NULL. */
void lm_foreign_close(lm_foreign_reader *reader);
