#include "common/formats/hdf5_file.h"

#include <errno.h>
#include <hdf5.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/output.h"
#include "common/base/ownership.h"
#include "common/formats/file_hash.h"
#include "kernels/tensor.h"

#define SIGNATURE "\211HDF\r\n\032\n"

enum { MAX_TEXT_BYTES = 32 << 10, CHECKED_PIECE_BYTES = 1 << 20 };

/* This takes any kind of handle, or the negative value of a call that failed. */
static void release(hid_t handle) {
    if (handle > 0) H5Idec_ref(handle);
}

/* This runs before main, since the environment must not change under other threads. */
__attribute__((constructor)) static void start_library(void) {
    /* NFS and Lustre may have no locks, and one writer and a rename need none. The variable overrules the property for
     * this, which 1.12.0 lacks. */
    setenv("HDF5_USE_FILE_LOCKING", "FALSE", true);
    /* Others' drivers and connectors need not write one plain file, whose arrays pread can reach. */
    unsetenv("HDF5_DRIVER");
    unsetenv("HDF5_VOL_CONNECTOR");
    /* HDF5's shutdown crashes on a file whose close has failed, as it does on a full disk. It would run at the exit, or
     * in MPI_Finalize if a parallel HDF5 started after MPI. */
    H5dont_atexit();
    H5open();
    /* After an open that fails, newer versions load every plug-in to offer it the file, which also loses errno. */
    for (unsigned folders = 0; H5PLsize(&folders) >= 0 && folders > 0 && H5PLremove(0) >= 0;) {
    }
}

static hid_t file_access(void) {
    H5Eset_auto2(H5E_DEFAULT, NULL, NULL); /* A thread-safe HDF5 keeps this for each thread. */
    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18);
    return access;
}

static lm_status write_failure(const lm_h5 *file, lm_error *err) {
    if (errno == 0) errno = EIO;
    return lm_write_failure(file->path, err);
}

/* HDF5 fails alike when the file system does. Only errno tells, so every reading function clears it first. */
static lm_status damaged(const lm_h5 *file, const char *name, lm_error *err) {
    LM_TRY(lm_check_file_system(file->path, errno, err));
    return lm_refuse(err, "%s: '%s' is missing or damaged; copy or make the file again", file->path, name);
}

lm_status lm_h5_create(lm_h5 *file, const char *path, lm_h5_format format, lm_error *err) {
    *file = (lm_h5){.path = lm_format("%s", path), .version = format.version};
    file->temporary = lm_format("%s", lm_temporary_path(path).text);
    hid_t access = file_access(), creation = H5Pcreate(H5P_FILE_CREATE);
    H5Pset_obj_track_times(creation, false);
    errno = 0;
    file->id = H5Fcreate(file->temporary, H5F_ACC_TRUNC, creation, access);
    lm_status status = file->id < 0 ? write_failure(file, err) : LM_OK;
    release(creation);
    release(access);
    if (!status) status = lm_h5_put_text(file, "/", "format", format.name, err);
    return status ? status : lm_h5_put_int(file, "/", "format_version", format.version, err);
}

lm_status lm_h5_finish(lm_h5 *file, lm_error *err) {
    if (file->id <= 0) return LM_OK;
    errno = 0;
    herr_t closed = H5Fclose(file->id);
    file->id = 0;
    return closed < 0 ? write_failure(file, err) : LM_OK;
}

lm_status lm_h5_publish(lm_h5 *file, lm_error *err) {
    LM_TRY(lm_h5_finish(file, err));
    LM_TRY(lm_publish(file->temporary, file->path, err));
    free(file->temporary);
    file->temporary = NULL;
    return LM_OK;
}

