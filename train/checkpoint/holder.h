/* Who holds a claim on a save_dir, and what another process can tell of that one without waiting. */
#pragma once

#include "common/base/files.h"
#include "common/base/json.h"

/* This process. It may be silent for `timeout` seconds before it counts as dead. */
json_t *lm_holder_of_self(const char *save_dir, double timeout);

/* Each takes NULL for a holder whose record cannot be read. */
lm_path lm_holder_text(const json_t *holder);
double lm_holder_timeout(const json_t *holder, double fallback);

/* Unknown for a process on another machine or in another container, or one that may hold another folder. */
typedef enum { LM_LIFE_UNKNOWN, LM_ALIVE, LM_DEAD } lm_life;

lm_life lm_holder_life(const json_t *holder, const json_t *self);

/* By SLURM's job id and count of restarts. */
typedef enum { LM_OTHER_JOB, LM_SAME_JOB, LM_BEFORE_REQUEUE } lm_kinship;

lm_kinship lm_holder_kinship(const json_t *holder, const json_t *self);
