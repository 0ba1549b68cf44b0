/* Each byte of each file of a checkpoint is flipped in turn, and each file is cut. Without LMSUITE_FULL, a sample. */
#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/output.h"
#include "common/formats/save_dir.h"
#include "tests/support/testing.h"

enum { SAMPLE_FILES = 10 };

static char *read_whole(int64_t *bytes, const char *path) {
    lm_input in;
    expect_ok(lm_input_open(&in, path, &test_error));
    char *content = lm_alloc(*bytes = in.bytes, 1);
    expect_ok(lm_input_read(&in, content, 0, in.bytes, &test_error));
    lm_input_close(&in);
    return content;
}

static bool is_refused(const char *folder, const char *path) {
    lm_status status = lm_checkpoint_verify(folder, LM_CHECKPOINT_OPTIMIZER, lm_lone_reader, &test_error);
    if (status) expect_refusal(status, path);
    return status != LM_OK;
}

static bool has_values(const char *path, const json_t *original) {
    json_t *values = json_load_file(path, 0, NULL);
    bool same = json_equal(values, original);
    json_decref(values);
    return same;
}

/* What is not refused must be a JSON file that has kept its values. */
static void harm_file(const char *folder, const char *path, int stride) {
    int64_t bytes;
    char *content = read_whole(&bytes, path);
    json_t *original = json_load_file(path, 0, NULL);
    int file = open(path, O_WRONLY);
    for (int64_t at = 0; at < bytes; at += stride) {
        char flipped = (char)(content[at] ^ (1 << at % 8));
        assert_int_equal(pwrite(file, &flipped, 1, at), 1);
        assert_true(is_refused(folder, path) || has_values(path, original));
        assert_int_equal(ftruncate(file, at), 0);
        assert_true(is_refused(folder, path) || has_values(path, original));
        assert_int_equal(pwrite(file, content + at, (size_t)(bytes - at), at), bytes - at);
    }
    assert_false(is_refused(folder, path));
    close(file);
    json_decref(original);
    free(content);
}

static void every_change_is_found_or_harmless(void **state) {
    (void)state;
    const char *sample = LM_SOURCE_DIR "/tests/samples/run-v1/model_2", *full = getenv("LMSUITE_FULL");
    lm_path folder = scratch_path("model_2"), copies[SAMPLE_FILES];
    int count = 0;
    expect_ok(lm_make_folders(folder.text, &test_error));
    DIR *files = opendir(sample);
    for (struct dirent *entry; files && count < SAMPLE_FILES && (entry = readdir(files));) {
        if (entry->d_name[0] == '.') continue;
        int64_t bytes;
        char *content = read_whole(&bytes, lm_path_join(sample, entry->d_name).text);
        copies[count++] = scratch_file(lm_path_join("model_2", entry->d_name).text, content, bytes);
        free(content);
    }
    if (files) closedir(files);
    assert_int_equal(count, SAMPLE_FILES);
    for (int i = 0; i < count; i++) {
        bool whole = (full && strcmp(full, "1") == 0) || lm_ends_with(copies[i].text, "training_state.json");
        harm_file(folder.text, copies[i].text, whole ? 1 : 61);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_change_is_found_or_harmless)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
