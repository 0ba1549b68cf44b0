/* Unigram finds the segmentation with the highest sum of scores. Ties between segmentations are common, and Hugging
 * Face settles them by rounding and by order, so both are kept: double sums from the left, and the earliest start
 * wins. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/text/components.h"
#include "common/text/trie.h"
#include "common/text/unicode/utf8.h"

enum { MAX_PIECE_BYTES = 1024 }; /* It bounds the work for each byte of text. */
enum { LONGEST_CHARACTER = 4 };
static const double UNKNOWN_PENALTY = 10, MAX_SCORE = 1e100; /* The bound on scores keeps sums finite. */

typedef struct {
    double score;
    int32_t id, bytes;
} piece;

typedef struct {
    const lm_vocabulary *vocabulary;
    lm_trie spellings;
    piece *pieces;      /* They are indexed by the spelling's node. Index -n is an unknown character of n bytes. */
    int32_t unknown_id; /* It is -1 if there is none. */
    bool falls_back_to_bytes;
} unigram;

/* An edge is a piece at a position in the word. */
typedef struct {
    int32_t start, node;
} edge;

/* This is the best path to a position, given by the node of its last piece. */
typedef struct {
    double score;
    int32_t node;
} path_end;

/* This appends the edges that begin at `start`. Whether a key ends at a node is as good as random, so that is no
 * branch. */
static inline edge *find_edges(edge *next, const unigram *model, lm_span word, int32_t start) {
    const uint32_t *units = model->spellings.units;
    int character = lm_utf8_length(word.data[start]);
    uint32_t unit = units[0], known = 0;
    for (int64_t at = start; at < word.bytes; at++) {
        uint32_t node = (unit >> LM_TRIE_BASE_SHIFT) + word.data[at];
        unit = units[node];
        if ((unit & LM_TRIE_LABEL) != word.data[at]) break;
        uint32_t ends = (unit & LM_TRIE_KEY_ENDS) != 0;
        __builtin_prefetch(&model->pieces[node & -ends]);
        *next = (edge){start, (int32_t)node};
        next += ends;
        known |= ends & (at + 1 - start == character);
    }
    *next = (edge){start, -character};
    return next + !known;
}

/* This says whether an unknown character was ever the best. */
static bool follow_edges(path_end *best, const piece *pieces, const edge *edges, const edge *end) {
    int32_t winners = 0;
    for (const edge *e = edges; e < end; e++) {
        path_end *target = &best[e->start + pieces[e->node].bytes];
        double score = best[e->start].score + pieces[e->node].score;
        int32_t wins = -(int32_t)(score > target->score);
        target->node ^= (target->node ^ e->node) & wins;
        target->score = score > target->score ? score : target->score;
        winners |= e->node & wins;
    }
    return winners < 0;
}

/* The edges are listed first, so that their pieces come from memory together. */
static void find_best_paths(path_end *best, lm_model_scratch *scratch, const unigram *model, lm_span word) {
    enum { EDGES_AT_ONCE = 256 };
    edge edges[EDGES_AT_ONCE + MAX_PIECE_BYTES + 1];
    for (int64_t at = 0; at <= word.bytes; at++)
        best[at] = (path_end){at == 0 ? 0 : -INFINITY};
    for (int32_t start = 0; start < word.bytes;) {
        edge *end = edges;
        for (; start < word.bytes && end < edges + EDGES_AT_ONCE; start += lm_utf8_length(word.data[start]))
            end = find_edges(end, model, word, start);
        if (follow_edges(best, model->pieces, edges, end) && model->unknown_id < 0) scratch->lacks_unknown = true;
    }
}

/* Consecutive unknown pieces become one, which is then looked up like any other. This writes backwards from `ids`. */
static int32_t *prepend_unknown(int32_t *ids, const unigram *model, lm_span run) {
    int32_t id = lm_vocabulary_find(model->vocabulary, run);
    if (id < 0 && model->falls_back_to_bytes && lm_vocabulary_has_bytes(model->vocabulary, run)) {
        for (int64_t i = run.bytes - 1; i >= 0; i--)
            *--ids = model->vocabulary->byte_ids[run.data[i]];
    } else {
        *--ids = id < 0 ? model->unknown_id : id;
    }
    return ids;
}

