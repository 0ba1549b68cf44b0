#include "train/step/method_log.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"

enum { NAME_BYTES = 48 };

typedef enum { NUMBER, MEAN, NORM, ENERGY_SHARE, GRADIENT_SHARE } entry_kind;

/* An entry is one call on one rank. The parts and the wholes of all ranks are added before they are divided. */
struct lm_log_entry {
    char name[NAME_BYTES];
    int parameter;
    entry_kind kind;
    double part, whole; /* Until the device's results are in, `part` is the factor by which they are multiplied. */
};

void lm_method_log_plan(lm_method_log *log, const lm_shards *shards, lm_plan *plan) {
    *log = (lm_method_log){shards};
    lm_plan_add(plan, &log->measured, LM_MEMORY_WORKSPACE, LM_F32, 1,
                (int64_t)shards->model->parameters.count * LM_MAX_LOGGED * 2);
}

void lm_method_log_free(lm_method_log *log) {
    free(log->entries);
    *log = (lm_method_log){0};
}

static bool can_be_measured(lm_tensor x) {
    return !x.data || x.dtype == LM_F32 || x.dtype == LM_BF16 || x.dtype == LM_F16;
}

static const char *mistake_in(const char *name, const lm_tensor tensors[2]) {
    if (!name[0] || strlen(name) >= NAME_BYTES)
        return "the optimizer logs a number under a name that is empty or over 47 bytes long; give it another";
    if (!can_be_measured(tensors[0]) || !can_be_measured(tensors[1]))
        return "the optimizer logs a tensor of integers or 8-bit codes; log one of a float type";
    return NULL;
}

/* A number that is only logged is not worth a run, so one too many is left out. */
static bool is_full(lm_method_log *log, const char *name) {
    if (2 * log->count < log->measured.cols) return false;
    if (!log->has_overflowed)
        lm_log("warning: the optimizer logs over %d numbers a tensor, so some are left out from %s on; log fewer, or "
               "raise LM_MAX_LOGGED",
               LM_MAX_LOGGED, name);
    return log->has_overflowed = true;
}

/* A dry run has no log, but records the probes, so that a mistake is refused before the run starts. */
static void add_entry(const lm_slot *slot, const lm_step *step, const char *name, lm_log_entry entry,
                      const lm_tensor tensors[2]) {
    lm_method_log *log = step->log;
    lm_recorder *recorder = &step->workspace->recorder;
    if ((!log && !step->is_dry_run) || (entry.kind != NUMBER && !tensors[0].data)) return;
    if (!recorder->device.failure) recorder->device.failure = mistake_in(name, tensors);
    if (recorder->device.failure || (log && is_full(log, name))) return;
    for (int i = 0; i < 2 && tensors[i].data; i++) {
        lm_tensor out = log ? lm_cols(log->measured, 2 * log->count + i, 1) : (lm_tensor){0};
        lm_recorder_probe(recorder, (lm_summary_job){out, tensors[i], entry.kind == MEAN ? LM_SUM : LM_NORM});
    }
    if (!log) return;
    snprintf(entry.name, sizeof entry.name, "%s", name);
    entry.parameter = (int)(slot->parameter - step->setup->model->parameters.list);
    log->entries = lm_grow(log->entries, &log->capacity, log->count + 1, sizeof entry);
    log->entries[log->count++] = entry;
}

void lm_log_number(const lm_slot *slot, const lm_step *step, const char *name, double value) {
    add_entry(slot, step, name, (lm_log_entry){.kind = NUMBER, .part = value, .whole = 1}, (lm_tensor[2]){0});
}

void lm_log_mean(const lm_slot *slot, const lm_step *step, const char *name, lm_tensor x) {
    add_entry(slot, step, name, (lm_log_entry){.kind = MEAN, .part = 1, .whole = (double)(x.rows * x.cols)},
              (lm_tensor[2]){x});
}

void lm_log_norm(const lm_slot *slot, const lm_step *step, const char *name, lm_tensor x) {
    add_entry(slot, step, name, (lm_log_entry){.kind = NORM, .part = 1}, (lm_tensor[2]){x});
}

void lm_log_energy_share(const lm_slot *slot, const lm_step *step, const char *name, lm_tensor part, lm_tensor whole) {
    if (whole.data)
        add_entry(slot, step, name, (lm_log_entry){.kind = ENERGY_SHARE, .part = 1}, (lm_tensor[2]){part, whole});
}

void lm_log_gradient_share(const lm_slot *slot, const lm_step *step, const char *name, lm_tensor part) {
    double scale = part.data == slot->raw_gradient.data ? slot->gradient_scale : 1;
    if (step->log) scale /= step->log->gradient_scale;
    add_entry(slot, step, name, (lm_log_entry){.kind = GRADIENT_SHARE, .part = scale}, (lm_tensor[2]){part});
}

