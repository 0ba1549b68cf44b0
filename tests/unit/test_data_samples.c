/* Files written by each version of each format. They must stay readable: never regenerate them. */
#include <string.h>

#include "common/data/loader.h"
#include "tests/support/testing.h"

enum { TOKENS = 41, DOCUMENTS = 4, END = 256 };

static const char TOKEN_SAMPLE[] = LM_SOURCE_DIR "/tests/samples/tokens-v1/notes.bin";
enum { VERSIONS = 2 };

/* A newline in `text` stands for the end token. */
static void expect_ids(const int32_t *ids, int64_t count, const char *text) {
    assert_int_equal(count, strlen(text));
    for (int64_t i = 0; i < count; i++)
        assert_int_equal(ids[i], text[i] == '\n' ? END : (unsigned char)text[i]);
}

static void expect_sample(const char *path, const char *text, const int64_t *wanted_starts, uint64_t hash) {
    lm_corpus corpus;
    int32_t ids[TOKENS];
    int64_t starts[DOCUMENTS + 1];
    expect_ok(lm_corpus_open(&corpus, path, &test_error));
    assert_true(corpus.tokens == TOKENS && corpus.documents == DOCUMENTS && corpus.text_bytes == 37);
    assert_true(corpus.highest_id == END && corpus.highest_id_document == 0);
    assert_int_equal(corpus.hash, hash);
    assert_int_equal(corpus.tokenizer.vocab_size, 257);
    assert_int_equal(corpus.tokenizer.special[LM_TOKEN_EOS].id, END);
    assert_non_null(strstr(corpus.tokenizer.json, "ByteLevel"));
    expect_ok(lm_corpus_read(&corpus, ids, 0, TOKENS, &test_error));
    expect_ok(lm_corpus_document_starts(&corpus, starts, 0, DOCUMENTS + 1, &test_error));
    expect_ids(ids, TOKENS, text);
    assert_memory_equal(starts, wanted_starts, sizeof starts);
    lm_corpus_close(&corpus);
}

/* A stopped run resumes only on data with the same hash, so the hash must not depend on the version. */
static void every_version_of_the_token_file_opens_with_one_hash(void **state) {
    (void)state;
    for (int version = 1; version <= VERSIONS; version++)
        expect_sample(lm_path_of("%s/tests/samples/tokens-v%d/notes.bin", LM_SOURCE_DIR, version).text,
                      "Rain fell.\nTea?\n\nThe café shut at noon.\n", (int64_t[]){0, 11, 16, 17, 41},
                      0x3776679fa46e7dcbu);
}

static void every_version_of_the_dataset_opens_with_one_hash(void **state) {
    (void)state;
    for (int version = 1; version <= VERSIONS; version++)
        expect_sample(lm_path_of("%s/tests/samples/dataset-v%d/train.h5", LM_SOURCE_DIR, version).text,
                      "Rain fell.\nThe café shut at noon.\nTea?\n\n", (int64_t[]){0, 11, 35, 40, 41},
                      0x52675033e250f183u);
}

static void a_seed_keeps_its_order_of_rows(void **state) {
    (void)state;
    lm_corpus corpus;
    lm_loader loader;
    lm_global_batch global;
    lm_batch batch;
    lm_loader_spec spec = {LM_LAYOUT_PAD,  4, true, 42, .vocab_size = 257, .capacity = 32, .max_sequences = 8,
                           .world_size = 1};
    expect_ok(lm_corpus_open(&corpus, TOKEN_SAMPLE, &test_error));
    expect_ok(lm_loader_open(&loader, &corpus, spec, &test_error));
    expect_ok(lm_loader_select(&loader, &global, 0, 8, &test_error));
    expect_ok(lm_loader_read(&loader, &batch, 0, &test_error));
    expect_ids(batch.tokens, batch.count, "TheTeaRaiTeaTheRai");
    expect_ids(batch.targets, batch.count, "he\nea\nai\nea\nhe\nai\n");
    lm_loader_close(&loader);
    lm_corpus_close(&corpus);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_version_of_the_token_file_opens_with_one_hash),
        cmocka_unit_test(every_version_of_the_dataset_opens_with_one_hash),
        cmocka_unit_test(a_seed_keeps_its_order_of_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
