#include <stdbool.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/data/permutation.h"
#include "tests/support/testing.h"

static void it_is_a_bijection_at_every_size(void **state) {
    (void)state;
    for (int64_t count = 1; count < 70000; count += count < 300 ? 1 : count / 3) {
        bool *taken = lm_alloc(count, sizeof *taken);
        for (int64_t i = 0; i < count; i++) {
            int64_t image = lm_permute(i, count, (uint64_t)count);
            assert_in_range(image, 0, count - 1);
            assert_false(taken[image]);
            assert_int_equal(lm_unpermute(image, count, (uint64_t)count), i);
            taken[image] = true;
        }
        free(taken);
    }
}

/* Pearson's statistic for the first two images has 19 degrees of freedom, and passes 51 once in 10,000 times. */
static void short_lists_are_shuffled_evenly(void **state) {
    (void)state;
    enum { COUNT = 5, KEYS = 20000, EXPECTED = KEYS / (COUNT * (COUNT - 1)) };
    int seen[COUNT][COUNT] = {0};
    for (uint64_t key = 0; key < KEYS; key++)
        seen[lm_permute(0, COUNT, key)][lm_permute(1, COUNT, key)]++;
    double statistic = 0;
    for (int a = 0; a < COUNT; a++)
        for (int b = 0; b < COUNT; b++)
            if (a != b) statistic += (double)(seen[a][b] - EXPECTED) * (seen[a][b] - EXPECTED) / EXPECTED;
    assert_true(statistic < 51);
}

/* Saved runs depend on these values. */
static void a_key_keeps_its_meaning(void **state) {
    (void)state;
    const int64_t of_ten[] = {1, 4, 0, 9, 7, 3, 8, 5, 2, 6}, of_c4[] = {103721577, 55335153, 97546988};
    for (int i = 0; i < LM_COUNT_OF(of_ten); i++)
        assert_int_equal(lm_permute(i, 10, 42), of_ten[i]);
    for (int i = 0; i < LM_COUNT_OF(of_c4); i++)
        assert_int_equal(lm_permute(i, 365000000, 42), of_c4[i]);
    assert_int_equal(lm_permute(INT64_C(1) << 40, INT64_MAX, 7), 363113521879549142);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_is_a_bijection_at_every_size),
        cmocka_unit_test(short_lists_are_shuffled_evenly),
        cmocka_unit_test(a_key_keeps_its_meaning),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
