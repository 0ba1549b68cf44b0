/* Adam's step with fp32 and with 8-bit moments, for the table in row_kernels.c. */
#pragma once

#include <float.h>

#include "kernels/cpu/vector/elements.h"
#include "kernels/cpu/vector/row_kernels.h"

/* The moments of a rare token's embedding decay into the subnormal range and stay there, where many processors take a
 * hundred times longer over them. */
static vec flush_subnormal(vec x) {
    return choose((x < FLT_MIN) & (x > -FLT_MIN), splat(0), x);
}

static void adam(const lm_adam_job *job) {
    const float gradient_scale = (float)job->gradient_scale, beta2 = (float)job->beta2, decay = (float)job->decay;
    const float m_rate = (float)(1 - job->beta1), v_rate = (float)(1 - job->beta2), step_size = (float)job->step_size;
    const float root_scale = (float)job->root_scale, eps = (float)job->eps;
    assert(job->weight.dtype == LM_F32 && job->gradient.dtype == LM_F32);
    assert(job->m.dtype == LM_F32 && job->v.dtype == LM_F32);
    for (int64_t r = 0; r < job->weight.rows; r++) {
        float *weights = lm_element(job->weight, r, 0), *ms = lm_element(job->m, r, 0), *vs = lm_element(job->v, r, 0);
        const float *gradients = lm_element(job->gradient, r, 0);
        void *rounded = ELEMENT != LM_F32 ? lm_element(job->rounded, r, 0) : NULL;
        for (int64_t i = 0, left = job->weight.cols; left > 0; i += LANES, left -= LANES) {
            vec g = load(gradients + i, left) * gradient_scale, m = load(ms + i, left);
            m = flush_subnormal(m + (g - m) * m_rate);
            vec v = flush_subnormal(load(vs + i, left) * beta2 + g * g * v_rate);
            vec direction = m / (vec_sqrt(v) * root_scale + eps);
            store(ms + i, m, left);
            store(vs + i, v, left);
            vec weight = load(weights + i, left) * decay - direction * step_size;
            store(weights + i, weight, left);
            if (ELEMENT != LM_F32) put(rounded, i, weight, left);
        }
    }
}

static void decode(float *restrict moments, const uint8_t *codes, const lm_coding *coding, float scale, int64_t n) {
    for (int64_t i = 0; i < n; i++)
        moments[i] = coding->values[codes[i]] * scale;
}

static void drop_not_finite(float *kept, float *m, float *v, const float *gradients, int64_t n) {
    for (int64_t i = 0, left = n; left > 0; i += LANES, left -= LANES) {
        vec g = load(gradients + i, left);
        vec_mask is_finite = vec_abs(g) <= FLT_MAX;
        store(kept + i, choose(is_finite, g, splat(0)), left);
        store(m + i, choose(is_finite, load(m + i, left), splat(0)), left);
        store(v + i, choose(is_finite, load(v + i, left), splat(0)), left);
    }
}

/* Replaces the moments by their codes, and returns the scale. */
static float encode(float *moments, const lm_coding *coding, int64_t n) {
    const lm_code_curve curve = coding->curve;
    vec largest = {0}, zero = splat((float)lm_zero_code(coding->is_signed));
    for (int64_t i = 0; i < n; i += LANES)
        largest = vec_max(vec_abs(load(moments + i, n - i)), largest);
    float scale = max_of_lanes(largest), inverse = 1 / fmaxf(scale, FLT_MIN);
    for (int64_t i = 0; i < n; i += LANES) {
        vec x = load(moments + i, n - i), magnitude = vec_abs(x) * inverse, rank = splat(curve.last_rank);
        for (int line = 0; line < LM_CODE_LINES; line++)
            rank = vec_min(magnitude * curve.slopes[line] + curve.offsets[line], rank);
        rank = __builtin_convertvector(__builtin_convertvector(rank, vec_mask), vec);
        vec upward = choose(magnitude > curve.last_tie, splat(LM_CODES - 1), zero + rank);
        store(moments + i, choose(x < 0, zero - vec_max(rank, splat(1)), upward), n - i);
    }
    return scale;
}

static void store_codes(uint8_t *restrict codes, const float *values, int64_t n) {
    for (int64_t i = 0; i < n; i++)
        codes[i] = (uint8_t)values[i];
}

/* The elements of t from `first`, in row-major order, up to `end` or to the end of their row. */
static lm_tensor stretch(lm_tensor t, int64_t first, int64_t end) {
    int64_t col = first % t.cols;
    return lm_cols(lm_rows(t, first / t.cols, 1), col, lm_min(end - first, t.cols - col));
}

static void adam_8bit(const lm_adam_8bit_job *job, int64_t block, const lm_coding *m_coding,
                      const lm_coding *v_coding) {
    const lm_adam_job *whole = &job->adam;
    int64_t first = block * job->block, end = lm_min(first + job->block, whole->weight.rows * whole->weight.cols);
    float *m_scale = lm_element(job->m_scales, 0, block), *v_scale = lm_element(job->v_scales, 0, block);
    _Alignas(vec) float m[LM_LARGEST_CODE_BLOCK], v[LM_LARGEST_CODE_BLOCK], gradients[LM_LARGEST_CODE_BLOCK];
    lm_adam_job part = *whole;
    for (int64_t at = first, n; at < end; at += n) {
        part.weight = stretch(whole->weight, at, end);
        if (whole->rounded.data) part.rounded = stretch(whole->rounded, at, end);
        n = part.weight.cols;
        part.m = (lm_tensor){m + (at - first), LM_F32, 1, n, n};
        part.v = (lm_tensor){v + (at - first), LM_F32, 1, n, n};
        part.gradient = (lm_tensor){gradients, LM_F32, 1, n, n};
        decode(part.m.data, stretch(whole->m, at, end).data, m_coding, *m_scale, n);
        decode(part.v.data, stretch(whole->v, at, end).data, v_coding, *v_scale, n);
        drop_not_finite(gradients, part.m.data, part.v.data, stretch(whole->gradient, at, end).data, n);
        adam(&part);
    }
    *m_scale = encode(m, m_coding, end - first);
    *v_scale = encode(v, v_coding, end - first);
    for (int64_t at = first, n; at < end; at += n) {
        lm_tensor m_codes = stretch(whole->m, at, end);
        n = m_codes.cols;
        store_codes(m_codes.data, m + (at - first), n);
        store_codes(stretch(whole->v, at, end).data, v + (at - first), n);
    }
}
