/* A LLaMA's weights and gradients on a device. The passes see whole units. The optimizer and checkpoints see what this
 * rank holds, which under sharding is its own rows of some parameters. */
#pragma once

#include "common/model/owners.h"
#include "common/model/source.h"
#include "common/runtime/plan.h"

typedef enum {
    LM_SHARD_NONE,
    LM_SHARD_OPTIMIZER, /* only the owner has the master weight and the state */
    LM_SHARD_FULL,      /* and the weight and its gradient: units take turns in a few buffers */
} lm_sharding;

/* Zeroed, it serves a model that is only scored. */
typedef struct {
    bool trains;
    lm_sharding sharding;
    int64_t split_grain;  /* as in lm_owners_choose */
    bool per_layer;       /* a unit's gradient lasts only until the next units need its buffer */
    bool without_masters; /* bf16 weights are all that there is */
    lm_dtype narrow_type; /* if not fp32: of the weights of a model that only runs forward, in fp32, where
                             `widens_weights` */
} lm_storage;

/* What a rank has of a parameter outside the units' buffers. Each is absent where the unit's own serves. */
typedef struct {
    lm_tensor master;           /* fp32, which a 16-bit weight is rounded from */
    lm_tensor weight, gradient; /* flat: lm_held_elements of the unit's */
} lm_holding;

/* P[outputs, r] and Q[r, inputs] in the compute type; one may be absent. */
typedef struct {
    lm_tensor left, right;
} lm_gradient_bases;

enum { LM_UNIT_BUFFERS = 3 };

/* Zeroed means empty. */
typedef struct {
    lm_model_config config;
    lm_parameters parameters;
    lm_device *device;
    lm_dtype dtype; /* the compute type */
    lm_storage storage;
    lm_owners owners;
    lm_tensor *weights;   /* [unit_count], flat, in the compute type */
    lm_tensor *gradients; /* likewise in fp32, up to gradient_elements; NULL unless it trains */
    lm_arena weight_buffers[LM_UNIT_BUFFERS], gradient_buffers[LM_UNIT_BUFFERS];
    lm_holding *holdings;     /* for each parameter */
    lm_tensor *supports;      /* [linear_count], int32: the places of the sparse values; NULL unless it is SLTrain's */
    lm_gradient_bases *bases; /* [linear_count]; NULL unless gradients may be projected early */
    uint64_t seed;            /* of dropout, and of the parts that a source lacks */
    /* In this update GoLore's layers need W's gradient in place of the trained factor's, and `bases` are not applied.
     */
    bool dense_gradients;
} lm_model;

/* The model must not move afterwards. */
void lm_model_plan(lm_model *model, lm_plan *plan, lm_device *device, const lm_model_config *config, lm_dtype dtype,
                   lm_storage storage);
void lm_model_free(lm_model *model);

/* These two fill what this rank holds. Each value depends only on the seed, its parameter's name and its position. */
void lm_model_randomize(lm_model *model, uint64_t seed);
/* Takes the source's tensors as they are if it has the model's layers, or low-rank factors that LoRA's can hold beside
 * W = 0. Otherwise W takes the source's merged matrix and the factors start with B = 0; layers without W refuse. */
LM_CHECKED lm_status lm_model_load(lm_model *model, lm_model_source *source, lm_error *err);
/* Whether loading it sums factors into W. */
bool lm_model_merges_source(const lm_model *model, const lm_model_source *source);

static inline bool lm_model_has_masters(const lm_model *model) {
    return model->dtype != LM_F32 && model->storage.trains && !model->storage.without_masters;
}

static inline bool lm_gradients_take_turns(const lm_model *model) {
    return model->storage.sharding == LM_SHARD_FULL || model->storage.per_layer;
}

/* Which buffer a unit has, where the units take turns. */
int lm_unit_buffer(const lm_model *model, int unit);

void lm_model_expect_refresh(lm_model *model, bool refreshes);
/* Whether backward adds to the parameter's gradient in this update. */
bool lm_model_needs_gradient(const lm_model *model, const lm_parameter *parameter);
/* The bases that backward projects it by in this update, or NULL. */
const lm_gradient_bases *lm_model_bases(const lm_model *model, const lm_parameter *parameter);
/* Where it lies: at the parameter's place, or if it is projected, at the start of that. */
lm_param_slice lm_gradient_place(const lm_model *model, const lm_parameter *parameter);

static inline lm_tensor lm_weight(const lm_model *model, lm_param_slice place) {
    return lm_view(model->weights[place.unit], place.region);
}

static inline lm_tensor lm_gradient(const lm_model *model, lm_param_slice place) {
    return lm_view(model->gradients[place.unit], place.region);
}

static inline lm_interval lm_held_rows(const lm_model *model, const lm_parameter *parameter, int rank) {
    return lm_owned_rows(&model->owners, &model->parameters, parameter, rank);
}

static inline lm_holding *lm_holding_of(const lm_model *model, const lm_parameter *parameter) {
    return &model->holdings[parameter - model->parameters.list];
}

/* Where those rows lie in the unit, with their padding. */
lm_interval lm_held_elements(const lm_model *model, const lm_parameter *parameter, int rank);
/* The same for their gradient in this update. */
lm_interval lm_held_gradient_elements(const lm_model *model, const lm_parameter *parameter, int rank);

/* These give this rank's rows, of which it must hold some. */
lm_tensor lm_held_weight(const lm_model *model, const lm_parameter *parameter);
lm_tensor lm_held_gradient(const lm_model *model, const lm_parameter *parameter);
/* What the optimizer updates and a checkpoint holds: the master, or else the weight. */
lm_tensor lm_stored(const lm_model *model, const lm_parameter *parameter);

/* y = x W^T, for a dense matrix. */
void lm_linear_forward(const lm_model *model, lm_tensor y, lm_param_slice matrix, lm_tensor x);
/* Sets d_x, and sets the matrix's gradient or adds to it. */
void lm_linear_backward(const lm_model *model, lm_tensor d_x, lm_param_slice matrix, lm_tensor d_y, lm_tensor x,
                        bool adds);
