/* This module opens what lm-shard reads. A source is a numbered list of documents that has one weight. It is made of
 * parts: a token file, a dataset, or bare files that follow one another. */
#pragma once

#include "shard/bare.h"

typedef enum { LM_NO_INPUT_DTYPE = -1, LM_INPUT_UINT16, LM_INPUT_UINT32 } lm_input_dtype;

typedef struct {
    lm_bare_options bare;
    lm_input_dtype input_dtype;
    bool join_rows;
} lm_input_options;

extern const lm_option lm_foreign_option_table[];

typedef struct {
    lm_listing listing;
    lm_marker marker;      /* It divides bare files, unless they have their own boundaries. */
    bool keeps_boundaries; /* Megatron's documents and a table's rows stay as they are. */
    /* The survey finds these of the documents whose boundaries are kept. */
    int64_t longest, longest_count, ended_count;
} lm_part;

typedef struct {
    const char *name;
    int64_t first_part, end_part;
    int64_t tokens, documents; /* The documents of bare files count from the survey on. */
} lm_shard_source;

/* Zeroed inputs are closed. */
typedef struct {
    const lm_input_options *options;
    lm_part *parts;
    int64_t part_count, part_capacity;
    lm_shard_source *sources;
    int source_count;
    lm_tokenizer_files tokenizer;
    int token_bytes;    /* This is the widest input's. */
    int64_t highest_id; /* The tokenizer has this id, or it is known to occur. */
    bool knows_text_bytes;
    bool has_tables; /* Their tokens are not counted until the survey. */
    bool is_surveyed;
    lm_scratch found_offsets;    /* These are the offsets of the documents in bare files. */
    struct lm_input_file *files; /* They are in the order of their inodes. */
    int64_t file_count;
} lm_shard_inputs;

/* An operand is a data path, a pattern, or a folder. With `apart` each is a source; otherwise all are one. The call
 * reads indexes and headers, and refuses a file named twice and a mix of tokenizers. The caller closes `inputs` in any
 * case. */
LM_CHECKED lm_status lm_shard_inputs_open(lm_shard_inputs *inputs, const char *const *operands, int count, bool apart,
                                          const lm_input_options *options, lm_error *err);
void lm_shard_inputs_close(lm_shard_inputs *inputs);

/* This returns the input that is the same file as `path`, or NULL. */
const char *lm_shard_inputs_find(const lm_shard_inputs *inputs, const char *path);
