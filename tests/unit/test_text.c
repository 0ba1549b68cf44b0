#include <stdlib.h>

#include "common/text/components.h"
#include "common/text/tokenizer.h"
#include "common/text/trie.h"
#include "common/text/unicode/utf8.h"
#include "kernels/random.h"
#include "tests/support/testing.h"

static int draw(int limit) {
    static uint64_t counter;
    return (int)(lm_random_bits(2, counter++) % (uint64_t)limit);
}

#define SPAN(literal) ((lm_span){(const uint8_t *)(literal), sizeof(literal) - 1})

static lm_span random_bytes(uint8_t *out, int most, lm_span alphabet) {
    int bytes = 1 + draw(most);
    for (int i = 0; i < bytes; i++)
        out[i] = alphabet.data[draw((int)alphabet.bytes)];
    return (lm_span){out, bytes};
}

static void the_trie_agrees_with_a_linear_search(void **state) {
    (void)state;
    enum { KEYS = 3000, LONGEST = 7 };
    static uint8_t texts[KEYS][LONGEST];
    static lm_trie_key keys[KEYS];
    lm_span alphabet = SPAN("\0\1ab\x80\xff");
    for (int i = 0; i < KEYS; i++)
        keys[i] = (lm_trie_key){random_bytes(texts[i], LONGEST, alphabet), i};
    lm_trie trie;
    assert_true(lm_trie_build(&trie, keys, KEYS));
    for (int round = 0; round < 2000; round++) {
        uint8_t bytes[LONGEST + 1];
        lm_span query = random_bytes(bytes, sizeof bytes, round % 2 ? alphabet : SPAN("ab?"));
        lm_trie_key wanted = {.value = -1};
        for (const lm_trie_key *key = keys; key < keys + KEYS; key++) {
            if (key->text.bytes > query.bytes || memcmp(key->text.data, bytes, (size_t)key->text.bytes) != 0) continue;
            if (key->text.bytes > wanted.text.bytes ||
                (key->text.bytes == wanted.text.bytes && key->value > wanted.value))
                wanted = *key;
        }
        int64_t matched;
        assert_int_equal(lm_trie_longest(&trie, query, &matched), wanted.value);
        assert_int_equal(matched, wanted.text.bytes);
    }
    lm_trie_free(&trie);
}

static void a_trie_of_too_many_nodes_is_refused(void **state) {
    (void)state;
    enum { KEY_BYTES = 1024, KEYS = LM_MAX_TRIE_NODES / KEY_BYTES + 64 };
    uint8_t *text = lm_alloc(KEYS + KEY_BYTES, 1);
    lm_trie_key *keys = lm_alloc(KEYS, sizeof *keys);
    for (int i = 0; i < KEYS + KEY_BYTES; i++)
        text[i] = (uint8_t)draw(256);
    for (int i = 0; i < KEYS; i++)
        keys[i] = (lm_trie_key){{text + i, KEY_BYTES}, i};
    lm_trie trie;
    assert_false(lm_trie_build(&trie, keys, KEYS));
    lm_trie_free(&trie);
    free(keys);
    free(text);
}

enum { UNK, END, MARK, A, B, AA, MARK_B, NUL };
static const char UNIGRAM[] =
    "{\"added_tokens\": [{\"id\": 1, \"content\": \"</s>\"}],"
    " \"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [{\"type\": \"WhitespaceSplit\"},"
    "                    {\"type\": \"Metaspace\", \"replacement\": \"_\", \"add_prefix_space\": true}]},"
    " \"model\": {\"type\": \"Unigram\", \"unk_id\": 0, \"vocab\": [[\"<unk>\", 0], [\"</s>\", 0], [\"_\", -1],"
    "            [\"a\", -2], [\"b\", -2], [\"aa\", -3], [\"_b\", -2.5], [\"\\u0000\", -4]]}}";

typedef struct {
    lm_tokenizer *tokenizer;
    lm_encoder *encoder;
    lm_ids ids;
} fixture;

