/* What the fuzz targets share. A broken promise is an assertion, which libFuzzer reports with the input.
 *
 * Every target also fails on a memory error, a leak, 20 s on one input, 2 GB of memory, or an outcome that is
 * neither success nor a refusal with a message. A new target is a file fuzz_NAME.c here, and a function NAME in
 * seeds.py. */
#pragma once

#undef NDEBUG
#include <assert.h>
#include <stdlib.h>

#include "common/text/tokenizer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The path of a file in memory, which holds these bytes until the next call. It also silences the log. */
const char *fuzz_file(const void *data, size_t size);

/* True for LM_OK. The only other outcome allowed is a refusal with a message. */
bool fuzz_accepted(lm_status status, const lm_error *err);

bool fuzz_is_utf8(lm_span text);

/* Loads a tokenizer.json. If that works, encodes `text` and a sample of awkward text, and decodes the ids. */
void fuzz_tokenizer(lm_span file, lm_span text);
void fuzz_tokenizer_at(const char *path, bool specials_as_text, lm_span text);
