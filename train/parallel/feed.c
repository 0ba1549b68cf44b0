#include "train/parallel/feed.h"

void lm_feed_prefetch(lm_feed *feed, lm_loader *loader, int64_t first_sequence, int64_t sequences) {
    feed->loader = loader;

    feed->status = lm_loader_select(loader, &feed->global, first_sequence, sequences, &feed->error);
    if (!feed->status) feed->status = lm_loader_read(loader, &feed->first, 0, &feed->error);
}

lm_status lm_feed_status(const lm_feed *feed, lm_error *err) {
    if (feed->status) *err = feed->error;
    return feed->status;
}

lm_status lm_feed_read(const lm_feed *feed, lm_batch *batch, int64_t index, lm_error *err) {
    if (index > 0) return lm_loader_read(feed->loader, batch, index, err);
    *batch = feed->first;
    return LM_OK;
}
