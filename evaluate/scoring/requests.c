#include "evaluate/scoring/requests.h"

#include <assert.h>
#include <stdlib.h>

#include "kernels/counts.h"

int32_t *lm_eval_requests_add(lm_eval_requests *requests, lm_eval_request request) {
    assert(request.scored > 0 && request.scored <= request.positions);
    int32_t *ids = lm_ids_reserve(&requests->ids, request.positions + 1);
    request.first = requests->ids.count;
    requests->ids.count += request.positions + 1;
    requests->items = lm_grow(requests->items, &requests->capacity, requests->count + 1, sizeof *requests->items);
    requests->items[requests->count++] = request;
    requests->positions += request.positions;
    requests->targets += request.scored;
    requests->max_seqlen = lm_max(requests->max_seqlen, request.positions);
    return ids;
}

void lm_eval_requests_clear(lm_eval_requests *requests) {
    requests->ids.count = requests->count = requests->positions = requests->targets = requests->max_seqlen = 0;
}

void lm_eval_requests_free(lm_eval_requests *requests) {
    free(requests->ids.data);
    free(requests->items);
    *requests = (lm_eval_requests){0};
}
