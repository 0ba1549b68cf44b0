/* All of our HDF5 files have a format name and version, no file locks, no timestamps (equal content gives equal bytes),
 * checksummed metadata, and publication by rename. HDF5 is not thread-safe: call from one thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"
#include "kernels/dtype.h"

typedef struct {
    const char *name; /* This is the root attribute "format". */
    int version;      /* This is the newest version that the program writes and reads. */
} lm_h5_format;

/* A zeroed file is closed. */
typedef struct {
    int64_t id;
    char *path;
    char *temporary; /* It is set from creation to publication. */
    int version;
    void *checksum; /* It covers the pieces so far of the array that is being read or written. */
    int64_t next_entry;
} lm_h5;

typedef struct {
    lm_dtype dtype; /* It is any type but the 16-bit floats. */
    int ndim;       /* 1 or 2 */
    int64_t dims[2];
} lm_h5_shape;

int64_t lm_h5_entries(lm_h5_shape shape);
bool lm_h5_same_shape(lm_h5_shape a, lm_h5_shape b);

LM_CHECKED lm_status lm_h5_create(lm_h5 *file, const char *path, lm_h5_format format, lm_error *err);
/* This completes the file under its temporary name; lm_h5_publish does that too if it is still to do. */
LM_CHECKED lm_status lm_h5_finish(lm_h5 *file, lm_error *err);
LM_CHECKED lm_status lm_h5_publish(lm_h5 *file, lm_error *err);

/* This refuses a file of another format or of a newer version. */
LM_CHECKED lm_status lm_h5_open(lm_h5 *file, const char *path, lm_h5_format format, lm_error *err);
/* This tells whether lm_h5_open would find this format's name there. */
bool lm_h5_has_format(const char *path, lm_h5_format format);

/* This proves, in the sense of lm_proof, that the file has this format. With `may_be_cut`, an HDF5 file that is too
 * damaged to open passes too. */
LM_CHECKED lm_status lm_h5_prove_format(const char *path, lm_h5_format format, bool may_be_cut, lm_error *err);

/* This removes a created file unless it was published. */
void lm_h5_close(lm_h5 *file);

/* These read and write attributes of `object`, which is "/" or an array's name. Text is at most 32 KiB; the caller
 * frees *text. */
LM_CHECKED lm_status lm_h5_put_int(lm_h5 *file, const char *object, const char *name, int64_t value, lm_error *err);
LM_CHECKED lm_status lm_h5_get_int(lm_h5 *file, const char *object, const char *name, int64_t *value, lm_error *err);
LM_CHECKED lm_status lm_h5_put_text(lm_h5 *file, const char *object, const char *name, const char *text, lm_error *err);
LM_CHECKED lm_status lm_h5_get_text(lm_h5 *file, const char *object, const char *name, char **text, lm_error *err);
/* A hash is stored as text, in 16 hexadecimal digits. */
LM_CHECKED lm_status lm_h5_put_hash(lm_h5 *file, const char *object, const char *name, uint64_t hash, lm_error *err);
LM_CHECKED lm_status lm_h5_get_hash(lm_h5 *file, const char *object, const char *name, uint64_t *hash, lm_error *err);

/* Arrays are contiguous and little-endian, in the root group. `first` and `count` are in row-major entries. */
bool lm_h5_has_array(lm_h5 *file, const char *name); /* It is true if the file cannot tell, so that a read says why. */
/* This counts the arrays whose names begin with `prefix`, or returns -1 if the file cannot tell. */
int lm_h5_count_arrays(lm_h5 *file, const char *prefix);
/* This overwrites entries of an array that exists, and leaves its checksum as it is. */
LM_CHECKED lm_status lm_h5_write(lm_h5 *file, const char *name, int64_t first, int64_t count, const void *data,
                                 lm_error *err);
LM_CHECKED lm_status lm_h5_get_shape(lm_h5 *file, const char *name, lm_h5_shape *shape, lm_error *err);
/* This finds where the array's bytes lie in the file, for readers that go past the library with pread. */
LM_CHECKED lm_status lm_h5_get_position(lm_h5 *file, const char *name, int64_t *offset, lm_error *err);

/* A checked array has its XXH3 in the attribute "checksum". Reading refuses another shape or checksum. */
LM_CHECKED lm_status lm_h5_put_checked(lm_h5 *file, const char *name, lm_h5_shape shape, const void *data,
                                       lm_error *err);
LM_CHECKED lm_status lm_h5_get_checked(lm_h5 *file, const char *name, lm_h5_shape shape, void *data, lm_error *err);
/* These write and read a checked array in pieces: `data` has the row-major entries [first, first + count). A file takes
 * one array at a time, from its first entry to its last. Damage shows only at the last piece, so nothing that was read
 * counts until then. */
LM_CHECKED lm_status lm_h5_put_piece(lm_h5 *file, const char *name, lm_h5_shape shape, int64_t first, int64_t count,
                                     const void *data, lm_error *err);
LM_CHECKED lm_status lm_h5_get_piece(lm_h5 *file, const char *name, lm_h5_shape shape, int64_t first, int64_t count,
                                     void *data, lm_error *err);
/* This reads every array, and refuses one that does not match its checksum. */
LM_CHECKED lm_status lm_h5_check_arrays(lm_h5 *file, lm_error *err);
