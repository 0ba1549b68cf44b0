#include "common/data/rows.h"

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
    return corpus->documents > 0 ? LM_LAYOUT_PAD : LM_LAYOUT_STREAM;
}

static lm_status refuse_id(const lm_rows *rows, const char *unit, int64_t place, int64_t id, lm_error *err) {
    return lm_refuse(err,
                     "%s: %s %" PRId64 " (counting from 0): id %" PRId64 " is beyond the model's vocabulary of %" PRId64
                     "; set vocab_size to at least %" PRId64 " in the model config",
                     rows->corpus->path, unit, place, id, rows->vocab_size, id + 1);
}

static lm_status count_rows(lm_rows *rows, lm_error *err) {
    const lm_corpus *corpus = rows->corpus;
    int64_t length = rows->max_length;
    if (corpus->tokens == 0) return lm_refuse(err, "%s: holds no tokens; name data that is not empty", corpus->path);
    if (rows->layout != LM_LAYOUT_STREAM && corpus->documents == 0)
        return lm_refuse(err,
                         "%s: --layout %s needs document offsets, and a bare .bin has none; use --layout stream, or "
                         "make a dataset of it with lm-shard",
                         corpus->path, lm_layout_names[rows->layout]);
    if (rows->layout == LM_LAYOUT_PAD && length < 2)
        return lm_refuse(err, "%s: --layout pad has no target in rows of one token; set --max_length to at least 2",
                         corpus->path);
    rows->count = rows->layout == LM_LAYOUT_PAD ? corpus->documents : (corpus->tokens - 1) / length;
    if (rows->count > 0) return LM_OK;
    return lm_refuse(err,
                     "%s: %" PRId64 " tokens, but one row of --layout %s takes %" PRId64
                     "; lower --max_length or use more data",
                     corpus->path, corpus->tokens, lm_layout_names[rows->layout], length + 1);
}

lm_status lm_rows_open(lm_rows *rows, lm_corpus *corpus, const lm_loader_spec *spec, lm_error *err) {
    *rows = (lm_rows){corpus, lm_layout_resolve(spec->layout, corpus), spec->max_length, spec->vocab_size};
    LM_TRY(count_rows(rows, err));
    if (corpus->highest_id >= rows->vocab_size)
        return refuse_id(rows, "document", corpus->highest_id_document, corpus->highest_id, err);
    rows->ids = lm_alloc(rows->max_length + 1, sizeof *rows->ids);
    rows->starts = lm_alloc(rows->max_length + 1, sizeof *rows->starts);
    return LM_OK;
}

void lm_rows_close(lm_rows *rows) {
    free(rows->ids);
    free(rows->starts);
    *rows = (lm_rows){0};
}

static lm_status refuse_offsets(const lm_rows *rows, int64_t document, lm_error *err) {
    return lm_refuse(err, "%s: document %" PRId64 ": the index has offsets out of order; copy or make it again",
                     rows->corpus->path, document);
}

lm_status lm_rows_locate(lm_rows *rows, lm_row *row, int64_t number, lm_error *err) {
    int64_t length = rows->max_length;
    if (rows->layout == LM_LAYOUT_PAD) {
        int64_t bounds[2];
        LM_TRY(lm_corpus_document_starts(rows->corpus, bounds, number, 2, err));
        *row = (lm_row){bounds[0], lm_min(bounds[1] - bounds[0], length), .last = bounds[1] - 1, .document = number};
        return LM_OK;
    }
    *row = (lm_row){number * length, length + 1, .last = (number + 1) * length};
    if (rows->layout == LM_LAYOUT_STREAM) return LM_OK;
    int64_t last_document;
    LM_TRY(lm_corpus_find_document(rows->corpus, &row->document, row->first, err));
    LM_TRY(lm_corpus_find_document(rows->corpus, &last_document, row->last, err));
    row->cuts = last_document - row->document;
    return row->cuts >= 0 && row->cuts <= length ? LM_OK : refuse_offsets(rows, row->document, err);
}

static lm_status check_ids(const lm_rows *rows, const lm_row *row, lm_error *err) {
    for (int64_t i = 0; i < row->length; i++) {
        int64_t id = (uint32_t)rows->ids[i];
        if (id < rows->vocab_size) continue;
        int64_t position = i == row->length - 1 ? row->last : row->first + i, document;
        if (rows->corpus->documents == 0) return refuse_id(rows, "token", position, id, err);
        LM_TRY(lm_corpus_find_document(rows->corpus, &document, position, err));
        return refuse_id(rows, "document", document, id, err);
    }
    return LM_OK;
}

lm_status lm_rows_read(lm_rows *rows, const lm_row *row, lm_error *err) {
    int64_t end = row->length - 1;
    LM_TRY(lm_corpus_read(rows->corpus, rows->ids, row->first, row->length, err));
    if (row->last != row->first + end) LM_TRY(lm_corpus_read(rows->corpus, rows->ids + end, row->last, 1, err));
    return check_ids(rows, row, err);
}

static void append_sequence(lm_batch *batch, const int32_t *ids, int64_t tokens, uint64_t first_place) {
    int32_t positions = (int32_t)tokens - 1;
    if (positions == 0) return;
    memcpy(batch->tokens + batch->count, ids, (size_t)positions * sizeof *ids);
    memcpy(batch->targets + batch->count, ids + 1, (size_t)positions * sizeof *ids);
    for (int32_t i = 0; i < positions; i++) {
        batch->positions[batch->count + i] = i;
        batch->token_index[batch->count + i] = (int64_t)(first_place + (uint64_t)i);
    }
    batch->count += positions;
    batch->cu_seqlens[++batch->sequences] = (int32_t)batch->count;
}

lm_status lm_rows_append(lm_rows *rows, lm_batch *batch, const lm_row *row, int64_t index, lm_error *err) {
    int64_t *ends = rows->starts; /* of each piece */
    LM_TRY(lm_rows_read(rows, row, err));
    if (row->cuts > 0) {
        LM_TRY(lm_corpus_document_starts(rows->corpus, ends, row->document + 1, row->cuts, err));
        if (ends[0] <= row->first || ends[row->cuts - 1] > row->last) return refuse_offsets(rows, row->document, err);
    }
    ends[row->cuts] = row->first + row->length;
    for (int64_t piece = 0, start = row->first; piece <= row->cuts; start = ends[piece++])
        append_sequence(batch, rows->ids + (start - row->first), ends[piece] - start,
                        (uint64_t)index * (uint64_t)rows->max_length + (uint64_t)(start - row->first));
    return LM_OK;
}
