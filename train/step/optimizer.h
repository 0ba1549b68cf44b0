/* Runs the chosen method over what this rank holds of a model. */
#pragma once

#include "train/step/method.h"

/* Zeroed means empty. */
typedef struct {
    lm_optimizer_options options;
    const lm_method *method;
    lm_model *model;
    lm_setup setup;
    lm_workspace workspace;
    /* One of each for every parameter, in their order. A frozen one has no state. */
    lm_slot *slots;    /* this rank's rows; the weight's shape has none if it holds none */
    lm_slot *outlines; /* the whole parameter, with no memory, and with the types that files have */
    lm_slot **held;    /* the slots that have rows, unit by unit, with a projection's parts together */
    int held_count;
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

/* Takes the schedule, the rank, resets_moments and narrow_state from `setup`. The workspace is still open afterwards.
 */
LM_CHECKED lm_status lm_optimizer_declare(lm_optimizer *optimizer, lm_plan *plan, lm_model *model, lm_setup setup,
                                          lm_error *err);
/* Undoes that, and keeps the options and the method. */
void lm_optimizer_free(lm_optimizer *optimizer);

/* The entries of a parameter's whole state, in row-major order, that a rank holds. */
lm_interval lm_state_span(const lm_optimizer *optimizer, int parameter, int state, int rank);

/* An update is begun, takes its steps for all units in one call or in several, and is ended. All three are collective.
 * The first comes before the passes of update number `update`, and tells the model which gradients it will need. */
lm_step lm_optimizer_begin(lm_optimizer *optimizer, int64_t update);
/* The units' gradients, times gradient_scale, are those to step by. */
void lm_optimizer_step(lm_optimizer *optimizer, lm_step *step, lm_interval units, double gradient_scale);
void lm_optimizer_end(lm_optimizer *optimizer, lm_step *step);

/* What unscales and clips gradients that are loss_scale times too large, and whose true norm is given. */
double lm_optimizer_gradient_scale(const lm_optimizer *optimizer, double gradient_norm, double loss_scale);

/* lm_slot_of opens a slot, which gives it fp32 tensors, and closing stores them. */
lm_dtype lm_stored_dtype(const lm_state *state, const lm_setup *setup);
void lm_slot_close(lm_slot *slot, const lm_step *step);
/* Of a closed one. */
void lm_slot_discard_state(lm_slot *slot, lm_device *device);

/* Slots that are open together: all that are asked for, or as many modules as have room for their fp32 copies. */
typedef struct {
    lm_slot **first, **end;
} lm_open_slots;

/* Closes the slots in *open, which starts zeroed, and opens the units' next trained ones. False after the last. */
bool lm_optimizer_open_next(lm_open_slots *open, const lm_optimizer *optimizer, lm_step *step, lm_interval units);

static inline lm_interval lm_all_units(const lm_model *model) {
    return (lm_interval){0, model->parameters.unit_count};
}
