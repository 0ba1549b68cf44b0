/* This is the interface of an optimizer. A method is one file that fills an lm_method, and one row in the registry,
 * both in train/optimizers/. It declares its options and its state, and gets help, saved settings, memory, checkpoints
 * and sharding from those. docs/add-an-optimizer.md walks through examples/optimizers/rmsprop.c. */
#pragma once

#include "common/base/command.h"
#include "train/sharding/shards.h"
#include "train/step/param_groups.h"
#include "train/step/schedule.h"
#include "train/step/workspace.h"

/* These options belong to no single method. */
typedef struct {
    int optimizer; /* This is the chosen method's index in lm_methods. */
    double weight_decay, grad_clipping, adam_beta1, adam_beta2, adam_eps;
    const char *param_group; /* This has one group a line, or is NULL. */
} lm_optimizer_options;

enum { LM_MAX_STATES = 8, LM_MAX_METHOD_GROUPS = 6, LM_MAX_METHODS = 64, LM_MAX_LOGGED = 8 };

/* The setup holds what is fixed for the whole run. */
typedef struct {
    const lm_optimizer_options *options;
    const lm_schedule *schedule;
    const lm_model *model;
    const lm_shards *shards;
    const lm_param_groups *groups;
    int64_t rank;        /* This is --rank, the rank of factors and projections. */
    bool resets_moments; /* ReLoRA will zero or prune the moments. */
    bool bf16_state;     /* State that is declared in fp32 is stored in bf16. */
    lm_plan *plan;
    lm_workspace *workspace;
} lm_setup;

/* A state is one tensor that a method keeps from step to step, as an entry of PyTorch's optimizer.state[p] is. */
typedef struct {
    const char *name;
    lm_tensor *tensor;         /* The method sees the state through this, in the type that it declared. */
    lm_tensor stored;          /* This is the memory that holds the state between steps, which may be bf16. */
    bool is_moment;            /* ReLoRA's resets clear it, and it is rounded stochastically. */
    bool keeps_dtype;          /* --state_dtype does not apply to it. */
    bool is_evaluation_weight; /* It is stored as the weight is, so that the two can be swapped exactly. */
    bool lies_in_gradient;     /* It has no memory of its own, and lasts only from one step to the next. */
    int64_t listed_entries; /* If this is positive, the state is a bit mask, and files have so many indices for it. */
} lm_state;

/* A slot is one parameter with its optimizer state. Sharding gives a rank all of it or none, except that the embedding
 * and the head are split by rows if the method has a split_grain. */
typedef struct {
    const lm_setup *setup;
    const lm_parameter *parameter;
    bool is_target;   /* The method's matrix rule applies. A group may make the embedding or the head a target. */
    bool is_excluded; /* The user has turned the rule off, which matters where a rule covers more than the targets. */
    /* A group sets the tensor's weight decay, which wins over a method's own rule for such tensors. */
    bool has_group_decay;
    lm_tensor weight; /* The weight is fp32. While `declare` runs, it has a shape and no memory. */
    int64_t steps;    /* This is the counter t of bias correction. The method advances it, and checkpoints save it. */
    void *own;        /* The method has own_bytes here, which start as zeros. */

    /* A method that `projects_only` points these at the states that hold P[m, r] and Q[r, n], if it has them. */
    const lm_tensor *left_basis, *right_basis;

    /* The true gradient is gradient_scale * raw_gradient, where the scale clips and undoes the loss scale. A method
     * that folds the scale into a kernel of its own saves the pass that lm_slot_gradient makes. */
    lm_tensor raw_gradient;
    double gradient_scale;
    bool gradient_is_projected; /* Under --project_early, raw_gradient is already in the bases. */

    /* The optimizer keeps the rest, and a method does not change it. */
    double lr_scale, weight_decay; /* A method sees these through the step. */
    lm_state states[LM_MAX_STATES];
    int state_count;
    lm_tensor stale_copy;  /* This is the model's 16-bit weight, until lm_slot_take_rounded hands it out. */
    int first_buffer;      /* The slot's tensors are bound to consecutive buffers of the recorder, from this one. */
    int64_t scratch_bytes; /* The slot's scratch takes this much of the arena. */
    lm_tensor projection_scratch[2]; /* In a window, these hold the gradient after each of its bases. */
    bool has_rare_work;              /* lm_optimizer_expect_rare_work has named the slot. */
} lm_slot;

/* A step has these phases. A phase's number selects its draws for stochastic rounding, so the numbers must not change,
 * and they are not the order in which the phases run. */
typedef enum { LM_PHASE_UPDATE, LM_PHASE_CYCLES, LM_PHASE_REFRESH, LM_PHASE_PRECONDITION } lm_phase;

typedef struct lm_method_log lm_method_log;

/* This is one optimizer step, as a method sees it. During a call for a slot, schedule_factor and lr include the
 * lr_scale of its parameter groups, and decay and options->weight_decay follow their weight_decay. */
