#include <stdlib.h>

#include "common/base/memory.h"
#include "common/formats/stored_tokens.h"
#include "tests/support/testing.h"

static void expect_found(int token_bytes, int64_t count, int64_t place, uint32_t id) {
    uint32_t *ids = lm_alloc(count, sizeof *ids), *back = lm_alloc(count, sizeof *back);
    void *stored = lm_alloc(count, (size_t)token_bytes);
    for (int64_t i = 0; i < count; i++)
        ids[i] = i == place ? id : 1 + (uint32_t)i;
    lm_convert_tokens(stored, token_bytes, ids, 4, count);
    lm_convert_tokens(back, 4, stored, token_bytes, count);
    assert_memory_equal(back, ids, (size_t)count * sizeof *ids);
    assert_int_equal(lm_highest_token(stored, token_bytes, count), id);
    assert_int_equal(lm_find_token(stored, token_bytes, count, id), place);
    assert_int_equal(lm_find_token(stored, token_bytes, count, id ^ 0x20000), count);
    free(ids);
    free(back);
    free(stored);
}

static void a_token_is_seen_at_every_place_of_every_length(void **state) {
    (void)state;
    for (int64_t count = 1; count < 100; count++) {
        for (int64_t place = 0; place < count; place++) {
            expect_found(2, count, place, UINT16_MAX);
            expect_found(4, count, place, place % 2 ? 65536 : UINT32_MAX);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_token_is_seen_at_every_place_of_every_length)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