static void download_results(lm_method_log *log) {
    lm_device *device = log->shards->model->device;
    if (log->count == 0) return;
    float *results = lm_alloc(2 * log->count, sizeof *results);
    device->download(device, results, lm_cols(log->measured, 0, 2 * log->count));
    for (int64_t i = 0; i < log->count; i++) {
        lm_log_entry *entry = &log->entries[i];
        if (entry->kind != NUMBER) entry->part *= results[2 * i];
        if (entry->kind != NUMBER && entry->kind != MEAN) entry->part *= entry->part;
        if (entry->kind == ENERGY_SHARE) entry->whole = pow(results[2 * i + 1], 2);
    }
    free(results);
}

static void gather_on_rank_0(lm_method_log *log, const lm_comm *comm) {
    int bytes = (int)(log->count * (int64_t)sizeof *log->entries);
    if (comm->rank > 0) {
        lm_comm_send(&bytes, sizeof bytes, 0);
        if (bytes > 0) lm_comm_send(log->entries, bytes, 0);
        return;
    }
    for (int rank = 1; rank < comm->world_size; rank++) {
        lm_comm_wait(lm_comm_irecv(&bytes, sizeof bytes, rank));
        if (bytes == 0) continue;
        int64_t count = log->count + bytes / (int64_t)sizeof *log->entries;
        log->entries = lm_grow(log->entries, &log->capacity, count, sizeof *log->entries);
        lm_comm_wait(lm_comm_irecv(log->entries + log->count, bytes, rank));
        log->count = count;
    }
}

static int by_parameter_and_name(const void *left, const void *right) {
    const lm_log_entry *a = left, *b = right;
    return a->parameter != b->parameter ? a->parameter - b->parameter : strcmp(a->name, b->name);
}

/* In GoLore's layers, the gradient that is projected is that of the frozen W. */
static int projected_parameter(const lm_parameters *parameters, int parameter) {
    const lm_linear *layer = parameters->list[parameter].linear;
    const lm_parameter *w = layer ? layer->parts[LM_PART_WEIGHT] : NULL;
    return w && w->training == LM_FROZEN_WITH_GRADIENT ? (int)(w - parameters->list) : parameter;
}

/* The owners that log one name for a tensor have different rows of it, whereas their replicas repeat them. */
static int64_t repetitions(const lm_shards *shards, int parameter, int64_t entries) {
    if (shards->storage.sharding != LM_SHARD_NONE && !lm_shards_are_hybrid(shards)) return 1;
    const lm_parameter *p = &shards->model->parameters.list[parameter];
    int64_t owners = 0;
    for (int rank = 0; rank < shards->storage.group_size; rank++)
        owners += lm_owned_rows(shards, p, rank).count > 0;
    return lm_max(1, entries / lm_max(1, owners));
}

static double combine(const lm_method_log *log, const lm_log_entry *first, const lm_log_entry *end,
                      const double *gradient_squares) {
    double part = 0, whole = 0;
    for (const lm_log_entry *entry = first; entry < end; entry++) {
        part += entry->part;
        whole += entry->whole;
    }
    double squares = part / (double)repetitions(log->shards, first->parameter, end - first);
    if (first->kind == NORM) return sqrt(squares);
    if (first->kind != GRADIENT_SHARE) return part / whole;
    return squares / gradient_squares[projected_parameter(&log->shards->model->parameters, first->parameter)];
}

json_t *lm_method_log_take(lm_method_log *log, const double *gradient_squares) {
    const lm_model *model = log->shards->model;
    download_results(log);
    gather_on_rank_0(log, model->device->comm);
    int64_t count = log->count;
    log->count = 0;
    if (model->device->comm->rank > 0) return NULL;

    json_t *numbers = json_array();
    for (int i = 0; i < model->parameters.count; i++)
        json_array_append_new(numbers, json_object());
    if (count == 0) return numbers;
    qsort(log->entries, (size_t)count, sizeof *log->entries, by_parameter_and_name);
    for (const lm_log_entry *first = log->entries, *end = first; first < log->entries + count; first = end) {
        while (end < log->entries + count && by_parameter_and_name(first, end) == 0)
            end++;
        json_object_set_new(json_array_get(numbers, (size_t)first->parameter), first->name,
                            lm_measured_json(combine(log, first, end, gradient_squares)));
    }
    return numbers;
}

json_t *lm_measured_json(double value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.7g", value);
    return isfinite(value) ? json_real(strtod(digits, NULL)) : json_null();
}
