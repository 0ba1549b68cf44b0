/* A .cu file launches its kernels through this header. */
#pragma once

#include <cuda_runtime_api.h>

#include <initializer_list>
#include <type_traits>

#pragma GCC visibility push(hidden)

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace emulator {

struct kernel_parameter {
    size_t bytes, alignment;
    const void *pointer; /* This is the argument's value if that is a pointer. */
};

/* A kernel_call binds a kernel to its arguments. */
struct kernel_call {
    virtual ~kernel_call() = default;
    virtual void run() const = 0;
    virtual kernel_call *new_copy() const = 0;
};

/* `call_bytes` is the size of the whole of `call`. */
void launch_kernel(const void *kernel, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                   std::initializer_list<kernel_parameter> parameters, const kernel_call &call, size_t call_bytes);

template <class T> static kernel_parameter describe(const T &value) {
    static_assert(std::is_trivially_destructible_v<T>);
    if constexpr (std::is_pointer_v<T>)
        return {sizeof(void *), alignof(void *), value};
    else
        return {sizeof value, alignof(T), nullptr};
}

template <class Body> struct bound_call final : kernel_call {
    Body body;

    explicit bound_call(const Body &bound) : body(bound) {}

    void run() const override {
        body();
    }

    kernel_call *new_copy() const override {
        return new bound_call(body);
    }
};

template <class... Parameters> struct launcher {
    static void start(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                      Parameters... values) {
        auto body = [=] { kernel(values...); };
        using call = bound_call<decltype(body)>;
        launch_kernel(reinterpret_cast<const void *>(kernel), grid, block, shared_bytes, stream, {describe(values)...},
                      call(body), sizeof(call));
    }
};

} // namespace emulator

void *dynamic_shared();

#pragma GCC visibility pop

template <class... Parameters, class... Arguments>
static void start_kernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                         Arguments... arguments) {
    emulator::launcher<Parameters...>::start(kernel, grid, block, shared_bytes, stream, arguments...);
}
