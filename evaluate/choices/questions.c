#include "evaluate/choices/questions.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "common/documents/file_names.h"
#include "common/documents/reader.h"
#include "evaluate/choices/forms.h"
#include "evaluate/choices/wording.h"

/* Some answers are published beside their questions, one a line, as PIQA's valid-labels.lst is beside valid.jsonl. */
typedef struct {
    lm_path path;   /* It is empty for questions from standard input. */
    json_t *labels; /* This array of strings is NULL until a question needs it. */
} label_file;

enum { MAX_LABEL_FILE_BYTES = 16 << 20 };

static const char LABEL_REMEDY[] = "download both files again";

static label_file label_file_beside(const char *questions_path) {
    if (strcmp(questions_path, "-") == 0) return (label_file){0};
    int folder_bytes = (int)(strlen(questions_path) - strlen(lm_path_name(questions_path).text));
    return (label_file){
        lm_path_of("%.*s%s-labels.lst", folder_bytes, questions_path, lm_bare_name(questions_path).text)};
}

static lm_status read_labels(label_file *file, lm_error *err) {
    char *text, *rest;
    int64_t bytes;
    LM_TRY(lm_read_text(&text, &bytes, file->path.text, MAX_LABEL_FILE_BYTES, err));
    file->labels = json_array();
    for (char *line = strtok_r(text, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest))
        if (line[strspn(line, " \t")]) json_array_append_new(file->labels, lm_json_string(line));
    free(text);
    return LM_OK;
}

/* The record of question `number`, counting from 0, gets its label from the file, unless it has an answer itself. */
static lm_status fill_label(label_file *file, json_t *record, int64_t number, lm_error *err) {
    if (!json_is_object(record) || lm_has_answer(record)) return LM_OK;
    if (!file->labels && !lm_path_exists(file->path.text)) return LM_OK;
    if (!file->labels) LM_TRY(read_labels(file, err));
    json_t *label = json_array_get(file->labels, (size_t)number);
    if (!label)
        return lm_refuse(err, "%s ends after %zu labels, before this question's; %s", file->path.text,
                         json_array_size(file->labels), LABEL_REMEDY);
    json_object_set(record, "label", label);
    return LM_OK;
}

/* A file that was used may not have more labels than there are questions. */
static lm_status check_label_count(const label_file *file, int64_t questions, lm_error *err) {
    int64_t labels = (int64_t)json_array_size(file->labels);
    if (labels <= questions) return LM_OK;
    return lm_refuse(err, "%s: has %" PRId64 " labels for %" PRId64 " questions; %s", file->path.text, labels,
                     questions, LABEL_REMEDY);
}

typedef struct {
    lm_questions *questions;
    const lm_question_reading *reading;
    const lm_loading *loading;
    lm_encoder *encoder;
    lm_question_text text;
    lm_text record, joined;
    lm_ids context, whole;
    lm_chunk chunk;
    label_file label_file;
} parser;

static lm_status encode(lm_ids *ids, parser *p, lm_span text, lm_error *err) {
    int64_t vocab_size = p->loading->source.config.vocab_size;
    ids->count = 0;
    LM_TRY(lm_encode_prompt(ids, p->encoder, text, err));
    for (int64_t i = 0; i < ids->count; i++)
        if (ids->data[i] >= vocab_size)
            return lm_refuse(err,
                             "id %d is beyond the model's vocabulary of %" PRId64 "; use the model's own tokenizer",
                             ids->data[i], vocab_size);
    return LM_OK;
}

/* A first token needs something to follow: the start token, or else the end token. */
static lm_status stand_in_for_context(parser *p, lm_error *err) {
    const lm_tokenizer_files *tokenizer = &p->loading->tokenizer_files;
    int32_t id = tokenizer->special[tokenizer->special[LM_TOKEN_BOS].id >= 0 ? LM_TOKEN_BOS : LM_TOKEN_EOS].id;
    if (id < 0 || id >= p->loading->source.config.vocab_size)
        return lm_refuse(err,
                         "the context is empty, and the model has no start or end token to stand for it; give one");
    lm_ids_push(&p->context, id);
    return LM_OK;
}

/* One token may hold both the context's end and the whole ending, which then adds none. In that case `whole` becomes
 * the ending encoded alone, and *scored counts its tokens without the start token. */
static lm_status encode_ending_alone(int64_t *scored, parser *p, lm_span ending, lm_error *err) {
    LM_TRY(encode(&p->whole, p, lm_span_part(ending, 0, 0), err));
    int64_t start_tokens = p->whole.count;
    LM_TRY(encode(&p->whole, p, ending, err));
    *scored = p->whole.count - start_tokens;
    return *scored > 0 ? LM_OK : lm_refuse(err, "the ending has no token; give it some text");
}

/* The ending's tokens are those of the whole text, after as many as the context has alone. Spaces at the end of the
 * context count to the ending. */
