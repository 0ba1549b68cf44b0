/* A matmul cuts its output into one tile for each thread, and runs a single-threaded GEMM in each. No sum is ever split
 * among threads, and this measures at least as fast as either library's own threading. */
#include "kernels/cpu/internal.h"

#include "kernels/single_jobs.h"

enum {
    MULTIPLICATIONS_WORTH_A_THREAD = 1 << 17,
    READS_WORTH_A_THREAD = 1 << 12,
};

/* This selects some rows and columns of c, and some of the terms of their sums. */
static lm_gemm_operands block_of_matmul(lm_gemm_operands whole, lm_product product, lm_interval rows, lm_interval cols,
                                        lm_interval terms) {
    return (lm_gemm_operands){block_of(whole.c, rows, cols),
                              product.transpose_a ? block_of(whole.a, terms, rows) : block_of(whole.a, rows, terms),
                              product.transpose_b ? block_of(whole.b, cols, terms) : block_of(whole.b, terms, cols)};
}

/* This selects tile `index` of a grid over c, with all its terms. */
static lm_gemm_operands tile_of(lm_gemm_operands whole, lm_product product, int64_t index, int64_t down,
                                int64_t across) {
    return block_of_matmul(whole, product, lm_part(whole.c.rows, index / across, down),
                           lm_part(whole.c.cols, index % across, across),
                           (lm_interval){0, lm_gemm_depth(whole.a, product)});
}

/* This accumulates one block of c in fp32, and then rounds it. Operands that the library cannot take are widened, a
 * panel at a time. */
static void block_matmul(const lm_cpu *cpu, lm_gemm_operands block, lm_product product) {
    lm_scratch_arena arena = {own_scratch(cpu)->sums, LM_SUM_FLOATS};
    lm_tensor sums = product.beta == 0 ? lm_scratch_take(&arena, block.c) : widened(cpu, &arena, block.c);
    if (!lm_gemm_bf16(&cpu->library, (lm_gemm_operands){sums, block.a, block.b}, product)) {
        int64_t depth = lm_gemm_depth(block.a, product), panels = lm_ceil_div(depth, LM_PANEL_DEPTH);
        for (int64_t index = 0; index < panels; index++) {
            lm_gemm_operands panel = block_of_matmul(block, product, (lm_interval){0, sums.rows},
                                                     (lm_interval){0, sums.cols}, lm_part(depth, index, panels));
            arena = panel_arena(cpu);
            lm_tensor a = widened(cpu, &arena, panel.a), b = widened(cpu, &arena, panel.b);
            lm_gemm_f32(&cpu->library, (lm_gemm_operands){sums, a, b}, product);
            product.beta = 1;
        }
    }
    store_sums(cpu, block.c, sums);
}

static void tile_matmul(const lm_cpu *cpu, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    lm_gemm_operands whole = {c, a, b};
    if (c.dtype == LM_F32 && a.dtype == LM_F32 && b.dtype == LM_F32) {
        lm_gemm_f32(&cpu->library, whole, product);
        return;
    }
    if (c.dtype == LM_F32 && lm_gemm_bf16(&cpu->library, whole, product)) return;
    int64_t down = lm_ceil_div(c.rows, LM_PANEL_SIDE), across = lm_ceil_div(c.cols, LM_PANEL_SIDE);
    for (int64_t index = 0; index < down * across; index++)
        block_matmul(cpu, tile_of(whole, product, index, down, across), product);
}

/* This computes c = a b^T for a few rows, as in generation. The libraries would first pack all of b. Here it is read
 * once, in runs of rows that stay in the L1 cache while each row of a is multiplied with them. */
static void thin_matmul(const lm_cpu *cpu, lm_gemm_operands tile) {
    int64_t run = tile.c.rows == 1 ? LM_PANEL_FLOATS : 8;
    for (int64_t first = 0; first < tile.c.cols; first += run) {
        lm_tensor c = lm_cols(tile.c, first, lm_min(run, tile.c.cols - first)), b = lm_rows(tile.b, first, c.cols);
        lm_tensor sums = lm_scratch_take(&(lm_scratch_arena){own_scratch(cpu)->sums, LM_SUM_FLOATS}, c);
        for (int64_t r = 0; r < c.rows; r++)
            kernels_for(cpu, b)->dots(floats(sums, r), lm_rows(tile.a, r, 1), b);
        store_sums(cpu, c, sums);
    }
}

/* Each thread packs its own rows of a and columns of b, so the best grid has the least tile height plus width. */
static int tiles_down(lm_tensor c, int tiles) {
    int best = 1;
    for (int down = 2; down <= tiles; down++)
        if (tiles % down == 0 && c.rows / down + c.cols / (tiles / down) <= c.rows / best + c.cols / (tiles / best))
            best = down;
    return best;
}

static void matmul(lm_device *device, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    const lm_cpu *cpu = device->state;
    assert(c.rows == (product.transpose_a ? a.cols : a.rows) && c.cols == (product.transpose_b ? b.rows : b.cols) &&
           "matmul: c is not the shape of a b; check transpose_a and transpose_b");
    assert(lm_gemm_depth(a, product) == (product.transpose_b ? b.cols : b.rows) && lm_gemm_depth(a, product) > 0 &&
           "matmul: the inner sizes of a and b differ; check transpose_a and transpose_b");
    assert((a.dtype == b.dtype || a.dtype == LM_F32) && (c.dtype == a.dtype || c.dtype == LM_F32));
    int64_t multiplications = a.rows * a.cols * c.cols;
    bool is_thin =
        c.rows <= LM_FEW_ROWS && !product.transpose_a && product.transpose_b && product.alpha == 1 && product.beta == 0;
    int64_t worth_a_thread = is_thin ? READS_WORTH_A_THREAD : MULTIPLICATIONS_WORTH_A_THREAD;
    int tiles = multiplications / cpu->threads < worth_a_thread ? 1 : cpu->threads;
    int down = tiles_down(c, tiles), across = tiles / down;
#pragma omp parallel for num_threads(tiles)
    for (int index = 0; index < tiles; index++) {
        lm_gemm_operands tile = tile_of((lm_gemm_operands){c, a, b}, product, index, down, across);
        if (is_thin)
            thin_matmul(cpu, tile);
        else
            tile_matmul(cpu, tile.c, tile.a, tile.b, product);
    }
    lm_comm_progress();
}

void lm_cpu_install_matmul(lm_device *device) {
    device->matmul = matmul;
    device->batched_matmul = lm_matmul_one_by_one;
}
