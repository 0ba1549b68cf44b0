#include "train/options/cluster.h"

#include <inttypes.h>

#include "common/base/memory.h"

static const char *const PLAN_FLAGS[] = {"nodes", "ranks_per_node", "intra_node_bandwidth", "inter_node_bandwidth"};

/* Any two of the ranks, the nodes and the ranks of a node give the third. */
static lm_status count_planned_ranks(lm_train_options *o, lm_error *err) {
    lm_cluster_options *c = &o->cluster;
    bool has_nodes = c->nodes != LM_UNSET, has_size = c->ranks_per_node != LM_UNSET;
    if (o->ranks == LM_UNSET && !has_size)
        return lm_refuse(err, "--nodes: the plan also needs a node's cards; give --ranks_per_node or --ranks");
    if (o->ranks == LM_UNSET) o->ranks = (has_nodes ? c->nodes : 1) * c->ranks_per_node;
    if (o->ranks > LM_MAX_PLANNED_RANKS)
        return lm_refuse(err, "--nodes: %" PRId64 " ranks are too many for --plan; give at most %d in all", o->ranks,
                         LM_MAX_PLANNED_RANKS);
    if (!has_size) c->ranks_per_node = lm_max(1, o->ranks / c->nodes);
    if (!has_nodes) c->nodes = lm_max(1, o->ranks / c->ranks_per_node);
    if (c->nodes * c->ranks_per_node == o->ranks) return LM_OK;
    if (has_nodes && has_size)
        return lm_refuse(err, "--ranks: --nodes and --ranks_per_node give %" PRId64 ", not %" PRId64 "; leave one out",
                         c->nodes * c->ranks_per_node, o->ranks);
    return lm_refuse(err, "--%s: %" PRId64 " does not divide the %" PRId64 " ranks; plan for equal nodes",
                     has_nodes ? "nodes" : "ranks_per_node", has_nodes ? c->nodes : c->ranks_per_node, o->ranks);
}

static lm_status imply_hybrid(lm_train_options *o, lm_error *err) {
    lm_option_source source = lm_command_source(&o->command, "shard_group_size");
    if (o->memory.shard_group_size == LM_UNSET || source <= lm_command_source(&o->command, "sharding")) return LM_OK;
    return lm_command_set(&o->command, "sharding", "hybrid", source, err);
}

lm_status lm_cluster_resolve(lm_train_options *o, const lm_comm *comm, lm_error *err) {
    lm_cluster_options *c = &o->cluster;
    for (int i = 0; i < LM_COUNT_OF(PLAN_FLAGS); i++) {
        if (!lm_command_given(&o->command, PLAN_FLAGS[i])) continue;
        if (!o->plan)
            return lm_refuse(err, "--%s is for --plan; a run has the nodes that mpiexec or srun gives it",
                             PLAN_FLAGS[i]);
        c->is_described = true;
    }
    LM_TRY(imply_hybrid(o, err));
    if (c->nodes != LM_UNSET || c->ranks_per_node != LM_UNSET) return count_planned_ranks(o, err);
    /* Job scripts and sweeps resolve a command with --print_options before its nodes are known. */
    bool needs_nodes = o->memory.sharding == LM_SHARD_HYBRID && o->memory.shard_group_size == LM_UNSET;
    if (o->ranks > 1 && needs_nodes && !o->print_options)
        return lm_refuse(err, "--sharding hybrid: --ranks does not say which ranks share a node; give --nodes, "
                              "--ranks_per_node or --shard_group_size too");
    c->is_this_job = o->ranks == LM_UNSET;
    if (c->is_this_job) o->ranks = comm->world_size;
    c->ranks_per_node = c->is_this_job && o->ranks % comm->local_world_size == 0 ? comm->local_world_size : o->ranks;
    c->nodes = o->ranks / c->ranks_per_node;
    return LM_OK;
}

int lm_cluster_shard_group_size(const lm_cluster_options *cluster, const lm_memory_options *memory, int world_size) {
    if (memory->sharding == LM_SHARD_NONE) return 1;
    if (memory->sharding != LM_SHARD_HYBRID) return world_size;
    return (int)(memory->shard_group_size != LM_UNSET ? memory->shard_group_size : cluster->ranks_per_node);
}

lm_status lm_cluster_check_groups(const lm_train_options *o, int world_size, lm_error *err) {
    int size = lm_cluster_shard_group_size(&o->cluster, &o->memory, world_size);
    if (world_size % size == 0) return LM_OK;
    return lm_refuse(err,
                     "--shard_group_size: groups of %d do not divide %d rank%s; give a divisor, or leave it out to "
                     "shard within each node",
                     size, world_size, world_size == 1 ? "" : "s");
}

/* A group is consecutive ranks, so it is a node only if the launcher has filled one node after another. */
static lm_status check_nodes(const lm_train_options *o, const lm_comm *comm, lm_error *err) {
    int size = comm->local_world_size;
    int64_t first = comm->rank - comm->local_rank;
    int64_t highest[] = {size, -size, first % size != 0};
    lm_comm_all_reduce(comm, highest, LM_COUNT_OF(highest), LM_I64, LM_REDUCE_MAX);
    if (o->memory.shard_group_size != LM_UNSET) return LM_OK;
    if (highest[0] != -highest[1])
        return lm_refuse(
            err,
            "--sharding hybrid: the nodes are unequal, with %" PRId64 " to %" PRId64
            " ranks; start as many on each (mpiexec -ppn, or --ntasks-per-node), or give --shard_group_size",
            -highest[1], highest[0]);
    if (!highest[2]) return LM_OK;
    return lm_refuse(err,
                     "--sharding hybrid: a node's ranks are not consecutive; start them with mpiexec -ppn %d, or "
                     "srun --distribution=block",
                     size);
}

lm_status lm_cluster_choose_groups(lm_train_options *o, const lm_comm *comm, lm_error *err) {
    if (o->memory.sharding != LM_SHARD_HYBRID) return LM_OK;
    if (o->cluster.is_this_job) LM_TRY(check_nodes(o, comm, err));
    LM_TRY(lm_cluster_check_groups(o, (int)o->ranks, err));
    if (lm_cluster_has_groups(&o->cluster, &o->memory, (int)o->ranks))
        o->device.shard_group_size = lm_cluster_shard_group_size(&o->cluster, &o->memory, (int)o->ranks);
    return LM_OK;
}
