/* A trie maps byte strings to values. It is a double array, so a step is one addition and one comparison. */
#pragma once

#include "common/base/buffers.h"

/* A unit is base << LM_TRIE_BASE_SHIFT | LM_TRIE_KEY_ENDS | label. The child for byte b is node base + b if its label
 * is b, since no two nodes with children share a base. At four bytes a node, a vocabulary stays in the processor's
 * cache. */
enum { LM_TRIE_LABEL = 0x1ff, LM_TRIE_KEY_ENDS = 0x200, LM_TRIE_BASE_SHIFT = 10 };
enum { LM_MAX_TRIE_NODES = 1 << (32 - LM_TRIE_BASE_SHIFT) };

/* Node 0 is the root. */
typedef struct {
    uint32_t *units;
    int32_t *values; /* It is -1 where no key ends. */
    int64_t node_count;
} lm_trie;

typedef struct {
    lm_span text;
    int32_t value; /* It is not negative. */
} lm_trie_key;

/* This reorders the keys. Of equal keys, the highest value counts. It returns false if they need more than
 * LM_MAX_TRIE_NODES. */
LM_CHECKED bool lm_trie_build(lm_trie *trie, lm_trie_key *keys, int64_t count);
void lm_trie_free(lm_trie *trie);

/* This returns the child of `node`, or -1. */
static inline int32_t lm_trie_step(const lm_trie *trie, int32_t node, uint8_t byte) {
    int32_t child = (int32_t)(trie->units[node] >> LM_TRIE_BASE_SHIFT) + byte;
    return (trie->units[child] & LM_TRIE_LABEL) == byte ? child : -1;
}

/* This returns the value of the longest key, not empty, that `text` starts with, or -1. *bytes is its length, or 0. */
int32_t lm_trie_longest(const lm_trie *trie, lm_span text, int64_t *bytes);
