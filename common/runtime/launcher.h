/* What the variables of mpiexec and srun say about this process. */
#pragma once

#include <stdbool.h>

#include "common/base/error.h"

/* Whether the command only asks a question, and no launcher has started it. Many an MPI cannot start on a login node,
 * or without its launcher. */
bool lm_launcher_needs_no_mpi(int argc, char **argv);

/* Refuses a world of `ranks` if the launcher has started more processes. */
LM_CHECKED lm_status lm_launcher_check_count(int ranks, lm_error *err);

/* Lowers `cores` to what SLURM has given each task, to which not every site confines it. */
int lm_launcher_limit_cores(int cores);
