#include "train/checkpoint/snapshot.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/runtime/agreement.h"
#include "common/runtime/host_memory.h"

enum {
    TOUCHED_AT_ONCE = 64 << 20,
    THREAD_BYTES = 160 << 20, /* The writing thread's stack and heap take this much address space. */
};

/* This sums a count over the ranks that have this rank's host name. */
static int64_t sum_over_node(const lm_comm *comm, int64_t count) {
    struct {
        int64_t host, count;
    } *ranks = lm_alloc(comm->world_size, sizeof *ranks);
    lm_path host = lm_rank_text(-1);
    ranks[comm->rank].host = (int64_t)XXH3_64bits(host.text, strlen(host.text));
    ranks[comm->rank].count = count;
    lm_comm_all_reduce(comm, ranks, 2L * comm->world_size, LM_I64, LM_REDUCE_SUM);
    int64_t sum = 0;
    for (int rank = 0; rank < comm->world_size; rank++)
        if (ranks[rank].host == ranks[comm->rank].host) sum += ranks[rank].count;
    free(ranks);
    return sum;
}

static lm_status check_spare(int64_t node_bytes, int64_t node_growth, lm_error *err) {
    int64_t spare = lm_spare_host_memory("") - node_growth;
    if (node_bytes <= spare) return LM_OK;
    if (node_bytes == 0) return lm_fail(err, "the node is running short of host memory");
    return lm_fail(err, "the node's ranks need %s of host memory for it, and only %s is spare",
                   lm_bytes_text((double)node_bytes).text, lm_bytes_text((double)lm_max(0, spare)).text);
}

/* The mapping is at first larger than the snapshot, which proves that `ulimit -v` leaves the rank what else it needs.
 */
static lm_status map(lm_snapshot *snapshot, lm_snapshot_request request, lm_error *err) {
    int64_t page = sysconf(_SC_PAGESIZE), bytes = lm_max(1, lm_ceil_div(request.bytes, page)) * page;
    size_t excess = (size_t)request.growth + THREAD_BYTES;
    char *memory = mmap(NULL, (size_t)bytes + excess, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if ((intptr_t)memory == -1)
        return lm_fail(err, "%s of host memory cannot be mapped: %s", lm_bytes_text((double)bytes).text,
                       strerror(errno));
    munmap(memory + bytes, excess);
    madvise(memory, (size_t)bytes, MADV_HUGEPAGE);
    *snapshot = (lm_snapshot){memory, bytes};
    return LM_OK;
}

/* A page's first touch costs more than a copy into it, so it is paid here and in no save. Other jobs may be taking the
 * same spare memory, so that is read again as the pages come in. */
static lm_status touch(lm_snapshot *snapshot, int64_t node_growth, lm_error *err) {
    for (int64_t at = 0, page = sysconf(_SC_PAGESIZE); at < snapshot->bytes; at += page) {
        if (at % TOUCHED_AT_ONCE == 0) LM_TRY(check_spare(0, node_growth, err));
        snapshot->memory[at] = 1;
    }
    return LM_OK;
}

lm_status lm_snapshot_reserve(lm_snapshot *snapshot, lm_snapshot_request request, const lm_comm *comm, lm_error *err) {
    bool is_new = !snapshot->memory;
    int64_t node_growth = sum_over_node(comm, request.growth + TOUCHED_AT_ONCE);
    lm_status status = check_spare(sum_over_node(comm, is_new ? request.bytes : 0), node_growth, err);
    if (request.bytes > request.limit)
        status = lm_fail(err, "a rank needs %s of host memory for it, and --device_memory leaves %s",
                         lm_bytes_text((double)request.bytes).text, lm_bytes_text((double)request.limit).text);
    status = lm_agree(comm, status, err);
    if (!status && is_new) {
        status = map(snapshot, request, err);
        status = lm_agree(comm, status ? status : touch(snapshot, node_growth, err), err);
    }
    if (status) lm_snapshot_free(snapshot);
    return status;
}

void lm_snapshot_free(lm_snapshot *snapshot) {
    if (snapshot->memory) munmap(snapshot->memory, (size_t)snapshot->bytes);
    *snapshot = (lm_snapshot){0};
}
