#include "common/formats/safetensors.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "kernels/tensor.h"

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100000000, PIECE_ELEMENTS = 1 << 15 };

static const char *const dtype_names[] = {[LM_F32] = "F32", [LM_BF16] = "BF16", [LM_F16] = "F16"};

static int64_t elements(lm_safetensor tensor) {
    return tensor.dims[0] * (tensor.ndim == 2 ? tensor.dims[1] : 1);
}

static json_t *shape_json(lm_safetensor tensor) {
    return json_pack(tensor.ndim == 2 ? "[II]" : "[I]", (json_int_t)tensor.dims[0], (json_int_t)tensor.dims[1]);
}

typedef struct {
    const char *name;
    json_int_t first, end;
} span;

static int compare_spans(const void *left, const void *right) {
    const span *a = left, *b = right;
    return a->first != b->first ? (a->first < b->first ? -1 : 1) : (a->end > b->end) - (a->end < b->end);
}

static lm_status damaged_entry(const lm_safetensors *in, const char *name, lm_error *err) {
    return lm_refuse(err, "%s: %.200s: its header entry is damaged; copy the file again", in->file.path, name);
}

static lm_status list_spans(span *spans, const lm_safetensors *in, lm_error *err) {
    const char *name;
    json_t *entry;
    json_object_foreach(in->header, name, entry) {
        spans->name = name;
        if (json_unpack(entry, "{s:[II!]}", "data_offsets", &spans->first, &spans->end) || spans->end < spans->first)
            return damaged_entry(in, name, err);
        spans++;
    }
    return LM_OK;
}

static lm_status check_spans(span *spans, size_t count, const lm_safetensors *in, lm_error *err) {
    int64_t covered = 0, bytes = in->file.bytes - in->data_start;
    qsort(spans, count, sizeof *spans, compare_spans);
    for (const span *next = spans; next < spans + count; covered = next++->end)
        if (next->first != covered)
            return lm_refuse(err, "%s: %.200s: its bytes %s those before; copy the file again", in->file.path,
                             next->name, next->first < covered ? "overlap" : "do not follow");
    if (covered == bytes) return LM_OK;
    return lm_refuse(err, "%s: has %" PRId64 " bytes of tensors where its header gives %" PRId64 "%s; copy it again",
                     in->file.path, bytes, covered, bytes < covered ? ", so it is cut short" : "");
}

/* The format has no checksum, but its tensors must fill the rest of the file, each byte once. Without this check, a
 * header's length that lost some of its padding would shift every value. */
static lm_status check_layout(const lm_safetensors *in, lm_error *err) {
    size_t count = json_object_size(in->header);
    span *spans = lm_alloc((int64_t)count, sizeof *spans);
    lm_status status = list_spans(spans, in, err);
    if (!status) status = check_spans(spans, count, in, err);
    free(spans);
    return status;
}

lm_status lm_safetensors_open(lm_safetensors *in, const char *path, lm_error *err) {
    *in = (lm_safetensors){0};
    uint64_t length;
    LM_TRY(lm_input_open(&in->file, path, err));
    LM_TRY(lm_input_read(&in->file, &length, 0, LENGTH_BYTES, err));
    if (memcmp(&length, "version ", LENGTH_BYTES) == 0)
        return lm_refuse(err, "%s: is a Git LFS pointer, not the weights; run 'git lfs pull'", path);
    if (length > MAX_HEADER_BYTES || (int64_t)length > in->file.bytes - LENGTH_BYTES)
        return lm_refuse(err, "%s: byte 0: not a safetensors file, or cut short; copy it again", path);
    in->data_start = LENGTH_BYTES + (int64_t)length;
    char *text = lm_alloc((int64_t)length, 1);
    lm_status status = lm_input_read(&in->file, text, LENGTH_BYTES, (int64_t)length, err);
    if (!status) status = lm_json_parse(&in->header, text, (int64_t)length, JSON_REJECT_DUPLICATES, path, err);
    free(text);
    in->mark = json_incref(json_object_get(json_object_get(in->header, "__metadata__"), "lmsuite"));
    json_object_del(in->header, "__metadata__");
    if (!status) status = check_layout(in, err);
    if (status) lm_safetensors_close(in);
    return status;
}

static lm_status check_shape(const json_t *shape, lm_safetensor tensor, const char *path, lm_error *err) {
    json_t *wanted = shape_json(tensor);
    char *found_text = lm_json_text(shape, 0), *wanted_text = lm_json_text(wanted, 0);
    lm_status status =
        json_equal(shape, wanted)
            ? LM_OK
            : lm_refuse(err, "%s: %s has shape %s where config.json gives %s; use the weights' own config", path,
                        tensor.name, found_text, wanted_text);
    free(wanted_text);
    free(found_text);
    json_decref(wanted);
    return status;
}

/* This returns -1 unless the name, which may be NULL, is that of a float type. */
static int float_type(const char *name) {
    for (int type = 0; name && type < LM_COUNT_OF(dtype_names); type++)
        if (strcmp(dtype_names[type], name) == 0) return type;
    return -1;
}

