#include "train/checkpoint/contents.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/runtime/runtime.h"

static void add(lm_file_contents *contents, lm_saved_array array, const char *name) {
    array.name = lm_format("%s", name);
    contents->arrays[contents->count++] = array;
}

static void add_weights(lm_file_contents *contents, const lm_parameters *parameters, int first, int end) {
    for (int i = first; i < end; i++) {
        const lm_parameter *p = &parameters->list[i];
        add(contents, (lm_saved_array){.shape = lm_parameter_shape(p), .kind = LM_SAVED_WEIGHT, .parameter = i},
            p->name);
    }
    for (int i = first; i < end; i++) {
        const lm_parameter *p = &parameters->list[i];
        lm_h5_shape shape = {LM_I64, 1, {p->region.cols}};
        if (p->buffer_kind)
            add(contents, (lm_saved_array){.shape = shape, .kind = LM_SAVED_BUFFER, .parameter = i},
                lm_buffer_name(p).text);
    }
}

/* What belongs to a vector, such as a norm weight, is a vector in the file too. */
static lm_h5_shape state_shape(lm_tensor whole, const lm_parameter *owner) {
    if (lm_parameter_shape(owner).ndim == 1 && whole.rows == 1) return (lm_h5_shape){whole.dtype, 1, {whole.cols}};
    return (lm_h5_shape){whole.dtype, 2, {whole.rows, whole.cols}};
}

static void add_slot(lm_file_contents *contents, const lm_optimizer *optimizer, int i) {
    const lm_parameter *p = &optimizer->model->parameters.list[i];
    const lm_slot *outline = &optimizer->whole_slots[i];
    if (lm_is_frozen(p)) return;
    for (int k = 0; k < outline->state_count; k++) {
        lm_h5_shape shape = state_shape(lm_saved_shape(&outline->states[k]), p);
        add(contents, (lm_saved_array){.shape = shape, .kind = LM_SAVED_STATE, .parameter = i, .state = k},
            lm_path_of("%s.%s", p->name, outline->states[k].name).text);
    }
    add(contents, (lm_saved_array){.shape = {LM_I64, 1, {1}}, .kind = LM_SAVED_COUNTER, .parameter = i},
        lm_path_of("%s.step", p->name).text);
}

lm_file_contents lm_contents_of(const lm_optimizer *optimizer, lm_checkpoint_part part, int unit) {
    const lm_parameters *parameters = &optimizer->model->parameters;
    int first = (int)(parameters->units[unit].first - parameters->list);
    int end = (int)(parameters->units[unit].end - parameters->list);
    lm_file_contents contents = {part, unit,
                                 lm_alloc((int64_t)(end - first) * (LM_MAX_STATES + 1), sizeof(lm_saved_array)), 0};
    if (part == LM_CHECKPOINT_WEIGHTS)
        add_weights(&contents, parameters, first, end);
    else
        for (int i = first; i < end; i++)
            add_slot(&contents, optimizer, i);
    return contents;
}

void lm_contents_free(lm_file_contents *contents) {
    for (int i = 0; i < contents->count; i++)
        free(contents->arrays[i].name);
    free(contents->arrays);
    *contents = (lm_file_contents){0};
}

int64_t lm_contents_bytes(const lm_file_contents *file) {
    int64_t bytes = 0;
    for (const lm_saved_array *array = file->arrays; array < file->arrays + file->count; array++)
        bytes += lm_h5_entries(array->shape) * lm_dtype_bytes(array->shape.dtype);
    return bytes;
}

int64_t lm_contents_total_bytes(const lm_optimizer *optimizer) {
    int64_t bytes = 0;
    for (int unit = 0; unit < optimizer->model->parameters.unit_count; unit++)
        for (lm_checkpoint_part part = LM_CHECKPOINT_WEIGHTS; part <= LM_CHECKPOINT_OPTIMIZER; part++) {
            lm_file_contents file = lm_contents_of(optimizer, part, unit);
            bytes += lm_contents_bytes(&file);
            lm_contents_free(&file);
        }
    return bytes;
}

lm_interval lm_contents_local_entries(const lm_optimizer *optimizer, const lm_saved_array *array, int rank) {
    const lm_parameter *p = &optimizer->model->parameters.list[array->parameter];
    lm_interval rows = lm_owned_rows(optimizer->setup.shards, p, rank);
    switch (array->kind) {
    case LM_SAVED_WEIGHT: return (lm_interval){rows.first * p->region.cols, rows.count * p->region.cols};
    case LM_SAVED_STATE: return lm_state_span(optimizer, array->parameter, array->state, rank);
    case LM_SAVED_COUNTER: return (lm_interval){0, rows.count > 0};
    default: return (lm_interval){0, lm_h5_entries(array->shape)};
    }
}