static lm_status open_as(lm_h5 *file, const char *path, const char *format_name, lm_error *err) {
    *file = (lm_h5){.path = lm_format("%s", path)};
    lm_input probe;
    LM_TRY(lm_input_open(&probe, path, err));
    lm_input_close(&probe);
    hid_t access = file_access();
    errno = 0;
    file->id = H5Fopen(path, H5F_ACC_RDONLY, access);
    release(access);
    if (file->id < 0) LM_TRY(lm_check_file_system(file->path, errno, err));
    if (file->id < 0) return lm_refuse(err, "%s: not an HDF5 file, or cut short; copy or make it again", path);

    char *found = NULL;
    lm_status status = lm_h5_get_text(file, "/", "format", &found, err);
    if (status == LM_BAD_INPUT || (!status && strcmp(found, format_name) != 0))
        status = lm_refuse(err, "%s: its format is '%s', not '%s'; check the path", path, status ? "unknown" : found,
                           format_name);
    free(found);
    return status;
}

lm_status lm_h5_open(lm_h5 *file, const char *path, lm_h5_format format, lm_error *err) {
    int64_t version;
    LM_TRY(open_as(file, path, format.name, err));
    LM_TRY(lm_h5_get_int(file, "/", "format_version", &version, err));
    if (version < 1 || version > format.version)
        return lm_refuse(err, "%s: format version %" PRId64 ", but this program reads up to %d; update lmsuite", path,
                         version, format.version);
    file->version = (int)version;
    return LM_OK;
}

bool lm_h5_has_format(const char *path, lm_h5_format format) {
    lm_h5 file;
    lm_error ignored;
    bool found = open_as(&file, path, format.name, &ignored) == LM_OK;
    lm_h5_close(&file);
    return found;
}

lm_status lm_h5_prove_format(const char *path, lm_h5_format format, bool may_be_cut, lm_error *err) {
    lm_h5 file;
    lm_status status = open_as(&file, path, format.name, err);
    bool opened = file.id > 0;
    lm_h5_close(&file);
    return status == LM_BAD_INPUT && !opened && may_be_cut ? lm_prove_by_opening(path, SIGNATURE "*", err) : status;
}

void lm_h5_close(lm_h5 *file) {
    if (file->id > 0) H5Fclose(file->id);
    if (file->temporary) unlink(file->temporary);
    free(file->temporary);
    free(file->path);
    XXH3_freeState(file->checksum);
    *file = (lm_h5){0};
}

static lm_status put_attribute(lm_h5 *file, const char *object, const char *name, hid_t type, const void *value,
                               lm_error *err) {
    errno = 0;
    hid_t space = H5Screate(H5S_SCALAR);
    hid_t attribute = H5Acreate_by_name(file->id, object, name, type, space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT);
    lm_status status = H5Awrite(attribute, type, value) < 0 ? write_failure(file, err) : LM_OK;
    release(attribute);
    release(space);
    return status;
}

/* This reads a single value as `type`. */
static lm_status get_attribute(lm_h5 *file, const char *object, const char *name, hid_t type, void *value,
                               lm_error *err) {
    errno = 0;
    hid_t attribute = H5Aopen_by_name(file->id, object, name, H5P_DEFAULT, H5P_DEFAULT);
    hid_t space = H5Aget_space(attribute);
    bool read = H5Sget_simple_extent_npoints(space) == 1 && H5Aread(attribute, type, value) >= 0;
    release(space);
    release(attribute);
    return read ? LM_OK : damaged(file, name, err);
}

static hid_t text_type(size_t bytes) {
    hid_t type = H5Tcopy(H5T_C_S1);
    H5Tset_size(type, bytes);
    H5Tset_cset(type, H5T_CSET_UTF8);
    return type;
}

lm_status lm_h5_put_int(lm_h5 *file, const char *object, const char *name, int64_t value, lm_error *err) {
    return put_attribute(file, object, name, H5T_STD_I64LE, &value, err);
}

lm_status lm_h5_get_int(lm_h5 *file, const char *object, const char *name, int64_t *value, lm_error *err) {
    return get_attribute(file, object, name, H5T_STD_I64LE, value, err);
}

