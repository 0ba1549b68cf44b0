/* These operations take whole tensors of any shape, even one long row: fills, reductions, formulas, gather, scatter-add
 * and Adam. */
#include "kernels/cpu/internal.h"

#include "kernels/single_jobs.h"

enum { SUM_PARTS = 256, STRIP_COLS = 2048, ELEMENTS_WORTH_THREADS = 1 << 14 };

typedef struct {
    lm_interval rows, cols;
} area;

/* This returns part `index` of a shape: some rows, or some columns where the rows are too few. */
static area area_of(int64_t rows, int64_t cols, int index, int parts) {
    if (rows >= cols || rows >= 16 * (int64_t)parts) return (area){lm_part(rows, index, parts), {0, cols}};
    return (area){{0, rows}, lm_part(cols, index, parts)};
}

static lm_tensor part_of(lm_tensor x, int index, int parts) {
    area part = area_of(x.rows, x.cols, index, parts);
    return block_of(x, part.rows, part.cols);
}

static int threads_for(const lm_cpu *cpu, lm_tensor x) {
    return x.rows * x.cols < ELEMENTS_WORTH_THREADS ? 1 : cpu->threads;
}

/* This converts the value once for each row, and then keeps doubling the filled part. */
static void set_to_value(lm_tensor x, double value) {
    for (int64_t r = 0; r < x.rows && x.cols > 0; r++) {
        lm_host_set(row_of(x, r), x.dtype, 0, value);
        for (int64_t done = 1; done < x.cols; done *= 2)
            memcpy(lm_element(x, r, done), row_of(x, r),
                   (size_t)(lm_min(done, x.cols - done) * lm_dtype_bytes(x.dtype)));
    }
}

static void fill_constant(const lm_cpu *cpu, lm_tensor x, double value) {
    int threads = threads_for(cpu, x);
#pragma omp parallel for num_threads(threads)
    for (int index = 0; index < threads; index++) {
        lm_tensor part = part_of(x, index, threads);
        if (value == 0)
            set_to_zero(part);
        else
            set_to_value(part, value);
    }
}

static void fill_normal(const lm_cpu *cpu, lm_tensor x, uint64_t key, float std) {
#pragma omp parallel for num_threads(threads_for(cpu, x))
    for (int64_t r = 0; r < x.rows; r++) {
        float pair[2];
        for (int64_t c = 0, draw = r * x.cols; c < x.cols; c++, draw++) {
            if (c == 0 || draw % 2 == 0) lm_normal_pair(pair, key, draw / 2);
            lm_host_set(x.data, x.dtype, r * x.stride + c, std * pair[draw % 2]);
        }
    }
}

static void fill_uniform(const lm_cpu *cpu, lm_tensor x, uint64_t key, double offset, double scale) {
    int threads = threads_for(cpu, x);
#pragma omp parallel for num_threads(threads)
    for (int index = 0; index < threads; index++) {
        area part = area_of(x.rows, x.cols, index, threads);
        for (int64_t r = part.rows.first, c = part.cols.first; r < part.rows.first + part.rows.count; r++)
            kernels_for(cpu, x)->fill_uniform(lm_element(x, r, c), key, r * x.cols + c, offset, scale, part.cols.count);
    }
}

static void multi_fill(lm_device *device, const lm_fill_job *jobs, int64_t count) {
    for (const lm_fill_job *job = jobs; job < jobs + count; job++)
        if (job->kind == LM_FILL_CONSTANT)
            fill_constant(device->state, job->x, job->offset);
        else if (job->kind == LM_FILL_NORMAL)
            fill_normal(device->state, job->x, job->key, (float)job->scale);
        else
            fill_uniform(device->state, job->x, job->key, job->offset, job->scale);
}

/* A plain copy is one load and one store of the whole shape, which keep the type or widen it to fp32. */
static bool is_plain_copy(const lm_formula *f) {
    const lm_instruction *load = f->instructions, *store = load + 1;
    if (f->instruction_count != 2 || load->operation != LM_OP_LOAD || store->inputs[0] != load->result) return false;
    lm_tensor from = f->tensors[load->tensor], to = f->tensors[store->tensor];
    return from.rows == f->rows && from.cols == f->cols && (to.dtype == from.dtype || to.dtype == LM_F32);
}

