/* Matrix products. We cut the output into one tile a thread and run the library on one thread in each: no sum is ever
 * split among threads, and it measures at least as fast as either library's own threading. */
#include "kernels/cpu/internal.h"

#include <cblas.h>
#include <limits.h>
#include <strings.h>

#ifdef LM_HAVE_ONEDNN
#include <oneapi/dnnl/dnnl.h>
const char lm_cpu_product_library[] = "oneDNN";
#else
const char lm_cpu_product_library[] = "OpenBLAS";
#endif

enum {
    MULTIPLICATIONS_WORTH_A_THREAD = 1 << 17,
    READS_WORTH_A_THREAD = 1 << 12,
    MOST_ROWS_TO_PACK = 2048, /* OpenBLAS keeps over 1 KB for each row of a */
};

typedef struct {
    lm_tensor c, a, b;
} operands;

static int64_t depth_of(lm_tensor a, lm_product product) {
    return product.transpose_a ? a.rows : a.cols;
}

/* A single row's stride is that of whatever it was cut from, which may be past the libraries' 32 bits. */
static int leading_dimension(lm_tensor t) {
    int64_t stride = t.rows == 1 ? t.cols : t.stride;
    assert(t.rows <= INT_MAX && stride <= INT_MAX);
    return (int)stride;
}

/* Some rows and columns of c, and some of the terms of their sums. */
static operands block_of_product(operands whole, lm_product product, lm_interval rows, lm_interval cols,
                                 lm_interval terms) {
    return (operands){block_of(whole.c, rows, cols),
                      product.transpose_a ? block_of(whole.a, terms, rows) : block_of(whole.a, rows, terms),
                      product.transpose_b ? block_of(whole.b, cols, terms) : block_of(whole.b, terms, cols)};
}

/* Tile `index` of a grid over c, with all its terms. */
static operands tile_of(operands whole, lm_product product, int64_t index, int64_t down, int64_t across) {
    return block_of_product(whole, product, lm_part(whole.c.rows, index / across, down),
                            lm_part(whole.c.cols, index % across, across),
                            (lm_interval){0, depth_of(whole.a, product)});
}

static void openblas_product(operands whole, lm_product product) {
    int64_t blocks = lm_ceil_div(whole.c.rows, MOST_ROWS_TO_PACK);
    for (int64_t index = 0; index < blocks; index++) {
        operands x = tile_of(whole, product, index, blocks, 1);
        cblas_sgemm(CblasRowMajor, product.transpose_a ? CblasTrans : CblasNoTrans,
                    product.transpose_b ? CblasTrans : CblasNoTrans, (int)x.c.rows, (int)x.c.cols,
                    (int)depth_of(x.a, product), product.alpha, floats(x.a, 0), leading_dimension(x.a), floats(x.b, 0),
                    leading_dimension(x.b), product.beta, floats(x.c, 0), leading_dimension(x.c));
    }
}

/* oneDNN does not pack the operands of a narrow result. With AVX2 that costs a third of the speed where a deep b has
 * rows a power of two apart, as in the head's backward pass. OpenBLAS always packs, but is the slower with b^T. */
static void library_product(const lm_cpu *cpu, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    if (c.rows == 0 || c.cols == 0) return;
#ifdef LM_HAVE_ONEDNN
    int64_t depth = depth_of(a, product);
    bool suits_openblas = cpu->openblas_has_avx2 && !product.transpose_b && depth > LM_PANEL_DEPTH;
    if (!suits_openblas &&
        dnnl_sgemm(product.transpose_a ? 'T' : 'N', product.transpose_b ? 'T' : 'N', c.rows, c.cols, depth,
                   product.alpha, floats(a, 0), leading_dimension(a), floats(b, 0), leading_dimension(b), product.beta,
                   floats(c, 0), leading_dimension(c)) == dnnl_success)
        return;
#else
    (void)cpu;
#endif
    openblas_product((operands){c, a, b}, product);
}

