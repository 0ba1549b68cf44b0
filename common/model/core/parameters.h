/* The model's parameters, and the flat buffers in which they lie.
 *
 * A unit is the embedding, one block, or the final norm with the head. Its weights are one flat buffer, and so are its
 * gradients, as in an FSDP unit. What is trained comes first in a unit, then what is frozen but may need a gradient,
 * then the rest, so the gradients have the weights' offsets in a shorter buffer, unless a trainer moves them.
 *
 * Widths such as the vocabulary's are padded with zeros, which get zero gradients and so stay zero. A parameter has its
 * true shape, so optimizers and files never see the padding. */
#pragma once

#include "common/formats/hdf5_file.h"
#include "common/formats/safetensors.h"
#include "common/runtime/plan.h"

/* An optimizer may choose its rule by the role, and sharding splits the embedding and the head. */
typedef enum { LM_ROLE_EMBEDDING, LM_ROLE_HEAD, LM_ROLE_NORM, LM_ROLE_ATTENTION, LM_ROLE_MLP, LM_ROLE_BIAS } lm_role;

typedef enum { LM_TRAINED, LM_FROZEN_WITH_GRADIENT, LM_FROZEN } lm_training;

/* These are the tensors that a linear layer may have: W, the factors A and B, up to three of its form's own, and a
 * trained scale. */
typedef enum {
    LM_PART_WEIGHT,
    LM_PART_A,
    LM_PART_B,
    LM_PART_OWN,
    LM_PART_SCALING = LM_PART_OWN + 3,
    LM_PARTS
} lm_part_kind;

/* This is the distribution of a new parameter's values. Zeroed, it gives zeros. */
typedef struct {
    lm_fill_kind kind;
    double size; /* This is the constant, the standard deviation, or the bound on either side of 0. */
} lm_init;

static inline lm_init lm_init_constant(double value) {
    return (lm_init){LM_FILL_CONSTANT, value};
}

static inline lm_init lm_init_normal(double std) {
    return (lm_init){LM_FILL_NORMAL, std};
}

/* This is nn.Linear's default, which is uniform within 1 / sqrt(fan_in). */
lm_init lm_init_kaiming(int64_t fan_in);

typedef struct lm_parameter lm_parameter;
typedef struct lm_linear lm_linear;

/* A buffer is an int32 vector that goes with a vector parameter and has its length. It is saved but never trained, as
 * with PyTorch's register_buffer, and every rank has all of it. Files hold it as int64. */
typedef struct {
    const char *name; /* This follows the module's name and a dot. */
    void (*draw)(int32_t *values, const lm_parameter *owner, uint64_t key);
    /* This refuses stored values that could not have been drawn. */
    lm_status (*check)(const int64_t *values, const lm_parameter *owner, lm_error *err);
} lm_buffer_kind;

/* With these, backward stores P^T G Q^T in place of a matrix's gradient G. One of the two may be absent. */
typedef struct {
    lm_tensor left, right; /* P [outputs, r] and Q [r, inputs], in the compute type */
} lm_gradient_bases;

typedef struct {
    int index;
    lm_parameter *first, *end;
    int64_t gradient_elements, elements;
    lm_tensor weights;   /* [1, elements], in the compute type */
    lm_tensor gradients; /* [1, gradient_elements], fp32; absent unless the model trains */
    /* Backward may write the gradients of parameters that the user has frozen to this scratch, which all units share.
     */
    int64_t discarded_elements;
    lm_tensor discarded;
} lm_unit;

/* This says which parameters the user has frozen. Zeroed, it freezes none. */
typedef struct {
    bool (*is_frozen)(const void *context, const char *name);
    const void *context;
} lm_freezer;

typedef struct {
    char text[96];
} lm_tensor_name;

struct lm_parameter {
    char name[sizeof(lm_tensor_name)]; /* This is transformers' name. */
    lm_role role;
    lm_init init;
    lm_training training;
    bool is_vector; /* A vector is one row here, and has one dimension in files. */
    bool is_target; /* Matrix methods such as GaLore and Muon act on targets. */

    const lm_unit *unit;
    lm_region region, padded; /* These place it in the unit, without and with its padding. */

    const lm_linear *linear; /* This is NULL unless the parameter is a part of a linear layer. A bias is no part. */
    lm_part_kind part;
    const lm_buffer_kind *buffer_kind; /* This is NULL unless it has a buffer. */
    lm_tensor buffer;

    /* These say what backward computes. At first, that is the whole gradient of everything that is trained. */
    bool requires_grad;
    const lm_gradient_bases *bases;
    int64_t gradient_offset; /* The gradient starts here in the unit's `gradients`. At first, this is region.offset. */