static void copy_area(const lm_cpu *cpu, const lm_formula *f, area part) {
    lm_tensor from = block_of(f->tensors[f->instructions[0].tensor], part.rows, part.cols);
    lm_tensor to = block_of(f->tensors[f->instructions[1].tensor], part.rows, part.cols);
    if (to.dtype != from.dtype)
        kernels_for(cpu, from)->widen(to, from);
    else if (to.data != from.data)
        for (int64_t r = 0; r < to.rows; r++)
            memcpy(row_of(to, r), row_of(from, r), (size_t)(to.cols * lm_dtype_bytes(to.dtype)));
}

static void run_formula(const lm_cpu *cpu, const lm_formula *f) {
    int threads = threads_for(cpu, (lm_tensor){.rows = f->rows, .cols = f->cols});
#pragma omp parallel for num_threads(threads)
    for (int index = 0; index < threads; index++) {
        area part = area_of(f->rows, f->cols, index, threads);
        if (is_plain_copy(f))
            copy_area(cpu, f, part);
        else
            cpu->row[LM_F32]->compute(f, part.rows, part.cols);
    }
    lm_comm_progress();
}

static void compute(lm_device *device, const lm_formula *formulas, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        run_formula(device->state, &formulas[i]);
}

static double joined(lm_summary summary, double a, double b) {
    return summary == LM_LARGEST_MAGNITUDE ? fmax(a, b) : a + b;
}

/* A norm is left as its square. The parts do not depend on the thread count, so neither does the result. */
static double total_of(const lm_cpu *cpu, lm_tensor x, lm_summary summary) {
    int parts = x.rows * x.cols < ELEMENTS_WORTH_THREADS ? 1 : SUM_PARTS;
    double totals[SUM_PARTS], total = 0;
#pragma omp parallel for num_threads(threads_for(cpu, x))
    for (int index = 0; index < parts; index++) {
        lm_tensor part = part_of(x, index, parts);
        double own = 0;
        for (int64_t r = 0; r < part.rows && part.cols > 0; r++)
            own = joined(summary, own, kernels_for(cpu, x)->summarize(row_of(part, r), summary, part.cols));
        totals[index] = own;
    }
    for (int index = 0; index < parts; index++)
        total = joined(summary, total, totals[index]);
    return total;
}

static void add_sums(lm_device *device, const lm_sum_job *jobs, int64_t count) {
    for (const lm_sum_job *job = jobs; job < jobs + count; job++) {
        assert(job->total.dtype == LM_F64);
        *(double *)job->total.data += total_of(device->state, job->x, job->squares ? LM_NORM : LM_SUM);
    }
}

static float finished(lm_summary summary, double total) {
    return (float)(summary == LM_NORM ? sqrt(total) : total);
}

static void summarize_columns(const lm_cpu *cpu, float *out, lm_tensor x, lm_summary summary) {
    int threads = threads_for(cpu, x);
    int64_t strips = threads * lm_ceil_div(x.cols, (int64_t)threads * STRIP_COLS);
    int64_t width = lm_aligned(lm_ceil_div(x.cols, strips));
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < x.cols; first += width) {
        double totals[STRIP_COLS];
        lm_tensor strip = lm_cols(x, first, lm_min(width, x.cols - first));
        kernels_for(cpu, x)->summarize_columns(totals, strip, summary);
        for (int64_t c = 0; c < strip.cols; c++)
            out[first + c] = finished(summary, totals[c]);
    }
}

static void summarize(const lm_cpu *cpu, lm_tensor out, lm_tensor x, lm_summary summary) {
    assert(out.rows == 1 ? out.cols == 1 || out.cols == x.cols : out.rows == x.rows && out.cols == 1);
    if (out.cols > 1) {
        summarize_columns(cpu, floats(out, 0), x, summary);
    } else if (out.rows == 1) {
        *floats(out, 0) = finished(summary, total_of(cpu, x, summary));
    } else {
#pragma omp parallel for num_threads(threads_for(cpu, x))
        for (int64_t r = 0; r < x.rows; r++)
            *floats(out, r) = finished(summary, kernels_for(cpu, x)->summarize(row_of(x, r), summary, x.cols));
    }
}

static void multi_summarize(lm_device *device, const lm_summary_job *jobs, int64_t count) {
    for (const lm_summary_job *job = jobs; job < jobs + count; job++)
        summarize(device->state, job->out, job->x, job->summary);
}

