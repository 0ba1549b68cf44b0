/* This stands in for cuBLASLt's descriptors and statuses. Like the real library, it checks values only when they are
 * used.
 *
 * The back end keeps descriptors on the stack, and assumes that those of 13.1's header also fit later libraries.
 * Releases 13.1 and 13.11 initialise them, which needs no GPU. */
#include "tests/emulator/libraries/cublaslt_descriptors.h"

#include "tests/emulator/machine/report.h"

using namespace emulator;

template <class Opaque, class Contents>
static cublasStatus_t initialise(Opaque *opaque, size_t size, const Contents &contents) {
    if (size < sizeof *opaque) return CUBLAS_STATUS_ALLOC_FAILED;
    put_contents(opaque, contents);
    return CUBLAS_STATUS_SUCCESS;
}

template <class Opaque, class Contents> static cublasStatus_t create(Opaque **opaque, const Contents &contents) {
    count_held("cuBLASLt descriptors", 1);
    *opaque = new Opaque();
    return initialise(*opaque, sizeof **opaque, contents);
}

template <class Opaque> static cublasStatus_t destroy(Opaque *opaque) {
    if (!opaque) return CUBLAS_STATUS_SUCCESS;
    count_held("cuBLASLt descriptors", -1);
    *static_cast<volatile uint64_t *>(opaque->data) = 0;
    delete opaque;
    return CUBLAS_STATUS_SUCCESS;
}

template <class T> static cublasStatus_t assign(T &field, int attribute, const void *value, size_t bytes) {
    if (!value || bytes != sizeof field)
        return refuse(CUBLAS_STATUS_INVALID_VALUE,
                      format("cuBLASLt: attribute %d has %zu bytes, not %zu", attribute, sizeof field, bytes));
    memcpy(&field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t matLayout, size_t size, cudaDataType type,
                                                 uint64_t rows, uint64_t cols, int64_t ld) {
    return initialise(matLayout, size, matrix_layout{type, (int64_t)rows, (int64_t)cols, ld});
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t ld) {
    return create(matLayout, matrix_layout{type, (int64_t)rows, (int64_t)cols, ld});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
    return destroy(matLayout);
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t matmulDesc, size_t size,
                                               cublasComputeType_t computeType, cudaDataType_t scaleType) {
    return initialise(matmulDesc, size, operation_settings{computeType, scaleType});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc, cublasComputeType_t computeType,
                                        cudaDataType_t scaleType) {
    return create(matmulDesc, operation_settings{computeType, scaleType});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
    return destroy(matmulDesc);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc, cublasLtMatmulDescAttributes_t attr,
                                              const void *buf, size_t sizeInBytes) {
    auto operation = contents_of<operation_settings>(matmulDesc);
    if (!operation) return refuse(CUBLAS_STATUS_INVALID_VALUE, "cuBLASLt: the operation is not initialised");
    if (attr != CUBLASLT_MATMUL_DESC_TRANSA && attr != CUBLASLT_MATMUL_DESC_TRANSB)
        fail("cuBLASLt: operation attribute %d is not emulated", attr);
    int32_t &field = attr == CUBLASLT_MATMUL_DESC_TRANSA ? operation->transpose_a : operation->transpose_b;
    cublasStatus_t status = assign(field, attr, buf, sizeInBytes);
    put_contents(matmulDesc, *operation);
    return status;
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t pref, size_t size) {
    return initialise(pref, size, preference_settings());
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref) {
    return create(pref, preference_settings());
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
    return destroy(pref);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr, const void *buf,
                                                    size_t sizeInBytes) {
    auto preference = contents_of<preference_settings>(pref);
    if (!preference) return refuse(CUBLAS_STATUS_INVALID_VALUE, "cuBLASLt: the preference is not initialised");
    cublasStatus_t status;
    if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        status = assign(preference->workspace_bytes, attr, buf, sizeInBytes);
    else if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
        status = assign(preference->reduction_schemes, attr, buf, sizeInBytes);
    else if (attr >= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES && attr <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)
        status =
            assign(preference->alignments[attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], attr, buf, sizeInBytes);
    else
        fail("cuBLASLt: preference attribute %d is not emulated", attr);
    put_contents(pref, *preference);
    return status;
}

static const struct {
    cublasStatus_t status;
    const char *name, *text;
} statuses[] = {
    {CUBLAS_STATUS_SUCCESS, "CUBLAS_STATUS_SUCCESS", "success"},
    {CUBLAS_STATUS_NOT_INITIALIZED, "CUBLAS_STATUS_NOT_INITIALIZED", "the library was not initialized"},
    {CUBLAS_STATUS_ALLOC_FAILED, "CUBLAS_STATUS_ALLOC_FAILED", "the resource allocation failed"},
    {CUBLAS_STATUS_INVALID_VALUE, "CUBLAS_STATUS_INVALID_VALUE", "an unsupported value or parameter was passed"},
    {CUBLAS_STATUS_EXECUTION_FAILED, "CUBLAS_STATUS_EXECUTION_FAILED", "the function failed to launch on the GPU"},
    {CUBLAS_STATUS_NOT_SUPPORTED, "CUBLAS_STATUS_NOT_SUPPORTED", "the requested functionality is not supported"},
};

const char *cublasLtGetStatusName(cublasStatus_t status) {
    for (const auto &known : statuses)
        if (known.status == status) return known.name;
    return "unrecognized status";
}

const char *cublasLtGetStatusString(cublasStatus_t status) {
    for (const auto &known : statuses)
        if (known.status == status) return known.text;
    return "unrecognized status";
}
