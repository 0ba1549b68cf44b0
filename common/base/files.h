/* This module reads files. A file that cannot be read is bad input. output.h has the writing. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base/paths.h"

/* An input is a regular file, open for reading at any position from any thread. A zeroed input is closed. */
typedef struct {
    char *path;
    int descriptor;
    int64_t bytes;
} lm_input;

/* This fails if this errno blames the disk or the file server. That is no bad input, so a job tries again. */
LM_CHECKED lm_status lm_check_file_system(const char *path, int code, lm_error *err);
/* This fails as lm_check_file_system does, and refuses any other errno as bad input. */
LM_CHECKED lm_status lm_read_failure(const char *path, int code, lm_error *err);
/* The result is also true if the file system fails to tell, so that opening the file says why, and it is not taken for
 * absent. */
bool lm_input_may_exist(const char *path);

LM_CHECKED lm_status lm_input_open(lm_input *in, const char *path, lm_error *err);
/* This reads exactly `bytes` bytes, or returns an error. */
LM_CHECKED lm_status lm_input_read(const lm_input *in, void *out, int64_t offset, int64_t bytes, lm_error *err);
void lm_input_close(lm_input *in);

/* A file that cannot be read starts with nothing. */
bool lm_file_starts_with(const char *path, const void *start, int64_t bytes);

/* This reads the whole of a text file as UTF-8 with a final NUL and no byte-order mark; UTF-16 with a mark is
 * converted. Pipes work too, and a NULL `path` is standard input. The caller frees *text. */
LM_CHECKED lm_status lm_read_text(char **text, int64_t *bytes, const char *path, int64_t max_bytes, lm_error *err);
