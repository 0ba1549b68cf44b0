/* One JSON record. Where jansson finds a "text" string, the scanner must find the same. */
#include "common/documents/record.h"
#include "tests/fuzz/fuzzing.h"

enum { SHALLOW_BYTES = 2048 }; /* too short to pass the scanner's limit on nesting */

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lm_record record = {.field = "text"};
    lm_error err = {0};
    bool accepted = fuzz_accepted(lm_record_scan(&record, (lm_span){data, (int64_t)size}, &err), &err);
    lm_span text = lm_text_span(&record.text);
    assert(!accepted || fuzz_is_utf8(text));

    /* jansson overlooks a NUL byte after a number or a literal. */
    json_t *root = memchr(data, 0, size) ? NULL : json_loadb((const char *)data, size, JSON_ALLOW_NUL, NULL);
    const json_t *expected = json_object_get(root, "text");
    if (root && !json_is_string(expected)) assert(!accepted);
    if (json_is_string(expected) && (accepted || size <= SHALLOW_BYTES)) {
        assert(accepted && record.replaced == 0 && (size_t)text.bytes == json_string_length(expected));
        assert(memcmp(text.data, json_string_value(expected), (size_t)text.bytes) == 0);
    }
    json_decref(root);
    free(record.text.data);
    return 0;
}
