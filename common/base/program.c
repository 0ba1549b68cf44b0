#include "common/base/program.h"

#include <signal.h>

#include "common/base/log.h"
#include "common/base/results.h"

void lm_program_start(const char *name) {
    lm_log_start(name, false);
    signal(SIGXFSZ, SIG_IGN);
}

int lm_program_end(lm_status status, lm_error *err) {
    return lm_report(status ? status : lm_flush_results(err), err);
}
