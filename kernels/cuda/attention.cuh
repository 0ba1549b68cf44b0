/* The attention kernels share their arguments, and the grid that says which rows each block takes.
 *
 * With S = scale Q K^T and the probabilities P = exp(S - log_sum_exp), which are zero above the causal diagonal:
 *     O = P V      dS = scale P (dO V^T - delta), where delta = sum(dO O) over a query's head
 *     dQ = dS K    dK = dS^T Q    dV = P^T dO
 * Dropout, with the factor F of each probability (0 or keep_scale), changes three of these:
 *     O = (F P) V      dS = scale P (F dO V^T - delta)      dV = (F P)^T dO
 * A block owns some rows of one head of one sequence, and loops over the other rows. The backward pass is two kernels,
 * one that owns queries and one that owns keys. Both recompute P and dS, so no sum crosses blocks or needs atomics. */
#pragma once

#include <math.h>

#include "kernels/cuda/dropout.cuh"
#include "kernels/cuda/packs.cuh"

/* Flash attention runs on tensor cores. It takes 16-bit types, and heads of up to WIDEST_FLASH_HEAD that are aligned to
 * 8 bytes. */
constexpr int WIDEST_FLASH_HEAD = 128;
void lm_cuda_flash_attention(lm_device *device, const lm_attention_args *a);
void lm_cuda_flash_attention_backward(lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a);

void lm_cuda_attention_decode(lm_device *device, lm_tensor out, lm_tensor queries, lm_tensor keys, lm_tensor values,
                              int64_t head_dim);

/* This says whether every head starts and ends on a multiple of `bytes`, in rows under 4 GiB apart. The forward pass
 * leaves out the two gradients. */
static inline bool heads_are_aligned(int bytes, const lm_attention_args *a, lm_tensor d_qkv = {},
                                     lm_tensor d_out = {}) {
    int64_t element = lm_dtype_bytes(a->qkv.dtype);
    auto aligned = [&](lm_tensor t) {
        int64_t pitch = t.stride * element;
        return reinterpret_cast<uintptr_t>(t.data) % bytes == 0 && pitch % bytes == 0 && pitch <= UINT32_MAX;
    };
    return a->head_dim * element % bytes == 0 && aligned(a->qkv) && aligned(a->out) && aligned(d_qkv) && aligned(d_out);
}

template <class T> struct attention_job {
    matrix<T> qkv, out, d_qkv, d_out;
    matrix<float> log_sum_exp, deltas; /* The dQ kernel leaves the deltas for the dK and dV kernel. */
    matrix<float> cos_sin = {};        /* This is set if the kernels fuse RoPE's backward pass. */
    int heads, group, head_dim;        /* `group` query heads share each KV head. */
    int keys_col, values_col;          /* The keys and the values begin at these columns of qkv. */
    float scale;

    explicit attention_job(const lm_attention_args *a, lm_tensor d_qkv_tensor = {}, lm_tensor d_out_tensor = {})
        : qkv(matrix_of<T>(a->qkv)), out(matrix_of<T>(a->out)), d_qkv(matrix_of<T>(d_qkv_tensor)),
          d_out(matrix_of<T>(d_out_tensor)), log_sum_exp(matrix_of<float>(a->log_sum_exp)),
          deltas(matrix_of<float>(a->scratch)), heads((int)a->heads), group((int)(a->heads / a->kv_heads)),
          head_dim((int)a->head_dim), keys_col((int)(a->heads * a->head_dim)),
          values_col((int)((a->heads + a->kv_heads) * a->head_dim)), scale((float)(1 / sqrt((double)a->head_dim))) {}
};

static __device__ __forceinline__ int lane_index() {
    return (int)(threadIdx.x % WARP);
}

/* This views the head at column `col` of a tensor, in `count` rows from row `first`. */
template <class T> struct head_rows {
    matrix<T> tensor;
    int first, count, col, head_dim;

    __device__ __forceinline__ T *operator[](int row) const {
        return tensor[(int64_t)first + row] + col;
    }
};

