/* The stand-ins for cuBLAS and cuSOLVER share these handles, and these calls on fp64 matrices, which OpenBLAS
 * computes. */
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace emulator {

enum class dense_status { success, not_initialized, invalid_value, execution_failed };

struct dense_handle {
    const char *library;
    cudaStream_t stream = nullptr;
    void *workspace = nullptr; /* Only cuBLAS has this. */
    size_t workspace_bytes = 0;
};

/* An operand is column-major, and a vector has one column. */
struct dense_operand {
    /* What is written may be read first. Scratch holds NaN afterwards. */
    enum use { read, written, scratch };

    const char *name;
    use used;
    const void *data;
    int64_t rows, cols, leading;
    size_t element_bytes = sizeof(double);
};

dense_status create_dense_handle(const char *library, dense_handle **handle);
dense_status destroy_dense_handle(const char *library, void *handle);

/* This runs `body` under the lock if the handle is a live one of this library. */
dense_status with_dense_handle(const char *library, const char *call, void *handle,
                               const std::function<dense_status(dense_handle &)> &body);
dense_status set_dense_stream(const char *library, const char *call, void *handle, cudaStream_t stream);

dense_status invalid_argument(const char *call, const std::string &reason);

/* This checks the operands' sizes and memory, and queues `compute` on the handle's stream. */
dense_status enqueue_dense(const dense_handle &handle, const char *call, const std::vector<dense_operand> &operands,
                           const std::function<void()> &compute);

} // namespace emulator
