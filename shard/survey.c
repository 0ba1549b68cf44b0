#include "shard/survey.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "kernels/counts.h"

/* There are too many documents to keep their lengths, so those are read again for each use, a window at a time. */
enum { WINDOW_DOCUMENTS = 1 << 13 };

/* This writes the offsets of one part's documents to the scratch file, and counts them in its table. */
typedef struct {
    lm_document_table *table;
    lm_output *out;
    int64_t window[WINDOW_DOCUMENTS], buffered;
} offset_writer;

static lm_status flush_offsets(offset_writer *writer, lm_error *err) {
    int64_t bytes = writer->buffered * (int64_t)sizeof *writer->window;
    writer->buffered = 0;
    return lm_output_append(writer->out, writer->window, bytes, err);
}

static lm_status end_document(offset_writer *writer, int64_t end, lm_error *err) {
    writer->table->documents++;
    writer->window[writer->buffered++] = end;
    return writer->buffered == WINDOW_DOCUMENTS ? flush_offsets(writer, err) : LM_OK;
}

static lm_status split_at_markers(offset_writer *writer, lm_part *part, lm_meter *meter, lm_error *err) {
    lm_splitter splitter;
    lm_splitter_open(&splitter, &part->listing, part->marker, meter);
    lm_status status = LM_OK;
    while (!status && splitter.end < writer->table->tokens) {
        status = lm_splitter_next(&splitter, err);
        if (!status) status = end_document(writer, splitter.end, err);
    }
    writer->table->highest_id = splitter.highest_id;
    if (!splitter.marker_seen) part->marker = LM_NO_MARKER;
    lm_splitter_close(&splitter);
    return status;
}

/* This returns the end token that the options or the tokenizer name, or -1. */
static int64_t end_id_of(const lm_shard_inputs *inputs) {
    if (inputs->options->bare.eos_token_id != LM_UNSET) return inputs->options->bare.eos_token_id;
    return inputs->tokenizer.json ? inputs->tokenizer.special[LM_TOKEN_EOS].id : -1;
}

static void note_document(lm_part *part, int64_t tokens, bool has_end_token) {
    if (tokens > part->longest) part->longest_count = 0;
    part->longest = lm_max(part->longest, tokens);
    part->longest_count += tokens == part->longest;
    part->ended_count += has_end_token;
}

/* This counts the tokens, and takes the files' own boundaries if the part keeps them. */
static lm_status read_pieces(offset_writer *writer, lm_part *part, lm_foreign_reader *reader, int64_t end_id,
                             lm_meter *meter, lm_error *err) {
    lm_document_table *table = writer->table;
    table->tokens = 0;
    for (int64_t start = 0;;) {
        lm_piece piece;
        LM_TRY(lm_foreign_read(&piece, reader, err));
        if (piece.count == 0) return LM_OK;
        LM_TRY(lm_meter_add(meter, piece.count, err));
        table->tokens += piece.count;
        table->highest_id = lm_max(table->highest_id, lm_highest_token(piece.ids, sizeof *piece.ids, piece.count));
        if (!piece.ends_document || !part->keeps_boundaries) continue;
        note_document(part, table->tokens - start, piece.ids[piece.count - 1] == end_id);
        start = table->tokens;
        LM_TRY(end_document(writer, start, err));
    }
}

static lm_status read_foreign_files(offset_writer *writer, lm_part *part, int64_t end_id, lm_meter *meter,
                                    lm_error *err) {
    lm_foreign_reader *reader = lm_foreign_open(&part->listing);
    lm_status status = read_pieces(writer, part, reader, end_id, meter, err);
    lm_foreign_close(reader);
    return status;
}

static lm_status find_documents(lm_shard_inputs *inputs, lm_part *part, lm_meter *meter, lm_error *err) {
    lm_document_table *table = &part->listing.table;
    offset_writer writer = {table, &inputs->found_offsets.out,
                            .buffered = 1}; /* The window starts with the leading zero. */
    table->offsets[LM_TOKEN_OFFSETS].position = writer.out->bytes;
    if (part->keeps_boundaries || part->listing.foreign == LM_TABLE)
        LM_TRY(read_foreign_files(&writer, part, end_id_of(inputs), meter, err));
    /* A tokenizer's marker is chosen from a sample, which could not be taken before the rows were counted. */
    if (!part->keeps_boundaries && part->listing.foreign == LM_TABLE)
        LM_TRY(lm_choose_marker(&part->marker, &part->listing, &inputs->options->bare, &inputs->tokenizer, err));
    if (!part->keeps_boundaries) LM_TRY(split_at_markers(&writer, part, meter, err));
    LM_TRY(flush_offsets(&writer, err));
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
    if (inputs->is_surveyed) return LM_OK;
    inputs->is_surveyed = true;
    int64_t bare_tokens = 0;
    for (int64_t i = 0; i < inputs->part_count; i++) {
        const lm_listing *listing = &inputs->parts[i].listing;
        if (listing->kind == LM_BARE_FILES)
            bare_tokens += listing->table.tokens;
        else
            LM_TRY(verify_offsets(listing, err));
    }
    if (bare_tokens == 0 && !inputs->has_tables) return LM_OK;
    LM_TRY(lm_scratch_open(&inputs->found_offsets, beside, err));
    lm_meter meter = lm_meter_start("finding documents", inputs->has_tables ? LM_UNKNOWN_TOTAL : bare_tokens);
    for (lm_shard_source *source = inputs->sources; source < inputs->sources + inputs->source_count; source++) {
        for (lm_part *part = inputs->parts + source->first_part; part < inputs->parts + source->end_part; part++) {
            if (part->listing.kind != LM_BARE_FILES) continue;
            int64_t listed_tokens = part->listing.table.tokens;
            LM_TRY(find_documents(inputs, part, &meter, err));
            source->tokens += part->listing.table.tokens - listed_tokens;
            source->documents += part->listing.table.documents;
        }
    }
    lm_meter_stop(&meter);
    return LM_OK;
}

