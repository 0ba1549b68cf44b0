#include "kernels/cpu/vector/row_kernels.h"

#include <float.h>

#include "kernels/cpu/vector/dropout.h"
#include "kernels/cpu/vector/elements.h"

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
    for (int64_t i = 0; i < n; i += LANES)
        highest = vec_max(get_or(x, i, n - i, -INFINITY), highest);
    return max_of_lanes(highest);
}

static double wide_sum(const float *x, bool squares, int64_t n) {
    double sums[LANES] = {0}, total = 0;
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            sums[lane] += squares ? (double)x[i + lane] * x[i + lane] : x[i + lane];
    for (; i < n; i++)
        total += squares ? (double)x[i] * x[i] : x[i];
    for (int lane = 0; lane < LANES; lane++)
        total += sums[lane];
    return total;
}

static double exp_sum(float *out, const void *x, float shift, int64_t n) {
    enum { RUN = 32 * LANES }; /* short fp32 sums, so that a vocabulary's small terms are not lost */
    double total = 0;
    for (int64_t first = 0; first < n; first += RUN) {
        vec sum = {0};
        for (int64_t i = first; i < lm_min(n, first + RUN); i += LANES) {
            vec term = vec_exp(get_or(x, i, n - i, -INFINITY) - shift);
            if (out) store(out + i, term, n - i);
            sum += term;
        }
        total += sum_of_lanes(sum);
    }
    return total;
}

static void softmax_backward(float *d, float *scores, float log_sum_exp, float mean_gradient, int64_t n) {
    for (int64_t i = 0; i < n; i += LANES) {
        vec weight = vec_exp(load(scores + i, n - i) - log_sum_exp);
        store(scores + i, weight, n - i);
        store(d + i, weight * (load(d + i, n - i) - mean_gradient), n - i);
    }
}

static float cross_entropy(void *logits, int64_t target, float gradient_scale, int64_t n) {
    /* An fp32 row holds the terms between the two passes. A 16-bit one would round them, so they are formed again. */
    bool holds_terms = ELEMENT == LM_F32 && gradient_scale != 0;
    float highest = max(logits, n);
    vec target_score = get(logits, target, 1) - highest;
    double sum = exp_sum(holds_terms ? logits : NULL, logits, highest, n);
    if (gradient_scale != 0) {
        float factor = (float)(gradient_scale / sum);
        for (int64_t i = 0; i < n; i += LANES) {
            vec x = get(logits, i, n - i);
            put(logits, i, (holds_terms ? x : vec_exp(x - highest)) * factor, n - i);
        }
        put(logits, target, splat((float)(gradient_scale * (vec_exp(target_score)[0] / sum - 1))), 1);
    }
    return (float)(log(sum) - target_score[0]);
}

static float rmsnorm(void *y, const void *s, const void *gain, float eps, int64_t n) {
    float inv_rms = 1 / sqrtf(dot(s, s, n) / (float)n + eps);
    for (int64_t i = 0; i < n; i += LANES)
        put(y, i, get(s, i, n - i) * inv_rms * get(gain, i, n - i), n - i);
    return inv_rms;
}

static void rmsnorm_backward(void *d_s, const void *d_y, const void *s, const void *gain, float inv_rms, int64_t n) {
    vec sum = {0};
    for (int64_t i = 0; i < n; i += LANES)
        sum += get(d_y, i, n - i) * get(gain, i, n - i) * get(s, i, n - i);
    float along_s = sum_of_lanes(sum) * inv_rms * inv_rms / (float)n;
    for (int64_t i = 0; i < n; i += LANES) {
        vec across = get(d_y, i, n - i) * get(gain, i, n - i) - get(s, i, n - i) * along_s;
        put(d_s, i, get(d_s, i, n - i) + across * inv_rms, n - i);
    }
}

static void gain_gradient(float *d_gain, lm_tensor d_y, lm_tensor s, const float *inv_rms) {
    enum { RUN = 16 }; /* rows summed in a register: fewer stores, and less rounding */
    for (int64_t first = 0; first < s.rows; first += RUN)
        for (int64_t i = 0, left = s.cols; left > 0; i += LANES, left -= LANES) {
            vec sum = {0};
            for (int64_t r = first; r < lm_min(s.rows, first + RUN); r++)
                sum += get(d_y.data, r * d_y.stride + i, left) * (get(s.data, r * s.stride + i, left) * inv_rms[r]);
            store(d_gain + i, load(d_gain + i, left) + sum, left);
        }
}

static void rope(void *x, const float *angles, float direction, int64_t head_dim, int64_t n) {
    int64_t half = head_dim / 2;
    for (int64_t head = 0; head < n; head += head_dim)
        for (int64_t i = 0, left = half; left > 0; i += LANES, left -= LANES) {
            vec cosine = load(angles + i, left), sine = load(angles + half + i, left) * direction;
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

const lm_row_kernels LM_ROW_KERNELS = {
    .name = VECTOR_NAME,
    .widen = widen,
    .narrow = narrow,
    .add = add,
    .accumulate = accumulate,
    .scale = scale,
    .dot = dot,
    .max = max,
    .wide_sum = wide_sum,
    .exp_sum = exp_sum,
    .softmax_backward = softmax_backward,
    .cross_entropy = cross_entropy,
    .dropout = dropout,
    .rmsnorm = rmsnorm,
    .rmsnorm_backward = rmsnorm_backward,
    .gain_gradient = gain_gradient,
    .rope = rope,
    .swiglu = swiglu,
    .swiglu_backward = swiglu_backward,
    .adam = adam,
};
