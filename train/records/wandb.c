#include "train/records/wandb.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"

static const char MESSAGE_START[] = "lm-wandb: ";
enum { POLL_MILLISECONDS = 20, MOST_BYTES_A_POLL = 1 << 16 };

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

/* A process with the launcher's variables could be taken for a rank. The caller frees the list, but not its texts. */
static char **environment_without_launcher(void) {
    static const char *const starts[] = {"PMI_", "PMIX_", "OMPI_", "HYDRA_", "HYDI_", "MPI_LOCAL", "MPIR_"};
    int64_t count = 0, kept = 0;
    while (environ[count])
        count++;
    char **variables = lm_alloc(count + 1, sizeof *variables);
    for (int64_t i = 0; i < count; i++) {
        bool is_launchers = false;
        for (int j = 0; j < LM_COUNT_OF(starts); j++)
            is_launchers |= starts_with(environ[i], starts[j]);
        if (!is_launchers) variables[kept++] = environ[i];
    }
    variables[kept] = NULL;
    return variables;
}

/* MPI and the GPU's driver open descriptors without O_CLOEXEC, and a launcher waits until its own are closed. */
static void pass_only(posix_spawn_file_actions_t *actions, int socket) {
    for (int stream = 0; stream <= STDERR_FILENO; stream++)
        posix_spawn_file_actions_adddup2(actions, socket, stream);
    lm_path_list names;
    lm_list_folder(&names, "/proc/self/fd", NULL);
    for (int64_t i = 0; i < names.count; i++) {
        int descriptor = (int)strtol(names.items[i], NULL, 10);
        if (descriptor > STDERR_FILENO) posix_spawn_file_actions_addclose(actions, descriptor);
    }
    lm_path_list_free(&names);
}

/* The result is 0 or an errno. posix_spawn does not copy the address space, as fork would, so it is safe beside threads
 * and pinned memory. A session of its own keeps the terminal's and mpiexec's signals from the companion, and the mask
 * those that SLURM sends to every process. */
static int spawn(pid_t *pid, char *const *words, int socket) {
    sigset_t blocked;
    sigemptyset(&blocked);
    for (const int *number = (const int[]){SIGUSR1, SIGUSR2, SIGTERM, SIGINT, SIGHUP, 0}; *number; number++)
        sigaddset(&blocked, *number);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    pass_only(&actions, socket);
    char **variables = environment_without_launcher();
    int code = posix_spawn(pid, words[0], &actions, &attributes, words, variables);
    free(variables);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return code;
}

static void warn(const lm_wandb *wandb, const char *cause) {
    lm_log("warning: %s; the run is unharmed, and this sends what wandb lacks: lm-wandb %s", cause,
           lm_shell_path(wandb->save_dir.text).text);
}

void lm_wandb_start(lm_wandb *wandb, const char *save_dir, double timeout) {
    *wandb = (lm_wandb){.save_dir = lm_path_of("%s", save_dir)};
    lm_path program = lm_path_in_prefix("bin/lm-wandb"), option = lm_path_of("--with_job=%.17g", timeout);
    lm_path folder = lm_path_of("%s%s", save_dir[0] == '-' ? "./" : "", save_dir);
    int ends[2], code = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 ? 0 : errno;
    if (code == 0) {
        code = spawn(&wandb->pid, (char *const[]){program.text, option.text, folder.text, NULL}, ends[1]);
        close(ends[1]);
        wandb->socket = ends[0];
        if (code == 0) return;
        close(ends[0]);
    }
    wandb->pid = 0;
    warn(wandb, lm_path_of("cannot start %s: %s", program.text, strerror(code)).text);
}

static void take_line(lm_wandb *wandb) {
    wandb->line[wandb->line_bytes] = '\0';
    wandb->line_bytes = 0;
    if (starts_with(wandb->line, MESSAGE_START))
        lm_log("wandb: %s", wandb->line + strlen(MESSAGE_START));
    else if (wandb->line[0])
        snprintf(wandb->stray_line, sizeof wandb->stray_line, " (%.190s)", wandb->line);
}

static void read_lines(lm_wandb *wandb) {
    char piece[4096];
    ssize_t bytes;
    for (ssize_t total = 0; total < MOST_BYTES_A_POLL; total += bytes) {
        if ((bytes = recv(wandb->socket, piece, sizeof piece, MSG_DONTWAIT)) <= 0) return;
        for (ssize_t i = 0; i < bytes; i++)
            if (piece[i] == '\n')
                take_line(wandb);
            else if (wandb->line_bytes + 1 < sizeof wandb->line)
                wandb->line[wandb->line_bytes++] = piece[i];
    }
}

static void forget(lm_wandb *wandb) {
    close(wandb->socket);
    wandb->pid = 0;
}

/* Under --with_job, lm-wandb exits 0 after any failure that it has explained itself. */
void lm_wandb_poll(lm_wandb *wandb) {
    if (!wandb->pid) return;
    int ending = 0;
    bool has_ended = waitpid(wandb->pid, &ending, WNOHANG) != 0;
    read_lines(wandb);
    if (!has_ended) return;
    forget(wandb);
    if (WIFSIGNALED(ending))
        warn(wandb, lm_path_of("lm-wandb was killed (%s)", strsignal(WTERMSIG(ending))).text);
    else if (WEXITSTATUS(ending) != 0)
        warn(wandb, lm_path_of("lm-wandb ended with status %d%s, so check that LMSUITE_PYTHON or python3 is a Python "
                               "3.10 or later with a sound wandb package",
                               WEXITSTATUS(ending), wandb->stray_line)
                        .text);
}

void lm_wandb_finish(lm_wandb *wandb, lm_status status, double seconds) {
    if (!wandb->pid) return;
    lm_path word = lm_path_of("%d\n", (int)status);
    send(wandb->socket, word.text, strlen(word.text), MSG_DONTWAIT | MSG_NOSIGNAL);
    shutdown(wandb->socket, SHUT_WR);
    for (double deadline = lm_now() + seconds; wandb->pid && lm_now() < deadline; lm_wandb_poll(wandb))
        poll(NULL, 0, POLL_MILLISECONDS);
    if (!wandb->pid) return;
    kill(-wandb->pid, SIGKILL); /* It is not reaped, since one that hangs in a file system does not die at once. */
    forget(wandb);
    warn(wandb, lm_path_of("wandb did not finish within %.3g s of the job's end (--report_timeout)", seconds).text);
}
