/* The optimizer runs the chosen method over this rank's shard of a model. optimizer_options.c chooses the method,
 * optimizer_state.c plans its memory, and optimizer.c takes its steps. */
#pragma once

#include "train/sharding/gradient_pool.h"
#include "train/step/method.h"

/* A module is the slots that are stepped together: all tensors of one linear layer, or one other tensor. */
typedef struct {
    lm_slot *slots[LM_PARTS];
    int slot_count;
    int64_t arena_bytes; /* The module's scratch and fp32 copies take at most this much. */
} lm_module;

/* A zeroed optimizer is empty. */
typedef struct {
    lm_optimizer_options options;
    lm_command *command; /* The options have been added to this. */
    const lm_method *method;
    lm_model *model;
    lm_setup setup;
    lm_workspace workspace;
    /* These two arrays have a slot for every parameter, in the model's order. A frozen parameter has no state. */
    lm_slot *slots;       /* A slot here has the rows of the local shard, which may be none. */
    lm_slot *whole_slots; /* A slot here has the unsharded shapes and the types that checkpoints have, and no memory. */
    lm_module *modules;   /* The modules of the local shard are in the order of their units. */
    int module_count;
    int64_t shared_bytes;        /* `precondition` broadcasts this many bytes in each step. */
    bool has_evaluation_weights; /* Some slot, on some rank, has declared an evaluation weight. */
    bool is_swapped;             /* The model has the evaluation weights now. */

    lm_gradient_bases *bases; /* Each linear layer has these under early projection, and otherwise this is NULL. */
    bool requests_refresh;    /* This step asks backward for other gradients than usual, for a refresh. */
    bool requests_whole;      /* Backward has been asked for whole gradients in place of projected ones. */
    lm_gradient_pool pool;    /* This is empty unless the storage has pooled_gradients. */
} lm_optimizer;

/* The next five functions are in optimizer_options.c. */

/* This adds the common options and those of every method to the command line. */
void lm_optimizer_add_options(lm_optimizer *optimizer, lm_command *command);
/* This chooses the method once the options are parsed, and fills in its defaults. */
LM_CHECKED lm_status lm_optimizer_resolve(lm_optimizer *optimizer, lm_error *err);
/* A method can continue from the state of the method called `name` if it has the same `declare` and `update`. */
bool lm_method_continues(const lm_method *method, const char *name);
bool lm_method_has_option(const lm_method *method, const char *name);
/* This returns the name of the option that is the method's main learning rate. */
const char *lm_method_main_lr(const lm_method *method);
/* This returns what multiplies the peak learning rate in this step, under the method's own schedule if it has one. */
double lm_method_schedule_factor(const lm_method *method, const lm_schedule *schedule, int64_t step_number);
/* This logs the options that were given but belong to other methods. */
void lm_optimizer_log_notices(const lm_optimizer *optimizer);

/* The next five functions are in optimizer_state.c. */

/* This adds the local shard's state to the plan. The caller fills in the setup's shards, groups, schedule, rank,
 * resets_moments and bf16_state. */
LM_CHECKED lm_status lm_optimizer_declare(lm_optimizer *optimizer, lm_plan *plan, lm_setup setup, lm_error *err);
/* The caller will bring work of its own to this slot through lm_optimizer_for_each, and has just declared the scratch
 * that the work needs. */
void lm_optimizer_expect_rare_work(const lm_optimizer *optimizer, lm_slot *slot);
/* This sizes the arena by a dry run, once all scratch has been declared. A batch of modules gets up to `batch_bytes`,
 * or what one module needs if that is more. A method is refused if the dry run shows a mistake in its calls. */
LM_CHECKED lm_status lm_optimizer_plan_batches(lm_optimizer *optimizer, int64_t batch_bytes, lm_error *err);
/* This undoes lm_optimizer_declare, and keeps the options and the method. */
void lm_optimizer_free(lm_optimizer *optimizer);
/* This returns the entries of a parameter's unsharded state, in row-major order, that are in the shard of `rank`. */
lm_interval lm_state_span(const lm_optimizer *optimizer, int parameter, int state, int rank);

