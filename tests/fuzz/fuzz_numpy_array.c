/* NumPy's .npy. The tokens of an accepted header fill the rest of the file. */
#include "common/formats/numpy_array.h"
#include "tests/fuzz/fuzzing.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lm_input in;
    lm_numpy_array array;
    lm_error err = {0};
    if (fuzz_accepted(lm_input_open(&in, fuzz_file(data, size), &err), &err) &&
        fuzz_accepted(lm_numpy_read_header(&array, &in, &err), &err))
        assert(array.tokens >= 0 && array.type.bytes > 0 &&
               array.offset + array.tokens * array.type.bytes == (int64_t)size);
    lm_input_close(&in);
    return 0;
}