static lm_tensor local_tensor(const lm_optimizer *optimizer, const lm_saved_array *array) {
    const lm_model *model = optimizer->model;
    const lm_parameter *p = &model->parameters.list[array->parameter];
    switch (array->kind) {
    case LM_SAVED_WEIGHT: return lm_local_stored_weight(optimizer->setup.shards, p);
    case LM_SAVED_BUFFER: return p->buffer;
    default: return optimizer->slots[array->parameter].states[array->state].stored;
    }
}

/* `host` has the type of the local tensor. */
static void copy(const lm_optimizer *optimizer, const lm_saved_array *array, lm_interval entries, char *host, bool up) {
    lm_device *device = optimizer->model->device;
    lm_tensor local = local_tensor(optimizer, array);
    int64_t first = entries.first - lm_contents_local_entries(optimizer, array, device->comm->rank).first;
    for (int64_t done = 0; done < entries.count;) {
        lm_rectangle at = lm_rectangle_at(local.cols, first + done, entries.count - done);
        lm_tensor part = lm_cols(lm_rows(local, at.row, at.rows), at.col, at.cols);
        if (up)
            device->upload(device, part, host + done * lm_dtype_bytes(local.dtype));
        else
            device->download(device, host + done * lm_dtype_bytes(local.dtype), part);
        done += at.rows * at.cols;
    }
}

/* This widens int32 to int64. It goes backwards, so that no entry is overwritten before it is read. */
static void widen_indices(char *values, int64_t count) {
    for (int64_t i = count - 1; i >= 0; i--) {
        int32_t narrow;
        memcpy(&narrow, values + 4 * i, sizeof narrow);
        memcpy(values + 8 * i, &(int64_t){narrow}, sizeof(int64_t));
    }
}

static bool is_bit_mask(const lm_optimizer *optimizer, const lm_saved_array *array) {
    return array->kind == LM_SAVED_STATE && optimizer->slots[array->parameter].states[array->state].listed_entries > 0;
}

static int32_t *download_words(lm_device *device, lm_tensor mask) {
    int32_t *words = lm_alloc(mask.cols, sizeof *words);
    device->download(device, words, mask);
    return words;
}

/* This gives some entries of the list of a bit mask's indices. */
static void fetch_indices(lm_device *device, int32_t *indices, lm_tensor mask, lm_interval entries) {
    int32_t *words = download_words(device, mask);
    memset(indices, -1, (size_t)entries.count * sizeof *indices);
    for (int64_t word = 0; word < mask.cols; word += 2) {
        int64_t i = words[word + 1] - entries.first;
        if (i <= -LM_MASK_BITS) continue;
        for (uint32_t bits = (uint32_t)words[word]; bits != 0 && i < entries.count; bits &= bits - 1, i++)
            if (i >= 0) indices[i] = (int32_t)(word / 2 * LM_MASK_BITS) + __builtin_ctz(bits);
    }
    free(words);
}

/* The pieces of a list come in their order, so the first one starts the mask anew. */
static void store_indices(lm_device *device, lm_tensor mask, const int32_t *indices, lm_interval entries) {
    if (entries.first == 0) device->fill(device, mask, 0);
    int32_t *words = download_words(device, mask);
    lm_bit_mask_add(words, mask.cols, indices, entries.count);
    device->upload(device, mask, words);
    free(words);
}

void lm_contents_fetch(const lm_optimizer *optimizer, void *host, const lm_saved_array *array, lm_interval entries) {
    if (array->kind == LM_SAVED_COUNTER) {
        memcpy(host, &optimizer->slots[array->parameter].steps, sizeof(int64_t));
        return;
    }
    if (is_bit_mask(optimizer, array)) {
        fetch_indices(optimizer->model->device, host, local_tensor(optimizer, array), entries);
        return;
    }
    lm_dtype local = local_tensor(optimizer, array).dtype;
    copy(optimizer, array, entries, host, false);
    if (array->shape.dtype == LM_F32) lm_widen_in_place(host, local, entries.count);
    if (array->shape.dtype == LM_I64 && local == LM_I32) widen_indices(host, entries.count);
}

