/* A dataset writer makes DIR/NAME.h5 and its shards, DIR/NAME-00000.bin and on. */
#pragma once

#include "common/formats/dataset_handover.h"

typedef struct lm_dataset_writer lm_dataset_writer;

/* Every shard but the last gets exactly shard_tokens; the caller keeps their number within LM_MAX_SHARDS.
 * The tokenizer must outlive the writer. *writer is NULL after a failure. */
LM_CHECKED lm_status lm_dataset_writer_open(lm_dataset_writer **writer, const char *index_path, int64_t shard_tokens,
                                            int token_bytes, const lm_tokenizer_files *tokenizer, lm_error *err);

/* This adds the next tokens of a document, in the writer's width. A document may come in pieces, and may span
 * shards. */
LM_CHECKED lm_status lm_dataset_writer_add(lm_dataset_writer *writer, const void *tokens, int64_t count, lm_error *err);
LM_CHECKED lm_status lm_dataset_writer_end_document(lm_dataset_writer *writer, int64_t text_bytes, lm_error *err);

/* This completes and syncs every file, under temporary names. The dataset needs at least one document. The call refuses
 * if a file that may not be replaced has come into the way meanwhile. */
LM_CHECKED lm_status lm_dataset_writer_finish(lm_dataset_writer *writer, const lm_source_files *source_files,
                                              lm_error *err);

/* This replaces an older dataset of this name by the finished one, as dataset_handover.h describes. */
LM_CHECKED lm_status lm_dataset_writer_publish(lm_dataset_writer *writer, lm_error *err);

/* This leaves nothing on disk unless it was published. It accepts NULL. */
void lm_dataset_writer_close(lm_dataset_writer *writer);
