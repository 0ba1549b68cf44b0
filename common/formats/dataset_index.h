/* A dataset is one run of tokens cut into .bin shards, and this index of them. docs/formats.md lists its contents. */
#pragma once

#include "common/formats/document_table.h"
#include "common/formats/source_files.h"
#include "common/formats/token_file.h"
#include "common/formats/tokenizer_files.h"

extern const lm_h5_format lm_dataset_format;

enum { LM_MAX_SHARDS = 100000 };

typedef struct {
    char *path; /* It is relative to the index's folder. */
    lm_token_file file;
    char *dataset_path; /* A bare file that is a dataset's shard has that dataset's index here. */
} lm_shard;

/* A zeroed list is empty. */
typedef struct {
    lm_shard *items;
    int64_t count;
} lm_shard_list;

void lm_shard_list_free(lm_shard_list *shards);

typedef struct {
    lm_shard_list shards;
    lm_document_table table;      /* Its offsets count from the start of the first shard. */
    lm_source_files source_files; /* It is empty in version 1. */
} lm_dataset_index;

/* After a failure the index lists no shards. The caller frees the index and the tokenizer, which may be NULL. */
LM_CHECKED lm_status lm_dataset_index_load(lm_dataset_index *index, lm_tokenizer_files *tokenizer, const char *path,
                                           lm_error *err);
void lm_dataset_index_free(lm_dataset_index *index);

/* This loads the tokenizer that a dataset's or a token file's index holds, and refuses an index that has none. The
 * index fixes the end token, so `eos_token`, if not NULL, must be that one. */
LM_CHECKED lm_status lm_index_tokenizer_load(lm_tokenizer_files *tokenizer, const char *path, const char *eos_token,
                                             lm_error *err);

/* This fills a file that was created with lm_dataset_format. */
LM_CHECKED lm_status lm_dataset_index_put(lm_h5 *h5, const lm_shard_list *shards, lm_block_writer *blocks,
                                          lm_document_writer *documents, const lm_tokenizer_files *tokenizer,
                                          lm_error *err);
