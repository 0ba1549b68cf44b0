/* lm_device is the table of memory functions, operations and collectives that each back end fills in. The model, the
 * optimizers and the parallel logic are written once over it. kernels/cpu/reference/ specifies every operation in plain
 * loops.
 *
 * Calls take effect in order, as on a CUDA stream, and may return before they have run. `download` and `wait`
 * synchronize with the host. `wait`, `release` and `close` also wait for every collective, whereas `download` waits
 * only for those that `wait_collectives` has covered. Outputs come first among the arguments. Sums have a fixed order,
 * so equal inputs give equal bits.
 *
 * An operation that takes a list of jobs is a multi-tensor one: a GPU runs the list in one launch, or in a few. No job
 * may write what another of the list reads or writes, and the list may be reused as soon as the call returns.
 *
 * The activations, their gradients and the weights of one call share the compute type: fp32, bf16 or fp16. Gradients of
 * weights are fp32. Arithmetic is in fp32 or wider, and a result is rounded to its tensor's type when it is stored. */
#pragma once

#include <inttypes.h>
#include <stdio.h>

#include "kernels/comm.h"
#include "kernels/formula.h"
#include "kernels/tensor.h"

/* These are the GEMM parameters of a matmul. */
typedef struct {
    bool transpose_a, transpose_b;
    /* If beta is 0, c is not read. */
    float alpha, beta;
} lm_product;

typedef struct {
    lm_tensor c, a, b;
    lm_product product;
} lm_matmul_job;

typedef enum { LM_FILL_CONSTANT, LM_FILL_NORMAL, LM_FILL_UNIFORM } lm_fill_kind;

/* With u and z the uniform and the normal draw number r * cols + c of the stream `key`, x[r, c] becomes `offset`,
 * scale * z, or offset + scale * u. Only a constant 0 may go to a tensor that is not of a compute type. */
typedef struct {
    lm_tensor x;
    lm_fill_kind kind;
    double offset, scale;
    uint64_t key;
} lm_fill_job;

/* This job pairs a sparse matrix with a dense one. `indices` lists distinct entries of `dense`, each as r * cols + c.
 * Index -1 reads as 0 and is not written.
 *
 * A bit mask names the entries in rising order, with a pair of words for each 32 entries of `dense`: their bits, lowest
 * first, and the number of bits that are set in all earlier pairs. Values beyond the mask's last entry are not used. */
typedef struct {
    lm_tensor values;  /* [1, n], fp32 */
    lm_tensor dense;   /* fp32 */
    lm_tensor indices; /* [1, n], int32, or the words of a bit mask */
    float factor;
    bool is_bit_mask;
} lm_sparse_job;

enum { LM_MASK_BITS = 32 };

static inline int64_t lm_bit_mask_words(int64_t entries) {
    return 2 * lm_ceil_div(entries, LM_MASK_BITS);
}

/* This adds `count` rising indices to a bit mask on the host, and passes over those that it has no bit for, as -1. */
static inline void lm_bit_mask_add(int32_t *words, int64_t word_count, const int32_t *indices, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int64_t word = 2 * (int64_t)(indices[i] / LM_MASK_BITS);
        if (indices[i] >= 0 && word < word_count) words[word] |= (int32_t)(1U << indices[i] % LM_MASK_BITS);
    }
    for (int64_t word = 2; word < word_count; word += 2)
        words[word + 1] = words[word - 1] + __builtin_popcount((uint32_t)words[word - 2]);
}

typedef struct {
    lm_tensor y;       /* out [rows, width]: weight * s / sqrt(mean(s^2) + eps) */
    lm_tensor inv_rms; /* out [1, rows], fp32 */
    lm_tensor sum;     /* out [rows, width]: s = x + branch, rounded; if both are absent, s = x */
    lm_tensor x, branch;
    lm_tensor weight; /* [1, width] */
    float eps;
} lm_rmsnorm_args;