static void log_kept_boundaries(const lm_part *part, const char *files, int64_t end_id) {
    int64_t documents = part->listing.table.documents;
    bool is_table = part->listing.foreign == LM_TABLE;
    lm_log("found %" PRId64 " documents in %s, %s", documents, files,
           is_table ? "one in each row" : "by Megatron's index");
    /* A pre-tokenizer that cuts chunks may leave a few short ones, and padded rows may have been cut to one length. */
    if (is_table && documents > 1 && 10 * part->longest_count > 9 * documents)
        lm_log("the rows look like chunks of %" PRId64 " tokens: lm-train --max_length %" PRId64
               " takes each as a sequence, and --join_rows here would find the documents in them",
               part->longest, part->longest);
    else if (end_id >= 0 && documents > 0 && part->ended_count == 0)
        lm_log("warning: none of them ends with the end token %" PRId64 ", and none is added", end_id);
}

static void log_part(const lm_part *part, int64_t end_id) {
    const lm_listing *listing = &part->listing;
    lm_path files =
        lm_path_of("%s%s", listing->files.items->path, listing->files.count > 1 ? " and the files after it" : "");
    if (part->keeps_boundaries)
        log_kept_boundaries(part, files.text, end_id);
    else if (part->marker.id != LM_NO_MARKER.id)
        lm_log("found %" PRId64 " documents in %s, by the id %" PRIu32 " at their %s", listing->table.documents,
               files.text, part->marker.id, part->marker.starts ? "start" : "end");
    else if (listing->table.tokens > 0)
        lm_log("kept %s as one document; if a token divides it, give --eos_token_id or --bos_token_id", files.text);
}

void lm_log_survey(const lm_shard_inputs *inputs) {
    const lm_input_options *options = inputs->options;
    bool uses_marker = false, has_arrays = false;
    for (const lm_part *part = inputs->parts; part < inputs->parts + inputs->part_count; part++) {
        if (part->listing.kind != LM_BARE_FILES) continue;
        uses_marker |= !part->keeps_boundaries;
        has_arrays |= part->listing.foreign == LM_HEADERLESS;
        log_part(part, end_id_of(inputs));
    }
    const lm_bare_options *bare = &options->bare;
    if (!uses_marker && (bare->eos_token_id != LM_UNSET || bare->bos_token_id != LM_UNSET))
        lm_log("--%s_token_id has no effect, as every input has an index of its documents%s",
               bare->eos_token_id != LM_UNSET ? "eos" : "bos", inputs->has_tables ? " or rows; see --join_rows" : "");
    if (!has_arrays && options->input_dtype != LM_NO_INPUT_DTYPE)
        lm_log("--input_dtype has no effect, as every input states its own type");
    if (!inputs->has_tables && options->join_rows) lm_log("--join_rows has no effect, as no input is Parquet or Arrow");
}

static lm_status visit_windows(const lm_listing *listing, const lm_input *index, lm_length_visitor *visit,
                               void *context, lm_error *err) {
    const lm_document_table *table = &listing->table;
    int64_t tokens[WINDOW_DOCUMENTS + 1], text[WINDOW_DOCUMENTS + 1] = {0};
    for (int64_t first = 0, count; first < table->documents; first += count) {
        count = lm_min(table->documents - first, WINDOW_DOCUMENTS);
        LM_TRY(lm_document_table_read(tokens, table, index, LM_TOKEN_OFFSETS, first, count + 1, err));
        if (listing->kind != LM_BARE_FILES)
            LM_TRY(lm_document_table_read(text, table, index, LM_TEXT_OFFSETS, first, count + 1, err));
        for (int64_t i = 0; i < count && visit; i++)
            LM_TRY(visit(context, tokens[i + 1] - tokens[i], text[i + 1] - text[i], err));
    }
    return LM_OK;
}

lm_status lm_visit_lengths(const lm_listing *listing, const lm_scratch *found_offsets, lm_length_visitor *visit,
                           void *context, lm_error *err) {
    if (listing->kind == LM_BARE_FILES) return visit_windows(listing, &found_offsets->in, visit, context, err);
    lm_input index;
    LM_TRY(lm_input_open(&index, listing->index_path, err));
    lm_status status = visit_windows(listing, &index, visit, context, err);
    lm_input_close(&index);
    return status;
}