/* `host` has the file's type, and is overwritten. */
static void store_entries(lm_optimizer *optimizer, const lm_saved_array *array, lm_interval entries, void *host) {
    if (array->kind == LM_SAVED_COUNTER) {
        memcpy(&optimizer->slots[array->parameter].steps, host, sizeof(int64_t));
        return;
    }
    if (is_bit_mask(optimizer, array)) {
        store_indices(optimizer->model->device, local_tensor(optimizer, array), host, entries);
        return;
    }
    if (array->shape.dtype == LM_F32) lm_round_in_place(host, local_tensor(optimizer, array).dtype, entries.count);
    copy(optimizer, array, entries, host, true);
}

/* Further state shows that the tensor was under another rule, whose moments mean something else although they have the
 * same names and shapes. SOAP's, for example, are in the coordinates of its bases. */
static bool has_further_state(const lm_optimizer *optimizer, lm_h5 *file, int parameter) {
    lm_path prefix = lm_path_of("%s.", optimizer->model->parameters.list[parameter].name);
    return lm_h5_count_arrays(file, prefix.text) > optimizer->whole_slots[parameter].state_count + 1;
}

lm_status lm_contents_match_optimizer(bool *matches, const lm_optimizer *optimizer, const char *folder, lm_error *err) {
    lm_status status = LM_OK;
    *matches = true;
    for (int unit = 0; unit < optimizer->model->parameters.unit_count && *matches && !status; unit++) {
        lm_file_contents contents = lm_contents_of(optimizer, LM_CHECKPOINT_OPTIMIZER, unit);
        lm_h5 file = {0};
        status = lm_checkpoint_open_file(&file, folder, LM_CHECKPOINT_OPTIMIZER, unit, err);
        for (int i = 0; i < contents.count && *matches && !status; i++) {
            lm_h5_shape found;
            *matches = lm_h5_has_array(&file, contents.arrays[i].name);
            if (*matches) status = lm_h5_get_shape(&file, contents.arrays[i].name, &found, err);
            if (*matches && !status) *matches = lm_h5_same_shape(found, contents.arrays[i].shape);
            if (*matches && !status && contents.arrays[i].kind == LM_SAVED_COUNTER)
                *matches = !has_further_state(optimizer, &file, contents.arrays[i].parameter);
        }
        lm_h5_close(&file);
        lm_contents_free(&contents);
    }
    return status;
}

/* The checksum is of the whole array, so a rank that keeps a part still reads all of it. */
static lm_status load_array(lm_optimizer *optimizer, lm_h5 *file, const lm_saved_array *array, lm_interval local,
                            char *staged, lm_error *err) {
    int64_t entries = lm_h5_entries(array->shape), entry_bytes = lm_dtype_bytes(array->shape.dtype);
    for (int64_t first = 0, count; first < entries; first += count) {
        count = lm_min(LM_STAGED_BYTES / entry_bytes, entries - first);
        LM_TRY(lm_h5_get_piece(file, array->name, array->shape, first, count, staged, err));
        int64_t from = lm_max(first, local.first), to = lm_min(first + count, local.first + local.count);
        if (from < to)
            store_entries(optimizer, array, (lm_interval){from, to - from}, staged + (from - first) * entry_bytes);
    }
    return lm_device_status(optimizer->model->device, err);
}

static lm_status load_unit(lm_optimizer *optimizer, const char *folder, int unit, char *staged, lm_error *err) {
    lm_file_contents contents = lm_contents_of(optimizer, LM_CHECKPOINT_OPTIMIZER, unit);
    lm_h5 file = {0};
    lm_status status = LM_OK;
    for (const lm_saved_array *array = contents.arrays; array < contents.arrays + contents.count && !status; array++) {
        lm_interval local = lm_contents_local_entries(optimizer, array, optimizer->model->device->comm->rank);
        if (local.count == 0) continue;
        if (!file.path) status = lm_checkpoint_open_file(&file, folder, LM_CHECKPOINT_OPTIMIZER, unit, err);
        if (!status) status = load_array(optimizer, &file, array, local, staged, err);
    }
    lm_h5_close(&file);
    lm_contents_free(&contents);
    return status;
}

lm_status lm_contents_load_optimizer(lm_optimizer *optimizer, const char *folder, lm_error *err) {
    char *staged = lm_alloc(LM_STAGED_BYTES, 1);
    lm_status status = LM_OK;
    for (int unit = 0; unit < optimizer->model->parameters.unit_count && !status; unit++)
        status = load_unit(optimizer, folder, unit, staged, err);
    lm_free_large(staged);
    return status;
}