static lm_status add_choice(parser *p, lm_choice_text *choice, lm_error *err) {
    lm_questions *questions = p->questions;
    lm_span context = lm_text_span(&choice->context), ending = lm_text_span(&choice->ending);
    p->joined.bytes = 0;
    lm_text_append_span(&p->joined, context);
    lm_text_append(&p->joined, " ", 1);
    lm_text_append_span(&p->joined, ending);
    lm_span joined = lm_text_span(&p->joined);
    context = lm_without_end_space(context);
    LM_TRY(encode(&p->context, p, context, err));
    LM_TRY(encode(&p->whole, p, joined, err));
    int64_t scored = p->whole.count - p->context.count, max_length = p->reading->max_length;
    if (p->context.count == 0) LM_TRY(stand_in_for_context(p, err));
    if (scored < 1) LM_TRY(encode_ending_alone(&scored, p, lm_span_part(joined, context.bytes, joined.bytes), err));
    if (scored > max_length)
        return lm_refuse(
            err, "the ending has %" PRId64 " tokens, and the sequence length is %" PRId64 "; raise --max_length",
            scored, max_length);

    int64_t kept = lm_min(p->context.count, max_length + 1 - scored), index = questions->choices.count;
    int32_t *ids =
        lm_eval_requests_add(&questions->choices, (lm_eval_request){0, (int32_t)(kept + scored - 1), (int32_t)scored});
    memcpy(ids, p->context.data + p->context.count - kept, (size_t)kept * sizeof *ids);
    memcpy(ids + kept, p->whole.data + p->whole.count - scored, (size_t)scored * sizeof *ids);
    questions->shortened += kept < p->context.count;
    questions->sizes = lm_grow(questions->sizes, &questions->size_capacity, index + 1, sizeof *questions->sizes);
    questions->sizes[index] = (lm_ending_size){(int32_t)lm_count_characters(ending), (int32_t)ending.bytes};
    return LM_OK;
}

static lm_status add_question(parser *p, int64_t line, lm_error *err) {
    lm_questions *questions = p->questions;
    lm_question question = {line, questions->choices.count, p->text.count, p->text.label};
    for (int i = 0; i < question.count; i++)
        if (add_choice(p, &p->text.choices[i], err))
            return lm_refuse(err, "choice %d (counting from 0): %s", i, err->message);
    if (questions->count == 0) questions->form = p->text.form;
    questions->items = lm_grow(questions->items, &questions->capacity, questions->count + 1, sizeof *questions->items);
    questions->items[questions->count++] = question;
    return LM_OK;
}

/* Files get concatenated, so any record may follow a byte-order mark. */
static lm_span without_margin(lm_span text) {
    lm_span mark = lm_span_of("\xef\xbb\xbf");
    if (lm_span_starts_with(text, mark)) text = lm_span_part(text, mark.bytes, text.bytes);
    while (text.bytes > 0 && text.data[0] && strchr(" \t\r\n", text.data[0]))
        text = lm_span_part(text, 1, text.bytes);
    return text;
}

/* Python writes NaN and Infinity, which JSON lacks. In `out` they are null. */
static lm_span with_nulls(lm_text *out, lm_span json) {
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    bool in_string = false;
    out->bytes = 0;
    for (int64_t at = 0, taken; at < json.bytes; at += taken) {
        taken = in_string && json.data[at] == '\\' ? lm_min(2, json.bytes - at) : 1;
        in_string ^= json.data[at] == '"';
        lm_span part = lm_span_part(json, at, at + taken);
        for (int i = 0; i < LM_COUNT_OF(words) && !in_string; i++) {
            if (!lm_span_starts_with(lm_span_part(json, at, json.bytes), lm_span_of(words[i]))) continue;
            part = lm_span_of("null");
            taken = lm_span_of(words[i]).bytes;
        }
        lm_text_append_span(out, part);
    }
    return lm_text_span(out);
}

static lm_status add_record(parser *p, const lm_frame *frame, lm_error *err) {
    if (frame->bytes > LM_MAX_QUESTION_BYTES)
        return lm_refuse(err, "the record is longer than the limit of 1 MiB; write one question a %s",
                         lm_chunk_line_word(&p->chunk));
    lm_span bytes = without_margin((lm_span){p->chunk.bytes.data + frame->start, frame->bytes});
    if (bytes.bytes == 0) return LM_OK;
    bytes = with_nulls(&p->record, bytes);
    json_error_t fault;
    json_t *record = json_loadb((const char *)bytes.data, (size_t)bytes.bytes,
                                JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &fault);
    if (!record && json_error_code(&fault) == json_error_invalid_utf8)
        return lm_refuse(err, "the text is not UTF-8; %s", lm_chunk_encoding_advice(&p->chunk).text);
    if (!record) return lm_refuse(err, "%s; write one JSON object a line", fault.text);
    lm_status status = fill_label(&p->label_file, record, p->questions->count, err);
    if (!status) status = lm_question_from_json(&p->text, record, p->reading->verbatim, err);
    json_decref(record);
    return status ? status
                  : add_question(p, p->chunk.form == LM_FORM_ROWS ? p->questions->count + 1 : frame->line, err);
}