/* One block of c, summed in fp32 over panels of a and b, and then rounded. */
static void widening_product(const lm_cpu *cpu, operands block, lm_product product) {
    lm_scratch *scratch = own_scratch(cpu);
    lm_scratch_left room = {scratch->sums, LM_SUM_FLOATS};
    lm_tensor sums = product.beta == 0 ? lm_scratch_take(&room, block.c) : widened(cpu, room, block.c);
    int64_t depth = depth_of(block.a, product), panels = lm_ceil_div(depth, LM_PANEL_DEPTH);
    for (int64_t index = 0; index < panels; index++) {
        operands panel = block_of_product(block, product, (lm_interval){0, sums.rows}, (lm_interval){0, sums.cols},
                                          lm_part(depth, index, panels));
        library_product(cpu, sums, widened(cpu, (lm_scratch_left){scratch->a, LM_PANEL_FLOATS}, panel.a),
                        widened(cpu, (lm_scratch_left){scratch->b, LM_PANEL_FLOATS}, panel.b), product);
        product.beta = 1;
    }
    store_sums(cpu, block.c, sums);
}

/* The one place that chooses a method by type: a processor's own 16-bit products belong here, before widening. */
void lm_cpu_product(const lm_cpu *cpu, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    if (c.dtype == LM_F32 && a.dtype == LM_F32 && b.dtype == LM_F32) {
        library_product(cpu, c, a, b, product);
        return;
    }
    int64_t down = lm_ceil_div(c.rows, LM_PANEL_SIDE), across = lm_ceil_div(c.cols, LM_PANEL_SIDE);
    for (int64_t index = 0; index < down * across; index++)
        widening_product(cpu, tile_of((operands){c, a, b}, product, index, down, across), product);
}

/* c = a b^T for a few rows, as in generation. The libraries would first copy all of b. Here it is read once, in runs of
 * rows that stay in the first cache while each row of a meets them. */
static void thin_product(const lm_cpu *cpu, operands tile) {
    int64_t run = tile.c.rows == 1 ? LM_PANEL_FLOATS : 8;
    for (int64_t first = 0; first < tile.c.cols; first += run) {
        lm_tensor c = lm_cols(tile.c, first, lm_min(run, tile.c.cols - first)), b = lm_rows(tile.b, first, c.cols);
        lm_tensor sums = lm_scratch_take(&(lm_scratch_left){own_scratch(cpu)->sums, LM_SUM_FLOATS}, c);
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
    assert(c.rows == (product.transpose_a ? a.cols : a.rows) && c.cols == (product.transpose_b ? b.rows : b.cols));
    assert(depth_of(a, product) == (product.transpose_b ? b.cols : b.rows) && depth_of(a, product) > 0);
    assert((a.dtype == b.dtype || a.dtype == LM_F32) && (c.dtype == a.dtype || c.dtype == LM_F32));
    int64_t multiplications = a.rows * a.cols * c.cols;
    bool is_thin =
        c.rows <= LM_FEW_ROWS && !product.transpose_a && product.transpose_b && product.alpha == 1 && product.beta == 0;
    int64_t worth_a_thread = is_thin ? READS_WORTH_A_THREAD : MULTIPLICATIONS_WORTH_A_THREAD;
    int tiles = multiplications / cpu->threads < worth_a_thread ? 1 : cpu->threads;
    int down = tiles_down(c, tiles), across = tiles / down;
#pragma omp parallel for num_threads(tiles)
    for (int index = 0; index < tiles; index++) {
        operands tile = tile_of((operands){c, a, b}, product, index, down, across);
        if (is_thin)
            thin_product(cpu, tile);
        else
            lm_cpu_product(cpu, tile.c, tile.a, tile.b, product);
    }
    lm_host_exchange_advance();
}

void lm_cpu_install_products(lm_device *device) {
    /* On a processor that it does not know, OpenBLAS falls back to its oldest kernels. */
    lm_cpu *cpu = device->state;
    const char *core = openblas_get_corename();
    cpu->openblas_has_avx2 =
        lm_cpu_vector_level() == LM_VECTORS_AVX2 && (strcasecmp(core, "Zen") == 0 || strcasecmp(core, "Haswell") == 0);
    /* These keep the libraries on one thread; our own parallel regions name their thread count. */
    openblas_set_num_threads(1);
    omp_set_num_threads(1);
    device->matmul = matmul;
}
