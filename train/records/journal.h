/* A journal is a file in save_dir that only grows, until a resume cuts off what the checkpoint does not hold. */
#pragma once

#include "common/base/json.h"
#include "train/checkpoint/lease.h"

/* A zeroed journal is closed. */
typedef struct {
    const lm_lease *lease;
    lm_path path;
    bool is_open; /* The first append makes the file. */
    int descriptor;
} lm_journal;

/* This replaces the file by a copy, so that nobody sees what an ousted job still writes to the file that it
 * has open. */
LM_CHECKED lm_status lm_journal_replace_by_copy(const char *path, lm_error *err);

/* This drops the JSON lines at the file's end that are torn or have an "update_step" after `step`, in a time that
 * depends on those lines only. *last is the last line kept, or NULL; the caller releases it. */
LM_CHECKED lm_status lm_journal_drop_lines_after(json_t **last, const char *path, int64_t step, lm_error *err);

LM_CHECKED lm_status lm_journal_append(lm_journal *journal, const void *data, int64_t bytes, lm_error *err);
LM_CHECKED lm_status lm_journal_append_line(lm_journal *journal, const json_t *object, lm_error *err);
/* Syncing also closes the file, as a network file system may report a full disk only then. The next append opens it
 * again. */
LM_CHECKED lm_status lm_journal_sync(lm_journal *journal, lm_error *err);
void lm_journal_close(lm_journal *journal);