typedef struct {
    lm_device *device; /* It records the calls, and runs those of many slots together, as recorder.h describes. */
    const lm_optimizer_options *options;
    const lm_setup *setup;
    lm_workspace *workspace;
    lm_slot *slots;         /* The slots are in the order of the model's parameters. */
    int64_t update;         /* This is the step's number k, which starts at 1. */
    int64_t skipped_steps;  /* This many of the steps before k were not finite, and so never reached the method. */
    double schedule_factor; /* This is the schedule's f(k - 1). */
    double lr;              /* The learning rate is --lr times schedule_factor. */
    double decay;           /* Decoupled weight decay multiplies a weight by this, 1 - lr * weight_decay. */
    bool discard_state;     /* A method sets this to have every slot's state and counter zeroed after the step. */
    bool is_dry_run;        /* The run is being planned and no call will run, so slow host work can be left out. */

    /* The optimizer keeps the rest, and a method does not change it. */
    lm_phase phase;
    bool refreshes;         /* A refresh is due for some slot on some rank. */
    bool has_projected;     /* lm_optimizer_project has taken the refreshes of the projected targets. */
    double refresh_seconds; /* The refreshes have taken this long. */
    int64_t shared_bytes;   /* `precondition` has broadcast this many bytes. */
    lm_method_log *log;     /* This is NULL unless the step logs its tensors. */
} lm_step;

/* A method needs a name, a summary, `declare` and `update`. Any other member may be left zero. */
typedef struct {
    const char *name, *summary;
    /* The method's options are parsed into static structs. Methods that have options in common name the same group. */
    const lm_option_group *option_groups[LM_MAX_METHOD_GROUPS + 1];
    /* If another option than --lr is the learning rate of most weights, this is its name, and sweeps vary that one. */
    const char *main_lr;
    double default_eps;                 /* This is the default of --adam_eps. At 0, that option is not read. */
    double (*choose_default_eps)(void); /* Its result replaces default_eps, once the options are parsed. */
    /* Unless they are 0, these are the defaults of --adam_beta1 and --adam_beta2. A method reads each of those options
     * if it sets this default for it, or default_eps. */
    double default_beta1, default_beta2;
    double default_momentum; /* This is the default of --beta1. */
    /* Unless they are 0, these are the defaults of --lr, of --weight_decay, and of --rank on layers without factors. */
    double default_lr, default_weight_decay;
    int64_t default_rank;
    /* If the method's paper uses other factors than LoRA's, these set the defaults of --lora_alpha
     * and --factor_init. */
    double default_factor_scale;
    lm_factor_init default_factor_init;
    bool per_layer;     /* Choosing the method turns --per_layer on. */
    bool projects_only; /* Between refreshes, only lm_projector_down reads a target's gradient. */
    /* `refresh` writes only the bases and reads no state, so it may run in a step that is then skipped. */
    bool refresh_is_repeatable;
    bool quantizes_moments; /* Large tensors keep their moments as 8-bit codes. */
    size_t own_bytes;       /* Each trained slot gets this many bytes at slot->own. */

    /* A method returns n if it steps each run of n elements of the embedding and the head on its own, with state that
     * has the tensor's shape or one entry for each run. Sharding can then split those two among the ranks. A method
     * that steps each row on its own returns LM_ROW_GRAIN. */
    int64_t (*split_grain)(void);
    /* A method that projects gradients returns the rank of its projection, or 0 if this run has none. */
    int64_t (*projection_rank)(const lm_setup *setup);
    /* A method with a learning rate schedule of its own returns that step's factor, and --scheduler is not read. */
    double (*schedule_factor)(const lm_schedule *schedule, int64_t step_number);
    /* A method that reads one of the schedule's options returns its name, so that it is not reported as unused. */
    const char *(*schedule_option)(const lm_schedule *schedule);
    /* A method that reads num_training_steps names what makes this step differ between the two schedules, or returns
     * NULL if nothing does. A run is extended in place only if no step so far differs. */
    const char *(*length_dependence)(const lm_schedule *former, const lm_schedule *longer, int64_t step_number);

    /* `check` refuses settings that cannot work, and `log_notices` logs those that have no effect. */
    lm_status (*check)(const lm_setup *setup, lm_error *err);
    void (*log_notices)(const lm_setup *setup);
    /* `declare` names a trained slot's state and scratch, before any memory exists. */
    void (*declare)(lm_slot *slot);

    /* A step calls `refresh` where it is due, then `precondition`, and then `update`. Each hook has been called for all
     * tensors of a linear layer before the next one is called for any of them. The first two are for costly work, which
     * the ranks can divide with lm_take_turn and lm_share. A refresh is rare, and its time is logged. */
    bool (*refresh_is_due)(const lm_slot *slot, const lm_step *step);
    void (*refresh)(lm_slot *slot, lm_step *step);
    void (*precondition)(lm_slot *slot, lm_step *step);
    void (*update)(lm_slot *slot, lm_step *step);
    /* This computes an evaluation weight that lm_derive_evaluation_weight has named, each time that it is needed. */
    void (*derive_evaluation_weight)(lm_slot *slot, lm_step *step);
} lm_method;

