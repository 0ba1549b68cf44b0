/* What happens to factored layers between updates: ReLoRA's merges and resets, and the restarts. Each is a function of
 * the update's number, counted from the schedule's origin, so a resumed run needs no record of them. */
#pragma once

#include "train/layers/layers.h"
#include "train/optimizers/parts/lowrank_svd.h"

/* Zeroed means empty. */
typedef struct {
    const lm_layer_options *options;
    const lm_optimizer *optimizer;
    lm_periods periods;
    lm_lowrank_svd *frames; /* for each projection, if there are restarts */
    lm_tensor *draws;       /* for each slot, if pruning is random */
} lm_cycles;

/* So far in the run; negative where there are none to count. */
typedef struct {
    int64_t restarts; /* merges or refactorisations */
    int64_t resets;
    bool merged; /* just now, which changed frozen weights */
} lm_cycle_counts;

/* Whether they treat the embedding as a whole, so that it cannot be split among the ranks. */
bool lm_cycles_need_whole_tensors(const lm_layer_options *options);

/* After lm_optimizer_declare, whose workspace it shares. */
LM_CHECKED lm_status lm_cycles_declare(lm_cycles *cycles, const lm_layer_options *options,
                                       const lm_optimizer *optimizer, lm_error *err);
void lm_cycles_free(lm_cycles *cycles);

/* Collective. Does what is due after this update. The layers keep their function. */
lm_cycle_counts lm_cycles_after_update(const lm_cycles *cycles, lm_step *step);
