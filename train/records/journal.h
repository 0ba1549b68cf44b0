/* A file in save_dir that only grows, until a resume cuts off what the checkpoint does not hold. */
#pragma once

#include "common/base/json.h"
#include "train/checkpoint/claim.h"

/* Zeroed means closed. */
typedef struct {
    const lm_claim *claim;
    lm_path path;
    bool is_open; /* the file is made by the first append */
    int descriptor;
} lm_journal;

/* What an ousted job still writes to the file that it has open then reaches no one. */
LM_CHECKED lm_status lm_journal_replace_by_copy(const char *path, lm_error *err);

/* Of a file of JSON lines: drops those at its end that are torn or have an "update_step" after `step`, in a time that
 * depends on those lines only. *last is the last line kept, or NULL; the caller releases it. */
LM_CHECKED lm_status lm_journal_drop_lines_after(json_t **last, const char *path, int64_t step, lm_error *err);

LM_CHECKED lm_status lm_journal_append(lm_journal *journal, const void *data, int64_t bytes, lm_error *err);
LM_CHECKED lm_status lm_journal_append_line(lm_journal *journal, const json_t *object, lm_error *err);
/* Also closes it, as a network file system may report a full disk only then. The next append opens it again. */
LM_CHECKED lm_status lm_journal_sync(lm_journal *journal, lm_error *err);
void lm_journal_close(lm_journal *journal);
