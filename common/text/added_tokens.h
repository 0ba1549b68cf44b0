/* Added tokens, such as </s>: found in the text as a whole, before the model sees what lies between them. */
#pragma once

#include "common/text/components.h"
#include "common/text/trie.h"

typedef struct {
    int32_t id;
    lm_text spelling; /* as it is sought */
    bool is_special, is_normalized;
    bool is_skippable;              /* in decoding: special, and spelt as it was before the normalizers */
    bool strips_left, strips_right; /* the token swallows the whitespace on that side */
    bool stands_alone;              /* it does not count inside a word */
} lm_added_token;

typedef struct {
    lm_trie spellings;   /* to positions in `tokens` */
    int opening_count;   /* of different first bytes */
    uint8_t opening;     /* one of them */
    uint8_t *opens_pair; /* [65536]: whether a token can start with these two bytes */
} lm_token_finder;

typedef struct {
    lm_added_token *tokens;
    int64_t count;
    int32_t *positions; /* by id: in `tokens`, or -1 */
    lm_token_finder in_raw, in_normalized;
} lm_added_tokens;

/* Start from zero. */
LM_CHECKED lm_status lm_added_tokens_load(lm_added_tokens *added, const json_t *list, const lm_components *parts,
                                          lm_error *err);
void lm_added_tokens_free(lm_added_tokens *added);

/* A walk through a text from one token to the next. Set the first four members. */
typedef struct {
    const lm_added_tokens *added;
    const lm_token_finder *finder;
    lm_span text;
    bool skips_specials;
    int64_t searched;   /* up to here */
    int64_t start, end; /* of the token, with the whitespace that it swallows */
} lm_token_walk;

/* The id of the leftmost further token, and of those the longest. Without one it is -1, and both ends are the text's.
 */
int32_t lm_next_added_token(lm_token_walk *walk);
