/* This is flash attention for the CPU. Scores exist one tile of [keys, queries] at a time, and an online softmax keeps
 * row_max and row_sum for each query. Tiles above the causal diagonal are never formed. A tile's queries are transposed
 * once (the suffix _t), and keys and values are read where they lie. One thread owns every output of a task, so any
 * schedule gives the same bits.
 *
 * Sums are accumulated in fp32. Those of dK and dV are in the output itself if that is fp32, or else in the thread's
 * scratch, one window of keys at a time. Only very long sequences and very wide heads need more than one window.
 *
 * The tiles' matmuls are our own, since a library would pack the keys and values anew for each tile. Backward
 * rebuilds each tile from the saved log-sum-exp. */
#include "kernels/cpu/internal.h"

enum { TILE_QUERIES = 64, TILE_KEYS = 96, DIAGONAL_KEYS = 16 };

_Static_assert((5 * TILE_QUERIES + 2 * TILE_KEYS) * (LM_WIDEST_HEAD + LM_ROW_GAP) + 3 * TILE_KEYS * TILE_QUERIES <=
                   2 * LM_PANEL_FLOATS,
               "the panels hold all of backward's tiles");

/* These are one head of one sequence, each [length, head_dim]. */
typedef struct {
    lm_tensor q, k, v;
} head_parts;

/* This is the dropout of one query head of one sequence. */
typedef struct {
    const lm_dropout *dropout;
    int64_t first_row, head;
} head_dropout;

/* A tile has some keys, and those of a block of queries that see any of them. */
typedef struct {
    lm_interval keys, queries;
    lm_interval lanes; /* These are the same queries, counted from the block's first and padded to whole vectors. */
    int64_t lead;
} tile;

static int64_t end_of(lm_interval span) {
    return span.first + span.count;
}

/* This returns the span that starts at `first`, has at most `most` entries, and stops before `end`. */
static lm_interval span_from(int64_t first, int64_t most, int64_t end) {
    return (lm_interval){first, lm_min(most, end - first)};
}

static lm_tensor rows(lm_tensor x, lm_interval span) {
    return lm_rows(x, span.first, span.count);
}

static lm_tensor columns(lm_tensor x, lm_interval cols) {
    return lm_cols(x, cols.first, cols.count);
}

static lm_tensor sequence_head(lm_tensor x, const lm_attention_args *a, int64_t sequence, int64_t head, int64_t width) {
    const int32_t *start = indices(a->cu_seqlens) + sequence;
    return lm_cols(lm_rows(x, start[0], start[1] - start[0]), head * width, width);
}

static head_parts parts_of(lm_tensor qkv, const lm_attention_args *a, int64_t sequence, int64_t head) {
    int64_t key_head = a->heads + head / (a->heads / a->kv_heads);
    return (head_parts){sequence_head(qkv, a, sequence, head, a->head_dim),
                        sequence_head(qkv, a, sequence, key_head, a->head_dim),
                        sequence_head(qkv, a, sequence, key_head + a->kv_heads, a->head_dim)};
}

static head_dropout dropout_of(const lm_attention_args *a, int64_t sequence, int64_t head) {
    return (head_dropout){&a->dropout, indices(a->cu_seqlens)[sequence], head};
}

/* Tiles are short along the diagonal, where each leaves out the queries before it. */
static tile tile_from(int64_t first_key, int64_t key_end, lm_interval queries) {
    lm_interval keys = first_key < queries.first ? span_from(first_key, TILE_KEYS, lm_min(key_end, queries.first))
                                                 : span_from(first_key, DIAGONAL_KEYS, key_end);
    lm_interval seeing = span_from(lm_max(first_key, queries.first), TILE_QUERIES, end_of(queries));
    lm_interval lanes = {seeing.first - queries.first, lm_ceil_div(seeing.count, DIAGONAL_KEYS) * DIAGONAL_KEYS};
    return (tile){keys, seeing, lanes, seeing.first - first_key};
}

/* This takes a matrix [count, TILE_QUERIES] from the arena. */
static lm_tensor query_lanes(lm_scratch_arena *arena, int64_t count) {
    return lm_scratch_matrix(arena, count, TILE_QUERIES, TILE_QUERIES);
}

static lm_tensor transposed(const lm_cpu *cpu, lm_scratch_arena *arena, lm_tensor x) {
    lm_tensor x_t = query_lanes(arena, x.cols);
    cpu->tiles->transpose(x_t, x);
    return x_t;
}

