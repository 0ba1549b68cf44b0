/* Operations that give wrong results, break a rule of the GPU, or do needless work. */
#include <vector>

#include "kernels/codebook.h"
#include "kernels/cuda/launch.cuh"
#include "tests/emulator/faults/faults.h"

constexpr int FAULTY_HEAD_DIM = 12;

template <class T> static __global__ void scale_row_kernel(T *row, int64_t cols, float factor) {
    for (int64_t col = threadIdx.x; col < cols; col += blockDim.x)
        row[col] = (T)((float)row[col] * factor);
}

/* Makes one row of x a tenth too large. */
static void spoil_row(lm_device *device, lm_tensor x, int64_t row) {
    with_compute_type(x.dtype, [&](auto zero) {
        using T = decltype(zero);
        launch(device, "a fault", scale_row_kernel<T>, {1, WARP}, vector_of<T>(lm_rows(x, row, 1)), x.cols, 1.1f);
    });
}

static fault attention_at_one_head_size("attention_at_head_size_12", [](lm_device *table) {
    table->attention = [](lm_device *device, const lm_attention_args *a) {
        real.attention(device, a);
        if (a->head_dim == FAULTY_HEAD_DIM) spoil_row(device, a->out, 0);
    };
});

static fault one_nan("rope_gives_one_nan", [](lm_device *table) {
    table->rope = [](lm_device *device, lm_tensor x, lm_tensor cos_sin, lm_tensor positions, bool inverse) {
        real.rope(device, x, cos_sin, positions, inverse);
        real.fill(device, lm_cols(lm_rows(x, 0, 1), 0, 1), NAN);
    };
});

static fault one_qk_weight("qk_norm_gives_keys_the_query_weight", [](lm_device *table) {
    table->qk_norm = [](lm_device *device, const lm_qk_norm_args *norm) {
        lm_qk_norm_args changed = *norm;
        changed.k_weight = lm_cols(norm->q_weight, 0, norm->k_weight.cols);
        real.qk_norm(device, &changed);
    };
});

static fault attention_without_rope("attention_backward_without_rope", [](lm_device *table) {
    table->attention_backward = [](lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a) {
        real.attention_backward(device, d_qkv, d_out, a);
        if (!a->cos_sin.data) spoil_row(device, d_qkv, 0);
    };
});

static fault attention_at_one_grouping("attention_backward_in_groups_of_3", [](lm_device *table) {
    table->attention_backward = [](lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a) {
        real.attention_backward(device, d_qkv, d_out, a);
        if (a->heads == 3 * a->kv_heads) spoil_row(device, d_qkv, 0);
    };
});

template <int LENGTH> static void attention_from_length(lm_device *device, const lm_attention_args *a) {
    real.attention(device, a);
    if (a->max_seqlen >= LENGTH) spoil_row(device, a->out, 0);
}

static fault second_tile("attention_from_length_129", [](lm_device *t) { t->attention = attention_from_length<129>; });
static fault long_kernel("attention_from_length_512", [](lm_device *t) { t->attention = attention_from_length<512>; });

static fault without_z_loss("cross_entropy_ignores_z_loss", [](lm_device *table) {
    table->cross_entropy = [](lm_device *device, lm_tensor losses, lm_tensor logits, lm_tensor targets, int64_t classes,
                              float gradient_scale, float) {
        real.cross_entropy(device, losses, logits, targets, classes, gradient_scale, 0);
    };
});

static fault attention_without_dropout("attention_ignores_dropout", [](lm_device *table) {
    table->attention = [](lm_device *device, const lm_attention_args *a) {
        lm_attention_args changed = *a;
        changed.dropout.rate = 0;
        real.attention(device, &changed);
    };
});

/* The result is too large by one part in `PARTS`. */
template <lm_dtype DTYPE, int PARTS>
static void inexact_matmul(lm_device *device, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    if (a.dtype == DTYPE) product.alpha *= 1 + 1.0f / PARTS;
    real.matmul(device, c, a, b, product);
}