typedef struct {
    lm_tensor d_s;      /* out [rows, width] */
    lm_tensor d_weight; /* out [1, width], fp32 */
    lm_tensor d_y, s, inv_rms, weight;
    bool adds_to_d_s, adds_to_d_weight; /* An output that is not added to is not read. */
} lm_rmsnorm_backward_args;

/* QK-norm is an RMSNorm of each head of the queries and keys (`per_head`, as in Qwen3), or one of all the queries and
 * one of all the keys (as in OLMo 2). RoPE follows if `cos_sin` is present, and the result is rounded once, after it.
 * head_dim is even, up to LM_WIDEST_HEAD. The backward pass needs `input` and `inv_rms`, and does not read `qk`. */
typedef struct {
    lm_tensor qk;      /* in and out [rows, (heads + kv_heads) * head_dim]: queries, then keys */
    lm_tensor input;   /* out, optional, in the shape of qk: a copy of qk as it came */
    lm_tensor inv_rms; /* out, optional, [rows, per_head ? heads + kv_heads : 2], fp32 */
    /* Each is [1, head_dim] if `per_head`. Otherwise they are [1, heads * head_dim] and [1, kv_heads * head_dim]. */
    lm_tensor q_weight, k_weight;
    int64_t heads, kv_heads, head_dim;
    bool per_head;
    float eps;
    lm_tensor cos_sin, positions; /* optional, as for `rope`; the table may be scaled, as YaRN's is */
} lm_qk_norm_args;

/* The queries of a row, or its keys, are `spans` runs of weight.cols columns, each with its own inv_rms. */
typedef struct {
    lm_tensor weight;
    int64_t spans, first_col, first_span;
} lm_qk_side;

static inline lm_qk_side lm_qk_norm_side(const lm_qk_norm_args *norm, bool is_key) {
    int64_t q_spans = norm->per_head ? norm->heads : 1, k_spans = norm->per_head ? norm->kv_heads : 1;
    lm_qk_side q = {norm->q_weight, q_spans, 0, 0},
               k = {norm->k_weight, k_spans, norm->heads * norm->head_dim, q_spans};
    return is_key ? k : q;
}

/* Dropout multiplies the elements that lm_dropout_keeps keeps by 1 / (1 - rate), and zeroes the rest. It stores no
 * mask: row r draws from the row key lm_random_bits(key, token_index[r]). */
typedef struct {
    float rate; /* The rate is below 1. At 0 nothing is dropped, and `token_index` is not read. */
    uint64_t key;
    lm_tensor token_index; /* [1, rows], int64: the index of each row's token in the whole run */
} lm_dropout;

typedef struct {
    lm_tensor y, x;
    lm_dropout dropout;
    bool add;
} lm_dropout_job;

enum { LM_MOST_DROPOUT_JOBS = 3 };

enum { LM_WIDEST_HEAD = 1024 };

/* Attention is causal within each sequence of a packed batch, as in FlashAttention's varlen interface, and its scores
 * are scaled by 1 / sqrt(head_dim). Under grouped-query attention, query head h uses the KV head h / (heads /
 * kv_heads). head_dim is even, up to LM_WIDEST_HEAD. The softmax probabilities and their gradients may be rounded to
 * the compute type before they enter a matmul. */
typedef struct {
    lm_tensor out;         /* [rows, heads * head_dim] */
    lm_tensor log_sum_exp; /* [rows, heads], fp32: the backward pass recomputes the probabilities from it */
    lm_tensor qkv;         /* [rows, (heads + 2 * kv_heads) * head_dim]: queries, then keys, then values */
    lm_tensor cu_seqlens;  /* [1, sequences + 1], int32: the row at which each sequence starts, and the end */
    lm_tensor scratch;     /* [rows, heads], fp32: backward may overwrite it */
    int64_t max_seqlen;    /* No sequence is longer than this, and none is empty. */
    int64_t heads, kv_heads, head_dim;
    /* This drops probabilities, with the query's row key and the index lm_attention_draw. */
    lm_dropout dropout;
    /* These are optional. If `rope` has rotated the queries and keys by them, each row by its position in its sequence,
     * `attention_backward` also applies RoPE's backward pass to dQ and dK, before or after rounding them. */
    lm_tensor cos_sin, positions;
} lm_attention_args;

