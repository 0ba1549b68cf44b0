#include "common/base/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/output.h"

lm_status lm_json_parse(json_t **object, const char *text, int64_t bytes, size_t flags, const char *path,
                        lm_error *err) {
    json_error_t problem;
    *object = json_loadb(text, (size_t)bytes, flags, &problem);
    if (!*object)
        return lm_refuse(err, "%s: line %d, column %d: not valid JSON (%s); mend the file there", path, problem.line,
                         problem.column, problem.text);
    if (json_is_object(*object)) return LM_OK;
    json_decref(*object);
    *object = NULL;
    return lm_refuse(err, "%s: line 1: holds a JSON array; it must be one object, {...}", path);
}

lm_status lm_json_load(json_t **object, const char *path, size_t flags, lm_error *err) {
    char *text;
    int64_t bytes;
    *object = NULL;
    LM_TRY(lm_read_text(&text, &bytes, path, LM_SMALL_JSON_BYTES, err));
    lm_status status = lm_json_parse(object, text, bytes, flags, path, err);
    free(text);
    return status;
}

char *lm_json_text(const json_t *value, size_t flags) {
    char *text = json_dumps(value, flags | JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    json_t *read_back = text ? json_loads(text, JSON_DECODE_ANY, NULL) : NULL;
    if (!json_equal(read_back, value)) {
        free(text);
        text = json_dumps(value, flags | JSON_ENCODE_ANY | JSON_REAL_PRECISION(17));
    }
    json_decref(read_back);
    return text ? text : lm_format("null");
}

lm_status lm_json_save(const char *path, const json_t *value, lm_error *err) {
    char *body = lm_json_text(value, JSON_INDENT(2)), *text = lm_format("%s\n", body);
    lm_status status = lm_write_file(path, text, (int64_t)strlen(text), err);
    free(text);
    free(body);
    return status;
}

json_t *lm_json_string(const char *text) {
    json_t *string = json_string(text);
    if (string) return string;
    char *ascii = lm_format("%s", text);
    for (char *c = ascii; *c; c++)
        if ((unsigned char)*c >= 0x80) *c = '?';
    string = json_string(ascii);
    free(ascii);
    return string;
}

json_t *lm_json_hash(uint64_t hash) {
    return json_sprintf("%016" PRIx64, hash);
}

bool lm_json_whole_number(const json_t *value, int64_t *out) {
    double number = json_number_value(value);
    if (json_is_integer(value))
        *out = json_integer_value(value);
    else if (json_is_real(value) && number == floor(number) && fabs(number) < 0x1p62)
        *out = (int64_t)number;
    else
        return false;
    return true;
}

bool lm_json_same_value(const json_t *a, const json_t *b) {
    bool mixed = json_is_number(a) && json_is_number(b) && json_typeof(a) != json_typeof(b);
    return mixed ? json_number_value(a) == json_number_value(b) : json_equal(a, b);
}
