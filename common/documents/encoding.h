/* This module tells text in another encoding from UTF-8 with stray bytes. Which encoding it is, only the user can say.
 *
 * A broken sequence counts as foreign unless a valid character beyond ASCII lies between it and the previous broken
 * sequence of its document, or the document's start. So UTF-8 that was cut inside a character has none, while in
 * Windows-1251, GBK or Latin-1 most broken sequences are foreign. */
#pragma once

#include "common/base/paths.h"
#include "common/documents/record.h"

/* The counts start zeroed. */
typedef struct {
    int64_t text_bytes;
    int64_t foreign_sequences;
    int64_t affected_bytes; /* The documents that have a foreign sequence have this many bytes. */
    int64_t first_line;     /* The first repair in those documents lies in this line. */
    bool first_is_surrogate;
} lm_encoding_counts;

/* This adds the record whose bytes begin at `start`, in `line` of their file. With a NULL `start`, all of the
 * record counts as that line. */
void lm_encoding_count(lm_encoding_counts *counts, const lm_record *record, const uint8_t *start, int64_t line);
/* `part` follows `sum` in the file. */
void lm_encoding_counts_add(lm_encoding_counts *sum, const lm_encoding_counts *part);

bool lm_is_misencoded(const lm_encoding_counts *counts);
/* This judges text of which only the count of repairs and the repaired size are known. */
bool lm_may_be_misencoded(int64_t replaced, int64_t repaired_bytes);

/* This returns the remedy for an input that is not UTF-8. `path` may be "-". `compression` is "gzip", "zstd" or
 * NULL. */
lm_path lm_iconv_advice(const char *path, const char *compression);

/* This refuses misencoded text. `line_word` is "line" or "row". */
LM_CHECKED lm_status lm_check_encoding(const lm_encoding_counts *counts, const char *name, const char *line_word,
                                       const char *iconv_advice, lm_error *err);

/* Shift-JIS, GBK and Big5 have characters that end in the byte of a backslash, which breaks the JSON around them. */
bool lm_has_foreign_backslash(lm_span json);
