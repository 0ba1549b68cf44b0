/* Operations on tensors of any shape. */
#include "kernels/cpu/reference/reference.h"

static void fill(lm_device *device, lm_tensor x, double value) {
    (void)device;
    FOR_EACH(r, c, x)
        set(x, r, c, value);
}

static void fill_normal(lm_device *device, lm_tensor x, uint64_t key, float std) {
    (void)device;
    FOR_EACH(r, c, x) {
        float pair[2];
        lm_normal_pair(pair, key, (r * x.cols + c) / 2);
        set(x, r, c, std * pair[(r * x.cols + c) % 2]);
    }
}

static void fill_uniform(lm_device *device, lm_tensor x, uint64_t key, float low, float high) {
    (void)device;
    FOR_EACH(r, c, x)
        set(x, r, c, low + ((double)high - low) * lm_uniform(key, r * x.cols + c));
}

static void round_at_random(lm_device *device, lm_tensor y, lm_tensor x, uint64_t key, int64_t first) {
    (void)device;
    FOR_EACH(r, c, x) {
        int64_t draw = first + r * x.cols + c;
        *(uint16_t *)lm_element(y, r, c) =
            (uint16_t)lm_round_at_random(lm_f32_bits(floats(x, r)[c]), lm_rounding_key(key, draw), (uint32_t)draw);
    }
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

static void compute(lm_device *device, const lm_formula *f) {
    (void)device;
    float values[LM_FORMULA_REGISTERS + LM_FORMULA_CONSTANTS] = {0};
    memcpy(values + LM_FORMULA_REGISTERS, f->constants, sizeof f->constants);
    FOR_EACH(r, c, *f)
        for (const lm_instruction *i = f->instructions; i < f->instructions + f->instruction_count; i++) {
            lm_tensor t = f->tensors[i->tensor];
            double inputs[] = {values[i->inputs[0]], values[i->inputs[1]], values[i->inputs[2]]};
            if (i->operation == LM_OP_STORE)
                set(t, r, c, inputs[0]);
            else if (i->operation == LM_OP_LOAD)
                values[i->result] = (float)get(t, t.rows == 1 ? 0 : r, t.cols == 1 ? 0 : c);
            else
                values[i->result] = (float)lm_operation_value(i->operation, inputs);
        }
}

static void summarize(lm_device *device, lm_tensor out, lm_tensor x, lm_summary summary) {
    (void)device;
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

static void gather(lm_device *device, lm_tensor values, lm_tensor dense, lm_tensor at, float beta) {
    (void)device;
    for (int64_t i = 0; i < at.cols; i++) {
        int64_t place = indices(at)[i];
        double found = place < 0 ? 0 : get(dense, place / dense.cols, place % dense.cols);
        set(values, 0, i, (beta == 0 ? 0 : beta * get(values, 0, i)) + found);
    }
}

static void scatter_add(lm_device *device, lm_tensor dense, lm_tensor values, lm_tensor at, float alpha) {
    (void)device;
    for (int64_t i = 0; i < at.cols; i++) {
        int64_t place = indices(at)[i];
        if (place >= 0) add(dense, place / dense.cols, place % dense.cols, alpha * get(values, 0, i));
    }
}

void lm_reference_install_algebra(lm_device *device) {
    device->fill = fill;
    device->fill_normal = fill_normal;
    device->fill_uniform = fill_uniform;
    device->round_at_random = round_at_random;
    device->add_sums = add_sums;
    device->matmul = matmul;
    device->compute = compute;
    device->summarize = summarize;
    device->gather = gather;
    device->scatter_add = scatter_add;
}
