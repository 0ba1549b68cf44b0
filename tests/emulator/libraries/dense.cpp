#include "tests/emulator/libraries/dense.h"

#include <cblas.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "tests/emulator/machine/context.h"
#include "tests/emulator/machine/memory.h"
#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/streams.h"

namespace emulator {

using live_handles = std::set<dense_handle *>;

constexpr char HELD[] = "cuBLAS and cuSOLVER handles";

dense_status create_dense_handle(const char *library, dense_handle **handle) {
    auto held = enter();
    if (context_status(library)) return dense_status::not_initialized;
    openblas_set_num_threads(1); /* OpenBLAS's bits depend on the thread count. */
    *handle = new dense_handle{library};
    lasting<live_handles>().insert(*handle);
    count_held(HELD, 1);
    return dense_status::success;
}

dense_status with_dense_handle(const char *library, const char *call, void *handle,
                               const std::function<dense_status(dense_handle &)> &body) {
    auto held = enter();
    auto *own = static_cast<dense_handle *>(handle);
    if (!lasting<live_handles>().count(own) || strcmp(own->library, library) != 0)
        return refuse(dense_status::not_initialized, format("%s: not a live handle of %s", call, library));
    return body(*own);
}

dense_status destroy_dense_handle(const char *library, void *handle) {
    return with_dense_handle(library, "destroying a handle", handle, [](dense_handle &own) {
        lasting<live_handles>().erase(&own);
        delete &own;
        count_held(HELD, -1);
        return dense_status::success;
    });
}

/* As in cuBLAS, the workspace is forgotten. */
dense_status set_dense_stream(const char *library, const char *call, void *handle, cudaStream_t stream) {
    return with_dense_handle(library, call, handle, [&](dense_handle &own) {
        own = {library, stream};
        return dense_status::success;
    });
}

dense_status invalid_argument(const char *call, const std::string &reason) {
    return refuse(dense_status::invalid_value, format("%s: %s", call, reason.c_str()));
}

static void add_bytes(byte_ranges &ranges, const dense_operand &m) {
    if (m.rows * m.cols > 0) ranges.add(m.data, m.rows * m.element_bytes, m.cols, m.leading * m.element_bytes);
}

static void check_memory(const char *call, const dense_operand &m) {
    if (m.rows * m.cols == 0) return;
    require_device_memory(format("%s: %s", call, m.name), m.data,
                          ((m.cols - 1) * m.leading + m.rows) * m.element_bytes);
    if ((uintptr_t)m.data % m.element_bytes) fail("%s: %s has a misaligned address", call, m.name);
}

static void check_overlaps(const char *call, const std::vector<dense_operand> &operands) {
    for (const dense_operand &a : operands)
        for (const dense_operand &b : operands) {
            if (&a == &b || a.used == dense_operand::read) continue;
            byte_ranges first, second;
            add_bytes(first, a);
            add_bytes(second, b);
            if (first.common_byte(second)) fail("%s: %s overlaps %s", call, a.name, b.name);
        }
}

dense_status enqueue_dense(const dense_handle &handle, const char *call, const std::vector<dense_operand> &operands,
                           const std::function<void()> &compute) {
    if (context_status(call) || stream_status(call, handle.stream)) return dense_status::execution_failed;
    for (const dense_operand &m : operands)
        if (m.rows < 0 || m.cols < 0 || m.leading < std::max<int64_t>(1, m.rows))
            return invalid_argument(call, format("%s has %ld rows, %ld columns and leading dimension %ld", m.name,
                                                 m.rows, m.cols, m.leading));
    for (const dense_operand &m : operands)
        check_memory(call, m);
    check_overlaps(call, operands);
    trace("linalg", R"("stream": %d, "call": "%s")", number_of(handle.stream), call);
    enqueue(handle.stream, call, [=](footprint &touched) {
        compute();
        for (const dense_operand &m : operands) {
            add_bytes(m.used == dense_operand::read ? touched.read : touched.written, m);
            if (m.used == dense_operand::scratch && m.rows > 0)
                fill(const_cast<void *>(m.data), 0xff, m.rows * m.element_bytes);
        }
        return true;
    });
    return dense_status::success;
}

} // namespace emulator
