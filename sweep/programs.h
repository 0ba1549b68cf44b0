/* This module starts other programs. lmsuite's own are those that lie beside lm-sweep. */
#pragma once

#include <sys/types.h>

#include "sweep/words.h"

/* A name that starts with "lm-" is one of lmsuite's programs, and any other is looked for on PATH. The child writes to
 * these two descriptors, has no signal blocked, and is killed if lm-sweep dies. */
LM_CHECKED lm_status lm_programs_start(pid_t *child, const char *name, const json_t *words, int out, int log,
                                       lm_error *err);

/* This turns the wait status of a child whose log is `log` into ours, and its last line into the message. */
LM_CHECKED lm_status lm_programs_status(const char *name, int wait_status, const char *log, lm_error *err);

/* This runs a program to its end. The caller frees *out, its stdout, after a failure too. With `shows_log`, the stderr
 * of a program that succeeds is passed on. */
LM_CHECKED lm_status lm_programs_ask(char **out, const char *name, const json_t *words, bool shows_log, lm_error *err);

/* This has lm-train check the words, and maps the name of each optimizer and form of layer to its row of
 * --list_methods. */
LM_CHECKED lm_status lm_programs_list_methods(json_t **rows, const json_t *words, lm_error *err);

/* This gives the options that lm-train makes of the words on so many ranks. */
LM_CHECKED lm_status lm_programs_resolve(json_t **options, const json_t *words, int64_t ranks, lm_error *err);
