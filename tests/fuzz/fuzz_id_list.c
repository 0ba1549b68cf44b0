/* The input of lm-tokenize decode. */
#include "tests/fuzz/fuzzing.h"
#include "tokenize/commands/id_list.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lm_ids ids = {0};
    lm_error err = {0};
    fuzz_accepted(lm_id_list_parse(&ids, (lm_span){data, (int64_t)size}, &err), &err);
    assert(ids.count <= (int64_t)(size + 1) / 2);
    for (int64_t i = 0; i < ids.count; i++)
        assert(ids.data[i] >= 0);
    free(ids.data);
    return 0;
}