    /* If the user freezes a parameter, its gradient goes to the unit's `discarded`, unless backward promises to skip it
     * without requires_grad. So a module needs no code for freezing. */
    bool backward_may_skip, discards_gradient;
    int64_t discarded_offset;

    /* Where backward promises that it can give a matrix's gradient a strip at a time, a trainer may set strip_elements.
     * The unit's `gradients` then have only so many elements for it, and pass.h says where the strips go. */
    bool backward_may_use_strips;
    int64_t strip_elements;
};

/* Zeroed, the list is empty. */
typedef struct {
    lm_parameter *list; /* The list goes unit by unit, and leaves a tied head out. */
    int count;
    lm_unit *units;
    int unit_count;
    int64_t values, trained_values;
    int64_t largest; /* This counts the values of the largest parameter, or of a merged linear layer. */

    int64_t width_multiple;
    lm_freezer freezer;
    char prefix[32]; /* This starts the names in the unit that is being declared. */
} lm_parameters;

enum { LM_MAX_UNIT_PARAMETERS = 96 };

/* A width has its true size, and the size that it takes in memory. */
typedef struct {
    int64_t size, padded;
} lm_width;

static inline lm_width lm_exact_width(int64_t size) {
    return (lm_width){size, size};
}

static inline lm_width lm_padded_width(const lm_parameters *parameters, int64_t size) {
    return (lm_width){size, lm_ceil_div(size, parameters->width_multiple) * parameters->width_multiple};
}

void lm_parameters_open(lm_parameters *parameters, int units, int64_t width_multiple, lm_freezer freezer);
void lm_parameters_free(lm_parameters *parameters);

/* Parameters are declared between these two calls, and lie in the order of their declaration. */
void lm_parameters_begin_unit(lm_parameters *parameters, const char *prefix);
void lm_parameters_end_unit(lm_parameters *parameters);

/* These declare a trained parameter, whose name is the unit's prefix and `name`. */
lm_parameter *lm_declare_matrix(lm_parameters *parameters, const char *name, lm_role role, lm_width rows, lm_width cols,
                                lm_init init);
lm_parameter *lm_declare_vector(lm_parameters *parameters, const char *name, lm_role role, int64_t length,
                                lm_init init);

bool lm_parameters_freezes(const lm_parameters *parameters, const char *full_name);

void lm_parameters_plan_buffers(lm_parameters *parameters, lm_plan *plan);

static inline bool lm_is_frozen(const lm_parameter *p) {
    return p->training != LM_TRAINED;
}

/* This counts the elements that the parameter takes in its unit, with all padding. */
static inline int64_t lm_extent(const lm_parameter *p) {
    return p->padded.rows * p->padded.stride;
}

/* A gradient has its parameter's shape, unless it is projected. */
lm_region lm_gradient_region(const lm_parameter *p);

/* This gives `region`, which starts where the parameter does, in the memory of its gradient. */
lm_tensor lm_gradient_view(const lm_parameter *p, lm_region region);

static inline lm_tensor lm_weight(const lm_parameter *p) {
    return lm_view(p->unit->weights, p->region);
}

static inline lm_tensor lm_gradient(const lm_parameter *p) {
    return lm_gradient_view(p, lm_gradient_region(p));
}

static inline lm_tensor lm_padded_weight(const lm_parameter *p) {
    return lm_view(p->unit->weights, p->padded);
}

static inline lm_tensor lm_padded_gradient(const lm_parameter *p) {
    return lm_gradient_view(p, p->padded);
}

/* Matrices of one width that were declared in a row form one taller matrix, as q, k and v do. These give its first
 * `rows` rows, padding included. */
lm_tensor lm_stacked_weight(const lm_parameter *first, int64_t rows);
lm_tensor lm_stacked_gradient(const lm_parameter *first, int64_t rows);

/* These describe the parameter as files have it. */
lm_h5_shape lm_parameter_shape(const lm_parameter *p);
lm_safetensor lm_parameter_safetensor(const lm_parameter *p);
lm_tensor_name lm_buffer_name(const lm_parameter *owner);

/* This gives the key of the random stream for one purpose (kernels/random.h) and one name. */
uint64_t lm_named_key(uint64_t seed, int purpose, const char *name);
/* This fills x from `init`. Each value depends only on the seed, the parameter's name and its position in x. */
void lm_parameter_draw(lm_device *device, lm_tensor x, const lm_parameter *p, lm_init init, uint64_t seed);
