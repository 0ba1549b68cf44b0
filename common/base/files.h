/* Reading files. A file that cannot be read is bad input. output.h has the writing. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base/paths.h"

/* A regular file, open for reading at any position from any thread. Zeroed means closed. */
typedef struct {
    char *path;
    int descriptor;
    int64_t bytes;
} lm_input;

/* Fails if this errno blames the disk or the file server. That is no bad input, so a job tries again. */
LM_CHECKED lm_status lm_check_file_system(const char *path, int code, lm_error *err);
/* The same, and any other errno is refused. */
LM_CHECKED lm_status lm_read_failure(const char *path, int code, lm_error *err);
/* Also true if the file system fails to tell, so that opening it says why, and it is not taken for absent. */
bool lm_input_may_exist(const char *path);

LM_CHECKED lm_status lm_input_open(lm_input *in, const char *path, lm_error *err);
/* Exactly `bytes` bytes, or an error. */
LM_CHECKED lm_status lm_input_read(const lm_input *in, void *out, int64_t offset, int64_t bytes, lm_error *err);
void lm_input_close(lm_input *in);

/* The whole of a text file as UTF-8 with a final NUL and no byte-order mark; UTF-16 with a mark is converted.
 * Pipes work too, and a NULL `path` is standard input. The caller frees *text. */
LM_CHECKED lm_status lm_read_text(char **text, int64_t *bytes, const char *path, int64_t max_bytes, lm_error *err);
