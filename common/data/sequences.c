#include "common/data/sequences.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "kernels/counts.h"

const char *const lm_layout_names[] = {"pad", "pack", "stream", NULL};

lm_layout lm_layout_named(const char *name) {
    for (int layout = 0; name && lm_layout_names[layout]; layout++)
        if (strcmp(name, lm_layout_names[layout]) == 0) return (lm_layout)layout;
    return LM_LAYOUT_DEFAULT;
}

lm_layout lm_layout_resolve(lm_layout layout, const lm_corpus *corpus) {
    if (layout != LM_LAYOUT_DEFAULT) return layout;
    return lm_corpus_is_divided(corpus) ? LM_LAYOUT_PAD : LM_LAYOUT_STREAM;
}

static lm_status refuse_id(const lm_sequence_reader *reader, const char *unit, int64_t index, int64_t id,
                           lm_error *err) {
    return lm_refuse(err,
                     "%s: %s %" PRId64 " (counting from 0): id %" PRId64 " is beyond the model's vocabulary of %" PRId64
                     "; set vocab_size to at least %" PRId64 " in the model config",
                     reader->corpus->path, unit, index, id, reader->vocab_size, id + 1);
}

static lm_status count_sequences(lm_sequence_reader *reader, lm_error *err) {
    const lm_corpus *corpus = reader->corpus;
    int64_t length = reader->max_length;
    if (corpus->tokens == 0) return lm_refuse(err, "%s: holds no tokens; name data that is not empty", corpus->path);
    if (reader->layout != LM_LAYOUT_STREAM && corpus->documents == 0)
        return lm_refuse(err,
                         "%s: --layout %s needs document offsets, and a bare .bin has none; use --layout stream, or "
                         "make a dataset of it with lm-shard",
                         corpus->path, lm_layout_names[reader->layout]);
    if (reader->layout == LM_LAYOUT_PAD && length < 2)
        return lm_refuse(err,
                         "%s: --layout pad has no target in sequences of one token; set --max_length to at least 2",
                         corpus->path);
    reader->count = reader->layout == LM_LAYOUT_PAD ? corpus->documents : (corpus->tokens - 1) / length;
    if (reader->count > 0) return LM_OK;
    return lm_refuse(err,
                     "%s: %" PRId64 " tokens, but one sequence of --layout %s takes %" PRId64
                     "; lower --max_length or use more data",
                     corpus->path, corpus->tokens, lm_layout_names[reader->layout], length + 1);
}

lm_status lm_sequence_reader_open(lm_sequence_reader *reader, lm_corpus *corpus, const lm_loader_spec *spec,
                                  lm_error *err) {
    *reader = (lm_sequence_reader){corpus, lm_layout_resolve(spec->layout, corpus), spec->max_length, spec->vocab_size};
    LM_TRY(count_sequences(reader, err));
    if (corpus->highest_id >= reader->vocab_size)
        return refuse_id(reader, "document", corpus->highest_id_document, corpus->highest_id, err);
    reader->ids = lm_alloc(reader->max_length + 1, sizeof *reader->ids);
    reader->starts = lm_alloc(reader->max_length + 1, sizeof *reader->starts);
    return LM_OK;
}

void lm_sequence_reader_close(lm_sequence_reader *reader) {
    free(reader->ids);
    free(reader->starts);
    *reader = (lm_sequence_reader){0};
}

static lm_status refuse_offsets(const lm_sequence_reader *reader, int64_t document, lm_error *err) {
    return lm_refuse(err, "%s: document %" PRId64 ": the index has offsets out of order; copy or make it again",
                     reader->corpus->path, document);
}

lm_status lm_sequence_locate(lm_sequence_reader *reader, lm_sequence *sequence, int64_t number, lm_error *err) {
    int64_t length = reader->max_length;
    if (reader->layout == LM_LAYOUT_PAD) {
        int64_t bounds[2];
        LM_TRY(lm_corpus_document_starts(reader->corpus, bounds, number, 2, err));
        *sequence =
            (lm_sequence){bounds[0], lm_min(bounds[1] - bounds[0], length), .last = bounds[1] - 1, .document = number};
        return LM_OK;
    }
    *sequence = (lm_sequence){number * length, length + 1, .last = (number + 1) * length};
    if (reader->layout == LM_LAYOUT_STREAM) return LM_OK;
    int64_t last_document;
    LM_TRY(lm_corpus_find_document(reader->corpus, &sequence->document, sequence->first, err));
    LM_TRY(lm_corpus_find_document(reader->corpus, &last_document, sequence->last, err));
    sequence->cuts = last_document - sequence->document;
    return sequence->cuts >= 0 && sequence->cuts <= length ? LM_OK : refuse_offsets(reader, sequence->document, err);
}

static lm_status check_ids(const lm_sequence_reader *reader, const lm_sequence *sequence, lm_error *err) {
    for (int64_t i = 0; i < sequence->length; i++) {
        int64_t id = (uint32_t)reader->ids[i];
        if (id < reader->vocab_size) continue;
        int64_t position = i == sequence->length - 1 ? sequence->last : sequence->first + i, document;
        if (reader->corpus->documents == 0) return refuse_id(reader, "token", position, id, err);
        LM_TRY(lm_corpus_find_document(reader->corpus, &document, position, err));
        return refuse_id(reader, "document", document, id, err);
    }
    return LM_OK;
}

lm_status lm_sequence_read(lm_sequence_reader *reader, const lm_sequence *sequence, lm_error *err) {
    int64_t end = sequence->length - 1;
    LM_TRY(lm_corpus_read(reader->corpus, reader->ids, sequence->first, sequence->length, err));
    if (sequence->last != sequence->first + end)
        LM_TRY(lm_corpus_read(reader->corpus, reader->ids + end, sequence->last, 1, err));
    return check_ids(reader, sequence, err);
}

static void append_segment(lm_batch *batch, const int32_t *ids, int64_t tokens, uint64_t first_token_index) {
    int32_t positions = (int32_t)tokens - 1;
    if (positions == 0) return;
    memcpy(batch->tokens + batch->count, ids, (size_t)positions * sizeof *ids);
    memcpy(batch->targets + batch->count, ids + 1, (size_t)positions * sizeof *ids);
    for (int32_t i = 0; i < positions; i++) {
        batch->positions[batch->count + i] = i;
        batch->token_index[batch->count + i] = (int64_t)(first_token_index + (uint64_t)i);
    }
    batch->count += positions;
    batch->cu_seqlens[++batch->sequences] = (int32_t)batch->count;
}

lm_status lm_sequence_append(lm_sequence_reader *reader, lm_batch *batch, const lm_sequence *sequence, int64_t index,
                             lm_error *err) {
    int64_t *ends = reader->starts; /* Each piece ends at one of these. */
    LM_TRY(lm_sequence_read(reader, sequence, err));
    if (sequence->cuts > 0) {
        LM_TRY(lm_corpus_document_starts(reader->corpus, ends, sequence->document + 1, sequence->cuts, err));
        if (ends[0] <= sequence->first || ends[sequence->cuts - 1] > sequence->last)
            return refuse_offsets(reader, sequence->document, err);
    }
    ends[sequence->cuts] = sequence->first + sequence->length;
    for (int64_t piece = 0, start = sequence->first; piece <= sequence->cuts; start = ends[piece++])
        append_segment(batch, reader->ids + (start - sequence->first), ends[piece] - start,
                       (uint64_t)index * (uint64_t)reader->max_length + (uint64_t)(start - sequence->first));
    return LM_OK;
}
