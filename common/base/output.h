/* Every output is written under a temporary name, synced and renamed, so a final name is always whole. */
#pragma once

#include <stdint.h>

#include "common/base/files.h"

/* This makes the folder and those above it, as mkdir -p does. */
LM_CHECKED lm_status lm_make_folders(const char *path, lm_error *err);

/* This removes a file, or a folder with all in it. The path must be one of our own temporary names. */
void lm_remove_tree(const char *path);

/* This returns "PATH.partial-PID", which lies beside PATH. */
lm_path lm_temporary_path(const char *path);

/* This removes whatever is called `prefix` and then digits. */
void lm_remove_numbered(const char *prefix);
/* This removes the temporary files of `path`, where no other process can be writing one. */
void lm_remove_temporaries(const char *path);

/* This flushes a file or a folder's entries to the disk. */
LM_CHECKED lm_status lm_sync_path(const char *path, lm_error *err);

/* This syncs `temporary` (a file, or a folder whose files are synced), renames it, and syncs the folder above. */
LM_CHECKED lm_status lm_publish(const char *temporary, const char *path, lm_error *err);

/* This renames what is in the way to "PATH.replaced", or to the next free name like it, and says so. */
LM_CHECKED lm_status lm_move_aside(const char *path, lm_error *err);

/* This reports the failure of a write to `path`, from errno, with the remedy. */
LM_CHECKED lm_status lm_write_failure(const char *path, lm_error *err);

/* An output is a file on its way to `path`. A zeroed output is closed. Writes are not buffered. */
typedef struct {
    char *path;
    char *temporary; /* It is NULL once the file is published. */
    int descriptor;  /* It is -1 once the file is finished. */
    int64_t bytes;
} lm_output;

LM_CHECKED lm_status lm_output_open(lm_output *out, const char *path, lm_error *err);
LM_CHECKED lm_status lm_output_append(lm_output *out, const void *data, int64_t bytes, lm_error *err);
LM_CHECKED lm_status lm_output_write_at(lm_output *out, int64_t offset, const void *data, int64_t bytes, lm_error *err);
/* This gives up the descriptor but keeps the temporary name, so that several files can be published together. */
LM_CHECKED lm_status lm_output_finish(lm_output *out, lm_error *err);
LM_CHECKED lm_status lm_output_publish(lm_output *out, lm_error *err);
/* This removes the file unless it was published. */
void lm_output_close(lm_output *out);

LM_CHECKED lm_status lm_write_file(const char *path, const void *data, int64_t bytes, lm_error *err);

/* This publishes files that only make sense together. Each file waits, synced, under lm_temporary_path(paths[i]), all
 * in one folder. The last is the one that readers cannot do without: its older version leaves first and it arrives
 * last, so a kill never leaves it beside files of another set. A failure puts the older files back. */
LM_CHECKED lm_status lm_file_set_publish(const char *const *paths, int64_t count, lm_error *err);

/* A scratch file has no name, so that no kind of end leaves it behind. Its two members are views of one descriptor. A
 * zeroed scratch file is closed. */
typedef struct {
    lm_output out;
    lm_input in;
} lm_scratch;

/* This opens a scratch file in the folder of the output `beside`, among whose temporary files it counts for the moment
 * that it has a name. */
LM_CHECKED lm_status lm_scratch_open(lm_scratch *scratch, const char *beside, lm_error *err);
void lm_scratch_close(lm_scratch *scratch);