lm_status lm_h5_put_text(lm_h5 *file, const char *object, const char *name, const char *text, lm_error *err) {
    if (strlen(text) >= MAX_TEXT_BYTES)
        return lm_refuse(err, "%s: '%s' is longer than the limit of 32 KiB; shorten it", file->path, name);
    hid_t type = text_type(strlen(text) + 1);
    lm_status status = put_attribute(file, object, name, type, text, err);
    release(type);
    return status;
}

lm_status lm_h5_get_text(lm_h5 *file, const char *object, const char *name, char **text, lm_error *err) {
    char buffer[MAX_TEXT_BYTES];
    hid_t type = text_type(sizeof buffer);
    lm_status status = get_attribute(file, object, name, type, buffer, err);
    release(type);
    *text = status ? NULL : lm_format("%.*s", MAX_TEXT_BYTES, buffer);
    return status;
}

lm_status lm_h5_put_hash(lm_h5 *file, const char *object, const char *name, uint64_t hash, lm_error *err) {
    return lm_h5_put_text(file, object, name, lm_path_of("%016" PRIx64, hash).text, err);
}

lm_status lm_h5_get_hash(lm_h5 *file, const char *object, const char *name, uint64_t *hash, lm_error *err) {
    char *digits, *end;
    LM_TRY(lm_h5_get_text(file, object, name, &digits, err));
    *hash = strtoull(digits, &end, 16);
    bool whole = end - digits == 16 && *end == '\0';
    free(digits);
    return whole ? LM_OK : damaged(file, name, err);
}

static hid_t stored_type(lm_dtype dtype) {
    switch (dtype) {
    case LM_F32: return H5T_IEEE_F32LE;
    case LM_F64: return H5T_IEEE_F64LE;
    case LM_I32: return H5T_STD_I32LE;
    case LM_I64: return H5T_STD_I64LE;
    case LM_U8: return H5T_STD_U8LE;
    default: return H5I_INVALID_HID;
    }
}

bool lm_h5_has_array(lm_h5 *file, const char *name) {
    return H5Lexists(file->id, name, H5P_DEFAULT) != 0;
}

static bool get_array_name(lm_path *name, lm_h5 *file, hsize_t index) {
    return H5Lget_name_by_idx(file->id, "/", H5_INDEX_NAME, H5_ITER_INC, index, name->text, sizeof name->text,
                              H5P_DEFAULT) > 0;
}

int lm_h5_count_arrays(lm_h5 *file, const char *prefix) {
    H5G_info_t root;
    if (H5Gget_info(file->id, &root) < 0) return -1;
    int count = 0;
    for (hsize_t i = 0; i < root.nlinks; i++) {
        lm_path name;
        if (!get_array_name(&name, file, i)) return -1;
        count += strncmp(name.text, prefix, strlen(prefix)) == 0;
    }
    return count;
}

static lm_status add_array(lm_h5 *file, const char *name, lm_h5_shape shape, lm_error *err) {
    hsize_t dims[2] = {(hsize_t)shape.dims[0], (hsize_t)shape.dims[1]};
    hid_t space = H5Screate_simple(shape.ndim, dims, NULL), creation = H5Pcreate(H5P_DATASET_CREATE);
    H5Pset_obj_track_times(creation, false);
    H5Pset_alloc_time(creation, H5D_ALLOC_TIME_EARLY);
    H5Pset_fill_time(creation, H5D_FILL_TIME_NEVER);
    errno = 0;
    hid_t array = H5Dcreate2(file->id, name, stored_type(shape.dtype), space, H5P_DEFAULT, creation, H5P_DEFAULT);
    lm_status status = array < 0 ? write_failure(file, err) : LM_OK;
    release(array);
    release(creation);
    release(space);
    return status;
}

/* This moves the row-major entries [first, first + count) from `source` to the file, or else from the file to
 * `target`. */
