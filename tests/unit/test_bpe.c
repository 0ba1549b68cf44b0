/* The fast ways to words and merges, against the plain ones. */
#include <pthread.h>
#include <stdlib.h>

#include "common/text/models/merges.h"
#include "common/text/pre_tokenizers/words.h"
#include "common/text/word_patterns.h"
#include "kernels/random.h"
#include "tests/support/testing.h"

static int draw(int limit) {
    static uint64_t counter;
    return (int)(lm_random_bits(5, counter++) % (uint64_t)limit);
}

static const char *const PATTERNS[LM_WORD_PATTERNS] = {LM_GPT2_PATTERN, LM_LLAMA3_PATTERN("{1,3}"),
                                                       LM_LLAMA3_PATTERN("")};

/* Counts the pieces that are not the matches of `search`. */
typedef struct {
    lm_piece_sink sink;
    lm_search search;
    lm_span text;
    int64_t wrong;
} checker;

static void check_pieces(lm_piece_sink *sink) {
    checker *self = (checker *)sink;
    for (int i = 0; i < sink->count; i++)
        self->wrong += !lm_search_next(&self->search) || sink->pieces[i].data != self->text.data + self->search.start ||
                       sink->pieces[i].bytes != self->search.end - self->search.start;
    sink->count = 0;
}

static int64_t wrong_words(lm_span text, const lm_pattern *pattern, lm_word_pattern written_out) {
    checker self = {{check_pieces}, .text = text};
    lm_search_begin(&self.search, pattern, text);
    lm_put_words(&self.sink, text, written_out);
    check_pieces(&self.sink);
    self.wrong += lm_search_next(&self.search) || self.search.gave_up;
    lm_search_free(&self.search);
    return self.wrong;
}

static lm_pattern *compile(lm_word_pattern which) {
    lm_pattern *pattern;
    expect_ok(lm_pattern_compile(&pattern, lm_span_of(PATTERNS[which]), true, &test_error));
    return pattern;
}

/* The text ends early, so the slack holds what could be taken for more of it. */
static void written_out_patterns_agree_with_pcre2(void **state) {
    (void)state;
    static const char *const fragments[] = {"a",
                                            "Zz",
                                            "word",
                                            " ",
                                            " ",
                                            " ",
                                            ".",
                                            "@[`{",
                                            "\n",
                                            "12",
                                            "\t",
                                            "\r",
                                            "\v",
                                            "\x1f",
                                            "'",
                                            "'s",
                                            "'LL",
                                            "'re",
                                            "\xc5\xbf",
                                            "\xc2\xa0",
                                            "\xc2\xb2",
                                            "\xe2\x80\x99",
                                            "\xf0\x9d\x90\x80"};
    for (lm_word_pattern which = 0; which < LM_WORD_PATTERNS; which++) {
        lm_pattern *pattern = compile(which);
        for (int round = 0; round < 4000; round++) {
            lm_text text = {0};
            int kinds = 1 + draw(LM_COUNT_OF(fragments)), count = 1 + draw(120);
            int64_t bytes = 0;
            for (int i = 0; i < count + LM_TEXT_SLACK; i++) {
                lm_text_append_span(&text, lm_span_of(fragments[draw(kinds)]));
                if (i < count) bytes = text.bytes;
            }
            if (wrong_words((lm_span){text.data, bytes}, pattern, which)) fail_msg("'%.*s'", (int)bytes, text.data);
            free(text.data);
        }
        lm_pattern_free(pattern);
    }
}

typedef struct {
    lm_pattern *pattern;
    int64_t wrong;
} long_runs;

static void *split_long_runs(void *argument) {
    enum { BYTES = 1000 * 1000 };
    long_runs *job = argument;
    uint8_t *text = lm_alloc(BYTES + LM_TEXT_SLACK, 1);
    for (const char *unit = "a \n0^"; *unit; unit++)
        job->wrong += wrong_words((lm_span){memset(text, *unit, BYTES - 1), BYTES}, job->pattern, LM_LLAMA3_WORDS);
    free(text);
    return NULL;
}

