/* A sorter puts documents of any size in order, in a fixed amount of memory, given the position that each is to take.
 *
 * If they do not all fit, they are dealt into buckets by ranges of positions. A bucket is a chain of large blocks in a
 * scratch file. Each is then read back and put in order in memory, or dealt out again if it is still too large.
 * Neighbouring buckets share a file, which goes once they are done, so the scratch shrinks as the output grows. */
#pragma once

#include <stdint.h>

#include "common/base/error.h"

typedef struct {
    int64_t position;
    int64_t bytes; /* This is the size of its tokens, which is positive. */
    int64_t text_bytes;
} lm_document;

/* A sink takes one document at a time, in pieces of whole tokens: `data` has its bytes from `done` on. */
typedef struct {
    lm_status (*put)(void *context, const lm_document *document, int64_t done, const void *data, int64_t bytes,
                     lm_error *err);
    void *context;
} lm_document_sink;

enum { LM_SORTER_FILES = 32, LM_LEAST_SORTER_MEMORY = 4096 };

typedef struct {
    int64_t documents, bytes; /* These cover all that will come. Each position from 0 comes once. */
    int64_t memory_bytes;
    int files;          /* It may keep this many open, from 1 to LM_SORTER_FILES. Each further round takes one more. */
    const char *beside; /* This is for lm_scratch_open. */
} lm_sorter_spec;

/* This returns the peak of scratch and output together, less the tokens and 24 bytes a document. */
int64_t lm_sorter_extra_disk(const lm_sorter_spec *spec);

typedef struct lm_sorter lm_sorter;

/* The caller closes *sorter in any case. */
LM_CHECKED lm_status lm_sorter_open(lm_sorter **sorter, const lm_sorter_spec *spec, lm_error *err);
lm_document_sink lm_sorter_sink(lm_sorter *sorter);
/* This gives the documents to `sink` by position, once all are in. */
LM_CHECKED lm_status lm_sorter_drain(lm_sorter *sorter, lm_document_sink sink, lm_error *err);
/* This accepts NULL. */
void lm_sorter_close(lm_sorter *sorter);
