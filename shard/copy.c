#include "shard/copy.h"

#include "common/formats/dataset_writer.h"

typedef struct {
    lm_dataset_writer *writers[LM_SPLITS];
    int64_t training_documents;
    int token_bytes;
    lm_meter *meter; /* It is NULL while the reader's meter shows the progress. */
} writing;

static lm_status write_piece(void *context, const lm_document *document, int64_t done, const void *data, int64_t bytes,
                             lm_error *err) {
    writing *to = context;
    lm_dataset_writer *writer = to->writers[document->position < to->training_documents ? LM_TRAINING : LM_VALIDATION];
    int64_t tokens = to->token_bytes == 2 ? bytes / 2 : bytes / 4;
    LM_TRY(lm_dataset_writer_add(writer, data, tokens, err));
    if (done + bytes == document->bytes) LM_TRY(lm_dataset_writer_end_document(writer, document->text_bytes, err));
    return to->meter ? lm_meter_add(to->meter, tokens, err) : LM_OK;
}

typedef struct {
    const lm_mix *mix;
    int token_bytes;
    lm_document_sink sink;
    lm_meter meter;
    int source;
    int64_t pass, number;
    lm_token_stream stream;
} reading;

/* A document that is not taken is read too, since the checksum covers it. */
static lm_status read_document(void *context, int64_t tokens, int64_t text_bytes, lm_error *err) {
    reading *from = context;
    lm_document document = {lm_mix_position(from->mix, from->source, from->pass, from->number++),
                            tokens * from->token_bytes, from->mix->inputs->knows_text_bytes ? text_bytes : 0};
    for (int64_t done = 0, count; done < tokens; done += count) {
        const void *piece;
        LM_TRY(lm_token_stream_take(&from->stream, &piece, &count, tokens - done, err));
        if (document.position >= 0)
            LM_TRY(from->sink.put(from->sink.context, &document, done * from->token_bytes, piece,
                                  count * from->token_bytes, err));
    }
    return LM_OK;
}

static lm_status read_source(reading *from, lm_error *err) {
    const lm_shard_inputs *inputs = from->mix->inputs;
    const lm_shard_source *source = &inputs->sources[from->source];
    lm_status status = LM_OK;
    from->number = 0;
    for (int64_t i = source->first_part; i < source->end_part && !status; i++) {
        const lm_listing *listing = &inputs->parts[i].listing;
        lm_token_stream_open(&from->stream, listing, from->token_bytes, &from->meter);
        status = lm_visit_lengths(listing, &inputs->found_offsets, read_document, from, err);
        lm_token_stream_close(&from->stream);
    }
    return status;
}

static lm_status read_all(const lm_mix *mix, int token_bytes, lm_document_sink sink, lm_error *err) {
    int64_t tokens = 0;
    for (int i = 0; i < mix->inputs->source_count; i++)
        tokens += mix->contributions[i].passes * mix->inputs->sources[i].tokens;
    reading from = {mix, token_bytes, sink, lm_meter_start("reading", tokens)};
    for (from.source = 0; from.source < mix->inputs->source_count; from.source++)
        for (from.pass = 0; from.pass < mix->contributions[from.source].passes; from.pass++)
            LM_TRY(read_source(&from, err));
    return LM_OK;
}

static lm_status shuffle(const lm_mix *mix, const lm_copy_spec *spec, writing to, lm_error *err) {
    lm_sorter *sorter;
    lm_status status = lm_sorter_open(&sorter, spec->sorter, err);
    if (!status) status = read_all(mix, spec->token_bytes, lm_sorter_sink(sorter), err);
    lm_meter meter = lm_meter_start("writing", mix->total[LM_TRAINING].tokens + mix->total[LM_VALIDATION].tokens);
    to.meter = &meter;
    if (!status) status = lm_sorter_drain(sorter, (lm_document_sink){write_piece, &to}, err);
    lm_sorter_close(sorter);
    return status;
}

static lm_status fill_and_publish(writing *to, const lm_mix *mix, const lm_copy_spec *spec, lm_error *err) {
    int splits = spec->outputs[LM_VALIDATION] ? 2 : 1;
    for (int i = 0; i < splits; i++)
        LM_TRY(lm_dataset_writer_open(&to->writers[i], spec->outputs[i], spec->shard_tokens, spec->token_bytes,
                                      &mix->inputs->tokenizer, err));
    LM_TRY(spec->sorter ? shuffle(mix, spec, *to, err)
                        : read_all(mix, spec->token_bytes, (lm_document_sink){write_piece, to}, err));
    for (int i = 0; i < splits; i++) {
        lm_source_files source_files = lm_mix_source_files(mix, (lm_split)i);
        lm_status status = lm_dataset_writer_finish(to->writers[i], &source_files, err);
        lm_source_files_free(&source_files);
        LM_TRY(status);
    }
    /* The training dataset comes last, so that a script which finds it finds both. */
    for (int i = splits - 1; i >= 0; i--)
        LM_TRY(lm_dataset_writer_publish(to->writers[i], err));
    return LM_OK;
}

lm_status lm_copy_documents(const lm_mix *mix, const lm_copy_spec *spec, lm_error *err) {
    writing to = {.training_documents = mix->total[LM_TRAINING].documents, .token_bytes = spec->token_bytes};
    lm_status status = fill_and_publish(&to, mix, spec, err);
    for (int i = 0; i < LM_SPLITS; i++)
        lm_dataset_writer_close(to.writers[i]);
    return status;
}
