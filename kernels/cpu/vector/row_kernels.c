#include "kernels/cpu/vector/row_kernels.h"

#include "kernels/cpu/vector/adam.h"
#include "kernels/cpu/vector/dropout.h"
#include "kernels/cpu/vector/elements.h"
#include "kernels/cpu/vector/formula.h"
#include "kernels/cpu/vector/gemv.h"
#include "kernels/cpu/vector/qk_norm.h"

static void widen(lm_tensor wide, lm_tensor x) {
    assert(wide.dtype == LM_F32 && x.dtype == ELEMENT);
    for (int64_t r = 0; r < x.rows; r++)
        for (int64_t i = 0, left = x.cols; left > 0; i += LANES, left -= LANES)
            store((float *)wide.data + r * wide.stride + i, get(x.data, r * x.stride + i, left), left);
}

static void narrow(lm_tensor x, lm_tensor wide) {
    assert(wide.dtype == LM_F32 && x.dtype == ELEMENT);
    for (int64_t r = 0; r < x.rows; r++)
        for (int64_t i = 0, left = x.cols; left > 0; i += LANES, left -= LANES)
            put(x.data, r * x.stride + i, load((const float *)wide.data + r * wide.stride + i, left), left);
}

static void add(void *sum, const void *a, const void *b, int64_t n) {
    for (int64_t i = 0; i < n; i += LANES)
        put(sum, i, get(a, i, n - i) + get(b, i, n - i), n - i);
}

static void accumulate(float *sum, const void *x, int64_t n) {
    for (int64_t i = 0; i < n; i += LANES)
        store(sum + i, load(sum + i, n - i) + get(x, i, n - i), n - i);
}

static void scale(float *x, float factor, int64_t n) {
    for (int64_t i = 0; i < n; i += LANES)
        store(x + i, load(x + i, n - i) * factor, n - i);
}

static float dot(const void *a, const void *b, int64_t n) {
    vec sum = {0};
    for (int64_t i = 0; i < n; i += LANES)
        sum += get(a, i, n - i) * get(b, i, n - i);
    return sum_of_lanes(sum);
}

static float max(const void *x, int64_t n) {
    vec highest = splat(-INFINITY);
    int64_t i = 0;
    for (; i + 2 * (int64_t)LANES <= n; i += 2 * (int64_t)LANES)
        highest = vec_max(vec_max(get(x, i, LANES), get(x, i + LANES, LANES)), highest);
    for (; i < n; i += LANES)
        highest = vec_max(get_or(x, i, n - i, -INFINITY), highest);
    return max_of_lanes(highest);
}

static double summarize(const void *x, lm_summary summary, int64_t n) {
    if (summary == LM_LARGEST_MAGNITUDE) {
        vec largest = {0};
        for (int64_t i = 0; i < n; i += LANES)
            largest = vec_max(vec_abs(get(x, i, n - i)), largest);
        return max_of_lanes(largest);
    }
    wide_vec low_sum = {0}, high_sum = {0};
    for (int64_t i = 0; i < n; i += LANES) {
        vec values = get(x, i, n - i);
        wide_vec low = wide_half(values, 0), high = wide_half(values, 1);
        low_sum += summary == LM_NORM ? low * low : low;
        high_sum += summary == LM_NORM ? high * high : high;
    }
    double total = 0, sums[LANES / 2];
    low_sum += high_sum;
    memcpy(sums, &low_sum, sizeof sums);
    for (int lane = 0; lane < LANES / 2; lane++)
        total += sums[lane];
    return total;
}

static void summarize_columns(double *totals, lm_tensor x, lm_summary summary) {
    enum { RUN = 256 };
    float row[RUN];
    memset(totals, 0, x.cols * sizeof *totals);
    for (int64_t r = 0; r < x.rows; r++)
        for (int64_t first = 0; first < x.cols; first += RUN) {
            int64_t n = lm_min(RUN, x.cols - first);
            widen((lm_tensor){row, LM_F32, 1, n, n}, (lm_tensor){lm_element(x, r, first), ELEMENT, 1, n, n});
            double *total = totals + first;
            for (int64_t i = 0; i < n; i++) {
                double value = row[i], larger = fabs(value) > total[i] ? fabs(value) : total[i];
                total[i] = summary == LM_SUM    ? total[i] + value
                           : summary == LM_NORM ? total[i] + value * value
                                                : larger;
            }
        }
}

static void fill_uniform(void *x, uint64_t key, int64_t first_draw, double offset, double scale, int64_t n) {
    enum { RUN = 256 };
    float row[RUN];
    for (int64_t first = 0; first < n; first += RUN) {
        int64_t count = lm_min(RUN, n - first);
        for (int64_t i = 0; i < count; i++)
            row[i] = (float)(offset + scale * lm_uniform(key, first_draw + first + i));
        for (int64_t i = 0; i < count; i += LANES)
            put(x, first + i, load(row + i, count - i), count - i);
    }
}

static double exp_sum(float *out, const void *x, float shift, int64_t n) {
    enum { RUN = 32 * LANES }; /* Short fp32 sums do not lose a large vocabulary's small terms. */
    double total = 0;
    for (int64_t first = 0; first < n; first += RUN) {
        vec sum = {0};
        for (int64_t i = first; i < lm_min(n, first + RUN); i += LANES) {
            vec term = vec_exp(get_or(x, i, n - i, -INFINITY) - shift);
            if (out) store(out + i, term, n - i);
            __builtin_prefetch((const char *)x + (n + i) * (ELEMENT == LM_F32 ? 4 : 2), 0, 2); /* the next row */
            sum += term;
        }
        total += sum_of_lanes(sum);
    }
    return total;
}

