/* How ranks stop together, with one message. */
#pragma once

#include "common/base/error.h"
#include "common/base/paths.h"
#include "kernels/comm.h"

/* "rank 3 on node07", or for a negative one "a rank on node07". */
lm_path lm_rank_text(int rank);

/* Collective: every rank gets the status and message of the lowest rank that failed. Anything that can fail on one
 * rank alone passes through here before the next collective, so all ranks stop together with one message.
 * It names the rank, unless that is the first. */
LM_CHECKED lm_status lm_agree(const lm_comm *comm, lm_status status, lm_error *err);
