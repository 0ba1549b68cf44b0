#include "common/runtime/agreement.h"

#include <unistd.h>

lm_path lm_rank_text(int rank) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    return rank < 0 ? lm_path_of("a rank on %s", host) : lm_path_of("rank %d on %s", rank, host);
}

lm_status lm_agree(const lm_comm *comm, lm_status status, lm_error *err) {
    int64_t first_failed = status ? comm->rank : comm->world_size;
    lm_comm_all_reduce(comm, &first_failed, 1, LM_I64, LM_REDUCE_MIN);
    if (first_failed == comm->world_size) return status;
    if (first_failed == comm->rank && first_failed > 0 && status != LM_STOPPED)
        lm_error_set(err, "%s: %s", lm_rank_text(comm->rank).text, err->message);
    lm_comm_broadcast(comm, &status, sizeof status, (int)first_failed);
    lm_comm_broadcast(comm, err, sizeof *err, (int)first_failed);
    return status;
}
