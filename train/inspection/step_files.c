#include "train/inspection/step_files.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"

enum { STAGED_VALUES = 1 << 20 };

#define NAME_START "step_"
#define NAME_END ".safetensors"

lm_path lm_step_file_path(const char *folder, int64_t step) {
    return lm_path_of("%s/" NAME_START "%" PRId64 NAME_END, folder, step);
}

/* A file's mark is the name that it was written under, so a copy that a user has renamed is the user's. */
static lm_path mark_of(int64_t step) {
    return lm_path_name(lm_step_file_path("", step).text);
}

bool lm_step_file_is_own(const char *folder, int64_t step) {
    lm_safetensors file;
    lm_status status = lm_safetensors_open(&file, lm_step_file_path(folder, step).text, &(lm_error){0});
    bool is_own = !status && json_is_string(file.mark) && strcmp(json_string_value(file.mark), mark_of(step).text) == 0;
    lm_safetensors_close(&file);
    return is_own;
}

/* The folders above are not made, since that would bring a lost lease back. */
static lm_status create(lm_step_file *file, const char *folder, int64_t step, lm_error *err) {
    const lm_parameters *parameters = &file->shards->model->parameters;
    if (mkdir(folder, 0777) != 0 && errno != EEXIST) return lm_write_failure(folder, err);
    lm_path path = lm_step_file_path(folder, step);
    if (lm_path_exists(path.text)) LM_TRY(lm_move_aside(path.text, err));
    LM_TRY(lm_output_open(&file->output, path.text, err));
    lm_safetensor *tensors = lm_alloc(parameters->count, sizeof *tensors);
    int64_t count = 0;
    for (int unit = parameters->unit_count - 1; unit >= 0; unit--)
        for (const lm_parameter *p = parameters->units[unit].first; p < parameters->units[unit].end; p++)
            if (file->includes(p)) tensors[count++] = lm_parameter_safetensor(p);
    lm_status status = lm_safetensors_begin(&file->output, tensors, count, LM_F32, mark_of(step).text, err);
    free(tensors);
    return status;
}

void lm_step_file_begin(lm_step_file *file, const lm_shards *shards, const char *folder, int64_t step,
                        bool (*includes)(const lm_parameter *p)) {
    *file = (lm_step_file){shards, includes, lm_alloc(STAGED_VALUES, sizeof(float))};
    if (shards->model->device->comm->rank == 0) file->status = create(file, folder, step, &file->error);
}

static void stage(const lm_step_file *file, lm_tensor local, lm_rectangle at, double divisor) {
    lm_device *device = file->shards->model->device;
    device->download(device, file->staged, lm_cols(lm_rows(local, at.row, at.rows), at.col, at.cols));
    lm_widen_in_place(file->staged, local.dtype, at.rows * at.cols);
    for (int64_t i = 0; divisor != 1 && i < at.rows * at.cols; i++)
        file->staged[i] = (float)(file->staged[i] / divisor);
}

/* Only the owner and rank 0 call this, and only the owner has `local`. Values that are not finite are written too,
 * since they show where a skipped step went wrong. */
static void add_rows(lm_step_file *file, const lm_parameter *p, int owner, lm_tensor local, double divisor) {
    int rank = file->shards->model->device->comm->rank;
    int64_t values = lm_owned_rows(file->shards, p, owner).count * p->region.cols;
    for (int64_t done = 0; done < values;) {
        lm_rectangle at = lm_rectangle_at(p->region.cols, done, lm_min(STAGED_VALUES, values - done));
        int bytes = (int)(at.rows * at.cols * (int64_t)sizeof(float));
        if (rank == owner) stage(file, local, at, divisor);
        if (rank > 0) lm_comm_send(file->staged, bytes, 0);
        if (rank != owner) lm_comm_wait(lm_comm_irecv(file->staged, bytes, owner));
        if (rank == 0 && !file->status)
            file->status = lm_output_append(&file->output, file->staged, bytes, &file->error);
        done += at.rows * at.cols;
    }
}

void lm_step_file_add_unit(lm_step_file *file, const lm_unit *unit,
                           lm_tensor (*local_rows)(const lm_shards *shards, const lm_parameter *p), double divisor) {
    const lm_shards *shards = file->shards;
    int rank = shards->model->device->comm->rank;
    for (const lm_parameter *p = unit->first; p < unit->end; p++) {
        lm_interval owners = lm_owning_ranks(shards, p);
        for (int owner = (int)owners.first; owner < owners.first + owners.count && file->includes(p); owner++)
            if ((rank == 0 || rank == owner) && lm_owned_rows(shards, p, owner).count > 0)
                add_rows(file, p, owner, rank == owner ? local_rows(shards, p) : (lm_tensor){0}, divisor);
    }
}

lm_status lm_step_file_publish(lm_step_file *file, lm_error *err) {
    lm_status status = file->status;
    if (status) *err = file->error;
    if (!status && file->output.path) status = lm_output_publish(&file->output, err);
    lm_step_file_close(file);
    return status;
}

void lm_step_file_close(lm_step_file *file) {
    lm_output_close(&file->output);
    free(file->staged);
    *file = (lm_step_file){0};
}

/* This returns the K of a name that starts with step_K.safetensors, or -1. */
static int64_t step_in_name(const char *name) {
    int64_t step = strtoll(name + strlen(NAME_START), NULL, 10);
    lm_path own = mark_of(step);
    return strncmp(name, own.text, strlen(own.text)) == 0 ? step : -1;
}

static lm_path_list list_files(const char *folder, const char *suffix) {
    lm_path_list names;
    lm_list_folder(&names, folder, lm_path_of(NAME_START "[0-9]*" NAME_END "%s", suffix).text);
    return names;
}

int64_t lm_step_files_earliest(const char *folder) {
    lm_path_list names = list_files(folder, "");
    int64_t earliest = -1;
    for (int64_t i = 0; i < names.count; i++) {
        int64_t step = step_in_name(names.items[i]);
        if (step >= 0 && (earliest < 0 || step < earliest)) earliest = step;
    }
    lm_path_list_free(&names);
    return earliest;
}

lm_status lm_step_files_rewind(const char *folder, int64_t resumed_step, lm_error *err) {
    lm_path_list names = list_files(folder, "*");
    lm_status status = LM_OK;
    bool has_earlier_run = false;
    for (int64_t i = 0; i < names.count && !status; i++) {
        int64_t step = step_in_name(names.items[i]);
        lm_path path = lm_step_file_path(folder, step);
        if (step < 0) continue;
        if (strcmp(names.items[i], mark_of(step).text) != 0)
            lm_remove_temporaries(path.text);
        else if (resumed_step < 0)
            has_earlier_run = has_earlier_run || lm_step_file_is_own(folder, step);
        else if (step > resumed_step && lm_step_file_is_own(folder, step) && unlink(path.text) != 0)
            status = lm_write_failure(path.text, err);
    }
    lm_path_list_free(&names);
    return !status && has_earlier_run ? lm_move_aside(folder, err) : status;
}
