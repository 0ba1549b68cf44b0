/* Datasets, and the corpus over every kind of token data. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/data/loader.h"
#include "common/formats/dataset_writer.h"
#include "common/formats/token_index.h"
#include "kernels/counts.h"
#include "tests/support/testing.h"
#include "tests/support/token_data.h"

static void shards_have_the_exact_size_and_replace_older_ones(void **state) {
    (void)state;
    token_data data = token_data_make(20, 30, 0);
    int64_t sizes[] = {7, data.tokens - 1, 50, data.tokens, data.tokens + 1};
    for (int i = 0; i < LM_COUNT_OF(sizes); i++) {
        lm_path path = token_data_write_dataset(&data, "sized.h5", 2, sizes[i]);
        int64_t shards = 0;
        for (int64_t left = data.tokens; left > 0; left -= sizes[i])
            assert_int_equal(lm_file_bytes(lm_dataset_shard_path(path.text, shards++).text),
                             1024 + 2 * (left < sizes[i] ? left : sizes[i]));
        assert_int_equal(count_files_starting("sized"), shards + 1);
        expect_corpus_holds(path.text, &data);
    }
    token_data_free(&data);
}

static void a_damaged_dataset_is_named_at_opening(void **state) {
    (void)state;
    lm_corpus corpus;
    token_data data = token_data_make(50, 30, 0);
    lm_path path = token_data_write_dataset(&data, "hurt.h5", 2, 100);
    lm_path first = scratch_path("hurt-00000.bin"), second = scratch_path("hurt-00001.bin");
    assert_int_equal(truncate(second.text, 1100), 0);
    expect_refusal(lm_corpus_open(&corpus, path.text, &test_error), "hurt-00001.bin: truncated: 1100 bytes");
    assert_int_equal(rename(scratch_path("hurt-00002.bin").text, second.text), 0);
    expect_refusal(lm_corpus_open(&corpus, path.text, &test_error), "hurt-00001.bin: not the file that");
    assert_int_equal(unlink(first.text), 0);
    expect_refusal(lm_corpus_open(&corpus, path.text, &test_error), "hurt-00000.bin: missing");
    assert_int_equal(truncate(path.text, lm_file_bytes(path.text) - 1), 0);
    expect_refusal(lm_corpus_open(&corpus, path.text, &test_error), "cut short");
    token_data_free(&data);
}

static void damaged_offsets_are_refused_as_they_are_read(void **state) {
    (void)state;
    token_data data = token_data_make(50, 30, 0);
    lm_path index_path = lm_token_paths_of(token_data_write_file(&data, "offsets.bin", 2).text).index;
    lm_corpus corpus;
    expect_ok(lm_corpus_open(&corpus, index_path.text, &test_error));
    /* Without block checksums, as in version 1, the order of the offsets is what shows the damage. */
    corpus.listing.table.offsets[LM_TOKEN_OFFSETS].block_checksums_position = 0;
    const int64_t cases[][2] = {{0, 1}, {9, -5}, {9, data.starts[8]}, {9, INT64_MAX}, {50, data.tokens - 1}};
    for (int i = 0; i < LM_COUNT_OF(cases); i++) {
        int64_t entry = cases[i][0], document;
        int64_t at = corpus.listing.table.offsets[LM_TOKEN_OFFSETS].position + 8 * entry;
        overwrite_bytes(index_path.text, at, &cases[i][1], 8);
        expect_refusal(lm_corpus_find_document(&corpus, &document, 0, &test_error), "document_offsets[");
        overwrite_bytes(index_path.text, at, &data.starts[entry], 8);
    }
    lm_corpus_close(&corpus);
    token_data_free(&data);
}

static void flip_bit(const char *path, int64_t offset) {
    lm_input in;
    uint8_t byte;
    expect_ok(lm_input_open(&in, path, &test_error));
    expect_ok(lm_input_read(&in, &byte, offset, 1, &test_error));
    lm_input_close(&in);
    byte ^= 1;
    overwrite_bytes(path, offset, &byte, 1);
}

