/* These loops specify the model's operations: the embedding, dropout, the norms, RoPE, attention, SwiGLU and
 * cross-entropy. */
#include "kernels/cpu/reference/reference.h"

#include <stdlib.h>

#include "kernels/single_jobs.h"

static void embed(lm_device *device, lm_tensor y, lm_tensor table, lm_tensor tokens) {
    (void)device;
    FOR_EACH(r, c, y)
        set(y, r, c, get(table, indices(tokens)[r], c));
}

static void embed_backward(lm_device *device, lm_tensor d_table, lm_tensor d_y, lm_tensor tokens) {
    (void)device;
    FOR_EACH(r, c, d_y)
        add(d_table, indices(tokens)[r], c, get(d_y, r, c));
}

static double dropout_factor(const lm_dropout *d, int64_t row, uint32_t index) {
    if (d->rate == 0) return 1;
    uint64_t row_key = lm_random_bits(d->key, ((const uint64_t *)d->token_index.data)[row]);
    return lm_dropout_keeps(row_key, index, lm_dropout_threshold(d->rate)) ? 1 / (1 - (double)d->rate) : 0;
}

static void dropout(lm_device *device, lm_tensor y, lm_tensor x, const lm_dropout *d, bool adds) {
    (void)device;
    FOR_EACH(r, c, y)
        set(y, r, c, (adds ? get(y, r, c) : 0) + dropout_factor(d, r, (uint32_t)c) * get(x, r, c));
}

static void rmsnorm(lm_device *device, const lm_rmsnorm_args *norm) {
    (void)device;
    lm_tensor s = norm->branch.data ? norm->sum : norm->x;
    if (norm->branch.data) {
        FOR_EACH(r, c, s)
            set(s, r, c, get(norm->x, r, c) + get(norm->branch, r, c));
    }
    for (int64_t r = 0; r < s.rows; r++) {
        double squares = 0;
        for (int64_t c = 0; c < s.cols; c++)
            squares += get(s, r, c) * get(s, r, c);
        set(norm->inv_rms, 0, r, 1 / sqrt(squares / (double)s.cols + norm->eps));
    }
    FOR_EACH(r, c, s)
        set(norm->y, r, c, get(norm->weight, 0, c) * get(s, r, c) * get(norm->inv_rms, 0, r));
}

/* With n = s * inv_rms and d_n = d_y * weight:  d_s = inv_rms (d_n - n mean(d_n n)). */
static void rmsnorm_backward(lm_device *device, const lm_rmsnorm_backward_args *norm) {
    lm_tensor s = norm->s, d_y = norm->d_y, weight = norm->weight;
    if (!norm->adds_to_d_s) device->fill(device, norm->d_s, 0);
    if (!norm->adds_to_d_weight) device->fill(device, norm->d_weight, 0);
    for (int64_t r = 0; r < s.rows; r++) {
        double scale = get(norm->inv_rms, 0, r), mean = 0;
        for (int64_t c = 0; c < s.cols; c++)
            mean += get(d_y, r, c) * get(weight, 0, c) * get(s, r, c) * scale / (double)s.cols;
        for (int64_t c = 0; c < s.cols; c++) {
            add(norm->d_s, r, c, scale * (get(d_y, r, c) * get(weight, 0, c) - get(s, r, c) * scale * mean));
            add(norm->d_weight, 0, c, get(d_y, r, c) * get(s, r, c) * scale);
        }
    }
}

static void rope(lm_device *device, lm_tensor x, lm_tensor cos_sin, lm_tensor positions, bool inverse) {
    (void)device;
    int64_t half = cos_sin.cols / 2;
    FOR_EACH(r, c, x) {
        int64_t i = c % cos_sin.cols, position = indices(positions)[r];
        if (i >= half) continue;
        double cosine = get(cos_sin, position, i), sine = (inverse ? -1 : 1) * get(cos_sin, position, half + i);
        double a = get(x, r, c), b = get(x, r, c + half);
        set(x, r, c, a * cosine - b * sine);
        set(x, r, c + half, b * cosine + a * sine);
    }
}

/* This returns fp64 zeros in the shape of `result`, so that a sum is rounded only once. */
static lm_tensor begin_sums(lm_tensor result) {
    double *zeros = calloc((size_t)(result.rows * result.cols), sizeof *zeros);
    if (!zeros) abort();
    return (lm_tensor){zeros, LM_F64, result.rows, result.cols, result.cols};
}

static void end_sums(lm_tensor result, lm_tensor sums) {
    FOR_EACH(r, c, result)
        set(result, r, c, get(sums, r, c));
    free(sums.data);
}

/* Span i of a row is the columns that share inv_rms[., i]: a head, or all the queries, or all the keys. */
typedef struct {
    int64_t first, width;
    bool is_key;
} norm_span;

static norm_span span_at(const lm_qk_norm_args *norm, int64_t i) {
    if (norm->per_head) return (norm_span){i * norm->head_dim, norm->head_dim, i >= norm->heads};
    return (norm_span){i * norm->heads * norm->head_dim, (i ? norm->kv_heads : norm->heads) * norm->head_dim, i == 1};
}

