/* Bare .bin files, such as llm.c's and Argonne's, have no index. This module takes what the user says about them, and
 * finds their documents. */
#pragma once

#include "common/base/option.h"
#include "shard/token_stream.h"

typedef struct {
    const char *tokenizer, *eos_token;
    int64_t eos_token_id, bos_token_id;
} lm_bare_options;

extern const lm_option lm_bare_option_table[];

/* This checks the options, and loads --tokenizer if it was given. The caller frees it in any case. */
LM_CHECKED lm_status lm_bare_tokenizer_load(lm_tokenizer_files *tokenizer, const lm_bare_options *options,
                                            lm_error *err);

/* Both tokenizers may be absent. The paths name them in the message. */
LM_CHECKED lm_status lm_check_same_tokenizer(const lm_tokenizer_files *found, const char *path,
                                             const lm_tokenizer_files *wanted, const char *wanted_path, lm_error *err);

/* This refuses an id that no tokenizer can have, or that this one, which may be absent, does not. */
LM_CHECKED lm_status lm_check_highest_id(int64_t id, const lm_tokenizer_files *tokenizer, const char *path,
                                         lm_error *err);

/* A marker is the token that divides documents. */
typedef struct {
    uint32_t id;
    bool starts;        /* It starts a document, as in llm.c's files, or otherwise ends one. */
    bool may_be_absent; /* Tokens in which it never occurs are then one document. */
} lm_marker;

/* No token has this id. */
#define LM_NO_MARKER ((lm_marker){UINT32_MAX, .may_be_absent = true})

/* The marker is the one that the options name, or else the tokenizer's, which a look at the first tokens chooses. A
 * headerless array needs none, since it may be one long text. */
LM_CHECKED lm_status lm_choose_marker(lm_marker *marker, const lm_listing *listing, const lm_bare_options *options,
                                      const lm_tokenizer_files *tokenizer, lm_error *err);

/* A splitter divides a listing's tokens into documents, across its files. What lies before the first start token, or
 * after the last end token, is a document too. A zeroed splitter is closed. */
typedef struct {
    lm_token_stream stream;
    lm_marker marker;
    int64_t end; /* The last document that was found ends here. */
    uint32_t highest_id;
    const char *piece;
    int64_t scanned, left_in_piece;
    bool marker_seen;
} lm_splitter;

void lm_splitter_open(lm_splitter *splitter, const lm_listing *listing, lm_marker marker, lm_meter *meter);
/* This moves `end`, which must be short of the listing's tokens, on by one document. It refuses files that have no
 * marker at all, unless it may be absent. */
LM_CHECKED lm_status lm_splitter_next(lm_splitter *splitter, lm_error *err);
void lm_splitter_close(lm_splitter *splitter);