static void a_read_is_refused_if_and_only_if_it_touches_a_damaged_block(void **state) {
    (void)state;
    token_data data = token_data_make(3000, 60, 0);
    int32_t *ids = lm_alloc(data.tokens, sizeof *ids);
    for (int token_bytes = 2; token_bytes <= 4; token_bytes += 2) {
        lm_corpus corpus;
        int64_t shard_tokens = 20001, block_tokens = LM_BLOCK_BYTES / token_bytes;
        expect_ok(lm_corpus_open(&corpus, token_data_write_dataset(&data, "blocks.h5", token_bytes, shard_tokens).text,
                                 &test_error));
        for (int trial = 0; trial < 200; trial++) {
            int64_t token = trial == 0 ? data.tokens - 1 : draw(0, data.tokens - 1);
            int64_t shard = token / shard_tokens, inside = token % shard_tokens;
            int64_t first = token - inside % block_tokens;
            int64_t end = lm_min(lm_min(first + block_tokens, (shard + 1) * shard_tokens), data.tokens);
            const char *path = corpus.listing.files.items[shard].path;
            flip_bit(path, LM_TOKEN_HEADER_BYTES + inside * token_bytes);
            expect_refusal(lm_corpus_read(&corpus, ids, draw(first, end - 1), 1, &test_error), path);
            expect_refusal(lm_corpus_read(&corpus, ids, 0, data.tokens, &test_error), "does not match its checksum");
            expect_ok(lm_corpus_read(&corpus, ids, 0, first, &test_error));
            expect_ok(lm_corpus_read(&corpus, ids + end, end, data.tokens - end, &test_error));
            flip_bit(path, LM_TOKEN_HEADER_BYTES + inside * token_bytes);
            expect_ok(lm_corpus_read(&corpus, ids + first, first, end - first, &test_error));
            assert_memory_equal(ids, data.ids, (size_t)data.tokens * sizeof *ids);
        }
        int64_t value;
        for (int kind = 0; kind < LM_OFFSET_KINDS; kind++)
            flip_bit(corpus.path, corpus.listing.table.offsets[kind].position + (int64_t)sizeof value * 2000);
        expect_refusal(lm_corpus_document_starts(&corpus, &value, 2000, 1, &test_error), "does not match its checksum");
        expect_refusal(lm_corpus_text_bytes(&corpus, &value, 2000, &test_error), "does not match its checksum");
        expect_ok(lm_corpus_document_starts(&corpus, &value, 1000, 1, &test_error));
        lm_corpus_close(&corpus);
    }
    free(ids);
    token_data_free(&data);
}

static void every_token_is_found_in_its_document(void **state) {
    (void)state;
    /* One huge document among tiny ones defeats interpolation. */
    token_data data = token_data_make(30000, 3, 0);
    for (int64_t d = 29001; d <= data.documents; d++)
        data.starts[d] += 3000000;
    data.tokens += 3000000;
    free(data.ids);
    data.ids = lm_alloc(data.tokens, sizeof *data.ids);
    lm_corpus corpus;
    expect_ok(lm_corpus_open(&corpus, token_data_write_file(&data, "skewed.bin", 2).text, &test_error));
    for (int64_t i = 0; i < data.documents; i++) {
        int64_t wanted = i % 8 ? i : draw(0, data.documents - 1), first, last;
        expect_ok(lm_corpus_find_document(&corpus, &first, data.starts[wanted], &test_error));
        expect_ok(lm_corpus_find_document(&corpus, &last, data.starts[wanted + 1] - 1, &test_error));
        assert_true(first == wanted && last == wanted);
    }
    lm_corpus_close(&corpus);
    token_data_free(&data);
}

static void shards_may_outnumber_descriptors(void **state) {
    (void)state;
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){32, usual.rlim_max}), 0);
    token_data data = token_data_make(100, 10, 0);
    lm_path path = token_data_write_dataset(&data, "many.h5", 4, data.tokens / 80);
    expect_corpus_holds(path.text, &data);

    lm_corpus corpus;
    int32_t id = 9999;
    expect_ok(lm_corpus_open(&corpus, path.text, &test_error));
    overwrite_bytes(scratch_path("many-00070.bin").text, 1024, &id, sizeof id);
    expect_refusal(lm_corpus_read(&corpus, data.ids, 0, data.tokens, &test_error), "many-00070.bin: changed");
    lm_corpus_close(&corpus);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &usual), 0);
    token_data_free(&data);
}

static uint64_t hash_of(lm_path path) {
    lm_corpus corpus;
    expect_ok(lm_corpus_open(&corpus, path.text, &test_error));
    uint64_t hash = corpus.hash;
    lm_corpus_close(&corpus);
    return hash;
}

static void the_hash_follows_content_and_not_place(void **state) {
    (void)state;
    token_data data = token_data_make(2000, 30, 0);
    uint64_t original = hash_of(token_data_write_file(&data, "here.bin", 2));
    assert_true(hash_of(token_data_write_file(&data, "there.bin", 2)) == original);
    data.ids[data.tokens / 2]++;
    uint64_t edited = hash_of(token_data_write_file(&data, "there.bin", 2));
    data.starts[data.documents - 1] = data.tokens;
    data.documents--;
    assert_true(edited != original && hash_of(token_data_write_file(&data, "there.bin", 2)) != edited);
    assert_int_equal(unlink(scratch_path("here.h5").text) | unlink(scratch_path("there.h5").text), 0);
    assert_true(hash_of(scratch_path("here.bin")) != hash_of(scratch_path("there.bin")));
    token_data_free(&data);
}

