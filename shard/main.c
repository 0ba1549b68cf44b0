#include <signal.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"
#include "shard/commands.h"
#include "shard/meter.h"

static lm_status run_command(int argc, char **argv, lm_error *err) {
    static const struct {
        const char *name;
        lm_status (*run)(int argc, char **argv, lm_error *err);
    } commands[] = {{"info", lm_info_command}, {"verify", lm_verify_command}, {"show", lm_show_command}};
    for (int i = 0; i < LM_COUNT_OF(commands) && argc > 1; i++)
        if (strcmp(argv[1], commands[i].name) == 0) return commands[i].run(argc - 1, argv + 1, err);
    return lm_shard_command(argc, argv, err);
}

int main(int argc, char **argv) {
    lm_error err;
    lm_log_start("lm-shard", false);
    signal(SIGXFSZ, SIG_IGN); /* a file size limit is then a write error, which is cleaned up after */
    lm_status status = run_command(argc, argv, &err);
    if (!status) status = lm_flush_results(&err);
    int exit_status = lm_report(status, &err);
    if (status) lm_obey_stop_signal();
    return exit_status;
}
