/* The stand-in keeps these inside cuBLASLt's opaque structures. */
#pragma once

#include <cublasLt.h>

#include <cstring>
#include <optional>

#include "tests/emulator/libraries/gemm.h"

namespace emulator {

struct operation_settings {
    cublasComputeType_t compute_type;
    cudaDataType scale_type;
    int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
};

struct preference_settings {
    uint64_t workspace_bytes = 0;
    uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
    uint32_t alignments[4] = {256, 256, 256, 256}; /* of a, b, c and d */
};

constexpr uint64_t INITIALISED = 0x6c6d73756974650a;

template <class Contents, class Opaque> void put_contents(Opaque *opaque, const Contents &contents) {
    static_assert(sizeof contents <= sizeof opaque->data - sizeof INITIALISED);
    opaque->data[0] = INITIALISED;
    memcpy(opaque->data + 1, &contents, sizeof contents);
}

/* The result is empty if the structure is null, destroyed or was never initialised. */
template <class Contents, class Opaque> std::optional<Contents> contents_of(const Opaque *opaque) {
    if (!opaque || opaque->data[0] != INITIALISED) return {};
    Contents contents;
    memcpy(static_cast<void *>(&contents), opaque->data + 1, sizeof contents);
    return contents;
}

} // namespace emulator