static float cross_entropy(void *logits, int64_t target, float gradient_scale, float z_loss, int64_t n) {
    /* An fp32 row holds the terms between the two passes. A 16-bit one would round them, so they are formed again. */
    bool holds_terms = ELEMENT == LM_F32 && gradient_scale != 0;
    float highest = max(logits, n);
    vec target_score = get(logits, target, 1) - highest;
    double sum = exp_sum(holds_terms ? logits : NULL, logits, highest, n);
    if (gradient_scale != 0) {
        double softmax_weight = 1 + 2 * (log(sum) + highest) * z_loss;
        float factor = (float)(gradient_scale * softmax_weight / sum);
        for (int64_t i = 0; i < n; i += LANES) {
            vec x = get(logits, i, n - i);
            put(logits, i, (holds_terms ? x : vec_exp(x - highest)) * factor, n - i);
        }
        put(logits, target, splat((float)(gradient_scale * (softmax_weight * vec_exp(target_score)[0] / sum - 1))), 1);
    }
    return (float)(log(sum) - target_score[0]);
}

static float rmsnorm(void *y, const void *s, const void *weight, float eps, int64_t n) {
    float inv_rms = 1 / sqrtf(dot(s, s, n) / (float)n + eps);
    for (int64_t i = 0; i < n; i += LANES)
        put(y, i, get(s, i, n - i) * inv_rms * get(weight, i, n - i), n - i);
    return inv_rms;
}

static void rmsnorm_backward(void *d_s, const void *d_y, const void *s, const void *weight, float inv_rms, bool adds,
                             int64_t n) {
    vec sum = {0};
    for (int64_t i = 0; i < n; i += LANES)
        sum += get(d_y, i, n - i) * get(weight, i, n - i) * get(s, i, n - i);
    float along_s = sum_of_lanes(sum) * inv_rms * inv_rms / (float)n;
    for (int64_t i = 0; i < n; i += LANES) {
        vec across = get(d_y, i, n - i) * get(weight, i, n - i) - get(s, i, n - i) * along_s;
        put(d_s, i, (adds ? get(d_s, i, n - i) : splat(0)) + across * inv_rms, n - i);
    }
}

static void rmsnorm_weight_gradient(float *d_weight, lm_tensor d_y, lm_tensor s, const float *inv_rms) {
    enum { RUN = 16 }; /* Summing this many rows in a register saves stores and roundings. */
    for (int64_t first = 0; first < s.rows; first += RUN)
        for (int64_t i = 0, left = s.cols; left > 0; i += LANES, left -= LANES) {
            vec sum = {0};
            for (int64_t r = first; r < lm_min(s.rows, first + RUN); r++)
                sum += get(d_y.data, r * d_y.stride + i, left) * (get(s.data, r * s.stride + i, left) * inv_rms[r]);
            store(d_weight + i, load(d_weight + i, left) + sum, left);
        }
}

static void rope(void *x, const float *cos_sin, float direction, int64_t head_dim, int64_t n) {
    int64_t half = head_dim / 2;
    for (int64_t head = 0; head < n; head += head_dim)
        for (int64_t i = 0, left = half; left > 0; i += LANES, left -= LANES) {
            vec cosine = load(cos_sin + i, left), sine = load(cos_sin + half + i, left) * direction;
            vec a = get(x, head + i, left), b = get(x, head + half + i, left);
            put(x, head + i, a * cosine - b * sine, left);
            put(x, head + half + i, b * cosine + a * sine, left);
        }
}

static void swiglu(void *y, const void *gate_up, int64_t n) {
    for (int64_t i = 0; i < n; i += LANES) {
        vec gate = get(gate_up, i, n - i);
        put(y, i, gate / (1 + vec_exp(-gate)) * get(gate_up, n + i, n - i), n - i);
    }
}

static void swiglu_backward(void *d_gate_up, const void *d_y, const void *gate_up, int64_t n) {
    for (int64_t i = 0; i < n; i += LANES) {
        vec gate = get(gate_up, i, n - i), up = get(gate_up, n + i, n - i);
        vec sigmoid = 1 / (1 + vec_exp(-gate)), d_scaled = get(d_y, i, n - i) * sigmoid;
        put(d_gate_up, i, d_scaled * up * (1 + gate * (1 - sigmoid)), n - i);
        put(d_gate_up, n + i, d_scaled * gate, n - i);
    }
}

const lm_row_kernels LM_ROW_KERNELS = {
    .name = VECTOR_NAME,
    .widen = widen,
    .narrow = narrow,
    .add = add,
    .accumulate = accumulate,
    .scale = scale,
    .dot = dot,
    .dots = dots,
    .weighted_sum = weighted_sum,
    .max = max,
    .summarize = summarize,
    .summarize_columns = summarize_columns,
    .fill_uniform = fill_uniform,
    .exp_sum = exp_sum,
    .cross_entropy = cross_entropy,
    .dropout = dropout,
    .rmsnorm = rmsnorm,
    .rmsnorm_backward = rmsnorm_backward,
    .rmsnorm_weight_gradient = rmsnorm_weight_gradient,
    .rope = rope,
    .qk_norm = qk_norm,
    .qk_norm_backward = qk_norm_backward,
    .swiglu = swiglu,
    .swiglu_backward = swiglu_backward,
    .adam = adam,
    .adam_8bit = adam_8bit,
    .compute = LM_ELEMENT == LM_F32 ? compute : NULL, /* NOLINT(misc-redundant-expression) */
};