/* This returns scale * x x_t, for the tile's keys in x and its lanes of x_t. */
static lm_tensor scores_of(const lm_cpu *cpu, lm_scratch_arena *arena, tile t, lm_tensor x, lm_tensor x_t,
                           float scale) {
    lm_tensor scores = columns(query_lanes(arena, t.keys.count), t.lanes);
    cpu->tiles->matmul(scores, x, columns(x_t, t.lanes), (lm_product){.alpha = scale});
    return scores;
}

/* This returns the factors by which dropout multiplies the tile's probabilities. They are absent at a rate of 0. */
static lm_tensor dropout_factors(const lm_cpu *cpu, lm_scratch_arena *arena, head_dropout d, tile t) {
    if (d.dropout->rate == 0) return (lm_tensor){0};
    float by_query[TILE_QUERIES][TILE_KEYS];
    for (int64_t query = 0; query < t.queries.count; query++) {
        for (int64_t key = 0; key < t.keys.count; key++)
            by_query[query][key] = 1;
        cpu->row[LM_F32]->dropout(by_query[query], by_query[query], d.dropout->rate,
                                  dropout_row_key(d.dropout, d.first_row + t.queries.first + query),
                                  lm_attention_draw((uint32_t)d.head, (uint32_t)t.keys.first), false, t.keys.count);
    }
    return transposed(cpu, arena, (lm_tensor){by_query, LM_F32, t.queries.count, t.keys.count, TILE_KEYS});
}

static void drop(const lm_cpu *cpu, lm_tensor x, lm_tensor factors) {
    if (factors.data) cpu->tiles->scale(x, factors);
}

/* `out` and `log_sum_exp` have only the rows of these queries. */
static void forward_queries(const lm_cpu *cpu, lm_tensor out, lm_tensor log_sum_exp, head_parts head,
                            head_dropout dropout, lm_interval queries) {
    lm_scratch_arena arena = panel_arena(cpu);
    lm_tensor q_t = transposed(cpu, &arena, rows(head.q, queries)), out_t = query_lanes(&arena, out.cols);
    float row_max[TILE_QUERIES], row_sum[TILE_QUERIES] = {0}, rescale[TILE_QUERIES] = {0},
                                 scale = 1 / sqrtf((float)out.cols);
    lm_tensor rescale_row = {rescale, LM_F32, 1, TILE_QUERIES, TILE_QUERIES};
    for (int query = 0; query < TILE_QUERIES; query++)
        row_max[query] = -INFINITY;
    for (int64_t first_key = 0; first_key < end_of(queries);) {
        tile t = tile_from(first_key, end_of(queries), queries);
        lm_scratch_arena tile_arena = arena;
        lm_tensor k = widened(cpu, &tile_arena, rows(head.k, t.keys)),
                  v = widened(cpu, &tile_arena, rows(head.v, t.keys));
        lm_tensor probs = scores_of(cpu, &tile_arena, t, k, q_t, scale), seeing = columns(out_t, t.lanes);
        cpu->tiles->online_softmax(probs, t.lead, row_max + t.lanes.first, row_sum + t.lanes.first,
                                   rescale + t.lanes.first);
        drop(cpu, probs, dropout_factors(cpu, &tile_arena, dropout, t));
        if (first_key > 0) cpu->tiles->scale(seeing, columns(rescale_row, t.lanes));
        cpu->tiles->matmul(seeing, v, probs,
                           (lm_product){.transpose_a = true, .alpha = 1, .beta = first_key > 0 ? 1 : 0});
        first_key = end_of(t.keys);
    }
    for (int64_t query = 0; query < queries.count; query++) {
        *floats(log_sum_exp, query) = row_max[query] + logf(row_sum[query]);
        rescale[query] = 1 / row_sum[query];
    }
    out_t.cols = queries.count;
    cpu->tiles->scale(out_t, rescale_row);
    cpu->tiles->transpose(out, out_t);
}

