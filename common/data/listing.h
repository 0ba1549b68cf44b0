/* A listing has the token files that a data path names and, where there is an index, their division into documents. */
#pragma once

#include <glob.h>

#include "common/formats/dataset_index.h"

typedef enum {
    LM_DATASET,    /* This is NAME.h5 and its shards. */
    LM_TOKEN_FILE, /* This is NAME.bin with NAME.h5; either may be named. */
    LM_BARE_FILES, /* This is one .bin with no index, or a pattern such as train_*.bin for several. */
} lm_data_kind;

/* This tells the kind of data that one file is. The file need not exist. */
lm_data_kind lm_data_kind_of(const char *path);

/* lm-shard alone lists these formats of other programs. */
typedef enum {
    LM_NOT_FOREIGN,
    LM_HEADERLESS, /* This is an array of tokens and nothing else, such as nanoGPT's train.bin. */
    LM_NUMPY,      /* This is a .npy file with its header. */
    LM_MEGATRON,   /* This is PREFIX.bin with PREFIX.idx. */
    LM_TABLE,      /* This is a Parquet or Arrow file. */
} lm_foreign_format;

/* A zeroed listing is empty. */
typedef struct {
    lm_data_kind kind;
    char *index_path;             /* It is NULL for bare files. */
    lm_shard_list files;          /* Their paths are those that open them. */
    lm_document_table table;      /* Bare files have tokens, no documents, and -1 as the highest id. */
    lm_source_files source_files; /* It has the listed files themselves too. */
    lm_foreign_format foreign;    /* Foreign files count as bare. */
    int64_t vocab_size;           /* The ids of foreign files must be below this, unless it is 0. */
} lm_listing;

/* The description serves to compare tokenizers, and saves inflating the same one for each of many token files. */
typedef enum { LM_WHOLE_TOKENIZER, LM_TOKENIZER_DESCRIPTION } lm_tokenizer_detail;

/* This reads the index, or else the headers. The caller frees both results in any case. */
LM_CHECKED lm_status lm_listing_load(lm_listing *listing, lm_tokenizer_files *tokenizer, const char *path,
                                     lm_tokenizer_detail detail, lm_error *err);
void lm_listing_of_bare_file(lm_listing *listing, const char *path, lm_token_file file);
void lm_listing_free(lm_listing *listing);

/* This moves the bare files of `more` to the end of `listing`. */
void lm_listing_join(lm_listing *listing, lm_listing *more);

/* This gives the bare files that are shards of a dataset beside them the checksums and the source files in its
 * index. */
LM_CHECKED lm_status lm_listing_consult_datasets(lm_listing *listing, lm_error *err);

/* This returns the index that has the file's checksums, or NULL if there is none. */
const char *lm_listing_index_of(const lm_listing *listing, int64_t file);

/* This refuses a file other than the listed one. The caller closes `in` in any case. */
LM_CHECKED lm_status lm_listing_open(lm_input *in, const lm_listing *listing, int64_t file, lm_error *err);

/* This returns the bytes of a token in the widest of the files. */
int lm_listing_token_bytes(const lm_listing *listing);

/* This tells whether `path` names nothing itself, but matches files as a pattern. If so, the caller calls globfree. */
bool lm_match_pattern(glob_t *matches, const char *path);
