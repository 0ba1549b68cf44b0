/* The cases are small programs that show each of the emulator's checks at work. A case is right as it stands, and goes
 * wrong in one way when it is given the name of a fault. test_checks.py lists what the emulator must then say. */
#pragma once

#include <cstdio>
#include <string>
#include <vector>

struct test_case {
    test_case(const char *name, void (*body)());
};

bool has_fault(const char *name);

/* Both exit with status 1. */
void expect(bool holds, const char *what = "wrong result");
void succeed(cudaError_t result);

struct stream {
    cudaStream_t handle = nullptr;

    stream() {
        succeed(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking));
    }

    ~stream() {
        succeed(cudaStreamDestroy(handle));
    }

    stream(const stream &) = delete;
    stream &operator=(const stream &) = delete;

    template <class Kernel, class... Arguments>
    void launch(Kernel kernel, dim3 grid, dim3 block, size_t shared_bytes, Arguments... arguments) const {
        start_kernel(kernel, grid, block, shared_bytes, handle, arguments...);
        succeed(cudaGetLastError());
    }
};

template <class T> struct device_array {
    T *data = nullptr;
    size_t count;

    explicit device_array(size_t elements) : count(elements) {
        succeed(cudaMalloc(&data, count * sizeof(T)));
    }

    device_array(const stream &on, const std::vector<T> &values) : device_array(values.size()) {
        succeed(cudaMemcpyAsync(data, values.data(), count * sizeof(T), cudaMemcpyHostToDevice, on.handle));
    }

    ~device_array() {
        succeed(cudaFree(data));
    }

    device_array(const device_array &) = delete;
    device_array &operator=(const device_array &) = delete;

    std::vector<T> read(const stream &on) const {
        std::vector<T> values(count);
        succeed(cudaMemcpyAsync(values.data(), data, count * sizeof(T), cudaMemcpyDeviceToHost, on.handle));
        succeed(cudaStreamSynchronize(on.handle));
        return values;
    }
};

/* This returns value(0), value(1) and so on. */
template <class T, class Function> std::vector<T> tabulate(int count, Function value) {
    std::vector<T> values(count);
    for (int i = 0; i < count; i++)
        values[i] = (T)value(i);
    return values;
}
