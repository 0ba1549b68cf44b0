/* QK-norm of one row. A span is the columns that share an inv_rms: one head, or all the queries, or all the keys. */
#pragma once

#include "kernels/cpu/vector/elements.h"
#include "kernels/device.h"

#define INLINE static inline __attribute__((always_inline))

enum { SPAN_RUN = 64 * LANES }; /* An fp32 sum has at most so many terms, or a wide span would lose digits. */

/* Only fp32 activations may have weights of another type. */
INLINE vec get_weight(lm_tensor weight, int64_t at, int64_t left) {
    return get_as(ELEMENT == LM_F32 ? weight.dtype : ELEMENT, weight.data, at, left);
}

INLINE void *element_at(void *row, int64_t at) {
    return (char *)row + at * (ELEMENT == LM_F32 ? 4 : 2);
}

/* The function returns the sum of the squares of x[n], and copies x to `copy` unless that is NULL. */
INLINE float copy_and_sum_squares(void *copy, const void *x, int64_t n) {
    double total = 0;
    for (int64_t first = 0; first < n; first += SPAN_RUN) {
        vec squares = {0};
        for (int64_t i = first; i < lm_min(n, first + SPAN_RUN); i += LANES) {
            vec values = get(x, i, n - i);
            squares += values * values;
            if (copy && ELEMENT == LM_F32)
                store((float *)copy + i, values, n - i);
            else if (copy)
                store_halves((uint16_t *)copy + i, load_halves((const uint16_t *)x + i, n - i), n - i);
        }
        total += sum_of_lanes(squares);
    }
    return (float)total;
}

/* The span x has the width of its weight, and cos_sin may be NULL. */
INLINE void norm_and_rotate(void *x, lm_tensor weight, float inv_rms, const float *cos_sin, int64_t head_dim) {
    int64_t half = head_dim / 2;
    for (int64_t head = 0; head < weight.cols; head += head_dim)
        for (int64_t i = 0, left = half; left > 0; i += LANES, left -= LANES) {
            vec a = get(x, head + i, left) * inv_rms * get_weight(weight, head + i, left);
            vec b = get(x, head + half + i, left) * inv_rms * get_weight(weight, head + half + i, left);
            if (cos_sin) {
                vec cosine = load(cos_sin + i, left), sine = load(cos_sin + half + i, left);
                vec rotated_a = a * cosine - b * sine;
                b = b * cosine + a * sine;
                a = rotated_a;
            }
            put(x, head + i, a, left);
            put(x, head + half + i, b, left);
        }
}

/* The sums of several spans are formed together, so that no span waits for its own square root. */
static void qk_norm(void *x, void *copy, float *inv_rms, lm_tensor weight, int64_t spans, float eps,
                    const float *cos_sin, int64_t head_dim) {
    int64_t width = weight.cols;
    for (int64_t first = 0; first < spans; first += LANES) {
        int64_t count = lm_min(LANES, spans - first);
        float squares[LANES];
        for (int64_t i = 0, at = first * width; i < count; i++, at += width)
            squares[i] = copy_and_sum_squares(copy ? element_at(copy, at) : NULL, element_at(x, at), width);
        vec scales = 1 / vec_sqrt(load(squares, count) / (float)width + eps);
        if (inv_rms) store(inv_rms + first, scales, count);
        for (int64_t i = 0; i < count; i++)
            norm_and_rotate(element_at(x, (first + i) * width), weight, scales[i], cos_sin, head_dim);
    }
}

/* With n = x * inv_rms and d_n = d * weight:  d_x = inv_rms (d_n - n mean(d_n n)), and d_weight += d n. */
static void qk_norm_backward(void *d, float *d_weight, const void *x, const float *inv_rms, lm_tensor weight,
                             int64_t spans) {
    int64_t width = weight.cols;
    for (int64_t span = 0, at = 0; span < spans; span++, at += width) {
        double total = 0;
        for (int64_t first = 0; first < width; first += SPAN_RUN) {
            vec sum = {0};
            for (int64_t i = first; i < lm_min(width, first + SPAN_RUN); i += LANES)
                sum += get(d, at + i, width - i) * get_weight(weight, i, width - i) * get(x, at + i, width - i);
            total += sum_of_lanes(sum);
        }
        float scale = inv_rms[span], mean = (float)total * scale / (float)width;
        for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
            vec d_y = get(d, at + i, left), normed = get(x, at + i, left) * scale;
            store(d_weight + i, load(d_weight + i, left) + d_y * normed, left);
            put(d, at + i, (d_y * get_weight(weight, i, left) - normed * mean) * scale, left);
        }
    }
}

#undef INLINE
