/* Sizing chooses the micro-batch size and --optimizer_batch_memory, and refuses a run that cannot fit. */
#pragma once

#include "train/planning/scenario.h"

/* Returns the scenario that the options give, for this world size. A batch_size that is unset or auto is chosen, and is
 * 1 where none fits. The optimizer's batches are then as wide as the rest of the memory allows. --plan may leave
 * total_batch_size unset, which then becomes one default micro-batch for each rank. */
lm_scenario lm_sizing_choose(lm_train_options *options, const lm_device *device, const lm_model_config *config,
                             const lm_start *start, int world_size);

/* The call is collective. It resolves batch_size and optimizer_batch_memory in the options, to the same values on all
 * ranks, and gives the memory that the fullest rank needs. */
LM_CHECKED lm_status lm_sizing_fit(lm_need *need, lm_train_options *options, const lm_device *device,
                                   const lm_model_config *config, const lm_start *start, lm_error *err);
