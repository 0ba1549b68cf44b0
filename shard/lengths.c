#include "shard/lengths.h"

#include "kernels/counts.h"

enum { WINDOW_DOCUMENTS = 1 << 13 };

static lm_status write_offsets(lm_document_table *table, lm_splitter *splitter, lm_output *out, lm_error *err) {
    int64_t window[WINDOW_DOCUMENTS] = {0}, buffered = 1; /* the leading zero */
    table->offsets[LM_TOKEN_OFFSETS].position = out->bytes;
    while (splitter->end < table->tokens) {
        LM_TRY(lm_splitter_next(splitter, err));
        table->documents++;
        window[buffered++] = splitter->end;
        if (buffered < WINDOW_DOCUMENTS && splitter->end < table->tokens) continue;
        LM_TRY(lm_output_append(out, window, buffered * (int64_t)sizeof *window, err));
        buffered = 0;
    }
    table->highest_id = splitter->highest_id;
    return LM_OK;
}

static lm_status find_documents(lm_shard_inputs *inputs, lm_part *part, lm_meter *meter, lm_error *err) {
    lm_document_table *table = &part->listing.table;
    lm_splitter splitter;
    lm_splitter_open(&splitter, &part->listing, part->marker, meter);
    lm_status status = write_offsets(table, &splitter, &inputs->found_offsets.out, err);
    lm_splitter_close(&splitter);
    LM_TRY(status);
    inputs->highest_id = lm_max(inputs->highest_id, table->highest_id);
    return lm_check_highest_id(table->highest_id, &inputs->tokenizer, part->listing.files.items->path, err);
}

static lm_status verify_offsets(const lm_listing *listing, lm_error *err) {
    lm_input index;
    LM_TRY(lm_input_open(&index, listing->index_path, err));
    lm_status status = lm_document_table_verify(&listing->table, &index, err);
    lm_input_close(&index);
    return status;
}

lm_status lm_survey_documents(lm_shard_inputs *inputs, const char *beside, lm_error *err) {
    int64_t bare_tokens = 0;
    for (int64_t i = 0; i < inputs->part_count; i++) {
        const lm_listing *listing = &inputs->parts[i].listing;
        if (listing->kind == LM_BARE_FILES)
            bare_tokens += listing->table.tokens;
        else
            LM_TRY(verify_offsets(listing, err));
    }
    if (bare_tokens == 0) return LM_OK;
    LM_TRY(lm_scratch_open(&inputs->found_offsets, beside, err));
    lm_meter meter = lm_meter_start("finding documents", bare_tokens);
    for (lm_shard_source *source = inputs->sources; source < inputs->sources + inputs->source_count; source++) {
        for (lm_part *part = inputs->parts + source->first_part; part < inputs->parts + source->end_part; part++) {
            if (part->listing.kind != LM_BARE_FILES) continue;
            LM_TRY(find_documents(inputs, part, &meter, err));
            source->documents += part->listing.table.documents;
        }
    }
    return LM_OK;
}

static lm_status visit_windows(const lm_listing *listing, const lm_input *index, lm_length_visitor visitor,
                               lm_error *err) {
    const lm_document_table *table = &listing->table;
    int64_t tokens[WINDOW_DOCUMENTS + 1], text[WINDOW_DOCUMENTS + 1] = {0};
    for (int64_t first = 0, count; first < table->documents; first += count) {
        count = lm_min(table->documents - first, WINDOW_DOCUMENTS);
        LM_TRY(lm_document_table_read(tokens, table, index, LM_TOKEN_OFFSETS, first, count + 1, err));
        if (listing->kind != LM_BARE_FILES)
            LM_TRY(lm_document_table_read(text, table, index, LM_TEXT_OFFSETS, first, count + 1, err));
        for (int64_t i = 0; i < count; i++)
            LM_TRY(visitor.visit(visitor.context, tokens[i + 1] - tokens[i], text[i + 1] - text[i], err));
    }
    return LM_OK;
}

lm_status lm_visit_lengths(const lm_listing *listing, const lm_scratch *found_offsets, lm_length_visitor visitor,
                           lm_error *err) {
    if (listing->kind == LM_BARE_FILES) return visit_windows(listing, &found_offsets->in, visitor, err);
    lm_input index;
    LM_TRY(lm_input_open(&index, listing->index_path, err));
    lm_status status = visit_windows(listing, &index, visitor, err);
    lm_input_close(&index);
    return status;
}
