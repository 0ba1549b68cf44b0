/* This stands in for cuBLASLt's handle, heuristic and matmul. The algorithm that it finds uses every freedom that it
 * was given.
 *
 * It overwrites its whole workspace, rounds to TF32 when it may, and passes partial sums through the output's type
 * when the preference allows that. It refuses wrong types, shapes, leading dimensions and workspaces, an algorithm
 * from another problem, and less alignment than the heuristic was told.
 *
 * The back end assumes that the real heuristic keeps to the alignments, workspace and reduction schemes that it is
 * given (cublasLt.h). Two further assumptions are unconfirmed, and the self-test's matmul cases try them: there is
 * an algorithm for 16-bit operands and an fp32 result at every shape and alignment, and C is not read when beta is
 * 0. */
#include <algorithm>
#include <climits>
#include <set>

#include "tests/emulator/libraries/cublaslt_descriptors.h"
#include "tests/emulator/machine/context.h"
#include "tests/emulator/machine/memory.h"
#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/settings.h"
#include "tests/emulator/machine/streams.h"

using namespace emulator;

struct cublasLtContext {};

constexpr size_t WORKSPACE_ALIGNMENT = 256;
constexpr uint32_t WIDEST_ACCESS = 16;

namespace {

uint64_t mixed(uint64_t hash, std::initializer_list<int64_t> values) {
    for (int64_t value : values)
        hash = ((hash << 27 | hash >> 37) ^ value) * 0x9e3779b97f4a7c15;
    return hash;
}

struct problem {
    operation_settings operation;
    matrix_layout layouts[4]; /* a, b, c and d */

    uint64_t fingerprint() const {
        uint64_t hash = mixed(0, {operation.compute_type, operation.transpose_a, operation.transpose_b});
        for (const matrix_layout &m : layouts)
            hash = mixed(hash, {m.type, m.rows, m.cols, m.ld});
        return hash;
    }
};

struct algorithm {
    uint64_t fingerprint;
    preference_settings needs;

    /* All that the heuristic was told may change the order of the sums. */
    uint64_t identity() const {
        auto [a, b, c, d] = needs.alignments;
        return mixed(fingerprint, {a, b, c, d, (int64_t)needs.workspace_bytes}) >> 32;
    }
};

} // namespace

using handle_set = std::set<cublasLtHandle_t>;

static cublasStatus_t invalid(const std::string &reason) {
    return refuse(CUBLAS_STATUS_INVALID_VALUE, "cuBLASLt: " + reason);
}

static cublasStatus_t unsupported(const std::string &reason) {
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "cuBLASLt: " + reason);
}

