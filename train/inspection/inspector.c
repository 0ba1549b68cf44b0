#include "train/inspection/inspector.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/runtime/host_memory.h"
#include "common/runtime/watchdog.h"

#define OPTION(field) LM_OPTION(lm_inspection_options, field, LM_OPT_COUNT), "0"

const lm_option lm_inspection_option_table[] = {
    {OPTION(log_tensors_every),
     "every N steps, log each trained tensor's norms and the optimizer's statistics to tensors.jsonl; 0 is off"},
    {OPTION(log_spectra_every), "every N steps, log the singular values of each target matrix's gradient and weight "
                                "change to tensors.jsonl; 0 is off"},
    {OPTION(save_gradients_every),
     "every N steps, save the unclipped gradients as gradients/step_K.safetensors; 0 is off"},
    {NULL},
};

typedef enum { GRADIENT_NORM, WEIGHT_NORM, UPDATE_NORM, NORMS } norm_kind;

static const char *const norm_names[NORMS] = {"grad_norm", "weight_norm", "update_norm"};

static bool is_trained(const lm_parameter *p) {
    return !lm_is_frozen(p);
}

static const lm_parameters *parameters_of(const lm_inspector *in) {
    return &in->shards->model->parameters;
}

static int64_t index_of(const lm_inspector *in, const lm_parameter *p) {
    return p - parameters_of(in)->list;
}

/* Per-layer updates step one unit at a time, so the units' copies reuse one buffer. */
static void plan_copies(lm_inspector *in, lm_plan *plan) {
    const lm_parameters *parameters = parameters_of(in);
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++) {
        int64_t rows = lm_local_rows(in->shards, p).count;
        if (in->shards->storage.per_layer && p == p->unit->first) lm_arena_rewind(&in->copy_arena);
        if (is_trained(p) && rows > 0)
            lm_arena_add(plan, &in->copy_arena, &in->copies[index_of(in, p)], LM_F32, rows, p->region.cols);
    }
    lm_plan_add_arena(plan, &in->copy_arena, LM_MEMORY_WORKSPACE);
}

void lm_inspector_plan(lm_inspector *in, lm_inspection_options options, const lm_shards *shards, lm_plan *plan) {
    *in = (lm_inspector){options, shards};
    if (!lm_inspection_logs_tensors(options)) return;
    in->jobs = lm_alloc(parameters_of(in)->count, sizeof *in->jobs);
    in->copies = lm_alloc(parameters_of(in)->count, sizeof *in->copies);
    if (options.copies_to_host)
        in->host_copies = lm_alloc(parameters_of(in)->count, sizeof *in->host_copies);
    else
        plan_copies(in, plan);
    lm_plan_add(plan, &in->norms, LM_MEMORY_WORKSPACE, LM_F32, 1, (int64_t)parameters_of(in)->count * NORMS);
    lm_method_log_plan(&in->method_log, shards, plan);
    if (options.log_spectra_every > 0) lm_spectra_plan(&in->spectra, shards, plan);
}

static void forget_result(lm_inspector *in) {
    json_decref(in->result.lines);
    json_decref(in->result.means);
    in->result = (lm_inspection){0};
}

void lm_inspector_free(lm_inspector *in) {
    forget_result(in);
    lm_step_file_close(&in->gradient_file);
    lm_spectra_free(&in->spectra);
    lm_method_log_free(&in->method_log);
    free(in->jobs);
    free(in->copies);
    free(in->host_copies);
    *in = (lm_inspector){0};
}

lm_status lm_inspector_rewind_files(const char *folder, int64_t resumed_step, lm_error *err) {
    LM_TRY(lm_step_files_rewind(lm_path_join(folder, LM_GRADIENTS_FOLDER).text, resumed_step, err));
    return lm_step_files_rewind(lm_path_join(folder, LM_INITIAL_WEIGHTS_FOLDER).text, resumed_step, err);
}

lm_status lm_inspector_open(lm_inspector *in, const char *folder, int64_t step, lm_error *err) {
    in->gradients_folder = lm_path_join(folder, LM_GRADIENTS_FOLDER);
    if (in->options.log_spectra_every == 0) return LM_OK;
    lm_watchdog_allow_slow_work();
    return lm_spectra_open(&in->spectra, lm_path_join(folder, LM_INITIAL_WEIGHTS_FOLDER).text, step, err);
}

