/* SentencePiece's character map. The input is a byte that counts some text, that text, and the map before base64. */
#include "tests/fuzz/fuzzing.h"

static const char OPENING[] =
    "{\"model\": {\"type\": \"Unigram\", \"unk_id\": 0, \"vocab\": [[\"?\", 0], [\"a\", -1]]},"
    " \"normalizer\": {\"type\": \"Precompiled\", \"precompiled_charsmap\": \"";
static const char CLOSING[] = "\"}}";

static void append_base64(lm_text *out, lm_span bytes) {
    static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    for (int64_t at = 0; at < bytes.bytes; at += 3) {
        uint32_t group = 0;
        for (int i = 0; i < 3; i++)
            group = group << 8 | (at + i < bytes.bytes ? bytes.data[at + i] : 0);
        for (int i = 0; i < 4; i++)
            lm_text_append(out, at + i <= bytes.bytes ? &DIGITS[group >> (18 - 6 * i) & 63] : "=", 1);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0 || size <= data[0]) return 0;
    lm_span input = {data, (int64_t)size};
    lm_text file = {0};
    lm_text_append(&file, OPENING, sizeof OPENING - 1);
    append_base64(&file, lm_span_part(input, 1 + data[0], input.bytes));
    lm_text_append(&file, CLOSING, sizeof CLOSING - 1);
    fuzz_tokenizer(lm_text_span(&file), lm_span_part(input, 1, 1 + data[0]));
    free(file.data);
    return 0;
}
