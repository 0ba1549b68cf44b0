/* QK-norm, with the rows divided among threads. */
#include "kernels/cpu/internal.h"

static void qk_norm(lm_device *device, const lm_qk_norm_args *norm) {
    const lm_cpu *cpu = device->state;
    lm_tensor qk = norm->qk;
    assert(!norm->input.data || norm->input.dtype == qk.dtype);
    assert(qk.dtype == LM_F32 || (norm->q_weight.dtype == qk.dtype && norm->k_weight.dtype == qk.dtype));
    const lm_qk_side sides[] = {lm_qk_norm_side(norm, false), lm_qk_norm_side(norm, true)};
#pragma omp parallel for num_threads(cpu->threads) if (qk.rows > 1)
    for (int64_t r = 0; r < qk.rows; r++) {
        const float *cos_sin = norm->cos_sin.data ? floats(norm->cos_sin, indices(norm->positions)[r]) : NULL;
        for (const lm_qk_side *side = sides; side < sides + 2; side++) {
            void *copy = norm->input.data ? lm_element(norm->input, r, side->first_col) : NULL;
            float *inv_rms = norm->inv_rms.data ? floats(norm->inv_rms, r) + side->first_span : NULL;
            kernels_for(cpu, qk)->qk_norm(lm_element(qk, r, side->first_col), copy, inv_rms, side->weight, side->spans,
                                          norm->eps, cos_sin, norm->head_dim);
        }
    }
}

enum { FEWEST_CHUNK_ROWS = 8, MOST_CHUNKS = 256 };

/* The rows are cut into chunks by the shape alone, so no bit depends on the thread count. The first chunk adds to the
 * weights' gradients themselves, and each later one to its own row of partial sums, which are then added in order. */
static void qk_norm_backward(lm_device *device, lm_tensor d_qk, lm_tensor d_q_weight, lm_tensor d_k_weight,
                             bool accumulates, const lm_qk_norm_args *norm) {
    const lm_cpu *cpu = device->state;
    assert(norm->input.dtype == d_qk.dtype && norm->inv_rms.data);
    const lm_qk_side sides[] = {lm_qk_norm_side(norm, false), lm_qk_norm_side(norm, true)};
    const lm_tensor d_weights[] = {d_q_weight, d_k_weight};
    int64_t k_offset = lm_aligned(d_q_weight.cols), stride = lm_scratch_stride(k_offset + d_k_weight.cols);
    int64_t chunks = lm_min(lm_min(MOST_CHUNKS, 1 + LM_SUM_FLOATS / stride), 1 + d_qk.rows / FEWEST_CHUNK_ROWS);
    lm_tensor scratch = {cpu->scratch->sums, LM_F32, chunks - 1, stride, stride};
    const lm_tensor partials[] = {lm_cols(scratch, 0, d_q_weight.cols), lm_cols(scratch, k_offset, d_k_weight.cols)};
#pragma omp parallel num_threads(cpu->threads) if (chunks > 1)
    {
#pragma omp for
        for (int64_t chunk = 0; chunk < chunks; chunk++) {
            lm_tensor sums[2];
            for (int i = 0; i < 2; i++) {
                sums[i] = chunk == 0 ? d_weights[i] : lm_rows(partials[i], chunk - 1, 1);
                if (chunk > 0 || !accumulates) set_to_zero(sums[i]);
            }
            for (int64_t r = d_qk.rows * chunk / chunks; r < d_qk.rows * (chunk + 1) / chunks; r++)
                for (int i = 0; i < 2; i++)
                    kernels_for(cpu, d_qk)->qk_norm_backward(
                        lm_element(d_qk, r, sides[i].first_col), floats(sums[i], 0),
                        lm_element(norm->input, r, sides[i].first_col), floats(norm->inv_rms, r) + sides[i].first_span,
                        sides[i].weight, sides[i].spans);
        }
#pragma omp for nowait
        for (int part = 0; part < cpu->threads; part++)
            for (int i = 0; i < 2; i++) {
                lm_interval cols = lm_part(d_weights[i].cols, part, cpu->threads);
                for (int64_t row = 0; row < partials[i].rows; row++)
                    cpu->row[LM_F32]->accumulate(floats(d_weights[i], 0) + cols.first,
                                                 floats(partials[i], row) + cols.first, cols.count);
            }
    }
}

void lm_cpu_install_qk_norm(lm_device *device) {
    device->qk_norm = qk_norm;
    device->qk_norm_backward = qk_norm_backward;
}
