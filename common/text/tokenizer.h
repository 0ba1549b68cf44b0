/* This module runs a tokenizer.json, with the ids of Hugging Face's library. What it cannot run exactly, it refuses by
 * name. */
#pragma once

#include "common/base/buffers.h"
#include "common/formats/tokenizer_files.h"

/* Threads share a tokenizer. */
typedef struct lm_tokenizer lm_tokenizer;

/* `path` names the files in messages. *tokenizer is NULL after a failure. */
LM_CHECKED lm_status lm_tokenizer_load(lm_tokenizer **tokenizer, const lm_tokenizer_files *files, const char *path,
                                       lm_error *err);
/* This does the work of lm_tokenizer_files_load and lm_tokenizer_load, with one parse of the file. `path` may
 * also be the .h5 of some data, which holds its tokenizer. */
LM_CHECKED lm_status lm_tokenizer_open(lm_tokenizer **tokenizer, lm_tokenizer_files *files, const char *path,
                                       const char *eos_token, lm_error *err);
void lm_tokenizer_free(lm_tokenizer *tokenizer);

/* This returns the token as the vocabulary spells it. `data` is NULL if no token has this id. */
lm_span lm_token_spelling(const lm_tokenizer *tokenizer, int32_t id);

/* This appends the text of the ids, as valid UTF-8. It refuses an id that no token has. */
LM_CHECKED lm_status lm_decode(lm_text *out, const lm_tokenizer *tokenizer, const int32_t *ids, int64_t count,
                               bool skips_specials, lm_error *err);

/* An encoder holds one thread's buffers. The tokenizer must outlive it. */
typedef struct lm_encoder lm_encoder;

/* This tells what becomes of a special token, such as </s>, that is spelt out in the text. */
typedef enum { LM_SPECIALS_PARSED, LM_SPECIALS_AS_TEXT } lm_special_spellings;

lm_encoder *lm_encoder_new(const lm_tokenizer *tokenizer, lm_special_spellings specials) LM_NEVER_NULL;
void lm_encoder_free(lm_encoder *encoder);

/* This appends the ids of `text`, which must be valid UTF-8, with the special tokens that the post-processor adds. It
 * fails, and appends nothing, at a limit or for want of an unknown token. The message names no location. */
LM_CHECKED lm_status lm_encode(lm_ids *out, lm_encoder *encoder, lm_span text, lm_error *err);
/* This encodes as lm_encode does, but with training's post-processor, which an export's may differ from. It then
 * appends `end_id` unless that is there. */
LM_CHECKED lm_status lm_encode_document(lm_ids *out, lm_encoder *encoder, lm_span text, int32_t end_id, lm_error *err);
/* This encodes a text that is to go on, and so leaves out what the post-processor puts after it, such as T5's end
 * token. One that spells out what the post-processor puts before it has that only once. */
LM_CHECKED lm_status lm_encode_prompt(lm_ids *out, lm_encoder *encoder, lm_span text, lm_error *err);
