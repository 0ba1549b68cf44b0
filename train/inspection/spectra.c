#include "train/inspection/spectra.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "train/step/method_log.h"

static const char *const spectrum_names[LM_SPECTRA] = {"grad", "update", "total_change", "merged_change"};

/* A factor counts even if the optimizer's matrix rule leaves it out, as it does SLTrain's B. */
bool lm_spectra_cover(const lm_parameter *p) {
    return p->is_target || (p->linear && !lm_linear_is_dense(p->linear->config) && !lm_is_frozen(p) && !p->is_vector);
}

static const lm_parameter *last_covered_part(const lm_linear *layer) {
    for (int part = LM_PARTS - 1; layer && part >= 0; part--)
        if (layer->parts[part] && lm_spectra_cover(layer->parts[part])) return layer->parts[part];
    return NULL;
}

/* A layer's merged matrix is no parameter, so its spectrum goes with the last trained factor, such as LoRA's B. */
static bool has_merged_change(const lm_parameter *p) {
    return p == last_covered_part(p->linear) && lm_form_of(p->linear->config)->merge;
}

static bool is_initial_weight(const lm_parameter *p) {
    return lm_spectra_cover(p) || last_covered_part(p->linear);
}

/* The shape has no rows if the parameter has no such spectrum. */
static lm_region shape_of(const lm_parameter *p, lm_spectrum which) {
    if (!lm_spectra_cover(p)) return (lm_region){0};
    if (which != LM_SPECTRUM_MERGED_CHANGE) return (lm_region){.rows = p->region.rows, .cols = p->region.cols};
    return has_merged_change(p) ? (lm_region){.rows = p->linear->outputs, .cols = p->linear->inputs} : (lm_region){0};
}

void lm_spectra_plan(lm_spectra *s, const lm_shards *shards, lm_plan *plan) {
    const lm_parameters *parameters = &shards->model->parameters;
    lm_device *device = shards->model->device;
    int64_t count = (int64_t)parameters->count * LM_SPECTRA, elements = 0, side = 0, svd_bytes = 1;
    *s = (lm_spectra){shards, .starts = lm_alloc(count + 1, sizeof *s->starts)};
    for (int64_t i = 0; i < count; i++) {
        const lm_parameter *p = &parameters->list[i / LM_SPECTRA];
        lm_region shape = shape_of(p, (lm_spectrum)(i % LM_SPECTRA));
        int64_t values = lm_min(shape.rows, shape.cols);
        s->starts[i + 1] = s->starts[i] + values;
        if (values == 0 || lm_local_rows(shards, p).count == 0) continue;
        elements = lm_max(elements, shape.rows * lm_aligned(shape.cols));
        side = lm_max(side, values);
        svd_bytes = lm_max(svd_bytes, device->svd_bytes(device, shape.rows, shape.cols, values, 1));
    }
    if (side == 0) return;
    lm_arena_rewind(&plan->transient);
    lm_plan_add_transient(plan, &s->matrix, LM_MEMORY_WORKSPACE, LM_F32, 1, elements);
    lm_plan_add_transient(plan, &s->rotated, LM_MEMORY_WORKSPACE, LM_F32, 1, elements);
    lm_plan_add_transient(plan, &s->vectors, LM_MEMORY_WORKSPACE, LM_F32, 1, side * lm_aligned(side));
    lm_plan_add_transient(plan, &s->norms, LM_MEMORY_WORKSPACE, LM_F32, 1, side);
    lm_plan_add_transient(plan, &s->svd_workspace, LM_MEMORY_WORKSPACE, LM_U8, 1, svd_bytes);
}

void lm_spectra_free(lm_spectra *s) {
    lm_safetensors_close(&s->initial_weights);
    free(s->values);
    free(s->starts);
    *s = (lm_spectra){0};
}

static int64_t value_count(const lm_spectra *s) {
    return s->starts[(int64_t)s->shards->model->parameters.count * LM_SPECTRA];
}

static lm_status save_initial_weights(const lm_shards *shards, const char *folder, int64_t step, lm_error *err) {
    const lm_parameters *parameters = &shards->model->parameters;
    lm_step_file file;
    lm_step_file_begin(&file, shards, folder, step, is_initial_weight);
    for (int unit = parameters->unit_count - 1; unit >= 0; unit--)
        lm_step_file_add_unit(&file, &parameters->units[unit], lm_local_stored_weight, 1);
    lm_status status = lm_device_status(shards->model->device, err);
    if (!status) status = lm_step_file_publish(&file, err);
    lm_step_file_close(&file);
    return status;
}

