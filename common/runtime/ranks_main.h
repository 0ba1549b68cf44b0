/* lm_run_on_ranks is the whole main function of a program that runs on MPI ranks. */
#pragma once

#include "common/base/error.h"
#include "kernels/comm.h"

typedef lm_status lm_rank_body(const lm_comm *comm, int argc, char **argv, lm_error *err);

/* `questions` names the program's switches that, like --help, only ask something. It ends with NULL, or is NULL.
 * Without a launcher they start no MPI, since many an MPI cannot start on a login node. */
int lm_run_on_ranks(const char *program, const char *const *questions, lm_rank_body *body, int argc, char **argv);
