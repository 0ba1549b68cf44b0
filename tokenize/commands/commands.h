/* These are lm-tokenize's commands. argv[0] is the command's word; each reads its own options and answers --help. */
#pragma once

#include "common/base/error.h"

LM_CHECKED lm_status lm_tokenize_command(int argc, char **argv, lm_error *err);
LM_CHECKED lm_status lm_train_command(int argc, char **argv, lm_error *err);
LM_CHECKED lm_status lm_encode_command(int argc, char **argv, lm_error *err);
LM_CHECKED lm_status lm_decode_command(int argc, char **argv, lm_error *err);
