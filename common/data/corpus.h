/* A corpus presents token data of any kind as one run of tokens, divided into documents where an index says so. Memory
 * does not grow with the number of documents. */
#pragma once

#include "common/data/listing.h"

typedef struct lm_corpus_files lm_corpus_files;

/* A zeroed corpus is closed. A bare .bin has no documents, no text_bytes and no tokenizer. */
typedef struct {
    char *path;
    int64_t tokens;
    int64_t documents;
    int64_t text_bytes;
    int64_t highest_id;          /* It is -1 for a bare .bin, and for documents in memory. */
    int64_t highest_id_document; /* This is the first document with the highest id. */
    uint64_t hash;               /* The hash depends on the content, and not on the path. */
    lm_tokenizer_files tokenizer;
    lm_listing listing;
    lm_corpus_files *files;
} lm_corpus;

/* Bare files are one run of tokens, and so is a dataset in which lm-shard found nothing to divide them by. */
static inline bool lm_corpus_is_divided(const lm_corpus *corpus) {
    return corpus->documents > 1 || (corpus->documents == 1 && (corpus->text_bytes > 0 || corpus->tokens == 1));
}

/* This checks every shard's presence, header and size, so that a missing or cut one is named before any work. */
LM_CHECKED lm_status lm_corpus_open(lm_corpus *corpus, const char *path, lm_error *err);

/* These documents are in no file. lm-eval makes them from raw text. */
typedef struct {
    int64_t documents;
    int32_t *ids;
    int64_t *offsets[LM_OFFSET_KINDS]; /* Each has [documents + 1] running totals. */
} lm_documents_in_memory;

/* This takes over the arrays. Of the tokenizer it keeps the identity and the special ids. `name` is for messages. */
void lm_corpus_of_memory(lm_corpus *corpus, const char *name, lm_documents_in_memory in_memory,
                         const lm_tokenizer_files *tokenizer);

void lm_corpus_close(lm_corpus *corpus);

/* The functions from here on call no HDF5, so any one thread at a time may use them. Ranges must lie inside the corpus.
 * All that is read is verified by its block checksums. Data that has none needs lm_check_data_once first. */
LM_CHECKED lm_status lm_corpus_read(lm_corpus *corpus, int32_t *ids, int64_t first, int64_t count, lm_error *err);

/* This gives the starts of documents [first, first + count). Number corpus->documents stands for the end of the last
 * one. */
LM_CHECKED lm_status lm_corpus_document_starts(lm_corpus *corpus, int64_t *starts, int64_t first, int64_t count,
                                               lm_error *err);

/* This counts the bytes of text in the first `documents` documents. */
LM_CHECKED lm_status lm_corpus_text_bytes(lm_corpus *corpus, int64_t *bytes, int64_t documents, lm_error *err);

/* This finds the document that holds the token at `position`. */
LM_CHECKED lm_status lm_corpus_find_document(lm_corpus *corpus, int64_t *document, int64_t position, lm_error *err);

/* Two corpora overlap if the way they were made gives them documents in common. Texts that merely occur in the source
 * files of both are not looked for. */

typedef enum { LM_NO_OVERLAP, LM_SAME_DOCUMENTS, LM_SHARED_SOURCE_FILE } lm_overlap;

/* This reads tokens only if both have the same counts of documents, tokens and text, and the source files show no
 * overlap. */
LM_CHECKED lm_status lm_find_overlap(lm_overlap *overlap, lm_corpus *a, lm_corpus *b, lm_error *err);
