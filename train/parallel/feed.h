/* The micro-batches of a step. Its sequences are chosen, and its first micro-batch is prefetched, while the device
 * still works on the step before. The later micro-batches need no such help, since the host is ahead of the device by
 * then. */
#pragma once

#include "common/data/loader.h"

typedef struct {
    lm_loader *loader;
    lm_global_batch global;
    lm_batch first;
    lm_status status; /* A failure waits here for the step that it belongs to. */
    lm_error error;
} lm_feed;

void lm_feed_prefetch(lm_feed *feed, lm_loader *loader, int64_t first_sequence, int64_t sequences);

LM_CHECKED lm_status lm_feed_status(const lm_feed *feed, lm_error *err);

/* Once the status is good, this reads as lm_loader_read does, in order from index 0. */
LM_CHECKED lm_status lm_feed_read(const lm_feed *feed, lm_batch *batch, int64_t index, lm_error *err);
