/* The memory options are sharding, activation checkpointing, per-layer updates and narrow storage. */
#pragma once

#include "train/options/options.h"

extern const lm_option lm_memory_option_table[];
extern const char *const lm_sharding_names[]; /* The list ends with NULL. */

static inline bool lm_memory_options_per_layer(const lm_memory_options *memory, const lm_method *method) {
    return memory->per_layer || method->per_layer;
}

/* This returns the default of --optimizer_batch_memory. Per-layer updates are chosen to save memory, so they
 * get less. */
static inline int64_t lm_memory_options_default_batch_memory(const lm_device *device, bool per_layer) {
    return device->batch_bytes / (per_layer ? 8 : 1);
}

/* This refuses what could not be exact. The compute type must be known, and an unset batch_size is taken to fit. */
LM_CHECKED lm_status lm_memory_options_check(const lm_train_options *options, int world_size, lm_error *err);

void lm_memory_options_log_notices(const lm_memory_options *memory, const lm_optimizer *optimizer);
