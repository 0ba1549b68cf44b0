/* This module carries any tokenizer.json from lm-tokenize, through indexes and checkpoints, into the export.
 * common/text is what runs one. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/formats/hdf5_file.h"

typedef enum { LM_TOKEN_EOS, LM_TOKEN_BOS, LM_TOKEN_PAD, LM_TOKEN_UNK, LM_SPECIAL_TOKENS } lm_special_token;

typedef struct {
    const char *text, *id; /* The keys read like eos_token and eos_token_id. */
} lm_special_keys;

extern const lm_special_keys lm_special_token_keys[LM_SPECIAL_TOKENS];

typedef struct {
    uint8_t *data;
    int64_t bytes; /* It is 0 until the data is first needed. */
} lm_packed_tokenizer;

typedef struct {
    char *text; /* It is NULL if the tokenizer has no such token. */
    int32_t id; /* It is -1 if the tokenizer has no such token. */
} lm_named_token;

/* A zeroed value (json == NULL) means that there is no tokenizer. */
typedef struct {
    char *json; /* This is tokenizer.json, with what the files beside it change in it, and a final NUL. */
    int64_t json_bytes;
    bool splits_special_tokens; /* A special token that a text spells out stays text. */
    uint64_t hash;              /* The hash covers the end token, but not how the file was indented or encoded. */
    int64_t vocab_size;         /* This is the highest id, added tokens included, plus one. */
    lm_named_token special[LM_SPECIAL_TOKENS]; /* The end token here is the one that ends documents. */
    /* These are the chat template and other keys of tokenizer_config.json, or NULL. They change no id. */
    json_t *settings;
    lm_packed_tokenizer *packed; /* This is `json` as an index holds it. */

    /* An index holds none of the members from here on. */
    lm_named_token model_eos; /* This is a chat model's eos_token, if its documents end in another. */
    bool is_export;           /* The folder's tokenizer.json leaves out what `json` appends to a text. */
    uint64_t checksum;        /* This is the hash without the end token. */
    uint64_t file_checksum;   /* This is `checksum` for the folder's tokenizer.json alone. */
} lm_tokenizer_files;

static inline const lm_named_token *lm_tokenizer_model_eos(const lm_tokenizer_files *files) {
    return files->model_eos.text ? &files->model_eos : &files->special[LM_TOKEN_EOS];
}

/* `path` is a tokenizer.json, a SentencePiece model, a vocab.json, a folder that holds one, a hub name, or "bytes" for
 * the built-in byte tokenizer. The files beside it count as they do in transformers 5. `eos_token`, if not NULL, names
 * the end token. Having no end token is not an error here. */
LM_CHECKED lm_status lm_tokenizer_files_load(lm_tokenizer_files *files, const char *path, const char *eos_token,
                                             lm_error *err);

/* This loads as lm_tokenizer_files_load does, and gives the parsed file too. The caller releases *root, also after a
 * failure. */
LM_CHECKED lm_status lm_tokenizer_files_parse(lm_tokenizer_files *files, json_t **root, const char *path,
                                              const char *eos_token, lm_error *err);

void lm_tokenizer_files_copy(lm_tokenizer_files *copy, const lm_tokenizer_files *files);

/* This takes the settings and special tokens of `other`, which must describe `files`. The ids and the hash stay. */
void lm_tokenizer_files_overlay(lm_tokenizer_files *files, const lm_tokenizer_files *other);

/* This writes tokenizer.json, and a tokenizer_config.json under which transformers runs that file as it is. Loading the
 * folder gives the same hash. */
LM_CHECKED lm_status lm_tokenizer_files_save(const lm_tokenizer_files *files, const char *folder, lm_error *err);

/* Saving parses the whole vocabulary. A program that saves one tokenizer again and again does that once, in advance. */
typedef struct {
    const char *json;  /* This belongs to the lm_tokenizer_files. */
    uint64_t checksum; /* This is the lm_json_checksum of that text. */
    json_t *config;    /* The caller releases this tokenizer_config.json. */
} lm_prepared_tokenizer;

LM_CHECKED lm_status lm_tokenizer_files_prepare(lm_prepared_tokenizer *prepared, const lm_tokenizer_files *files,
                                                lm_error *err);
LM_CHECKED lm_status lm_tokenizer_files_save_prepared(const lm_prepared_tokenizer *prepared, const char *folder,
                                                      lm_error *err);

/* This saves as lm_tokenizer_files_save does, but so that transformers appends nothing to a prompt. *fits_qwen2 is
 * false if a qwen2 model in that folder would make transformers give other ids. */
LM_CHECKED lm_status lm_tokenizer_files_export(const lm_tokenizer_files *files, const char *folder, bool *fits_qwen2,
                                               lm_error *err);

/* This tells whether documents get other ids, the end token included. An absent tokenizer differs from none. */
static inline bool lm_tokenizers_differ(const lm_tokenizer_files *a, const lm_tokenizer_files *b) {
    return a->vocab_size > 0 && b->vocab_size > 0 && a->hash != b->hash;
}

/* This tells whether a text gets the same ids, whichever token ends it. `loaded` is not from an index. Either may be
 * absent. */
bool lm_tokenizer_encodes_like(const lm_tokenizer_files *loaded, const lm_tokenizer_files *other);

/* This tells whether the two encode alike, or `other` is the tokenizer.json of `loaded` without the files beside it, as
 * the first release read it. */
bool lm_tokenizer_describes(const lm_tokenizer_files *loaded, const lm_tokenizer_files *other);

void lm_tokenizer_files_free(lm_tokenizer_files *files);