/* Unless *dtype is LM_I64, any float type will do, and *dtype becomes the one stored. */
static lm_status locate(const lm_safetensors *in, lm_dtype *dtype, int64_t *offset, lm_safetensor tensor,
                        lm_error *err) {
    const char *path = in->file.path, *type_name;
    json_t *entry = json_object_get(in->header, tensor.name), *shape;
    json_int_t first, end;
    if (!entry) return lm_refuse(err, "%s: has no tensor %s; use the weights' own config.json", path, tensor.name);
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &type_name, "shape", &shape, "data_offsets", &first, &end))
        return damaged_entry(in, tensor.name, err);
    LM_TRY(check_shape(shape, tensor, path, err));
    if (*dtype == LM_I64 ? strcmp(type_name, "I64") != 0 : float_type(type_name) < 0)
        return lm_refuse(err, "%s: %s has type %s; save it as %s", path, tensor.name, type_name,
                         *dtype == LM_I64 ? "I64" : "F32, BF16 or F16");
    if (*dtype != LM_I64) *dtype = (lm_dtype)float_type(type_name);
    if (end - first != elements(tensor) * lm_dtype_bytes(*dtype))
        return lm_refuse(err, "%s: %s: its bytes do not fit its shape; copy the file again", path, tensor.name);
    *offset = in->data_start + first;
    return LM_OK;
}

lm_status lm_safetensors_check(const lm_safetensors *in, lm_safetensor tensor, lm_error *err) {
    lm_dtype dtype = LM_F32;
    int64_t offset;
    return locate(in, &dtype, &offset, tensor, err);
}

lm_status lm_safetensors_read(const lm_safetensors *in, float *values, lm_safetensor tensor, lm_error *err) {
    lm_dtype dtype = LM_F32;
    int64_t offset, count = elements(tensor);
    LM_TRY(locate(in, &dtype, &offset, tensor, err));
    if (dtype == LM_F32) return lm_input_read(&in->file, values, offset, count * 4, err);
    uint16_t halves[PIECE_ELEMENTS];
    for (int64_t done = 0; done < count; done += PIECE_ELEMENTS) {
        int64_t piece = lm_min(PIECE_ELEMENTS, count - done);
        LM_TRY(lm_input_read(&in->file, halves, offset + done * 2, piece * 2, err));
        for (int64_t i = 0; i < piece; i++)
            values[done + i] = dtype == LM_BF16 ? lm_bf16_to_f32(halves[i]) : lm_f16_to_f32(halves[i]);
    }
    return LM_OK;
}

lm_status lm_safetensors_read_integers(const lm_safetensors *in, int64_t *values, lm_safetensor tensor, lm_error *err) {
    lm_dtype dtype = LM_I64;
    int64_t offset;
    LM_TRY(locate(in, &dtype, &offset, tensor, err));
    return lm_input_read(&in->file, values, offset, elements(tensor) * 8, err);
}

int64_t lm_safetensors_first_dim(const lm_safetensors *in, const char *name) {
    return json_integer_value(json_array_get(json_object_get(json_object_get(in->header, name), "shape"), 0));
}

lm_dtype lm_safetensors_narrow_type(const lm_safetensors *in, const char *name) {
    int type = float_type(json_string_value(json_object_get(json_object_get(in->header, name), "dtype")));
    return type < 0 ? LM_F32 : (lm_dtype)type;
}

void lm_safetensors_close(lm_safetensors *in) {
    lm_input_close(&in->file);
    json_decref(in->header);
    json_decref(in->mark);
    *in = (lm_safetensors){0};
}

lm_status lm_safetensors_begin(lm_output *out, const lm_safetensor *tensors, int64_t count, lm_dtype dtype,
                               const char *mark, lm_error *err) {
    assert(dtype == LM_F32 || dtype == LM_BF16 || dtype == LM_F16);
    json_t *header = json_pack("{s:{s:s, s:s*}}", "__metadata__", "format", "pt", "lmsuite", mark);
    json_int_t offset = 0;
    for (const lm_safetensor *tensor = tensors; tensor < tensors + count; tensor++) {
        json_int_t end = offset + elements(*tensor) * lm_dtype_bytes(dtype);
        json_object_set_new(header, tensor->name,
                            json_pack("{s:s, s:o, s:[II]}", "dtype", dtype_names[dtype], "shape", shape_json(*tensor),
                                      "data_offsets", offset, end));
        offset = end;
    }
    char *text = lm_json_text(header, JSON_COMPACT);
    int64_t length = lm_ceil_div((int64_t)strlen(text), 8) * 8; /* Spaces keep the data aligned. */
    char *padded = lm_format("%-*s", (int)length, text);
    lm_status status = lm_output_append(out, &length, LENGTH_BYTES, err);
    if (!status) status = lm_output_append(out, padded, length, err);
    free(padded);
    free(text);
    json_decref(header);
    return status;
}

lm_status lm_safetensors_append(lm_output *out, const float *values, lm_safetensor tensor, lm_dtype dtype,
                                lm_error *err) {
    uint16_t halves[PIECE_ELEMENTS];
    for (int64_t done = 0, count = elements(tensor); done < count; done += PIECE_ELEMENTS) {
        int64_t piece = lm_min(PIECE_ELEMENTS, count - done);
        for (int64_t i = 0; i < piece; i++) {
            float stored = values[done + i];
            if (dtype == LM_BF16) stored = lm_bf16_to_f32(halves[i] = lm_f32_to_bf16(stored));
            if (dtype == LM_F16) stored = lm_f16_to_f32(halves[i] = lm_f32_to_f16(stored));
            if (!isfinite(stored))
                return lm_refuse(err, "%s: element %" PRId64 " is %g, which is not finite in %s; %s", tensor.name,
                                 done + i, values[done + i], dtype_names[dtype],
                                 isfinite(values[done + i]) ? "use --dtype float32" : "use an earlier checkpoint");
        }
        const void *bytes = dtype == LM_F32 ? (const void *)(values + done) : halves;
        LM_TRY(lm_output_append(out, bytes, piece * lm_dtype_bytes(dtype), err));
    }
    return LM_OK;
}
