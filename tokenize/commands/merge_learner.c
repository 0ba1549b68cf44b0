/* A junction is the boundary between two neighbouring tokens of a word. It is on two lists: its word's and its pair's.
 * A merge walks its pair's list, removes each junction, and moves the one on either side to a pair with the new token.
 * Each junction is removed at most once, so the work is linear in the words' bytes, however long a word is.
 *
 * A pair gains junctions only in the merge that makes its younger token. So pairs need no hash table, and since a
 * count can only fall afterwards, the heap may hold old counts and mend one when it comes to the top. */
#include "tokenize/commands/merge_learner.h"

#include <stdlib.h>

enum { NONE = -1 };

typedef struct {
    int32_t word, pair;
    int32_t previous, next; /* These are its neighbours in the word. */
    /* These are its neighbours among the pair's junctions, in the order of the text, so that "aaa" becomes "aa" and
     * "a". */
    int32_t earlier, later;
} junction;

typedef struct {
    lm_merge tokens;
    int32_t first, last; /* These are junctions. */
    int64_t count;
} token_pair;

typedef struct {
    int64_t count; /* It is at least the pair's count. */
    int32_t pair;
} heap_entry;

typedef struct {
    int64_t bytes;
    int32_t pair_before_newest, pair_after_newest; /* One below `first_new_pair` is left from an earlier merge. */
} token;

typedef struct {
    const lm_counted_word *words;
    lm_merge_limits limits;
    token *tokens;
    junction *junctions;
    token_pair *pairs;
    int64_t pair_count, pair_capacity;
    int64_t first_new_pair; /* Pairs from here on have not been offered to the heap. */
    heap_entry *heap;
    int64_t heap_count, heap_capacity;
} learner;

static bool outranks(const learner *l, heap_entry a, heap_entry b) {
    if (a.count != b.count) return a.count > b.count;
    lm_merge x = l->pairs[a.pair].tokens, y = l->pairs[b.pair].tokens;
    return x.left != y.left ? x.left < y.left : x.right < y.right;
}

static void push(learner *l, heap_entry entry) {
    l->heap = lm_grow(l->heap, &l->heap_capacity, l->heap_count + 1, sizeof *l->heap);
    int64_t at = l->heap_count++;
    for (; at > 0 && outranks(l, entry, l->heap[(at - 1) / 2]); at = (at - 1) / 2)
        l->heap[at] = l->heap[(at - 1) / 2];
    l->heap[at] = entry;
}

static void replace_top(learner *l, heap_entry entry) {
    int64_t at = 0;
    for (int64_t child = 1; child < l->heap_count; at = child, child = 2 * at + 1) {
        child += child + 1 < l->heap_count && outranks(l, l->heap[child + 1], l->heap[child]);
        if (!outranks(l, l->heap[child], entry)) break;
        l->heap[at] = l->heap[child];
    }
    l->heap[at] = entry;
}

static void offer_new_pairs(learner *l) {
    for (; l->first_new_pair < l->pair_count; l->first_new_pair++) {
        const token_pair *pair = &l->pairs[l->first_new_pair];
        int64_t bytes = l->tokens[pair->tokens.left].bytes + l->tokens[pair->tokens.right].bytes;
        if (pair->count >= l->limits.min_frequency && bytes <= l->limits.max_token_bytes)
            push(l, (heap_entry){pair->count, (int32_t)l->first_new_pair});
    }
}

static int32_t best_pair(learner *l) {
    while (l->heap_count > 0) {
        heap_entry top = l->heap[0];
        int64_t count = l->pairs[top.pair].count;
        if (count == top.count) return top.pair;
        replace_top(l, count >= l->limits.min_frequency ? (heap_entry){count, top.pair} : l->heap[--l->heap_count]);
    }
    return NONE;
}

static int32_t add_pair(learner *l, lm_merge tokens) {
    l->pairs = lm_grow(l->pairs, &l->pair_capacity, l->pair_count + 1, sizeof *l->pairs);
    l->pairs[l->pair_count] = (token_pair){tokens, NONE, NONE, 0};
    return (int32_t)l->pair_count++;
}