static fault fp16_matmul("matmul_in_float16", [](lm_device *t) { t->matmul = inexact_matmul<LM_F16, 256>; });
static fault fp32_matmul("matmul_in_float32", [](lm_device *t) { t->matmul = inexact_matmul<LM_F32, 16384>; });

static fault leading_dimension("matmul_takes_the_width_for_the_stride", [](lm_device *table) {
    table->matmul = [](lm_device *device, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
        a.stride = a.cols;
        real.matmul(device, c, a, b, product);
    };
});

/* Runs a multi-tensor operation on a copy of its list, in which `change` has altered each job. */
template <class Job, class Change>
static void run_changed(void (*operation)(lm_device *, const Job *, int64_t), lm_device *device, const Job *jobs,
                        int64_t count, Change change) {
    std::vector<Job> changed(jobs, jobs + count);
    for (Job &job : changed)
        change(job);
    operation(device, changed.data(), count);
}

static fault adam_without_decay("adam_ignores_weight_decay", [](lm_device *table) {
    table->adam = [](lm_device *device, const lm_adam_job *jobs, int64_t count) {
        run_changed(real.adam, device, jobs, count, [](lm_adam_job &job) { job.decay = 1; });
    };
});

static fault adam_other_draws("adam_rounds_with_other_draws", [](lm_device *table) {
    table->adam = [](lm_device *device, const lm_adam_job *jobs, int64_t count) {
        run_changed(real.adam, device, jobs, count, [](lm_adam_job &job) { job.weight_rounding.key++; });
    };
});

static fault adam_8bit_other_draws("adam_8bit_rounds_with_other_draws", [](lm_device *table) {
    table->adam_8bit = [](lm_device *device, const lm_adam_8bit_job *jobs, int64_t count) {
        run_changed(real.adam_8bit, device, jobs, count, [](lm_adam_8bit_job &job) { job.adam.weight_rounding.key++; });
    };
});

static fault codes_other_draws("adam_8bit_codes_take_other_draws", [](lm_device *table) {
    table->adam_8bit = [](lm_device *device, const lm_adam_8bit_job *jobs, int64_t count) {
        run_changed(real.adam_8bit, device, jobs, count, [](lm_adam_8bit_job &job) { job.adam.v_rounding.key++; });
    };
});

static fault formula_to_nearest("compute_rounds_to_nearest", [](lm_device *table) {
    table->compute = [](lm_device *device, const lm_formula *jobs, int64_t count) {
        run_changed(real.compute, device, jobs, count, [](lm_formula &job) { job.roundings[0] = {}; });
    };
});

static __global__ void raise_code_kernel(matrix<uint8_t> codes, int64_t cols, int code) {
    for (int64_t col = threadIdx.x; col < cols; col += blockDim.x)
        if (codes[blockIdx.x][col] == code) codes[blockIdx.x][col]++;
}

/* The negative code that is nearest to zero becomes zero. */
static fault lost_sign("adam_8bit_loses_a_sign", [](lm_device *table) {
    table->adam_8bit = [](lm_device *device, const lm_adam_8bit_job *jobs, int64_t count) {
        real.adam_8bit(device, jobs, count);
        lm_tensor m = jobs[0].adam.m;
        launch(device, "a fault", raise_code_kernel, {grid_size(m.rows), WARP}, matrix_of<uint8_t>(m), m.cols,
               lm_zero_code(true) - 1);
    };
});

static fault short_reduction("summarize_loses_a_row", [](lm_device *table) {
    table->multi_summarize = [](lm_device *device, const lm_summary_job *jobs, int64_t count) {
        run_changed(real.multi_summarize, device, jobs, count, [](lm_summary_job &job) {
            if (job.out.rows == 1 && job.x.rows > 1) job.x.rows--;
        });
    };
});

static fault long_fill("fill_writes_a_row_too_many", [](lm_device *table) {
    table->multi_fill = [](lm_device *device, const lm_fill_job *jobs, int64_t count) {
        run_changed(real.multi_fill, device, jobs, count, [](lm_fill_job &job) { job.x.rows++; });
    };
});

/* Without its fault, each of these two kernels would leave x as it is. */
template <class T> static __global__ void narrow_index_kernel(matrix<T> x) {
    x[blockIdx.x][0] = x.data[(int32_t)(blockIdx.x * x.stride)];
}