static void qk_norm(lm_device *device, const lm_qk_norm_args *norm) {
    lm_tensor qk = norm->qk, result = begin_sums(qk);
    if (norm->input.data) {
        FOR_EACH(r, c, qk)
            set(norm->input, r, c, get(qk, r, c));
    }
    for (int64_t r = 0; r < qk.rows; r++)
        for (int64_t i = 0; i < (norm->per_head ? norm->heads + norm->kv_heads : 2); i++) {
            norm_span span = span_at(norm, i);
            lm_tensor x = lm_cols(qk, span.first, span.width), weight = span.is_key ? norm->k_weight : norm->q_weight;
            double squares = 0;
            for (int64_t c = 0; c < x.cols; c++)
                squares += get(x, r, c) * get(x, r, c);
            double inv_rms = 1 / sqrt(squares / (double)x.cols + norm->eps);
            if (norm->inv_rms.data) set(norm->inv_rms, r, i, inv_rms);
            for (int64_t c = 0; c < x.cols; c++)
                set(result, r, span.first + c, get(weight, 0, c) * get(x, r, c) * inv_rms);
        }
    if (norm->cos_sin.data) rope(device, result, norm->cos_sin, norm->positions, false);
    end_sums(qk, result);
}

/* Each span follows the formula of rmsnorm_backward. */
static void qk_norm_backward(lm_device *device, lm_tensor d_qk, lm_tensor d_q_weight, lm_tensor d_k_weight,
                             bool accumulates, const lm_qk_norm_args *norm) {
    (void)device;
    lm_tensor d_weights[] = {d_q_weight, d_k_weight}, sums[] = {begin_sums(d_q_weight), begin_sums(d_k_weight)};
    FOR_EACH(r, i, norm->inv_rms) {
        norm_span span = span_at(norm, i);
        lm_tensor x = lm_cols(norm->input, span.first, span.width), d = lm_cols(d_qk, span.first, span.width);
        lm_tensor weight = span.is_key ? norm->k_weight : norm->q_weight;
        double inv_rms = get(norm->inv_rms, r, i), mean = 0;
        for (int64_t c = 0; c < x.cols; c++)
            mean += get(d, r, c) * get(weight, 0, c) * get(x, r, c) * inv_rms / (double)x.cols;
        for (int64_t c = 0; c < x.cols; c++) {
            add(sums[span.is_key], 0, c, get(d, r, c) * get(x, r, c) * inv_rms);
            set(d, r, c, inv_rms * (get(d, r, c) * get(weight, 0, c) - get(x, r, c) * inv_rms * mean));
        }
    }
    for (int i = 0; i < 2; i++) {
        for (int64_t c = 0; accumulates && c < sums[i].cols; c++)
            add(sums[i], 0, c, get(d_weights[i], 0, c));
        end_sums(d_weights[i], sums[i]);
    }
}

/* A query has its row, its sequence's first row, and the columns of its head's query, key and value. */
typedef struct {
    int64_t row, first, q, k, v;
} query;

static query query_at(const lm_attention_args *a, int64_t row, int64_t head) {
    int64_t sequence = 0, key_head = a->heads + head / (a->heads / a->kv_heads);
    while (indices(a->cu_seqlens)[sequence + 1] <= row)
        sequence++;
    return (query){row, indices(a->cu_seqlens)[sequence], head * a->head_dim, key_head * a->head_dim,
                   (key_head + a->kv_heads) * a->head_dim};
}

static double score(const lm_attention_args *a, query at, int64_t key_row) {
    double sum = 0;
    for (int64_t i = 0; i < a->head_dim; i++)
        sum += get(a->qkv, at.row, at.q + i) * get(a->qkv, key_row, at.k + i);
    return sum / sqrt((double)a->head_dim);
}

static double attention_dropout_factor(const lm_attention_args *a, query at, int64_t head, int64_t key_row) {
    return dropout_factor(&a->dropout, at.row, lm_attention_draw((uint32_t)head, (uint32_t)(key_row - at.first)));
}

