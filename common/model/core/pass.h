/* What every module of the model uses: the planner, to which it declares its activations once, and the pass, which
 * carries one micro-batch forward and backward. */
#pragma once

#include "common/model/core/device_batch.h"
#include "common/model/core/parameters.h"

/* Activation checkpointing: this says what backward computes again instead of keeping it. No bit changes. */
typedef enum {
    LM_RECOMPUTE_NOTHING,
    LM_RECOMPUTE_CHEAP,  /* The results of the norms and of SwiGLU are recomputed. */
    LM_RECOMPUTE_BLOCKS, /* A block is recomputed whole, from its input. */
} lm_recompute;

/* This says how long an activation of a block must last. All blocks share the memory of what is not kept. */
typedef enum {
    LM_KEPT,      /* It lasts from forward to backward. */
    LM_COSTLY,    /* It is kept unless whole blocks are recomputed. */
    LM_CHEAP,     /* It is kept only if nothing is recomputed. */
    LM_TEMPORARY, /* It lasts for the block's forward pass, or for its backward pass. */
    LM_BACKWARD,  /* It is a temporary of the backward pass, and is absent in a model that does not train. */
} lm_lifetime;

typedef struct {
    lm_plan *plan;
    const lm_device *device;
    lm_dtype dtype;   /* This is the compute type. */
    int64_t capacity; /* A micro-batch has at most this many tokens. */
    bool trains;
    lm_recompute recompute;
    lm_arena *arena; /* If this is set, all activations go there. */
} lm_planner;

/* *tensor becomes [capacity, width] in the compute type, with any content. */
void lm_plan_activation(const lm_planner *planner, lm_tensor *tensor, lm_lifetime lifetime, int64_t width);
void lm_plan_fp32_activation(const lm_planner *planner, lm_tensor *tensor, lm_lifetime lifetime, int64_t rows,
                             int64_t cols);

/* A strip is some rows or some columns of one term of a matrix's gradient, in fp32. A backward pass numbers its terms
 * of one gradient, and the first has the number 0. */
typedef struct {
    const lm_parameter *parameter;
    lm_tensor values;
    int64_t first_row, first_col, term;
} lm_strip;

/* A trainer that keeps gradients in a narrower type takes their strips here, and adds them up. */
typedef struct {
    void *context;
    void (*take)(void *context, lm_strip strip);
} lm_strip_sink;

typedef struct {
    lm_device *device;
    lm_device_batch batch;
    uint64_t seed;                      /* Dropout's masks follow from this. */
    bool accumulates;                   /* Backward adds to the parameters' gradients. Otherwise it overwrites them. */
    lm_tensor cos_sin;                  /* [max_length, head_dim], fp32: RoPE's table */
    const struct lm_kv_cache *kv_cache; /* This is NULL unless the batch continues a cached sequence. */
    lm_tensor token_sums;               /* [1, .], fp32: lm_vector_backward's scratch */
    lm_strip_sink strip_sink;           /* This serves the parameters that have strip_elements. */
} lm_pass;

/* This gives the rows of an activation that the micro-batch uses. An absent one stays absent. */
static inline lm_tensor lm_in_use(const lm_pass *pass, lm_tensor activation) {
    return activation.data ? lm_rows(activation, 0, pass->batch.count) : activation;
}

/* This is the `beta` of a matmul that writes a parameter's gradient. */
static inline float lm_gradient_beta(const lm_pass *pass) {
    return pass->accumulates ? 1 : 0;
}

/* A vector's gradient is the sum over the tokens of terms [tokens, length], and a scalar's is the sum of all terms. */
typedef struct {
    const lm_parameter *vector;
    lm_tensor terms;
} lm_vector_gradient;

enum { LM_MAX_VECTOR_GRADIENTS = 4 };

void lm_vector_backward(const lm_pass *pass, const lm_vector_gradient *gradients, int count);

/* These compute one term of the gradient of a parameter that has strip_elements, and hand it to the pass's sink. The
 * term is a^T b, or what `embed_backward` adds for d_y. Columns of a, b and d_y beyond the gradient's shape are
 * padding. */
void lm_matmul_in_strips(const lm_pass *pass, const lm_parameter *p, lm_tensor a, lm_tensor b, int64_t term);
void lm_embed_backward_in_strips(const lm_pass *pass, const lm_parameter *p, lm_tensor d_y, int64_t term);

/* This gives the dropout whose mask belongs to the name `module` followed by `site`. It drops nothing unless the pass
 * trains. No mask is kept, since backward draws it again. */
lm_dropout lm_pass_dropout(const lm_pass *pass, double probability, const char *module, const char *site);
/* This gives dropout(x): in y, which may be x, or x itself if nothing is dropped. */
lm_tensor lm_apply_dropout(const lm_pass *pass, lm_tensor y, lm_tensor x, lm_dropout dropout);

/* This collects matmuls of which none touches another's result. Those of one shape are one launch. */
enum { LM_MAX_LISTED_MATMULS = 24 };

typedef struct {
    lm_device *device;
    lm_matmul_job jobs[LM_MAX_LISTED_MATMULS];
    int count;
} lm_matmul_list;

void lm_list_matmul(lm_matmul_list *list, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product);
void lm_matmul_list_run(lm_matmul_list *list);
