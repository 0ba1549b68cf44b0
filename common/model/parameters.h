/* The model's parameters and where they lie: a pure function of the config and the alignment, with no memory behind it.
 *
 * A unit (the embedding, a block, or the final norm with the head) is one flat buffer, and the grain of gradient
 * exchange and of checkpoint files. Inside it, q, k and v form one matrix, and so do gate and up. The vocabulary and
 * the intermediate width are aligned there with zeros, which get zero gradients and so stay zero. A parameter is a
 * view with its true shape, so the padding never shows. The rank of factors is aligned likewise.
 *
 * What is trained comes first in a unit, then what is frozen but may need a gradient, then the rest. So the gradients
 * have the weights' offsets in a shorter buffer. */
#pragma once

#include "common/model/config/config.h"
#include "kernels/tensor.h"

typedef enum { LM_ROLE_EMBEDDING, LM_ROLE_HEAD, LM_ROLE_NORM, LM_ROLE_ATTENTION, LM_ROLE_MLP, LM_ROLE_BIAS } lm_role;

/* Which tensor of its module a parameter is. */
typedef enum { LM_PART_WEIGHT, LM_PART_A, LM_PART_B, LM_PART_SPARSE_VALUES, LM_PART_SCALING, LM_PARTS } lm_part_kind;

typedef struct lm_linear lm_linear;

typedef struct {
    int unit;
    lm_region region;
} lm_param_slice;

typedef struct {
    char name[80]; /* Hugging Face's */
    lm_role role;  /* a norm's gain or a bias is one row here, and a vector in files */
    lm_param_slice slice;
    int64_t extent;  /* the elements that it takes there, with its padding */
    double init_std; /* of a matrix; gains start at 1, and biases at 0 */
    lm_part_kind part;
    bool frozen;             /* it has no optimizer state, and no gradient unless it is W in GoLore's layers */
    const lm_linear *linear; /* NULL outside the seven projections of a block, and in a bias */
} lm_parameter;

struct lm_linear {
    char name[64]; /* of the module */
    int index;     /* in lm_parameters.projections */
    int64_t outputs, inputs, rank;
    const lm_parameter *parts[LM_PARTS]; /* NULL where the form has none */
    const lm_parameter *bias; /* or NULL. Like a gain, it is a module of its own, and trained in every form */

    /* What the products use, padding included. */
    lm_param_slice a, b;
    int64_t first_output, first_inner; /* its columns in the group's y, and in x A^T */
};

/* Projections of one input, with their outputs side by side: q, k and v; o; gate and up; or down. Padding is included.
 */
typedef struct {
    const lm_linear *first, *end;
    int64_t outputs, inputs;
    int64_t inner;         /* the ranks together */
    lm_param_slice weight; /* if the form has W */
    bool joined_a;         /* the A factors form one matrix */
} lm_projection_group;

typedef enum { LM_GROUP_QKV, LM_GROUP_OUTPUT, LM_GROUP_GATE_UP, LM_GROUP_DOWN, LM_GROUPS } lm_group_kind;

typedef struct {
    int64_t trained_elements, gradient_elements, elements; /* where the three sections end */
    lm_parameter *first, *end;
} lm_unit;

typedef struct {
    lm_param_slice attention_norm, mlp_norm;
    lm_projection_group groups[LM_GROUPS];
} lm_block_places;

/* Zeroed means empty. */
typedef struct {
    lm_parameter *list; /* unit by unit; a tied head is not listed */
    int count;
    lm_unit *units;
    int unit_count;
    lm_linear *linears;
    int linear_count;
    int64_t values; /* over all parameters */
    int64_t trained_values;
    int64_t largest; /* values in the largest one, or in a projection's dense matrix */

    /* What the products use, padding included. */
    lm_param_slice embedding, final_norm, head;
    lm_block_places *blocks;
} lm_parameters;

/* The vocabulary and the intermediate width are padded to multiples of `width_multiple`. */
void lm_parameters_lay_out(lm_parameters *parameters, const lm_model_config *config, int64_t width_multiple);
void lm_parameters_free(lm_parameters *parameters);

/* The stream of draws for one purpose (kernels/random.h) and one name. */
uint64_t lm_named_key(uint64_t seed, int purpose, const char *name);

/* A module is a projection with all its parts, or any other parameter alone. */
const lm_parameter *lm_first_in_module(const lm_parameter *parameter);

/* As files have it. */
lm_h5_shape lm_parameter_shape(const lm_parameter *parameter);

/* The last word of a part's name, and of the name of a sparse matrix's support. */
extern const char *const lm_part_names[LM_PARTS];
#define LM_SUPPORT_NAME "sparse_index"

typedef struct {
    char text[80];
} lm_tensor_name;

lm_tensor_name lm_linear_tensor_name(const lm_linear *projection, const char *last_word);