template <class T> static __global__ void no_barrier_kernel(matrix<T> x) {
    __shared__ float staged[2 * WARP];
    staged[threadIdx.x] = 1;
    float other = staged[(threadIdx.x + WARP) % (2 * WARP)];
    if (threadIdx.x == 0) x[blockIdx.x][0] = (T)((float)x[blockIdx.x][0] * other);
}

template <void (*KERNEL)(matrix<__nv_bfloat16>), int THREADS>
static void swiglu_and_then(lm_device *device, lm_tensor y, lm_tensor gate_up) {
    real.swiglu(device, y, gate_up);
    launch(device, "a fault", KERNEL, {grid_size(y.rows), THREADS}, matrix_of<__nv_bfloat16>(y));
}

static fault narrow_index("swiglu_has_a_32_bit_index",
                          [](lm_device *t) { t->swiglu = swiglu_and_then<narrow_index_kernel, 1>; });
static fault no_barrier("swiglu_lacks_a_barrier",
                        [](lm_device *t) { t->swiglu = swiglu_and_then<no_barrier_kernel, 2 * WARP>; });

/* These two are right, but wasteful: the first in launches alone, and the second in bytes. */
static fault many_launches("swiglu_launches_for_each_row", [](lm_device *table) {
    table->swiglu = [](lm_device *device, lm_tensor y, lm_tensor gate_up) {
        for (int64_t row = 0; row < y.rows; row++)
            real.swiglu(device, lm_rows(y, row, 1), lm_rows(gate_up, row, 1));
    };
});

static fault many_passes("swiglu_backward_runs_3_times", [](lm_device *table) {
    table->swiglu_backward = [](lm_device *device, lm_tensor d_gate_up, lm_tensor d_y, lm_tensor gate_up) {
        for (int pass = 0; pass < 3; pass++)
            real.swiglu_backward(device, d_gate_up, d_y, gate_up);
    };
});

template <class... Arguments> static void do_nothing(lm_device *, Arguments...) {}

/* The fault no_OPERATION makes that slot of the table do nothing. */
#define NO(operation) fault("no_" #operation, [](lm_device *table) { table->operation = do_nothing; })

static fault missing_operations[] = {
    NO(multi_fill),
    NO(add_sums),
    NO(compute),
    NO(multi_summarize),
    NO(gather),
    NO(scatter_add),
    NO(matmul),
    NO(batched_matmul),
    NO(singular_vectors),
    NO(qr),
    NO(batched_qr),
    NO(dropout),
    NO(multi_dropout),
    NO(embed),
    NO(embed_backward),
    NO(rmsnorm),
    NO(rmsnorm_backward),
    NO(qk_norm),
    NO(qk_norm_backward),
    NO(rope),
    NO(attention),
    NO(attention_backward),
    NO(attention_decode),
    NO(swiglu),
    NO(swiglu_backward),
    NO(cross_entropy),
    NO(adam),
    NO(adam_8bit),
    NO(eigh),
};

template <auto OPERATION, class Job, class... Rest>
static void lose_last_job(lm_device *device, const Job *jobs, int64_t count, Rest... rest) {
    (real.*OPERATION)(device, jobs, count > 1 ? count - 1 : count, rest...);
}

/* The fault OPERATION_loses_a_job is right for one job, and leaves out the last of a longer list. */
#define LOSES_A_JOB(operation)                                                                                         \
    fault(#operation "_loses_a_job", [](lm_device *table) { table->operation = lose_last_job<&lm_device::operation>; })

static fault short_lists[] = {
    LOSES_A_JOB(multi_fill), LOSES_A_JOB(add_sums),    LOSES_A_JOB(compute),        LOSES_A_JOB(multi_summarize),
    LOSES_A_JOB(gather),     LOSES_A_JOB(scatter_add), LOSES_A_JOB(batched_matmul), LOSES_A_JOB(singular_vectors),
    LOSES_A_JOB(eigh),       LOSES_A_JOB(adam),        LOSES_A_JOB(adam_8bit),      LOSES_A_JOB(batched_qr),
};