static lm_status open_initial_weights(lm_spectra *s, const char *folder, lm_error *err) {
    const lm_parameters *parameters = &s->shards->model->parameters;
    lm_path path = lm_step_file_path(folder, s->initial_step);
    lm_status status = lm_safetensors_open(&s->initial_weights, path.text, err);
    if (!status && !lm_step_file_is_own(folder, s->initial_step))
        return lm_refuse(err, "%s: lm-train did not write it, but --log_spectra_every needs its folder; move it away",
                         path.text);
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count && !status; p++)
        if (is_initial_weight(p)) status = lm_safetensors_check(&s->initial_weights, lm_parameter_safetensor(p), err);
    if (status != LM_BAD_INPUT) return status;
    return lm_refuse(err, "%s; or move it away, and --log_spectra_every counts the total change from here on",
                     err->message);
}

lm_status lm_spectra_open(lm_spectra *s, const char *folder, int64_t step, lm_error *err) {
    const lm_comm *comm = s->shards->model->device->comm;
    s->values = lm_alloc(value_count(s), sizeof *s->values);
    if (comm->rank == 0) s->initial_step = lm_step_files_earliest(folder);
    lm_comm_broadcast(comm, &s->initial_step, sizeof s->initial_step, 0);
    if (s->initial_step < 0) {
        s->initial_step = step;
        LM_TRY(lm_agree(comm, save_initial_weights(s->shards, folder, step, err), err));
    }
    LM_TRY(lm_agree(comm, open_initial_weights(s, folder, err), err));
    if (s->initial_step > 0)
        lm_log("--log_spectra_every counts the total change from the weights after step %" PRId64, s->initial_step);
    return LM_OK;
}

static lm_tensor as_matrix(lm_tensor flat, int64_t rows, int64_t cols) {
    return lm_view(flat, (lm_region){0, rows, cols, lm_aligned(cols)});
}

/* NaN sorts last, so that the order is a total one. */
static int largest_first(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return isnan(a) || isnan(b) ? (isnan(a) != 0) - (isnan(b) != 0) : (a < b) - (a > b);
}

/* With x = U S V^T, the rows of U^T x and the columns of x V have the singular values as their norms. The eigenvalues
 * of x x^T in fp32 would cost less, but would lose every value below 3e-4 of the largest. */
void lm_spectra_measure(lm_spectra *s, const lm_parameter *p, lm_spectrum which, lm_tensor x, double divisor) {
    lm_device *device = s->shards->model->device;
    int64_t side = lm_min(x.rows, x.cols);
    lm_tensor vectors = as_matrix(s->vectors, side, side), rotated = as_matrix(s->rotated, x.rows, x.cols);
    lm_tensor norms = lm_cols(s->norms, 0, side);
    if (x.dtype != LM_F32) {
        lm_tensor widened = as_matrix(s->matrix, x.rows, x.cols);
        LM_COMPUTE(device, "widened = x", widened, x);
        x = widened;
    }
    if (x.rows <= x.cols) {
        device->singular_vectors(device, &(lm_svd_job){.left = vectors, .x = x}, 1, s->svd_workspace);
        device->matmul(device, rotated, vectors, x, (lm_product){.transpose_a = true, .alpha = 1});
    } else {
        device->singular_vectors(device, &(lm_svd_job){.right = vectors, .x = x}, 1, s->svd_workspace);
        device->matmul(device, rotated, x, vectors, (lm_product){.transpose_b = true, .alpha = 1});
    }
    device->summarize(device, x.rows <= x.cols ? lm_column(norms) : norms, rotated, LM_NORM);
    float *values = s->values + s->starts[(p - s->shards->model->parameters.list) * LM_SPECTRA + which];
    device->download(device, values, norms);
    for (int64_t i = 0; i < side; i++)
        values[i] = (float)(values[i] / divisor);
    qsort(values, (size_t)side, sizeof *values, largest_first);
}

void lm_spectra_measure_on_upload(lm_spectra *s, const lm_parameter *p, lm_spectrum which, const float *values) {
    lm_tensor x = as_matrix(s->matrix, p->region.rows, p->region.cols);
    s->shards->model->device->upload(s->shards->model->device, x, values);
    lm_spectra_measure(s, p, which, x, 1);
}

static float *allocate_values(const lm_parameter *p) {
    return lm_alloc(p->region.rows * p->region.cols, sizeof(float));
}

