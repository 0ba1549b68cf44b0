/* Runs the chosen method over a model's parameters. */
#pragma once

#include "train/optimizers/method.h"

/* Zeroed means empty. */
typedef struct {
    lm_optimizer_options options;
    const lm_method *method;
    lm_model *model;
    lm_setup setup;
    lm_workspace workspace;
    lm_slot *slots; /* one for each of the model's parameters, in their order; those of frozen ones stay empty */
} lm_optimizer;

/* Adds the shared options and every method's own to the command line. */
void lm_optimizer_add_options(lm_optimizer *optimizer, lm_command *command);
/* After parsing: chooses the method, and fills in its defaults. */
LM_CHECKED lm_status lm_optimizer_resolve(lm_optimizer *optimizer, lm_error *err);
bool lm_method_has_group(const lm_method *method, const lm_option_group *group);
/* Whether the method of this name is the same but for its name. */
bool lm_method_continues(const lm_method *method, const char *name);
/* Names the flags that were set for other methods. */
void lm_optimizer_log_notices(const lm_optimizer *optimizer);

/* Takes the schedule, the rank and resets_moments from `setup`. The workspace is still open afterwards. */
LM_CHECKED lm_status lm_optimizer_declare(lm_optimizer *optimizer, lm_plan *plan, lm_model *model, lm_setup setup,
                                          lm_error *err);
/* Once, after the plan is committed. */
void lm_optimizer_prepare(lm_optimizer *optimizer);
void lm_optimizer_free(lm_optimizer *optimizer);

/* Before the passes of update number `update`: tells the model which gradients it will need. */
lm_step lm_optimizer_begin(lm_optimizer *optimizer, int64_t update);

/* Collective. The model holds loss_scale times the gradients, which are finite, and whose norm is given without that
 * factor. Gives the seconds that refreshes took, or NaN if none was due. */
double lm_optimizer_step(lm_optimizer *optimizer, lm_step *step, double gradient_norm, double loss_scale);
