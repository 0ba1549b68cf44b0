#include "train/checkpoint/restoring.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/runtime/runtime.h"
#include "train/checkpoint/contents.h"

static lm_status array_fits(bool *fits, lm_h5 *file, const lm_saved_array *array, lm_error *err) {
    lm_h5_shape found;
    *fits = lm_h5_has_array(file, array->name);
    if (!*fits) return LM_OK;
    LM_TRY(lm_h5_get_shape(file, array->name, &found, err));
    *fits = lm_h5_same_shape(found, array->shape);
    return LM_OK;
}

lm_status lm_optimizer_state_fits(bool *fits, const lm_optimizer *optimizer, const char *folder, lm_error *err) {
    lm_status status = LM_OK;
    *fits = true;
    for (int unit = 0; unit < optimizer->model->parameters.unit_count && *fits && !status; unit++) {
        lm_file_contents contents = lm_contents_of(optimizer, LM_CHECKPOINT_OPTIMIZER, unit);
        lm_h5 file = {0};
        status = lm_checkpoint_open_file(&file, folder, LM_CHECKPOINT_OPTIMIZER, unit, err);
        for (int i = 0; i < contents.count && *fits && !status; i++)
            status = array_fits(fits, &file, &contents.arrays[i], err);
        lm_h5_close(&file);
        lm_contents_free(&contents);
    }
    return status;
}

/* The checksum is of the whole array, so a rank that keeps a part still reads all of it. */
static lm_status restore_array(lm_optimizer *optimizer, lm_h5 *file, const lm_saved_array *array, lm_interval held,
                               char *staged, lm_error *err) {
    int64_t entries = lm_h5_entries(array->shape), entry_bytes = lm_dtype_bytes(array->shape.dtype);
    for (int64_t first = 0, count; first < entries; first += count) {
        count = lm_min(LM_STAGED_BYTES / entry_bytes, entries - first);
        LM_TRY(lm_h5_get_piece(file, array->name, array->shape, first, count, staged, err));
        int64_t from = lm_max(first, held.first), to = lm_min(first + count, held.first + held.count);
        if (from < to)
            lm_store_entries(optimizer, array, (lm_interval){from, to - from}, staged + (from - first) * entry_bytes);
    }
    return lm_device_status(optimizer->model->device, err);
}

static lm_status restore_unit(lm_optimizer *optimizer, const char *folder, int unit, char *staged, lm_error *err) {
    lm_file_contents contents = lm_contents_of(optimizer, LM_CHECKPOINT_OPTIMIZER, unit);
    lm_h5 file = {0};
    lm_status status = LM_OK;
    for (const lm_saved_array *array = contents.arrays; array < contents.arrays + contents.count && !status; array++) {
        lm_interval held = lm_held_entries(optimizer, array, optimizer->model->device->comm->rank);
        if (held.count == 0) continue;
        if (!file.path) status = lm_checkpoint_open_file(&file, folder, LM_CHECKPOINT_OPTIMIZER, unit, err);
        if (!status) status = restore_array(optimizer, &file, array, held, staged, err);
    }
    lm_h5_close(&file);
    lm_contents_free(&contents);
    return status;
}

lm_status lm_restore_optimizer(lm_optimizer *optimizer, const char *folder, lm_error *err) {
    char *staged = lm_alloc(LM_STAGED_BYTES, 1);
    lm_status status = LM_OK;
    for (int unit = 0; unit < optimizer->model->parameters.unit_count && !status; unit++)
        status = restore_unit(optimizer, folder, unit, staged, err);
    free(staged);
    return status;
}
