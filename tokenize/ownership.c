#include "tokenize/ownership.h"

#include <stdlib.h>

#include "common/base/ownership.h"
#include "common/documents/reader.h"
#include "tokenize/batch.h"

static const char PIPE[] = "-", REMEDY[] = "choose another --output";

static bool is_pipe(const lm_listed_input *input) {
    return input->bytes < 0 || strcmp(input->path, PIPE) == 0;
}

/* The result ends in a slash. */
static lm_path real_folder_of(const char *path) {
    lm_path folder = lm_path_folder(path), real;
    return lm_path_join(realpath(folder.text, real.text) ? real.text : folder.text, "");
}

/* The path is relative if both lie in one folder below the root. It then stays true when that folder moves, and two
 * machines with the same layout write the same bytes. */
lm_path lm_recorded_input_path(const lm_planned_file *file) {
    if (is_pipe(file->input)) return lm_path_of("%s", PIPE);
    lm_path from = real_folder_of(file->bin), to = real_folder_of(file->input->path), climb = {0};
    size_t shared = 0;
    for (size_t i = 1; from.text[i] && from.text[i] == to.text[i]; i++)
        if (from.text[i] == '/') shared = i + 1;
    for (const char *at = from.text + shared; shared > 0 && *at; at++)
        if (*at == '/') climb = lm_path_of("../%s", climb.text);
    return lm_path_of("%s%s%s", climb.text, to.text + shared, lm_path_name(file->input->path).text);
}

/* Text may have been appended since. */
static bool starts_as_recorded(const lm_planned_file *file, const lm_token_origin *origin) {
    lm_input in;
    lm_error ignored;
    uint64_t found;
    bool same = !lm_input_open(&in, file->input->path, &ignored) && origin->input_bytes >= 0 &&
                origin->input_bytes <= in.bytes && !lm_file_checksum(&found, &in, 0, origin->input_bytes, &ignored) &&
                found == origin->input_checksum;
    lm_input_close(&in);
    return same;
}

bool lm_input_is_unchanged(const lm_planned_file *file, const lm_token_origin *origin) {
    return file->input->bytes == origin->input_bytes && starts_as_recorded(file, origin);
}

/* An index that is cut short passes only beside a .bin, which then has to prove itself without it. */
static lm_status prove_index(const char *path, const void *bin, lm_error *err) {
    return lm_h5_prove_format(path, lm_token_index_format, lm_file_bytes(bin) > 0, err);
}

lm_status lm_check_index_replaceable(const lm_planned_file *file, lm_error *err) {
    return lm_check_replaceable(lm_token_paths_of(file->bin).index.text,
                                (lm_proof){"a token index from lm-tokenize", REMEDY, prove_index, file->bin}, err);
}

typedef struct {
    const lm_planned_file *file;
    const lm_tokenize_work *work;
    const lm_token_index *index; /* It is NULL if the index is missing or damaged. */
} earlier_output;

/* Tokenizes the input without writing, up to the first batch that differs from the stored tokens. */
static lm_status compare_with_input(const lm_input *in, const lm_token_file *stored, const earlier_output *earlier,
                                    lm_error *err) {
    const lm_tokenize_work *work = earlier->work;
    lm_encoder *encoder = lm_encoder_new(work->tokenizer, work->specials);
    lm_reader reader;
    lm_record record = {0};
    lm_tokenize_batch batch = {0};
    lm_ids ids = {0};
    int64_t compared = 0;
    lm_status status = lm_reader_open(&reader, earlier->file->input->path, work->reading, err);
    while (!status && !batch.chunk.is_last) {
        status = lm_reader_next(&batch.chunk, &reader, err);
        if (!status) status = lm_tokenize_batch_encode(&batch, work, encoder, &record, err);
        int64_t count = batch.ids.count;
        if (status || count == 0) continue;
        status = lm_proved_if(compared + count <= stored->tokens);
        if (!status) status = lm_token_file_read(lm_ids_reserve(&ids, count), in, stored, NULL, compared, count, err);
        if (!status) status = lm_proved_if(memcmp(ids.data, batch.ids.data, (size_t)count * sizeof *ids.data) == 0);
        compared += count;
    }
    free(ids.data);
    free(record.text.data);
    lm_tokenize_batch_free(&batch);
    lm_reader_close(&reader);
    lm_encoder_free(encoder);
    return status ? status : lm_proved_if(compared == stored->tokens);
}

/* Without its index, a .bin is known only by being exactly what would be written in its place. */
static lm_status prove_tokens(const char *path, const void *context, lm_error *err) {
    const earlier_output *earlier = context;
    if (earlier->index)
        return lm_token_file_prove_listed(path, &earlier->index->file, lm_token_paths_of(path).index.text, err);
    lm_input in;
    lm_token_file stored;
    lm_status status = lm_token_file_open(&in, &stored, path, err);
    if (!status)
        status = lm_proved_if(!is_pipe(earlier->file->input) && stored.token_bytes == earlier->work->token_bytes);
    if (!status) status = compare_with_input(&in, &stored, earlier, err);
    lm_input_close(&in);
    return status;
}

/* An index of version 1 records no path. A file is then known by its content alone, and a pipe by the output's name. */
static lm_status check_same_input(const lm_planned_file *file, const lm_token_origin *origin, lm_error *err) {
    const char *recorded = origin->input_path.text;
    bool was_pipe = strcmp(recorded, PIPE) == 0;
    lm_path path = recorded[0] == '/' ? origin->input_path : lm_path_join(lm_path_folder(file->bin).text, recorded);
    if (is_pipe(file->input) ? was_pipe || !recorded[0]
                             : lm_same_file(path.text, file->input->path) || starts_as_recorded(file, origin))
        return LM_OK;
    lm_path real;
    const char *source = realpath(path.text, real.text) ? real.text : path.text;
    if (was_pipe || !recorded[0]) source = was_pipe ? "a pipe" : "other text";
    return lm_refuse(
        err, "%s: was made from %s, and %s would overwrite it; give both in one command, or %s, or give --force",
        file->bin, source, is_pipe(file->input) ? "a pipe" : file->input->path, REMEDY);
}

lm_status lm_check_tokens_replaceable(const lm_planned_file *file, const lm_tokenize_work *work, lm_error *err) {
    lm_token_index index;
    lm_token_origin origin;
    lm_status recalled =
        lm_file_bytes(file->bin) > 0 ? lm_token_writer_recall(&index, &origin, file->bin, err) : LM_BAD_INPUT;
    if (recalled == LM_FAILED) return recalled;
    earlier_output earlier = {file, work, recalled ? NULL : &index};
    LM_TRY(lm_check_replaceable(file->bin, (lm_proof){"a token file from lm-tokenize", REMEDY, prove_tokens, &earlier},
                                err));
    return recalled || work->overwrites ? LM_OK : check_same_input(file, &origin, err);
}
