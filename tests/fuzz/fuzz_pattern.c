/* A tokenizer's pattern. The input is a byte that counts the pattern, the pattern, and a text to search. */
#include "common/text/patterns/pattern.h"
#include "tests/fuzz/fuzzing.h"

static void check_matches(const lm_pattern *pattern, lm_span text) {
    lm_search search = {0};
    lm_search_begin(&search, pattern, text);
    for (int64_t last_end = -1; lm_search_next(&search); last_end = search.end) {
        assert(search.start >= 0 && search.start >= last_end && search.start <= search.end);
        assert(search.end > last_end && search.end <= text.bytes);
        assert(fuzz_is_utf8(lm_span_part(text, search.start, search.end)));
    }
    lm_search_free(&search);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0 || size <= data[0]) return 0;
    lm_text source = {0}, text = {0};
    lm_text_append(&source, data + 1, data[0]);
    lm_text_append(&text, data + 1 + data[0], (int64_t)size - 1 - data[0]);
    source.data[source.bytes] = '\0'; /* as in a JSON string */
    bool is_text = fuzz_is_utf8(lm_text_span(&source)) && fuzz_is_utf8(lm_text_span(&text));
    for (int is_regex = 0; is_text && is_regex <= 1; is_regex++) {
        lm_pattern *pattern = NULL;
        lm_error err = {0};
        if (fuzz_accepted(lm_pattern_compile(&pattern, lm_text_span(&source), is_regex, &err), &err))
            check_matches(pattern, lm_text_span(&text));
        lm_pattern_free(pattern);
    }
    free(source.data);
    free(text.data);
    return 0;
}
