/* An update's batches. Its rows are chosen, and its first micro-batch is read, while the device still works on the
 * update before. The later micro-batches need no such help: the host is ahead of the device by then. */
#pragma once

#include "common/data/loader.h"

typedef struct {
    lm_loader *loader;
    lm_global_batch global;
    lm_batch first;
    lm_status status; /* a failure waits here for the update that it belongs to */
    lm_error error;
} lm_feed;

void lm_feed_prefetch(lm_feed *feed, lm_loader *loader, int64_t first_row, int64_t rows);

LM_CHECKED lm_status lm_feed_status(const lm_feed *feed, lm_error *err);

/* As lm_loader_read, in order from 0, once the status is good. */
LM_CHECKED lm_status lm_feed_read(const lm_feed *feed, lm_batch *batch, int64_t index, lm_error *err);