static int open_unigram(void **state) {
    fixture *f = *state = lm_alloc(1, sizeof *f);
    lm_tokenizer_files files;
    expect_ok(lm_tokenizer_files_load(&files, scratch_text("tokenizer.json", UNIGRAM).text, NULL, &test_error));
    expect_ok(lm_tokenizer_load(&f->tokenizer, &files, "tokenizer.json", &test_error));
    lm_tokenizer_files_free(&files);
    f->encoder = lm_encoder_new(f->tokenizer, LM_SPECIALS_PARSED);
    return 0;
}

static int close_unigram(void **state) {
    fixture *f = *state;
    lm_encoder_free(f->encoder);
    lm_tokenizer_free(f->tokenizer);
    free(f->ids.data);
    free(f);
    return 0;
}

static const lm_ids *encode(fixture *f, lm_span text) {
    f->ids.count = 0;
    expect_ok(lm_encode(&f->ids, f->encoder, text, &test_error));
    return &f->ids;
}

static void expect_ids(const lm_ids *got, const int32_t *wanted, size_t bytes) {
    assert_int_equal((size_t)got->count * sizeof *wanted, bytes);
    assert_memory_equal(got->data, wanted, bytes);
}

#define EXPECT_IDS(got, ...) expect_ids(got, (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__}))

static void unigram_on_known_cases(void **state) {
    assert_int_equal(encode(*state, SPAN(" \n\xc2\xa0"))->count, 0);
    EXPECT_IDS(encode(*state, SPAN("aaa")), MARK, A, AA); /* a tie: the last piece that starts earliest */
    EXPECT_IDS(encode(*state, SPAN("b\xe3\x80\x80_b_b")), MARK_B, MARK_B, MARK_B);
    EXPECT_IDS(encode(*state, SPAN("?\xc3\xa9?a?")), MARK, UNK, A, UNK);
    EXPECT_IDS(encode(*state, SPAN("a a\0 a\0b")), MARK, A, MARK, A, NUL, MARK, A, NUL, B);
    EXPECT_IDS(encode(*state, SPAN("a</s>b</s")), MARK, A, END, MARK_B, UNK);
}

/* Ids that spell the word again cannot be another word's. */
static void cached_ids_belong_to_their_word(void **state) {
    const lm_span pieces[] = {[MARK] = SPAN(""), [A] = SPAN("a"),      [B] = SPAN("b"),
                              [AA] = SPAN("aa"), [MARK_B] = SPAN("b"), [NUL] = SPAN("\0")};
    for (int round = 0; round < 300000; round++) {
        uint8_t bytes[60];
        lm_span word = random_bytes(bytes, round % 8 ? 18 : sizeof bytes, SPAN("aaab\0"));
        const lm_ids *ids = encode(*state, word);
        int64_t at = 0;
        for (int64_t i = 0; i < ids->count; i++) {
            assert_in_range(ids->data[i], MARK, NUL);
            lm_span piece = pieces[ids->data[i]];
            assert_true(at + piece.bytes <= word.bytes);
            assert_memory_equal(bytes + at, piece.data, (size_t)piece.bytes);
            at += piece.bytes;
        }
        assert_int_equal(at, word.bytes);
    }
}

static void a_word_of_ten_megabytes(void **state) {
    enum { BYTES = 10 * 1000 * 1000 };
    uint8_t *word = memset(lm_alloc(BYTES, 1), 'a', BYTES);
    const lm_ids *ids = encode(*state, (lm_span){word, BYTES});
    int64_t pairs = 0;
    for (int64_t i = 0; i < ids->count; i++)
        pairs += ids->data[i] == AA;
    assert_int_equal(pairs, BYTES / 2);
    assert_int_equal(ids->count, 1 + pairs);
    free(word);
}

enum { UNITS = 1024 };

typedef struct {
    uint32_t trie_bytes, units[UNITS];
    char replacements[8]; /* makes the size a multiple of 3, so base64 needs no padding */
} small_map;

/* U+00AA (c2 aa) becomes "a", and a tab becomes U+00E9. */
static small_map make_map(void) {
    small_map map = {.trie_bytes = sizeof map.units, .replacements = "a\0\xc3\xa9"};
    const uint32_t key_ends = 1u << 8, value = 1u << 31;
    map.units[0] = 256u << 10;
    map.units[256 ^ 0xc2] = 0xc2 | (256u ^ 0xc2 ^ 512) << 10;
    map.units[512 ^ 0xaa] = 0xaa | key_ends | (512u ^ 0xaa ^ 768) << 10;
    map.units[768] = value | 0;
    map.units[256 ^ '\t'] = '\t' | key_ends | (256u ^ '\t' ^ 769) << 10;
    map.units[769] = value | 2;
    return map;
}

