#include "tests/support/token_data.h"

#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/formats/dataset_writer.h"
#include "common/formats/token_writer.h"
#include "kernels/random.h"
#include "tests/support/testing.h"

static const lm_tokenizer_files no_tokenizer;

int64_t draw(int64_t low, int64_t high) {
    static uint64_t counter;
    return low + (int64_t)(lm_random_bits(2024, counter++) % (uint64_t)(high - low + 1));
}

token_data token_data_make(int64_t documents, int64_t max_length, int32_t first_id) {
    token_data data = {.documents = documents, .starts = lm_alloc(documents + 1, sizeof(int64_t))};
    for (int64_t d = 0; d < documents; d++)
        data.starts[d + 1] = data.tokens += draw(1, draw(1, max_length));
    data.ids = lm_alloc(data.tokens, sizeof *data.ids);
    for (int32_t p = 0; p < data.tokens; p++)
        data.ids[p] = first_id + p;
    return data;
}

void token_data_free(token_data *data) {
    free(data->starts);
    free(data->ids);
}

lm_path token_data_write_file(const token_data *data, const char *name, int token_bytes) {
    lm_path path = scratch_path(name);
    lm_token_writer *writer;
    expect_ok(lm_token_writer_open(&writer, path.text, token_bytes, &no_tokenizer, &test_error));
    for (const int64_t *start = data->starts; start < data->starts + data->documents; start++) {
        int64_t count = start[1] - start[0];
        expect_ok(lm_token_writer_add(writer, data->ids + *start, count, 3 * (count - 1), &test_error));
    }
    expect_ok(lm_token_writer_publish(writer, NULL, &test_error));
    lm_token_writer_close(writer);
    return path;
}

lm_path token_data_write_dataset(const token_data *data, const char *name, int token_bytes, int64_t shard_tokens) {
    lm_path path = scratch_path(name);
    lm_dataset_writer *writer;
    expect_ok(lm_dataset_writer_open(&writer, path.text, shard_tokens, token_bytes, &no_tokenizer, &test_error));
    char *stored = lm_alloc(data->tokens, (size_t)token_bytes);
    lm_convert_tokens(stored, token_bytes, data->ids, sizeof *data->ids, data->tokens);
    for (int64_t d = 0; d < data->documents; d++) {
        int64_t first = data->starts[d], count = data->starts[d + 1] - first;
        expect_ok(lm_dataset_writer_add(writer, stored + first * token_bytes, count, &test_error));
        expect_ok(lm_dataset_writer_end_document(writer, 3 * (count - 1), &test_error));
    }
    free(stored);
    expect_ok(lm_dataset_writer_finish(writer, &(lm_source_files){0}, &test_error));
    expect_ok(lm_dataset_writer_publish(writer, &test_error));
    lm_dataset_writer_close(writer);
    return path;
}

lm_path sparse_token_file(const char *name, int32_t magic, int32_t version, int32_t count, int64_t bytes) {
    int32_t header[256] = {magic, version, count};
    lm_path path = scratch_file(name, header, sizeof header);
    assert_int_equal(truncate(path.text, bytes), 0);
    return path;
}

void overwrite_bytes(const char *path, int64_t offset, const void *data, int64_t bytes) {
    int descriptor = open(path, O_WRONLY);
    assert_int_equal(pwrite(descriptor, data, (size_t)bytes, offset), bytes);
    close(descriptor);
}

void expect_corpus_holds(const char *path, const token_data *data) {
    lm_corpus corpus;
    expect_ok(lm_corpus_open(&corpus, path, &test_error));
    assert_int_equal(corpus.tokens, data->tokens);
    assert_int_equal(corpus.documents, data->documents);
    assert_int_equal(corpus.text_bytes, 3 * (data->tokens - data->documents));
    int32_t *ids = lm_alloc(data->tokens, sizeof *ids);
    int64_t *starts = lm_alloc(data->documents + 1, sizeof *starts);
    expect_ok(lm_corpus_read(&corpus, ids, 0, data->tokens, &test_error));
    expect_ok(lm_corpus_document_starts(&corpus, starts, 0, data->documents + 1, &test_error));
    assert_memory_equal(ids, data->ids, (size_t)data->tokens * sizeof *ids);
    assert_memory_equal(starts, data->starts, (size_t)(data->documents + 1) * sizeof *starts);
    free(ids);
    free(starts);
    lm_corpus_close(&corpus);
}

int64_t count_files_starting(const char *prefix) {
    glob_t found = {0};
    glob(lm_path_of("%s*", scratch_path(prefix).text).text, 0, NULL, &found);
    int64_t count = (int64_t)found.gl_pathc;
    globfree(&found);
    return count;
}
