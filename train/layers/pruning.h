/* ReLoRA's partial resets: a share of Adam's two moments becomes zero. */
#pragma once

#include "train/optimizers/parts/moments.h"

/* The first moment, if the slot has both in fp32; else NULL, and it cannot be pruned. */
const lm_tensor *lm_prunable_moment(const lm_slot *slot);

/* One mask serves both moments, so that no first moment survives beside a zero second one. `draws` is scratch. */
void lm_prune_at_random(const lm_slot *slot, lm_device *device, double share, lm_tensor draws, uint64_t key);

/* Each moment keeps what is above the `share`-quantile of its own magnitudes. */
void lm_prune_smallest(const lm_slot *slot, lm_device *device, double share);
