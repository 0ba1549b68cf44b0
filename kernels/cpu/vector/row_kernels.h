/* The row kernels are the inner loops, over n elements of any alignment. There is one table for each instruction set
 * and element type, and `void *` rows and the tensors of activations have that type. Arithmetic is in fp32, and is
 * rounded once, by the store. */
#pragma once

#include "kernels/codebook.h"
#include "kernels/device.h"

typedef struct {
    bool is_signed;
    float values[LM_CODES];
    lm_code_curve curve;
} lm_coding;

typedef struct {
    const char *name;

    /* These copy between x and an fp32 tensor of its shape. */
    void (*widen)(lm_tensor wide, lm_tensor x);
    void (*narrow)(lm_tensor x, lm_tensor wide);

    void (*add)(void *sum, const void *a, const void *b, int64_t n);
    void (*accumulate)(float *sum, const void *x, int64_t n);
    void (*scale)(float *x, float factor, int64_t n);
    float (*dot)(const void *a, const void *b, int64_t n);
    /* This sets out[r] = x . m[r], whose bits do not depend on m's other rows. x may be fp32 in any table. */
    void (*dots)(float *out, lm_tensor x, lm_tensor m);
    /* This sets y to the sum over r of weights[r] * m[r]. */
    void (*weighted_sum)(void *y, const float *weights, lm_tensor m);
    float (*max)(const void *x, int64_t n);
    /* These reduce in fp64, and leave a norm as its square. `totals` gets one result for each column. */
    double (*summarize)(const void *x, lm_summary summary, int64_t n);
    void (*summarize_columns)(double *totals, lm_tensor x, lm_summary summary);
    /* Element i takes the draw first_draw + i. */
    void (*fill_uniform)(void *x, uint64_t key, int64_t first_draw, double offset, double scale, int64_t n);
    /* This returns the sum of exp(x - shift), and stores the terms in `out` unless that is NULL. */
    double (*exp_sum)(float *out, const void *x, float shift, int64_t n);
    /* This returns the loss. Unless gradient_scale is 0, the logits become the gradient that device.h states. */
    float (*cross_entropy)(void *logits, int64_t target, float gradient_scale, float z_loss, int64_t n);

    /* Element i has the index first_index + i. y may be x. */
    void (*dropout)(void *y, const void *x, float rate, uint64_t row_key, uint32_t first_index, bool adds, int64_t n);
    /* This returns inv_rms. */
    float (*rmsnorm)(void *y, const void *s, const void *weight, float eps, int64_t n);
    void (*rmsnorm_backward)(void *d_s, const void *d_y, const void *s, const void *weight, float inv_rms, bool adds,
                             int64_t n);
    /* This adds the sum over r of d_y[r, c] * s[r, c] * inv_rms[r] to d_weight[c]. */
    void (*rmsnorm_weight_gradient)(float *d_weight, lm_tensor d_y, lm_tensor s, const float *inv_rms);
    /* `direction` is 1, or -1 for the inverse rotation. */
    void (*rope)(void *x, const float *cos_sin, float direction, int64_t head_dim, int64_t n);
    /* These two take one lm_qk_side of a row. Forward, `copy`, inv_rms and cos_sin may each be NULL. */
    void (*qk_norm)(void *x, void *copy, float *inv_rms, lm_tensor weight, int64_t spans, float eps,
                    const float *cos_sin, int64_t head_dim);
    void (*qk_norm_backward)(void *d, float *d_weight, const void *x, const float *inv_rms, lm_tensor weight,
                             int64_t spans);
    void (*swiglu)(void *y, const void *gate_up, int64_t n);
    void (*swiglu_backward)(void *d_gate_up, const void *d_y, const void *gate_up, int64_t n);

    /* The fp32 table takes the jobs without `rounded`, and each 16-bit table takes those that round to its type. */
    void (*adam)(const lm_adam_job *job, lm_interval rows, lm_interval cols);
    /* This steps one quantization block. The table is chosen as for `adam`. */
    void (*adam_8bit)(const lm_adam_8bit_job *job, int64_t block, const lm_coding *m, const lm_coding *v);
    /* Only the fp32 table has this, and it takes tensors of every type. */
    void (*compute)(const lm_formula *formula, lm_interval rows, lm_interval cols);
} lm_row_kernels;

extern const lm_row_kernels lm_row_kernels_baseline_f32, lm_row_kernels_baseline_bf16, lm_row_kernels_baseline_f16;
extern const lm_row_kernels lm_row_kernels_avx2_f32, lm_row_kernels_avx2_bf16, lm_row_kernels_avx2_f16;
extern const lm_row_kernels lm_row_kernels_avx512_f32, lm_row_kernels_avx512_bf16, lm_row_kernels_avx512_f16;
