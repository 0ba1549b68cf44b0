/* The tokenizer as it travels: from lm-tokenize through indexes and checkpoints into the export.
 * This module carries any tokenizer.json; common/text is what runs one. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/formats/hdf5_file.h"

typedef enum { LM_TOKEN_EOS, LM_TOKEN_BOS, LM_TOKEN_PAD, LM_TOKEN_UNK, LM_SPECIAL_TOKENS } lm_special_token;

typedef struct {
    const char *text, *id; /* as in eos_token and eos_token_id */
} lm_special_keys;

extern const lm_special_keys lm_special_token_keys[LM_SPECIAL_TOKENS];

typedef struct {
    uint8_t *data;
    int64_t bytes; /* 0 until it is first needed */
} lm_packed_tokenizer;

/* Zeroed (json == NULL) means that there is no tokenizer. */
typedef struct {
    char *json; /* tokenizer.json, with a final NUL */
    int64_t json_bytes;
    uint64_t hash;      /* the identity: the same however the file was indented or encoded; covers the end token */
    int64_t vocab_size; /* the highest id, added tokens included, plus one */
    struct {
        char *text; /* NULL if the tokenizer has none */
        int32_t id; /* -1 if it has none */
    } special[LM_SPECIAL_TOKENS];
    /* NULL, or what else transformers takes from the files beside it: the chat template and further special tokens.
     * They change no id, and an index does not hold them. */
    json_t *settings;
    lm_packed_tokenizer *packed; /* `json` as an index holds it */
} lm_tokenizer_files;

/* `path` is a tokenizer.json, a folder that holds one, or "bytes" for the built-in byte tokenizer. Special tokens come
 * from the files beside it; `eos_token`, if not NULL, names the end token. Having no end token is not an error here. */
LM_CHECKED lm_status lm_tokenizer_files_load(lm_tokenizer_files *files, const char *path, const char *eos_token,
                                             lm_error *err);

/* The same, and gives the parsed file too. The caller releases *root, also after a failure. */
LM_CHECKED lm_status lm_tokenizer_files_parse(lm_tokenizer_files *files, json_t **root, const char *path,
                                              const char *eos_token, lm_error *err);

/* Takes from an equal tokenizer each setting that `files` lacks. */
void lm_tokenizer_files_add_settings(lm_tokenizer_files *files, const lm_tokenizer_files *other);

/* Writes tokenizer.json, and a tokenizer_config.json under which transformers runs that file as it is.
 * Loading the folder gives the same hash. */
LM_CHECKED lm_status lm_tokenizer_files_save(const lm_tokenizer_files *files, const char *folder, lm_error *err);

/* An absent tokenizer differs from none. */
static inline bool lm_tokenizers_differ(const lm_tokenizer_files *a, const lm_tokenizer_files *b) {
    return a->vocab_size > 0 && b->vocab_size > 0 && a->hash != b->hash;
}

void lm_tokenizer_files_free(lm_tokenizer_files *files);
