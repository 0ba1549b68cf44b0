#include "evaluate/scoring/cutter.h"

#include <stdlib.h>

#include "common/data/rows.h"
#include "kernels/counts.h"

typedef struct {
    int64_t row;
    int64_t documents;   /* that have been begun */
    bool has_unscored;   /* tokens of those documents, other than a start token */
    int64_t first, last; /* the text that windows go over, in the corpus */
    int64_t given;       /* 1 if the end token is put before it, else 0 */
    int64_t reached;     /* the last token that has been a target */
} cursor;

struct lm_cutter_state {
    lm_rows rows;
    lm_batch row; /* one row's sequences */
    int32_t start_id, end_id;
    cursor at;
};

static bool has_documents_as_rows(const lm_cutter *cutter) {
    return cutter->spec.layout == LM_LAYOUT_PAD;
}

static bool is_inside_text(const cursor *at) {
    return at->reached < at->last;
}

static bool has_ended(const lm_cutter *cutter) {
    const cursor *at = &cutter->state->at;
    if (!cutter->spec.stride) return at->row == cutter->state->rows.count;
    return !is_inside_text(at) && at->documents == (has_documents_as_rows(cutter) ? cutter->corpus->documents : 1);
}

static lm_status cut_row(lm_passages *passages, lm_cutter_state *state, lm_error *err) {
    lm_batch *batch = &state->row;
    lm_row row;
    batch->count = batch->sequences = 0;
    LM_TRY(lm_rows_locate(&state->rows, &row, state->at.row, err));
    LM_TRY(lm_rows_append(&state->rows, batch, &row, 0, err));
    state->at.documents++;
    state->at.has_unscored |= row.last != row.first + row.length - 1 || state->rows.ids[0] != state->start_id;
    for (const int32_t *start = batch->cu_seqlens; start < batch->cu_seqlens + batch->sequences; start++) {
        int32_t positions = start[1] - start[0];
        int64_t offset = batch->token_index[*start];
        lm_passage passage = {0, positions, positions, state->at.row, row.first + offset + 1};
        memcpy(lm_passages_add(passages, passage), state->rows.ids + offset, (size_t)(positions + 1) * sizeof(int32_t));
    }
    return LM_OK;
}

static lm_status begin_text(lm_cutter *cutter, lm_error *err) {
    cursor *at = &cutter->state->at;
    int64_t bounds[2] = {0, cutter->corpus->tokens};
    if (has_documents_as_rows(cutter)) {
        int32_t opening;
        LM_TRY(lm_corpus_document_starts(cutter->corpus, bounds, at->documents, 2, err));
        LM_TRY(lm_corpus_read(cutter->corpus, &opening, bounds[0], 1, err));
        at->given = opening != cutter->state->start_id || bounds[1] - bounds[0] == 1;
    }
    at->documents++;
    at->reached = at->first = bounds[0] - at->given;
    at->last = bounds[1] - 1;
    return LM_OK;
}

static lm_status cut_window(lm_passages *passages, lm_cutter *cutter, lm_error *err) {
    lm_cutter_state *state = cutter->state;
    cursor *at = &state->at;
    if (!is_inside_text(at)) LM_TRY(begin_text(cutter, err));
    int64_t last = lm_min(at->last, lm_max(at->first + cutter->spec.max_length, at->reached + cutter->spec.stride));
    int64_t first = lm_max(at->first, last - cutter->spec.max_length), given = first == at->first ? at->given : 0;
    lm_row stored = {first + given, last + 1 - first - given, last};
    LM_TRY(lm_rows_read(&state->rows, &stored, err));
    lm_passage window = {0, (int32_t)(last - first), (int32_t)(last - at->reached), at->row, at->reached + 1};
    int32_t *ids = lm_passages_add(passages, window);
    ids[0] = state->end_id;
    memcpy(ids + given, state->rows.ids, (size_t)stored.length * sizeof *ids);
    at->reached = last;
    return LM_OK;
}

static lm_status cut(lm_passages *passages, lm_cutter *cutter, lm_error *err) {
    LM_TRY(cutter->spec.stride ? cut_window(passages, cutter, err) : cut_row(passages, cutter->state, err));
    cutter->state->at.row++;
    return LM_OK;
}

/* The papers' loop starts another batch unless it has seen more than max_tokens tokens. It counts each row's first. */
static bool legacy_goes_on(const lm_cutting *spec, int64_t rows, int64_t targets) {
    return spec->legacy_rows && (rows % spec->legacy_rows != 0 || targets + rows <= spec->max_tokens);
}

