#include "sweep/programs.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/files.h"
#include "common/base/memory.h"

enum { CANNOT_START = 127, LOG_TAIL_BYTES = 4096 };

static _Noreturn void become(char **argv, pid_t parent, int out, int log) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    /* An orphan would keep its lease, and the same command could not carry on. */
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent && dup2(out, STDOUT_FILENO) >= 0 &&
        dup2(log, STDERR_FILENO) >= 0)
        execvp(argv[0], argv);
    dprintf(log, "%s: cannot be started: %s; build or install all of lmsuite\n", argv[0], strerror(errno));
    _exit(CANNOT_START);
}

lm_status lm_programs_start(pid_t *child, const char *name, const json_t *words, int out, int log, lm_error *err) {
    bool is_ours = strncmp(name, "lm-", strlen("lm-")) == 0;
    lm_path program = is_ours ? lm_path_in_prefix(lm_path_join("bin", name).text) : lm_path_of("%s", name);
    char **argv = lm_words_argv(program.text, words);
    pid_t parent = getpid();
    *child = fork();
    if (*child == 0) become(argv, parent, out, log);
    lm_status status = *child > 0 ? LM_OK : lm_fail(err, "%s: cannot be started: %s", name, strerror(errno));
    free((void *)argv);
    return status;
}

static lm_path last_line(const char *path) {
    char tail[LOG_TAIL_BYTES] = {0};
    lm_input in = {0};
    lm_error unused;
    int64_t bytes = lm_input_open(&in, path, &unused) ? 0 : in.bytes < LOG_TAIL_BYTES ? in.bytes : LOG_TAIL_BYTES - 1;
    if (bytes > 0 && lm_input_read(&in, tail, in.bytes - bytes, bytes, &unused) == LM_OK && tail[bytes - 1] == '\n')
        tail[bytes - 1] = '\0';
    lm_input_close(&in);
    const char *newline = strrchr(tail, '\n');
    return lm_path_of("%s", newline ? newline + 1 : tail);
}

lm_status lm_programs_status(const char *name, int wait_status, const char *log, lm_error *err) {
    if (WIFSIGNALED(wait_status)) return lm_fail(err, "%s was killed: %s", name, strsignal(WTERMSIG(wait_status)));
    int code = WEXITSTATUS(wait_status);
    if (code == 0) return LM_OK;
    lm_path line = last_line(log), prefix = lm_path_of("%s: error: ", name);
    size_t skipped = strncmp(line.text, prefix.text, strlen(prefix.text)) == 0 ? strlen(prefix.text) : 0;
    lm_error_set(err, "%s", line.text[0] ? line.text + skipped : lm_path_of("%s exited with %d", name, code).text);
    return code == LM_BAD_INPUT || code == LM_STOPPED ? (lm_status)code : LM_FAILED;
}

static char *text_in(int descriptor) {
    off_t bytes = lseek(descriptor, 0, SEEK_END);
    char *text = lm_alloc(bytes > 0 ? bytes + 1 : 1, 1);
    if (bytes > 0 && pread(descriptor, text, (size_t)bytes, 0) != bytes) text[0] = '\0';
    return text;
}

lm_status lm_programs_ask(char **out, const char *name, const json_t *words, bool shows_log, lm_error *err) {
    int output = memfd_create("stdout", MFD_CLOEXEC), log = memfd_create("stderr", MFD_CLOEXEC), wait_status = 0;
    pid_t child = 0;
    lm_status status = output >= 0 && log >= 0 ? lm_programs_start(&child, name, words, output, log, err)
                                               : lm_fail(err, "%s: cannot be started: %s", name, strerror(errno));
    if (!status && waitpid(child, &wait_status, 0) < 0) status = lm_fail(err, "%s: %s", name, strerror(errno));
    if (!status) status = lm_programs_status(name, wait_status, lm_path_of("/proc/self/fd/%d", log).text, err);
    *out = text_in(output);
    char *logged = text_in(log);
    if (!status && shows_log) fputs(logged, stderr);
    free(logged);
    if (output >= 0) close(output);
    if (log >= 0) close(log);
    return status;
}

/* The question comes first, so that it is never taken for the value of a last option that lacks one. */
static lm_status ask_lm_train(char **out, json_t *question, const json_t *words, lm_error *err) {
    lm_words_add_all(question, words);
    lm_status status = lm_programs_ask(out, "lm-train", question, false, err);
    json_decref(question);
    return status;
}

lm_status lm_programs_list_methods(json_t **rows, const json_t *words, lm_error *err) {
    char *out, *rest;
    lm_status status = ask_lm_train(&out, json_pack("[s]", "--list_methods=true"), words, err);
    *rows = json_object();
    for (char *line = strtok_r(out, "\n", &rest); line && !status; line = strtok_r(NULL, "\n", &rest)) {
        json_t *row = json_loads(line, 0, NULL);
        json_object_set_new(*rows, json_string_value(json_object_get(row, "name")), row);
    }
    free(out);
    return status;
}

lm_status lm_programs_resolve(json_t **options, const json_t *words, int64_t ranks, lm_error *err) {
    char *out;
    lm_path rank_count = lm_path_of("--ranks=%" PRId64, ranks);
    lm_status status =
        ask_lm_train(&out, json_pack("[s, s, s]", "--print_options", "--plan", rank_count.text), words, err);
    *options = status ? NULL : json_loads(out, 0, NULL);
    free(out);
    if (status || json_is_string(json_object_get(*options, "optimizer"))) return status;
    return lm_refuse(err, "lm-train takes these arguments for a question; give it to lm-train itself");
}
