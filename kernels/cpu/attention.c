/* Blocked causal attention. Scores exist one tile at a time, on the thread's stack, with a running maximum and sum for
 * each query; tiles above the diagonal are never formed. One thread owns every output of a task, so any schedule
 * gives the same bits.
 *
 * Sums are formed in fp32: in the output itself if that is fp32, or else in the thread's scratch, one window of the
 * output at a time. Only very long sequences and very wide heads need more than one. */
#include "kernels/cpu/internal.h"

enum { TILE_QUERIES = 64, TILE_KEYS = 256 };

_Static_assert((TILE_QUERIES + 2 * TILE_KEYS) * (LM_WINDOW_COLS + LM_ROW_GAP) <= LM_SUM_FLOATS,
               "a window holds a tile");

typedef struct {
    _Alignas(64) float values[TILE_QUERIES * TILE_KEYS];
} tile_storage;

/* One head of one sequence: [length, head_dim] each. */
typedef struct {
    lm_tensor q, k, v;
} head_parts;

typedef struct {
    lm_interval rows, cols;
} window;

/* The dropout of one query head of one sequence. */
typedef struct {
    const lm_dropout *dropout;
    int64_t first_row, head;
} head_dropout;

static int64_t end_of(lm_interval span) {
    return span.first + span.count;
}

/* At most `most` from `first`, and none from `end`. */
static lm_interval span_from(int64_t first, int64_t most, int64_t end) {
    return (lm_interval){first, lm_min(most, end - first)};
}

static int64_t window_cols(lm_tensor head) {
    return head.dtype == LM_F32 ? head.cols : lm_min(head.cols, LM_WINDOW_COLS);
}

/* Whole tiles of keys, whose dK and dV fit beside one tile's dQ. */
static int64_t window_rows(lm_tensor head) {
    if (head.dtype == LM_F32) return head.rows;
    return (LM_SUM_FLOATS / lm_scratch_stride(window_cols(head)) - TILE_QUERIES) / 2 / TILE_KEYS * TILE_KEYS;
}

static lm_tensor columns(lm_tensor x, lm_interval cols) {
    return lm_cols(x, cols.first, cols.count);
}

static lm_tensor sequence_head(lm_tensor x, const lm_attention *a, int64_t sequence, int64_t head, int64_t width) {
    const int32_t *start = indices(a->starts) + sequence;
    return lm_cols(lm_rows(x, start[0], start[1] - start[0]), head * width, width);
}

static head_parts parts_of(lm_tensor qkv, const lm_attention *a, int64_t sequence, int64_t head) {
    int64_t key_head = a->heads + head / (a->heads / a->kv_heads);
    return (head_parts){sequence_head(qkv, a, sequence, head, a->head_dim),
                        sequence_head(qkv, a, sequence, key_head, a->head_dim),
                        sequence_head(qkv, a, sequence, key_head + a->kv_heads, a->head_dim)};
}

static head_dropout dropout_of(const lm_attention *a, int64_t sequence, int64_t head) {
    return (head_dropout){&a->dropout, indices(a->starts)[sequence], head};
}

/* values: one query's weights for these keys, or their gradients. */
static void drop(const lm_cpu *cpu, float *values, head_dropout d, int64_t query, lm_interval keys) {
    if (d.dropout->rate == 0) return;
    cpu->row[LM_F32]->dropout(values, values, d.dropout->rate, dropout_row_key(d.dropout, d.first_row + query),
                              lm_attention_draw((uint32_t)d.head, (uint32_t)keys.first), false, keys.count);
}

/* The tile's rows of q, and its rows of k and v. */
static head_parts tile_of(head_parts head, lm_interval queries, int64_t first_key) {
    int64_t keys = lm_min(TILE_KEYS, end_of(queries) - first_key);
    return (head_parts){lm_rows(head.q, queries.first, queries.count), lm_rows(head.k, first_key, keys),
                        lm_rows(head.v, first_key, keys)};
}

