/* This module turns the operands of a command line into a list of inputs. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#include "common/base/error.h"

typedef struct {
    dev_t device;
    ino_t inode;
} lm_file_identity;

typedef struct {
    char *path;       /* It is "-" for standard input. */
    int64_t bytes;    /* It is -1 for a pipe, which can be read only once. */
    int folder_depth; /* This many folders lie between the operand and the file. */
    lm_file_identity identity;
} lm_listed_input;

typedef struct {
    lm_listed_input *items;
    int64_t count, capacity;
    int64_t stray_count; /* This many files in folders are taken for something other than data. */
    char *stray_names;   /* These are the names of the first few strays. */
} lm_inputs;

/* A folder gives its files and its subfolders' in the order of their names' bytes, without hidden and stray ones.
 * One that save_to_disk wrote gives the files that it lists, in its order.
 * No operand means standard input, if that is a pipe or a file. The caller frees the list in any case. */
LM_CHECKED lm_status lm_inputs_list(lm_inputs *inputs, const char *const *operands, int count, lm_error *err);
void lm_inputs_log_strays(const lm_inputs *inputs);
void lm_inputs_free(lm_inputs *inputs);
