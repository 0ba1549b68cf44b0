/* These cases cover the model's operations. */
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/self_test/cases.h"

static lm_tensor weights(lm_bench *b, int64_t rows, int64_t cols, double spread) {
    return lm_bench_input(b, b->variant.weight_dtype == LM_F32 ? b->dtype : b->variant.weight_dtype, rows, cols,
                          spread);
}

/* The sizes are rows, outputs and inputs. These are the matmuls of a linear layer, whose fp32 weight gradient is
 * written and then added to. */
static void linear(lm_bench *b, const int64_t *n) {
    lm_device *device = b->device;
    lm_tensor x = input(b, n[0], n[2], 1), weight = weights(b, n[1], n[2], 1);
    device->matmul(device, output(b, n[0], n[1]), x, weight, (lm_product){.transpose_b = true, .alpha = 1});
    if (b->variant.forward_only) return;
    lm_tensor d_y = input(b, n[0], n[1], 1), d_weight = lm_bench_output(b, LM_F32, n[1], n[2]);
    device->matmul(device, output(b, n[0], n[2]), d_y, weight, (lm_product){.alpha = 1});
    for (int beta = 0; beta < 2; beta++)
        device->matmul(device, d_weight, d_y, x, (lm_product){.transpose_a = true, .alpha = 1, .beta = (float)beta});
}

/* The sizes are rows, width and vocabulary. */
static void embed(lm_bench *b, const int64_t *n) {
    lm_tensor tokens = lm_bench_indices(b, NULL, n[0], n[2]), table = weights(b, n[2], n[1], 1);
    lm_tensor d_table = lm_bench_input(b, LM_F32, n[2], n[1], 1), d_y = input(b, n[0], n[1], 1);
    b->device->embed(b->device, output(b, n[0], n[1]), table, tokens);
    if (!b->variant.forward_only) b->device->embed_backward(b->device, d_table, d_y, tokens);
}

/* The key and the token indices use more than 32 bits. A rate of 0 needs no token indices. */
static lm_dropout dropout_of(lm_bench *b, int64_t rows, int64_t percent) {
    lm_dropout d = {.rate = (float)percent / 100, .key = 0xfedcba9876543210u};
    if (percent > 0) d.token_index = lm_bench_input(b, LM_I64, 1, rows, 0x1p50);
    return d;
}

/* The sizes are rows, width and the rate in percent. Dropout runs without and with `add`, into another tensor and in
 * place. */
static void dropout(lm_bench *b, const int64_t *n) {
    lm_dropout d = dropout_of(b, n[0], n[2]);
    for (int add = 0; add < 2; add++) {
        lm_tensor x = input(b, n[0], n[1], 1), y = add ? input(b, n[0], n[1], 1) : output(b, n[0], n[1]);
        b->device->dropout(b->device, y, x, &d, add);
        b->device->dropout(b->device, x, x, &d, add);
    }
}

/* The sizes are rows, width, whether a branch is added and whether backward writes d_s (1) or d_weight (2) in place of
 * adding. */
static void rmsnorm(lm_bench *b, const int64_t *n) {
    lm_rmsnorm_args norm = {.eps = 0.01f};
    norm.y = output(b, n[0], n[1]);
    norm.inv_rms = lm_bench_output(b, LM_F32, 1, n[0]);
    norm.x = input(b, n[0], n[1], 2);
    norm.weight = weights(b, 1, n[1], 2);
    if (n[2]) {
        norm.branch = input(b, n[0], n[1], 1);
        norm.sum = output(b, n[0], n[1]);
    }
    b->device->rmsnorm(b->device, &norm);
    if (b->variant.forward_only) return;
    lm_rmsnorm_backward_args back = {.s = n[2] ? norm.sum : norm.x,
                                     .inv_rms = norm.inv_rms,
                                     .weight = norm.weight,
                                     .adds_to_d_s = n[3] != 1,
                                     .adds_to_d_weight = n[3] != 2};
    back.d_s = back.adds_to_d_s ? input(b, n[0], n[1], 1) : output(b, n[0], n[1]);
    back.d_weight = back.adds_to_d_weight ? lm_bench_input(b, LM_F32, 1, n[1], 1) : lm_bench_output(b, LM_F32, 1, n[1]);
    back.d_y = input(b, n[0], n[1], 1);
    b->device->rmsnorm_backward(b->device, &back);
}

