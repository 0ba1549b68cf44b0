#include "common/base/program.h"

#include <signal.h>

#include "common/base/log.h"

void lm_program_start(const char *name) {
    lm_log_start(name, false);
    signal(SIGXFSZ, SIG_IGN);
}
