#include "evaluate/scoring/sharing.h"

#include "common/base/memory.h"
#include "kernels/counts.h"

enum { BYTES_AT_ONCE = 1 << 30 };

void *lm_share_array(const lm_comm *comm, void *items, int64_t count, size_t item_bytes) {
    char *shared = comm->rank == 0 ? items : lm_alloc(count, item_bytes);
    for (int64_t at = 0, bytes = count * (int64_t)item_bytes; at < bytes; at += BYTES_AT_ONCE)
        lm_comm_broadcast(comm, shared + at, (int)lm_min(bytes - at, BYTES_AT_ONCE), 0);
    return shared;
}