static void join_pair(learner *l, int32_t index, int32_t pair_index) {
    junction *at = &l->junctions[index];
    token_pair *pair = &l->pairs[pair_index];
    at->pair = pair_index;
    at->earlier = pair->last;
    at->later = NONE;
    *(pair->last == NONE ? &pair->first : &l->junctions[pair->last].later) = index;
    pair->last = index;
    pair->count += l->words[at->word].count;
}

static lm_merge leave_pair(learner *l, int32_t index) {
    const junction *at = &l->junctions[index];
    token_pair *pair = &l->pairs[at->pair];
    *(at->earlier == NONE ? &pair->first : &l->junctions[at->earlier].later) = at->later;
    *(at->later == NONE ? &pair->last : &l->junctions[at->later].earlier) = at->earlier;
    pair->count -= l->words[at->word].count;
    return pair->tokens;
}

static void join_new_pair(learner *l, int32_t index, int32_t *remembered, lm_merge tokens) {
    if (*remembered < l->first_new_pair) *remembered = add_pair(l, tokens);
    join_pair(l, index, *remembered);
}

/* This returns the number of tokens that the text loses. */
static int64_t merge(learner *l, int32_t pair, int32_t newest) {
    int64_t saved = 0;
    while (l->pairs[pair].first != NONE) {
        junction gone = l->junctions[l->pairs[pair].first];
        leave_pair(l, l->pairs[pair].first);
        saved += l->words[gone.word].count;
        if (gone.previous != NONE) {
            l->junctions[gone.previous].next = gone.next;
            int32_t left = leave_pair(l, gone.previous).left;
            join_new_pair(l, gone.previous, &l->tokens[left].pair_before_newest, (lm_merge){left, newest});
        }
        if (gone.next != NONE) {
            l->junctions[gone.next].previous = gone.previous;
            int32_t right = leave_pair(l, gone.next).right;
            join_new_pair(l, gone.next, &l->tokens[right].pair_after_newest, (lm_merge){newest, right});
        }
    }
    return saved;
}

/* This returns the number of tokens in the text. */
static int64_t start_from_bytes(learner *l, const lm_word_counts *words, const uint8_t *token_of_byte) {
    for (int32_t left = 0; left < LM_BYTE_TOKENS; left++) {
        l->tokens[left].bytes = 1;
        for (int32_t right = 0; right < LM_BYTE_TOKENS; right++)
            add_pair(l, (lm_merge){left, right});
    }
    int64_t tokens = 0;
    int32_t index = 0;
    for (int32_t w = 0; w < words->word_count; w++) {
        lm_counted_word word = words->words[w];
        const uint8_t *text = words->spellings.data + word.start;
        for (int32_t i = 1; i < word.bytes; i++, index++) {
            l->junctions[index] = (junction){
                .word = w, .previous = i > 1 ? index - 1 : NONE, .next = i + 1 < word.bytes ? index + 1 : NONE};
            join_pair(l, index, token_of_byte[text[i - 1]] * LM_BYTE_TOKENS + token_of_byte[text[i]]);
        }
        tokens += word.count * word.bytes;
    }
    return tokens;
}

lm_learnt_merges lm_learn_merges(const lm_word_counts *words, const uint8_t token_of_byte[LM_BYTE_TOKENS],
                                 lm_merge_limits limits) {
    learner l = {.words = words->words,
                 .limits = limits,
                 .tokens = lm_alloc(LM_BYTE_TOKENS + limits.max_merges, sizeof(token)),
                 .junctions = lm_alloc(words->spellings.bytes - words->word_count, sizeof(junction))};
    lm_learnt_merges learnt = {lm_alloc(limits.max_merges, sizeof(lm_merge)), 0,
                               start_from_bytes(&l, words, token_of_byte)};
    while (learnt.count < limits.max_merges) {
        offer_new_pairs(&l);
        int32_t pair = best_pair(&l), newest = LM_BYTE_TOKENS + (int32_t)learnt.count;
        if (pair == NONE) break;
        lm_merge parts = learnt.merges[learnt.count++] = l.pairs[pair].tokens;
        l.tokens[newest].bytes = l.tokens[parts.left].bytes + l.tokens[parts.right].bytes;
        learnt.tokens -= merge(&l, pair, newest);
    }
    free(l.tokens);
    free(l.junctions);
    free(l.pairs);
    free(l.heap);
    return learnt;
}
