#include "evaluate/scoring/eval_loader.h"

#include "common/formats/run_record.h"

static bool reads_by_document(const lm_eval_loader *loader) {
    return loader->spec.layout == LM_LAYOUT_PAD;
}

static bool is_inside_text(const lm_eval_cursor *at) {
    return at->reached < at->last;
}

static bool has_ended(const lm_eval_loader *loader) {
    const lm_eval_cursor *at = &loader->at;
    if (!loader->spec.stride) return at->sequence == loader->reader.count;
    return !is_inside_text(at) && at->documents == (reads_by_document(loader) ? loader->corpus->documents : 1);
}

static lm_status add_sequence(lm_eval_requests *requests, lm_eval_loader *loader, lm_error *err) {
    lm_batch *batch = &loader->segments;
    lm_sequence sequence;
    batch->count = batch->sequences = 0;
    LM_TRY(lm_sequence_locate(&loader->reader, &sequence, loader->at.sequence, err));
    LM_TRY(lm_sequence_append(&loader->reader, batch, &sequence, 0, err));
    loader->at.documents++;
    loader->at.has_unscored |=
        sequence.last != sequence.first + sequence.length - 1 || loader->reader.ids[0] != loader->start_id;
    for (const int32_t *start = batch->cu_seqlens; start < batch->cu_seqlens + batch->sequences; start++) {
        int32_t positions = start[1] - start[0];
        int64_t offset = batch->token_index[*start];
        lm_eval_request request = {0, positions, positions, loader->at.sequence, sequence.first + offset + 1};
        memcpy(lm_eval_requests_add(requests, request), loader->reader.ids + offset,
               (size_t)(positions + 1) * sizeof(int32_t));
    }
    return LM_OK;
}

static lm_status begin_text(lm_eval_loader *loader, lm_error *err) {
    lm_eval_cursor *at = &loader->at;
    int64_t bounds[2] = {0, loader->corpus->tokens};
    if (reads_by_document(loader)) {
        int32_t opening;
        LM_TRY(lm_corpus_document_starts(loader->corpus, bounds, at->documents, 2, err));
        LM_TRY(lm_corpus_read(loader->corpus, &opening, bounds[0], 1, err));
        at->given = opening != loader->start_id || bounds[1] - bounds[0] == 1;
    }
    at->documents++;
    at->reached = at->first = bounds[0] - at->given;
    at->last = bounds[1] - 1;
    return LM_OK;
}

static lm_status add_window(lm_eval_requests *requests, lm_eval_loader *loader, lm_error *err) {
    lm_eval_cursor *at = &loader->at;
    if (!is_inside_text(at)) LM_TRY(begin_text(loader, err));
    int64_t last = lm_min(at->last, lm_max(at->first + loader->spec.max_length, at->reached + loader->spec.stride));
    int64_t first = lm_max(at->first, last - loader->spec.max_length), given = first == at->first ? at->given : 0;
    lm_sequence stored = {first + given, last + 1 - first - given, last};
    LM_TRY(lm_sequence_read(&loader->reader, &stored, err));
    lm_eval_request window = {0, (int32_t)(last - first), (int32_t)(last - at->reached), at->sequence, at->reached + 1};
    int32_t *ids = lm_eval_requests_add(requests, window);
    ids[0] = loader->end_id;
    memcpy(ids + given, loader->reader.ids, (size_t)stored.length * sizeof *ids);
    at->reached = last;
    return LM_OK;
}

static lm_status add_next(lm_eval_requests *requests, lm_eval_loader *loader, lm_error *err) {
    LM_TRY(loader->spec.stride ? add_window(requests, loader, err) : add_sequence(requests, loader, err));
    loader->at.sequence++;
    return LM_OK;
}

/* The papers' loop starts another batch unless it has seen more than max_tokens tokens. It counts each sequence's
 * first. */
static bool legacy_goes_on(const lm_eval_spec *spec, int64_t sequences, int64_t targets) {
    return spec->legacy_rows && (sequences % spec->legacy_rows != 0 || targets + sequences <= spec->max_tokens);
}

static lm_status survey(lm_eval_loader *loader, lm_eval_requests *scratch, lm_error *err) {
    const lm_eval_cursor *at = &loader->at;
    int64_t targets = 0, whole_documents = 0;
    while (!has_ended(loader)) {
        bool counts = targets < loader->spec.max_tokens || (reads_by_document(loader) && is_inside_text(at));
        bool counts_for_legacy =
            loader->legacy_end == at->sequence && legacy_goes_on(&loader->spec, at->sequence, targets);
        if (!counts && !counts_for_legacy) break;
        lm_eval_requests_clear(scratch);
        LM_TRY(add_next(scratch, loader, err));
        targets += scratch->targets;
        loader->positions += scratch->positions;
        loader->max_seqlen = lm_max(loader->max_seqlen, scratch->max_seqlen);
        loader->sequences += counts;
        loader->targets += counts ? scratch->targets : 0;
        loader->legacy_end += counts_for_legacy;
        if (counts) whole_documents = reads_by_document(loader) && !at->has_unscored ? at->documents : 0;
    }
    loader->stops_early = !has_ended(loader) || loader->sequences < at->sequence;
    loader->legacy_lacks_data =
        loader->spec.legacy_rows && has_ended(loader) && targets + at->sequence <= loader->spec.max_tokens;
    if (targets == 0)
        return lm_refuse(err, "%s: every document is empty, so nothing can be scored; use other data",
                         loader->corpus->path);
    return whole_documents ? lm_corpus_text_bytes(loader->corpus, &loader->text_bytes, whole_documents, err) : LM_OK;
}

