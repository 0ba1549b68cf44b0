/* The .bin format, its index, and how both are published. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/output.h"
#include "common/formats/token_index.h"
#include "common/formats/token_writer.h"
#include "tests/support/testing.h"
#include "tests/support/token_data.h"

static void expect_header(const char *path, int32_t magic, int32_t version, int32_t count) {
    int32_t found[256], wanted[256] = {magic, version, count};
    lm_input in;
    expect_ok(lm_input_open(&in, path, &test_error));
    expect_ok(lm_input_read(&in, found, 0, sizeof found, &test_error));
    assert_memory_equal(found, wanted, sizeof found);
    lm_input_close(&in);
}

static void both_widths_read_back(void **state) {
    (void)state;
    token_data data = token_data_make(20000, 60, 0); /* more than the writers buffer */
    assert_true(data.tokens > 1 << 18);
    lm_path wide = token_data_write_file(&data, "wide.bin", 4);
    expect_header(wide.text, 20240801, 7, (int32_t)data.tokens);
    expect_corpus_holds(wide.text, &data);

    for (int64_t p = 0; p < data.tokens; p++)
        data.ids[p] &= 0xffff;
    lm_path narrow = token_data_write_file(&data, "narrow.bin", 2);
    expect_header(narrow.text, 20240520, 1, (int32_t)data.tokens);
    expect_corpus_holds(scratch_path("narrow.h5").text, &data);
    assert_int_equal(count_files_starting("narrow"), 2);

    lm_corpus corpus;
    expect_ok(lm_corpus_open(&corpus, narrow.text, &test_error));
    assert_int_equal(corpus.highest_id, 65535);
    assert_in_range(65535, data.starts[corpus.highest_id_document], data.starts[corpus.highest_id_document + 1] - 1);
    lm_corpus_close(&corpus);
    token_data_free(&data);
}

static void an_id_never_wraps_in_16_bits(void **state) {
    (void)state;
    lm_token_writer *writer;
    lm_tokenizer_files none = {0};
    expect_ok(lm_token_writer_open(&writer, scratch_path("wrap.bin").text, 2, &none, &test_error));
    expect_refusal(lm_token_writer_add(writer, (int32_t[]){65535, 65536}, 2, 0, &test_error), "id 65536");
    lm_token_writer_close(writer);
    assert_int_equal(count_files_starting("wrap"), 0);
}

static void a_count_beyond_the_header_takes_the_uncounted_form(void **state) {
    (void)state;
    token_data data = token_data_make(1500, 60, 0);
    int32_t *ids = lm_alloc(data.tokens, sizeof *ids);
    for (int token_bytes = 2; token_bytes <= 4; token_bytes += 2) {
        lm_token_output out;
        lm_block_writer blocks;
        lm_block_writer_open(&blocks, scratch_path("long.h5").text);
        expect_ok(lm_token_output_open(&out, scratch_path("long.bin").text, token_bytes, &blocks, &test_error));
        out.max_counted = data.tokens - 1;
        expect_ok(lm_token_output_add(&out, data.ids, data.tokens - 1, &test_error));
        assert_int_equal(out.file.token_bytes, token_bytes);
        expect_ok(lm_token_output_add(&out, data.ids + data.tokens - 1, 1, &test_error));
        expect_ok(lm_token_output_finish(&out, &test_error));
        expect_header(out.output.temporary, 20240801, 0, 0);

        lm_input in;
        expect_ok(lm_token_file_open_listed(&in, out.output.temporary, &out.file, "the writer", &test_error));
        expect_ok(lm_token_file_verify(&in, &out.file, &test_error));
        assert_int_equal(blocks.pending_count, lm_token_file_blocks(&out.file));
        expect_ok(lm_token_file_read(ids, &in, &out.file, NULL, 0, data.tokens, &test_error));
        assert_memory_equal(ids, data.ids, (size_t)data.tokens * sizeof *ids);
        lm_input_close(&in);
        lm_token_output_close(&out);
        lm_block_writer_close(&blocks);
    }
    free(ids);
    token_data_free(&data);
}

