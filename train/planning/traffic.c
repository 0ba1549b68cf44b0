#include "train/planning/traffic.h"

#include <inttypes.h>
#include <math.h>

#include "train/options/cluster.h"
#include "train/parallel/windows.h"

/* The ranks are divided into groups of `size`, whose members are `stride` ranks apart. */
typedef struct {
    int64_t size, stride;
} grouping;

static int64_t nodes_of_group(grouping groups, int64_t first, int64_t ranks_per_node) {
    int64_t last = first + (groups.size - 1) * groups.stride;
    return lm_min(groups.size, last / ranks_per_node - first / ranks_per_node + 1);
}

/* MPICH sums fp32 values for a root by a reduce-scatter and a gather, each of whose rounds sends half of them again. */
static double bytes_of_gather(double reduced, int64_t nodes) {
    return reduced * floor(log2((double)nodes)) / 2;
}

/* Each rank sends `by_rank` bytes in its group. NCCL's ring leaves each of a group's nodes once, on a link that carries
 * what one rank sends. MPI gathers within a node first, so that the group's payload crosses one link fewer. Of that
 * payload, `reduced` bytes are fp32 sums for a root. */
static void add_groups(lm_traffic *traffic, const lm_scenario *s, grouping groups, int64_t by_rank, int64_t reduced) {
    const lm_cluster_options *cluster = &s->options->cluster;
    double on_links = 0, gathered = 0, size = (double)groups.size;
    for (int64_t group = 0; group < s->world_size / groups.size; group++) {
        int64_t first = groups.stride == 1 ? group * groups.size : group;
        int64_t nodes = nodes_of_group(groups, first, cluster->ranks_per_node);
        if (nodes == 1) continue;
        on_links += lm_device_is_gpu(s->device) ? (double)nodes : (double)(nodes - 1) * size / (size - 1);
        if (!lm_device_is_gpu(s->device)) gathered += bytes_of_gather((double)reduced, nodes);
    }
    int64_t between = llround((double)by_rank * on_links / (double)cluster->nodes);
    int64_t within = lm_max(0, by_rank * cluster->ranks_per_node - between);
    between += llround(gathered / (double)cluster->nodes);
    traffic->by_rank += by_rank;
    traffic->between_nodes += between;
    traffic->within_node += within;
    traffic->seconds += fmax((double)between / cluster->inter_node_bandwidth,
                             within > 0 ? (double)by_rank / cluster->intra_node_bandwidth : 0) /
                        1e9;
}

static lm_traffic traffic_of_step(lm_trainer *trainer, const lm_scenario *s, int64_t micro_batches, bool refreshes) {
    const lm_shards *shards = &trainer->shards;
    int64_t ring = lm_shards_are_hybrid(shards) ? shards->storage.group_size : s->world_size;
    lm_payload payload = lm_windows_payload(&trainer->parallel, micro_batches, refreshes);
    lm_bytes_sent sent = lm_parallel_sent_by_a_rank(&trainer->parallel, payload, trainer->optimizer.shared_bytes);
    lm_traffic traffic = {0};
    add_groups(&traffic, s, (grouping){ring, 1}, sent.in_group, shards->storage.reduces_bf16 ? 0 : payload.reduced);
    add_groups(&traffic, s, (grouping){s->world_size / ring, ring}, sent.across_groups, 0);
    return traffic;
}

lm_status lm_traffic_count(lm_traffic *plain, lm_traffic *at_refresh, lm_trainer *trainer, const lm_scenario *s,
                           lm_error *err) {
    int64_t micro_batches = lm_scenario_micro_batches(s);
    int64_t most_a_micro_batch = traffic_of_step(trainer, s, 2, true).by_rank;
    if (most_a_micro_batch > INT64_MAX / 4 / micro_batches / s->options->cluster.ranks_per_node)
        return lm_refuse(err, "a step of %" PRId64 " micro-batches would send exabytes; lower --total_batch_size",
                         micro_batches);
    *plain = traffic_of_step(trainer, s, micro_batches, false);
    *at_refresh = traffic_of_step(trainer, s, micro_batches, true);
    return LM_OK;
}

