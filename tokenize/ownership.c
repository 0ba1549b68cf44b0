#include "tokenize/ownership.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/ownership.h"
#include "common/documents/reader.h"
#include "tokenize/batch.h"
#include "tokenize/threads.h"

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
static lm_path recorded_input_path(const lm_planned_file *file) {
    if (is_pipe(file->input)) return lm_path_of("%s", PIPE);
    lm_path from = real_folder_of(file->bin), to = real_folder_of(file->input->path), climb = {0};
    size_t shared = 0;
    for (size_t i = 1; from.text[i] && from.text[i] == to.text[i]; i++)
        if (from.text[i] == '/') shared = i + 1;
    for (const char *at = from.text + shared; shared > 0 && *at; at++)
        if (*at == '/') climb = lm_path_of("../%s", climb.text);
    return lm_path_of("%s%s%s", climb.text, to.text + shared, lm_path_name(file->input->path).text);
}

static bool has_recorded_rows(const lm_planned_file *file, const lm_token_origin *origin, const lm_reading *reading) {
    lm_reader reader;
    lm_chunk chunk = {0};
    lm_error ignored;
    lm_status status = lm_reader_open(&reader, file->input->path, reading, &ignored);
    while (!status && !chunk.is_last)
        status = lm_reader_next(&chunk, &reader, &ignored);
    bool same = !status && lm_reader_checksum(&reader) == origin->input_checksum;
    lm_chunk_free(&chunk);
    lm_reader_close(&reader);
    return same;
}

/* Text may have been appended to the input since the output was made. */
static bool starts_as_recorded(const lm_planned_file *file, const lm_token_origin *origin, const lm_reading *reading) {
    if (file->groups > 0) return has_recorded_rows(file, origin, reading);
    lm_input in;
    lm_error ignored;
    uint64_t found;
    bool same = !lm_input_open(&in, file->input->path, &ignored) && origin->input_bytes >= 0 &&
                origin->input_bytes <= in.bytes && !lm_file_checksum(&found, &in, 0, origin->input_bytes, &ignored) &&
                found == origin->input_checksum;
    lm_input_close(&in);
    return same;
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

/* This tokenizes the input without writing, up to the first batch that differs from the stored tokens. */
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

/* Without its index, a .bin is known only by being exactly what would be written over it. */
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
static lm_status check_same_input(const lm_planned_file *file, const lm_token_origin *origin, const lm_reading *reading,
                                  lm_error *err) {
    const char *recorded = origin->input_path.text;
    bool was_pipe = strcmp(recorded, PIPE) == 0;
    lm_path path = recorded[0] == '/' ? origin->input_path : lm_path_join(lm_path_folder(file->bin).text, recorded);
    if (is_pipe(file->input) ? was_pipe || !recorded[0]
                             : lm_same_file(path.text, file->input->path) || starts_as_recorded(file, origin, reading))
        return LM_OK;
    lm_path real;
    const char *source = realpath(path.text, real.text) ? real.text : path.text;
    if (was_pipe || !recorded[0]) source = was_pipe ? "a pipe" : "other text";
    return lm_refuse(
        err, "%s: was made from %s, and %s would overwrite it; give both in one command, or %s, or give --force",
        file->bin, source, is_pipe(file->input) ? "a pipe" : file->input->path, REMEDY);
}

/* With work->overwrites, the token file of another input may be replaced too. */
static lm_status check_tokens_replaceable(const lm_planned_file *file, const lm_tokenize_work *work, lm_error *err) {
    lm_token_index index;
    lm_token_origin origin;
    lm_status recalled =
        lm_file_bytes(file->bin) > 0 ? lm_token_writer_recall(&index, &origin, file->bin, err) : LM_BAD_INPUT;
    if (recalled == LM_FAILED) return recalled;
    earlier_output earlier = {file, work, recalled ? NULL : &index};
    LM_TRY(lm_check_replaceable(file->bin, (lm_proof){"a token file from lm-tokenize", REMEDY, prove_tokens, &earlier},
                                err));
    return recalled || work->overwrites ? LM_OK : check_same_input(file, &origin, work->reading, err);
}

lm_status lm_publish_output(lm_token_writer *writer, const lm_planned_file *file, lm_token_origin origin,
                            const lm_flaws *flaws, const lm_tokenize_work *work, lm_error *err) {
    origin.replaced = flaws->replaced;
    origin.skipped_records = flaws->skipped_records;
    origin.skipped_bytes = flaws->skipped_bytes;
    origin.cut_short = flaws->cut_files;
    origin.input_path = recorded_input_path(file);
    /* Another file may have taken the name since the first check. A part's name is no other file's. */
    if (file->end_group == 0) LM_TRY(check_tokens_replaceable(file, work, err));
    return lm_token_writer_publish(writer, &origin, err);
}

lm_text_counts lm_recorded_counts(const lm_token_index *index, const lm_token_origin *origin) {
    lm_flaws flaws = {origin->replaced, origin->skipped_records, origin->skipped_bytes, origin->cut_short};
    return (lm_text_counts){1, index->table.documents, index->table.text_bytes, index->table.tokens, flaws};
}

uint64_t lm_settings_hash(const lm_tokenize_work *work, lm_input_form form) {
    const lm_reading *reading = work->reading;
    bool by_split = form == LM_FORM_TEXT && !reading->separator;
    /* Alone, --strict and --skip_bad each decide only whether there is a result, which the origin's counts tell. */
    int64_t numbers[5 + LM_SPECIAL_TOKENS] = {work->token_bytes, work->specials, form,
                                              by_split ? (int64_t)reading->split : -1,
                                              reading->strict && reading->skip_bad};
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++)
        numbers[LM_COUNT_OF(numbers) - 1 - role] = work->files->special[role].id;
    const char *text = form != LM_FORM_TEXT ? reading->text_field : by_split ? "" : reading->separator;
    return XXH3_64bits_withSeed(text, strlen(text), XXH3_64bits_withSeed(numbers, sizeof numbers, work->files->hash));
}