static void bad_headers_and_sizes_are_refused_with_both_values(void **state) {
    (void)state;
    static const struct {
        int32_t magic, version, count;
        int64_t bytes;
        const char *saying;
    } cases[] = {
        {20240521, 1, 10, 1044, "magic 20240521, but a token file has 20240520 or 20240801"},
        {20240520, 2, 10, 1044, "version 2, but magic 20240520 has version 1"},
        {20240520, 0, 0, 1044, "version 0"},
        {20240801, 0, 10, 1064, "version 0, but magic 20240801 has version 7"},
        {20240520, 1, -1, 1044, "count is -1"},
        {20240520, 1, 10, 1043, "truncated: 1043 bytes, but its 10 tokens make 1044"},
        {20240801, 7, 10, 1068, "trailing bytes: 1068 bytes, but its 10 tokens make 1064"},
        {20240801, 7, 0, 1028, "trailing bytes"},
        {20240801, 0, 0, 1030, "truncated: 1030 bytes, but its 2 tokens make 1032"},
        {20240520, 1, 10, 1023, "truncated: 1023 bytes, but the header takes 1024"},
        {20240520, 1, 10, 0, "truncated: 0 bytes"},
    };
    for (int i = 0; i < LM_COUNT_OF(cases); i++) {
        lm_corpus corpus;
        lm_path path = sparse_token_file("bad.bin", cases[i].magic, cases[i].version, cases[i].count, cases[i].bytes);
        expect_refusal(lm_corpus_open(&corpus, path.text, &test_error), cases[i].saying);
    }
}

static void an_index_of_another_file_is_noticed(void **state) {
    (void)state;
    lm_corpus corpus;
    token_data data = token_data_make(500, 40, 0);
    lm_path mine = token_data_write_file(&data, "mine.bin", 2);
    data.ids[data.tokens - 1]++;
    assert_int_equal(rename(token_data_write_file(&data, "other.bin", 2).text, mine.text), 0);
    expect_refusal(lm_corpus_open(&corpus, mine.text, &test_error), "not the file that");
    expect_refusal(lm_corpus_open(&corpus, scratch_path("other.h5").text, &test_error), "other.bin: missing");

    data.documents--;
    assert_int_equal(rename(token_data_write_file(&data, "other.bin", 2).text, mine.text), 0);
    expect_refusal(lm_corpus_open(&corpus, mine.text, &test_error), "tokens of 2 bytes, but");
    token_data_free(&data);
}

static void expect_text(const char *path, const char *wanted) {
    char *text;
    int64_t bytes;
    expect_ok(lm_read_text(&text, &bytes, path, 100, &test_error));
    assert_string_equal(text, wanted);
    free(text);
}

static void a_set_of_files_is_replaced_whole_or_not_at_all(void **state) {
    (void)state;
    lm_path names[] = {scratch_path("set-new"), scratch_text("set-old", "old"), scratch_text("set-last", "old")};
    const char *paths[] = {names[0].text, names[1].text, names[2].text};
    for (int missing = 0; missing <= 3; missing++) {
        for (int i = 0; i < 3; i++)
            if (i != missing) expect_ok(lm_write_file(lm_temporary_path(paths[i]).text, "new", 3, &test_error));
        bool whole = missing == 3;
        assert_int_equal(lm_file_set_publish(paths, 3, &test_error) == LM_OK, whole);
        for (int i = 0; i < 3; i++)
            unlink(lm_temporary_path(paths[i]).text);
        assert_int_equal(count_files_starting("set-"), whole ? 3 : 2);
        expect_text(paths[1], whole ? "new" : "old");
        expect_text(paths[2], whole ? "new" : "old");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(both_widths_read_back),
        cmocka_unit_test(an_id_never_wraps_in_16_bits),
        cmocka_unit_test(a_count_beyond_the_header_takes_the_uncounted_form),
        cmocka_unit_test(bad_headers_and_sizes_are_refused_with_both_values),
        cmocka_unit_test(an_index_of_another_file_is_noticed),
        cmocka_unit_test(a_set_of_files_is_replaced_whole_or_not_at_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
