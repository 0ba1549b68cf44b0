/* Megatron's .idx. The documents of an accepted index have exactly the tokens that it promises. */
#include "common/formats/megatron_index.h"
#include "tests/fuzz/fuzzing.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lm_megatron_index index;
    lm_error err = {0};
    bool is_sound = fuzz_accepted(lm_megatron_index_open(&index, fuzz_file(data, size), &err), &err);
    for (int64_t total = 0, documents = 0, tokens; is_sound; total += tokens, documents++) {
        assert(total <= index.tokens && documents <= index.sequences + index.boundaries);
        is_sound = fuzz_accepted(lm_megatron_index_next(&tokens, &index, &err), &err);
        if (!is_sound || tokens >= 0) continue;
        assert(total == index.tokens);
        break;
    }
    lm_megatron_index_close(&index);
    return 0;
}
