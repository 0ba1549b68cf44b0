/* A request asks for the losses of some targets after some context, like a loglikelihood request of
 * lm-evaluation-harness. The model scores each request on its own. */
#pragma once

#include "common/base/buffers.h"

/* A request's positions + 1 ids start at `first`. The last `scored` are targets, and the others only context. */
typedef struct {
    int64_t first;
    int32_t positions, scored;
    int64_t sequence, first_target; /* These locate a request of lm_eval_loader in its corpus. */
} lm_eval_request;

/* A list starts zeroed. */
typedef struct {
    lm_ids ids;
    lm_eval_request *items;
    int64_t count, capacity;
    int64_t positions, targets, max_seqlen; /* These cover all the requests. */
} lm_eval_requests;

/* Appends a request and sets its `first`. The caller writes its ids to the array that is returned. */
int32_t *lm_eval_requests_add(lm_eval_requests *requests, lm_eval_request request);

/* Empties the list, and keeps its memory. */
void lm_eval_requests_clear(lm_eval_requests *requests);
void lm_eval_requests_free(lm_eval_requests *requests);