static lm_status survey(lm_cutter *cutter, lm_passages *row, lm_error *err) {
    const cursor *at = &cutter->state->at;
    int64_t targets = 0, whole_documents = 0;
    while (!has_ended(cutter)) {
        bool counts = targets < cutter->spec.max_tokens || (has_documents_as_rows(cutter) && is_inside_text(at));
        bool counts_for_legacy = cutter->legacy_end == at->row && legacy_goes_on(&cutter->spec, at->row, targets);
        if (!counts && !counts_for_legacy) break;
        lm_passages_clear(row);
        LM_TRY(cut(row, cutter, err));
        targets += row->targets;
        cutter->positions += row->positions;
        cutter->longest = lm_max(cutter->longest, row->longest);
        cutter->rows += counts;
        cutter->targets += counts ? row->targets : 0;
        cutter->legacy_end += counts_for_legacy;
        if (counts) whole_documents = has_documents_as_rows(cutter) && !at->has_unscored ? at->documents : 0;
    }
    cutter->stops_early = !has_ended(cutter) || cutter->rows < at->row;
    cutter->legacy_lacks_data =
        cutter->spec.legacy_rows && has_ended(cutter) && targets + at->row <= cutter->spec.max_tokens;
    if (targets == 0)
        return lm_refuse(err, "%s: every document is empty, so nothing can be scored; use other data",
                         cutter->corpus->path);
    return whole_documents ? lm_corpus_text_bytes(cutter->corpus, &cutter->text_bytes, whole_documents, err) : LM_OK;
}

/* The end token is read off the first document, since data may have documents and no tokenizer. */
static lm_status find_special_ids(lm_cutter *cutter, lm_error *err) {
    lm_cutter_state *state = cutter->state;
    const lm_tokenizer_files *tokenizer = &cutter->corpus->tokenizer;
    state->start_id = tokenizer->vocab_size > 0 ? tokenizer->special[LM_TOKEN_BOS].id : -1;
    if (!cutter->spec.stride || !has_documents_as_rows(cutter)) return LM_OK;
    int64_t end;
    LM_TRY(lm_corpus_document_starts(cutter->corpus, &end, 1, 1, err));
    LM_TRY(lm_rows_read(&state->rows, &(lm_row){end - 1, 1, end - 1}, err));
    state->end_id = state->rows.ids[0];
    return LM_OK;
}

static lm_status open_rows(lm_cutter *cutter, lm_error *err) {
    lm_cutting *spec = &cutter->spec;
    lm_corpus *corpus = cutter->corpus;
    lm_loader_spec rows = {.layout = spec->layout, .max_length = spec->max_length, .vocab_size = spec->vocab_size};
    if (spec->legacy_rows && spec->layout != LM_LAYOUT_PAD)
        return lm_refuse(err,
                         "%s: --legacy_rows repeats a loop over padded documents, and these are rows of the %s "
                         "layout; use --layout pad, with data that has documents",
                         corpus->path, lm_layout_names[spec->layout]);
    /* Unlike a row, a window may be short. */
    if (spec->stride && has_documents_as_rows(cutter)) rows.max_length++;
    if (spec->stride && !has_documents_as_rows(cutter))
        rows.max_length = lm_max(1, lm_min(rows.max_length, corpus->tokens - 1));
    return lm_rows_open(&cutter->state->rows, corpus, &rows, err);
}

lm_status lm_cutter_open(lm_cutter *cutter, lm_corpus *corpus, lm_cutting spec, lm_error *err) {
    lm_cutter_state *state = lm_alloc(1, sizeof *state);
    *cutter = (lm_cutter){.spec = spec, .corpus = corpus, .state = state};
    state->row = lm_batch_alloc(spec.max_length);
    LM_TRY(open_rows(cutter, err));
    LM_TRY(find_special_ids(cutter, err));
    lm_passages row = {0};
    lm_status status = survey(cutter, &row, err);
    lm_passages_free(&row);
    state->at = (cursor){0};
    return status;
}

void lm_cutter_close(lm_cutter *cutter) {
    lm_cutter_state *state = cutter->state;
    if (state) {
        lm_rows_close(&state->rows);
        lm_batch_free_arrays(&state->row);
    }
    free(state);
    *cutter = (lm_cutter){0};
}

lm_status lm_cutter_next(lm_passages *passages, lm_cutter *cutter, int64_t rows, lm_error *err) {
    int64_t end = lm_max(cutter->rows, cutter->legacy_end);
    lm_passages_clear(passages);
    for (; cutter->state->at.row < end && (rows > 0 || passages->count == 0); rows--)
        LM_TRY(cut(passages, cutter, err));
    return LM_OK;
}
