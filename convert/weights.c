#include "convert/weights.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "common/base/memory.h"

typedef struct {
    lm_model_source *source;
    const lm_parameters *dense;
    lm_safetensor *tensors; /* for each parameter */
    lm_dtype dtype;
    int64_t max_part_bytes;
    float *values; /* sized for the largest tensor */
} writer;

bool lm_is_weights_name(const char *name) {
    return strcmp(name, LM_WEIGHTS_FILE) == 0 || strcmp(name, LM_WEIGHTS_INDEX) == 0 ||
           fnmatch("model-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].safetensors", name, 0) == 0;
}

static int64_t bytes_of(const writer *w, int index) {
    lm_region shape = w->dense->list[index].region;
    return shape.rows * shape.cols * lm_dtype_bytes(w->dtype);
}

static int end_of_part(const writer *w, int first) {
    int end = first + 1;
    for (int64_t bytes = bytes_of(w, first); end < w->dense->count; end++) {
        bytes += bytes_of(w, end);
        if (bytes > w->max_part_bytes) break;
    }
    return end;
}

/* A model with biases only in q, k and v that is exported as a LLaMA gains a bias in o_proj, which is 0. */
static lm_status read_values(const writer *w, const lm_parameter *parameter, lm_error *err) {
    if (w->source->config.output_bias || !lm_ends_with(parameter->name, "o_proj.bias"))
        return lm_model_source_read_merged(w->source, w->values, parameter, err);
    memset(w->values, 0, (size_t)parameter->region.cols * sizeof *w->values);
    return LM_OK;
}

static lm_status write_part(const writer *w, const char *path, int first, int end, lm_error *err) {
    lm_output out;
    lm_status status = lm_output_open(&out, path, err);
    if (!status) status = lm_safetensors_begin(&out, w->tensors + first, end - first, w->dtype, err);
    for (int i = first; i < end && !status; i++) {
        status = read_values(w, &w->dense->list[i], err);
        if (status) break;
        status = lm_safetensors_append(&out, w->values, w->tensors[i], w->dtype, err);
        if (status == LM_BAD_INPUT) lm_error_set(err, "%s: %s", w->source->folder.text, err->message);
    }
    if (!status) status = lm_output_publish(&out, err);
    lm_output_close(&out);
    return status;
}

static lm_status write_parts(const writer *w, const char *folder, lm_error *err) {
    int parts = 0, count = w->dense->count;
    for (int first = 0; first < count; first = end_of_part(w, first))
        parts++;
    if (parts == 1) return write_part(w, lm_path_join(folder, LM_WEIGHTS_FILE).text, 0, count, err);

    json_int_t values = w->dense->values;
    json_t *map = json_object(), *index = json_pack("{s:{s:I, s:I}, s:o}", "metadata", "total_parameters", values,
                                                    "total_size", values * lm_dtype_bytes(w->dtype), "weight_map", map);
    lm_status status = LM_OK;
    for (int part = 1, next = 0; part <= parts && !status; part++) {
        lm_path name = lm_path_of("model-%05d-of-%05d.safetensors", part, parts);
        int end = end_of_part(w, next);
        status = write_part(w, lm_path_join(folder, name.text).text, next, end, err);
        for (; next < end; next++)
            json_object_set_new(map, w->tensors[next].name, json_string(name.text));
    }
    if (!status) status = lm_json_save(lm_path_join(folder, LM_WEIGHTS_INDEX).text, index, err);
    json_decref(index);
    return status;
}

lm_status lm_export_weights(const char *folder, lm_model_source *source, const lm_parameters *dense, lm_dtype dtype,
                            int64_t max_part_bytes, lm_error *err) {
    writer w = {source, dense,          lm_alloc(dense->count, sizeof *w.tensors),
                dtype,  max_part_bytes, lm_alloc(dense->largest, sizeof *w.values)};
    for (int i = 0; i < dense->count; i++)
        w.tensors[i] = lm_parameter_safetensor(&dense->list[i]);
    lm_status status = write_parts(&w, folder, err);
    free(w.values);
    free(w.tensors);
    return status;
}
