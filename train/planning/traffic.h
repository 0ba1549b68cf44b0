/* Traffic is what a planned step sends, within the nodes and between them. It also ranks the sharding modes. */
#pragma once

#include "train/planning/scenario.h"

typedef struct {
    int64_t by_rank;                    /* The average rank sends so many bytes. */
    int64_t within_node, between_nodes; /* The average node's ranks together send so many. */
    double seconds;                     /* The links need so long for them, without latency. */
} lm_traffic;

/* This counts a step and a step with a refresh, on a trainer that lm_scenario_plan_rank has planned. */
LM_CHECKED lm_status lm_traffic_count(lm_traffic *plain, lm_traffic *at_refresh, lm_trainer *trainer,
                                      const lm_scenario *scenario, lm_error *err);

typedef struct {
    lm_path flags; /* These choose the mode, when they are added to the command line. */
    bool fits;
    int64_t memory_bytes, micro_batches;
    lm_traffic traffic;
} lm_planned_mode;

enum { LM_MOST_MODES = 4 };

typedef struct {
    lm_planned_mode modes[LM_MOST_MODES];
    int count;
    int best; /* Of the modes that fit, this one sends for the shortest time. It is -1 if none fits. */
} lm_mode_comparison;

/* This plans the scenario in each sharding mode. Hybrid sharding gets the best size among groups of whole nodes. */
lm_mode_comparison lm_traffic_compare_modes(const lm_scenario *scenario);