static float *entry_at(lm_tensor dense, int32_t index) {
    if (dense.stride == dense.cols || index < dense.cols) return floats(dense, 0) + index;
    return floats(dense, index / (int32_t)dense.cols) + index % (int32_t)dense.cols;
}

static inline void move_entry(const lm_sparse_job *job, bool gathers, float *value, int32_t index) {
    if (gathers) {
        float found = index < 0 ? 0 : *entry_at(job->dense, index);
        *value = job->factor == 0 ? found : (float)((double)job->factor * *value + found);
    } else if (index >= 0) {
        float *found = entry_at(job->dense, index);
        *found = (float)((double)job->factor * *value + *found);
    }
}

static inline void move_entries(const lm_device *device, const lm_sparse_job job, bool gathers) {
    const int32_t *at = indices(job.indices);
    float *values = floats(job.values, 0);
    if (!job.is_bit_mask) {
#pragma omp parallel for num_threads(threads_for(device->state, job.values))
        for (int64_t i = 0; i < job.indices.cols; i++)
            move_entry(&job, gathers, values + i, at[i]);
        return;
    }
#pragma omp parallel for num_threads(threads_for(device->state, job.values))
    for (int64_t word = 0; word < job.indices.cols; word += 2) {
        float *value = values + at[word + 1];
        for (uint32_t bits = (uint32_t)at[word]; bits != 0; bits &= bits - 1)
            move_entry(&job, gathers, value++, (int32_t)(word / 2 * LM_MASK_BITS) + __builtin_ctz(bits));
    }
}

static void gather(lm_device *device, const lm_sparse_job *jobs, int64_t count) {
    for (int64_t k = 0; k < count; k++)
        move_entries(device, jobs[k], true);
}

static void scatter_add(lm_device *device, const lm_sparse_job *jobs, int64_t count) {
    for (int64_t k = 0; k < count; k++)
        move_entries(device, jobs[k], false);
}

static const lm_row_kernels *adam_kernels(const lm_cpu *cpu, const lm_adam_job *job) {
    assert(job->gradient.dtype == LM_F32 || job->gradient.dtype == LM_BF16);
    assert(job->weight.dtype == (job->weight_rounding.stochastic ? LM_BF16 : LM_F32));
    return cpu->row[job->rounded.data ? job->rounded.dtype : LM_F32];
}

static void adam(lm_device *device, const lm_adam_job *jobs, int64_t count) {
    const lm_cpu *cpu = device->state;
    for (const lm_adam_job *job = jobs; job < jobs + count; job++) {
        int threads = threads_for(cpu, job->weight);
#pragma omp parallel for num_threads(threads)
        for (int index = 0; index < threads; index++) {
            area part = area_of(job->weight.rows, job->weight.cols, index, threads);
            adam_kernels(cpu, job)->adam(job, part.rows, part.cols);
        }
    }
    lm_comm_progress();
}

static lm_coding coding_of(bool is_signed) {
    lm_coding coding = {is_signed, .curve = lm_code_curve_of(is_signed)};
    lm_codebook(coding.values, is_signed);
    return coding;
}

static void adam_8bit(lm_device *device, const lm_adam_8bit_job *jobs, int64_t count) {
    const lm_cpu *cpu = device->state;
    const lm_coding m = coding_of(true), v = coding_of(false);
    for (const lm_adam_8bit_job *job = jobs; job < jobs + count; job++) {
        lm_tensor weight = job->adam.weight;
        assert(job->block <= LM_LARGEST_CODE_BLOCK);
#pragma omp parallel for num_threads(threads_for(cpu, weight))
        for (int64_t block = 0; block < lm_ceil_div(weight.rows * weight.cols, job->block); block++)
            adam_kernels(cpu, &job->adam)->adam_8bit(job, block, &m, &v);
    }
}

void lm_cpu_install_tensor_ops(lm_device *device) {
    device->multi_fill = multi_fill;
    device->add_sums = add_sums;
    device->compute = compute;
    device->multi_summarize = multi_summarize;
    device->gather = gather;
    device->scatter_add = scatter_add;
    device->adam = adam;
    device->adam_8bit = adam_8bit;
    lm_install_single_jobs(device);
}