/* This accepts the rows of the manual's table that have fp32 sums and real floating-point data. */
static cublasStatus_t types_status(const problem &p) {
    auto [a, b, c, d] = p.layouts;
    cublasComputeType_t compute = p.operation.compute_type;
    if (compute != CUBLAS_COMPUTE_32F && compute != CUBLAS_COMPUTE_32F_FAST_TF32)
        fail("cuBLASLt: compute type %d is not emulated", compute);
    bool narrow =
        compute == CUBLAS_COMPUTE_32F && (a.type == CUDA_R_16F || (a.type == CUDA_R_16BF && chosen().major >= 8));
    if (p.operation.scale_type != CUDA_R_32F || (a.type != CUDA_R_32F && !narrow) || b.type != a.type ||
        (c.type != a.type && c.type != CUDA_R_32F) || d.type != c.type)
        return unsupported(format("no matmul has types %d, %d, %d and %d with compute type %d and scale type %d",
                                  a.type, b.type, c.type, d.type, compute, p.operation.scale_type));
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t shapes_status(const problem &p) {
    for (int i = 0; i < 4; i++) {
        const matrix_layout &m = p.layouts[i];
        if (m.rows < 1 || m.cols < 1 || m.ld < m.rows)
            return invalid(
                format("%c has %ld rows, %ld columns and leading dimension %ld", 'A' + i, m.rows, m.cols, m.ld));
        if (m.cols > INT_MAX || m.ld > INT_MAX) return unsupported(format("%c has a dimension past 32 bits", 'A' + i));
    }
    matrix_layout a = p.layouts[0], b = p.layouts[1], c = p.layouts[2], d = p.layouts[3];
    for (int32_t transpose : {p.operation.transpose_a, p.operation.transpose_b})
        if (transpose != CUBLAS_OP_N && transpose != CUBLAS_OP_T) return invalid("an unknown transposition");
    if (p.operation.transpose_a) std::swap(a.rows, a.cols);
    if (p.operation.transpose_b) std::swap(b.rows, b.cols);
    if (a.cols != b.rows || d.rows != a.rows || d.cols != b.cols || c.rows != d.rows || c.cols != d.cols)
        return invalid(format("the shapes do not fit: [%ld, %ld] = [%ld, %ld] [%ld, %ld] + [%ld, %ld]", d.rows, d.cols,
                              a.rows, a.cols, b.rows, b.cols, c.rows, c.cols));
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t read_problem(problem &p, cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                   const cublasLtMatrixLayout_t (&layouts)[4]) {
    if (!lasting<handle_set>().count(handle))
        return refuse(CUBLAS_STATUS_NOT_INITIALIZED, "cuBLASLt: not a live handle");
    auto settings = contents_of<operation_settings>(operation);
    if (!settings) return invalid("the operation is not initialised");
    p.operation = *settings;
    for (int i = 0; i < 4; i++) {
        auto layout = contents_of<matrix_layout>(layouts[i]);
        if (!layout) return invalid(format("the layout of %c is not initialised", 'A' + i));
        p.layouts[i] = *layout;
    }
    cublasStatus_t status = types_status(p);
    return status ? status : shapes_status(p);
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle) {
    auto held = enter();
    if (context_status(__func__)) return CUBLAS_STATUS_NOT_INITIALIZED;
    *lightHandle = new cublasLtContext();
    lasting<handle_set>().insert(*lightHandle);
    count_held("cuBLASLt handles", 1);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
    auto held = enter();
    if (!lasting<handle_set>().erase(lightHandle))
        return refuse(CUBLAS_STATUS_NOT_INITIALIZED, "cublasLtDestroy: not a live handle");
    delete lightHandle;
    count_held("cuBLASLt handles", -1);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc,
                                              cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                              cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                              cublasLtMatmulPreference_t preference, int requestedAlgoCount,
                                              cublasLtMatmulHeuristicResult_t heuristicResultsArray[],
                                              int *returnAlgoCount) {
    auto held = enter();
    problem p;
    if (cublasStatus_t status = read_problem(p, lightHandle, operationDesc, {Adesc, Bdesc, Cdesc, Ddesc}))
        return status;
    auto allowed = contents_of<preference_settings>(preference);
    if (!allowed) return invalid("the preference is not initialised");
    if (requestedAlgoCount < 1) return invalid("no algorithm is asked for");
    for (int i = 0; i < 4; i++) {
        uint32_t bytes = allowed->alignments[i];
        if (bytes < p.layouts[i].element_bytes() || (bytes & (bytes - 1)))
            return unsupported(format("no algorithm takes %c aligned to %u bytes", 'A' + i, bytes));
    }
    trace("heuristic", R"("m": %ld, "n": %ld)", p.layouts[3].rows, p.layouts[3].cols);
    heuristicResultsArray[0] = {{}, allowed->workspace_bytes, CUBLAS_STATUS_SUCCESS, 1, {}};
    put_contents(&heuristicResultsArray[0].algo, algorithm{p.fingerprint(), *allowed});
    *returnAlgoCount = 1;
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t memory_status(const gemm &p, const preference_settings &needs, const void *workspace,
                                    size_t workspace_bytes) {
    const stored_matrix *matrices[] = {&p.a, &p.b, &p.c, &p.d};
    for (int i = 0; i < 4; i++) {
        const stored_matrix &m = *matrices[i];
        if (!m.data && &m == &p.c && p.beta == 0) continue;
        require_device_memory(format("cuBLASLt: %c", 'A' + i), m.data, m.layout.span_bytes());
        if ((uintptr_t)m.data % std::min(needs.alignments[i], 256u))
            return unsupported(format("%c is not aligned to the %u bytes that the heuristic was told of", 'A' + i,
                                      needs.alignments[i]));
        if (m.layout.ld * m.layout.element_bytes() % std::min(needs.alignments[i], WIDEST_ACCESS))
            return unsupported(
                format("the leading dimension of %c is less aligned than the heuristic was told", 'A' + i));
    }
    if (p.c.data == p.d.data && !(p.c.layout == p.d.layout)) return invalid("C is D, but their layouts differ");
    if (workspace_bytes < needs.workspace_bytes)
        return invalid(
            format("a workspace of %zu bytes, but the algorithm needs %lu", workspace_bytes, needs.workspace_bytes));
    if (workspace_bytes) require_device_memory("cuBLASLt: the workspace", workspace, workspace_bytes);
    if ((uintptr_t)workspace % WORKSPACE_ALIGNMENT) return invalid("the workspace is not aligned to 256 bytes");
    return CUBLAS_STATUS_SUCCESS;
}

static task gemm_task(const gemm &p, void *workspace, size_t workspace_bytes) {
    return [=](footprint &touched) {
        p.a.add_to(touched.read);
        p.b.add_to(touched.read);
        if (p.beta != 0 && p.c.data != p.d.data) p.c.add_to(touched.read);
        p.d.add_to(touched.written);
        byte_ranges scratch;
        scratch.add(workspace, workspace_bytes);
        if (scratch.common_byte(touched.written)) fail("cuBLASLt: the workspace overlaps D");
        touched.written.add(workspace, workspace_bytes);
        if (touched.written.common_byte(touched.read)) fail("cuBLASLt: D or the workspace overlaps an input");
        compute(p);
        if (workspace_bytes) fill(workspace, 0xff, workspace_bytes);
        return true;
    };
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc, const void *alpha,
                              const void *A, cublasLtMatrixLayout_t Adesc, const void *B, cublasLtMatrixLayout_t Bdesc,
                              const void *beta, const void *C, cublasLtMatrixLayout_t Cdesc, void *D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t *algo, void *workspace,
                              size_t workspaceSizeInBytes, cudaStream_t stream) {
    auto held = enter();
    if (context_status(__func__) || stream_status(__func__, stream)) return CUBLAS_STATUS_EXECUTION_FAILED;
    problem asked;
    if (cublasStatus_t status = read_problem(asked, lightHandle, computeDesc, {Adesc, Bdesc, Cdesc, Ddesc}))
        return status;
    auto found = algo ? contents_of<algorithm>(algo) : algorithm{asked.fingerprint(), {}};
    if (!found) return invalid("the algorithm is not initialised");
    if (found->fingerprint != asked.fingerprint()) return unsupported("the algorithm was found for another problem");
    if (!alpha || !beta) return invalid("alpha or beta is null");

    constexpr uint32_t IN_OUTPUT_TYPE = CUBLASLT_REDUCTION_SCHEME_INPLACE | CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;
    auto [a, b, c, d] = asked.layouts;
    gemm p = {{a, A}, {b, B}, {c, C}, {d, D}, asked.operation.transpose_a != 0, asked.operation.transpose_b != 0};
    p.alpha = *static_cast<const float *>(alpha);
    p.beta = *static_cast<const float *>(beta);
    p.tf32 = asked.operation.compute_type == CUBLAS_COMPUTE_32F_FAST_TF32;
    p.algorithm = chosen().varied_sums ? found->identity() : 0;
    p.rounds_partial_sums = found->needs.reduction_schemes & IN_OUTPUT_TYPE;
    if (cublasStatus_t status = memory_status(p, found->needs, workspace, workspaceSizeInBytes)) return status;

    trace("matmul", R"("stream": %d, "m": %ld, "n": %ld, "k": %ld, "leading": [%ld, %ld, %ld], "tf32": %s)",
          number_of(stream), d.rows, d.cols, p.transpose_a ? a.rows : a.cols, a.ld, b.ld, d.ld,
          p.tf32 ? "true" : "false");
    enqueue(stream, __func__, gemm_task(p, workspace, workspaceSizeInBytes));
    return CUBLAS_STATUS_SUCCESS;
}
