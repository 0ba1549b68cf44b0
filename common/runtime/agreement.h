/* The ranks agree on failures, so that they all stop together with one message. */
#pragma once

#include "common/base/paths.h"
#include "kernels/comm.h"

/* This returns "rank 3 on node07", or "a rank on node07" if the rank is negative. */
lm_path lm_rank_text(int rank);

/* This collective gives every rank the status and the message of the lowest rank that failed. Anything that can fail on
 * one rank alone must pass through here before the next collective. The message names the rank, unless that is rank
 * 0. */
LM_CHECKED lm_status lm_agree(const lm_comm *comm, lm_status status, lm_error *err);
