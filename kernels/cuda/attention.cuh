/* What the attention kernels share: their arguments, and which rows each block takes.
 *
 * With S = scale Q K^T and P = exp(S - log_sum_exp), zero where the key is later than the query:
 *     O = P V      dS = scale P (dO V^T - row_dot), where row_dot = sum(dO O) over a query's head
 *     dQ = dS K    dK = dS^T Q    dV = P^T dO
 * Dropout, with the factor F of each weight (0 or its gain), changes three of these:
 *     O = (F P) V      dS = scale P (F dO V^T - row_dot)      dV = (F P)^T dO
 * A block owns some rows of one head of one sequence, and streams the rows that they meet. Backward is two kernels,
 * one that owns queries and one that owns keys. Both rebuild P and dS, so that no sum crosses blocks. */
#pragma once

#include <math.h>

#include "kernels/cuda/dropout.cuh"
#include "kernels/cuda/packs.cuh"

/* On tensor cores: 16-bit types, and heads of up to WIDEST_FLASH_HEAD that are aligned to 8 bytes. */
constexpr int WIDEST_FLASH_HEAD = 128;
void lm_cuda_flash_attention(lm_device *device, const lm_attention_args *a);
void lm_cuda_flash_attention_backward(lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a);

/* In fp32 arithmetic: any type, head size and alignment. */
void lm_cuda_simple_attention(lm_device *device, const lm_attention_args *a);
void lm_cuda_simple_attention_backward(lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a);

void lm_cuda_attention_decode(lm_device *device, lm_tensor out, lm_tensor queries, lm_tensor keys, lm_tensor values,
                              int64_t head_dim);

/* Whether every head starts and ends on a multiple of `bytes`, in rows under 4 GiB apart. Forward has no gradients. */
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
    matrix<float> log_sum_exp, row_dots; /* the kernel for dQ leaves the row dots to the one for dK and dV */
    matrix<float> cos_sin = {};          /* set where the kernels turn dQ and dK back */
    int heads, group, head_dim;          /* group: query heads for each key head */
    int keys_col, values_col;            /* where they begin in qkv */
    float scale;

    explicit attention_job(const lm_attention_args *a, lm_tensor d_qkv_tensor = {}, lm_tensor d_out_tensor = {})
        : qkv(matrix_of<T>(a->qkv)), out(matrix_of<T>(a->out)), d_qkv(matrix_of<T>(d_qkv_tensor)),
          d_out(matrix_of<T>(d_out_tensor)), log_sum_exp(matrix_of<float>(a->log_sum_exp)),
          row_dots(matrix_of<float>(a->scratch)), heads((int)a->heads), group((int)(a->heads / a->kv_heads)),
          head_dim((int)a->head_dim), keys_col((int)(a->heads * a->head_dim)),
          values_col((int)((a->heads + a->kv_heads) * a->head_dim)), scale((float)(1 / sqrt((double)a->head_dim))) {}
};

static __device__ __forceinline__ int lane_index() {
    return (int)(threadIdx.x % WARP);
}

/* The head at column `col` of a tensor, in `count` rows from row `first`. */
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

    /* Of the query at `position`. One past the sequence's end adds nothing to any result, whatever its key. */
    __device__ __forceinline__ uint64_t row_key(const dropout_mask &mask, int position) const {
        return position < length ? mask.key_at(mask.places[(int64_t)start + position]) : 0;
    }

    /* From `position` to the end of the sequence. */
    template <class T>
    __device__ __forceinline__ head_rows<T> rows(matrix<T> tensor, int position, int col, int head_dim) const {
        return {tensor, start + position, length - position, col, head_dim};
    }
};

/* Gives each block a tile of ROWS rows. Within a sequence the tiles with most work start first: the last queries, or
 * the first keys. Blocks that stream the same rows start close together, so that they find them in L2. Those that own
 * keys take the sequences backwards, to begin with what the kernel before them has left there.
 *
 * A banded grid is (pairs of sequence and head in a band, tiles of the longest sequence, bands). Where most of its
 * blocks would be empty, the grid is instead a line of (slot, head), in which sequence s has the slots from
 * starts[s] / ROWS + s on, at most one of them spare, and a block searches for its sequence. */
template <int ROWS, owning OWNED> struct attention_grid {
    const int32_t *starts;
    unsigned sequences, heads;
    bool banded;
    dim3 blocks;

    explicit attention_grid(const lm_attention_args *a)
        : starts(vector_of<int32_t>(a->cu_seqlens)), sequences((unsigned)(a->cu_seqlens.cols - 1)),
          heads((unsigned)(OWNED == owning::keys ? a->kv_heads : a->heads)) {
        constexpr int64_t BAND_ROWS = 32768; /* 8 MiB of keys and values in heads of 64, and about one wave */
        constexpr int64_t MOST_Y_OR_Z = 65535;
        int64_t pairs = (int64_t)sequences * heads, slots = a->qkv.rows / ROWS + sequences;
        int64_t tiles = lm_ceil_div(lm_max(a->max_seqlen, 1), ROWS);
        int64_t bands = lm_ceil_div(pairs, lm_ceil_div(BAND_ROWS, tiles * ROWS));
        banded = pairs > 0 && sequences * tiles <= 2 * slots && lm_max(tiles, bands) <= MOST_Y_OR_Z;
        blocks = banded ? dim3(grid_size(lm_ceil_div(pairs, bands)), (unsigned)tiles, (unsigned)bands)
                        : dim3(grid_size(slots * heads));
    }

    __device__ __forceinline__ unsigned first_slot(unsigned sequence) const {
        return (unsigned)starts[sequence] / ROWS + sequence;
    }

    __device__ __forceinline__ block_work work() const {
        unsigned band = OWNED == owning::keys ? gridDim.z - 1 - blockIdx.z : blockIdx.z;
        unsigned pair = band * gridDim.x + blockIdx.x, sequence = pair / heads, turn = blockIdx.y;
        if (!banded) {
            unsigned slot = pair / heads, end = sequences;
            for (sequence = 0; end - sequence > 1;) {
                unsigned middle = (sequence + end) / 2;
                if (first_slot(middle) <= slot)
                    sequence = middle;
                else
                    end = middle;
            }
            turn = slot - first_slot(sequence);
        }
        if (sequence >= sequences) return {};
        int start = starts[sequence], length = starts[sequence + 1] - start;
        int tile = OWNED == owning::keys ? (int)turn : (length - 1) / ROWS - (int)turn;
        return {start, length, tile * ROWS, (int)(pair % heads)};
    }
};
