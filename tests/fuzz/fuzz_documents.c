/* A whole input file: compression, sniffing, framing and records. Its first byte gives the options. */
#include "common/documents/reading.h"
#include "tests/fuzz/fuzzing.h"

/* It may also have a long input repeated until records cross the reader's chunks. Short runs make no input so long. */
enum { LONG_BYTES = 2048, REPEATED_BYTES = 400 << 10 };

static lm_status check_document(void *context, lm_span text, lm_error *err) {
    (void)context, (void)err;
    assert(fuzz_is_utf8(text));
    volatile uint8_t end_of_slack = text.data[text.bytes + LM_TEXT_SLACK - 1];
    (void)end_of_slack;
    return LM_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) return 0;
    lm_reading reading = {.text_field = "text",
                          .format = data[0] & 3,
                          .split = (data[0] >> 2 & 3) % 3,
                          .separator = (data[0] >> 2 & 3) == 3 ? "%%" : NULL,
                          .skip_bad = data[0] >> 4 & 1,
                          .strict = data[0] >> 5 & 1};
    lm_text file = {0};
    do
        lm_text_append(&file, data + 1, (int64_t)size - 1);
    while (data[0] >> 6 == 3 && size > LONG_BYTES && file.bytes < REPEATED_BYTES);
    const char *path = fuzz_file(file.data, (size_t)file.bytes);
    lm_error err = {0};
    lm_status status = lm_read_documents(&path, 1, &reading, check_document, NULL, &err);
    /* Apache Arrow's parsers are not ours, and this build has no module for them. */
    if (status != LM_FAILED || !strstr(err.message, "need the Arrow module")) fuzz_accepted(status, &err);
    free(file.data);
    return 0;
}
