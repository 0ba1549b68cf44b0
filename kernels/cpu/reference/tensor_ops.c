/* These loops specify matmul, fills, reductions, formulas, gather and scatter-add. lm_reference_open is here too. */
#include "kernels/cpu/reference/reference.h"

#include "kernels/single_jobs.h"

static double filling(const lm_fill_job *job, int64_t draw) {
    if (job->kind == LM_FILL_CONSTANT) return job->offset;
    if (job->kind == LM_FILL_UNIFORM) return job->offset + job->scale * lm_uniform(job->key, draw);
    float pair[2];
    lm_normal_pair(pair, job->key, draw / 2);
    return (float)job->scale * pair[draw % 2];
}

static void multi_fill(lm_device *device, const lm_fill_job *jobs, int64_t count) {
    (void)device;
    for (const lm_fill_job *job = jobs; job < jobs + count; job++)
        FOR_EACH(r, c, job->x)
            set(job->x, r, c, filling(job, r * job->x.cols + c));
}

static void add_sums(lm_device *device, const lm_sum_job *jobs, int64_t count) {
    (void)device;
    for (const lm_sum_job *job = jobs; job < jobs + count; job++) {
        FOR_EACH(r, c, job->x)
            add(job->total, 0, 0, get(job->x, r, c) * (job->squares ? get(job->x, r, c) : 1));
    }
}

static void matmul(lm_device *device, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    (void)device;
    FOR_EACH(i, j, c) {
        double sum = 0;
        for (int64_t k = 0; k < (product.transpose_a ? a.rows : a.cols); k++)
            sum += (product.transpose_a ? get(a, k, i) : get(a, i, k)) *
                   (product.transpose_b ? get(b, j, k) : get(b, k, j));
        set(c, i, j, product.alpha * sum + (product.beta == 0 ? 0 : product.beta * get(c, i, j)));
    }
}

static void run_formula(const lm_formula *f) {
    float values[LM_FORMULA_REGISTERS + LM_FORMULA_CONSTANTS] = {0};
    memcpy(values + LM_FORMULA_REGISTERS, f->constants, sizeof f->constants);
    FOR_EACH(r, c, *f)
        for (const lm_instruction *i = f->instructions; i < f->instructions + f->instruction_count; i++) {
            lm_tensor t = f->tensors[i->tensor];
            double inputs[] = {values[i->inputs[0]], values[i->inputs[1]], values[i->inputs[2]]};
            if (i->operation == LM_OP_STORE)
                set_rounded(t, f->roundings[i->tensor], r, c, inputs[0]);
            else if (i->operation == LM_OP_LOAD)
                values[i->result] = (float)get(t, t.rows == 1 ? 0 : r, t.cols == 1 ? 0 : c);
            else
                values[i->result] = (float)lm_operation_value(i->operation, inputs);
        }
}

static void compute(lm_device *device, const lm_formula *formulas, int64_t count) {
    (void)device;
    for (int64_t i = 0; i < count; i++)
        run_formula(&formulas[i]);
}

static void summarize(lm_tensor out, lm_tensor x, lm_summary summary) {
    FOR_EACH(i, j, out) {
        lm_tensor part = out.rows > 1 ? lm_rows(x, i, 1) : out.cols > 1 ? lm_cols(x, j, 1) : x;
        double sum = 0, squares = 0, largest = 0;
        FOR_EACH(r, c, part) {
            sum += get(part, r, c);
            squares += get(part, r, c) * get(part, r, c);
            largest = fmax(largest, fabs(get(part, r, c)));
        }
        set(out, i, j, summary == LM_SUM ? sum : summary == LM_NORM ? sqrt(squares) : largest);
    }
}

static void multi_summarize(lm_device *device, const lm_summary_job *jobs, int64_t count) {
    (void)device;
    for (const lm_summary_job *job = jobs; job < jobs + count; job++)
        summarize(job->out, job->x, job->summary);
}

/* A list has a step for each value, and a bit mask has one for each entry of the dense matrix. */
static int64_t sparse_steps(const lm_sparse_job *job) {
    return job->is_bit_mask ? job->dense.rows * job->dense.cols : job->indices.cols;
}

static bool is_left_out(const lm_sparse_job *job, int64_t step) {
    return job->is_bit_mask && !((uint32_t)indices(job->indices)[step / LM_MASK_BITS * 2] >> step % LM_MASK_BITS & 1);
}

static void gather(lm_device *device, const lm_sparse_job *jobs, int64_t count) {
    (void)device;
    for (const lm_sparse_job *job = jobs; job < jobs + count; job++)
        for (int64_t step = 0, i = 0; step < sparse_steps(job); step++) {
            if (is_left_out(job, step)) continue;
            int64_t index = job->is_bit_mask ? step : indices(job->indices)[i], cols = job->dense.cols;
            double found = index < 0 ? 0 : get(job->dense, index / cols, index % cols);
            set(job->values, 0, i, (job->factor == 0 ? 0 : job->factor * get(job->values, 0, i)) + found);
            i++;
        }
}

static void scatter_add(lm_device *device, const lm_sparse_job *jobs, int64_t count) {
    (void)device;
    for (const lm_sparse_job *job = jobs; job < jobs + count; job++)
        for (int64_t step = 0, i = 0; step < sparse_steps(job); step++) {
            if (is_left_out(job, step)) continue;
            int64_t index = job->is_bit_mask ? step : indices(job->indices)[i], cols = job->dense.cols;
            if (index >= 0) add(job->dense, index / cols, index % cols, job->factor * get(job->values, 0, i));
            i++;
        }
}

void lm_reference_open(lm_device *device, const lm_comm *comm) {
    *device = (lm_device){.description = "reference loops", .comm = comm};
    lm_cpu_install_memory(device);
    lm_reference_install_linalg(device);
    lm_reference_install_model_ops(device);
    lm_reference_install_adam(device);
    device->multi_fill = multi_fill;
    device->add_sums = add_sums;
    device->matmul = matmul;
    device->batched_matmul = lm_matmul_one_by_one;
    device->compute = compute;
    device->multi_summarize = multi_summarize;
    device->gather = gather;
    device->scatter_add = scatter_add;
    lm_install_single_jobs(device);
}
