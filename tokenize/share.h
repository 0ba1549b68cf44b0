/* Which of the files this process tokenizes, among the ranks of a launcher and the tasks of a SLURM job array.
 * The processes exchange nothing, so any MPI's launcher serves, and so does srun without one. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

/* File i is this process's if i mod count is index. */
typedef struct {
    int64_t index, count;
    bool is_first_rank; /* the one that shows progress in the job's log */
} lm_share;

/* From the environment. A share of inputs that no other process has would lose the rest, so without the user's word
 * that they are common, only ranks that have their command line from the launcher divide them. */
LM_CHECKED lm_status lm_share_find(lm_share *share, bool has_common_inputs, int64_t files, lm_error *err);