static bool is_due(int64_t step, int64_t every) {
    return every > 0 && step % every == 0;
}

void lm_inspector_begin_step(lm_inspector *in, lm_step *step, double loss_scale) {
    bool saves_gradients = is_due(step->update, in->options.save_gradients_every);
    forget_result(in);
    in->step = step->update;
    in->loss_scale = loss_scale;
    in->logs_spectra = is_due(in->step, in->options.log_spectra_every);
    in->logs_tensors = in->logs_spectra || is_due(in->step, in->options.log_tensors_every);
    in->awaits_gradients = in->logs_tensors || saves_gradients;
    if (in->logs_spectra || saves_gradients || (in->logs_tensors && in->host_copies)) lm_watchdog_allow_slow_work();
    if (saves_gradients)
        lm_step_file_begin(&in->gradient_file, in->shards, in->gradients_folder.text, in->step, is_trained);
    if (!in->logs_tensors) return;
    step->log = &in->method_log;
    in->shards->model->device->fill(in->shards->model->device, in->norms, 0);
}

/* The replicas have the same tensors, so they divide the work round-robin. */
static bool is_measured_here(const lm_inspector *in, const lm_parameter *p) {
    return lm_local_rows(in->shards, p).count > 0 &&
           index_of(in, p) % lm_shards_replica_count(in->shards) == lm_shards_replica(in->shards);
}

/* GoLore's frozen W has no line, but its gradient's norm is the whole of which the projection keeps a share. */
static lm_tensor measured_tensor(const lm_inspector *in, const lm_parameter *p, norm_kind kind) {
    if (!is_measured_here(in, p)) return (lm_tensor){0};
    if (kind == GRADIENT_NORM) return p->requires_grad ? lm_local_gradient(in->shards, p) : (lm_tensor){0};
    if (!is_trained(p)) return (lm_tensor){0};
    return kind == WEIGHT_NORM ? lm_local_stored_weight(in->shards, p) : in->copies[index_of(in, p)];
}

typedef struct {
    const lm_parameter *first, *end;
} parameter_range;

static parameter_range parameters_in(const lm_inspector *in, lm_interval units) {
    const lm_unit *first = &parameters_of(in)->units[units.first];
    return (parameter_range){first->first, first[units.count - 1].end};
}

static void measure_norms(const lm_inspector *in, parameter_range range, norm_kind kind) {
    lm_device *device = in->shards->model->device;
    int64_t count = 0;
    for (const lm_parameter *p = range.first; p < range.end; p++) {
        lm_tensor x = measured_tensor(in, p, kind);
        lm_tensor norm = lm_cols(in->norms, (int64_t)kind * parameters_of(in)->count + index_of(in, p), 1);
        if (x.data) in->jobs[count++] = (lm_summary_job){norm, x, LM_NORM};
    }
    if (count > 0) device->multi_summarize(device, in->jobs, count);
}

static bool has_spectra_here(const lm_inspector *in, const lm_parameter *p) {
    return in->logs_spectra && lm_spectra_cover(p) && is_measured_here(in, p);
}

void lm_inspector_see_gradients(lm_inspector *in, const lm_unit *unit) {
    if (!in->awaits_gradients) return;
    in->awaits_gradients = unit->index > 0;
    if (in->gradient_file.shards) lm_step_file_add_unit(&in->gradient_file, unit, lm_local_gradient, in->loss_scale);
    if (in->logs_tensors) measure_norms(in, (parameter_range){unit->first, unit->end}, GRADIENT_NORM);
    for (const lm_parameter *p = unit->first; p < unit->end; p++)
        if (has_spectra_here(in, p))
            lm_spectra_measure(&in->spectra, p, LM_SPECTRUM_GRADIENT, lm_local_gradient(in->shards, p), in->loss_scale);
}

static void copy_or_subtract(const lm_inspector *in, parameter_range range, bool subtracts) {
    lm_formula_list formulas = {.device = in->shards->model->device};
    for (const lm_parameter *p = range.first; p < range.end; p++) {
        lm_tensor weight = measured_tensor(in, p, WEIGHT_NORM), copy = in->copies[index_of(in, p)];
        if (!weight.data) continue;
        if (subtracts)
            LM_LIST_FORMULA(&formulas, "copy = weight - copy", copy, weight);
        else
            LM_LIST_FORMULA(&formulas, "copy = weight", copy, weight);
    }
    lm_formula_list_run(&formulas);
}

