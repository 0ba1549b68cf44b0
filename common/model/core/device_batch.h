/* A micro-batch on the device, where it goes in one copy.
 *
 * A ragged batch may have any number of tokens, and each number gives every matmul another shape. Where the device has
 * a `row_multiple`, a training batch is therefore padded with a copy of its own first tokens, which have no targets
 * there. They add exact zeros to the loss and the gradients, and overflow only where their originals do. */
#pragma once

#include "common/data/loader.h"
#include "common/runtime/plan.h"

/* Zeroed, it is empty. */
typedef struct {
    int64_t capacity;
    bool has_dropout;
    lm_tensor memory; /* [1, words], int32 */
    int32_t *host;    /* The batch is packed here before it is copied to `memory`. */

    /* These are the members of lm_batch, with the padding. The tensors are absent if the batch is empty. */
    int64_t count, max_seqlen;
    lm_tensor tokens, targets, positions, cu_seqlens;
    lm_tensor token_index; /* This is absent where nothing is dropped. */
} lm_device_batch;

void lm_device_batch_plan(lm_device_batch *copy, lm_plan *plan, int64_t capacity, bool has_dropout);
/* This is called once, after the plan is committed. */
void lm_device_batch_prepare(lm_device_batch *copy);
void lm_device_batch_free(lm_device_batch *copy);

void lm_device_batch_upload(lm_device_batch *copy, lm_device *device, const lm_batch *batch, bool trains);

/* This rounds up to the device's row_multiple, or to a smaller power of two where that could add over a sixteenth. */
int64_t lm_padded_rows(const lm_device *device, int64_t rows);
