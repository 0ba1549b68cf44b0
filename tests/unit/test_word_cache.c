#include <pthread.h>
#include <stdlib.h>

#include "common/text/word_cache.h"
#include "tests/support/testing.h"

enum { RIVALS = 5, THREADS = 4, ROUNDS = 1000 * 1000 };

/* Words that share one line, so that they replace one another all the time. */
typedef struct {
    lm_word_cache *cache;
    uint8_t words[RIVALS][LM_SHORT_WORD_BYTES + LM_TEXT_SLACK];
    _Atomic int64_t hits, wrong, started;
} contest;

static lm_span word_of(const contest *c, int rival) {
    return (lm_span){c->words[rival], LM_SHORT_WORD_BYTES};
}

static void find_rivals(contest *c) {
    lm_word_slot *line = lm_word_line(c->cache, lm_word_key_of(word_of(c, 0)));
    uint32_t number = 0;
    for (int rival = 1; rival < RIVALS; rival++) {
        do {
            number++;
            memcpy(c->words[rival], &number, sizeof number);
            memcpy(c->words[rival] + 8, &number, sizeof number);
        } while (lm_word_line(c->cache, lm_word_key_of(word_of(c, rival))) != line);
    }
}

/* Rival r has r ids. */
static void *get_and_put(void *argument) {
    contest *c = argument;
    int64_t hits = 0, wrong = 0;
    for (int64_t round = c->started++; round < ROUNDS; round++) {
        int rival = (int)(round % RIVALS);
        int32_t got[LM_SHORT_WORD_IDS], ids[LM_SHORT_WORD_IDS];
        for (int i = 0; i < LM_SHORT_WORD_IDS; i++)
            ids[i] = LM_MAX_TOKENS - 1 - 10 * rival - i;
        lm_word_key key = lm_word_key_of(word_of(c, rival));
        int count = lm_word_cache_get(got, lm_word_line(c->cache, key), key);
        if (count < 0)
            wrong += !lm_word_cache_put(c->cache, word_of(c, rival), ids, rival);
        else
            wrong += count != rival || memcmp(got, ids, (size_t)count * sizeof *ids) != 0;
        hits += count >= 0;
    }
    c->hits += hits;
    c->wrong += wrong;
    return NULL;
}

static void threads_never_see_half_a_word(void **state) {
    (void)state;
    void *memory;
    contest c = {lm_word_cache_new(&memory)};
    find_rivals(&c);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, get_and_put, &c), 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(c.wrong, 0);
    assert_true(c.hits > 0);
    free(memory);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(threads_never_see_half_a_word)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