/* scale * a b^T */
static lm_tensor tile_product(const lm_cpu *cpu, tile_storage *storage, lm_tensor a, lm_tensor b, float scale) {
    lm_tensor tile = {storage->values, LM_F32, a.rows, b.rows, lm_aligned(b.rows)};
    lm_cpu_product(cpu, tile, a, b, (lm_product){.transpose_b = true, .alpha = scale});
    return tile;
}

/* Zeroes the keys that come after the query, and gives the count of the others. TILE_KEYS is a multiple of
 * TILE_QUERIES, so there is at least one. */
static int64_t mask_row(lm_tensor tile, int64_t row, int64_t query_minus_first_key) {
    int64_t visible = lm_min(tile.cols, query_minus_first_key + 1);
    memset(floats(tile, row) + visible, 0, (size_t)(tile.cols - visible) * sizeof(float));
    return visible;
}

/* out: these queries' rows, in these columns. */
static void forward_queries(const lm_cpu *cpu, lm_tensor out, lm_tensor log_sum_exp, head_parts head,
                            head_dropout dropout, lm_interval queries, lm_interval cols) {
    const lm_row_kernels *row = cpu->row[LM_F32];
    lm_tensor sums = lm_scratch_take(&(lm_scratch_left){own_scratch(cpu)->sums, LM_SUM_FLOATS}, out);
    tile_storage storage;
    float highest[TILE_QUERIES], sum[TILE_QUERIES], scale = 1 / sqrtf((float)head.q.cols);
    for (int64_t first_key = 0; first_key < end_of(queries); first_key += TILE_KEYS) {
        head_parts tile = tile_of(head, queries, first_key);
        lm_tensor weights = tile_product(cpu, &storage, tile.q, tile.k, scale);
        bool first = first_key == 0, last = first_key + TILE_KEYS >= end_of(queries);
        for (int64_t r = 0; r < queries.count; r++) {
            float *scores = floats(weights, r);
            int64_t visible = mask_row(weights, r, queries.first + r - first_key);
            float top = row->max(scores, visible), kept = 0; /* kept: the weight of the earlier tiles' terms */
            if (!first) {
                top = fmaxf(top, highest[r]);
                kept = expf(highest[r] - top);
            }
            sum[r] = (float)row->exp_sum(scores, scores, top, visible) + (first ? 0 : kept * sum[r]);
            highest[r] = top;
            drop(cpu, scores, dropout, queries.first + r, (lm_interval){first_key, visible});
            if (last) { /* dividing here saves a pass over the output */
                row->scale(scores, 1 / sum[r], visible);
                kept /= sum[r];
                *floats(log_sum_exp, r) = top + logf(sum[r]);
            }
            if (!first) row->scale(floats(sums, r), kept, sums.cols);
        }
        lm_cpu_product(cpu, sums, weights, columns(tile.v, cols), (lm_product){.alpha = 1, .beta = first ? 0 : 1});
    }
    store_sums(cpu, out, sums);
}

static void attention(lm_device *device, const lm_attention *a) {
    const lm_cpu *cpu = device->state;
#pragma omp parallel for num_threads(cpu->threads) schedule(dynamic)
    for (int64_t task = 0; task < (a->starts.cols - 1) * a->heads; task++) {
        int64_t sequence = task / a->heads, head = task % a->heads;
        lm_tensor out = sequence_head(a->out, a, sequence, head, a->head_dim);
        lm_tensor log_sum_exp = sequence_head(a->log_sum_exp, a, sequence, head, 1);
        for (int64_t first = 0; first < out.rows; first += TILE_QUERIES)
            for (int64_t col = 0; col < out.cols; col += window_cols(out)) {
                lm_interval queries = span_from(first, TILE_QUERIES, out.rows),
                            cols = span_from(col, window_cols(out), out.cols);
                forward_queries(cpu, block_of(out, queries, cols), lm_rows(log_sum_exp, first, queries.count),
                                parts_of(a->qkv, a, sequence, head), dropout_of(a, sequence, head), queries, cols);
            }
    }
    lm_host_exchange_advance();
}