static void attention(lm_device *device, const lm_attention_args *a) {
    const lm_cpu *cpu = device->state;
#pragma omp parallel for num_threads(cpu->threads) schedule(dynamic)
    for (int64_t task = 0; task < (a->cu_seqlens.cols - 1) * a->heads; task++) {
        int64_t sequence = task / a->heads, head = task % a->heads;
        lm_tensor out = sequence_head(a->out, a, sequence, head, a->head_dim);
        lm_tensor log_sum_exp = sequence_head(a->log_sum_exp, a, sequence, head, 1);
        for (int64_t first = 0; first < out.rows; first += TILE_QUERIES) {
            lm_interval queries = span_from(first, TILE_QUERIES, out.rows);
            forward_queries(cpu, rows(out, queries), rows(log_sum_exp, queries), parts_of(a->qkv, a, sequence, head),
                            dropout_of(a, sequence, head), queries);
        }
    }
    lm_comm_progress();
}

/* The backward pass reads these for one query head of one sequence. */
typedef struct {
    head_parts qkv;
    lm_tensor out, d_out, log_sum_exp;
    head_dropout dropout;
} head_inputs;

/* Rows far apart compete for a few cache sets, so these are copied even from fp32. */
static lm_tensor close_copy(const lm_cpu *cpu, lm_scratch_arena *arena, lm_tensor x) {
    lm_tensor copy = lm_scratch_matrix(arena, x.rows, x.cols, lm_scratch_stride(x.cols));
    kernels_for(cpu, x)->widen(copy, x);
    return copy;
}

/* With P = exp(S - log_sum_exp), dP = dropout(d_out V^T) and delta = d_out . out, the gradients are
 * dS = P (dP - delta),  dQ = scale dS K,  dK += scale dS^T Q,  dV += dropout(P)^T d_out.
 * d.k and d.v are the window's sums. d.q has these queries' rows, and is absent if they come after the window: then
 * only the window's keys are visited. */
static void backward_queries(const lm_cpu *cpu, head_parts d, const head_inputs *in, lm_interval queries,
                             lm_interval window) {
    lm_scratch_arena arena = panel_arena(cpu);
    lm_tensor q = close_copy(cpu, &arena, rows(in->qkv.q, queries)), q_t = transposed(cpu, &arena, q);
    lm_tensor d_out = close_copy(cpu, &arena, rows(in->d_out, queries)), d_out_t = transposed(cpu, &arena, d_out);
    lm_tensor d_q_t = query_lanes(&arena, q.cols);
    float log_sum_exp[TILE_QUERIES] = {0}, delta[TILE_QUERIES] = {0}, scale = 1 / sqrtf((float)q.cols);
    for (int64_t i = 0, r = queries.first; i < queries.count; i++, r++) {
        log_sum_exp[i] = *floats(in->log_sum_exp, r);
        delta[i] = kernels_for(cpu, in->out)->dot(row_of(in->d_out, r), row_of(in->out, r), q.cols);
    }
    int64_t key_end = lm_min(end_of(queries), end_of(window));
    for (int64_t first_key = d.q.data ? 0 : window.first; first_key < key_end;) {
        bool is_in_window = first_key >= window.first;
        tile t = tile_from(first_key, is_in_window ? key_end : window.first, queries);
        lm_scratch_arena tile_arena = arena;
        lm_tensor k = widened(cpu, &tile_arena, rows(in->qkv.k, t.keys));
        lm_tensor v = widened(cpu, &tile_arena, rows(in->qkv.v, t.keys));
        lm_tensor probs = scores_of(cpu, &tile_arena, t, k, q_t, scale);
        lm_tensor d_scores = scores_of(cpu, &tile_arena, t, v, d_out_t, 1);
        lm_tensor factors = dropout_factors(cpu, &tile_arena, in->dropout, t);
        drop(cpu, d_scores, factors);
        cpu->tiles->softmax_backward(d_scores, probs, t.lead, log_sum_exp + t.lanes.first, delta + t.lanes.first);
        drop(cpu, probs, factors);
        if (d.q.data)
            cpu->tiles->matmul(columns(d_q_t, t.lanes), k, d_scores,
                               (lm_product){.transpose_a = true, .alpha = scale, .beta = first_key > 0 ? 1 : 0});
        if (is_in_window) {
            lm_interval summed = {first_key - window.first, t.keys.count}, seeing = {t.lanes.first, t.queries.count};
            cpu->tiles->matmul(rows(d.k, summed), d_scores, rows(q, seeing), (lm_product){.alpha = scale, .beta = 1});
            cpu->tiles->matmul(rows(d.v, summed), probs, rows(d_out, seeing), (lm_product){.alpha = 1, .beta = 1});
        }
        first_key = end_of(t.keys);
    }
    if (d.q.data) cpu->tiles->transpose(d.q, lm_cols(d_q_t, 0, queries.count));
}

