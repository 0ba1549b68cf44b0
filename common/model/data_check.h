/* The ranks share out the check of data that has no block checksums. common/data/whole_checksums.h describes it. */
#pragma once

#include "common/data/corpus.h"
#include "kernels/comm.h"

/* This call is collective. It reads nothing of data that has block checksums, or that an earlier job has checked. If
 * `stop_signal` is given and returns a number on any rank, the check ends with LM_STOPPED, and the next job continues
 * it. */
LM_CHECKED lm_status lm_check_data_once(const lm_corpus *corpus, const lm_comm *comm, int (*stop_signal)(void),
                                        lm_error *err);
