#include "common/base/program.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/results.h"

/* The next file to be opened would get a closed stream's descriptor, and the results or the log would go into it.
 * /dev/null takes the descriptor instead, opened the wrong way round so that using the stream still fails. */
static void reserve_standard_streams(void) {
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", descriptor == STDIN_FILENO ? O_WRONLY : O_RDONLY);
}

/* This runs before the libraries' constructors, since those of MPI open files. */
__attribute__((section(".preinit_array"), used)) static void (*const reserve_streams)(void) = reserve_standard_streams;

const char *lm_version(void) {
    return LM_VERSION;
}

void lm_program_start(const char *name) {
    lm_log_start(name, false);
    signal(SIGXFSZ, SIG_IGN);
}

int lm_program_end(lm_status status, lm_error *err) {
    return lm_report(status ? status : lm_finish_results(err), err);
}

static const lm_subcommand NONE[] = {{NULL}};
static const lm_subcommand *offered = NONE;

const lm_subcommand *lm_subcommands(void) {
    return offered;
}

lm_status lm_subcommand_run(const lm_subcommand *table, const lm_comm *comm, int argc, char **argv, lm_error *err) {
    const lm_subcommand *row = table;
    while (row->word && (argc < 2 || strcmp(argv[1], row->word) != 0))
        row++;
    offered = row->word ? NONE : table;
    if (row->word) argc--, argv++;
    return row->run ? row->run(argc, argv, err) : row->run_on_ranks(comm, argc, argv, err);
}
