/* NAME.h5 is the index beside a token file NAME.bin. docs/formats.md lists its contents. */
#pragma once

#include "common/formats/document_table.h"
#include "common/formats/token_file.h"
#include "common/formats/tokenizer_files.h"

extern const lm_h5_format lm_token_index_format;

typedef struct {
    lm_path bin, index;
} lm_token_paths;

/* This returns the paths of the .bin and of the index, given either one. */
lm_token_paths lm_token_paths_of(const char *path);

typedef struct {
    lm_token_file file;
    lm_document_table table;
} lm_token_index;

/* This reads the index without its tokenizer. lm_token_file_open_listed tells whether a .bin belongs to the index. */
LM_CHECKED lm_status lm_token_index_get(lm_token_index *index, lm_h5 *h5, lm_error *err);

/* This fills a file that was created with lm_token_index_format. */
LM_CHECKED lm_status lm_token_index_put(lm_h5 *h5, const lm_token_output *tokens, lm_document_writer *documents,
                                        const lm_tokenizer_files *tokenizer, lm_error *err);

/* The origin tells a rerun what the tokens were made from. It holds no time, so equal runs give equal bytes. An index
 * need not have one. */
typedef struct {
    int64_t input_bytes;
    uint64_t input_checksum; /* This is the XXH3 of the stored file, or a sum over a table's rows. */
    uint64_t settings;       /* This is a hash of the tokenizer and of the options that shape the result. */
    int64_t replaced, skipped_records, skipped_bytes, cut_short;
    lm_path input_path; /* It leads from the index's folder to the input, or is "-" for a pipe. Version 1 has none. */
} lm_token_origin;

LM_CHECKED lm_status lm_token_origin_put(lm_h5 *h5, const lm_token_origin *origin, lm_error *err);
LM_CHECKED lm_status lm_token_origin_get(lm_token_origin *origin, lm_h5 *h5, lm_error *err);
