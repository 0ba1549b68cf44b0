/* An HDF5 array that is written or read in pieces is the same array. */
#include "tests/support/testing.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/formats/file_hash.h"
#include "common/formats/hdf5_file.h"
#include "kernels/random.h"

enum { ROWS = 311, COLS = 73, ENTRIES = ROWS * COLS };
static const lm_h5_format FORMAT = {"pieces", 1};
static const lm_h5_shape SHAPES[] = {{LM_I32, 2, {ROWS, COLS}}, {LM_I32, 2, {1, ENTRIES}}, {LM_I32, 1, {ENTRIES}}};
static const int64_t PIECE_SIZES[] = {COLS - 1, COLS, 3 * COLS + 5, ENTRIES - 1};
static int32_t values[ENTRIES];

static lm_path write_in_pieces(lm_h5_shape shape, int64_t size) {
    lm_path path = scratch_path("pieces.h5");
    lm_h5 file;
    for (int i = 0; i < ENTRIES; i++)
        values[i] = (int32_t)lm_random_bits(5, (uint64_t)i);
    expect_ok(lm_h5_create(&file, path.text, FORMAT, &test_error));
    for (int64_t first = 0; first < ENTRIES; first += size) {
        int64_t count = size < ENTRIES - first ? size : ENTRIES - first;
        expect_ok(lm_h5_put_piece(&file, "array", shape, first, count, values + first, &test_error));
    }
    expect_ok(lm_h5_publish(&file, &test_error));
    lm_h5_close(&file);
    return path;
}

static uint64_t hash_of(lm_path path) {
    lm_input in;
    uint64_t hash;
    expect_ok(lm_input_open(&in, path.text, &test_error));
    expect_ok(lm_file_checksum(&hash, &in, 0, in.bytes, &test_error));
    lm_input_close(&in);
    return hash;
}

static lm_status read_in_pieces(int32_t *found, lm_path path, lm_h5_shape shape, int64_t size) {
    lm_h5 file;
    lm_status status = lm_h5_open(&file, path.text, FORMAT, &test_error);
    for (int64_t first = 0; first < ENTRIES && !status; first += size) {
        int64_t count = size < ENTRIES - first ? size : ENTRIES - first;
        status = lm_h5_get_piece(&file, "array", shape, first, count, found + first, &test_error);
    }
    lm_h5_close(&file);
    return status;
}

static void the_size_of_the_pieces_changes_no_byte(void **state) {
    (void)state;
    for (int s = 0; s < LM_COUNT_OF(SHAPES); s++) {
        uint64_t whole = hash_of(write_in_pieces(SHAPES[s], ENTRIES));
        for (int i = 0; i < LM_COUNT_OF(PIECE_SIZES); i++) {
            lm_path path = write_in_pieces(SHAPES[s], PIECE_SIZES[i]);
            assert_true(hash_of(path) == whole);
            int32_t *found = lm_alloc(ENTRIES, sizeof *found);
            expect_ok(read_in_pieces(found, path, SHAPES[s], PIECE_SIZES[i]));
            assert_memory_equal(found, values, sizeof values);
            free(found);
        }
    }
}

static void damage_in_an_early_piece_and_another_shape_are_refused(void **state) {
    (void)state;
    static int32_t found[ENTRIES];
    lm_path path = scratch_path("damaged.h5");
    lm_h5 file;
    expect_ok(lm_h5_create(&file, path.text, FORMAT, &test_error));
    expect_ok(lm_h5_put_checked(&file, "array", SHAPES[0], values, &test_error));
    expect_ok(lm_h5_write(&file, "array", 1, 1, &(int32_t){~values[1]}, &test_error));
    expect_ok(lm_h5_publish(&file, &test_error));
    lm_h5_close(&file);
    expect_refusal(read_in_pieces(found, path, SHAPES[0], 1000), "does not match its checksum");
    expect_refusal(read_in_pieces(found, path, SHAPES[1], 1000), "is 311 x 73 where 1 x 22703 is needed");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_size_of_the_pieces_changes_no_byte),
        cmocka_unit_test(damage_in_an_early_piece_and_another_shape_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
