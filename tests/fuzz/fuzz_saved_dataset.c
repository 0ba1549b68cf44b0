/* The state.json of a save_to_disk folder, then a NUL, then the dataset_dict.json above it. */
#include <stdio.h>
#include <string.h>

#include "common/base/output.h"
#include "common/formats/table.h"
#include "tests/fuzz/fuzzing.h"

static char folder[] = "/tmp/lmsuite-fuzz-XXXXXX";

static void remove_folder(void) {
    lm_remove_tree(folder);
}

static void write_file(const char *name, const uint8_t *data, size_t size) {
    lm_path path = lm_path_join(folder, name);
    remove(path.text); /* ext4 flushes a file that is truncated and written again */
    FILE *file = fopen(path.text, "wb");
    bool written = file && fwrite(data, 1, size, file) == size && fclose(file) == 0;
    assert(written);
}

static void list(const char *path) {
    lm_path_list files = {0};
    lm_error err = {0};
    if (lm_is_saved_dataset(path) && fuzz_accepted(lm_saved_dataset_files(&files, path, &err), &err)) {
        assert(files.count > 0);
        for (int64_t i = 0; i < files.count; i++)
            assert(strncmp(files.items[i], path, strlen(path)) == 0 && !strstr(files.items[i], "/../"));
    }
    lm_path_list_free(&files);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool has_folder;
    if (!has_folder) {
        lm_error err;
        has_folder =
            mkdtemp(folder) && atexit(remove_folder) == 0 && !lm_make_folders(lm_path_join(folder, "train").text, &err);
        assert(has_folder);
        write_file("train/a", data, 0);
    }
    size_t state_bytes = strnlen((const char *)data, size), skipped = state_bytes + (state_bytes < size);
    write_file("train/state.json", data, state_bytes);
    write_file("dataset_dict.json", data + skipped, size - skipped);
    list(folder);
    list(lm_path_join(folder, "train").text);
    return 0;
}
