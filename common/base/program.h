/* This module has what every program does first and last, and the dispatch to its subcommands. */
#pragma once

#include "common/base/error.h"
#include "kernels/comm.h"

const char *lm_version(void);

/* This names the program in the log, and makes a file size limit a write error, which is reported and cleaned up
 * after. */
void lm_program_start(const char *name);

/* This reports the error, or a failure to write what is left of stdout, and gives the exit status. */
int lm_program_end(lm_status status, lm_error *err);

/* A subcommand, such as `lm-shard info`, is a row that drives dispatch, --help, man pages and completion. A table ends
 * with the program's own command, whose word is NULL. A row has one of the two functions, which gets the row's word as
 * argv[0] and reads the rest with lm_command_parse. */
typedef struct {
    const char *word;
    const char *summary; /* The program's --help shows this short line, which is in lower case. */
    lm_status (*run)(int argc, char **argv, lm_error *err);
    lm_status (*run_on_ranks)(const lm_comm *comm, int argc, char **argv, lm_error *err);
} lm_subcommand;

/* This runs the row that argv[1] names, or else the last. `comm` is NULL in a program without MPI. */
LM_CHECKED lm_status lm_subcommand_run(const lm_subcommand *table, const lm_comm *comm, int argc, char **argv,
                                       lm_error *err);

/* This returns the subcommands that the running command could have been followed by. The table has no words unless the
 * program's own command is running. */
const lm_subcommand *lm_subcommands(void);