/* What backward reads of one query head of one sequence. */
typedef struct {
    head_parts qkv;
    lm_tensor out, d_out, log_sum_exp;
    head_dropout dropout;
} head_inputs;

/* With P = exp(S - log_sum_exp) and dP = dropout(d_out V^T):  dS = P (dP - d_out . out),
 * dQ = scale dS K,  dK += scale dS^T Q,  dV += dropout(P)^T d_out.
 * sums.k and sums.v span the window. sums.q spans the queries, and is absent if they come after the window: then only
 * the window's keys are visited. */
static void backward_queries(const lm_cpu *cpu, head_parts sums, const head_inputs *in, lm_interval queries, window w) {
    tile_storage weight_storage, gradient_storage;
    lm_tensor d_out = lm_rows(in->d_out, queries.first, queries.count);
    float mean_gradient[TILE_QUERIES], scale = 1 / sqrtf((float)d_out.cols);
    for (int64_t r = 0; r < queries.count; r++)
        mean_gradient[r] =
            kernels_for(cpu, d_out)->dot(row_of(d_out, r), row_of(in->out, queries.first + r), d_out.cols);
    int64_t key_end = lm_min(end_of(queries), end_of(w.rows));
    for (int64_t first_key = sums.q.data ? 0 : w.rows.first; first_key < key_end; first_key += TILE_KEYS) {
        head_parts tile = tile_of(in->qkv, queries, first_key);
        lm_tensor weights = tile_product(cpu, &weight_storage, tile.q, tile.k, scale);
        lm_tensor d_scores = tile_product(cpu, &gradient_storage, d_out, tile.v, 1);
        for (int64_t r = 0; r < queries.count; r++) {
            mask_row(weights, r, queries.first + r - first_key);
            int64_t visible = mask_row(d_scores, r, queries.first + r - first_key);
            drop(cpu, floats(d_scores, r), in->dropout, queries.first + r, (lm_interval){first_key, visible});
            cpu->row[LM_F32]->softmax_backward(floats(d_scores, r), floats(weights, r),
                                               *floats(in->log_sum_exp, queries.first + r), mean_gradient[r], visible);
            drop(cpu, floats(weights, r), in->dropout, queries.first + r, (lm_interval){first_key, visible});
        }
        if (sums.q.data)
            lm_cpu_product(cpu, sums.q, d_scores, columns(tile.k, w.cols),
                           (lm_product){.alpha = scale, .beta = first_key == 0 ? 0 : 1});
        if (first_key < w.rows.first) continue;
        lm_cpu_product(cpu, lm_rows(sums.k, first_key - w.rows.first, tile.k.rows), d_scores, columns(tile.q, w.cols),
                       (lm_product){.transpose_a = true, .alpha = scale, .beta = 1});
        lm_cpu_product(cpu, lm_rows(sums.v, first_key - w.rows.first, tile.v.rows), weights, columns(d_out, w.cols),
                       (lm_product){.transpose_a = true, .alpha = 1, .beta = 1});
    }
}

/* Stores the window of d_q, and adds to the sums of dK and dV. */
static void backward_head(const lm_cpu *cpu, lm_tensor d_q, head_parts sums, lm_scratch_left room,
                          const head_inputs *in, window w) {
    for (int64_t first = w.rows.first; first < d_q.rows; first += TILE_QUERIES) {
        lm_interval queries = span_from(first, TILE_QUERIES, d_q.rows);
        lm_tensor d_tile = block_of(d_q, queries, w.cols);
        lm_scratch_left tile_room = room;
        sums.q = first < end_of(w.rows) ? lm_scratch_take(&tile_room, d_tile) : (lm_tensor){0};
        backward_queries(cpu, sums, in, queries, w);
        if (sums.q.data) store_sums(cpu, d_tile, sums.q);
    }
}

