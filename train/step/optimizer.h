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
    int64_t shared_bytes; /* that `precondition` broadcasts in an update */
} lm_optimizer;

/* Adds the shared options and every method's own to the command line. */
void lm_optimizer_add_options(lm_optimizer *optimizer, lm_command *command);
/* After parsing: chooses the method, and fills in its defaults. */
LM_CHECKED lm_status lm_optimizer_resolve(lm_optimizer *optimizer, lm_error *err);
/* Whether the method of this name is the same but for its name. */
bool lm_method_continues(const lm_method *method, const char *name);
/* Names the flags that were set for other methods. */
void lm_optimizer_log_notices(const lm_optimizer *optimizer);

/* Takes the schedule, the rank, resets_moments and narrow_state from `setup`. */
LM_CHECKED lm_status lm_optimizer_declare(lm_optimizer *optimizer, lm_plan *plan, lm_model *model, lm_setup setup,
                                          lm_error *err);
/* Says that lm_optimizer_for_each will bring other work to this slot, which uses the scratch that has just been
 * declared. */
void lm_optimizer_expect_rare_work(const lm_optimizer *optimizer, lm_slot *slot);
/* This comes after all scratch has been declared. A batch of modules gets up to `batch_bytes` of scratch, or what one
 * module needs if that is more. It refuses a method whose formulas do not suit their tensors. */
LM_CHECKED lm_status lm_optimizer_plan_batches(lm_optimizer *optimizer, int64_t batch_bytes, lm_error *err);
/* Undoes those, and keeps the options and the method. */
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

typedef void lm_slot_work(lm_slot *slot, lm_step *step, const void *context);

/* Collective. Does `work` for every held slot of the units, frozen ones too, in batches. Then it broadcasts what was
 * shared, whose bytes it gives, and renews the 16-bit copies of the weights that have changed. */
int64_t lm_optimizer_for_each(const lm_optimizer *optimizer, lm_step *step, lm_interval units, lm_phase phase,
                              lm_slot_work *work, const void *context);
/* Zeroes every slot's state and counter. */
void lm_optimizer_discard_state(const lm_optimizer *optimizer, lm_step *step);

/* The rest serves the files of this folder. */

lm_dtype lm_stored_dtype(const lm_state *state, const lm_setup *setup);

static inline bool lm_has_bf16_storage(const lm_setup *setup) {
    return setup->narrow_state || setup->model->storage.without_masters;
}

/* A slot has these buffers, and one for each state. */
enum { LM_SLOT_MODEL_BUFFERS = 3 };

/* Opening gives a slot its handles for step->phase. Closing records the rounding of its weight, if that is owed. */
void lm_slot_open(lm_slot *slot, const lm_step *step);
void lm_slot_close(lm_slot *slot, const lm_step *step);

typedef struct {
    lm_slot **first, **end;
} lm_slot_range;

lm_slot_range lm_optimizer_slots(const lm_optimizer *optimizer, lm_interval units);
/* Moves *module to the one that starts at its end. It gives false if `all` has no more. */
bool lm_next_module(lm_slot_range *module, lm_slot_range all);

/* Gives update number `update` as a method sees it, if the schedule's factor is this. */
lm_step lm_optimizer_step_at(lm_optimizer *optimizer, int64_t update, double schedule_factor);
/* Gives the work that calls the method's hook for a phase, with the method as its context, or NULL if it has none. */
lm_slot_work *lm_method_work(const lm_method *method, lm_phase phase);

static inline lm_interval lm_all_units(const lm_model *model) {
    return (lm_interval){0, model->parameters.unit_count};
}
