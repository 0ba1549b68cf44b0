/* This file has Adam's step with fp32 and with 8-bit moments, for the table in row_kernels.c. */
#pragma once

#include <float.h>

#include "kernels/cpu/vector/elements.h"
#include "kernels/cpu/vector/row_kernels.h"

/* The moments of a rare token's embedding decay into the subnormal range and stay there, where many processors take a
 * hundred times longer over them. */
static vec flush_subnormal(vec x) {
    return choose((x < FLT_MIN) & (x > -FLT_MIN), splat(0), x);
}

enum { ADAM_RUN = 512 }; /* This many elements of a bf16 tensor are widened at a time, in the L1 cache. */

/* This steps n elements from (row, col) onwards, whose weights and moments are in fp32 arrays. */
static void adam_run(const lm_adam_job *job, int64_t row, int64_t col, float *weights, float *ms, float *vs,
                     const float *gradients, int64_t n) {
    const float gradient_scale = (float)job->gradient_scale, beta2 = (float)job->beta2, decay = (float)job->decay;
    const float m_rate = (float)(1 - job->beta1), v_rate = (float)(1 - job->beta2), step_size = (float)job->step_size;
    const float root_scale = (float)job->root_scale, eps = (float)job->eps;
    void *rounded = ELEMENT != LM_F32 ? lm_element(job->rounded, row, col) : NULL;
    if (decay == 0) memset(weights, 0, (size_t)n * sizeof *weights);
    for (int64_t i = 0, left = n; left > 0; i += LANES, left -= LANES) {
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

/* This returns n elements from (row, col) onwards in fp32: in the tensor itself, or widened into `buffer`. */
static float *open_run(float *buffer, lm_tensor t, int64_t row, int64_t col, int64_t n) {
    void *start = lm_element(t, row, col);
    if (t.dtype == LM_F32) return start;
    for (int64_t i = 0; i < n; i += LANES)
        store(buffer + i, get_as(LM_BF16, start, i, n - i), n - i);
    return buffer;
}

static void close_run(lm_tensor t, const lm_rounding *rounding, int64_t row, int64_t col, const float *run, int64_t n) {
    if (t.dtype != LM_F32) put_stochastically(t, rounding, row, col, run, n);
}

static void adam(const lm_adam_job *job, lm_interval rows, lm_interval cols) {
    _Alignas(vec) float buffers[4][ADAM_RUN];
    bool all_fp32 = job->weight.dtype == LM_F32 && job->m.dtype == LM_F32 && job->v.dtype == LM_F32 &&
                    job->gradient.dtype == LM_F32;
    int64_t end = cols.first + cols.count;
    for (int64_t r = rows.first; r < rows.first + rows.count; r++)
        for (int64_t c = cols.first, n; c < end; c += n) {
            n = all_fp32 ? end - c : lm_min(ADAM_RUN, end - c);
            float *weights = open_run(buffers[0], job->weight, r, c, n);
            float *m = open_run(buffers[1], job->m, r, c, n), *v = open_run(buffers[2], job->v, r, c, n);
            adam_run(job, r, c, weights, m, v, open_run(buffers[3], job->gradient, r, c, n), n);
            close_run(job->weight, &job->weight_rounding, r, c, weights, n);
            close_run(job->m, &job->m_rounding, r, c, m, n);
            close_run(job->v, &job->v_rounding, r, c, v, n);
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

static void fill_code_draws(float *restrict draws, const lm_rounding *rounding, int64_t first, int64_t n) {
    int64_t first_draw = rounding->first_draw + first;
    for (int64_t i = 0; i < n;) {
        uint64_t rounding_key = lm_rounding_key(rounding->key, first_draw + i);
        uint32_t draw = (uint32_t)(first_draw + i);
        for (int64_t end = lm_min(n, i + (UINT32_MAX - draw) + 1); i < end; i++, draw++)
            draws[i] = lm_code_draw(rounding_key, draw);
    }
}

/* This quantizes the moments into their codes in place, and returns the block's scale. */
static float encode(float *moments, const float *draws, const lm_coding *coding, int64_t n) {
    const lm_code_curve curve = coding->curve;
    vec largest = {0}, zero = splat((float)lm_zero_code(coding->is_signed)), top = splat(curve.top_level);
    for (int64_t i = 0; i < n; i += LANES)
        largest = vec_max(vec_abs(load(moments + i, n - i)), largest);
    float scale = max_of_lanes(largest), inverse = lm_inverse_scale(scale);
    for (int64_t i = 0; i < n; i += LANES) {
        vec x = load(moments + i, n - i), magnitude = vec_abs(x) * inverse, level = top;
        for (int line = 0; line < LM_CODE_LINES; line++)
            level = vec_min(magnitude * curve.slopes[line] + curve.offsets[line], level);
        level = vec_max((magnitude - 1) * curve.top_slope + top, level);
        level = vec_min(level + load(draws + i, n - i), top);
        level = __builtin_convertvector(__builtin_convertvector(level, vec_mask), vec);
        vec code = choose(x < 0, vec_max(zero - level, splat(0)), vec_max(zero + level, splat(LM_LOWEST_V_CODE)));
        store(moments + i, code, n - i);
    }
    return scale;
}

static void store_codes(uint8_t *restrict codes, const float *values, int64_t n) {
    for (int64_t i = 0; i < n; i++)
        codes[i] = (uint8_t)values[i];
}

/* This views the elements of t from row-major index `first` up to `end` or to the end of their row. */
static lm_tensor row_segment(lm_tensor t, int64_t first, int64_t end) {
    int64_t col = first % t.cols;
    return lm_cols(lm_rows(t, first / t.cols, 1), col, lm_min(end - first, t.cols - col));
}

static void adam_8bit(const lm_adam_8bit_job *job, int64_t block, const lm_coding *m_coding,
                      const lm_coding *v_coding) {
    const lm_adam_job *whole = &job->adam;
    int64_t first = block * job->block, end = lm_min(first + job->block, whole->weight.rows * whole->weight.cols);
    float *m_scale = lm_element(job->m_scales, 0, block), *v_scale = lm_element(job->v_scales, 0, block);
    _Alignas(vec) float m[LM_LARGEST_CODE_BLOCK], v[LM_LARGEST_CODE_BLOCK], gradients[LM_LARGEST_CODE_BLOCK];
    _Alignas(vec) float buffer[LM_LARGEST_CODE_BLOCK];
    for (int64_t at = first, n; at < end; at += n) {
        int64_t row = at / whole->weight.cols, col = at % whole->weight.cols;
        n = row_segment(whole->weight, at, end).cols;
        float *weights = open_run(buffer, whole->weight, row, col, n), *ms = m + (at - first), *vs = v + (at - first);
        decode(ms, lm_element(whole->m, row, col), m_coding, *m_scale, n);
        decode(vs, lm_element(whole->v, row, col), v_coding, *v_scale, n);
        drop_not_finite(gradients, ms, vs, open_run(gradients, whole->gradient, row, col, n), n);
        adam_run(whole, row, col, weights, ms, vs, gradients, n);
        close_run(whole->weight, &whole->weight_rounding, row, col, weights, n);
    }
    fill_code_draws(buffer, &whole->m_rounding, first, end - first);
    *m_scale = encode(m, buffer, m_coding, end - first);
    fill_code_draws(buffer, &whole->v_rounding, first, end - first);
    *v_scale = encode(v, buffer, v_coding, end - first);
    for (int64_t at = first, n; at < end; at += n) {
        lm_tensor m_codes = row_segment(whole->m, at, end);
        n = m_codes.cols;
        store_codes(m_codes.data, m + (at - first), n);
        store_codes(row_segment(whole->v, at, end).data, v + (at - first), n);
    }
}
