/* These are lm-shard's commands. Each takes its own words, with its name as the first, and answers --help. */
#pragma once

#include "common/base/error.h"

/* This shuffles, mixes and splits token files into datasets. */
LM_CHECKED lm_status lm_shard_command(int argc, char **argv, lm_error *err);

LM_CHECKED lm_status lm_info_command(int argc, char **argv, lm_error *err);
LM_CHECKED lm_status lm_verify_command(int argc, char **argv, lm_error *err);
LM_CHECKED lm_status lm_show_command(int argc, char **argv, lm_error *err);
