/* One rule holds for whatever stands where a program would write or delete. It may go only if the program can prove
 * that it is its own earlier output for the same target. Anything else is refused, before any output is written. Each
 * format supplies its proof beside the code that writes it. Names that end in .partial-PID are the programs' own. */
#pragma once

#include "common/base/paths.h"

typedef struct {
    const char *what;   /* This says what is to be proved, as in "a shard of this dataset". */
    const char *remedy; /* This says what helps beside moving the file, as in "choose another --output". */
    /* LM_OK proves it, LM_BAD_INPUT does not, and LM_FAILED says that the file system could not tell. */
    lm_status (*prove)(const char *path, const void *context, lm_error *err);
    const void *context;
} lm_proof;

/* A free name and an empty file need no proof, since nothing can be lost. */
LM_CHECKED lm_status lm_check_replaceable(const char *path, lm_proof proof, lm_error *err);

/* This is the proof for a text that always begins alike. `pattern` is a shell pattern for its first 1,024 bytes. */
LM_CHECKED lm_status lm_prove_by_opening(const char *path, const void *pattern, lm_error *err);

/* This returns the result of a proof that comes down to a condition. */
static inline lm_status lm_proved_if(bool condition) {
    return condition ? LM_OK : LM_BAD_INPUT;
}
