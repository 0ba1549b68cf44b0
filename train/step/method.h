/* A method is one file that fills an lm_method, and one row in the registry, both in train/optimizers/. It declares
 * its options and its tensors; help, saved settings, allocation and checkpoints follow from that.
 * docs/add-an-optimizer.md has an example. */
#pragma once

#include "common/base/command.h"
#include "common/model/model.h"
#include "train/step/schedule.h"
#include "train/step/workspace.h"

/* What most methods share. */
typedef struct {
    int optimizer; /* the row of the registry */
    double weight_decay, grad_clipping, adam_beta1, adam_beta2, adam_eps;
} lm_optimizer_options;

enum { LM_MAX_STATES = 8, LM_MAX_METHOD_GROUPS = 6, LM_MAX_METHODS = 64 };

/* What is fixed for the run. */
typedef struct {
    const lm_optimizer_options *options;
    const lm_schedule *schedule;
    const lm_model *model;
    int64_t rank;        /* --rank */
    bool resets_moments; /* ReLoRA will zero or prune them */
    bool narrow_state;   /* fp32 state is kept in bf16 */
    lm_plan *plan;
    lm_workspace *workspace;
} lm_setup;

typedef struct {
    const char *name;
    lm_tensor *tensor; /* the method's view */
    lm_tensor stored;  /* between updates: the same memory, or bf16 */
    bool is_moment, keeps_dtype;
} lm_state;

/* One parameter with its state. It is whole, but for the embedding and the head under a split_grain. */
typedef struct {
    const lm_setup *setup;
    const lm_parameter *parameter;
    bool is_target;   /* a matrix that low-rank methods act on: a projection's W or factor, but not SLTrain's B */
    lm_tensor weight; /* fp32; shaped when `declare` runs, but with no memory yet */
    int64_t steps;    /* the counter t; the method advances it */
    void *own;        /* the method's own_bytes, zeroed */

    /* A method that `projects_only` points these at the states that hold P[m, r] and Q[r, n], if it has them. */
    const lm_tensor *left_basis, *right_basis;

    lm_state states[LM_MAX_STATES];
    int state_count;
    lm_tensor raw_gradient; /* times gradient_scale, which unscales and clips; see lm_slot_gradient */
    double gradient_scale;
    lm_tensor unrounded;        /* see lm_slot_take_rounded */
    bool gradient_is_projected; /* by --project_early */
    int first_buffer;           /* of the recorder's, for the weight, the gradient, the 16-bit weight and the states */
    int64_t scratch_bytes;
    int64_t module_bytes; /* in a module's first slot: the most of the arena that the module takes */
    bool has_rare_work;   /* see lm_optimizer_expect_rare_work */
} lm_slot;

/* The parts of an update. The phase in which slots are opened selects their draws for stochastic rounding, so the
 * numbers are fixed, and are not the order. */
typedef enum { LM_PHASE_UPDATE, LM_PHASE_CYCLES, LM_PHASE_REFRESH, LM_PHASE_PRECONDITION } lm_phase;

/* One update, as a method sees it. */
typedef struct {
    lm_device *device; /* it records the calls, and runs those of many slots together; see recorder.h */
    const lm_optimizer_options *options;
    const lm_setup *setup;
    lm_workspace *workspace;
    lm_slot *slots;         /* in the order of the model's parameters */
    int64_t update;         /* k, from 1 */
    double schedule_factor; /* f(k - 1) */
    double lr;              /* --lr times that */
    double decay;           /* 1 - lr * weight_decay */
    bool discard_state;     /* set it to zero every slot's state and counter after this update */
    bool refreshes;         /* some slot does, on some rank */
    double refresh_seconds;
    int64_t shared_bytes; /* that `precondition` has broadcast */
    lm_phase phase;
    bool is_dry_run; /* the run is being planned, and no call will run; costly work on the host can be left out */
} lm_step;

