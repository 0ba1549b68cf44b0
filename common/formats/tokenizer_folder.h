/* This module reads the files that lie beside a tokenizer.json, and changes it as transformers 5 does under them. */
#pragma once

#include "common/base/json.h"
#include "common/base/paths.h"

#define LM_SPACE_MARK "\xe2\x96\x81" /* SentencePiece spells a space as U+2581. */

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

    /* lm_tokenizer_convert sets the members from here on. */
    bool is_converted;            /* The tokenizer.json was made from other files, so its class has had its say. */
    bool ignores_listed_specials; /* The additional_special_tokens of special_tokens_map.json do not count. */
    json_t *default_tokens;       /* The class gives these roles, such as eos_token, where no file does. */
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

/* This gives the further special tokens of a config, under the newer key or the older. */
static inline json_t *lm_tokenizer_special_list(const json_t *file) {
    json_t *extra = json_object_get(file, "extra_special_tokens");
    return extra ? extra : json_object_get(file, "additional_special_tokens");
}

/* T5Tokenizer has this many tokens <extra_id_N>. */
static inline int lm_tokenizer_sentinel_count(const json_t *config) {
    const json_t *stated = json_object_get(config, "extra_ids");
    return json_is_integer(stated) ? (uint16_t)json_integer_value(stated) : 100;
}

/* Most classes of transformers 5 take only the vocabulary from tokenizer.json, and build the rest from settings. */
typedef struct {
    const char *name;
    const char *default_tokens; /* This is a JSON object. */
    json_t *(*steps)(const json_t *root, const json_t *config);
} lm_tokenizer_class;

/* This gives NULL where the file is run as it is. */
const lm_tokenizer_class *lm_tokenizer_class_of(const lm_tokenizer_folder *folder, const json_t *root);

/* This names the class that AutoTokenizer takes for a folder without a tokenizer.json. The name is empty if no file
 * asks for one, or if they ask for TokenizersBackend. That class reads no vocab.json, so only `is_sentencepiece` lets a
 * model_type force it. */
lm_path lm_tokenizer_class_asked_for(const lm_tokenizer_folder *folder, bool is_sentencepiece);

/* This gives NULL for a class that is not known. */
const lm_tokenizer_class *lm_tokenizer_class_named(const char *name);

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
