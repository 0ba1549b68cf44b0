/* The cluster says how the ranks lie on the nodes, which decides the shard groups of hybrid sharding. A run finds that
 * out, and --plan is told it, with the links' speeds. */
#pragma once

#include "train/options/options.h"

/* This resolves options->ranks and the cluster, and lets --shard_group_size imply --sharding hybrid. */
LM_CHECKED lm_status lm_cluster_resolve(lm_train_options *options, const lm_comm *comm, lm_error *err);

/* This collective call refuses ranks that hybrid sharding cannot group, and tells the device which groups to open. */
LM_CHECKED lm_status lm_cluster_choose_groups(lm_train_options *options, const lm_comm *comm, lm_error *err);

/* This returns the number of ranks that share one copy of the model: 1 without sharding, and all of them unless the
 * sharding is hybrid. */
int lm_cluster_shard_group_size(const lm_cluster_options *cluster, const lm_memory_options *memory, int world_size);
LM_CHECKED lm_status lm_cluster_check_groups(const lm_train_options *options, int world_size, lm_error *err);

/* Groups of one rank are no sharding, and one group is full sharding, so neither needs process groups. */
static inline bool lm_cluster_has_groups(const lm_cluster_options *cluster, const lm_memory_options *memory,
                                         int world_size) {
    int size = lm_cluster_shard_group_size(cluster, memory, world_size);
    return size > 1 && size < world_size;
}