static void backward_window(const lm_cpu *cpu, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a,
                            int64_t sequence, lm_interval heads, lm_interval window) {
    head_parts shared = parts_of(d_qkv, a, sequence, heads.first), sums = {0};
    lm_tensor d_k = rows(shared.k, window), d_v = rows(shared.v, window);
    lm_scratch_arena arena = {own_scratch(cpu)->sums, LM_SUM_FLOATS};
    sums.k = lm_scratch_take(&arena, d_k);
    sums.v = lm_scratch_take(&arena, d_v);
    set_to_zero(sums.k);
    set_to_zero(sums.v);
    for (int64_t head = heads.first; head < end_of(heads); head++) {
        lm_tensor d_q = parts_of(d_qkv, a, sequence, head).q;
        head_inputs in = {.qkv = parts_of(a->qkv, a, sequence, head),
                          .out = sequence_head(a->out, a, sequence, head, a->head_dim),
                          .d_out = sequence_head(d_out, a, sequence, head, a->head_dim),
                          .log_sum_exp = sequence_head(a->log_sum_exp, a, sequence, head, 1),
                          .dropout = dropout_of(a, sequence, head)};
        for (int64_t first = window.first; first < d_q.rows; first += TILE_QUERIES) {
            lm_interval queries = span_from(first, TILE_QUERIES, d_q.rows);
            sums.q = first < end_of(window) ? rows(d_q, queries) : (lm_tensor){0};
            backward_queries(cpu, sums, &in, queries, window);
        }
    }
    store_sums(cpu, d_k, sums.k);
    store_sums(cpu, d_v, sums.v);
}

/* A window has as many whole tiles of queries as the scratch has space for in sums of dK and dV. */
static int64_t window_rows(lm_tensor head) {
    if (head.dtype == LM_F32) return head.rows;
    return LM_SUM_FLOATS / lm_scratch_stride(head.cols) / 2 / TILE_QUERIES * TILE_QUERIES;
}

/* A task is a key and value head with all the query heads that share it. */
static void attention_backward(lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a) {
    const lm_cpu *cpu = device->state;
    assert(d_out.dtype == a->out.dtype);
    int64_t group = a->heads / a->kv_heads;
#pragma omp parallel for num_threads(cpu->threads) schedule(dynamic)
    for (int64_t task = 0; task < (a->cu_seqlens.cols - 1) * a->kv_heads; task++) {
        int64_t sequence = task / a->kv_heads, first_head = task % a->kv_heads * group;
        lm_tensor head = parts_of(d_qkv, a, sequence, first_head).k;
        for (int64_t first = 0; first < head.rows; first += window_rows(head))
            backward_window(cpu, d_qkv, d_out, a, sequence, (lm_interval){first_head, group},
                            span_from(first, window_rows(head), head.rows));
    }
    lm_rope_backward(device, d_qkv, a);
    lm_comm_progress();
}

static void attention_decode(lm_device *device, lm_tensor out, lm_tensor queries, lm_tensor keys, lm_tensor values,
                             int64_t head_dim) {
    const lm_cpu *cpu = device->state;
    const lm_row_kernels *row = kernels_for(cpu, out), *wide = cpu->row[LM_F32];
    int64_t length = keys.rows, group = out.cols / keys.cols;
    assert(length <= LM_SUM_FLOATS);
#pragma omp parallel for num_threads(cpu->threads)
    for (int64_t head = 0; head < out.cols / head_dim; head++) {
        lm_interval shared = {head / group * head_dim, head_dim};
        float *probs = own_scratch(cpu)->sums;
        row->dots(probs, lm_cols(queries, head * head_dim, head_dim), columns(keys, shared));
        wide->scale(probs, 1 / sqrtf((float)head_dim), length);
        wide->scale(probs, (float)(1 / wide->exp_sum(probs, probs, wide->max(probs, length), length)), length);
        row->weighted_sum(lm_element(out, 0, head * head_dim), probs, columns(values, shared));
    }
}

void lm_cpu_install_attention(lm_device *device) {
    device->attention = attention;
    device->attention_backward = attention_backward;
    device->attention_decode = attention_decode;
}
