/* A run's validation sets are the one of --val_data_path, which has no name, and those of --val_set NAME=PATH. A
 * --val_data_path of that form is a --val_set. */
#pragma once

#include "common/base/command.h"
#include "common/base/paths.h"

enum { LM_MAX_VAL_SETS = 16, LM_MAX_VAL_NAME = 32 };

typedef struct {
    char name[LM_MAX_VAL_NAME + 1]; /* The name is empty for the unnamed set. */
    char *path;
} lm_val_set;

/* The unnamed set comes first, and the others are in the order in which their names were first given. */
typedef struct {
    lm_val_set list[LM_MAX_VAL_SETS];
    int count;
} lm_val_sets;

/* This is the `diverted_to` of --val_data_path. The name of a file that exists is a path, whatever it holds. */
const char *lm_val_sets_divert(const char *text);

/* This checks the names, and leaves each in --val_set once, with the path that its latest source gave. */
LM_CHECKED lm_status lm_val_sets_resolve(lm_val_sets *sets, lm_command *command, lm_error *err);
void lm_val_sets_free(lm_val_sets *sets);

/* This returns the set as it is typed: PATH or NAME=PATH. */
lm_path lm_val_sets_text(const lm_val_set *set);