static bool has_enough(const parser *p) {
    return p->questions->count == p->reading->max_questions;
}

static lm_status read_records(parser *p, lm_reader *reader, lm_error *err) {
    const lm_chunk *chunk = &p->chunk;
    for (p->chunk.is_last = false; !chunk->is_last;) {
        LM_TRY(lm_reader_next(&p->chunk, reader, err));
        if (chunk->form == LM_FORM_TEXT)
            return lm_refuse(err,
                             "%s: is not JSON; write each question on a line, as "
                             "{\"question\": TEXT, \"choices\": [TEXT, ...], \"answer\": \"B\"}",
                             chunk->name);
        for (const lm_frame *frame = chunk->frames; frame != chunk->frames + chunk->frame_count; frame++) {
            if (add_record(p, frame, err))
                return lm_refuse(err, "%s: %s %" PRId64 ": %s", chunk->name, lm_chunk_line_word(chunk), frame->line,
                                 err->message);
            if (has_enough(p)) return LM_OK;
        }
        if (chunk->is_cut) return lm_refuse(err, "%s", chunk->cut.message);
    }
    return LM_OK;
}

/* The files of a save_to_disk folder count as one. */
static lm_status read_files(parser *p, lm_error *err) {
    const char *path = p->reading->path;
    const lm_reading any_json = {LM_FORM_AUTO, .wants_json = true};
    lm_path_list files = {0};
    lm_status status = LM_OK;
    if (!lm_is_folder(path))
        lm_path_list_add(&files, path);
    else if (lm_is_saved_dataset(path))
        status = lm_saved_dataset_files(&files, path, err);
    else
        status = lm_refuse(err, "%s: is a folder that save_to_disk did not write; name one file of questions", path);
    for (int64_t i = 0; i < files.count && !status && !has_enough(p); i++) {
        lm_reader reader;
        status = lm_reader_open(&reader, files.items[i], &any_json, err);
        if (!status) status = read_records(p, &reader, err);
        lm_reader_close(&reader);
    }
    lm_path_list_free(&files);
    if (status || has_enough(p)) return status;
    if (p->questions->count == 0)
        return lm_refuse(err, "%s: holds no question; name another file", lm_source_name(path));
    return check_label_count(&p->label_file, p->questions->count, err);
}

static lm_status read_file(lm_questions *questions, const lm_question_reading *reading, const lm_loading *loading,
                           lm_error *err) {
    parser *p = lm_alloc(1, sizeof *p);
    *p = (parser){questions, reading, loading, lm_encoder_new(loading->tokenizer, LM_SPECIALS_PARSED)};
    p->label_file = label_file_beside(reading->path);
    lm_status status = read_files(p, err);
    lm_chunk_free(&p->chunk);
    json_decref(p->label_file.labels);
    lm_question_text_free(&p->text);
    lm_encoder_free(p->encoder);
    free(p->record.data);
    free(p->joined.data);
    free(p->context.data);
    free(p->whole.data);
    free(p);
    return status;
}

lm_status lm_questions_read(lm_questions *questions, const lm_question_reading *reading, const lm_loading *loading,
                            lm_error *err) {
    const lm_comm *comm = loading->device.comm;
    lm_eval_requests *choices = &questions->choices;
    lm_watchdog_enter("the reading of questions", -1);
    lm_watchdog_allow_slow_work();
    LM_TRY(lm_agree(comm, comm->rank == 0 ? read_file(questions, reading, loading, err) : LM_OK, err));
    int64_t *counts[] = {&questions->count,   &choices->count,   &choices->ids.count,
                         &choices->positions, &choices->targets, &choices->max_seqlen};
    for (int i = 0; i < LM_COUNT_OF(counts); i++)
        lm_comm_broadcast(comm, counts[i], sizeof(int64_t), 0);
    questions->items = lm_broadcast_array(comm, questions->items, questions->count, sizeof *questions->items);
    questions->sizes = lm_broadcast_array(comm, questions->sizes, choices->count, sizeof *questions->sizes);
    choices->items = lm_broadcast_array(comm, choices->items, choices->count, sizeof *choices->items);
    choices->ids.data = lm_broadcast_array(comm, choices->ids.data, choices->ids.count, sizeof *choices->ids.data);
    return LM_OK;
}

void lm_questions_free(lm_questions *questions) {
    lm_eval_requests_free(&questions->choices);
    free(questions->items);
    free(questions->sizes);
    *questions = (lm_questions){0};
}
