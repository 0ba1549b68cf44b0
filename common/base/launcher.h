/* This module reads what the variables of mpiexec and srun say about this process. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

/* These are the names of a launcher's environment variables. */
typedef struct {
    const char *rank, *world_size, *local_world_size;
} lm_launcher;

/* This returns the innermost launcher that has started this process as a rank, or NULL. */
const lm_launcher *lm_launcher_find(void);

/* This returns the count that the variable starts with, up to INT32_MAX. */
int64_t lm_number_in_environment(const char *variable, int64_t fallback);

/* This tells whether any launcher has started this process, even one that does not give the world size. */
bool lm_launcher_is_present(void);

/* This refuses a world of `ranks` if the launcher has started more processes. */
LM_CHECKED lm_status lm_launcher_check_count(int ranks, lm_error *err);

/* This asks the launcher, without MPI, to kill all ranks and exit with `status`. It returns false if that is not
 * possible. */
bool lm_launcher_end_job(int status);

/* This lowers `cores` to what SLURM has given each task, to which not every site confines it. */
int lm_launcher_limit_cores(int cores);

/* This counts, without MPI, the cores that the job gives this process, or its part of those that ranks have in
 * common. */
int64_t lm_usable_cores(void);