static float *download_weight(const lm_inspector *in, lm_tensor weight) {
    float *values = lm_alloc(weight.rows * weight.cols, sizeof *values);
    in->shards->model->device->download(in->shards->model->device, values, weight);
    lm_widen_in_place(values, weight.dtype, weight.rows * weight.cols);
    return values;
}

static void copy_to_host(lm_inspector *in, parameter_range range) {
    for (const lm_parameter *p = range.first; p < range.end; p++) {
        lm_tensor weight = measured_tensor(in, p, WEIGHT_NORM);
        if (weight.data) in->host_copies[index_of(in, p)].values = download_weight(in, weight);
    }
}

static void measure_updates_on_host(lm_inspector *in, parameter_range range) {
    for (const lm_parameter *p = range.first; p < range.end; p++) {
        lm_tensor weight = measured_tensor(in, p, WEIGHT_NORM);
        if (!weight.data) continue;
        float *before = in->host_copies[index_of(in, p)].values, *change = download_weight(in, weight);
        double squares = 0;
        for (int64_t i = 0; i < weight.rows * weight.cols; i++) {
            change[i] -= before[i];
            squares += (double)change[i] * change[i];
        }
        if (has_spectra_here(in, p)) lm_spectra_measure_on_upload(&in->spectra, p, LM_SPECTRUM_UPDATE, change);
        in->host_copies[index_of(in, p)] = (lm_host_copy){.update_squares = squares};
        free(before);
        free(change);
    }
}

/* The host has all copies of one optimizer step at once, and one tensor's change beside them. */
static int64_t host_bytes(const lm_inspector *in) {
    const lm_parameters *parameters = parameters_of(in);
    int64_t together = 0, most = 0, largest = 0;
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++) {
        int64_t values =
            is_trained(p) && is_measured_here(in, p) ? lm_local_rows(in->shards, p).count * p->region.cols : 0;
        if (in->shards->storage.per_layer && p == p->unit->first) together = 0;
        together += values;
        most = lm_max(most, together);
        largest = lm_max(largest, values);
    }
    return (most + largest) * (int64_t)sizeof(float);
}

lm_status lm_inspector_check(const lm_inspector *in, const char *save_dir, lm_error *err) {
    lm_path gradients = lm_path_join(save_dir, LM_GRADIENTS_FOLDER);
    if (in->options.save_gradients_every > 0 && lm_path_exists(gradients.text) && !lm_is_folder(gradients.text))
        return lm_refuse(err, "%s: is no folder, so --save_gradients_every cannot write there; move it away",
                         gradients.text);
    if (!in->host_copies) return LM_OK;
    int64_t available = lm_min(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), lm_cgroup_memory_limit("")) /
                        in->shards->model->device->comm->local_world_size;
    if (host_bytes(in) <= available) return LM_OK;
    return lm_refuse(err,
                     "logging the tensors needs %s for a copy of a rank's weights, but the GPU is full and the rank "
                     "has %s on the host; ask for more host memory, or give a lower --batch_size",
                     lm_bytes_text((double)host_bytes(in)).text, lm_bytes_text((double)available).text);
}

void lm_inspector_before_update(lm_inspector *in, lm_interval units) {
    if (!in->logs_tensors) return;
    if (in->host_copies)
        copy_to_host(in, parameters_in(in, units));
    else
        copy_or_subtract(in, parameters_in(in, units), false);
}

static void measure_updates_on_device(lm_inspector *in, parameter_range range) {
    copy_or_subtract(in, range, true);
    measure_norms(in, range, UPDATE_NORM);
    for (const lm_parameter *p = range.first; p < range.end; p++)
        if (has_spectra_here(in, p))
            lm_spectra_measure(&in->spectra, p, LM_SPECTRUM_UPDATE, in->copies[index_of(in, p)], 1);
}

void lm_inspector_after_update(lm_inspector *in, lm_interval units) {
    if (in->logs_tensors)
        (in->host_copies ? measure_updates_on_host : measure_updates_on_device)(in, parameters_in(in, units));
}

