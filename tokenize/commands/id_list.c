#include "tokenize/commands/id_list.h"

#include <ctype.h>
#include <inttypes.h>

#include "common/formats/tokenizer_json.h"

enum { QUOTED_BYTES = 40 };

static const char PRINTED_ENCODING[] = "{'input_ids':";

static bool separates(uint8_t byte) {
    return isspace(byte) || (byte && strchr(",;[]()'\"", byte));
}

static bool starts_with(lm_span text, const char *prefix) {
    return lm_span_starts_with(text, lm_span_of(prefix));
}

static lm_status take_id(lm_ids *ids, lm_span item, lm_error *err) {
    int64_t id = 0, digits = 0;
    while (digits < item.bytes && isdigit(item.data[digits]) && id < INT32_MAX)
        id = 10 * id + (item.data[digits++] - '0');
    if (digits < item.bytes || id >= INT32_MAX)
        return lm_refuse(err, "item %" PRId64 ", '%.*s', is no token id; give whole numbers, such as 12 7 or [12, 7]",
                         ids->count + 1, (int)(item.bytes < QUOTED_BYTES ? item.bytes : QUOTED_BYTES), item.data);
    lm_ids_push(ids, (int32_t)id);
    return LM_OK;
}

static lm_status parse_numbers(lm_ids *ids, lm_span text, lm_error *err) {
    for (int64_t start = 0, end; start < text.bytes; start = end + 1) {
        end = start;
        while (end < text.bytes && !separates(text.data[end]))
            end++;
        if (end == start) continue;
        LM_TRY(take_id(ids, lm_span_part(text, start, end), err));
        if (!starts_with(lm_span_part(text, end, text.bytes), "\t\"")) continue;
        /* This skips the spelling that encode --tokens shows. */
        while (end < text.bytes && text.data[end] != '\n')
            end++;
    }
    return LM_OK;
}

/* The text is like array([12, 7], dtype=uint16) or tensor([12, 7], device='cuda:0'). */
static lm_status parse_printed_array(lm_ids *ids, lm_span text, lm_error *err) {
    const uint8_t *open = memchr(text.data, '[', (size_t)text.bytes);
    const uint8_t *close = memrchr(text.data, ']', (size_t)text.bytes);
    if (!open || !close || close < open) return lm_refuse(err, "the array lacks a bracket; paste all of it");
    return parse_numbers(ids, (lm_span){open, close - open}, err);
}

/* The text is what a tokenizer of transformers returns, as Python prints it. No quote comes before the end of the
 * ids. */
static lm_status parse_printed_encoding(lm_ids *ids, lm_span text, lm_error *err) {
    text = lm_span_part(text, (int64_t)strlen(PRINTED_ENCODING), text.bytes);
    const uint8_t *quote = memchr(text.data, '\'', (size_t)text.bytes);
    return parse_printed_array(ids, quote ? (lm_span){text.data, quote - text.data} : text, err);
}

// NOLINTNEXTLINE(misc-no-recursion): jansson bounds the depth
static lm_status take_json_ids(lm_ids *ids, const json_t *list, lm_error *err) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        if (json_is_array(item))
            LM_TRY(take_json_ids(ids, item, err));
        else if (lm_tokenizer_json_id(item) >= 0)
            lm_ids_push(ids, lm_tokenizer_json_id(item));
        else
            return lm_refuse(err, "item %" PRId64 " of the list is no token id; give whole numbers", ids->count + 1);
    }
    return LM_OK;
}

static lm_status parse_object(lm_ids *ids, lm_span text, lm_error *err) {
    json_t *object;
    LM_TRY(lm_json_parse(&object, (const char *)text.data, text.bytes, JSON_ALLOW_NUL, "the object", err));
    const json_t *list = json_object_get(object, json_object_get(object, "ids") ? "ids" : "input_ids");
    lm_status status = json_is_array(list)
                           ? take_json_ids(ids, list, err)
                           : lm_refuse(err, "the object has no list \"ids\" or \"input_ids\"; give the list alone");
    json_decref(object);
    return status;
}

lm_status lm_id_list_parse(lm_ids *ids, lm_span text, lm_error *err) {
    while (text.bytes > 0 && isspace(text.data[0]))
        text = lm_span_part(text, 1, text.bytes);
    if (starts_with(text, PRINTED_ENCODING)) return parse_printed_encoding(ids, text, err);
    if (starts_with(text, "{")) return parse_object(ids, text, err);
    if (starts_with(text, "array([") || starts_with(text, "tensor([")) return parse_printed_array(ids, text, err);
    return parse_numbers(ids, text, err);
}
