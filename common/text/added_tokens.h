/* Added tokens, such as </s>, are found in the text as a whole, before the model sees what lies between them. */
#pragma once

#include "common/text/components.h"
#include "common/text/trie.h"

typedef struct {
    int32_t id;
    lm_text spelling; /* The token is sought in this spelling. */
    bool is_special, is_normalized;
    bool is_skippable;              /* Decoding may skip a special token that the normalizers leave as it is spelt. */
    bool strips_left, strips_right; /* The token swallows the whitespace on that side. */
    bool stands_alone;              /* The token does not count inside a word. */
} lm_added_token;

typedef struct {
    lm_trie spellings;   /* It maps a spelling to an index in `tokens`. */
    int opening_count;   /* The tokens have this many different first bytes. */
    uint8_t opening;     /* This is one of the first bytes. */
    uint8_t *opens_pair; /* [65536] tells whether a token can start with these two bytes. */
} lm_token_finder;

typedef struct {
    lm_added_token *tokens;
    int64_t count;
    int32_t *positions; /* It maps an id to an index in `tokens`, or to -1. */
    lm_token_finder in_raw, in_normalized;
} lm_added_tokens;

/* *added starts zeroed. */
LM_CHECKED lm_status lm_added_tokens_load(lm_added_tokens *added, const json_t *list, const lm_components *parts,
                                          lm_error *err);
void lm_added_tokens_free(lm_added_tokens *added);

/* A walk goes through a text from one token to the next. The caller sets the first four members. */
typedef struct {
    const lm_added_tokens *added;
    const lm_token_finder *finder;
    lm_span text;
    bool skips_specials;
    int64_t searched;   /* The search has come this far. */
    int64_t start, end; /* The token lies here, with the whitespace that it swallows. */
} lm_token_walk;

/* This returns the id of the leftmost further token, and of those the longest. Without one it is -1, and both ends are
 * the text's. */
int32_t lm_next_added_token(lm_token_walk *walk);
