/* Paths, and reading files. A file that cannot be read is bad input. output.h has the writing. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/error.h"

/* A path by value. One that is too long is cut to a length that every system call still refuses. */
typedef struct {
    char text[PATH_MAX + 1];
} lm_path;

lm_path lm_path_of(const char *format, ...) LM_PRINTF(1);
lm_path lm_path_join(const char *folder, const char *name);
lm_path lm_path_folder(const char *path); /* "." for a bare name */
lm_path lm_path_name(const char *path);   /* the last component */
lm_path lm_path_stem(const char *path);   /* the same without its extension */

/* In the folder above the running program's bin/: the build folder, or an install's prefix. */
lm_path lm_path_in_prefix(const char *relative);

bool lm_ends_with(const char *text, const char *suffix);
bool lm_path_exists(const char *path);
bool lm_is_folder(const char *path);
bool lm_same_file(const char *a, const char *b);
int64_t lm_file_bytes(const char *path); /* -1 if there is no such file */

/* A regular file, open for reading at any position from any thread. Zeroed means closed. */
typedef struct {
    char *path;
    int descriptor;
    int64_t bytes;
} lm_input;

/* Fails if this errno blames the disk or the file server. That is no bad input, so a job tries again. */
LM_CHECKED lm_status lm_check_file_system(const char *path, int code, lm_error *err);

LM_CHECKED lm_status lm_input_open(lm_input *in, const char *path, lm_error *err);
/* Exactly `bytes` bytes, or an error. */
LM_CHECKED lm_status lm_input_read(const lm_input *in, void *out, int64_t offset, int64_t bytes, lm_error *err);
void lm_input_close(lm_input *in);

/* The whole of a text file as UTF-8 with a final NUL and no byte-order mark; UTF-16 with a mark is converted.
 * Pipes work too, and a NULL `path` is standard input. The caller frees *text. */
LM_CHECKED lm_status lm_read_text(char **text, int64_t *bytes, const char *path, int64_t max_bytes, lm_error *err);
