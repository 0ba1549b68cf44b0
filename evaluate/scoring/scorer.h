/* The scorer computes the loss of each target of some requests. The ranks divide the work, and all get every loss, so
 * whatever is summed from them is summed in one order. The head runs only on positions that have a target. */
#pragma once

#include "evaluate/loading.h"

/* A request asks for the losses of some targets after some context, like a loglikelihood request of
 * lm-evaluation-harness, and is scored on its own. Its positions + 1 ids start at `first`. The last `scored` are
 * targets, and the others only context. */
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

/* This appends a request and sets its `first`. The caller writes its ids to the array that is returned. */
int32_t *lm_eval_requests_add(lm_eval_requests *requests, lm_eval_request request);

/* This empties the list, and keeps its memory. */
void lm_eval_requests_clear(lm_eval_requests *requests);
void lm_eval_requests_free(lm_eval_requests *requests);

/* A workload describes all the requests that a scorer will be given. */
typedef struct {
    int64_t positions, max_seqlen;
} lm_workload;

/* A zeroed scorer is closed. It must not move while open. */
typedef struct {
    const char *model_name;
    lm_workload work;
    int64_t capacity;       /* A micro-batch holds this many positions. */
    int64_t round_requests; /* A call with this many requests keeps all ranks busy. */
    lm_model *model;
    lm_tensor scored_rows; /* [1, capacity], int32: the positions that have a target */
    lm_batch batch;
    int32_t *host_rows;
    float *host_losses;
    double *losses;
    int64_t loss_capacity, positions_done;
    double started;
} lm_scorer;

/* This collective, with one status on all ranks, follows lm_loading_plan, and commits the loading. `batch_positions` is
 * LM_UNSET for the device's own. */
LM_CHECKED lm_status lm_scorer_open(lm_scorer *scorer, lm_loading *loading, lm_workload work, int64_t batch_positions,
                                    lm_error *err);
/* The scorer may be closed before or after lm_loading_unload. */
void lm_scorer_close(lm_scorer *scorer);

/* This collective takes the same requests on all ranks. *losses has one value for each target, in order, until the next
 * call. One that is not finite is a failure. */
LM_CHECKED lm_status lm_scorer_run(const double **losses, lm_scorer *scorer, const lm_eval_request *requests,
                                   int64_t count, const int32_t *ids, lm_error *err);
