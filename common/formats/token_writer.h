/* A token writer makes NAME.bin and its index NAME.h5. Several threads may call these functions for different files, as
 * long as no other code calls HDF5 meanwhile. */
#pragma once

#include "common/formats/token_index.h"

typedef struct lm_token_writer lm_token_writer;

/* token_bytes is 2 or 4. The tokenizer must outlive the writer. *writer is NULL after a failure. */
LM_CHECKED lm_status lm_token_writer_open(lm_token_writer **writer, const char *bin_path, int token_bytes,
                                          const lm_tokenizer_files *tokenizer, lm_error *err);

/* This buffers one whole document, with its end token. text_bytes is the length of its UTF-8 text. */
LM_CHECKED lm_status lm_token_writer_add(lm_token_writer *writer, const int32_t *ids, int64_t count, int64_t text_bytes,
                                         lm_error *err);

/* This gives both files their names. The index records `origin`, unless that is NULL. */
LM_CHECKED lm_status lm_token_writer_publish(lm_token_writer *writer, const lm_token_origin *origin, lm_error *err);

/* This leaves nothing on disk unless it was published. It accepts NULL. */
void lm_token_writer_close(lm_token_writer *writer);

/* This reads what an earlier writer recorded. It refuses an index that is missing or damaged, or has no origin. */
LM_CHECKED lm_status lm_token_writer_recall(lm_token_index *index, lm_token_origin *origin, const char *bin_path,
                                            lm_error *err);

/* This tells whether `name` is that of a temporary file of a writer, whose .bin's name and process are then given. */
bool lm_is_token_temporary(lm_path *bin_name, int *process, const char *name);