/* The registry lists every method, and ends with NULL. */
extern const lm_method *const lm_methods[];

/* This makes *tensor a state of this shape, which starts as zeros and is saved in checkpoints under `name`.
 * *tensor must lie in slot->own. */
void lm_declare_state(lm_slot *slot, lm_tensor *tensor, const char *name, lm_dtype dtype, int64_t rows, int64_t cols);
/* A moment is a state that is a running average of the gradient, so ReLoRA's resets clear it. */
void lm_declare_moment(lm_slot *slot, lm_tensor *tensor, const char *name, lm_dtype dtype, int64_t rows, int64_t cols);
/* This makes *tensor a state that names up to `capacity` entries of the weight for an lm_sparse_job. It is a bit mask,
 * and true is returned, if that is smaller than a list of indices. Checkpoints have the list, which is padded with -1.
 */
bool lm_declare_mask(lm_slot *slot, lm_tensor *tensor, const char *name, int64_t capacity);
/* This exempts a declared state or moment from --state_dtype, as an orthogonal basis or quantization scales need. */
void lm_keep_fp32(lm_slot *slot, const lm_tensor *tensor);
/* This makes *tensor a state that starts as a copy of the weight, and that stands in for the weight in evaluations,
 * samples and checkpoints. A checkpoint has the weight itself in the optimizer's state, as "training_weight". */
void lm_declare_evaluation_weight(lm_slot *slot, lm_tensor *tensor);
/* If the stored gradient has the weight's 16 bits, this lets the evaluation weight that was just declared borrow its
 * memory between steps, and returns true. The method then leaves that tensor to `derive_evaluation_weight`. */
bool lm_derive_evaluation_weight(lm_slot *slot);
/* This makes *tensor fp32 scratch. Its content lasts for one call of `refresh`, `precondition` or `update`, and a
 * method that reads it before writing it in that call is refused. */
void lm_declare_scratch(const lm_setup *setup, lm_tensor *tensor, int64_t rows, int64_t cols);

/* This returns the slot's gradient, averaged over the ranks and clipped. The method may overwrite it. */
lm_tensor lm_slot_gradient(lm_slot *slot, const lm_step *step);

/* This returns the gradient's memory as a tensor of the same shape and of this float type. Once the gradient has been
 * used, that memory can carry a result from `precondition` to `update`. */
lm_tensor lm_slot_gradient_memory(const lm_slot *slot, lm_dtype dtype);

/* This returns the model's 16-bit copy of the weight, which is absent in fp32. A method that takes it must write the
 * new weight to it. That saves the pass over memory in which the optimizer would otherwise round the weight. */
lm_tensor lm_slot_take_rounded(lm_slot *slot);

void lm_slot_zero_moments(const lm_slot *slot, lm_device *device);

/* This returns the slot of another tensor of the linear layer that is being stepped. That tensor may be frozen, and the
 * method may change its weight. The tensors of other layers may be on other ranks. */
lm_slot *lm_slot_of(const lm_step *step, const lm_parameter *parameter);

/* Each of these logs one number of the slot under `name`, in the steps that --log_tensors_every or --log_spectra_every
 * chooses. They do nothing in other steps, and never change a bit of the training. A tensor is measured as it is at the
 * call. A name has up to 47 bytes, and a slot may log LM_MAX_LOGGED names, once each in a step. */
void lm_log_number(const lm_slot *slot, const lm_step *step, const char *name, double value);
/* This logs the mean of x's elements, which for a 1 x 1 tensor is its value. */
void lm_log_mean(const lm_slot *slot, const lm_step *step, const char *name, lm_tensor x);
void lm_log_norm(const lm_slot *slot, const lm_step *step, const char *name, lm_tensor x);
/* This logs |part|^2 / |whole|^2. */
void lm_log_energy_share(const lm_slot *slot, const lm_step *step, const char *name, lm_tensor part, lm_tensor whole);
/* This logs |part|^2 / |G|^2, where G is the slot's whole clipped gradient, even if early projection never forms it. In
 * GoLore's layers, G is the gradient of W. A `part` that is slot->raw_gradient counts with its gradient_scale. */
void lm_log_gradient_share(const lm_slot *slot, const lm_step *step, const char *name, lm_tensor part);

/* This is the split_grain of a method whose step is element-wise. */
int64_t lm_any_split(void);

/* This returns the key of the random draws for one purpose (kernels/random.h), one name and one step. */
uint64_t lm_update_key(uint64_t seed, int purpose, const char *name, int64_t step_number);
