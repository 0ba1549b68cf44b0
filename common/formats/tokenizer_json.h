/* These queries and edits work on any tokenizer.json, whatever its model. */
#pragma once

#include "common/base/buffers.h"
#include "common/base/json.h"

enum { LM_MAX_TOKENIZER_BYTES = 256 << 20 };

/* jansson has no keys with a NUL in them, so these three noncharacters stand for one. */
#define LM_NUL_IN_KEY "\xef\xb7\x90\xef\xbf\xbf\xef\xb7\xaf"

/* This refuses the small file that Git leaves in place of a large one that it has not fetched. */
LM_CHECKED lm_status lm_tokenizer_check_not_pointer(lm_span file, const char *path, lm_error *err);

/* `text` has a NUL after it; `path` names it in messages. Numbers become reals: read them with lm_json_whole_number. */
LM_CHECKED lm_status lm_tokenizer_json_parse(json_t **root, const char *text, int64_t bytes, const char *path,
                                             lm_error *err);

/* This makes the added tokens what Hugging Face's library takes them for. It ignores the id that a file states, and
 * takes the model's for that text, or an earlier added token's, or else counts on from the number of the model's
 * tokens. It drops empty tokens, and a text that was special once stays so. A damaged entry is left as it is. */
void lm_tokenizer_json_settle_added(json_t *root);

/* The size is the highest id plus one. The call refuses a file that has no vocabulary, or an id that is not a 31-bit
 * count. */
LM_CHECKED lm_status lm_tokenizer_json_vocab_size(int64_t *size, const json_t *root, const char *path, lm_error *err);

/* This returns the id, or -1 if the value is not a whole number in [0, 2^31 - 1). */
int32_t lm_tokenizer_json_id(const json_t *value);

/* This returns the id of the token with this text, or -1. */
int32_t lm_tokenizer_json_find(const json_t *root, const char *text);

/* This returns the text of the token with this id, or NULL. */
const char *lm_tokenizer_json_token(const json_t *root, int32_t id);

/* This returns the text of the last token that the post-processor appends to a document, or NULL. */
const char *lm_tokenizer_json_appended(const json_t *root);

/* This gives a new object of text: entry of added_tokens, in the list's order. */
json_t *lm_tokenizer_json_added_by_text(const json_t *root);

/* This returns the first step of this type in a section, or NULL. `member` holds the steps of a Sequence there. */
json_t *lm_tokenizer_json_step(json_t *section, const char *member, const char *type);

/* This gives a new post-processor that puts the same before a text and nothing after it, or NULL if this one does
 * so. */
json_t *lm_post_processor_without_suffix(const json_t *processor);

/* This gives the file with another value for one key of its top level. Every other byte stays, because the library does
 * not always read a Unigram score as the nearest double. The caller frees the text. */
char *lm_tokenizer_json_replace(const char *text, const char *key, const json_t *value);

/* This turns each whole real inside an object or array into an integer. */
void lm_json_restore_integers(json_t *container);
