/* What the golden runs do not reach: LORO's schedule, shifts and edge settings. Values are worked from the formulas. */
#include "tests/support/testing.h"

#include <math.h>
#include <string.h>

#include "common/base/command.h"
#include "common/base/memory.h"
#include "kernels/random.h"
#include "train/step/schedule.h"

/* N = 100, w = 20 and a floor of 0.1, unless `words` say otherwise. */
static lm_schedule schedule_of(const char *words) {
    lm_path line = lm_path_of("- --num_training_steps 100 --warmup_steps 20 --scheduler %s", words);
    char *argv[32], *rest;
    int argc = 0;
    for (char *word = strtok_r(line.text, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        argv[argc++] = word;
    lm_schedule schedule = {0};
    lm_command command = {.groups = {{"", lm_schedule_option_table, &schedule}}};
    expect_ok(lm_command_parse(&command, argc, argv, &test_error));
    lm_command_free(&command);
    return schedule;
}

static double c(double progress) {
    return 0.1 + 0.45 * (1 + cos(M_PI * progress));
}

static void factors_follow_the_formulas(void **state) {
    (void)state;
    const double peak = (1 + cos(M_PI / 4)) / 2;
    const struct {
        const char *words;
        int64_t s;
        double factor;
    } points[] = {
        {"cosine_loro --loro_period 30", 0, 0.1},
        {"cosine_loro --loro_period 30", 10, 0.1 + (peak - 0.1) / 2},
        {"cosine_loro --loro_period 30", 20, c(-0.25)},
        {"cosine_loro --loro_period 30", 40, 1},
        {"cosine_loro --loro_period 30", 50, 1e-6},
        {"cosine_loro --cycle_length 30", 52, 1e-6 + 0.4 * (c(0.125) - 1e-6)},
        {"cosine_loro --loro_period 30", 55, c(15.0 / 80)},
        {"cosine_loro --loro_period 8", 17, 1e-6 + 0.2 * (0.1 + (peak - 0.1) * 0.8 - 1e-6)},
        {"cosine_loro --loro_period 30 --lr_adjust_steps 0", 20, 1},
        {"cosine_restarts --cycle_length 50 --restart_warmup_steps 10 --adjust_step 5", 20, c(5.0 / 80)},
        {"cosine_restarts --cycle_length 50 --restart_warmup_steps 10 --adjust_step 5", 51, 0.6 * c(0.5)},
        {"cosine_quick_recovery --cycle_length 50 --recovery_steps 1", 50, c(31.0 / 80)},
        {"cosine_quick_recovery --cycle_length 0", 5, 0.25},
        {"cosine --cycle_length 30", 60, c(0.5)},
        {"cosine --cycle_length 65000", 60, c(0.5)},
        {"cosine --warmup_steps 0", 0, 1},
        {"cosine --warmup_steps 1000", 99, 0.099},
        {"constant", 0, 0},
        {"constant", 19, 0.95},
        {"constant", 20, 1},
        {"constant --cooldown 50 --cycle_length 50", 99, 1},
        {"wsd", 99, 1},
        {"wsd --cooldown 200", 70, 1 - 0.9 * 0.25},
        {"linear --min_lr_ratio 0.5", 99, 1.0 / 80},
    };
    for (int i = 0; i < LM_COUNT_OF(points); i++) {
        lm_schedule schedule = schedule_of(points[i].words);
        expect_ok(lm_schedule_check(&schedule, &test_error));
        expect_near(lm_schedule_factor(&schedule, points[i].s), points[i].factor, 1e-14);
    }
}

static void any_accepted_setting_stays_between_0_and_1(void **state) {
    (void)state;
    int accepted = 0;
    for (uint64_t i = 0; i < 2000; i++) {
        lm_schedule s = schedule_of("cosine");
        int64_t *fields[] = {&s.num_training_steps, &s.warmup_steps,   &s.cycle_length, &s.restart_warmup_steps,
                             &s.adjust_step,        &s.recovery_steps, &s.cooldown,     &s.loro_period};
        for (int f = 0; f < LM_COUNT_OF(fields); f++)
            *fields[f] = (int64_t)(lm_random_bits(i, f) % 9);
        s.num_training_steps++;
        s.scheduler = (int)(i % 9);
        if (lm_schedule_check(&s, &test_error)) continue;
        accepted++;
        for (int64_t step = 0; step < s.num_training_steps; step++)
            expect_near(lm_schedule_factor(&s, step), 0.5, 0.5 + 1e-15);
    }
    assert_true(accepted > 1500);
}

static void impossible_settings_are_refused(void **state) {
    (void)state;
    lm_schedule schedule = schedule_of("cosine_restarts --cycle_length 25 --adjust_step 6");
    expect_refusal(lm_schedule_check(&schedule, &test_error), "more than the cycle of 25");
    schedule = schedule_of("cosine_loro");
    expect_refusal(lm_schedule_check(&schedule, &test_error), "--loro_period");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(factors_follow_the_formulas),
        cmocka_unit_test(any_accepted_setting_stays_between_0_and_1),
        cmocka_unit_test(impossible_settings_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
