#include "common/text/trie.h"

#include <stdlib.h>

enum { FAN_OUT = 256, SEARCH_WINDOW = 2 * FAN_OUT, FREE = FAN_OUT /* FREE is the label of an unused node. */ };

/* keys[first, end) share `depth` bytes, which lead to `node`. */
typedef struct {
    int32_t node;
    int64_t depth, first, end;
} subtree;

typedef struct {
    uint32_t unit;
    int32_t value;
    bool is_base;
} draft_node;

typedef struct {
    draft_node *nodes;
    int64_t node_count, node_capacity, search_start;
    subtree *pending;
    int64_t pending_count, pending_capacity;
} builder;

static int compare_keys(const void *left, const void *right) {
    const lm_trie_key *a = left, *b = right;
    int64_t shared = a->text.bytes < b->text.bytes ? a->text.bytes : b->text.bytes;
    int order = memcmp(a->text.data, b->text.data, (size_t)shared);
    if (order) return order;
    if (a->text.bytes != b->text.bytes) return a->text.bytes < b->text.bytes ? -1 : 1;
    return (a->value > b->value) - (a->value < b->value);
}

static void extend(builder *b, int64_t node_count) {
    b->nodes = lm_grow(b->nodes, &b->node_capacity, node_count, sizeof *b->nodes);
    while (b->node_count < node_count)
        b->nodes[b->node_count++] = (draft_node){FREE, -1};
}

/* This takes the first fit, but never 0, the base of a node without children. Gaps far behind the end are given up,
 * which keeps the build linear. */
static int32_t find_base(builder *b, const uint8_t *labels, int count) {
    if (b->search_start < b->node_count - SEARCH_WINDOW) b->search_start = b->node_count - SEARCH_WINDOW;
    while (b->search_start < b->node_count && b->nodes[b->search_start].unit != FREE)
        b->search_start++;
    for (int64_t base = b->search_start > labels[0] ? b->search_start - labels[0] : 1;; base++) {
        if (base + FAN_OUT > b->node_count) extend(b, base + FAN_OUT); /* A step then needs no bounds check. */
        if (b->nodes[base].is_base) continue;
        int fitted = 0;
        while (fitted < count && b->nodes[base + labels[fitted]].unit == FREE)
            fitted++;
        if (fitted == count) return (int32_t)base;
    }
}

static void push(builder *b, subtree tree) {
    b->pending = lm_grow(b->pending, &b->pending_capacity, b->pending_count + 1, sizeof *b->pending);
    b->pending[b->pending_count++] = tree;
}

static void lay_out_children(builder *b, subtree tree, const lm_trie_key *keys) {
    for (; tree.first < tree.end && keys[tree.first].text.bytes == tree.depth; tree.first++) {
        b->nodes[tree.node].value = keys[tree.first].value;
        b->nodes[tree.node].unit |= LM_TRIE_KEY_ENDS;
    }
    uint8_t labels[FAN_OUT];
    int64_t starts[FAN_OUT + 1];
    int count = 0;
    for (int64_t i = tree.first; i < tree.end; i++) {
        uint8_t label = keys[i].text.data[tree.depth];
        if (count > 0 && labels[count - 1] == label) continue;
        labels[count] = label;
        starts[count++] = i;
    }
    if (count == 0) return;
    starts[count] = tree.end;
    int32_t base = find_base(b, labels, count);
    b->nodes[base].is_base = true;
    b->nodes[tree.node].unit |= (uint32_t)base << LM_TRIE_BASE_SHIFT;
    for (int i = 0; i < count; i++) {
        b->nodes[base + labels[i]].unit = labels[i];
        push(b, (subtree){base + labels[i], tree.depth + 1, starts[i], starts[i + 1]});
    }
}

/* The build goes depth first, so that the nodes along a word lie close together. */
bool lm_trie_build(lm_trie *trie, lm_trie_key *keys, int64_t count) {
    qsort(keys, (size_t)count, sizeof *keys, compare_keys);
    builder b = {.search_start = 1};
    extend(&b, FAN_OUT);
    push(&b, (subtree){.end = count});
    while (b.pending_count > 0 && b.node_count <= LM_MAX_TRIE_NODES)
        lay_out_children(&b, b.pending[--b.pending_count], keys);
    *trie = (lm_trie){lm_alloc(b.node_count, sizeof *trie->units), lm_alloc(b.node_count, sizeof *trie->values),
                      b.node_count};
    for (int64_t node = 0; node < b.node_count; node++) {
        trie->units[node] = b.nodes[node].unit;
        trie->values[node] = b.nodes[node].value;
    }
    free(b.pending);
    free(b.nodes);
    return b.node_count <= LM_MAX_TRIE_NODES;
}

void lm_trie_free(lm_trie *trie) {
    free(trie->units);
    free(trie->values);
}

int32_t lm_trie_longest(const lm_trie *trie, lm_span text, int64_t *bytes) {
    int32_t node = 0, value = -1;
    *bytes = 0;
    for (int64_t i = 0; i < text.bytes; i++) {
        node = lm_trie_step(trie, node, text.data[i]);
        if (node < 0) break;
        if (trie->values[node] < 0) continue;
        value = trie->values[node];
        *bytes = i + 1;
    }
    return value;
}