/* Tokens mark - 1, mark and mark + 1 are 11, 12 and 13; mark is a multiple of 4. */
static void expect_marks(const char *path, lm_layout layout, const int64_t *marks, int count) {
    lm_corpus corpus;
    lm_loader loader;
    lm_loader_spec spec = {layout,        .max_length = 4,    .vocab_size = 14,
                           .capacity = 8, .max_sequences = 2, .world_size = 1};
    expect_ok(lm_corpus_open(&corpus, path, &test_error));
    expect_ok(lm_loader_open(&loader, &corpus, spec, &test_error));
    for (int i = 0; i < count; i++) {
        lm_global_batch global;
        lm_batch batch;
        expect_ok(lm_loader_select(&loader, &global, 1000 * loader.sequences + marks[i] / 4 - 1, 2, &test_error));
        expect_ok(lm_loader_read(&loader, &batch, 0, &test_error));
        assert_int_equal(batch.count, 8);
        assert_memory_equal(batch.tokens, ((int32_t[]){0, 0, 0, 11, 12, 13, 0, 0}), 8 * sizeof(int32_t));
    }
    lm_loader_close(&loader);
    lm_corpus_close(&corpus);
}

/* A dataset whose shards are all `shard`, which is two documents: all but 3 of its tokens, and those 3.
 * It is of version 1, so that its tokens need not be read for their checksums. */
static lm_path repeat_as_dataset(lm_path shard, int64_t copies) {
    lm_input in;
    lm_token_file file;
    expect_ok(lm_token_file_open(&in, &file, shard.text, &test_error));
    lm_input_close(&in);
    lm_path path = scratch_path("repeated.h5");
    lm_shard_list shards = {lm_alloc(copies, sizeof(lm_shard)), copies};
    lm_document_writer documents;
    expect_ok(lm_document_writer_open(&documents, path.text, &test_error));
    for (int64_t i = 0; i < copies; i++) {
        shards.items[i] = (lm_shard){lm_format("%s", lm_path_name(shard.text).text), file};
        documents.table.tokens += file.tokens - 4;
        expect_ok(lm_document_writer_add(&documents, 1, 13, 0, &test_error));
        expect_ok(lm_document_writer_add(&documents, 3, 0, 0, &test_error));
    }
    lm_h5 index;
    expect_ok(lm_h5_create(&index, path.text, (lm_h5_format){lm_dataset_format.name, 1}, &test_error));
    expect_ok(lm_dataset_index_put(&index, &shards, &(lm_block_writer){0}, &documents, &(lm_tokenizer_files){0},
                                   &test_error));
    expect_ok(lm_h5_publish(&index, &test_error));
    lm_h5_close(&index);
    lm_document_writer_close(&documents);
    lm_shard_list_free(&shards);
    return path;
}

static void positions_pass_2_to_the_31_and_32(void **state) {
    (void)state;
    const int64_t unit = INT64_C(1) << 29, marks[] = {unit, 2 * unit, 4 * unit, 8 * unit};
    lm_path wide = sparse_token_file("huge32.bin", 20240801, 0, 0, 1024 + 36 * unit);
    for (int i = 0; i < 4; i++)
        overwrite_bytes(wide.text, 1024 + 4 * (marks[i] - 1), (int32_t[]){11, 12, 13}, 12);
    expect_marks(wide.text, LM_LAYOUT_STREAM, marks, 4);

    lm_path narrow = sparse_token_file("huge16.bin", 20240520, 1, (int32_t)(3 * unit), 1024 + 6 * unit);
    for (int i = 0; i < 2; i++)
        overwrite_bytes(narrow.text, 1024 + 2 * (marks[i] - 1), (uint16_t[]){11, 12, 13}, 6);
    expect_marks(narrow.text, LM_LAYOUT_STREAM, marks, 2);
    lm_path dataset = repeat_as_dataset(narrow, 120);
    expect_marks(dataset.text, LM_LAYOUT_PACK, marks, 4);
    expect_marks(dataset.text, LM_LAYOUT_PACK, (int64_t[]){359 * unit}, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shards_have_the_exact_size_and_replace_older_ones),
        cmocka_unit_test(a_damaged_dataset_is_named_at_opening),
        cmocka_unit_test(damaged_offsets_are_refused_as_they_are_read),
        cmocka_unit_test(a_read_is_refused_if_and_only_if_it_touches_a_damaged_block),
        cmocka_unit_test(every_token_is_found_in_its_document),
        cmocka_unit_test(shards_may_outnumber_descriptors),
        cmocka_unit_test(the_hash_follows_content_and_not_place),
        cmocka_unit_test(positions_pass_2_to_the_31_and_32),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