/* One Adam step works on tensors of one shape:
 * g = gradient_scale * gradient;  m += (1 - beta1)(g - m);  v = beta2 v + (1 - beta2) g^2;
 * weight = decay * weight - step_size * m / (root_scale * sqrt(v) + eps).
 * The step uses the new moments before they are rounded. With a decay of 0, the weight is not read. */
typedef struct {
    lm_tensor weight, m, v; /* each fp32, or bf16 with stochastic rounding */
    lm_tensor gradient;     /* fp32 or bf16 */
    lm_tensor rounded;      /* optional, bf16 or fp16: gets the new weight, rounded to the nearest */
    double gradient_scale, beta1, beta2, decay, step_size, root_scale, eps;
    lm_rounding weight_rounding, m_rounding, v_rounding;
} lm_adam_job;

/* 8-bit Adam stores each moment in a byte, by block-wise quantization. The tensors are cut into blocks in row-major
 * order, and a moment is an entry of its codebook (kernels/codebook.h; m's is signed) times its block's scale. The new
 * scale is the block's largest magnitude.
 *
 * A moment's magnitude is rounded stochastically to one of the two entries around it. It goes up if its fraction of the
 * way between them plus lm_code_draw reaches 1. The draws are those of m_rounding and v_rounding. m's entry is never
 * -1, which the codebook lacks, and v's is never 0. An element whose gradient is not finite restarts its moments. */
typedef struct {
    lm_adam_job adam;             /* m and v are uint8 */
    lm_tensor m_scales, v_scales; /* [1, blocks], fp32 */
    int64_t block;                /* elements: a multiple of 256, up to 2,048, and the same throughout a list */
} lm_adam_8bit_job;

typedef enum { LM_SUM, LM_NORM, LM_LARGEST_MAGNITUDE } lm_summary;

/* This job reduces all of x, each column or each row, as `out` is [1, 1], [1, cols] or [rows, 1]. `out` is fp32 with
 * any alignment, and x has any float type. A norm is right wherever it fits in fp32, even if its square does not. */
typedef struct {
    lm_tensor out, x;
    lm_summary summary;
} lm_summary_job;

/* This job adds the sum of x, which is fp32 or bf16, or of its squares, to the fp64 total[1, 1]. */
typedef struct {
    lm_tensor total, x;
    bool squares;
} lm_sum_job;

/* A truncated SVD finds the leading singular vectors of x[m, n], as accurately as a direct fp32 SVD does at any scale.
 * All tensors are fp32. The vectors are orthonormal whatever x's rank, and for zeros they are the first unit vectors.
 * Each has the sign that makes its own entry of largest magnitude positive. An x that is not finite counts as zeros. */
typedef struct {
    lm_tensor left;  /* out [m, k], optional: as columns; k <= min(m, n) */
    lm_tensor right; /* out [k, n], optional: as rows */
    lm_tensor x;
} lm_svd_job;

/* This job finds the thin QR decomposition x = q r of x[m, k], k <= m. All tensors are fp32. No entry on r's diagonal
 * is negative, and q is orthonormal whatever x's rank. With `transposed`, x and q are both stored as [k, m]. An x that
 * is not finite counts as zeros, and an entry of r or of its inverse that overflows fp32 becomes the largest finite
 * value of its sign. */
typedef struct {
    lm_tensor q;         /* out; it may be x */
    lm_tensor r;         /* out [k, k], optional */
    lm_tensor r_inverse; /* out [k, k], optional: where r[i, i] is at most 1e-7 of the diagonal's largest, row and
                          * column i are left out of r, and are zeros here */
    lm_tensor x;
    bool transposed;
} lm_qr_job;