static void runs_of_a_million_need_little_stack(void **state) {
    (void)state;
    long_runs job = {compile(LM_LLAMA3_WORDS)};
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    assert_int_equal(pthread_attr_setstacksize(&attributes, 256 << 10), 0);
    assert_int_equal(pthread_create(&thread, &attributes, split_long_runs, &job), 0);
    pthread_join(thread, NULL);
    pthread_attr_destroy(&attributes);
    assert_int_equal(job.wrong, 0);
    lm_pattern_free(job.pattern);
}

enum { LETTERS = 3, MERGES = 40, TOKENS = LETTERS + MERGES, NO_MERGE = MERGES };

/* The token that rank r makes is LETTERS + made_by[r]. */
typedef struct {
    int ranks[TOKENS][TOKENS], made_by[MERGES];
} plain_merges;

/* In any order of ranks, and with pairs that come twice. */
static void draw_merges(lm_merges *merges, plain_merges *plain) {
    for (int pair = 0; pair < TOKENS * TOKENS; pair++)
        plain->ranks[pair / TOKENS][pair % TOKENS] = NO_MERGE;
    lm_merges_reserve(merges, MERGES);
    for (int rank = 0; rank < MERGES; rank++) {
        int made = plain->made_by[rank] = draw(2) ? rank : draw(8);
        int left = draw(LETTERS + made / 2), right = draw(LETTERS + made / 2);
        plain->ranks[left][right] = rank;
        lm_merges_add(merges, left, right, LETTERS + made);
    }
}

static int merge_plainly(int32_t *ids, int count, const plain_merges *plain) {
    for (;; count--) {
        int best = NO_MERGE, at = 0;
        for (int i = 0; i + 1 < count; i++)
            if (plain->ranks[ids[i]][ids[i + 1]] < best) best = plain->ranks[ids[at = i]][ids[i + 1]];
        if (best == NO_MERGE) return count;
        ids[at] = LETTERS + plain->made_by[best];
        memmove(ids + at + 1, ids + at + 2, (size_t)(count - at - 2) * sizeof *ids);
    }
}

static void free_scratch(lm_model_scratch *scratch) {
    for (int i = 0; i < LM_COUNT_OF(scratch->arrays); i++)
        free(scratch->arrays[i].items);
}

static void windows_give_what_one_pass_over_the_word_gives(void **state) {
    (void)state;
    enum { LONGEST = 2500 };
    lm_model_scratch scratch = {0};
    for (int round = 0; round < 200; round++) {
        lm_merges merges = {0};
        plain_merges plain;
        draw_merges(&merges, &plain);
        int32_t symbols[LONGEST];
        int count = 1 + draw(round % 2 ? 20 : LONGEST), letters = 1 + draw(LETTERS);
        for (int i = 0; i < count; i++)
            symbols[i] = draw(letters);
        lm_ids ids = {0};
        lm_merge(&ids, &scratch, &merges, symbols, count);
        assert_int_equal(ids.count, merge_plainly(symbols, count, &plain));
        assert_memory_equal(ids.data, symbols, (size_t)ids.count * sizeof *symbols);
        free(ids.data);
        lm_merges_free(&merges);
    }
    free_scratch(&scratch);
}

/* Token n is 2^n letters. */
static void a_word_of_ten_million_symbols(void **state) {
    (void)state;
    enum { COUNT = 10 * 1000 * 1000 + 5, DOUBLINGS = 7 };
    lm_merges merges = {0};
    lm_merges_reserve(&merges, DOUBLINGS);
    for (int32_t id = 0; id < DOUBLINGS; id++)
        lm_merges_add(&merges, id, id, id + 1);
    int32_t *symbols = lm_alloc(COUNT, sizeof *symbols);
    lm_model_scratch scratch = {0};
    lm_ids ids = {0};
    lm_merge(&ids, &scratch, &merges, symbols, COUNT);
    assert_int_equal(ids.count, (COUNT >> DOUBLINGS) + 2);
    for (int64_t i = 0; i < ids.count; i++)
        assert_int_equal(ids.data[i], i < ids.count - 2 ? DOUBLINGS : 2 * (ids.count - 1 - i));
    free(ids.data);
    free(symbols);
    free_scratch(&scratch);
    lm_merges_free(&merges);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(written_out_patterns_agree_with_pcre2),
        cmocka_unit_test(runs_of_a_million_need_little_stack),
        cmocka_unit_test(windows_give_what_one_pass_over_the_word_gives),
        cmocka_unit_test(a_word_of_ten_million_symbols),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
