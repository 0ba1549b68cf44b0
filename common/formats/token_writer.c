#include "common/formats/token_writer.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

enum { WRITEBACK_BYTES = 1 << 20 };

static pthread_mutex_t hdf5_lock = PTHREAD_MUTEX_INITIALIZER;

struct lm_token_writer {
    lm_token_paths paths;
    const lm_tokenizer_files *tokenizer;
    lm_token_output tokens;
    lm_block_writer blocks;
    lm_document_writer documents;
    int64_t written_back;
};

lm_status lm_token_writer_open(lm_token_writer **writer, const char *bin_path, int token_bytes,
                               const lm_tokenizer_files *tokenizer, lm_error *err) {
    lm_token_writer *made = lm_alloc(1, sizeof *made);
    made->paths = lm_token_paths_of(bin_path);
    made->tokenizer = tokenizer;
    lm_block_writer_open(&made->blocks, made->paths.index.text);
    lm_status status = lm_token_output_open(&made->tokens, made->paths.bin.text, token_bytes, &made->blocks, err);
    if (!status) status = lm_document_writer_open(&made->documents, made->paths.index.text, err);
    if (status) lm_token_writer_close(made);
    *writer = status ? NULL : made;
    return status;
}

/* The disk then works while the threads do. Else the final sync would write all, and all threads would wait for it. */
static void start_writeback(lm_token_writer *writer) {
    const lm_output *output = &writer->tokens.output;
    if (output->bytes - writer->written_back < WRITEBACK_BYTES) return;
    int64_t end = output->bytes - output->bytes % WRITEBACK_BYTES;
    sync_file_range(output->descriptor, writer->written_back, end - writer->written_back, SYNC_FILE_RANGE_WRITE);
    writer->written_back = end;
}

lm_status lm_token_writer_add(lm_token_writer *writer, const int32_t *ids, int64_t count, int64_t text_bytes,
                              lm_error *err) {
    LM_TRY(lm_token_output_add(&writer->tokens, ids, count, err));
    start_writeback(writer);
    return lm_document_writer_add(&writer->documents, count, lm_highest_token(ids, sizeof *ids, count), text_bytes,
                                  err);
}

static lm_status write_index(lm_h5 *index, lm_token_writer *writer, const lm_token_origin *origin, lm_error *err) {
    LM_TRY(lm_h5_create(index, writer->paths.index.text, lm_token_index_format, err));
    if (origin) LM_TRY(lm_token_origin_put(index, origin, err));
    LM_TRY(lm_token_index_put(index, &writer->tokens, &writer->documents, writer->tokenizer, err));
    return lm_h5_finish(index, err);
}

lm_status lm_token_writer_publish(lm_token_writer *writer, const lm_token_origin *origin, lm_error *err) {
    /* The .bin arrives last, since without its index it would pass for a bare file. */
    const char *paths[] = {writer->paths.index.text, writer->paths.bin.text};
    LM_TRY(lm_token_output_finish(&writer->tokens, err));
    lm_h5 index;
    pthread_mutex_lock(&hdf5_lock);
    lm_status status = write_index(&index, writer, origin, err);
    if (status) lm_h5_close(&index);
    pthread_mutex_unlock(&hdf5_lock);
    if (!status) status = lm_sync_path(index.temporary, err);
    if (!status) status = lm_file_set_publish(paths, LM_COUNT_OF(paths), err);
    lm_h5_close(&index);
    return status;
}

void lm_token_writer_close(lm_token_writer *writer) {
    if (!writer) return;
    lm_token_output_close(&writer->tokens);
    lm_block_writer_close(&writer->blocks);
    lm_document_writer_close(&writer->documents);
    free(writer);
}

lm_status lm_token_writer_recall(lm_token_index *index, lm_token_origin *origin, const char *bin_path, lm_error *err) {
    lm_h5 h5;
    pthread_mutex_lock(&hdf5_lock);
    lm_status status = lm_h5_open(&h5, lm_token_paths_of(bin_path).index.text, lm_token_index_format, err);
    if (!status) status = lm_token_origin_get(origin, &h5, err);
    if (!status) status = lm_token_index_get(index, &h5, err);
    if (!status) status = lm_h5_check_arrays(&h5, err);
    lm_h5_close(&h5);
    pthread_mutex_unlock(&hdf5_lock);
    return status;
}

bool lm_is_token_temporary(lm_path *bin_name, int *process, const char *name) {
    static const char *const endings[] = {
        ".bin.partial",  ".h5.partial", ".h5.offsets.partial", ".h5.blocks.partial", ".h5.offsets.blocks.partial",
        ".bin.replaced", ".h5.replaced"};
    const char *dash = strrchr(name, '-');
    if (!dash || !dash[1] || dash[1 + strspn(dash + 1, "0123456789")] != '\0') return false;
    *process = (int)strtol(dash + 1, NULL, 10);
    lm_path stem = lm_path_of("%.*s", (int)(dash - name), name);
    for (int i = 0; i < LM_COUNT_OF(endings); i++) {
        if (!lm_ends_with(stem.text, endings[i])) continue;
        *bin_name = lm_path_of("%.*s.bin", (int)(strlen(stem.text) - strlen(endings[i])), name);
        return true;
    }
    return false;
}
