/* Flash attention keeps tiles of 16-bit values in shared memory. This file lays them out, and pipelines their copies
 * from global memory. */
#pragma once

#include "kernels/cuda/attention.cuh"

constexpr int FLASH_WARPS = 4, FLASH_THREADS = FLASH_WARPS * WARP;
constexpr int ELEMENT_BYTES = 2;
constexpr int STRIP = 16;                   /* One mma has this many rows. */
constexpr int LINE = 64;                    /* This many elements span the 32 banks. */
constexpr int MOST_SHARED_BYTES = 99 << 10; /* Every GPU from sm_80 on allows a block this much. */

/* Heads of type T are padded with zeros to WIDTH, and a thread moves ACCESS bytes of one at a time. Only the kernels
 * of a format that DROPS have code for dropout. */
template <class type, int width, int access, bool drops = false> struct head_format {
    using T = type;
    static constexpr int WIDTH = width, ACCESS = access;
    static constexpr bool DROPS = drops;
};

/* A config says how a kernel divides its work. A warp owns STRIPS strips of rows in one tile or two, and keeps the
 * first KEPT of these tiles in registers. The other rows pass STEP at a time through a ring of STAGES buffers. BLOCKS
 * blocks must fit a multiprocessor's registers, and every config leaves some spare, since a spill fails our CI. */
template <int strips, int kept, int step, int stages, int blocks> struct flash_config {
    static constexpr int STRIPS = strips, KEPT = kept, STEP = step, STAGES = stages, BLOCKS = blocks;
    static constexpr int WARP_ROWS = STRIPS * STRIP, ROWS = FLASH_WARPS * WARP_ROWS;
};

/* This calls body(format) with the narrowest format that holds a head. Dropout has only the two formats that between
 * them hold every head, as each one is slow to compile. */
template <class Body> static void with_head_format(const lm_attention_args *a, bool aligned_to_16, Body body) {
    auto with_type = [&](auto zero) {
        using T = decltype(zero);
        if (a->dropout.rate > 0)
            return a->head_dim <= 64 ? body(head_format<T, 64, 8, true>()) : body(head_format<T, 128, 8, true>());
        if (!aligned_to_16) return a->head_dim <= 64 ? body(head_format<T, 64, 8>()) : body(head_format<T, 128, 8>());
        if (a->head_dim <= 32) return body(head_format<T, 32, 16>());
        if (a->head_dim <= 48) return body(head_format<T, 48, 16>());
        if (a->head_dim <= 64) return body(head_format<T, 64, 16>());
        if (a->head_dim <= 80) return body(head_format<T, 80, 16>());
        return body(head_format<T, 128, 16>());
    };
    if (a->qkv.dtype == LM_BF16)
        with_type(__nv_bfloat16());
    else
        with_type(__half());
}

/* The shuffle tells the compiler that a branch on the result cannot divide a warp. */
static __device__ __forceinline__ int warp_index() {
    return __shfl_sync(ALL_LANES, (int)(threadIdx.x / WARP), 0);
}

/* Shared memory serves eight 16-byte packs at once if they differ modulo 128 bytes. Accesses take eight packs either
 * along a row or down a column. Where rows are whole lines, pack p of row r therefore lies at p ^ (r % 8); other rows
 * have one spare pack, which makes their pitch an odd number of packs. */
template <class Head> struct tile {
    static constexpr bool SWIZZLED = Head::WIDTH % LINE == 0;
    static constexpr int ROW_BYTES = (SWIZZLED ? Head::WIDTH : Head::WIDTH + PACK) * ELEMENT_BYTES;

    /* A tile begins at their sum. Keeping what is constant out of the swizzle lets it fold into each instruction. */
    char *fixed;
    int varying = 0;

    /* These view the rows from a multiple of 8 on. `from` takes a row that is known at compile time, and
     * `from_variable` one that is not. */
    __device__ __forceinline__ tile from(int row) const {
        return {fixed + (ptrdiff_t)row * ROW_BYTES, varying};
    }

    __device__ __forceinline__ tile from_variable(int row) const {
        return {fixed, varying + row * ROW_BYTES};
    }

    /* This returns the address of element (row, col + lane_col), where `col` is a constant that shares no bit with
     * `lane_col` < LINE. */
    __device__ __forceinline__ char *at(int row, int col, int lane_col) const {
        int in_line = SWIZZLED ? col % LINE : 0, swizzle = SWIZZLED ? (row & 7) * PACK : 0;
        int offset = (varying + row * ROW_BYTES + (lane_col ^ swizzle) * ELEMENT_BYTES) ^ (in_line * ELEMENT_BYTES);
        return fixed + offset + (ptrdiff_t)(col - in_line) * ELEMENT_BYTES;
    }
};

