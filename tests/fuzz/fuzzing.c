#include "tests/fuzz/fuzzing.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utf8proc.h>

#include "common/base/log.h"

static const char AWKWARD_TEXT[] = " It's 12345  ab\tab\r\n\n</s> <s>\0\u00aa\u0300 e\u0301\u00a0\u1112\u1161\u11ab "
                                   "\u2581\ufb01\u0130 \U0001f469\u200d\U0001f4bb aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa!? ";

const char *fuzz_file(const void *data, size_t size) {
    static int descriptor = -1;
    static char path[32];
    if (descriptor < 0) {
        descriptor = memfd_create("input", 0);
        snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
        lm_log_start("fuzz", true);
    }
    bool written = ftruncate(descriptor, (off_t)size) == 0 && pwrite(descriptor, data, size, 0) == (ssize_t)size;
    assert(written);
    return path;
}

bool fuzz_accepted(lm_status status, const lm_error *err) {
    assert(status == LM_OK || (status == LM_BAD_INPUT && err->message[0]));
    return status == LM_OK;
}

bool fuzz_is_utf8(lm_span text) {
    int32_t point;
    for (int64_t at = 0, length; at < text.bytes; at += length)
        if ((length = utf8proc_iterate(text.data + at, text.bytes - at, &point)) < 0) return false;
    return true;
}

static void decode(const lm_tokenizer *tokenizer, const int32_t *ids, int64_t count, bool skips_specials) {
    lm_text text = {0};
    lm_error err = {0};
    if (fuzz_accepted(lm_decode(&text, tokenizer, ids, count, skips_specials, &err), &err))
        assert(fuzz_is_utf8(lm_text_span(&text)));
    free(text.data);
}

/* The second pass finds its words in the cache, which must change nothing. */
static void encode_twice(const lm_tokenizer *tokenizer, lm_encoder *encoder, int64_t vocab_size, lm_span text) {
    lm_ids first = {0}, second = {0};
    lm_error err = {0};
    if (fuzz_accepted(lm_encode(&first, encoder, text, &err), &err) &&
        fuzz_accepted(lm_encode(&second, encoder, text, &err), &err)) {
        assert(first.count == second.count);
        for (int64_t i = 0; i < first.count; i++)
            assert(first.data[i] == second.data[i] && first.data[i] >= 0 && first.data[i] < vocab_size);
        decode(tokenizer, first.data, first.count, text.bytes % 2);
    }
    free(first.data);
    free(second.data);
}

void fuzz_tokenizer_at(const char *path, bool specials_as_text, lm_span text) {
    lm_tokenizer_files files;
    lm_tokenizer *tokenizer = NULL;
    lm_error err = {0};
    if (fuzz_accepted(lm_tokenizer_open(&tokenizer, &files, path, NULL, &err), &err)) {
        lm_encoder *encoder = lm_encoder_new(tokenizer, specials_as_text ? LM_SPECIALS_AS_TEXT : LM_SPECIALS_PARSED);
        lm_span awkward = {(const uint8_t *)AWKWARD_TEXT, sizeof AWKWARD_TEXT - 1};
        encode_twice(tokenizer, encoder, files.vocab_size, awkward);
        if (fuzz_is_utf8(text)) encode_twice(tokenizer, encoder, files.vocab_size, text);
        lm_encoder_free(encoder);
        int32_t edges[] = {0, (int32_t)files.vocab_size / 2, (int32_t)files.vocab_size - 1, (int32_t)files.vocab_size};
        for (int i = 0; i < LM_COUNT_OF(edges); i++) {
            assert(fuzz_is_utf8(lm_token_spelling(tokenizer, edges[i])));
            decode(tokenizer, &edges[i], 1, false);
        }
    }
    lm_tokenizer_free(tokenizer);
    lm_tokenizer_files_free(&files);
}

void fuzz_tokenizer(lm_span file, lm_span text) {
    fuzz_tokenizer_at(fuzz_file(file.data, (size_t)file.bytes), file.bytes % 2, text);
}
