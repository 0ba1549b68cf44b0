#include "common/text/models/merges.h"

#include <stdlib.h>

enum { NO_RANK = LM_MAX_MERGES, WINDOW = 512, FIRST_OVERLAP = 4 };
enum { TOKENS = LM_FIRST_MERGE_ARRAY, TREE, STARTS };
static const uint64_t EMPTY_SLOT = UINT64_MAX;

void lm_merges_reserve(lm_merges *merges, int64_t count) {
    merges->bucket_bits = 1;
    while ((int64_t)LM_BUCKET_SLOTS << merges->bucket_bits < 2 * count)
        merges->bucket_bits++;
    merges->buckets = lm_alloc_table(sizeof *merges->buckets << merges->bucket_bits, 0xff);
    merges->merged_ids = lm_alloc(count, sizeof *merges->merged_ids);
}

/* A slot is this key | the rank. */
static inline uint64_t key_of(int32_t left, int32_t right) {
    return ((uint64_t)left << LM_ID_BITS | (uint64_t)right) << LM_RANK_BITS;
}

/* A key lies in the first bucket that had space for it. */
static inline uint64_t *bucket_of(const lm_merges *merges, uint64_t key, uint64_t attempt) {
    uint64_t hash = (key >> LM_RANK_BITS) * 0x9e3779b97f4a7c15u;
    return merges->buckets[(hash + (attempt << (64 - merges->bucket_bits))) >> (64 - merges->bucket_bits)];
}

void lm_merges_add(lm_merges *merges, int32_t left, int32_t right, int32_t merged) {
    uint64_t key = key_of(left, right), *slot = bucket_of(merges, key, 0);
    for (uint64_t tried = 1; *slot != EMPTY_SLOT && (*slot ^ key) >= NO_RANK; tried++)
        slot = bucket_of(merges, key, tried / LM_BUCKET_SLOTS) + tried % LM_BUCKET_SLOTS;
    *slot = key | (uint64_t)merges->count;
    merges->merged_ids[merges->count++] = merged;
}

void lm_merges_free(lm_merges *merges) {
    free(merges->buckets);
    free(merges->merged_ids);
}

static inline uint64_t least(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

/* Whether a pair has a merge cannot be predicted, so the only branch is the rare one to a second bucket. */
static inline uint64_t rank_of(const lm_merges *merges, int32_t left, int32_t right) {
    uint64_t key = key_of(left, right);
    for (uint64_t attempt = 0;; attempt++) {
        const uint64_t *slots = bucket_of(merges, key, attempt);
        uint64_t rank = least(least(slots[0] ^ key, slots[1] ^ key), least(slots[2] ^ key, slots[3] ^ key));
        if ((rank < NO_RANK) | (slots[3] == EMPTY_SLOT)) return least(rank, NO_RANK);
    }
}

/* A token lies at the position of its first symbol. */
typedef struct {
    int32_t id, previous, next;
} token;

/* A candidate is the rank of a token and its successor << 32 | its position, so the least is the next to merge. */
static const uint64_t NO_CANDIDATE = (uint64_t)NO_RANK << 32;

static inline uint64_t candidate(const lm_merges *merges, int32_t left, int32_t right, int32_t position) {
    uint64_t rank = rank_of(merges, left, right);
    __builtin_prefetch(&merges->merged_ids[least(rank, (uint64_t)merges->count)]);
    return rank << 32 | (uint64_t)position;
}

/* Node n of the tree holds the least of nodes 2n and 2n + 1. */
static inline void set_leaf(uint64_t *tree, int64_t node, uint64_t value) {
    for (tree[node] = value; node > 1; node /= 2)
        tree[node / 2] = value = least(value, tree[node ^ 1]);
}

/* The tokens are linked from position 0 to position `count`. */
static const token *merge_window(lm_model_scratch *scratch, const lm_merges *merges, const int32_t *symbols,
                                 int32_t count) {
    int64_t leaves = 2;
    while (leaves < count)
        leaves *= 2;
    token *tokens = lm_scratch_array(scratch, TOKENS, count + 1, sizeof *tokens);
    uint64_t *tree = lm_scratch_array(scratch, TREE, 2 * leaves, sizeof *tree);
    for (int32_t at = 0; at < count; at++)
        tokens[at] = (token){symbols[at], at - 1, at + 1};
    for (int32_t at = 0; at < leaves; at++)
        tree[leaves + at] = at + 1 < count ? candidate(merges, symbols[at], symbols[at + 1], at) : NO_CANDIDATE;
    for (int64_t node = leaves - 1; node > 0; node--)
        tree[node] = least(tree[2 * node], tree[2 * node + 1]);

    while (tree[1] < NO_CANDIDATE) {
        int32_t at = (int32_t)(uint32_t)tree[1], id = merges->merged_ids[tree[1] >> 32];
        int32_t before = tokens[at].previous, absorbed = tokens[at].next, after = tokens[absorbed].next;
        tokens[at].id = id;
        tokens[at].next = after;
        tokens[after].previous = at;
        set_leaf(tree, leaves + absorbed, NO_CANDIDATE);
        set_leaf(tree, leaves + at, after < count ? candidate(merges, id, tokens[after].id, at) : NO_CANDIDATE);
        if (before >= 0) set_leaf(tree, leaves + before, candidate(merges, tokens[before].id, id, before));
    }
    return tokens;
}

/* A run of tokens is the result for its symbols exactly if every two neighbours are the result for theirs: the first
 * merge across a border would also be made with those two alone. So a long word is merged a window at a time. Each
 * window starts a few tokens back, and fits if it finds the first of those tokens again. */
static void merge_long_word(lm_ids *out, lm_model_scratch *scratch, const lm_merges *merges, const int32_t *symbols,
                            int32_t count) {
    int32_t *ids = lm_ids_reserve(out, count), *starts = lm_scratch_array(scratch, STARTS, count + 1, sizeof *starts);
    int32_t made = starts[0] = 0;
    for (int32_t end = 0; end < count; starts[made] = end) {
        end = count - end > WINDOW ? end + WINDOW : count;
        const token *tokens;
        int32_t kept;
        for (int64_t overlap = FIRST_OVERLAP;; overlap *= 2) {
            kept = made > overlap ? made - (int32_t)overlap : 0;
            tokens = merge_window(scratch, merges, symbols + starts[kept], end - starts[kept]);
            if (kept == 0 || tokens[0].next == starts[kept + 1] - starts[kept]) break;
        }
        made = kept;
        for (int32_t start = starts[kept], at = 0; start + at < end; at = tokens[at].next) {
            ids[made] = tokens[at].id;
            starts[made++] = start + at;
        }
    }
    out->count += made;
}

void lm_merge(lm_ids *out, lm_model_scratch *scratch, const lm_merges *merges, const int32_t *symbols, int32_t count) {
    if (merges->count == 0 || count < 2) {
        memcpy(lm_ids_reserve(out, count), symbols, (size_t)count * sizeof *symbols);
        out->count += count;
    } else if (count > WINDOW) {
        merge_long_word(out, scratch, merges, symbols, count);
    } else {
        const token *tokens = merge_window(scratch, merges, symbols, count);
        for (int32_t at = 0; at < count; at = tokens[at].next)
            lm_ids_push(out, tokens[at].id);
    }
}