/* The sizes are rows, heads and head_dim. */
static void rope(lm_bench *b, const int64_t *n) {
    lm_tensor cos_sin = lm_bench_input(b, LM_F32, 11, n[2], 1), positions = lm_bench_indices(b, NULL, n[0], 11);
    b->device->rope(b->device, input(b, n[0], n[1] * n[2], 1), cos_sin, positions, false);
    if (!b->variant.forward_only) b->device->rope(b->device, input(b, n[0], n[1] * n[2], 1), cos_sin, positions, true);
}

enum { QK_WITHOUT_ROPE = 1, QK_ACCUMULATES = 2, QK_UNALIGNED = 4 };

static const double YARN_SCALE = 1.14; /* YaRN multiplies the cosines and sines by about this much. */

/* The result is the queries and keys of a tensor that also has values, which must stay as they are. */
static lm_tensor queries_and_keys(lm_bench *b, const int64_t *n, double spread) {
    int64_t offset = n[5] & QK_UNALIGNED ? 1 : 0;
    return lm_cols(input(b, n[0], offset + (n[1] + 2 * n[2]) * n[3], spread), offset, (n[1] + n[2]) * n[3]);
}

/* The sizes are rows, heads, kv_heads, head_dim, per_head and the QK_ flags. Forward runs without its optional outputs,
 * and then with them. */
static void qk_norm(lm_bench *b, const int64_t *n) {
    lm_qk_norm_args norm = {.heads = n[1], .kv_heads = n[2], .head_dim = n[3], .per_head = n[4], .eps = 0.01f};
    norm.q_weight = weights(b, 1, (norm.per_head ? 1 : norm.heads) * norm.head_dim, 2);
    norm.k_weight = weights(b, 1, (norm.per_head ? 1 : norm.kv_heads) * norm.head_dim, 2);
    if (!(n[5] & QK_WITHOUT_ROPE)) {
        norm.cos_sin = lm_bench_input(b, LM_F32, 11, norm.head_dim, YARN_SCALE);
        norm.positions = lm_bench_indices(b, NULL, n[0], 11);
    }
    norm.qk = queries_and_keys(b, n, 2);
    b->device->qk_norm(b->device, &norm);
    norm.qk = queries_and_keys(b, n, 2);
    norm.input = output(b, n[0], norm.qk.cols);
    norm.inv_rms = lm_bench_output(b, LM_F32, n[0], norm.per_head ? norm.heads + norm.kv_heads : 2);
    b->device->qk_norm(b->device, &norm);
    if (b->variant.forward_only) return;
    bool accumulates = n[5] & QK_ACCUMULATES;
    lm_tensor d_weights[2];
    for (int i = 0; i < 2; i++) {
        int64_t cols = (i == 0 ? norm.q_weight : norm.k_weight).cols;
        d_weights[i] = accumulates ? lm_bench_input(b, LM_F32, 1, cols, 1) : lm_bench_output(b, LM_F32, 1, cols);
    }
    b->device->qk_norm_backward(b->device, queries_and_keys(b, n, 1), d_weights[0], d_weights[1], accumulates, &norm);
}

/* The sizes are heads, kv_heads, head_dim and the spread of the inputs. A rope_scale of 0 leaves RoPE out. */
static void attend(lm_bench *b, const int64_t *n, const int32_t *cu_seqlens, int sequences, int dropout_percent,
                   double rope_scale) {
    int64_t rows = cu_seqlens[sequences], width = n[0] * n[2], qkv_width = (n[0] + 2 * n[1]) * n[2];
    lm_attention_args a = {.heads = n[0], .kv_heads = n[1], .head_dim = n[2]};
    for (int i = 0; i < sequences; i++)
        a.max_seqlen = lm_max(a.max_seqlen, cu_seqlens[i + 1] - cu_seqlens[i]);
    a.cu_seqlens = lm_bench_indices(b, cu_seqlens, sequences + 1, 0);
    a.qkv = input(b, rows, qkv_width, (double)n[3]);
    a.out = output(b, rows, width);
    a.log_sum_exp = lm_bench_output(b, LM_F32, rows, n[0]);
    lm_tensor d_out = input(b, rows, width, 1);
    a.dropout = dropout_of(b, rows, dropout_percent);
    b->device->attention(b->device, &a);
    if (b->variant.forward_only) return;
    a.scratch = lm_bench_scratch(b, rows, n[0]);
    if (rope_scale != 0) {
        int32_t *positions = lm_alloc(rows, sizeof *positions);
        for (int i = 0; i < sequences; i++)
            for (int32_t row = cu_seqlens[i]; row < cu_seqlens[i + 1]; row++)
                positions[row] = row - cu_seqlens[i];
        a.positions = lm_bench_indices(b, positions, rows, 0);
        a.cos_sin = lm_bench_input(b, LM_F32, a.max_seqlen, n[2], rope_scale);
        free(positions);
    }
    b->device->attention_backward(b->device, output(b, rows, qkv_width), d_out, &a);
}

