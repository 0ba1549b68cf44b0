/* model.safetensors.index.json, then a NUL, then its part "a". Part "b" is sound, and holds the final norm. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/formats/weight_files.h"
#include "tests/fuzz/fuzzing.h"

static const lm_safetensor NORM = {"model.norm.weight", 1, {4}}, HEAD = {"lm_head.weight", 2, {2, 3}};
static const float GAINS[] = {1, 2, 3, 4};
static char folder[] = "/tmp/lmsuite-fuzz-XXXXXX";

static void remove_folder(void) {
    lm_remove_tree(folder);
}

static void make_folder(const char *part_a) {
    lm_output out;
    lm_error err;
    bool made = mkdtemp(folder) && atexit(remove_folder) == 0 && symlink(part_a, lm_path_join(folder, "a").text) == 0 &&
                !lm_output_open(&out, lm_path_join(folder, "b").text, &err) &&
                !lm_safetensors_begin(&out, &NORM, 1, LM_F32, NULL, &err) &&
                !lm_safetensors_append(&out, GAINS, NORM, LM_F32, &err) && !lm_output_publish(&out, &err);
    assert(made);
    lm_output_close(&out);
}

static void write_files(const uint8_t *data, size_t size) {
    static bool has_folder;
    size_t index_bytes = strnlen((const char *)data, size), skipped = index_bytes + (index_bytes < size);
    const char *part_a = fuzz_file(data + skipped, size - skipped);
    if (!has_folder) make_folder(part_a);
    has_folder = true;
    lm_path path = lm_path_join(folder, LM_WEIGHTS_INDEX);
    remove(path.text); /* ext4 flushes a file that is truncated and written again */
    FILE *index = fopen(path.text, "wb");
    bool written = index && fwrite(data, 1, index_bytes, index) == index_bytes && fclose(index) == 0;
    assert(written);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lm_weight_files files;
    lm_error err = {0};
    write_files(data, size);
    if (fuzz_accepted(lm_weight_files_open(&files, folder, &err), &err)) {
        float head[2 * 3], gains[4];
        bool fits = fuzz_accepted(lm_weight_files_check(&files, HEAD, &err), &err);
        if (fuzz_accepted(lm_weight_files_read(&files, gains, NORM, &err), &err))
            assert(lm_weight_files_first_dim(&files, NORM.name) == 4);
        bool read = fuzz_accepted(lm_weight_files_read(&files, head, HEAD, &err), &err);
        assert(read == fits);
    }
    lm_weight_files_close(&files);
    return 0;
}
