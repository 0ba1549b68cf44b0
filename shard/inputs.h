/* This module opens what lm-shard reads. A source is a numbered list of documents that has one weight. It is made of
 * parts: a token file, a dataset, or bare files that follow one another. */
#pragma once

#include "shard/bare.h"

typedef struct {
    lm_listing listing;
    lm_marker marker; /* Only bare files have one. */
} lm_part;

typedef struct {
    const char *name;
    int64_t first_part, end_part;
    int64_t tokens, documents; /* The documents of bare files count from the survey on. */
} lm_shard_source;

/* Zeroed inputs are closed. */
typedef struct {
    lm_part *parts;
    int64_t part_count, part_capacity;
    lm_shard_source *sources;
    int source_count;
    lm_tokenizer_files tokenizer;
    int token_bytes;    /* This is the widest input's. */
    int64_t highest_id; /* The tokenizer has this id, or it is known to occur. */
    bool knows_text_bytes;
    lm_scratch found_offsets;    /* These are the offsets of the documents in bare files. */
    struct lm_input_file *files; /* They are in the order of their inodes. */
    int64_t file_count;
} lm_shard_inputs;

/* An operand is a data path, a pattern, or a folder. With `apart` each is a source; otherwise all are one. The call
 * reads indexes and headers, and refuses a file named twice and a mix of tokenizers. The caller closes `inputs` in any
 * case. */
LM_CHECKED lm_status lm_shard_inputs_open(lm_shard_inputs *inputs, const char *const *operands, int count, bool apart,
                                          const lm_bare_options *options, lm_error *err);
void lm_shard_inputs_close(lm_shard_inputs *inputs);

/* This returns the input that is the same file as `path`, or NULL. */
const char *lm_shard_inputs_find(const lm_shard_inputs *inputs, const char *path);

/* This checks the indexes' offsets, and finds the documents of bare files. Their offsets go to a scratch file
 * `beside`. */
LM_CHECKED lm_status lm_survey_documents(lm_shard_inputs *inputs, const char *beside, lm_error *err);

typedef lm_status lm_length_visitor(void *context, int64_t tokens, int64_t text_bytes, lm_error *err);

/* This gives `visit` the lengths of a listing's documents in order. Those of bare files are in `found_offsets`. Reading
 * checks that the offsets rise, and `visit` may be NULL where that is all. */
LM_CHECKED lm_status lm_visit_lengths(const lm_listing *listing, const lm_scratch *found_offsets,
                                      lm_length_visitor *visit, void *context, lm_error *err);
