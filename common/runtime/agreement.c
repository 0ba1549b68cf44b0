#include "common/runtime/agreement.h"

#include <unistd.h>

lm_path lm_rank_text(int rank) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    return rank < 0 ? lm_path_of("a rank on %s", host) : lm_path_of("rank %d on %s", rank, host);
}

lm_status lm_agree(const lm_ranks *ranks, lm_status status, lm_error *err) {
    int64_t first_failed = status ? ranks->rank : ranks->count;
    lm_ranks_reduce(ranks, &first_failed, 1, LM_I64, LM_REDUCE_MIN);
    if (first_failed == ranks->count) return status;
    if (first_failed == ranks->rank && first_failed > 0 && status != LM_STOPPED)
        lm_error_set(err, "%s: %s", lm_rank_text(ranks->rank).text, err->message);
    lm_ranks_broadcast(ranks, &status, sizeof status, (int)first_failed);
    lm_ranks_broadcast(ranks, err, sizeof *err, (int)first_failed);
    return status;
}
