#include <math.h>

#include "common/base/memory.h"
#include "common/generation/sampler.h"
#include "kernels/random.h"
#include "tests/support/testing.h"

enum { MOST = 40, DRAWS = 4000 };

static int32_t sample(lm_sampling sampling, const float *logits, int count, double uniform) {
    lm_candidate candidates[MOST];
    return lm_sample(&sampling, logits, count, uniform, candidates);
}

static bool ranks_before(const float *logits, int a, int b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
}

/* By the definitions: a token stays if fewer than k rank before it, and if those have less than p of what top-k left.
 */
static void probabilities(double *out, lm_sampling sampling, const float *logits, int count) {
    double weights[MOST], total = 0, kept = 0;
    for (int i = 0; i < count; i++) {
        int before = 0;
        for (int j = 0; j < count; j++)
            before += ranks_before(logits, j, i);
        total += weights[i] =
            sampling.top_k == 0 || before < sampling.top_k ? exp(logits[i] / sampling.temperature) : 0;
    }
    for (int i = 0; i < count; i++) {
        double before = 0;
        for (int j = 0; j < count; j++)
            before += ranks_before(logits, j, i) ? weights[j] : 0;
        kept += out[i] = before < sampling.top_p * total ? weights[i] : 0;
    }
    for (int i = 0; i < count; i++)
        out[i] /= kept;
}

/* Evenly spaced draws give each token its share to within one draw. Logits are coarse, so that some are equal. */
static void tokens_come_with_their_probabilities(void **state) {
    (void)state;
    for (uint64_t key = 0; key < 60; key++) {
        int count = 1 + (int)(lm_uniform(key, MOST) * MOST), seen[MOST] = {0};
        float logits[MOST];
        for (int i = 0; i < count; i++)
            logits[i] = roundf(12 * lm_uniform(key, i)) / 2 - 3;
        lm_sampling sampling = {.temperature = 0.3 + 2 * lm_uniform(key, MOST + 1),
                                .top_k = key % 2 ? 1 + (int)(lm_uniform(key, MOST + 2) * 30) : 0,
                                .top_p = key % 3 ? lm_uniform(key, MOST + 3) : 1};
        for (int draw = 0; draw < DRAWS; draw++)
            seen[sample(sampling, logits, count, (draw + 0.5) / DRAWS)]++;
        double wanted[MOST];
        probabilities(wanted, sampling, logits, count);
        for (int i = 0; i < count; i++)
            expect_near(seen[i], wanted[i] * DRAWS, wanted[i] > 0 ? 1.01 : 0);
    }
}

static void the_edges_are_greedy(void **state) {
    (void)state;
    const float logits[] = {-INFINITY, 3e38f, 1, 3e38f, -3e38f};
    const lm_sampling greedy[] = {{.temperature = NAN, .top_p = 1},
                                  {.temperature = 0, .top_k = 3, .top_p = 0.5},
                                  {.temperature = 1, .top_k = 1, .top_p = 1},
                                  {.temperature = 1, .top_p = 0}};
    for (int i = 0; i < LM_COUNT_OF(greedy); i++)
        assert_int_equal(sample(greedy[i], logits, 5, 0.99), 1);
    assert_int_equal(sample((lm_sampling){.temperature = 1e-300, .top_p = 1}, logits, 5, 1 - 0x1p-53), 3);
    assert_int_equal(sample((lm_sampling){.temperature = 1e6, .top_p = 1}, logits, 5, 0), 1);
    assert_int_equal(sample((lm_sampling){.temperature = NAN, .top_k = 2, .top_p = 1}, logits, 5, 0.25), 3);
}

static void logits_that_are_not_finite_give_no_token(void **state) {
    (void)state;
    const float bad[][2] = {{1, NAN}, {NAN, 1}, {1, INFINITY}, {-INFINITY, -INFINITY}};
    for (int i = 0; i < 2 * LM_COUNT_OF(bad); i++)
        assert_int_equal(sample((lm_sampling){.temperature = i % 2, .top_p = 1}, bad[i / 2], 2, 0.5), -1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_come_with_their_probabilities),
        cmocka_unit_test(the_edges_are_greedy),
        cmocka_unit_test(logits_that_are_not_finite_give_no_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
