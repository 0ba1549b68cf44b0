/* A .safetensors file, from which a model would read a matrix, a vector and some indices. */
#include "common/formats/safetensors.h"
#include "tests/fuzz/fuzzing.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lm_safetensors in;
    lm_error err = {0};
    if (fuzz_accepted(lm_safetensors_open(&in, fuzz_file(data, size), &err), &err)) {
        float matrix[2 * 3], vector[4];
        int64_t indices[2];
        fuzz_accepted(lm_safetensors_read(&in, matrix, (lm_safetensor){"matrix", 2, {2, 3}}, &err), &err);
        fuzz_accepted(lm_safetensors_read(&in, vector, (lm_safetensor){"vector", 1, {4}}, &err), &err);
        if (fuzz_accepted(lm_safetensors_read_integers(&in, indices, (lm_safetensor){"indices", 1, {2}}, &err), &err))
            assert(lm_safetensors_first_dim(&in, "indices") == 2);
    }
    lm_safetensors_close(&in);
    return 0;
}