/* This returns [NORMS, parameters] sums of squares over all ranks, which the caller frees. */
static double *take_squares(const lm_inspector *in) {
    lm_device *device = in->shards->model->device;
    int64_t count = in->norms.cols;
    float *norms = lm_alloc(count, sizeof *norms);
    double *squares = lm_alloc(count, sizeof *squares);
    device->download(device, norms, in->norms);
    for (int64_t i = 0; i < count; i++)
        squares[i] = pow(norms[i], 2);
    free(norms);
    for (int64_t i = 0; in->host_copies && i < count / NORMS; i++) {
        squares[UPDATE_NORM * count / NORMS + i] = in->host_copies[i].update_squares;
        in->host_copies[i].update_squares = 0; /* A skipped step measures no update. */
    }
    lm_comm_all_reduce(device->comm, squares, count, LM_F64, LM_REDUCE_SUM);
    return squares;
}

/* This returns a line for every parameter, frozen ones too. */
static json_t *lines_of(const lm_inspector *in, const double *squares, const json_t *logged) {
    const lm_parameters *parameters = parameters_of(in);
    json_t *lines = json_array();
    for (int i = 0; i < parameters->count; i++) {
        json_t *line = json_pack("{s:I, s:s}", "update_step", (json_int_t)in->step, "tensor", parameters->list[i].name);
        for (int64_t kind = 0; kind < NORMS; kind++) {
            double norm = sqrt(squares[kind * parameters->count + i]) / (kind == GRADIENT_NORM ? in->loss_scale : 1);
            json_object_set_new(line, norm_names[kind], lm_measured_json(norm));
        }
        json_object_update_missing(line, json_array_get(logged, (size_t)i));
        json_array_append_new(lines, line);
    }
    return lines;
}

/* A mean leaves out the tensors whose number is not finite, such as the share of a gradient of zeros. */
static json_t *mean_of(const json_t *logged, const char *name) {
    double sum = 0, count = 0;
    for (size_t i = 0; i < json_array_size(logged); i++) {
        const json_t *number = json_object_get(json_array_get(logged, i), name);
        sum += json_number_value(number);
        count += json_is_number(number);
    }
    return lm_measured_json(sum / count);
}

static json_t *means_of(const json_t *logged) {
    json_t *means = json_object(), *number;
    const char *name;
    for (size_t i = 0; i < json_array_size(logged); i++)
        json_object_foreach(json_array_get(logged, i), name, number) {
            if (!json_object_get(means, name)) json_object_set_new(means, name, mean_of(logged, name));
        }
    return means;
}

lm_inspection lm_inspector_end_step(lm_inspector *in) {
    if (!in->logs_tensors) return in->result;
    const lm_parameters *parameters = parameters_of(in);
    parameter_range all = {parameters->list, parameters->list + parameters->count};
    measure_norms(in, all, WEIGHT_NORM);
    for (const lm_parameter *p = all.first; p < all.end && !in->status; p++)
        if (has_spectra_here(in, p)) in->status = lm_spectra_measure_total_change(&in->spectra, p, &in->error);

    double *squares = take_squares(in);
    json_t *logged = lm_method_log_take(&in->method_log, squares + (int64_t)GRADIENT_NORM * parameters->count);
    if (!in->status) in->status = lm_device_status(in->shards->model->device, &in->error);
    if (logged) in->result = (lm_inspection){lines_of(in, squares, logged), means_of(logged)};
    if (in->logs_spectra) lm_spectra_take(&in->spectra, in->result.lines);
    for (int i = parameters->count - 1; i >= 0 && logged; i--)
        if (!is_trained(&parameters->list[i])) json_array_remove(in->result.lines, (size_t)i);
    json_decref(logged);
    free(squares);

    int64_t has_failed = in->status != LM_OK;
    lm_comm_all_reduce(in->shards->model->device->comm, &has_failed, 1, LM_I64, LM_REDUCE_MAX);
    if (has_failed) forget_result(in);
    return in->result;
}

lm_status lm_inspector_publish(lm_inspector *in, lm_error *err) {
    if (in->status) *err = in->error;
    return in->status ? in->status : lm_step_file_publish(&in->gradient_file, err);
}
