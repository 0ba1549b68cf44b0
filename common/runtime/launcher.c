#include "common/runtime/launcher.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/help.h"
#include "common/base/memory.h"

/* PMI serves MPICH, Intel MPI, MVAPICH and Cray's; PMIx serves Open MPI. A batch script has no step. */
static bool has_launcher(void) {
    static const char *const marks[] = {
        "PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"};
    for (int i = 0; i < LM_COUNT_OF(marks); i++)
        if (getenv(marks[i])) return true;
    return false;
}

static bool is_question(const char *word) {
    static const char *const questions[] = {"-h",
                                            "--help",
                                            "--version",
                                            "--plan",
                                            "--print_options",
                                            "--print-options",
                                            "--list_methods",
                                            "--list-methods",
                                            "--list_recipes",
                                            "--list-recipes"};
    for (int i = 0; i < LM_COUNT_OF(questions); i++)
        if (strcmp(word, questions[i]) == 0) return true;
    return false;
}

bool lm_launcher_needs_no_mpi(int argc, char **argv) {
    if (lm_help_is_for_a_tool(argc, argv)) return true;
    for (int i = 1; i < argc; i++)
        if (is_question(argv[i])) return !has_launcher();
    return false;
}

/* `srun --pty` gives its first task a shell, and a program that is typed there runs alone. */
static bool is_in_interactive_step(void) {
    const char *task = getenv("SLURM_PROCID");
    return getenv("SLURM_PTY_PORT") && task && strcmp(task, "0") == 0;
}

/* Under another MPI's launcher, or srun without --mpi, every process is rank 0 of 1, and all would write the same
 * files. The innermost launcher counts: an mpiexec may use srun for one task a node, and a batch script has no step. */
lm_status lm_launcher_check_count(int ranks, lm_error *err) {
    static const char *const counts[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    for (int i = 0; i < LM_COUNT_OF(counts); i++) {
        const char *count = getenv(counts[i]);
        if (!count) continue;
        bool is_step = i == LM_COUNT_OF(counts) - 1;
        if (strtol(count, NULL, 10) <= ranks || (is_step && is_in_interactive_step())) break;
        return lm_refuse(err,
                         "%s is %s, but MPI sees %d rank%s; use the mpiexec of the MPI that lmsuite was built with, or "
                         "srun --mpi=pmi2 (or pmix, as srun --mpi=list offers); to run alone, unset that variable",
                         counts[i], count, ranks, ranks == 1 ? "" : "s");
    }
    return LM_OK;
}

int lm_launcher_limit_cores(int cores) {
    const char *variable = getenv("SLURM_CPUS_PER_TASK");
    long given = variable ? strtol(variable, NULL, 10) : 0;
    return given >= 1 && given < cores ? (int)given : cores;
}
