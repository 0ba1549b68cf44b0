#include "common/model/data_check.h"

#include "common/base/log.h"
#include "common/data/whole_checksums.h"
#include "common/runtime/agreement.h"
#include "common/runtime/watchdog.h"

/* A check that is shorter than this shows no progress, and is not worth interrupting. */
static const double QUIET_SECONDS = 3;

/* In each round `readers` files are checked, of which this rank takes number `reader`, if that is among them. */
typedef struct {
    int64_t files, readers, reader;
} division;

/* Where each node has its own copy of the data, the ranks of each node check all of it. */
static division divide(const lm_listing *listing, const lm_comm *comm) {
    int64_t identity = (int64_t)(lm_stored_files_identity(listing) >> 1);
    int64_t highest[] = {lm_whole_checksum_count(listing), identity, -identity, -comm->local_world_size};
    lm_comm_all_reduce(comm, highest, 4, LM_I64, LM_REDUCE_MAX);
    bool is_shared = highest[1] == -highest[2];
    return is_shared ? (division){highest[0], comm->world_size, comm->rank}
                     : (division){highest[0], -highest[3], comm->local_rank};
}

lm_status lm_check_data_once(const lm_corpus *corpus, const lm_comm *comm, int (*stop_signal)(void), lm_error *err) {
    division work = divide(&corpus->listing, comm);
    if (work.files == 0) return LM_OK;
    lm_watchdog_allow_slow_work();
    int64_t own_files = lm_whole_checksum_count(&corpus->listing);
    bool is_unrecorded = false;
    double start = lm_now();
    for (int64_t first = 0; first < work.files; first += work.readers) {
        lm_status status = LM_OK;
        if (lm_now() - start > QUIET_SECONDS && stop_signal && stop_signal())
            status = LM_STOPPED;
        else if (work.reader < work.readers && first + work.reader < own_files)
            status = lm_check_whole_checksum(&is_unrecorded, &corpus->listing, first + work.reader, err);
        status = lm_agree(comm, status, err);
        if (status == LM_STOPPED) lm_log("stopped during the check of %s, which the next job takes up", corpus->path);
        LM_TRY(status);
        if (lm_now() - start > QUIET_SECONDS)
            lm_progress((double)(first + work.readers) / (double)work.files,
                        "checking %s, which has no block checksums, once", corpus->path);
    }
    if (is_unrecorded)
        lm_log("warning: %s cannot be written, so every job will check all of %s again; set XDG_CACHE_HOME",
               lm_checked_files_folder().text, corpus->path);
    return LM_OK;
}