/* The sizes are heads, kv_heads, head_dim, the spread of the inputs, and the lengths of two sequences. One of length 1
 * lies between those. */
static void attend_to_three(lm_bench *b, const int64_t *n, int dropout_percent, double rope_scale) {
    const int32_t cu_seqlens[] = {0, (int32_t)n[4], (int32_t)n[4] + 1, (int32_t)(n[4] + 1 + n[5])};
    attend(b, n, cu_seqlens, 3, dropout_percent, rope_scale);
}

static void attention(lm_bench *b, const int64_t *n) {
    attend_to_three(b, n, 0, 0);
}

static void attention_after_rope(lm_bench *b, const int64_t *n) {
    attend_to_three(b, n, 0, YARN_SCALE);
}

static void attention_with_dropout(lm_bench *b, const int64_t *n) {
    attend_to_three(b, n, 30, 1);
}

static void attention_with_dropout_without_rope(lm_bench *b, const int64_t *n) {
    attend_to_three(b, n, 30, 0);
}

/* The sizes are heads, kv_heads, head_dim, spread, sequences, and the length of the middle one. The others have 1 to 3
 * rows. */
static void attention_batch(lm_bench *b, const int64_t *n) {
    int32_t cu_seqlens[256] = {0};
    assert(n[4] < 256);
    for (int i = 0; i < n[4]; i++)
        cu_seqlens[i + 1] = cu_seqlens[i] + (i == n[4] / 2 ? (int32_t)n[5] : 1 + i % 3);
    attend(b, n, cu_seqlens, (int)n[4], 0, 1);
}

/* The sizes are heads, kv_heads, head_dim, spread and length. */
static void attention_decode(lm_bench *b, const int64_t *n) {
    int64_t width = n[0] * n[2], kv_width = n[1] * n[2];
    lm_tensor queries = input(b, 1, width, (double)n[3]), cache = input(b, n[4], 2 * kv_width, (double)n[3]);
    b->device->attention_decode(b->device, output(b, 1, width), queries, lm_cols(cache, 0, kv_width),
                                lm_cols(cache, kv_width, kv_width), n[2]);
}

/* The sizes are rows, width and spread. */
static void swiglu(lm_bench *b, const int64_t *n) {
    lm_tensor gate_up = input(b, n[0], 2 * n[1], (double)n[2]), d_y = input(b, n[0], n[1], 1);
    b->device->swiglu(b->device, output(b, n[0], n[1]), gate_up);
    if (!b->variant.forward_only) b->device->swiglu_backward(b->device, output(b, n[0], 2 * n[1]), d_y, gate_up);
}

/* The sizes are rows, classes, spread and the z-loss in thousandths. The loss runs without and with the gradient.
 * Targets and losses start off any vector boundary, as a later chunk's do. The second row has no target. */
static void cross_entropy(lm_bench *b, const int64_t *n) {
    lm_tensor targets = lm_cols(lm_bench_indices(b, NULL, n[0] + 1, n[1]), 1, n[0]);
    b->device->upload(b->device, lm_cols(targets, 1, 1), &(int32_t){LM_NO_TARGET});
    for (int i = 0; i < (b->variant.forward_only ? 1 : 2); i++) {
        lm_tensor logits = input(b, n[0], lm_aligned(n[1]), (double)n[2]);
        lm_tensor losses = lm_cols(lm_bench_input(b, LM_F32, 1, n[0] + 1, 0), 1, n[0]);
        b->device->cross_entropy(b->device, losses, logits, targets, n[1], 0.3f * (float)i, (float)n[3] / 1000);
    }
}