/* Where the command fixes the global batch and leaves the micro-batch open, each mode gets the largest that fits. */
static lm_path choose_batch_size(lm_scenario *s) {
    const lm_command *command = &s->options->command;
    bool is_auto = s->options->batch_size == LM_AUTO;
    bool is_open = s->options->batch_size == LM_UNSET && lm_command_given(command, "total_batch_size") &&
                   s->memory_bytes < LM_UNKNOWN_MEMORY;
    if (lm_scenario_is_per_layer(s) || (!is_auto && !is_open)) return (lm_path){0};
    s->batch_size = lm_max(1, lm_scenario_largest_batch(s, 1, lm_scenario_local_batch(s)));
    return lm_path_of("%s", is_auto ? "" : " --batch_size auto");
}

static lm_status plan_mode(lm_planned_mode *mode, lm_scenario s, lm_sharding sharding, int64_t group_size,
                           lm_error *err) {
    lm_need need;
    lm_planned_rank planned;
    lm_traffic at_refresh;
    bool names_size = sharding == LM_SHARD_HYBRID &&
                      (group_size != s.options->cluster.ranks_per_node || s.memory.shard_group_size != LM_UNSET);
    lm_scenario_set_sharding(&s, sharding, group_size);
    s.memory.optimizer_batch_memory = 0; /* A run narrows the optimizer's batches until they fit. */
    lm_path batch_flag = choose_batch_size(&s);
    LM_TRY(lm_scenario_need(&need, &s, err));
    *mode = (lm_planned_mode){lm_path_of("--sharding %s%s%s", lm_sharding_names[sharding],
                                         names_size ? lm_path_of(" --shard_group_size %" PRId64, group_size).text : "",
                                         batch_flag.text),
                              need.total <= need.available, need.total, lm_scenario_micro_batches(&s)};
    LM_TRY(lm_scenario_plan_rank(&planned, &s, 0, err));
    lm_status status = lm_traffic_count(&mode->traffic, &at_refresh, &planned.trainer, &s, err);
    lm_trainer_free(&planned.trainer);
    return status;
}

/* A group of a few nodes may fit only with so many micro-batches that a larger one is faster, so all are tried. */
static bool plan_hybrid(lm_planned_mode *best, const lm_scenario *s) {
    const lm_cluster_options *cluster = &s->options->cluster;
    bool found = false;
    for (int64_t nodes = 1; nodes < cluster->nodes; nodes++) {
        int64_t size = nodes * cluster->ranks_per_node;
        lm_planned_mode mode;
        if (size == 1 || cluster->nodes % nodes != 0 || plan_mode(&mode, *s, LM_SHARD_HYBRID, size, &(lm_error){0}))
            continue;
        if (!found || (mode.fits && (!best->fits || mode.traffic.seconds < best->traffic.seconds))) *best = mode;
        found = true;
    }
    return found;
}

/* A tie goes to the mode that shards less. */
lm_mode_comparison lm_traffic_compare_modes(const lm_scenario *s) {
    static const lm_sharding order[LM_MOST_MODES] = {LM_SHARD_NONE, LM_SHARD_OPTIMIZER, LM_SHARD_HYBRID, LM_SHARD_FULL};
    lm_mode_comparison c = {.best = -1};
    for (int i = 0; i < LM_MOST_MODES; i++) {
        lm_planned_mode *mode = &c.modes[c.count];
        if (order[i] == LM_SHARD_HYBRID ? !plan_hybrid(mode, s)
                                        : plan_mode(mode, *s, order[i], LM_UNSET, &(lm_error){0}) != LM_OK)
            continue;
        if (mode->fits && (c.best < 0 || mode->traffic.seconds < c.modes[c.best].traffic.seconds)) c.best = c.count;
        c.count++;
    }
    return c;
}
