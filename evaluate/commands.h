/* These are lm-eval's commands. argv[0] is the command's word; each reads its own options and answers --help. */
#pragma once

#include "common/base/error.h"
#include "kernels/comm.h"

LM_CHECKED lm_status lm_evaluate(const lm_comm *comm, int argc, char **argv, lm_error *err);
LM_CHECKED lm_status lm_generate(const lm_comm *comm, int argc, char **argv, lm_error *err);
LM_CHECKED lm_status lm_choices(const lm_comm *comm, int argc, char **argv, lm_error *err);
LM_CHECKED lm_status lm_compare(const lm_comm *comm, int argc, char **argv, lm_error *err);