static bool read_or_write(lm_h5 *file, const char *name, int64_t first, int64_t count, const char *source,
                          char *target) {
    errno = 0;
    hid_t array = H5Dopen2(file->id, name, H5P_DEFAULT), type = H5Dget_type(array), stored = H5Dget_space(array);
    int rank = H5Sget_simple_extent_ndims(stored);
    hsize_t dims[2] = {0, 1};
    bool done = (rank == 1 || rank == 2) && H5Sget_simple_extent_dims(stored, dims, NULL) >= 0;
    for (int64_t moved = 0, cols = lm_max(1, (int64_t)dims[1]); done && moved < count;) {
        lm_rectangle part = lm_rectangle_at(cols, first + moved, count - moved);
        hsize_t start[2] = {(hsize_t)part.row, (hsize_t)part.col}, extent[2] = {(hsize_t)part.rows, (hsize_t)part.cols};
        hid_t memory = H5Screate_simple(rank, extent, NULL);
        size_t offset = (size_t)moved * H5Tget_size(type);
        done = H5Sselect_hyperslab(stored, H5S_SELECT_SET, start, NULL, extent, NULL) >= 0 &&
               (source ? H5Dwrite(array, type, memory, stored, H5P_DEFAULT, source + offset)
                       : H5Dread(array, type, memory, stored, H5P_DEFAULT, target + offset)) >= 0;
        release(memory);
        moved += part.rows * part.cols;
    }
    release(stored);
    release(type);
    return H5Dclose(array) >= 0 && done; /* Small writes reach the disk only here. */
}

lm_status lm_h5_write(lm_h5 *file, const char *name, int64_t first, int64_t count, const void *data, lm_error *err) {
    return read_or_write(file, name, first, count, data, NULL) ? LM_OK : write_failure(file, err);
}

lm_status lm_h5_get_shape(lm_h5 *file, const char *name, lm_h5_shape *shape, lm_error *err) {
    static const lm_dtype known[] = {LM_F32, LM_F64, LM_I32, LM_I64, LM_U8};
    errno = 0;
    hid_t array = H5Dopen2(file->id, name, H5P_DEFAULT), type = H5Dget_type(array), space = H5Dget_space(array);
    hsize_t dims[2] = {0, 0};
    *shape = (lm_h5_shape){.ndim = H5Sget_simple_extent_ndims(space)};
    bool typed = false;
    for (int i = 0; i < LM_COUNT_OF(known) && !typed; i++) {
        shape->dtype = known[i];
        typed = H5Tequal(type, stored_type(known[i])) > 0;
    }
    bool shaped = (shape->ndim == 1 || shape->ndim == 2) && H5Sget_simple_extent_dims(space, dims, NULL) >= 0 &&
                  dims[0] <= INT64_MAX && dims[1] <= INT64_MAX;
    shape->dims[0] = (int64_t)dims[0];
    shape->dims[1] = (int64_t)dims[1];
    release(space);
    release(type);
    release(array);
    return typed && shaped ? LM_OK : damaged(file, name, err);
}

lm_status lm_h5_get_position(lm_h5 *file, const char *name, int64_t *offset, lm_error *err) {
    errno = 0;
    hid_t array = H5Dopen2(file->id, name, H5P_DEFAULT);
    haddr_t address = H5Dget_offset(array);
    release(array);
    if (array < 0) return damaged(file, name, err);
    if (address == HADDR_UNDEF)
        return lm_refuse(err, "%s: '%s' is chunked or compressed; make the file again", file->path, name);
    *offset = (int64_t)address;
    return LM_OK;
}

static int64_t columns(lm_h5_shape shape) {
    return shape.ndim == 2 ? shape.dims[1] : 1;
}

int64_t lm_h5_entries(lm_h5_shape shape) {
    return shape.dims[0] * columns(shape);
}

bool lm_h5_same_shape(lm_h5_shape a, lm_h5_shape b) {
    return a.dtype == b.dtype && a.ndim == b.ndim && a.dims[0] == b.dims[0] && columns(a) == columns(b);
}