/* This job finds x = vectors diag(values) vectors^T for a symmetric x[n, n], as torch.linalg.eigh does but with the
 * largest eigenvalue first. All tensors are fp32, and only x's lower triangle is used. Each eigenvector has the sign
 * that makes its entry of largest magnitude positive. Zeros give the identity, and an x that is not finite counts as
 * zeros. */
typedef struct {
    lm_tensor vectors; /* out [n, n]: as columns; it may be x */
    lm_tensor values;  /* out [1, n], optional */
    lm_tensor x;
} lm_eigh_job;

/* A matmul with at most this many rows is bound by reading the weights, and not by arithmetic. */
enum { LM_FEW_ROWS = 24 };

/* Cross-entropy ignores a token with this target, as PyTorch does with ignore_index. */
enum { LM_NO_TARGET = -1 };

typedef struct lm_device lm_device;

struct lm_device {
    char description[160];
    int shard_group_size;         /* This is 0 until `open_groups`. */
    int64_t memory_bytes;         /* This rank may allocate at most this much. */
    int64_t peak_bytes;           /* This is the most that was ever allocated, or 0 if the memory is the host's. */
    int64_t micro_batch_tokens;   /* A micro-batch of this many tokens keeps the device busy. */
    int64_t micro_batch_elements; /* A small model needs this many tokens x width x layers; 0 on a CPU. */
    int64_t chunk_elements;       /* A chunk of this many logits keeps the device busy. */
    int64_t width_multiple;       /* Matmuls are fastest on widths padded to this multiple of lm_aligned(1). */
    int64_t row_multiple;         /* Padding a matmul's rows to this power of two is free; 0 if it never is. */
    int64_t page_bytes;           /* An allocation above half of this takes whole pages; 0 if that is free. */
    int64_t batch_bytes;          /* This much workspace is worth spending to batch tensors' steps; 0 on a CPU. */
    int threads;                  /* This many host threads compute. */
    bool widens_weights;          /* In fp32, `embed`, both norms and the b of `matmul` also take 16-bit weights. */
    double peak_flops;            /* This is the peak FLOP/s of matmuls in the compute type, or 0 if unknown. */
    const char *failure;          /* This is the first failure or NULL. It is up to date after `download` or `wait`. */
    const lm_comm *comm;
    void *state; /* This belongs to the back end. */
    void (*close)(lm_device *device);

    /* `allocate` returns zeroed memory, or NULL. Host arrays are dense and of the tensor's type. The array of an
     * `upload` may be reused as soon as the call returns. */
    void *(*allocate)(lm_device *device, int64_t bytes);
    void (*release)(lm_device *device, void *memory, int64_t bytes);
    void (*upload)(lm_device *device, lm_tensor to, const void *host);
    void (*download)(lm_device *device, void *host, lm_tensor from);
    void (*wait)(lm_device *device);

    void (*multi_fill)(lm_device *device, const lm_fill_job *jobs, int64_t count);
    void (*add_sums)(lm_device *device, const lm_sum_job *jobs, int64_t count);

    /* `compute` runs the element-wise formulas that kernels/formula.h describes. */
    void (*compute)(lm_device *device, const lm_formula *formulas, int64_t count);
    void (*multi_summarize)(lm_device *device, const lm_summary_job *jobs, int64_t count);
    /* `gather` sets values[i] = factor * values[i] + dense[indices[i]]. With a factor of 0, the values are not read. */
    void (*gather)(lm_device *device, const lm_sparse_job *jobs, int64_t count);
    /* `scatter_add` does dense[indices[i]] += factor * values[i]. */
    void (*scatter_add)(lm_device *device, const lm_sparse_job *jobs, int64_t count);

    /* These are multi_fill and multi_summarize for one tensor. kernels/single_jobs.h supplies them to every device. */
    void (*fill)(lm_device *device, lm_tensor x, double value);
    void (*fill_normal)(lm_device *device, lm_tensor x, uint64_t key, float std);
    void (*fill_uniform)(lm_device *device, lm_tensor x, uint64_t key, float low, float high);
    void (*summarize)(lm_device *device, lm_tensor out, lm_tensor x, lm_summary summary);

