#include "common/formats/numpy_array.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/counts.h"

#define REMAKE "; copy or save the file again"

enum { VERSION_AT = 6, LENGTH_AT = 8, MAX_TEXT_BYTES = 4096, MAX_DIGITS = 17 };
static const char MAGIC[] = "\x93NUMPY", DIGITS[] = "0123456789";

bool lm_numpy_is_array(const char *path) {
    return lm_file_starts_with(path, MAGIC, VERSION_AT);
}

static lm_status read_text(char *text, int64_t *end, const lm_input *in, lm_error *err) {
    uint8_t start[LENGTH_AT + sizeof(uint32_t)] = {0};
    LM_TRY(lm_input_read(in, start, 0, lm_min(in->bytes, sizeof start), err));
    size_t length_bytes = start[VERSION_AT] == 1 ? sizeof(uint16_t) : sizeof(uint32_t);
    uint32_t length = 0;
    memcpy(&length, start + LENGTH_AT, length_bytes);
    *end = LENGTH_AT + (int64_t)length_bytes + length;
    if (*end > in->bytes)
        return lm_refuse(err, "%s: truncated: %" PRId64 " bytes, but NumPy's header takes %" PRId64 REMAKE, in->path,
                         in->bytes, *end);
    if (length > MAX_TEXT_BYTES)
        return lm_refuse(err, "%s: header: has more than %d bytes; save a plain array of token ids", in->path,
                         MAX_TEXT_BYTES);
    text[length] = '\0';
    return lm_input_read(in, text, *end - length, length, err);
}

/* This gives what follows the key and its colon, which is empty without them. Other writers than NumPy use either
 * quote. */
static const char *value_of(const char *text, const char *key) {
    const char *at = strstr(text, key);
    if (!at) return "";
    at += strlen(key);
    at += strspn(at, "'\" ");
    return *at == ':' ? at + 1 + strspn(at + 1, " ") : "";
}

static lm_status parse_type(lm_integer_type *type, const char *value, const char *path, lm_error *err) {
    char order, kind, width;
    int length = 0;
    (void)sscanf(value, "%*1['\"]%c%c%c%*1['\"]%n", &order, &kind, &width, &length);
    if (length == 0 || !strchr("<|=", order) || !strchr("iu", kind) || !strchr("1248", width))
        return lm_refuse(err,
                         "%s: header: the type is no little-endian integer; if these are token ids, save "
                         "array.astype('uint32')",
                         path);
    *type = (lm_integer_type){width - '0', kind == 'i'};
    return LM_OK;
}

/* Python 2 wrote an L after a number. */
static lm_status parse_shape(int64_t *tokens, const char *value, const char *path, lm_error *err) {
    const char *number = value + strspn(value, "( ");
    size_t digits = strspn(number, DIGITS);
    if (*value != '(' || digits == 0 || digits > MAX_DIGITS || number[digits + strspn(number + digits, "L, ")] != ')')
        return lm_refuse(
            err, "%s: header: the shape is not of one dimension; if these are token ids, save array.ravel()", path);
    *tokens = strtoll(number, NULL, 10);
    return LM_OK;
}

lm_status lm_numpy_read_header(lm_numpy_array *array, const lm_input *in, lm_error *err) {
    char text[MAX_TEXT_BYTES + 1];
    *array = (lm_numpy_array){0};
    LM_TRY(read_text(text, &array->offset, in, err));
    LM_TRY(parse_type(&array->type, value_of(text, "descr"), in->path, err));
    LM_TRY(parse_shape(&array->tokens, value_of(text, "shape"), in->path, err));
    int64_t promised = array->offset + array->tokens * array->type.bytes;
    if (in->bytes == promised) return LM_OK;
    return lm_refuse(err, "%s: %s: %" PRId64 " bytes, but the header's %" PRId64 " tokens make %" PRId64 REMAKE,
                     in->path, in->bytes < promised ? "truncated" : "trailing bytes", in->bytes, array->tokens,
                     promised);
}
