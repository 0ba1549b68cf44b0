/* Writes a uint8 array of more than 2^31 entries in pieces that end inside rows, and reads it back in others.
 * Entry i holds i % 251. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/formats/hdf5_file.h"
#include "kernels/tensor.h"

enum { PERIOD = 251, WRITTEN = 5000011, READ = 7000003 };
static const lm_h5_format FORMAT = {"long-array", 1};

static lm_status write_array(lm_h5 *file, const char *name, lm_h5_shape shape, const uint8_t *pattern, lm_error *err) {
    for (int64_t first = 0, entries = lm_h5_entries(shape); first < entries; first += WRITTEN)
        LM_TRY(
            lm_h5_put_piece(file, name, shape, first, lm_min(WRITTEN, entries - first), pattern + first % PERIOD, err));
    return LM_OK;
}

static lm_status compare_array(lm_h5 *file, const char *name, lm_h5_shape shape, const uint8_t *pattern,
                               lm_error *err) {
    static uint8_t found[READ];
    for (int64_t first = 0, entries = lm_h5_entries(shape); first < entries; first += READ) {
        int64_t count = lm_min(READ, entries - first);
        LM_TRY(lm_h5_get_piece(file, name, shape, first, count, found, err));
        if (memcmp(found, pattern + first % PERIOD, (size_t)count) != 0)
            return lm_fail(err, "%s: the piece from entry %" PRId64 " differs", file->path, first);
    }
    return LM_OK;
}

static lm_status round_trip(lm_h5 *file, const char *path, lm_h5_shape shape, lm_error *err) {
    static uint8_t pattern[READ + PERIOD];
    for (int i = 0; i < LM_COUNT_OF(pattern); i++)
        pattern[i] = (uint8_t)(i % PERIOD);
    LM_TRY(lm_h5_create(file, path, FORMAT, err));
    LM_TRY(write_array(file, "array", shape, pattern, err));
    LM_TRY(lm_h5_publish(file, err));
    lm_h5_close(file);
    LM_TRY(lm_h5_open(file, path, FORMAT, err));
    return compare_array(file, "array", shape, pattern, err);
}

int main(int argc, char **argv) {
    lm_error err;
    if (argc != 4) return lm_report(lm_refuse(&err, "usage: long_array FILE ROWS COLUMNS"), &err);
    lm_h5 file = {0};
    lm_h5_shape shape = {LM_U8, 2, {strtoll(argv[2], NULL, 10), strtoll(argv[3], NULL, 10)}};
    lm_status status = round_trip(&file, argv[1], shape, &err);
    lm_h5_close(&file);
    return lm_report(status, &err);
}