typedef struct {
    const char *name, *summary;
    /* Its own options, parsed into static structs. Methods that have options in common name the same group. */
    const lm_option_group *option_groups[LM_MAX_METHOD_GROUPS];
    double default_eps;                 /* of --adam_eps; 0 means that the method reads no --adam option */
    double (*choose_default_eps)(void); /* optional: replaces default_eps, once the options are parsed */
    bool plain_factors; /* its paper's layers are y = B A x from a Xavier start, so those are the defaults */
    bool moves_golore_layers;
    bool per_layer;         /* its name asks for --per_layer */
    bool projects_only;     /* between refreshes, a target's gradient is read by lm_projector_down alone */
    bool quantizes_moments; /* its large tensors keep their moments as 8-bit codes */
    size_t own_bytes;

    /* Optional: says that a regular tensor's step treats each run of this many elements on its own, and keeps state of
     * the tensor's shape or one entry a run. Then sharding can split the embedding and the head. */
    int64_t (*split_grain)(void);

    /* A method that projects gradients returns the rank of its projection, or 0 if this run has none. */
    int64_t (*projection_rank)(const lm_setup *setup);
    /* A method that reads one of the schedule's options returns its name, so that it is not reported as unused. */
    const char *(*schedule_option)(const lm_schedule *schedule);

    /* Optional: refuses settings, and says which have no effect. */
    lm_status (*check)(const lm_setup *setup, lm_error *err);
    void (*log_notices)(const lm_setup *setup);
    void (*declare)(lm_slot *slot);
    /* For a batch of slots, an update calls `refresh` where it is due, then `precondition`, and then `update`.
     * The first two are optional, and are for costly work that the ranks divide with lm_take_turn and lm_share.
     * A refresh is rare, and is timed. */
    bool (*refresh_is_due)(const lm_slot *slot, const lm_step *step);
    void (*refresh)(lm_slot *slot, lm_step *step);
    void (*precondition)(lm_slot *slot, lm_step *step);
    void (*update)(lm_slot *slot, lm_step *step);
} lm_method;

/* Ends with NULL. */
extern const lm_method *const lm_methods[];

/* *tensor, which lies in slot->own, becomes zeros of this shape, saved in checkpoints under `name`. */
void lm_declare_state(lm_slot *slot, lm_tensor *tensor, const char *name, lm_dtype dtype, int64_t rows, int64_t cols);
/* The same for a running average of the gradient, which ReLoRA's resets clear. */
void lm_declare_moment(lm_slot *slot, lm_tensor *tensor, const char *name, lm_dtype dtype, int64_t rows, int64_t cols);
/* A moment of one row that stays fp32 under --state_dtype. */
void lm_declare_scales(lm_slot *slot, lm_tensor *tensor, const char *name, int64_t count);
/* *tensor becomes fp32 scratch with any content, which lasts for one call of `refresh`, `precondition` or `update`. */
void lm_declare_scratch(const lm_setup *setup, lm_tensor *tensor, int64_t rows, int64_t cols);

/* Averaged over the ranks and clipped. The method may overwrite it. */
lm_tensor lm_slot_gradient(lm_slot *slot, const lm_step *step);

/* Gives the gradient's memory as a tensor of the same shape and of this float type. Once the gradient has been used, it
 * can carry a result from `precondition` to `update`. */
lm_tensor lm_slot_gradient_memory(const lm_slot *slot, lm_dtype dtype);

/* The model's 16-bit copy of the weight, absent in fp32. A method that takes it must write the new weight to it, and so
 * saves a pass over memory. */
lm_tensor lm_slot_take_rounded(lm_slot *slot);

void lm_slot_zero_moments(const lm_slot *slot, lm_device *device);

/* Gives the slot of another part of the projection that is being updated. That part may be frozen, and its
 * weight may be changed. */
lm_slot *lm_slot_of(const lm_step *step, const lm_parameter *parameter);

/* A split_grain, for element-wise steps. */
int64_t lm_any_split(void);

/* The stream of draws for one purpose (kernels/random.h), name and update. */
uint64_t lm_update_key(uint64_t seed, int purpose, const char *name, int64_t update);
