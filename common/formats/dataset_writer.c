#include "common/formats/dataset_writer.h"

#include <assert.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "kernels/counts.h"

struct lm_dataset_writer {
    lm_path path, staging;
    int64_t shard_tokens;
    int token_bytes;
    const lm_tokenizer_files *tokenizer;
    lm_document_writer documents;
    lm_block_writer blocks;
    struct {
        int64_t tokens;
        uint32_t highest_id;
    } document;            /* This document is under way. */
    lm_token_output shard; /* This shard is under way. */
    lm_shard_list shards;  /* These shards are finished. */
    int64_t shard_capacity;
    lm_h5 index;
};

static lm_status start_shard(lm_dataset_writer *writer, lm_error *err) {
    assert(writer->shards.count < LM_MAX_SHARDS);
    lm_path name = lm_dataset_shard_path(lm_path_name(writer->path.text).text, writer->shards.count);
    lm_path path = lm_path_join(writer->staging.text, name.text);
    return lm_token_output_open(&writer->shard, path.text, writer->token_bytes, &writer->blocks, err);
}

static lm_status finish_shard(lm_dataset_writer *writer, lm_error *err) {
    lm_shard_list *shards = &writer->shards;
    lm_token_output *shard = &writer->shard;
    LM_TRY(lm_token_output_finish(shard, err));
    LM_TRY(lm_output_publish(&shard->output, err));
    shards->items = lm_grow(shards->items, &writer->shard_capacity, shards->count + 1, sizeof *shards->items);
    shards->items[shards->count++] = (lm_shard){lm_format("%s", lm_path_name(shard->output.path).text), shard->file};
    lm_token_output_close(shard);
    return LM_OK;
}

lm_status lm_dataset_writer_open(lm_dataset_writer **writer, const char *index_path, int64_t shard_tokens,
                                 int token_bytes, const lm_tokenizer_files *tokenizer, lm_error *err) {
    assert(shard_tokens > 0);
    lm_dataset_writer *made = lm_alloc(1, sizeof *made);
    *made = (lm_dataset_writer){lm_path_of("%s", index_path), lm_dataset_staging_folder(index_path), shard_tokens,
                                token_bytes, tokenizer};
    lm_path spool = lm_path_join(made->staging.text, lm_path_name(index_path).text);
    lm_block_writer_open(&made->blocks, spool.text);
    lm_status status = lm_make_folders(made->staging.text, err);
    if (!status) status = start_shard(made, err);
    if (!status) status = lm_document_writer_open(&made->documents, spool.text, err);
    if (status) lm_dataset_writer_close(made);
    *writer = status ? NULL : made;
    return status;
}

lm_status lm_dataset_writer_add(lm_dataset_writer *writer, const void *tokens, int64_t count, lm_error *err) {
    for (int64_t done = 0, length; done < count; done += length) {
        if (writer->shard.file.tokens == writer->shard_tokens) {
            LM_TRY(finish_shard(writer, err));
            LM_TRY(start_shard(writer, err));
        }
        length = lm_min(count - done, writer->shard_tokens - writer->shard.file.tokens);
        const char *piece = (const char *)tokens + done * writer->token_bytes;
        LM_TRY(lm_token_output_add_stored(&writer->shard, piece, length, err));
    }
    uint32_t highest = lm_highest_token(tokens, writer->token_bytes, count);
    writer->document.highest_id = lm_max(writer->document.highest_id, highest);
    writer->document.tokens += count;
    return LM_OK;
}

lm_status lm_dataset_writer_end_document(lm_dataset_writer *writer, int64_t text_bytes, lm_error *err) {
    int64_t tokens = writer->document.tokens, highest_id = writer->document.highest_id;
    writer->document.tokens = writer->document.highest_id = 0;
    return lm_document_writer_add(&writer->documents, tokens, highest_id, text_bytes, err);
}

lm_status lm_dataset_writer_finish(lm_dataset_writer *writer, const lm_source_files *source_files, lm_error *err) {
    assert(writer->documents.table.documents > 0 && writer->document.tokens == 0);
    LM_TRY(finish_shard(writer, err));
    LM_TRY(lm_h5_create(&writer->index, writer->path.text, lm_dataset_format, err));
    LM_TRY(lm_source_files_put(source_files, &writer->index, err));
    LM_TRY(lm_dataset_index_put(&writer->index, &writer->shards, &writer->blocks, &writer->documents, writer->tokenizer,
                                err));
    lm_document_writer_close(&writer->documents);
    LM_TRY(lm_h5_finish(&writer->index, err));
    LM_TRY(lm_sync_path(writer->index.temporary, err));
    return lm_dataset_check_replaceable(writer->path.text, writer->shards.count, err);
}

lm_status lm_dataset_writer_publish(lm_dataset_writer *writer, lm_error *err) {
    assert(writer->index.temporary);
    return lm_dataset_hand_over(writer->path.text, &writer->shards, err);
}

void lm_dataset_writer_close(lm_dataset_writer *writer) {
    if (!writer) return;
    lm_h5_close(&writer->index);
    lm_token_output_close(&writer->shard);
    lm_document_writer_close(&writer->documents);
    lm_block_writer_close(&writer->blocks);
    lm_remove_tree(writer->staging.text);
    lm_shard_list_free(&writer->shards);
    free(writer);
}