const lm_case lm_model_cases[] = {
    {"matmul, linear layer", linear, {67, 144, 64}, 2e-6},
    {"embed, repeated tokens", embed, {101, 37, 5}, 2e-6},
    {"embed, narrow", embed, {3, 1, 300}, 1e-6},
    {"embed, wide, with many tokens", embed, {301, 520, 1500}, 2e-6},
    {"dropout, one column", dropout, {40, 1, 50}, 1e-6},
    {"dropout, odd", dropout, {37, 53, 10}, 1e-6},
    {"dropout, aligned, of nearly all", dropout, {11, 512, 95}, 1e-6},
    {"dropout, of nothing", dropout, {3, 21, 0}, 1e-6},
    {"rmsnorm, one value", rmsnorm, {1, 1, 0}, 1e-5},
    {"rmsnorm, odd", rmsnorm, {37, 53, 0}, 2e-6},
    {"rmsnorm, writing d_s", rmsnorm, {13, 53, 0, 1}, 2e-6},
    {"rmsnorm, writing d_weight", rmsnorm, {13, 53, 0, 2}, 2e-6},
    {"rmsnorm, with a branch", rmsnorm, {301, 417, 1}, 2e-6},
    {"rmsnorm, more than a wave of blocks", rmsnorm, {9001, 9, 1}, 5e-6},
    {"rmsnorm, width of 2048", rmsnorm, {19, 2048, 1}, 2e-6},
    {"rmsnorm, wider than a block", rmsnorm, {3, 8203, 1}, 2e-6},
    {"rope, head of 2", rope, {5, 3, 2}, 1e-6},
    {"rope, head of 52", rope, {33, 5, 52}, 1e-6},
    {"rope, head of 128", rope, {7, 2, 128}, 1e-6},
    {"qk_norm, per head, one row", qk_norm, {1, 3, 1, 64, true}, 2e-6},
    {"qk_norm, per head, head of 2", qk_norm, {37, 5, 5, 2, true, QK_ACCUMULATES}, 2e-6},
    {"qk_norm, per head, head of 10, many heads", qk_norm, {3, 1024, 32, 10, true}, 5e-6},
    {"qk_norm, per head, head of 52", qk_norm, {33, 6, 2, 52, true, QK_ACCUMULATES}, 2e-6},
    {"qk_norm, per head, head of 80, without rope", qk_norm, {9, 3, 3, 80, true, QK_WITHOUT_ROPE}, 2e-6},
    {"qk_norm, per head, head of 128", qk_norm, {41, 4, 2, 128, true}, 2e-6},
    {"qk_norm, per head, head of 128, unaligned", qk_norm, {5, 2, 1, 128, true, QK_UNALIGNED}, 2e-6},
    {"qk_norm, per head, head of 262", qk_norm, {7, 2, 1, 262, true}, 2e-6},
    {"qk_norm, per head, head of 1024", qk_norm, {5, 2, 1, 1024, true}, 2e-6},
    {"qk_norm, per head, more than a wave of blocks", qk_norm, {2101, 2, 1, 4, true}, 5e-6},
    {"qk_norm, full width, one row", qk_norm, {1, 4, 4, 16, false, QK_WITHOUT_ROPE}, 2e-6},
    {"qk_norm, full width, head of 6", qk_norm, {67, 3, 1, 6, false, QK_ACCUMULATES | QK_UNALIGNED}, 2e-6},
    {"qk_norm, full width, head of 52", qk_norm, {33, 6, 2, 52, false}, 2e-6},
    {"qk_norm, full width, head of 128", qk_norm, {19, 20, 4, 128, false, QK_ACCUMULATES}, 2e-6},
    {"qk_norm, full width, wider than a block", qk_norm, {3, 17, 1, 1024, false}, 2e-6},
    {"qk_norm, full width, head of 262, wider than a block", qk_norm, {5, 17, 17, 262, false, QK_ACCUMULATES}, 2e-6},
    {"attention, single tokens", attention, {1, 1, 2, 1, 1, 1}, 5e-6, 2},
    {"attention, tile edges", attention, {1, 1, 16, 2, 64, 257}, 5e-6, 2},
    {"attention, many key tiles", attention, {2, 1, 6, 2, 3, 531}, 5e-6, 2},
    {"attention, scores beyond exp's range", attention, {2, 2, 10, 12, 300, 19}, 1e-4, 4},
    {"attention, head of 32, scores beyond exp's range", attention, {2, 2, 32, 9, 150, 19}, 1e-4, 4},
    {"attention, head of 32", attention, {2, 1, 32, 2, 128, 257}, 5e-6, 2},
    {"attention, head of 48", attention, {2, 2, 48, 2, 17, 131}, 5e-6, 2},
    {"attention, head of 52", attention, {6, 2, 52, 1, 65, 7}, 5e-6, 2},
    {"attention, head of 64", attention, {2, 1, 64, 2, 255, 63}, 5e-6, 2},
    {"attention, head of 80", attention, {2, 2, 80, 1, 129, 16}, 5e-6, 2},
    {"attention, head of 96", attention, {1, 1, 96, 1, 33, 130}, 5e-6, 2},
    {"attention, head of 100", attention, {2, 1, 100, 1, 67, 2}, 5e-6, 2},
    {"attention, head of 128", attention, {2, 1, 128, 1, 5, 140}, 5e-6, 2},
    {"attention, head of 262", attention, {2, 1, 262, 1, 35, 4}, 5e-6, 2},
    {"attention after rope, head of 32", attention_after_rope, {2, 1, 32, 1, 70, 3}, 5e-6, 2},
    {"attention after rope, head of 48", attention_after_rope, {1, 1, 48, 1, 5, 18}, 5e-6, 2},
    {"attention after rope, head of 64", attention_after_rope, {2, 2, 64, 1, 16, 83}, 5e-6, 2},
    {"attention after rope, head of 80", attention_after_rope, {1, 1, 80, 1, 33, 2}, 5e-6, 2},
    {"attention after rope, head of 128", attention_after_rope, {2, 1, 128, 1, 9, 25}, 5e-6, 2},
    {"attention, one long sequence", attention_batch, {1, 1, 56, 1, 1, 530}, 5e-6, 2},
    {"attention, one sequence far longer than the rest", attention_batch, {2, 1, 12, 2, 21, 135}, 5e-6, 2},
    {"attention, many sequences", attention_batch, {3, 3, 8, 2, 171, 5}, 5e-6, 2},
    {"attention with dropout, head of 6, many keys", attention_with_dropout, {2, 1, 6, 2, 3, 261}, 5e-6, 2},
    {"attention with dropout, head of 52", attention_with_dropout, {4, 2, 52, 1, 7, 70}, 5e-6, 2},
    {"attention with dropout, head of 64", attention_with_dropout, {1, 1, 64, 2, 165, 9}, 5e-6, 2},
    {"attention with dropout, head of 128", attention_with_dropout, {1, 1, 128, 1, 5, 101}, 5e-6, 2},
    {"attention with dropout, head of 262", attention_with_dropout, {1, 1, 262, 1, 4, 33}, 5e-6, 2},
    {"attention with dropout, without rope", attention_with_dropout_without_rope, {2, 1, 64, 2, 21, 9}, 5e-6, 2},
    {"attention_decode, one key", attention_decode, {2, 2, 2, 1, 1}, 5e-6},
    {"attention_decode, head of 52", attention_decode, {6, 2, 52, 1, 37}, 5e-6},
    {"attention_decode, head of 64, many keys", attention_decode, {3, 1, 64, 2, 531}, 5e-6},
    {"attention_decode, head of 262", attention_decode, {2, 1, 262, 1, 33}, 5e-6},
    {"attention_decode, scores beyond exp's range", attention_decode, {2, 2, 10, 12, 300}, 1e-4},
    {"swiglu, odd", swiglu, {9, 1365, 4}, 1e-6},
    {"swiglu, aligned", swiglu, {11, 1376, 4}, 1e-6},
    {"swiglu, saturated", swiglu, {5, 7, 200}, 1e-6},
    {"cross_entropy, two classes", cross_entropy, {4, 2, 1}, 1e-6},
    {"cross_entropy, T5's vocabulary", cross_entropy, {3, 32100, 8}, 1e-6},
    {"cross_entropy, logits beyond exp's range", cross_entropy, {11, 259, 300}, 2e-6},
    {"cross_entropy with z-loss, two classes", cross_entropy, {9, 2, 4, 300}, 1e-6},
    {"cross_entropy with z-loss, T5's vocabulary", cross_entropy, {3, 32100, 8, 50}, 1e-6},
    {"cross_entropy with z-loss, large logits", cross_entropy, {11, 259, 300, 1}, 2e-6},
    {NULL},
};