/* The end token is read off the first document, since data may have documents and no tokenizer. */
static lm_status find_special_ids(lm_eval_loader *loader, lm_error *err) {
    const lm_tokenizer_files *tokenizer = &loader->corpus->tokenizer;
    loader->start_id = tokenizer->vocab_size > 0 ? tokenizer->special[LM_TOKEN_BOS].id : -1;
    if (!loader->spec.stride || !reads_by_document(loader)) return LM_OK;
    int64_t end;
    LM_TRY(lm_corpus_document_starts(loader->corpus, &end, 1, 1, err));
    LM_TRY(lm_sequence_read(&loader->reader, &(lm_sequence){end - 1, 1, end - 1}, err));
    loader->end_id = loader->reader.ids[0];
    return LM_OK;
}

static lm_status open_reader(lm_eval_loader *loader, lm_error *err) {
    lm_eval_spec *spec = &loader->spec;
    lm_corpus *corpus = loader->corpus;
    lm_loader_spec reading = {.layout = spec->layout, .max_length = spec->max_length, .vocab_size = spec->vocab_size};
    if (spec->legacy_rows && spec->layout != LM_LAYOUT_PAD)
        return lm_refuse(err,
                         "%s: --legacy_rows repeats a loop over padded documents, and these are sequences of the %s "
                         "layout; use --layout pad, with data that has documents",
                         corpus->path, lm_layout_names[spec->layout]);
    /* Unlike a sequence, a window may be short. */
    if (spec->stride && reads_by_document(loader)) reading.max_length++;
    if (spec->stride && !reads_by_document(loader))
        reading.max_length = lm_max(1, lm_min(reading.max_length, corpus->tokens - 1));
    return lm_sequence_reader_open(&loader->reader, corpus, &reading, err);
}

lm_status lm_eval_loader_open(lm_eval_loader *loader, lm_corpus *corpus, lm_eval_spec spec, lm_error *err) {
    *loader = (lm_eval_loader){.spec = spec, .corpus = corpus, .segments = lm_batch_alloc(spec.max_length)};
    LM_TRY(open_reader(loader, err));
    LM_TRY(find_special_ids(loader, err));
    lm_eval_requests scratch = {0};
    lm_status status = survey(loader, &scratch, err);
    lm_eval_requests_free(&scratch);
    loader->at = (lm_eval_cursor){0};
    return status;
}

void lm_eval_loader_close(lm_eval_loader *loader) {
    lm_sequence_reader_close(&loader->reader);
    lm_batch_free_arrays(&loader->segments);
    *loader = (lm_eval_loader){0};
}

lm_status lm_eval_loader_next(lm_eval_requests *requests, lm_eval_loader *loader, int64_t sequences, lm_error *err) {
    int64_t end = lm_max(loader->sequences, loader->legacy_end);
    lm_eval_requests_clear(requests);
    for (; loader->at.sequence < end && (sequences > 0 || requests->count == 0); sequences--)
        LM_TRY(add_next(requests, loader, err));
    return LM_OK;
}

static bool has_hash(const json_t *settings, const char *key, const lm_corpus *corpus) {
    json_t *hash = lm_json_hash(corpus->hash);
    bool same = json_equal(json_object_get(settings, key), hash);
    json_decref(hash);
    return same;
}

static bool is_validation_data(const lm_corpus *corpus, const char *checkpoint) {
    json_t *settings = NULL;
    lm_error unused;
    bool same = lm_json_load(&settings, lm_path_join(checkpoint, "../" LM_SETTINGS_FILE).text, 0, &unused) == LM_OK &&
                lm_run_record_validates_on(settings, corpus->hash);
    json_decref(settings);
    return same;
}

/* A run that padded its own data has not chosen to lose most of any other, so there it gives LM_LAYOUT_DEFAULT. */
static lm_layout layout_of_run(const lm_model_source *model, const lm_corpus *corpus) {
    const char *checkpoint = model->folder.text;
    lm_training_state state;
    lm_error unused;
    if (!model->is_checkpoint || lm_checkpoint_read_state(&state, checkpoint, &unused)) return LM_LAYOUT_DEFAULT;
    lm_layout layout = lm_layout_named(json_string_value(json_object_get(state.settings, "layout")));
    bool applies = layout != LM_LAYOUT_PAD || has_hash(state.settings, LM_DATA_HASH_KEY, corpus) ||
                   is_validation_data(corpus, checkpoint);
    json_decref(state.settings);
    return applies ? layout : LM_LAYOUT_DEFAULT;
}

lm_status lm_eval_spec_choose_layout(lm_eval_spec *spec, lm_coverage *coverage, lm_corpus *corpus,
                                     const lm_model_source *model, lm_error *err) {
    /* The papers' loop is defined on padded documents, so asking for it names that layout. */
    bool is_named = spec->layout != LM_LAYOUT_DEFAULT || spec->legacy_rows > 0;
    spec->layout = lm_layout_resolve(spec->layout, corpus);
    *coverage = (lm_coverage){1};
    if (spec->stride) return LM_OK;
    LM_TRY(lm_coverage_measure(coverage, corpus, spec->layout, spec->max_length, err));
    if (is_named || !lm_loses_most_tokens(spec->layout, *coverage)) return LM_OK;
    spec->layout = layout_of_run(model, corpus);
    if (spec->layout == LM_LAYOUT_DEFAULT)
        return lm_refuse_padding(corpus, *coverage, spec->max_length, "--stride N to score in sliding windows, ", err);
    return lm_coverage_measure(coverage, corpus, spec->layout, spec->max_length, err);
}
