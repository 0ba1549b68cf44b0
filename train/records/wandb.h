/* Under --report_to wandb, rank 0 starts lm-wandb, which reads the run's records and sends them on. Nothing here can
 * fail a run, and only lm_wandb_finish waits. */
#pragma once

#include <sys/types.h>

#include "common/base/paths.h"

/* A zeroed companion is not running. */
typedef struct {
    pid_t pid;
    int socket; /* The other end is the companion's stdin, stdout and stderr. */
    lm_path save_dir;
    char line[2048]; /* This is the start of a line that has not ended yet. */
    size_t line_bytes;
    char stray_line[200]; /* This is its last line that was no message, such as the end of a traceback. */
} lm_wandb;

/* The records must have been opened, so that a resume has cut them back. If the job is killed, the companion goes on
 * for at most `timeout` seconds. */
void lm_wandb_start(lm_wandb *wandb, const char *save_dir, double timeout);

/* This copies the companion's messages to the log, and says so if it has died. */
void lm_wandb_poll(lm_wandb *wandb);

/* This tells the companion how the job ended, and gives it `seconds` for the last steps before it is killed. The job
 * has to wait, since SLURM kills whatever a task leaves behind. */
void lm_wandb_finish(lm_wandb *wandb, lm_status status, double seconds);
