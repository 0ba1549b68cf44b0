/* This file divides the model's row-wise operations among threads: the embedding, dropout, the norms, RoPE, SwiGLU and
 * cross-entropy. The order of a sum down the rows never depends on the thread count. */
#include "kernels/cpu/internal.h"

#include "kernels/single_jobs.h"

static void embed(lm_device *device, lm_tensor y, lm_tensor table, lm_tensor tokens) {
    const lm_cpu *cpu = device->state;
#pragma omp parallel for num_threads(cpu->threads) if (y.rows > 1)
    for (int64_t r = 0; r < y.rows; r++) {
        lm_tensor entry = lm_rows(table, indices(tokens)[r], 1);
        if (y.dtype == table.dtype)
            memcpy(row_of(y, r), entry.data, (size_t)(y.cols * lm_dtype_bytes(y.dtype)));
        else
            kernels_for(cpu, table)->widen(lm_rows(y, r, 1), entry);
    }
}

static void embed_backward(lm_device *device, lm_tensor d_table, lm_tensor d_y, lm_tensor tokens) {
    const lm_cpu *cpu = device->state;
#pragma omp parallel for num_threads(cpu->threads)
    for (int part = 0; part < cpu->threads; part++) {
        lm_interval cols = lm_part(d_y.cols, part, cpu->threads);
        for (int64_t r = 0; r < d_y.rows; r++) {
            float *sum = floats(d_table, indices(tokens)[r]) + cols.first;
            kernels_for(cpu, d_y)->accumulate(sum, lm_element(d_y, r, cols.first), cols.count);
        }
    }
}

static void dropout(lm_device *device, lm_tensor y, lm_tensor x, const lm_dropout *d, bool add) {
    assert(y.dtype == x.dtype);
    const lm_cpu *cpu = device->state;
#pragma omp parallel for num_threads(cpu->threads) if (y.rows > 1)
    for (int64_t r = 0; r < y.rows; r++)
        kernels_for(cpu, y)->dropout(row_of(y, r), row_of(x, r), d->rate, dropout_row_key(d, r), 0, add, y.cols);
}

static void rmsnorm(lm_device *device, const lm_rmsnorm_args *norm) {
    const lm_cpu *cpu = device->state;
    lm_tensor s = norm->branch.data ? norm->sum : norm->x;
    lm_tensor weight = s.dtype == LM_F32
                           ? widened(cpu, &(lm_scratch_arena){cpu->scratch->sums, LM_SUM_FLOATS}, norm->weight)
                           : norm->weight;
    assert(norm->y.dtype == s.dtype && weight.dtype == s.dtype);
    assert(!norm->branch.data || (norm->x.dtype == s.dtype && norm->branch.dtype == s.dtype));
    const lm_row_kernels *row = kernels_for(cpu, s);
#pragma omp parallel for num_threads(cpu->threads) if (s.rows > 1)
    for (int64_t r = 0; r < s.rows; r++) {
        if (norm->branch.data) row->add(row_of(s, r), row_of(norm->x, r), row_of(norm->branch, r), s.cols);
        floats(norm->inv_rms, 0)[r] = row->rmsnorm(row_of(norm->y, r), row_of(s, r), weight.data, norm->eps, s.cols);
    }
}

static void rmsnorm_backward(lm_device *device, const lm_rmsnorm_backward_args *norm) {
    const lm_cpu *cpu = device->state;
    lm_tensor d_s = norm->d_s, d_weight = norm->d_weight, d_y = norm->d_y, s = norm->s, weight = norm->weight;
    assert(d_s.dtype == s.dtype && d_y.dtype == s.dtype && weight.dtype == s.dtype);
    const lm_row_kernels *row = kernels_for(cpu, s);
    const float *scales = floats(norm->inv_rms, 0);
    if (!norm->adds_to_d_weight) set_to_zero(d_weight);
#pragma omp parallel num_threads(cpu->threads)
    {
#pragma omp for nowait
        for (int64_t r = 0; r < s.rows; r++)
            row->rmsnorm_backward(row_of(d_s, r), row_of(d_y, r), row_of(s, r), row_of(weight, 0), scales[r],
                                  norm->adds_to_d_s, s.cols);
#pragma omp for nowait
        for (int part = 0; part < cpu->threads; part++) {
            lm_interval cols = lm_part(s.cols, part, cpu->threads);
            row->rmsnorm_weight_gradient(floats(d_weight, 0) + cols.first, lm_cols(d_y, cols.first, cols.count),
                                         lm_cols(s, cols.first, cols.count), scales);
        }
    }
}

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

static void rope(lm_device *device, lm_tensor x, lm_tensor cos_sin, lm_tensor positions, bool inverse) {
    const lm_cpu *cpu = device->state;
#pragma omp parallel for num_threads(cpu->threads) if (x.rows > 1)
    for (int64_t r = 0; r < x.rows; r++)
        kernels_for(cpu, x)->rope(row_of(x, r), floats(cos_sin, indices(positions)[r]), inverse ? -1 : 1, cos_sin.cols,
                                  x.cols);
}

static void swiglu(lm_device *device, lm_tensor y, lm_tensor gate_up) {
    assert(y.dtype == gate_up.dtype);
    const lm_cpu *cpu = device->state;
#pragma omp parallel for num_threads(cpu->threads) if (y.rows > 1)
    for (int64_t r = 0; r < y.rows; r++)
        kernels_for(cpu, y)->swiglu(row_of(y, r), row_of(gate_up, r), y.cols);
}

static void swiglu_backward(lm_device *device, lm_tensor d_gate_up, lm_tensor d_y, lm_tensor gate_up) {
    assert(d_gate_up.dtype == d_y.dtype && gate_up.dtype == d_y.dtype);
    const lm_cpu *cpu = device->state;
#pragma omp parallel for num_threads(cpu->threads) if (d_y.rows > 1)
    for (int64_t r = 0; r < d_y.rows; r++)
        kernels_for(cpu, d_y)->swiglu_backward(row_of(d_gate_up, r), row_of(d_y, r), row_of(gate_up, r), d_y.cols);
}

static void cross_entropy(lm_device *device, lm_tensor losses, lm_tensor logits, lm_tensor targets, int64_t classes,
                          float gradient_scale, float z_loss) {
    const lm_cpu *cpu = device->state;
#pragma omp parallel for num_threads(cpu->threads) if (logits.rows > 1)
    for (int64_t r = 0; r < logits.rows; r++) {
        int32_t target = indices(targets)[r];
        int64_t scored = target == LM_NO_TARGET ? 0 : classes;
        floats(losses, 0)[r] =
            scored > 0
                ? kernels_for(cpu, logits)->cross_entropy(row_of(logits, r), target, gradient_scale, z_loss, scored)
                : 0;
        if (gradient_scale != 0) set_to_zero(lm_cols(lm_rows(logits, r, 1), scored, logits.cols - scored));
    }
}

void lm_cpu_install_model_ops(lm_device *device) {
    device->embed = embed;
    device->embed_backward = embed_backward;
    device->dropout = dropout;
    device->multi_dropout = lm_dropout_one_by_one;
    device->rmsnorm = rmsnorm;
    device->rmsnorm_backward = rmsnorm_backward;
    device->qk_norm = qk_norm;
    device->qk_norm_backward = qk_norm_backward;
    device->rope = rope;
    device->swiglu = swiglu;
    device->swiglu_backward = swiglu_backward;
    device->cross_entropy = cross_entropy;
}