static lm_status normalize(lm_text *out, const small_map *map, size_t map_bytes, lm_span text) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    char base64[sizeof *map / 3 * 4 + 1] = {0};
    for (size_t i = 0; i < map_bytes / 3 * 4; i++) {
        const uint8_t *group = (const uint8_t *)map + i / 4 * 3;
        base64[i] = digits[(group[0] << 16 | group[1] << 8 | group[2]) >> (18 - i % 4 * 6) & 63];
    }
    json_t *json = json_pack("{ss}", "precompiled_charsmap", base64);
    void *state = NULL;
    lm_status status = lm_precompiled.kind.load(&state, json, &test_error);
    out->bytes = 0;
    if (!status) lm_precompiled.apply(out, NULL, state, text);
    lm_precompiled.kind.release(state);
    json_decref(json);
    return status;
}

static void expect_normalized(size_t map_bytes, lm_span text, lm_span wanted) {
    small_map map = make_map();
    lm_text out = {0};
    expect_ok(normalize(&out, &map, map_bytes, text));
    assert_int_equal(out.bytes, wanted.bytes);
    assert_memory_equal(out.data, wanted.data, (size_t)wanted.bytes);
    free(out.data);
}

static void the_character_map_works_on_clusters(void **state) {
    (void)state;
    size_t whole = sizeof(small_map);
    expect_normalized(whole, SPAN("plain text\t\xc2\xaa\0!"), SPAN("plain text\xc3\xa9\x61\0!"));
    expect_normalized(whole, SPAN("\xc2\xaa\xcc\x80"), SPAN("a")); /* the accent is lost, as in Hugging Face */
    expect_normalized(whole, SPAN("\xc2\xaa\xcc\x80\xcc\x80"), SPAN("a\xcc\x80\xcc\x80"));
    expect_normalized(0, SPAN("\xc2\xaa"), SPAN("\xc2\xaa"));
}

static void a_damaged_character_map_is_refused_or_harmless(void **state) {
    (void)state;
    static const int used_units[] = {0, 256 ^ 0xc2, 512 ^ 0xaa, 768, 256 ^ '\t', 769};
    lm_text out = {0};
    int refused = 0, rounds = 3000;
    for (int round = 0; round < rounds; round++) {
        small_map map = make_map();
        map.units[used_units[draw(LM_COUNT_OF(used_units))]] ^= 1u << draw(32);
        if (draw(8) == 0) map.trie_bytes ^= 1u << draw(32);
        if (draw(8) == 0) map.replacements[draw(sizeof map.replacements)] = (char)draw(256);
        size_t bytes = draw(8) ? sizeof map : (size_t)draw(sizeof map);
        lm_status status = normalize(&out, &map, bytes, SPAN("x\t\xc2\xaa\xcc\x80\xc2\xab\xc2\xaa"));
        if (status) expect_refusal(status, "precompiled_charsmap is damaged");
        refused += status != LM_OK;
        for (int64_t at = 0; at < out.bytes; at += lm_utf8_length(out.data[at]))
            assert_true(lm_utf8_check(out.data + at, out.data + out.bytes) > 0);
    }
    assert_in_range(refused, rounds / 10, rounds - rounds / 10);
    free(out.data);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_trie_agrees_with_a_linear_search),
        cmocka_unit_test(a_trie_of_too_many_nodes_is_refused),
        cmocka_unit_test_setup_teardown(unigram_on_known_cases, open_unigram, close_unigram),
        cmocka_unit_test_setup_teardown(cached_ids_belong_to_their_word, open_unigram, close_unigram),
        cmocka_unit_test_setup_teardown(a_word_of_ten_megabytes, open_unigram, close_unigram),
        cmocka_unit_test(the_character_map_works_on_clusters),
        cmocka_unit_test(a_damaged_character_map_is_refused_or_harmless),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