/* This tells whether that was the array's last piece. */
static bool add_to_checksum(lm_h5 *file, lm_h5_shape shape, int64_t first, int64_t count, const void *data) {
    if (first == 0) {
        XXH3_freeState(file->checksum);
        file->checksum = lm_checksum_start();
        file->next_entry = 0;
    }
    assert(first == file->next_entry);
    XXH3_64bits_update(file->checksum, data, (size_t)(count * lm_dtype_bytes(shape.dtype)));
    file->next_entry += count;
    return file->next_entry == lm_h5_entries(shape);
}

lm_status lm_h5_put_piece(lm_h5 *file, const char *name, lm_h5_shape shape, int64_t first, int64_t count,
                          const void *data, lm_error *err) {
    if (first == 0) LM_TRY(add_array(file, name, shape, err));
    LM_TRY(lm_h5_write(file, name, first, count, data, err));
    if (!add_to_checksum(file, shape, first, count, data)) return LM_OK;
    return lm_h5_put_hash(file, name, "checksum", XXH3_64bits_digest(file->checksum), err);
}

static lm_status check_shape(lm_h5 *file, const char *name, lm_h5_shape shape, lm_error *err) {
    lm_h5_shape found;
    LM_TRY(lm_h5_get_shape(file, name, &found, err));
    if (lm_h5_same_shape(found, shape)) return LM_OK;
    return lm_refuse(err,
                     "%s: '%s' is %" PRId64 " x %" PRId64 " where %" PRId64 " x %" PRId64
                     " is needed, or has another type; restore the files that were written with it",
                     file->path, name, found.dims[0], columns(found), shape.dims[0], columns(shape));
}

lm_status lm_h5_get_piece(lm_h5 *file, const char *name, lm_h5_shape shape, int64_t first, int64_t count, void *data,
                          lm_error *err) {
    uint64_t promised;
    if (first == 0) LM_TRY(check_shape(file, name, shape, err));
    if (!read_or_write(file, name, first, count, NULL, data)) return damaged(file, name, err);
    if (!add_to_checksum(file, shape, first, count, data)) return LM_OK;
    LM_TRY(lm_h5_get_hash(file, name, "checksum", &promised, err));
    if (XXH3_64bits_digest(file->checksum) == promised) return LM_OK;
    return lm_refuse(err, "%s: '%s' does not match its checksum; copy or make the file again", file->path, name);
}

lm_status lm_h5_put_checked(lm_h5 *file, const char *name, lm_h5_shape shape, const void *data, lm_error *err) {
    return lm_h5_put_piece(file, name, shape, 0, lm_h5_entries(shape), data, err);
}

lm_status lm_h5_get_checked(lm_h5 *file, const char *name, lm_h5_shape shape, void *data, lm_error *err) {
    return lm_h5_get_piece(file, name, shape, 0, lm_h5_entries(shape), data, err);
}

static lm_status check_array(lm_h5 *file, const char *name, void *piece, lm_error *err) {
    lm_h5_shape shape;
    LM_TRY(lm_h5_get_shape(file, name, &shape, err));
    for (int64_t first = 0, count; first < lm_h5_entries(shape); first += count) {
        count = lm_min(CHECKED_PIECE_BYTES / lm_dtype_bytes(shape.dtype), lm_h5_entries(shape) - first);
        LM_TRY(lm_h5_get_piece(file, name, shape, first, count, piece, err));
    }
    return LM_OK;
}

lm_status lm_h5_check_arrays(lm_h5 *file, lm_error *err) {
    H5G_info_t root;
    errno = 0;
    if (H5Gget_info(file->id, &root) < 0) return damaged(file, "/", err);
    void *piece = lm_alloc(CHECKED_PIECE_BYTES, 1);
    lm_status status = LM_OK;
    for (hsize_t i = 0; i < root.nlinks && !status; i++) {
        lm_path name;
        errno = 0;
        status = get_array_name(&name, file, i) ? check_array(file, name.text, piece, err) : damaged(file, "/", err);
    }
    free(piece);
    return status;
}
