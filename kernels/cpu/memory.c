/* The CPU and reference devices share these memory functions and collectives. Only collectives outlast their call. */
#include "kernels/cpu/internal.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20, CACHE_LINE = 64 };

/* Large buffers are mapped, so that pages cost nothing until used, and ask for huge pages, since matmuls walk many rows
 * at once. Small ones come from the heap, where AddressSanitizer guards them. */
static void *allocate(lm_device *device, int64_t bytes) {
    (void)device;
    void *memory = NULL;
    if (bytes < HUGE_PAGE)
        return posix_memalign(&memory, CACHE_LINE, (size_t)bytes) == 0 ? memset(memory, 0, (size_t)bytes) : NULL;
    memory = mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if ((intptr_t)memory == -1) return NULL;
    madvise(memory, (size_t)bytes, MADV_HUGEPAGE);
    return memory;
}

static void release(lm_device *device, void *memory, int64_t bytes) {
    (void)device;
    lm_comm_wait_all_collectives();
    if (bytes < HUGE_PAGE)
        free(memory);
    else
        munmap(memory, (size_t)bytes);
}

static void upload(lm_device *device, lm_tensor to, const void *host) {
    (void)device;
    int64_t row_bytes = to.cols * lm_dtype_bytes(to.dtype);
    for (int64_t r = 0; r < to.rows; r++)
        memcpy(lm_element(to, r, 0), (const char *)host + r * row_bytes, (size_t)row_bytes);
}

static void download(lm_device *device, void *host, lm_tensor from) {
    (void)device;
    int64_t row_bytes = from.cols * lm_dtype_bytes(from.dtype);
    for (int64_t r = 0; r < from.rows; r++)
        memcpy((char *)host + r * row_bytes, lm_element(from, r, 0), (size_t)row_bytes);
}

static void wait_for_all_collectives(lm_device *device) {
    (void)device;
    lm_comm_wait_all_collectives();
}

static void open_groups(lm_device *device, int shard_group_size) {
    device->shard_group_size = shard_group_size;
    lm_comm_open_groups(shard_group_size);
}

static int64_t start_collectives(lm_device *device, const lm_collective *collectives, int64_t count) {
    (void)device;
    return lm_comm_start_collectives(collectives, count);
}

static void wait_collectives(lm_device *device, int64_t handle) {
    (void)device;
    lm_comm_wait_collectives(handle);
}

static void close_device(lm_device *device) {
    lm_comm_wait_all_collectives();
    *device = (lm_device){0};
}

void lm_cpu_install_memory(lm_device *device) {
    device->memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / device->comm->local_world_size;
    device->width_multiple = lm_aligned(1);
    device->micro_batch_tokens = 4096;
    device->chunk_elements = 1 << 25; /* Each chunk of logits reads the head twice and updates its gradient. */
    device->close = close_device;
    device->allocate = allocate;
    device->release = release;
    device->upload = upload;
    device->download = download;
    device->wait = wait_for_all_collectives;
    device->open_groups = open_groups;
    device->start_collectives = start_collectives;
    device->wait_collectives = wait_collectives;
}