static double log_add_exp(double a, double b) {
    return (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

static double log_sum_exp_of_scores(const lm_attention_args *a, query at) {
    double total = -INFINITY;
    for (int64_t key = at.first; key <= at.row; key++)
        total = log_add_exp(total, score(a, at, key));
    return total;
}

static void attention(lm_device *device, const lm_attention_args *a) {
    (void)device;
    lm_tensor sums = begin_sums(a->out);
    FOR_EACH(row, head, a->log_sum_exp) {
        query at = query_at(a, row, head);
        double total = log_sum_exp_of_scores(a, at);
        set(a->log_sum_exp, row, head, total);
        for (int64_t key = at.first; key <= row; key++) {
            double weight = exp(score(a, at, key) - total) * attention_dropout_factor(a, at, head, key);
            for (int64_t i = 0; i < a->head_dim; i++)
                add(sums, row, at.q + i, weight * get(a->qkv, key, at.v + i));
        }
    }
    end_sums(a->out, sums);
}

static void attention_backward(lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a) {
    lm_tensor sums = begin_sums(d_qkv);
    FOR_EACH(row, head, a->log_sum_exp) {
        query at = query_at(a, row, head);
        for (int64_t key = at.first; key <= row; key++) {
            double weight = exp(score(a, at, key) - get(a->log_sum_exp, row, head)), d_score = 0;
            double kept = attention_dropout_factor(a, at, head, key);
            for (int64_t i = 0; i < a->head_dim; i++)
                d_score += get(d_out, row, at.q + i) * (kept * get(a->qkv, key, at.v + i) - get(a->out, row, at.q + i));
            d_score *= weight / sqrt((double)a->head_dim);
            for (int64_t i = 0; i < a->head_dim; i++) {
                add(sums, row, at.q + i, d_score * get(a->qkv, key, at.k + i));
                add(sums, key, at.k + i, d_score * get(a->qkv, row, at.q + i));
                add(sums, key, at.v + i, kept * weight * get(d_out, row, at.q + i));
            }
        }
    }
    end_sums(d_qkv, sums);
    lm_rope_backward(device, d_qkv, a);
}

static double step_score(lm_tensor query_head, lm_tensor key_head, int64_t key) {
    double sum = 0;
    for (int64_t i = 0; i < query_head.cols; i++)
        sum += get(query_head, 0, i) * get(key_head, key, i);
    return sum / sqrt((double)query_head.cols);
}

static void attention_decode(lm_device *device, lm_tensor out, lm_tensor queries, lm_tensor keys, lm_tensor values,
                             int64_t head_dim) {
    (void)device;
    lm_tensor sums = begin_sums(out);
    for (int64_t head = 0; head < out.cols / head_dim; head++) {
        int64_t col = head * head_dim, key_col = head / (out.cols / keys.cols) * head_dim;
        lm_tensor query_head = lm_cols(queries, col, head_dim), key_head = lm_cols(keys, key_col, head_dim);
        double total = -INFINITY;
        for (int64_t key = 0; key < keys.rows; key++)
            total = log_add_exp(total, step_score(query_head, key_head, key));
        for (int64_t key = 0; key < keys.rows; key++) {
            double weight = exp(step_score(query_head, key_head, key) - total);
            for (int64_t i = 0; i < head_dim; i++)
                add(sums, 0, col + i, weight * get(values, key, key_col + i));
        }
    }
    end_sums(out, sums);
}

static void swiglu(lm_device *device, lm_tensor y, lm_tensor gate_up) {
    (void)device;
    FOR_EACH(r, c, y)
        set(y, r, c, get(gate_up, r, c) / (1 + exp(-get(gate_up, r, c))) * get(gate_up, r, y.cols + c));
}

static void swiglu_backward(lm_device *device, lm_tensor d_gate_up, lm_tensor d_y, lm_tensor gate_up) {
    (void)device;
    FOR_EACH(r, c, d_y) {
        double gate = get(gate_up, r, c), up = get(gate_up, r, d_y.cols + c), sigmoid = 1 / (1 + exp(-gate));
        set(d_gate_up, r, c, get(d_y, r, c) * up * sigmoid * (1 + gate * (1 - sigmoid)));
        set(d_gate_up, r, d_y.cols + c, get(d_y, r, c) * gate * sigmoid);
    }
}

static void cross_entropy(lm_device *device, lm_tensor losses, lm_tensor logits, lm_tensor targets, int64_t classes,
                          float gradient_scale, float z_loss) {
    (void)device;
    for (int64_t r = 0; r < logits.rows; r++) {
        int32_t target = indices(targets)[r];
        double total = -INFINITY;
        for (int64_t c = 0; c < classes; c++)
            total = log_add_exp(total, get(logits, r, c));
        bool counts = target != LM_NO_TARGET;
        set(losses, 0, r, counts ? total - get(logits, r, target) : 0);
        double softmax_weight = 1 + 2 * total * z_loss;
        for (int64_t c = 0; gradient_scale != 0 && c < logits.cols; c++)
            set(logits, r, c,
                counts && c < classes
                    ? gradient_scale * (softmax_weight * exp(get(logits, r, c) - total) - (c == target))
                    : 0);
    }
}

void lm_reference_install_model_ops(lm_device *device) {
    device->embed = embed;
    device->embed_backward = embed_backward;
    device->dropout = dropout;
    device->multi_dropout = lm_dropout_one_by_one;
    device->rmsnorm = rmsnorm;
    device->rmsnorm_backward = rmsnorm_backward;
    device->qk_norm = qk_norm;
    device->qk_norm_backward = qk_norm_backward;
    device->rope = rope;
    device->attention = attention;
    device->attention_backward = attention_backward;
    device->attention_decode = attention_decode;
    device->swiglu = swiglu;
    device->swiglu_backward = swiglu_backward;
    device->cross_entropy = cross_entropy;
}