enum class owning { queries, keys };

/* A block's rows begin at position `first` of the sequence that has `length` rows from row `start`. */
struct block_work {
    int start, length, first, head;

    __device__ __forceinline__ bool is_empty() const {
        return first < 0 || first >= length;
    }

    /* This returns dropout's row key of the query at `position`. A query past the sequence's end adds nothing to any
     * result, whatever its key. */
    __device__ __forceinline__ uint64_t row_key(const dropout_mask &mask, int position) const {
        return position < length ? mask.key_at(mask.token_index[(int64_t)start + position]) : 0;
    }

    /* This views a head from `position` to the end of the sequence. */
    template <class T>
    __device__ __forceinline__ head_rows<T> rows(matrix<T> tensor, int position, int col, int head_dim) const {
        return {tensor, start + position, length - position, col, head_dim};
    }
};

/* The grid gives each block a tile of ROWS rows. Within a sequence the tiles with most work start first: the last
 * queries, or the first keys. Blocks that loop over the same rows start close together, so that they find them in L2.
 * Those that own keys take the sequences backwards, to begin with what the kernel before them has left there.
 *
 * A banded grid is (pairs of sequence and head in a band, tiles of the longest sequence, bands). Where most of its
 * blocks would be empty, the grid is instead a line of (tile id, head). Sequence s then has the tile ids from
 * cu_seqlens[s] / ROWS + s on, at most one of them spare, and a block searches for its sequence. */
template <int ROWS, owning OWNED> struct attention_grid {
    const int32_t *cu_seqlens;
    unsigned sequences, heads;
    bool banded;
    dim3 blocks;

    explicit attention_grid(const lm_attention_args *a)
        : cu_seqlens(vector_of<int32_t>(a->cu_seqlens)), sequences((unsigned)(a->cu_seqlens.cols - 1)),
          heads((unsigned)(OWNED == owning::keys ? a->kv_heads : a->heads)) {
        constexpr int64_t BAND_ROWS = 32768; /* This is about one wave, or 8 MiB of keys and values in heads of 64. */
        constexpr int64_t MOST_Y_OR_Z = 65535;
        int64_t pairs = (int64_t)sequences * heads, tile_ids = a->qkv.rows / ROWS + sequences;
        int64_t tiles = lm_ceil_div(lm_max(a->max_seqlen, 1), ROWS);
        int64_t bands = lm_ceil_div(pairs, lm_ceil_div(BAND_ROWS, tiles * ROWS));
        banded = pairs > 0 && sequences * tiles <= 2 * tile_ids && lm_max(tiles, bands) <= MOST_Y_OR_Z;
        blocks = banded ? dim3(grid_size(lm_ceil_div(pairs, bands)), (unsigned)tiles, (unsigned)bands)
                        : dim3(grid_size(tile_ids * heads));
    }

    __device__ __forceinline__ unsigned first_tile_id(unsigned sequence) const {
        return (unsigned)cu_seqlens[sequence] / ROWS + sequence;
    }

    __device__ __forceinline__ block_work work() const {
        unsigned band = OWNED == owning::keys ? gridDim.z - 1 - blockIdx.z : blockIdx.z;
        unsigned pair = band * gridDim.x + blockIdx.x, sequence = pair / heads, order = blockIdx.y;
        if (!banded) {
            unsigned tile_id = pair / heads, end = sequences;
            for (sequence = 0; end - sequence > 1;) {
                unsigned middle = (sequence + end) / 2;
                if (first_tile_id(middle) <= tile_id)
                    sequence = middle;
                else
                    end = middle;
            }
            order = tile_id - first_tile_id(sequence);
        }
        if (sequence >= sequences) return {};
        int start = cu_seqlens[sequence], length = cu_seqlens[sequence + 1] - start;
        int tile = OWNED == owning::keys ? (int)order : (length - 1) / ROWS - (int)order;
        return {start, length, tile * ROWS, (int)(pair % heads)};
    }
};
