#include "common/base/launcher.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "kernels/counts.h"

enum { OPEN_MPI, PMI, SRUN };

/* The innermost launcher comes first, since an mpiexec may use srun for one task a node. A batch script has no step. */
static const lm_launcher LAUNCHERS[] = {
    [OPEN_MPI] = {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    [PMI] = {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},
    [SRUN] = {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"},
};

int64_t lm_number_in_environment(const char *variable, int64_t fallback) {
    const char *text = getenv(variable);
    return text && *text >= '0' && *text <= '9' ? lm_min(strtoll(text, NULL, 10), INT32_MAX) : fallback;
}

/* `srun --pty` gives its first task a shell, and a program that is typed or a job that is submitted there runs alone.
 */
static bool is_in_interactive_step(void) {
    return getenv("SLURM_PTY_PORT") && lm_number_in_environment(LAUNCHERS[SRUN].rank, -1) == 0;
}

/* srun may have set PMI's rank too, but only an mpiexec sets its count on the node. */
const lm_launcher *lm_launcher_find(void) {
    bool has_mpiexec = getenv(LAUNCHERS[PMI].local_world_size) || getenv(LAUNCHERS[OPEN_MPI].local_world_size);
    if (is_in_interactive_step() && !has_mpiexec) return NULL;
    for (int i = 0; i < LM_COUNT_OF(LAUNCHERS); i++)
        if (getenv(LAUNCHERS[i].rank) && getenv(LAUNCHERS[i].world_size)) return &LAUNCHERS[i];
    return NULL;
}

/* PMI serves MPICH, Intel MPI, MVAPICH and Cray's; PMIx serves Open MPI. A batch script has no step. */
bool lm_launcher_is_present(void) {
    static const char *const marks[] = {
        "PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"};
    for (int i = 0; i < LM_COUNT_OF(marks); i++)
        if (getenv(marks[i])) return true;
    return false;
}

/* Under another MPI's launcher, or srun without --mpi, every process is rank 0 of 1, and all would write the same
 * files. */
lm_status lm_launcher_check_count(int ranks, lm_error *err) {
    for (int i = 0; i < LM_COUNT_OF(LAUNCHERS); i++) {
        const char *variable = LAUNCHERS[i].world_size;
        if (!getenv(variable)) continue;
        if (lm_number_in_environment(variable, 0) <= ranks || (i == SRUN && is_in_interactive_step())) break;
        return lm_refuse(err,
                         "%s is %s, but MPI sees %d rank%s; use the mpiexec of the MPI that lmsuite was built with, or "
                         "srun --mpi=pmi2 (or pmix, as srun --mpi=list offers); to run alone, unset that variable",
                         variable, getenv(variable), ranks, ranks == 1 ? "" : "s");
    }
    return LM_OK;
}

/* MPICH's mpiexec counts a rank as failed if it exits before MPI_Finalize has returned, but it takes any status in an
 * abort message of the PMI-1 protocol. srun would kill the step for that message, and goes by the ranks' own statuses.
 */
bool lm_launcher_end_job(int status) {
    int channel = (int)lm_number_in_environment("PMI_FD", -1);
    struct stat info;
    if (!getenv(LAUNCHERS[PMI].local_world_size) || fstat(channel, &info) != 0 || !S_ISSOCK(info.st_mode)) return false;
    return dprintf(channel, "cmd=abort exitcode=%d\n", status) > 0;
}

int lm_launcher_limit_cores(int cores) {
    int64_t given = lm_number_in_environment("SLURM_CPUS_PER_TASK", 0);
    return given >= 1 && given < cores ? (int)given : cores;
}

int64_t lm_usable_cores(void) {
    const lm_launcher *launcher = lm_launcher_find();
    int64_t neighbours = launcher ? lm_max(1, lm_number_in_environment(launcher->local_world_size, 1)) : 1;
    int64_t cores = sysconf(_SC_NPROCESSORS_ONLN) / neighbours;
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = lm_min(cores, CPU_COUNT(&allowed));
    return lm_launcher_limit_cores((int)lm_max(1, cores));
}