    /* `matmul` is a GEMM, c = alpha * a b + beta * c, where c has the type of a and b or is fp32. It is fastest where
     * each row of the three starts on a 16-byte boundary. */
    void (*matmul)(lm_device *device, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product);
    /* The jobs that agree in shapes, strides, types and `product` are one launch. This is the only multi-tensor
     * operation in which a job's bits may depend on the rest of the list. */
    void (*batched_matmul)(lm_device *device, const lm_matmul_job *jobs, int64_t count);

    /* These return the size of the uint8 workspace[1, bytes] that each decomposition needs for matrices up to this
     * shape or its transpose, with up to `vectors` singular vectors a side. A back end may ask for more in order to run
     * several of a call's `jobs` at once. No result depends on the workspace's size, and the padding between the
     * outputs' rows is left untouched. */
    int64_t (*svd_bytes)(lm_device *device, int64_t rows, int64_t cols, int64_t vectors, int64_t jobs);
    int64_t (*qr_bytes)(lm_device *device, int64_t rows, int64_t cols);
    int64_t (*eigh_bytes)(lm_device *device, int64_t side, int64_t jobs);
    void (*singular_vectors)(lm_device *device, const lm_svd_job *jobs, int64_t count, lm_tensor workspace);
    void (*eigh)(lm_device *device, const lm_eigh_job *jobs, int64_t count, lm_tensor workspace);
    void (*qr)(lm_device *device, const lm_qr_job *job, lm_tensor workspace);
    /* `batched_qr` is `qr` for a list, in the workspace of its largest job. It is much faster for thin matrices of
     * which only q is wanted, and may round differently from `qr`. */
    void (*batched_qr)(lm_device *device, const lm_qr_job *jobs, int64_t count, lm_tensor workspace);

    /* `dropout` sets y = dropout(x), or with `add` does y += dropout(x). An element's index is its column. y may be
     * x. */
    void (*dropout)(lm_device *device, lm_tensor y, lm_tensor x, const lm_dropout *dropout, bool add);
    /* `multi_dropout` runs up to LM_MOST_DROPOUT_JOBS dropouts of one shape and type. Unlike other lists, this one
     * takes effect in its order, so its jobs may have the very same x or y. */
    void (*multi_dropout)(lm_device *device, const lm_dropout_job *jobs, int64_t count);

    /* `embed` sets y[i] = table[tokens[i]], and its backward pass does d_table[tokens[i]] += d_y[i]. `tokens` is [1,
     * rows], int32. */
    void (*embed)(lm_device *device, lm_tensor y, lm_tensor table, lm_tensor tokens);
    void (*embed_backward)(lm_device *device, lm_tensor d_table, lm_tensor d_y, lm_tensor tokens);

    void (*rmsnorm)(lm_device *device, const lm_rmsnorm_args *norm);
    void (*rmsnorm_backward)(lm_device *device, const lm_rmsnorm_backward_args *norm);

    void (*qk_norm)(lm_device *device, const lm_qk_norm_args *norm);
    /* d_qk comes as the gradient of the normed values before RoPE, since `attention_backward` has rotated it back, and
     * leaves as that of `input`. The weights' gradients are fp32, and are not read unless the call `accumulates`. */
    void (*qk_norm_backward)(lm_device *device, lm_tensor d_qk, lm_tensor d_q_weight, lm_tensor d_k_weight,
                             bool accumulates, const lm_qk_norm_args *norm);

    /* `rope` applies rotary position embeddings in place. In each head of x[rows, heads * head_dim], it rotates the
     * pair (i, i + head_dim / 2), as transformers' rotate_half does. Row positions[r] of the fp32 table cos_sin[.,
     * head_dim] has the cosines and then the sines. The inverse rotation is the backward pass. */
    void (*rope)(lm_device *device, lm_tensor x, lm_tensor cos_sin, lm_tensor positions, bool inverse);