/* The next five functions are in gradient_requests.c. */

/* This tells the model which gradients the backward pass of a step must compute. */
void lm_request_gradients(lm_optimizer *optimizer, bool refreshes);
/* This asks for the whole gradient of every parameter that can have one, and returns whether the step's own passes
 * would not show them all. */
bool lm_request_whole_gradients(lm_optimizer *optimizer);
/* Under early projection, this gives every target its bases, whatever the step needs. */
void lm_request_projected_gradients(lm_optimizer *optimizer);

/* This comes after lm_optimizer_declare, and before the model plans its activations. `spare_bytes` is for
 * lm_gradient_pool_plan. */
void lm_early_projection_plan(lm_optimizer *optimizer, int64_t spare_bytes);
/* This collective call gives every rank's backward pass the present bases. It does nothing without early projection. */
void lm_early_projection_publish(const lm_optimizer *optimizer);

/* The remaining functions are in optimizer.c. */

/* A step is begun before its forward pass, so that the model learns which gradients it will need. lm_optimizer_step
 * then covers all units, in one call or in several, and lm_optimizer_end closes the step. All three are collective.
 * The method sees the units' gradients times `gradient_scale`. */
lm_step lm_optimizer_begin(lm_optimizer *optimizer, int64_t step_number);
void lm_optimizer_step(lm_optimizer *optimizer, lm_step *step, lm_interval units, double gradient_scale);
void lm_optimizer_end(lm_optimizer *optimizer, lm_step *step);

/* This collective call comes before lm_optimizer_step, once the pool has the whole gradients of these units. It
 * refreshes their targets' bases where that is due, and stores the projected gradients. */
void lm_optimizer_project(lm_optimizer *optimizer, lm_step *step, lm_interval units);

typedef void lm_slot_work(lm_slot *slot, lm_step *step, const void *context);

/* This collective calls `work` for every local slot, frozen ones too. It then broadcasts the results that were named to
 * lm_share, and renews the 16-bit copies of changed weights. */
void lm_optimizer_for_each(const lm_optimizer *optimizer, lm_step *step, lm_phase phase, lm_slot_work *work,
                           const void *context);
/* This returns every slot's state and counter to their start. */
void lm_optimizer_discard_state(const lm_optimizer *optimizer, lm_step *step);

/* Where the method has evaluation weights, these copy the local shard's weights to them, and swap the two exactly.
 * Neither call is collective. */
void lm_optimizer_init_evaluation_weights(lm_optimizer *optimizer);
void lm_optimizer_swap_weights(lm_optimizer *optimizer);

/* This records the calls that the method makes for one module, in one phase of the step with this number. It serves the
 * dry run, so the slots need no memory. */
void lm_optimizer_record_dry_run(lm_optimizer *optimizer, const lm_module *module, int64_t step_number, lm_phase phase);

static inline lm_dtype lm_stored_dtype(const lm_state *state, const lm_setup *setup) {
    if (state->is_evaluation_weight) return setup->shards->storage.without_masters ? setup->model->dtype : LM_F32;
    return setup->bf16_state && !state->keeps_dtype ? LM_BF16 : state->tensor->dtype;
}

/* This gives the shape that a state has in checkpoints. */
static inline lm_tensor lm_saved_shape(const lm_state *state) {
    return state->listed_entries > 0 ? (lm_tensor){NULL, LM_I32, 1, state->listed_entries} : state->stored;
}

/* `precondition` may leave a result for `update` in the gradient's memory. For a bf16 gradient that is its fp32 copy,
 * so each batch stays open between the two. */
static inline bool lm_optimizer_carries_in_copies(const lm_optimizer *optimizer) {
    return optimizer->method->precondition && optimizer->setup.shards->storage.bf16_gradients;
}

static inline lm_interval lm_all_units(const lm_model *model) {
    return (lm_interval){0, model->parameters.unit_count};
}

/* A slot's first recorder buffers are its weight, its gradient, its 16-bit weight and its projected gradient. Its
 * states follow. */
enum { LM_PROJECTED_BUFFER = 3, LM_SLOT_MODEL_BUFFERS };
