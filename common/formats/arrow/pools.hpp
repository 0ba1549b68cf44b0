/* These are the allocators that the library is given. Its default one keeps what is freed for each thread, and hides it
 * from the sanitizers. */
#pragma once

#include <arrow/memory_pool.h>
#include <arrow/status.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

namespace lm_arrow {

inline arrow::MemoryPool *pool() {
    return arrow::system_memory_pool();
}

class uncounted_pool : public arrow::MemoryPool {
  public:
    arrow::Status Reallocate(int64_t old_bytes, int64_t bytes, int64_t alignment, uint8_t **buffer) override {
        uint8_t *moved = nullptr;
        ARROW_RETURN_NOT_OK(Allocate(bytes, alignment, &moved));
        memcpy(moved, *buffer, std::min(old_bytes, bytes));
        Free(*buffer, old_bytes, alignment);
        *buffer = moved;
        return arrow::Status::OK();
    }
    int64_t bytes_allocated() const override {
        return 0;
    }
    int64_t total_bytes_allocated() const override {
        return 0;
    }
    int64_t num_allocations() const override {
        return 0;
    }
    std::string backend_name() const override {
        return "lmsuite";
    }
};

class empty_pool : public uncounted_pool {
  public:
    arrow::Status Allocate(int64_t bytes, int64_t alignment, uint8_t **out) override {
        return bytes == 0 ? pool()->Allocate(0, alignment, out) : arrow::Status::OutOfMemory("the pool is empty");
    }
    void Free(uint8_t *buffer, int64_t bytes, int64_t alignment) override {
        pool()->Free(buffer, bytes, alignment);
    }
};

/* The library takes new buffers for each Parquet page, and their page faults would cost more than the decoding. This
 * reuses them, in capacities that are powers of two. It serves one thread at a time, and must outlive its buffers. */
class reusing_pool : public uncounted_pool {
  public:
    ~reusing_pool() override {
        for (auto [shape, buffer] : spare)
            pool()->Free(buffer, shape.first, shape.second);
    }

    arrow::Status Allocate(int64_t bytes, int64_t alignment, uint8_t **out) override {
        auto found = spare.find({capacity(bytes), alignment});
        if (found == spare.end()) return pool()->Allocate(capacity(bytes), alignment, out);
        *out = found->second;
        spare.erase(found);
        return arrow::Status::OK();
    }

    arrow::Status Reallocate(int64_t old_bytes, int64_t bytes, int64_t alignment, uint8_t **buffer) override {
        if (capacity(old_bytes) == capacity(bytes)) return arrow::Status::OK();
        return uncounted_pool::Reallocate(old_bytes, bytes, alignment, buffer);
    }

    void Free(uint8_t *buffer, int64_t bytes, int64_t alignment) override {
        if (is_reused(bytes))
            spare.insert({{capacity(bytes), alignment}, buffer});
        else
            pool()->Free(buffer, bytes, alignment);
    }

  private:
    static bool is_reused(int64_t bytes) {
        return bytes > 512 << 10 && bytes <= 32 << 20;
    }
    static int64_t capacity(int64_t bytes) {
        return is_reused(bytes) ? static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes))) : bytes;
    }

    std::multimap<std::pair<int64_t, int64_t>, uint8_t *> spare; /* The key is the capacity and the alignment. */
};

} // namespace lm_arrow
