/* These cases cover cuBLASLt. */
#include <cublasLt.h>

#include "tests/emulator/cases/cases.h"

static void succeed(cublasStatus_t status) {
    expect(status == CUBLAS_STATUS_SUCCESS, cublasLtGetStatusName(status));
}

constexpr int M = 11, N = 9, K = 13, LD = 16, STORED = LD * LD;
constexpr uint64_t WORKSPACE_BYTES = 1024;

template <class T> constexpr cudaDataType type_of = CUDA_R_32F;
template <> constexpr cudaDataType type_of<__nv_bfloat16> = CUDA_R_16BF;
template <> constexpr cudaDataType type_of<__half> = CUDA_R_16F;

struct request {
    bool transpose_a, transpose_b;
    float beta;
    cublasComputeType_t compute = CUBLAS_COMPUTE_32F;
};

struct descriptors {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t a, b, c;

    descriptors(request r, cudaDataType in, cudaDataType out) {
        int32_t ops[2] = {r.transpose_a, r.transpose_b};
        succeed(cublasLtMatmulDescInit(&operation, has_fault("tf32_of_bf16") ? CUBLAS_COMPUTE_32F_FAST_TF32 : r.compute,
                                       has_fault("scale_type") ? in : CUDA_R_32F));
        succeed(cublasLtMatmulDescSetAttribute(&operation, CUBLASLT_MATMUL_DESC_TRANSA, &ops[0], sizeof(int32_t)));
        succeed(cublasLtMatmulDescSetAttribute(&operation, CUBLASLT_MATMUL_DESC_TRANSB, &ops[1], sizeof(int32_t)));
        succeed(cublasLtMatrixLayoutInit(&a, in, r.transpose_a ? K : M, r.transpose_a ? M : K,
                                         has_fault("leading_dimension") ? M - 1 : LD - has_fault("row_alignment")));
        succeed(cublasLtMatrixLayoutInit(&b, has_fault("mixed_inputs") ? CUDA_R_16F : in, r.transpose_b ? N : K,
                                         r.transpose_b ? K : N, has_fault("overrun") ? 2 * LD : LD));
        succeed(
            cublasLtMatrixLayoutInit(&c, has_fault("output_type") ? CUDA_R_16F : out, M, N + has_fault("shape"), LD));
    }

    cublasLtMatmulAlgo_t choose(cublasLtHandle_t handle) {
        cublasLtMatmulPreference_t preference;
        cublasLtMatmulHeuristicResult_t best;
        uint32_t schemes =
            has_fault("any_reduction") ? CUBLASLT_REDUCTION_SCHEME_MASK : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        uint32_t alignment = has_fault("alignment") ? 32 : 16;
        int found;
        succeed(cublasLtMatmulPreferenceCreate(&preference));
        succeed(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                     &WORKSPACE_BYTES, has_fault("attribute_size") ? 4 : 8));
        succeed(
            cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &schemes, 4));
        succeed(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &alignment,
                                                     4));
        succeed(cublasLtMatmulAlgoGetHeuristic(handle, &operation, &a, &b, &c, &c, preference, 1, &best, &found));
        if (!has_fault("leak")) succeed(cublasLtMatmulPreferenceDestroy(preference));
        return best.algo;
    }
};

/* c = 2 op(a) op(b) + beta c. A starts 16 bytes into its array. */
template <class In, class Out>
static std::vector<Out> multiply(request r, std::vector<In> a, const std::vector<In> &b, const std::vector<Out> &c) {
    constexpr int SHIFT = 16 / sizeof(In);
    stream s;
    a.insert(a.begin(), SHIFT, In());
    device_array<In> left(s, a), right(s, b);
    device_array<Out> result(s, c);
    device_array<char> workspace(s, std::vector<char>(WORKSPACE_BYTES + 16));
    cublasLtHandle_t handle;
    succeed(cublasLtCreate(&handle));
    descriptors d(r, type_of<In>, type_of<Out>);
    cublasLtMatmulAlgo_t algorithm = d.choose(handle);
    if (has_fault("other_problem")) d = descriptors({!r.transpose_a, r.transpose_b}, type_of<In>, type_of<Out>);
    float alpha = 2;
    const void *second = has_fault("host_pointer") ? b.data() : right.data;
    succeed(cublasLtMatmul(handle, &d.operation, &alpha, left.data + SHIFT, &d.a,
                           has_fault("in_place") ? result.data : second, &d.b, &r.beta, result.data, &d.c, result.data,
                           &d.c, &algorithm, workspace.data + (has_fault("workspace_alignment") ? 16 : 0),
                           WORKSPACE_BYTES - has_fault("workspace_size"), s.handle));
    succeed(cublasLtDestroy(handle));
    expect(workspace.read(s)[WORKSPACE_BYTES - 1] != 0, "the workspace is untouched");
    return result.read(s);
}

/* Sums of small integers are exact in fp32, and are rounded once. */
template <class In, class Out> static void check_matmul(request r) {
    auto a = tabulate<In>(STORED, [](int i) { return (float)(i * i % 37 - 18); });
    auto b = tabulate<In>(STORED, [](int i) { return (float)(i * i % 41 - 20); });
    auto c = tabulate<Out>(STORED, [&](int i) { return r.beta == 0 ? NAN : (float)i; });
    std::vector<Out> got = multiply(r, a, b, c);
    for (int col = 0; col < N; col++)
        for (int row = 0; row < M; row++) {
            float sum = r.beta * (float)(col * LD + row);
            for (int k = 0; k < K; k++)
                sum += 2 * (float)a[r.transpose_a ? row * LD + k : k * LD + row] *
                       (float)b[r.transpose_b ? k * LD + col : col * LD + k];
            c[col * LD + row] = (Out)sum;
        }
    for (int i = 0; i < STORED; i++)
        expect((float)got[i] == (float)c[i] || (isnan((float)got[i]) && isnan((float)c[i])));
}

static test_case matmuls("matmuls", [] {
    check_matmul<__nv_bfloat16, __nv_bfloat16>({false, false, 0});
    check_matmul<__nv_bfloat16, float>({true, false, 1});
    check_matmul<__half, __half>({false, true, 0.5f});
    check_matmul<float, float>({true, true, 0});
});

static test_case tf32("tf32", [] {
    std::vector<float> a(STORED), b(STORED, 1), c(STORED);
    a[0] = 1 + 0x1p-10f + 0x1p-11f + 0x1p-20f;
    expect(multiply({false, false, 0}, a, b, c)[0] == 2 * a[0]);
    expect(multiply({false, false, 0, CUBLAS_COMPUTE_32F_FAST_TF32}, a, b, c)[0] == 2 * (1 + 0x1p-9f));
});

/* From the first term on, each 1 is lost beside 2^24. */
static test_case sum_order("sum_order", [] {
    std::vector<float> a(STORED, 1), b(STORED, 1), c(STORED);
    a[0] = 0x1p24f;
    for (bool transpose_a : {false, true})
        for (bool transpose_b : {false, true})
            expect(multiply({transpose_a, transpose_b, 0}, a, b, c)[0] == 2 * a[0]);
});
