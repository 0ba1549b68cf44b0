/* This module reads the files that lie beside a tokenizer.json, and changes it as transformers 5 does under them. */
#pragma once

#include "common/base/json.h"

#define LM_TOKENIZER_FILE "tokenizer.json"
#define LM_TOKENIZER_CONFIG_FILE "tokenizer_config.json"

/* These are our own keys in tokenizer_config.json. transformers takes any key that ends in _token for a special
 * token. */
#define LM_DOCUMENT_END_KEY "lmsuite_document_end"     /* This token ends documents where eos_token does not. */
#define LM_POST_PROCESSOR_KEY "lmsuite_post_processor" /* Training used this one, and the export's appends less. */

/* A member is NULL if its file is absent. */
typedef struct {
    const char *path;
    json_t *config;         /* tokenizer_config.json */
    json_t *special_tokens; /* special_tokens_map.json */
    json_t *added_tokens;   /* added_tokens.json */
    json_t *model;          /* config.json */
    json_t *chat_template;  /* These are the .jinja files, as tokenizer_config.json would hold them. */
} lm_tokenizer_folder;

/* The caller frees the folder, also after a failure. */
LM_CHECKED lm_status lm_tokenizer_folder_read(lm_tokenizer_folder *folder, const char *path, lm_error *err);
void lm_tokenizer_folder_free(lm_tokenizer_folder *folder);

/* This gives every setting that is to reach an export, or NULL. The end, start, pad and unknown tokens are not among
 * them. */
json_t *lm_tokenizer_folder_settings(const lm_tokenizer_folder *folder);

/* A token is named by its text, or by an object that has it. */
static inline json_t *lm_token_content(json_t *entry) {
    return json_is_object(entry) ? json_object_get(entry, "content") : entry;
}

/* Most classes of transformers 5 take only the vocabulary from tokenizer.json, and build the rest from settings. */
typedef struct {
    const char *name;
    const char *default_tokens; /* This is a JSON object. */
    json_t *(*steps)(const json_t *root, const json_t *config);
} lm_tokenizer_class;

/* This gives NULL where the file is run as it is. */
const lm_tokenizer_class *lm_tokenizer_class_of(const lm_tokenizer_folder *folder, const json_t *root);

/* These two add to `changes` each section of the file that transformers replaces. `root` has settled added tokens.
 * Unless `may_add_eos`, an eos_token that no file defines is refused. */
LM_CHECKED lm_status lm_tokenizer_change_steps(json_t *changes, const lm_tokenizer_folder *folder, const json_t *root,
                                               lm_error *err);
LM_CHECKED lm_status lm_tokenizer_change_tokens(json_t *changes, const lm_tokenizer_folder *folder, const json_t *root,
                                                bool may_add_eos, lm_error *err);

/* This tells whether Qwen2Tokenizer, which transformers 5 forces on a qwen2 model, gives this file's ids and text. */
bool lm_tokenizer_is_qwens(const json_t *root);

/* This tells whether the pre-tokenizer or normalizer puts a space before the text. */
bool lm_tokenizer_adds_prefix_space(const json_t *root);
