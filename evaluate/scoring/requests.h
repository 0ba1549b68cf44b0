/* Runs of tokens that a model is to score, each on its own. */
#pragma once

#include "common/base/buffers.h"

/* Its positions + 1 ids start at `first`. The last `scored` are targets, and the others only context. */
typedef struct {
    int64_t first;
    int32_t positions, scored;
    int64_t sequence, first_target; /* for its maker: in a corpus, its sequence and where its first target lies */
} lm_eval_request;

/* Start from zero. */
typedef struct {
    lm_ids ids;
    lm_eval_request *items;
    int64_t count, capacity;
    int64_t positions, targets, max_seqlen; /* of all of them */
} lm_eval_requests;

/* `request.first` is set here. Gives the room for its ids, which the caller fills. */
int32_t *lm_eval_requests_add(lm_eval_requests *requests, lm_eval_request request);

/* Keeps the memory. */
void lm_eval_requests_clear(lm_eval_requests *requests);
void lm_eval_requests_free(lm_eval_requests *requests);