static lm_status read_weight(const lm_spectra *s, float *values, const lm_parameter *p, bool initial, lm_error *err) {
    if (initial) return lm_safetensors_read(&s->initial_weights, values, lm_parameter_safetensor(p), err);
    lm_device *device = s->shards->model->device;
    lm_tensor weight = lm_local_stored_weight(s->shards, p);
    device->download(device, values, weight);
    lm_widen_in_place(values, weight.dtype, weight.rows * weight.cols);
    return lm_device_status(device, err);
}

/* A form merges its parts on the host, as it does for lm-convert. */
static lm_status upload_merged(const lm_spectra *s, lm_tensor to, const lm_linear *layer, bool initial, lm_error *err) {
    lm_device *device = s->shards->model->device;
    lm_stored_linear stored = {layer};
    float *dense = lm_alloc(to.rows * to.cols, sizeof *dense);
    lm_status status = LM_OK;
    for (int part = 0; part < LM_PARTS && !status; part++) {
        const lm_parameter *p = layer->parts[part];
        if (!p) continue;
        if (p->buffer_kind) {
            stored.buffers[part] = lm_alloc(p->buffer.cols, sizeof(int32_t));
            device->download(device, stored.buffers[part], p->buffer);
        }
        if (part != LM_PART_WEIGHT) stored.parts[part] = allocate_values(p);
        status = read_weight(s, part == LM_PART_WEIGHT ? dense : stored.parts[part], p, initial, err);
    }
    if (!status) {
        lm_form_of(layer->config)->merge(dense, &stored);
        device->upload(device, to, dense);
    }
    for (int part = 0; part < LM_PARTS; part++) {
        free(stored.parts[part]);
        free(stored.buffers[part]);
    }
    free(dense);
    return status;
}

static void measure_difference(lm_spectra *s, const lm_parameter *p, lm_spectrum which, lm_tensor now, lm_tensor then) {
    LM_COMPUTE(s->shards->model->device, "then = now - then", then, now);
    lm_spectra_measure(s, p, which, then, 1);
}

lm_status lm_spectra_measure_total_change(lm_spectra *s, const lm_parameter *p, lm_error *err) {
    lm_device *device = s->shards->model->device;
    lm_tensor initial = as_matrix(s->matrix, p->region.rows, p->region.cols);
    float *values = allocate_values(p);
    lm_status status = read_weight(s, values, p, true, err);
    if (!status) device->upload(device, initial, values);
    free(values);
    LM_TRY(status);
    measure_difference(s, p, LM_SPECTRUM_TOTAL_CHANGE, lm_local_stored_weight(s->shards, p), initial);
    if (!has_merged_change(p)) return LM_OK;

    const lm_linear *layer = p->linear;
    lm_tensor merged = as_matrix(s->rotated, layer->outputs, layer->inputs);
    initial = as_matrix(s->matrix, layer->outputs, layer->inputs);
    LM_TRY(upload_merged(s, initial, layer, true, err));
    LM_TRY(upload_merged(s, merged, layer, false, err));
    measure_difference(s, p, LM_SPECTRUM_MERGED_CHANGE, merged, initial);
    return LM_OK;
}

/* The stable rank is the squared Frobenius norm over the squared spectral norm. */
static void add_spectrum(json_t *line, const char *name, const float *values, int64_t count) {
    json_t *list = json_array();
    double squares = 0;
    for (int64_t i = 0; i < count; i++) {
        json_array_append_new(list, lm_measured_json(values[i]));
        squares += pow(values[i], 2);
    }
    json_object_set_new(line, lm_path_of("%s_stable_rank", name).text, lm_measured_json(squares / pow(values[0], 2)));
    json_object_set_new(line, lm_path_of("%s_singular_values", name).text, list);
}

void lm_spectra_take(lm_spectra *s, json_t *lines) {
    const lm_model *model = s->shards->model;
    lm_comm_all_reduce(model->device->comm, s->values, value_count(s), LM_F32, LM_REDUCE_SUM);
    for (int64_t i = 0; lines && i < (int64_t)model->parameters.count * LM_SPECTRA; i++) {
        json_t *line = json_array_get(lines, (size_t)(i / LM_SPECTRA));
        if (s->starts[i + 1] == s->starts[i]) continue;
        if (i % LM_SPECTRA == LM_SPECTRUM_TOTAL_CHANGE)
            json_object_set_new(line, "change_since_step", json_integer(s->initial_step));
        add_spectrum(line, spectrum_names[i % LM_SPECTRA], s->values + s->starts[i], s->starts[i + 1] - s->starts[i]);
    }
    memset(s->values, 0, (size_t)value_count(s) * sizeof *s->values);
}
