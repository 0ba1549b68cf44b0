/* A scenario is a run, as it is given or with other settings, whose memory can be worked out without a device or data.
 * That serves to choose the micro-batch size and --optimizer_batch_memory, and to refuse a run that cannot fit. No call
 * here allocates a tensor, and only lm_scenario_fit is collective. */
#pragma once

#include "train/options/memory_options.h"
#include "train/run/start.h"

typedef struct {
    const lm_train_options *options;
    const lm_device *device; /* The device is open or outlined. */
    const lm_model_config *config;
    const lm_start *start;

    /* These replace the values of the options and of the device. */
    int64_t memory_bytes;
    int world_size;
    int64_t total_batch_size;
    int64_t batch_size; /* This is at most lm_scenario_local_batch. */
    lm_dtype dtype;
    lm_memory_options memory;
    lm_inspection_options inspection;
} lm_scenario;

/* This returns the number of sequences that a rank takes in a step. */
static inline int64_t lm_scenario_local_batch(const lm_scenario *scenario) {
    return lm_ceil_div(scenario->total_batch_size, scenario->world_size);
}

/* A step has this many micro-batches if every sequence has its full length. */
static inline int64_t lm_scenario_micro_batches(const lm_scenario *scenario) {
    return lm_ceil_div(lm_scenario_local_batch(scenario), scenario->batch_size);
}

/* This returns what CUDA and NCCL take of the device's memory. */
int64_t lm_scenario_allowance(const lm_scenario *scenario);
/* This also changes memory_bytes by what the mode's communicators take. */
void lm_scenario_set_sharding(lm_scenario *scenario, lm_sharding sharding, int64_t shard_group_size);

static inline bool lm_scenario_is_per_layer(const lm_scenario *scenario) {
    return lm_memory_options_per_layer(&scenario->memory, scenario->options->optimizer.method);
}

/* This is the planned trainer of one rank of a scenario, with what it points to. It must not move. */
typedef struct {
    lm_comm comm;
    lm_device device;
    lm_train_options options;
    lm_trainer trainer;
} lm_planned_rank;

/* This refuses what the run would refuse. After a success, the caller frees planned->trainer. */
LM_CHECKED lm_status lm_scenario_plan_rank(lm_planned_rank *planned, const lm_scenario *scenario, int rank,
                                           lm_error *err);

/* This gives the memory that the fullest rank needs. */
LM_CHECKED lm_status lm_scenario_need(lm_need *need, const lm_scenario *scenario, lm_error *err);

/* This returns the largest batch_size from `least` to `most` that fits on every rank. It returns 0 if there is none, or
 * if the run would be refused. Under per-layer updates, total_batch_size follows batch_size. */
int64_t lm_scenario_largest_batch(const lm_scenario *scenario, int64_t least, int64_t most);

typedef struct {
    int world_size; /* This is the scenario's or more, or 0 if nothing helps. */
    lm_path flags;  /* The user adds these to the command line. */
    bool changes_result;
    bool fits_uninspected; /* The scenario would fit as it is if it logged no tensors. */
} lm_advice;

/* This finds what would make the scenario fit: the fewest flags that change the result, and among those the fewest
 * flags. More ranks are the last resort. */
lm_advice lm_scenario_advise(const lm_scenario *scenario);

/* This returns a clause such as "it would fit with --batch_size 4". */
lm_path lm_scenario_advice_text(const lm_scenario *scenario, const lm_advice *advice);

/* This returns the scenario that the options give, for this world size. A batch_size that is unset or auto is chosen,
 * and is 1 where none fits. The optimizer's batches are then as wide as the rest of the memory allows. Both are chosen
 * as without inspection, which must change no bit. --plan may leave total_batch_size unset, which then becomes one
 * default micro-batch for each rank. */
lm_scenario lm_scenario_choose(lm_train_options *options, const lm_device *device, const lm_model_config *config,
                               const lm_start *start, int world_size);

/* The call is collective. It resolves batch_size and optimizer_batch_memory in the options, to the same values on all
 * ranks, and this rank's copies_to_host. It gives the memory that the fullest rank needs. */
LM_CHECKED lm_status lm_scenario_fit(lm_need *need, lm_train_options *options, const lm_device *device,
                                     const lm_model_config *config, const lm_start *start, lm_error *err);