static void encode(lm_ids *out, lm_model_scratch *scratch, const void *state, lm_span word) {
    const unigram *model = state;
    path_end *best = lm_scratch_array(scratch, 0, word.bytes + 1, sizeof *best);
    find_best_paths(best, scratch, model, word);

    int32_t *buffer = lm_ids_reserve(out, word.bytes);
    int32_t *first = buffer + word.bytes; /* The path is read from its end, into the end of the buffer. */
    for (int64_t end = word.bytes, start; end > 0; end = start) {
        const piece *last = &model->pieces[best[end].node];
        start = end - last->bytes;
        if (last->id != model->unknown_id) {
            *--first = last->id;
            continue;
        }
        while (start > 0 && model->pieces[best[start].node].id == last->id)
            start -= model->pieces[best[start].node].bytes;
        first = prepend_unknown(first, model, lm_span_part(word, start, end));
    }
    int64_t count = buffer + word.bytes - first;
    memmove(buffer, first, (size_t)count * sizeof *buffer);
    out->count += count;
}

/* Hugging Face reads a number as (double)digits / 10^n. That rounds twice when the digits exceed 2^53, and the last
 * bit decides ties. Files hold the shortest digits that give the number, so they can be found again. */
static double as_reference_reads(double score) {
    char text[32];
    for (int decimals = 14; decimals <= 16; decimals++) {
        snprintf(text, sizeof text, "%.*e", decimals, fabs(score));
        if (strtod(text, NULL) != fabs(score)) continue;
        if (decimals == 14) break;
        char *exponent;
        text[1] = text[0];
        uint64_t digits = strtoull(text + 1, &exponent, 10);
        long scale = decimals - strtol(exponent + 1, NULL, 10);
        return scale > 0 && scale <= 22 ? copysign((double)digits / pow(10, (double)scale), score) : score;
    }
    return score;
}

static lm_status read_pieces(unigram *model, lm_trie_key *keys, double *scores, const json_t *vocab, lm_error *err) {
    double lowest = INFINITY;
    for (size_t id = 0; id < json_array_size(vocab); id++) {
        json_t *entry = json_array_get(vocab, id), *text = json_array_get(entry, 0), *score = json_array_get(entry, 1);
        if (!json_is_number(score) || fabs(json_number_value(score)) > MAX_SCORE)
            return lm_refuse(err, "vocab[%zu] " LM_DAMAGED, id);
        if (json_string_length(text) > MAX_PIECE_BYTES)
            return lm_refuse(err, "vocab[%zu]: a piece of more than %d bytes " LM_UNSUPPORTED, id, MAX_PIECE_BYTES);
        keys[id] = (lm_trie_key){lm_json_span(text), (int32_t)id};
        scores[id] = as_reference_reads(json_number_value(score));
        lowest = fmin(lowest, scores[id]);
    }
    if (!lm_trie_build(&model->spellings, keys, (int64_t)json_array_size(vocab)))
        return lm_refuse(err, "a vocabulary with more than %d different prefixes " LM_UNSUPPORTED, LM_MAX_TRIE_NODES);
    piece *table = lm_alloc_table((size_t)(LONGEST_CHARACTER + model->spellings.node_count) * sizeof *table, 0);
    model->pieces = table + LONGEST_CHARACTER;
    for (int bytes = 1; bytes <= LONGEST_CHARACTER; bytes++)
        model->pieces[-bytes] = (piece){lowest - UNKNOWN_PENALTY, model->unknown_id, bytes};
    for (int64_t node = 0; node < model->spellings.node_count; node++) {
        int32_t id = model->spellings.values[node];
        if (id >= 0)
            model->pieces[node] = (piece){
                scores[id], id, (int32_t)json_string_length(json_array_get(json_array_get(vocab, (size_t)id), 0))};
    }
    return LM_OK;
}

static lm_status load(void **state, json_t *json, const lm_vocabulary *vocabulary, lm_error *err) {
    unigram *model = *state = lm_alloc(1, sizeof *model);
    json_t *vocab = json_object_get(json, "vocab");
    int64_t count = (int64_t)json_array_size(vocab);
    if (count == 0) return lm_refuse(err, "vocab " LM_DAMAGED);
    model->vocabulary = vocabulary;
    model->falls_back_to_bytes = lm_json_is_on(json, "byte_fallback");
    model->unknown_id = lm_tokenizer_json_id(json_object_get(json, "unk_id"));
    if (model->unknown_id >= count) return lm_refuse(err, "unk_id " LM_DAMAGED);
    double *scores = lm_alloc(count, sizeof *scores);
    lm_trie_key *keys = lm_alloc(count, sizeof *keys);
    lm_status status = read_pieces(model, keys, scores, vocab, err);
    free(scores);
    free(keys);
    return status;
}

static void release(void *state) {
    unigram *model = state;
    lm_trie_free(&model->spellings);
    if (model->pieces) free(model->pieces - LONGEST_CHARACTER);
    free(model);
}

const lm_text_model_kind lm_unigram = {"Unigram", load, release, encode};
