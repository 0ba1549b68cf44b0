/* Unigram: the segmentation with the highest sum of scores. Ties between segmentations are common, and Hugging Face
 * settles them by rounding and by order, so both are kept: double sums from the left, and the earliest start wins. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/text/components.h"
#include "common/text/trie.h"
#include "common/text/utf8.h"

enum { MAX_PIECE_BYTES = 1024 };                             /* bounds the work for each byte of text */
static const double UNKNOWN_PENALTY = 10, MAX_SCORE = 1e100; /* sums stay finite */

typedef struct {
    const lm_vocabulary *vocabulary;
    lm_trie pieces;
    double *scores; /* by id + 1; the first is minus infinity */
    double unknown_score;
    int32_t unknown_id; /* -1 if there is none */
    bool falls_back_to_bytes;
} unigram;

/* The best path to a position, by its last piece. */
typedef struct {
    double score;
    int32_t id;
    int32_t bytes;
} path_end;

/* Which path wins is as good as random, so there is no branch. */
static inline void offer(path_end *best, double score, int32_t id, int64_t bytes) {
    path_end choices[2] = {*best, {score, id, (int32_t)bytes}};
    *best = choices[score > best->score];
}

static void find_best_paths(path_end *best, lm_model_scratch *scratch, const unigram *model, lm_span word) {
    for (int64_t at = 0; at <= word.bytes; at++)
        best[at] = (path_end){at == 0 ? 0 : -INFINITY};
    for (int64_t start = 0, character; start < word.bytes; start += character) {
        character = lm_utf8_length(word.data[start]);
        double score = best[start].score;
        bool known = false;
        int32_t node = 0;
        for (int64_t end = start + 1; end <= word.bytes; end++) {
            node = lm_trie_step(&model->pieces, node, word.data[end - 1]);
            if (node < 0) break;
            int32_t id = model->pieces.nodes[node].value;
            offer(&best[end], score + model->scores[id + 1], id, end - start);
            known |= (end - start == character) & (id >= 0);
        }
        if (known) continue;
        offer(&best[start + character], score + model->unknown_score, model->unknown_id, character);
        scratch->lacks_unknown |= best[start + character].id < 0;
    }
}

/* Unknown pieces in a row become one, which is then looked up like any other. Writes backwards from `ids`. */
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

    int32_t *room = lm_ids_room(out, word.bytes);
    int32_t *first = room + word.bytes; /* the path is read from its end, into the end of the room */
    for (int64_t end = word.bytes, start; end > 0; end = start) {
        start = end - best[end].bytes;
        if (best[end].id != model->unknown_id) {
            *--first = best[end].id;
            continue;
        }
        while (start > 0 && best[start].id == model->unknown_id)
            start -= best[start].bytes;
        first = prepend_unknown(first, model, lm_span_part(word, start, end));
    }
    int64_t count = room + word.bytes - first;
    memmove(room, first, (size_t)count * sizeof *room);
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
        long places = decimals - strtol(exponent + 1, NULL, 10);
        return places > 0 && places <= 22 ? copysign((double)digits / pow(10, (double)places), score) : score;
    }
    return score;
}

static lm_status read_pieces(unigram *model, lm_trie_key *keys, const json_t *vocab, lm_error *err) {
    double lowest = INFINITY;
    for (size_t id = 0; id < json_array_size(vocab); id++) {
        json_t *entry = json_array_get(vocab, id), *text = json_array_get(entry, 0), *score = json_array_get(entry, 1);
        if (!json_is_number(score) || fabs(json_number_value(score)) > MAX_SCORE)
            return lm_refuse(err, "vocab[%zu] " LM_DAMAGED, id);
        if (json_string_length(text) > MAX_PIECE_BYTES)
            return lm_refuse(err, "vocab[%zu]: a piece of more than %d bytes " LM_UNSUPPORTED, id, MAX_PIECE_BYTES);
        keys[id] = (lm_trie_key){lm_json_span(text), (int32_t)id};
        model->scores[id + 1] = as_reference_reads(json_number_value(score));
        lowest = fmin(lowest, model->scores[id + 1]);
    }
    model->unknown_score = lowest - UNKNOWN_PENALTY;
    return LM_OK;
}

static lm_status load(void **state, json_t *json, const lm_vocabulary *vocabulary, lm_error *err) {
    unigram *model = *state = lm_alloc(1, sizeof *model);
    json_t *vocab = json_object_get(json, "vocab");
    int64_t count = (int64_t)json_array_size(vocab);
    if (count == 0) return lm_refuse(err, "vocab " LM_DAMAGED);
    model->vocabulary = vocabulary;
    model->falls_back_to_bytes = lm_setting_is_on(json, "byte_fallback");
    model->unknown_id = lm_tokenizer_json_id(json_object_get(json, "unk_id"));
    if (model->unknown_id >= count) return lm_refuse(err, "unk_id " LM_DAMAGED);
    model->scores = lm_alloc(count + 1, sizeof *model->scores);
    model->scores[0] = -INFINITY;
    lm_trie_key *keys = lm_alloc(count, sizeof *keys);
    lm_status status = read_pieces(model, keys, vocab, err);
    if (!status) lm_trie_build(&model->pieces, keys, count);
    free(keys);
    return status;
}

static void release(void *state) {
    unigram *model = state;
    lm_trie_free(&model->pieces);
    free(model->scores);
    free(model);
}

const lm_text_model_kind lm_unigram = {"Unigram", load, release, encode};