static bool would_be_made(const lm_token_origin *origin, const lm_planned_file *file, const lm_tokenize_work *work) {
    if (origin->input_bytes != file->input->bytes || origin->settings != lm_settings_hash(work, file->form))
        return false;
    if (origin->replaced > 0 && work->reading->strict) return false;
    return (origin->skipped_records == 0 && !origin->cut_short) || work->reading->skip_bad;
}

static bool has_tokens(const char *path, const lm_token_file *listed) {
    lm_input in;
    lm_error ignored;
    bool same =
        !lm_token_file_open_listed(&in, path, listed, path, &ignored) && !lm_token_file_verify(&in, listed, &ignored);
    lm_input_close(&in);
    return same;
}

/* make and the job scripts go by time stamps, so a finished output may not look older than its input. */
static void keep_newer(const char *output, const char *input) {
    struct stat made, source;
    if (stat(output, &made) != 0 || stat(input, &source) != 0) return;
    bool older = made.st_mtim.tv_sec == source.st_mtim.tv_sec ? made.st_mtim.tv_nsec < source.st_mtim.tv_nsec
                                                              : made.st_mtim.tv_sec < source.st_mtim.tv_sec;
    if (older) utimensat(AT_FDCWD, output, NULL, 0);
}

/* Whatever is wrong with an output of ours, the answer is to make it again. That includes text in another encoding,
 * which the first release turned into U+FFFD. */
static lm_status examine(const lm_tokenize_work *work, lm_planned_file *file, lm_error *err) {
    lm_token_index index;
    lm_token_origin origin;
    file->is_finished =
        !work->overwrites && lm_path_exists(file->bin) && !lm_token_writer_recall(&index, &origin, file->bin, err) &&
        would_be_made(&origin, file, work) && !lm_may_be_misencoded(origin.replaced, index.table.text_bytes) &&
        starts_as_recorded(file, &origin, work->reading) && has_tokens(file->bin, &index.file);
    file->replaces = !file->is_finished && !work->overwrites && lm_path_exists(file->bin);
    if (!file->is_finished) return check_tokens_replaceable(file, work, err);
    file->counts = lm_recorded_counts(&index, &origin);
    keep_newer(file->bin, file->input->path);
    return LM_OK;
}

lm_status lm_examine_earlier_outputs(const lm_tokenize_work *work, lm_error *err) {
    return lm_for_each_file(work, examine, work->shows_progress ? "checking earlier outputs" : NULL, err);
}

/* The folder is listed once, since a pass for each of C4's files would list a million names. */
void lm_remove_leftovers(const lm_tokenize_plan *plan) {
    lm_path_list names;
    if (!lm_list_folder(&names, plan->folder, NULL)) return;
    json_t *outputs = json_object();
    for (int64_t i = 0; i < plan->count; i++)
        json_object_set_new_nocheck(outputs, plan->files[i].bin, json_true());
    for (int64_t i = 0; i < names.count; i++) {
        lm_path name;
        int process;
        if (!lm_is_token_temporary(&name, &process, names.items[i])) continue;
        bool is_planned = json_object_get(outputs, lm_path_join(plan->folder, name.text).text);
        bool is_alive = process > 0 && process != getpid() && kill(process, 0) == 0;
        if (is_planned && !is_alive) unlink(lm_path_join(plan->folder, names.items[i]).text);
    }
    json_decref(outputs);
    lm_path_list_free(&names);
}