static void backward_window(const lm_cpu *cpu, lm_tensor d_qkv, lm_tensor d_out, const lm_attention *a,
                            int64_t sequence, lm_interval heads, window w) {
    head_parts shared = parts_of(d_qkv, a, sequence, heads.first), sums = {0};
    lm_tensor d_k = block_of(shared.k, w.rows, w.cols), d_v = block_of(shared.v, w.rows, w.cols);
    lm_scratch_left room = {own_scratch(cpu)->sums, LM_SUM_FLOATS};
    sums.k = lm_scratch_take(&room, d_k);
    sums.v = lm_scratch_take(&room, d_v);
    set_to_zero(sums.k);
    set_to_zero(sums.v);
    for (int64_t head = heads.first; head < end_of(heads); head++) {
        head_inputs in = {.qkv = parts_of(a->qkv, a, sequence, head),
                          .out = sequence_head(a->out, a, sequence, head, a->head_dim),
                          .d_out = sequence_head(d_out, a, sequence, head, a->head_dim),
                          .log_sum_exp = sequence_head(a->log_sum_exp, a, sequence, head, 1),
                          .dropout = dropout_of(a, sequence, head)};
        backward_head(cpu, parts_of(d_qkv, a, sequence, head).q, sums, room, &in, w);
    }
    store_sums(cpu, d_k, sums.k);
    store_sums(cpu, d_v, sums.v);
}

/* A task is a key and value head with all the query heads that share it. */
static void attention_backward(lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention *a) {
    const lm_cpu *cpu = device->state;
    assert(d_out.dtype == a->out.dtype);
    int64_t group = a->heads / a->kv_heads;
#pragma omp parallel for num_threads(cpu->threads) schedule(dynamic)
    for (int64_t task = 0; task < (a->starts.cols - 1) * a->kv_heads; task++) {
        int64_t sequence = task / a->kv_heads, first_head = task % a->kv_heads * group;
        lm_tensor head = parts_of(d_qkv, a, sequence, first_head).k;
        int64_t rows = window_rows(head), cols = window_cols(head);
        for (int64_t row = 0; row < head.rows; row += rows)
            for (int64_t col = 0; col < head.cols; col += cols)
                backward_window(cpu, d_qkv, d_out, a, sequence, (lm_interval){first_head, group},
                                (window){span_from(row, rows, head.rows), span_from(col, cols, head.cols)});
    }
    lm_turn_gradients_back(device, d_qkv, a);
    lm_host_exchange_advance();
}

static void attention_step(lm_device *device, lm_tensor out, lm_tensor queries, lm_tensor keys, lm_tensor values,
                           int64_t head_dim) {
    const lm_cpu *cpu = device->state;
    const lm_row_kernels *row = kernels_for(cpu, out), *wide = cpu->row[LM_F32];
    int64_t length = keys.rows, group = out.cols / keys.cols;
    assert(length <= LM_SUM_FLOATS);
#pragma omp parallel for num_threads(cpu->threads)
    for (int64_t head = 0; head < out.cols / head_dim; head++) {
        lm_interval shared = {head / group * head_dim, head_dim};
        float *weights = own_scratch(cpu)->sums;
        row->dots(weights, lm_cols(queries, head * head_dim, head_dim), columns(keys, shared));
        wide->scale(weights, 1 / sqrtf((float)head_dim), length);
        wide->scale(weights, (float)(1 / wide->exp_sum(weights, weights, wide->max(weights, length), length)), length);
        row->weighted_sum(lm_element(out, 0, head * head_dim), weights, columns(values, shared));
    }
}

void lm_cpu_install_attention(lm_device *device) {
    device->attention = attention;
    device->attention_backward = attention_backward;
    device->attention_step = attention_step;
}