    void (*attention)(lm_device *device, const lm_attention_args *attention);
    void (*attention_backward)(lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *attention);
    /* `attention_decode` attends from one new token to the whole KV cache, keys and values[length, kv_heads *
     * head_dim], whose length is 1 to 2^20. `out` and `queries` are [1, heads * head_dim]. */
    void (*attention_decode)(lm_device *device, lm_tensor out, lm_tensor queries, lm_tensor keys, lm_tensor values,
                             int64_t head_dim);

    /* `swiglu` sets y[rows, width] = silu(gate) * up, where gate_up[rows, 2 * width] has the gate first. */
    void (*swiglu)(lm_device *device, lm_tensor y, lm_tensor gate_up);
    void (*swiglu_backward)(lm_device *device, lm_tensor d_gate_up, lm_tensor d_y, lm_tensor gate_up);

    /* `cross_entropy` sets the fp32 losses[0, i] = -log softmax(logits[i, :classes])[targets[i]]. Unless gradient_scale
     * is 0, the logits become the gradient of gradient_scale * (loss + z_loss * lse^2), where lse is their log-sum-exp.
     * That is gradient_scale * ((1 + 2 z_loss lse) softmax - one-hot), with zeros in the padding past `classes`.
     * `losses` never include the z-loss. Finite logits whose target is LM_NO_TARGET have a loss and a gradient of 0. */
    void (*cross_entropy)(lm_device *device, lm_tensor losses, lm_tensor logits, lm_tensor targets, int64_t classes,
                          float gradient_scale, float z_loss);

    void (*adam)(lm_device *device, const lm_adam_job *jobs, int64_t count);
    void (*adam_8bit)(lm_device *device, const lm_adam_8bit_job *jobs, int64_t count);

    /* `open_groups` makes the shard groups and the replica groups of lm_process_group. All ranks call it together, at
     * most once, with a size that divides the world's. It may lower memory_bytes. */
    void (*open_groups)(lm_device *device, int shard_group_size);
    /* `start_collectives` is asynchronous, like PyTorch's async_op=True. The collectives run after all earlier calls
     * and may overlap later ones. It returns a handle, which is positive and rises with each call. The array may be
     * reused at once, and `count` may be 0. The tensors of one call may not overlap in memory, but those of two calls
     * may. Until the handle has been waited for, no operation may use the tensors, except that the root of a broadcast
     * may read its own. The collectives of one call have one group. Calls run one after another whatever their
     * groups, so all ranks must keep to one order of calls, of which each makes those of its own groups. */
    int64_t (*start_collectives)(lm_device *device, const lm_collective *collectives, int64_t count);
    /* After `wait_collectives`, operations see the results of this handle and of all earlier ones, and may overwrite
     * their tensors. Later collectives stay in flight. Waiting for handle 0 does nothing. */
    void (*wait_collectives)(lm_device *device, int64_t handle);

    /* These bracket a named range of calls for a profiler's timeline, and are NULL where there is no profiler. */
    void (*push_range)(const char *name);
    void (*pop_range)(void);
};

/* A profiler's ranges, which are NVTX's on a GPU, may nest. The name is followed by `index` unless that is negative. */
static inline void lm_range_push(const lm_device *device, const char *name, int64_t index) {
    char numbered[80];
    if (!device->push_range) return;
    if (index >= 0) snprintf(numbered, sizeof numbered, "%s %" PRId64, name, index);
    device->push_range(index >= 0 ? numbered : name);
}

static inline void lm_range_pop(const lm_device *device) {
    if (device->pop_range) device->pop_range();
}

static inline lm_tensor lm_queries_and_keys(lm_tensor qkv, const lm_attention_args *a) {
    return lm_cols(qkv, 0, (a->heads + a->kv_heads) * a->head_dim);
}

/* A back end whose attention kernels do not fuse RoPE's backward pass calls this after them. */
static inline void lm_rope_backward(lm_device *device, lm_tensor d_qkv, const lm_attention_args *a) {
    if (a->cos_sin.data) device->rope(device, lm_queries_and_keys(d_qkv, a), a->cos_sin, a->positions, true);
}
