/* These functions report faults, refusals and leaks, and write the trace.
 *
 * The trace has one JSON object a line, in the order of the calls. Each `event` has these other keys:
 *   launch           stream, name, grid, block, shared
 *   ran              name, and the bytes of global memory that the launch has touched, each counted once
 *   matmul           stream, m, n, k, leading, tf32, and batch if it is batched
 *   heuristic        m, n
 *   linalg           stream, and the call into cuSOLVER or cuBLAS
 *   copy             stream, bytes, from, to; the last two are device, pinned or pageable
 *   fill             stream, bytes
 *   nccl             gpu, and whether the environment allows switch_sums and late_buffers at NCCL's first call
 *   collective       stream, bytes, name
 *   stream           stream, priority
 *   record           stream
 *   order            stream, and the stream that it comes after
 *   wait             call, stream (0 for the device), and blocked if work was still to run
 *   allocate, free   memory, bytes */
#pragma once

#include <string>

#define EMULATOR_PRINTF(index) __attribute__((format(printf, index, (index) + 1)))

namespace emulator {

/* State outlives the destructors of static objects: a thread or an exit handler may still be using it. */
template <class T> T &lasting() {
    static T *object = new T();
    return *object;
}

std::string format(const char *pattern, ...) EMULATOR_PRINTF(1);

void say(const std::string &line);

/* This prints a line and exits with status 70. It is for what is undefined or would hang on a GPU. */
[[noreturn]] void fail(const char *pattern, ...) EMULATOR_PRINTF(1);

/* This prints the reason and returns the code. It is for misuse that NVIDIA's library answers with an error code. */
template <class Code> Code refuse(Code code, const std::string &reason) {
    say(reason);
    return code;
}

/* Whatever is still held when the process exits with status 0 is a leak. */
void count_held(const char *what, int change);
void forgive_leaks();

/* This appends {"event": EVENT, fields} to the trace, if there is one. */
void trace(const char *event, const char *fields, ...) EMULATOR_PRINTF(2);

} // namespace emulator
