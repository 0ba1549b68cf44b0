#include "common/runtime/ranks_main.h"

#include <stdio.h>
#include <string.h>

#include "common/base/help.h"
#include "common/base/launcher.h"
#include "common/base/log.h"
#include "common/base/program.h"
#include "common/runtime/agreement.h"
#include "common/runtime/watchdog.h"

/* Like the option parser, this accepts - for _, and a trailing =value. */
static bool is_switch(const char *word, const char *name) {
    if (strncmp(word, "--", 2) != 0) return false;
    for (word += 2; *name; word++, name++)
        if (*word != *name && (*word != '-' || *name != '_')) return false;
    return *word == '\0' || *word == '=';
}

static bool is_question(const char *word, const char *const *questions) {
    for (; questions && *questions; questions++)
        if (is_switch(word, *questions)) return true;
    return strcmp(word, "-h") == 0 || is_switch(word, "help") || is_switch(word, "version");
}

static bool needs_no_mpi(const char *const *questions, int argc, char **argv) {
    if (lm_help_is_for_a_tool(argc, argv)) return true;
    for (int i = 1; i < argc; i++)
        if (is_question(argv[i], questions)) return !lm_launcher_is_present();
    return false;
}

/* MPICH makes stdout unbuffered. With a buffer a line leaves whole, and a failed write shows its cause at the flush. */
static void buffer_results(void) {
    static char buffer[BUFSIZ];
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
}

int lm_run_on_ranks(const char *program, const char *const *questions, lm_rank_body *body, int argc, char **argv) {
    lm_comm comm = lm_comm_alone();
    lm_error err = {0};
    lm_program_start(program);
    if (needs_no_mpi(questions, argc, argv)) return lm_program_end(body(&comm, argc, argv, &err), &err);
    lm_watchdog_start();
    lm_comm_start(&comm);
    buffer_results();
    lm_watchdog_learn_rank(&comm);
    lm_log_start(program, comm.rank != 0);
    if (!comm.allows_threads) lm_log("warning: this MPI does not support threads beside its own; build with another");
    lm_status status = lm_agree(&comm, lm_launcher_check_count(comm.world_size, &err), &err);
    if (!status) status = lm_agree(&comm, body(&comm, argc, argv, &err), &err);
    int64_t exit_status = lm_program_end(status, &err);
    lm_watchdog_enter("the exit", -1);
    /* After this, every rank has written its results, and any of them may end the job. */
    lm_comm_all_reduce(&comm, &exit_status, 1, LM_I64, LM_REDUCE_MAX);
    lm_watchdog_enter_shutdown((int)exit_status);
    lm_comm_stop();
    lm_watchdog_stop();
    return (int)exit_status;
}
