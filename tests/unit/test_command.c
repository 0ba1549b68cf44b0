#include "tests/support/testing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/command.h"
#include "common/base/json.h"
#include "common/base/memory.h"
#include "kernels/random.h"

typedef struct {
    int64_t max_tokens;
    double rate;
    bool shuffle;
    const char *path;
    int colour;
} sample;

static const char *const colours[] = {"red", "green", NULL};
static const lm_option table[] = {
    {LM_OPTION(sample, max_tokens, LM_OPT_COUNT), "10M", "a count", .min = 1},
    {LM_OPTION(sample, rate, LM_OPT_REAL), NULL, "a number", .max = 2},
    {LM_OPTION(sample, shuffle, LM_OPT_SWITCH), NULL, "a switch"},
    {LM_OPTION(sample, path, LM_OPT_TEXT), NULL, "a text"},
    {LM_OPTION(sample, colour, LM_OPT_CHOICE), "red", "a choice", .choices = colours},
    {"workers", LM_OPT_IGNORED, .help = "nothing", .value_name = "N"},
    {NULL},
};

static sample values;
static lm_command command;

static lm_status parse_words(char **words) {
    static const lm_option_alias aliases[] = {{"color", "colour"}, {NULL}};
    int count = 0;
    while (words[count])
        count++;
    lm_command_free(&command);
    command = (lm_command){
        .groups = {{"Sample", table, &values}}, .aliases = aliases, .takes_operands = true, .takes_config = true};
    return lm_command_parse(&command, count, words, &test_error);
}

#define parse(...) parse_words((char *[]){"program", __VA_ARGS__, NULL})

static void every_spelling_is_read(void **state) {
    (void)state;
    expect_ok(parse("--max-tokens=1.5B", "--color", "GREEN", "--shuffle", "in", "--workers", "8", "--", "--rate"));
    assert_int_equal(values.max_tokens, 1500000000);
    assert_int_equal(values.colour, 1);
    assert_true(values.shuffle && isnan(values.rate) && !values.path);
    assert_int_equal(command.operand_count, 2);
    assert_string_equal(command.operands[1], "--rate");

    expect_ok(parse("--shuffle", "False", "--rate", "3e-4", "--path", "-"));
    assert_true(!values.shuffle && values.rate == 3e-4 && values.max_tokens == 10000000);
    assert_true(lm_command_given(&command, "rate") && !lm_command_given(&command, "max_tokens"));

    static const struct {
        char *text;
        int64_t count;
    } counts[] = {{"10_000", 10000},
                  {"1e6", 1000000},
                  {"2.3k", 2300},
                  {"13.1B", 13100000000},
                  {"9223372036854775807", INT64_MAX}};
    for (int i = 0; i < LM_COUNT_OF(counts); i++) {
        expect_ok(parse("--max_tokens", counts[i].text));
        assert_int_equal(values.max_tokens, counts[i].count);
    }
}

static void mistakes_are_named(void **state) {
    (void)state;
    expect_refusal(parse("--max_token=3"), "unknown option --max_token; did you mean --max_tokens?");
    expect_refusal(parse("--shufle"), "--shuffle?");
    expect_refusal(parse("--rate"), "--rate needs a value");
    expect_refusal(parse("--path", "--shuffle"), "--path needs a value");
    expect_refusal(parse("--path", ""), "empty");
    expect_refusal(parse("--max_tokens", "-1"), "at least 1");
    expect_refusal(parse("--rate", "3"), "at most 2");
    expect_refusal(parse("--colour", "blue"), "red|green");
    expect_refusal(parse("--shuffle=maybe"), "true or false");
    char *not_counts[] = {"1.5", "1,000", "0x10", "K", "5MB", "nan", "inf", "1e30", "9223372036854775808"};
    for (int i = 0; i < LM_COUNT_OF(not_counts); i++)
        expect_refusal(parse("--max_tokens", not_counts[i]), "not a whole number");
    char *not_numbers[] = {"nan", "inf", "0,1", "1e999", "1e-3x"};
    for (int i = 0; i < LM_COUNT_OF(not_numbers); i++)
        expect_refusal(parse("--rate", not_numbers[i]), "not a number");
}

static void the_command_line_beats_the_config(void **state) {
    (void)state;
    lm_path config = scratch_text(
        "c.json", "\xef\xbb\xbf{\"max-tokens\": \"2K\",\r\n\"rate\": 1, \"shuffle\": true, \"path\": null}");
    expect_ok(parse("--shuffle", "0", "--config", config.text));
    assert_true(values.max_tokens == 2000 && values.rate == 1 && !values.shuffle && !values.path);

    config = scratch_file("utf16.json", "\xff\xfe{\0\"\0r\0a\0t\0e\0\"\0:\0002\0}\0", 22);
    expect_ok(parse("--config", config.text));
    expect_near(values.rate, 2, 0);

    expect_refusal(parse("--config", scratch_text("c.json", "{\"rat\": 1}").text), "c.json: unknown option rat");
    expect_refusal(parse("--config", scratch_text("c.json", "{\"rate\": [1]}").text), "a list");
    expect_refusal(parse("--config", scratch_text("c.json", "{\n\"rate\": 1,\n}").text), "line 3");
}

static void saved_values_read_back_exactly(void **state) {
    (void)state;
    for (uint64_t i = 0; i < 100; i++) {
        char *rate = lm_format("%.17g", ldexp((double)(lm_random_bits(1, i) >> 11), -53 - (int)i));
        char *count = lm_format("%lld", (long long)(lm_random_bits(2, i) >> (1 + i % 40)) + 1);
        expect_ok(parse("--rate", rate, "--max_tokens", count, "--path", "a \"b\"\\\n\xc3\xa9"));
        free(rate);
        free(count);
        sample first = values;
        json_t *saved = json_pack("{s:o}", "options", lm_command_json(&command, false));
        expect_ok(lm_json_save(scratch_path("saved.json").text, saved, &test_error));
        json_decref(saved);
        expect_ok(parse("--config", scratch_path("saved.json").text));
        assert_true(values.rate == first.rate && values.max_tokens == first.max_tokens);
        assert_string_equal(values.path, "a \"b\"\\\n\xc3\xa9");
    }
}

static void a_name_that_two_groups_declare_is_named(void **state) {
    (void)state;
    static const lm_option again[] = {{LM_OPTION(sample, rate, LM_OPT_REAL), NULL, "another"}, {NULL}};
    lm_command_free(&command);
    command = (lm_command){.groups = {{"Sample", table, &values}, {"Other", again, &values}}};
    assert_int_equal(lm_command_parse(&command, 1, (char *[]){"program"}, &test_error), LM_FAILED);
    assert_non_null(strstr(test_error.message, "--rate is declared for both \"Sample\" and \"Other\""));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spelling_is_read),
        cmocka_unit_test(mistakes_are_named),
        cmocka_unit_test(a_name_that_two_groups_declare_is_named),
        cmocka_unit_test(the_command_line_beats_the_config),
        cmocka_unit_test(saved_values_read_back_exactly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