/* This divides ROWS rows among THREADS threads, with 128 / ACCESS threads to each line of a row. It calls move(shared,
 * global, whether the tensor has that piece) for each of this thread's pieces. */
template <int ROWS, int THREADS, class Head, class T, class Move>
static __device__ __forceinline__ void for_each_piece(tile<Head> shared, head_rows<T> rows, Move move) {
    constexpr int PIECE = Head::ACCESS / ELEMENT_BYTES, IN_LINE = LINE / PIECE, ROWS_AT_ONCE = THREADS / IN_LINE;
    int lane_row = (int)(threadIdx.x % THREADS / IN_LINE), lane_col = (int)(threadIdx.x % IN_LINE) * PIECE;
    uint64_t pitch = (uint32_t)(rows.tensor.stride * ELEMENT_BYTES); /* An address then takes one multiply-add. */
    uint32_t row = (uint32_t)rows.first + lane_row;
    char *global = reinterpret_cast<char *>(rows.tensor.data + (rows.col + lane_col)) + row * pitch;
#pragma unroll
    for (int col = 0; col < Head::WIDTH; col += LINE) {
        if (col + LINE > Head::WIDTH && col + lane_col >= Head::WIDTH) break;
        int present = col + lane_col < rows.head_dim ? rows.count - lane_row : 0;
#pragma unroll
        for (int down = 0; down < ROWS; down += ROWS_AT_ONCE)
            move(shared.from(down / 8 * 8).at(down % 8 + lane_row, col, lane_col),
                 global + down * pitch + (ptrdiff_t)(col * ELEMENT_BYTES), down < present);
    }
}

/* The block starts to copy ROWS rows. What is past the last row or the head becomes zeros. */
template <int ROWS, class Head, class T>
static __device__ __forceinline__ void fetch_tile(tile<Head> to, head_rows<T> from) {
    for_each_piece<ROWS, FLASH_THREADS>(to, from, [](char *shared, const char *global, bool present) {
        copy_async<Head::ACCESS>(shared, global, present);
    });
}

/* One warp writes out up to ROWS rows. */
template <int ROWS, class Head, class T>
static __device__ __forceinline__ void store_tile(head_rows<T> to, tile<Head> from) {
    using access = typename access_of<Head::ACCESS>::type;
    for_each_piece<ROWS, WARP>(from, to, [](const char *shared, char *global, bool present) {
        access bits = *reinterpret_cast<const access *>(shared);
        if (present) *reinterpret_cast<access *>(global) = bits;
    });
}

/* The pipeline prefetches into a ring of stages. fetch(position, stage) starts the copies of one step, and positions
 * run from `begin` to below `end`. This fills every stage but the last, and returns once the block's earlier copies
 * have landed. */
template <class Config, class Fetch>
static __device__ __forceinline__ void start_pipeline(int begin, int end, Fetch fetch) {
    commit_copies();
#pragma unroll 1
    for (int stage = 0; stage < Config::STAGES - 1; stage++) {
        if (begin + stage * Config::STEP < end) fetch(begin + stage * Config::STEP, stage);
        commit_copies();
    }
    wait_for_copies<Config::STAGES - 1>();
    __syncthreads();
}

/* This calls use(position, stage) for each step. One barrier shows both that this step has landed, and that every warp
 * has finished with the previous step's stage, which is then refilled. */
template <class Config, class Fetch, class Use>
static __device__ __forceinline__ void run_pipeline(int begin, int end, Fetch fetch, Use use) {
    constexpr int AHEAD = (Config::STAGES - 1) * Config::STEP;
    int stage = 0, vacant = Config::STAGES - 1;
#pragma unroll 1
    for (int position = begin; position < end; position += Config::STEP) {
        wait_for_copies<Config::STAGES - 2>();
        __syncthreads();
        if (position + AHEAD < end) fetch(position + AHEAD, vacant);
        commit_copies();
        use(position, stage);
        vacant = stage;
        stage = stage + 1 == Config::STAGES ? 0 : stage + 1;
    }
}
