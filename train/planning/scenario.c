#include "train/planning/scenario.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/runtime/gpu.h"
#include "kernels/random.h"
#include "train/options/cluster.h"

int64_t lm_scenario_allowance(const lm_scenario *s) {
    bool has_groups = lm_cluster_has_groups(&s->options->cluster, &s->memory, s->world_size);
    return lm_device_is_gpu(s->device) ? lm_gpu_allowance(s->world_size, has_groups) : 0;
}

void lm_scenario_set_sharding(lm_scenario *s, lm_sharding sharding, int64_t shard_group_size) {
    int64_t before = lm_scenario_allowance(s);
    s->memory.sharding = sharding;
    s->memory.shard_group_size = shard_group_size;
    if (s->memory_bytes < LM_UNKNOWN_MEMORY) s->memory_bytes += before - lm_scenario_allowance(s);
}

static lm_status plan_trainer(lm_planned_rank *planned, const lm_model_config *config, lm_error *err) {
    const lm_train_options *o = &planned->options;
    LM_TRY(lm_memory_options_check(o, planned->comm.world_size, err));
    LM_TRY(lm_loader_check_capacity(o->batch_size * o->max_length, o->max_length, err));
    return lm_trainer_plan(&planned->trainer, o, &planned->device, config, o->batch_size * o->max_length, err);
}

lm_status lm_scenario_plan_rank(lm_planned_rank *planned, const lm_scenario *s, int rank, lm_error *err) {
    *planned = (lm_planned_rank){{.rank = rank, .world_size = s->world_size}, *s->device, .options = *s->options};
    planned->device.comm = &planned->comm;
    planned->device.memory_bytes = s->memory_bytes;
    planned->options.total_batch_size = s->total_batch_size;
    planned->options.batch_size = s->batch_size;
    planned->options.device.dtype = (int)s->dtype;
    planned->options.memory = s->memory;
    planned->options.inspection = s->inspection;
    lm_status status = plan_trainer(planned, s->config, err);
    if (status) lm_trainer_free(&planned->trainer);
    return status;
}

static lm_status need_of_rank(lm_need *need, const lm_scenario *scenario, int rank, lm_error *err) {
    lm_planned_rank planned;
    LM_TRY(lm_scenario_plan_rank(&planned, scenario, rank, err));
    *need = lm_plan_need(&planned.trainer.plan, &planned.device);
    lm_trainer_free(&planned.trainer);
    return LM_OK;
}

/* The hash is equal for ranks whose local shards have the same shapes, whichever blocks they come from. */
static uint64_t local_shards_hash(const lm_shards *shards, int rank) {
    const lm_parameters *parameters = &shards->model->parameters;
    uint64_t hash = 0;
    for (const lm_unit *unit = parameters->units; unit < parameters->units + parameters->unit_count; unit++)
        for (const lm_parameter *p = unit->first; p < unit->end; p++) {
            lm_interval rows = lm_owned_rows(shards, p, rank);
            if (rows.count == 0) continue;
            uint64_t kind = lm_random_bits(p->role, (uint64_t)(p - unit->first));
            hash += lm_random_bits(lm_random_bits(kind, (uint64_t)rows.count),
                                   (uint64_t)lm_owned_elements(shards, p, rank).count);
        }
    return hash;
}

typedef struct {
    int *ranks, count;
} rank_list;

/* This lists one rank of each kind. A thousand ranks come in a few kinds, and planning each would take seconds. */
static lm_status list_unlike_ranks(rank_list *list, const lm_scenario *scenario, lm_error *err) {
    lm_planned_rank planned;
    LM_TRY(lm_scenario_plan_rank(&planned, scenario, 0, err));
    int ranks = planned.trainer.shards.storage.group_size;
    uint64_t *hashes = lm_alloc(ranks, sizeof *hashes);
    *list = (rank_list){lm_alloc(ranks, sizeof *list->ranks), 0};
    for (int rank = 0; rank < ranks; rank++) {
        int like = 0;
        hashes[list->count] = local_shards_hash(&planned.trainer.shards, rank);
        while (hashes[like] != hashes[list->count])
            like++;
        if (like == list->count) list->ranks[list->count++] = rank;
    }
    free(hashes);
    lm_trainer_free(&planned.trainer);
    return LM_OK;
}

lm_status lm_scenario_need(lm_need *need, const lm_scenario *scenario, lm_error *err) {
    rank_list unlike;
    lm_status status = LM_OK;
    LM_TRY(list_unlike_ranks(&unlike, scenario, err));
    *need = (lm_need){.available = INT64_MAX};
    for (int i = 0; i < unlike.count && !status; i++) {
        lm_need own;
        status = need_of_rank(&own, scenario, unlike.ranks[i], err);
        if (!status && own.available - own.total < need->available - need->total) *need = own;
    }
    free(unlike.ranks);
    return status;
}

static bool fits_on_all_ranks(const lm_scenario *scenario) {
    lm_need need;
    return lm_scenario_need(&need, scenario, &(lm_error){0}) == LM_OK && need.total <= need.available;
}

static lm_scenario without_inspection(lm_scenario scenario) {
    scenario.inspection = (lm_inspection_options){0};
    return scenario;
}

/* A GPU can leave the inspector's copy of the weights to the host. */
static lm_scenario with_copy_on_host(lm_scenario scenario) {
    scenario.inspection.copies_to_host =
        lm_inspection_logs_tensors(scenario.inspection) && lm_device_is_gpu(scenario.device);
    return scenario;
}

static bool fits(lm_scenario scenario, int rank, int64_t batch_size) {
    lm_need need;
    lm_error refusal;
    scenario = with_copy_on_host(scenario);
    scenario.batch_size = batch_size;
    scenario.memory.optimizer_batch_memory = 0; /* The optimizer takes only what the micro-batch leaves. */
    if (lm_scenario_is_per_layer(&scenario)) scenario.total_batch_size = batch_size * scenario.world_size;
    return need_of_rank(&need, &scenario, rank, &refusal) == LM_OK && need.total <= need.available;
}

static int64_t largest_on_rank(const lm_scenario *scenario, int rank, int64_t least, int64_t most) {
    if (fits(*scenario, rank, most)) return most;
    if (least == most || !fits(*scenario, rank, least)) return 0;
    while (most - least > 1) {
        int64_t middle = (least + most) / 2;
        *(fits(*scenario, rank, middle) ? &least : &most) = middle;
    }
    return least;
}

int64_t lm_scenario_largest_batch(const lm_scenario *scenario, int64_t least, int64_t most) {
    lm_scenario smallest = *scenario;
    smallest.total_batch_size = smallest.batch_size = 1;
    rank_list unlike;
    lm_error refusal;
    most = largest_on_rank(scenario, 0, least, most);
    if (most == 0 || list_unlike_ranks(&unlike, &smallest, &refusal)) return 0;
    for (int i = 1; i < unlike.count && most > 0; i++)
        most = largest_on_rank(scenario, unlike.ranks[i], least, most);
    free(unlike.ranks);
    return most;
}

enum { LEAST_BATCH_MEMORY = 1 << 20 };

/* This returns an option of a resumed run's last job, or NULL. */
static const json_t *last_option(const lm_scenario *s, const char *name) {
    return json_object_get(json_object_get(s->start->last_settings, "options"), name);
}

/* The bits of a GPU's batched matmul may depend on the batch, so a resumed run that finds more memory keeps the width
 * that it had. The width of per-layer updates says nothing about that of whole ones. */
static int64_t wanted_batch_memory(const lm_scenario *s) {
    if (s->memory.optimizer_batch_memory != LM_UNSET) return s->memory.optimizer_batch_memory;
    int64_t bytes = lm_memory_options_default_batch_memory(s->device, lm_scenario_is_per_layer(s));
    int64_t earlier = json_integer_value(last_option(s, "optimizer_batch_memory"));
    bool is_comparable = json_is_true(last_option(s, "per_layer")) == s->memory.per_layer;
    return earlier > 0 && is_comparable ? lm_min(bytes, earlier) : bytes;
}

static int64_t batch_memory_that_fits(lm_scenario s) {
    int64_t *bytes = &s.memory.optimizer_batch_memory;
    *bytes = wanted_batch_memory(&s);
    while (*bytes > 0 && !fits_on_all_ranks(&s))
        *bytes = *bytes / 2 >= LEAST_BATCH_MEMORY ? *bytes / 2 : 0;
    return *bytes;
}

enum { MOST_RANKS = 1024 };

/* These are the remedies for a run that does not fit, in order of preference. A set of them is a mask. */
enum {
    OTHER_BATCH_SIZE = 1 << 0,
    RECOMPUTE_CHEAP = 1 << 1,
    RECOMPUTE_BLOCKS = 1 << 2,
    SHARD_OPTIMIZER = 1 << 3,
    SHARD_HYBRID = 1 << 4,
    SHARD_FULL = 1 << 5,
    PER_LAYER = 1 << 6,
    NARROW_GRADIENTS = 1 << 7,
    NARROW_STATE = 1 << 8,
    NO_MASTERS = 1 << 9,
    FEWER_SEQUENCES = 1 << 10, /* This shrinks the global batch, where that is one micro-batch. */
    ALL_REMEDIES = (1 << 11) - 1,
    CHANGE_RESULT = NARROW_GRADIENTS | NARROW_STATE | NO_MASTERS | FEWER_SEQUENCES,
};

/* Sequences of the global batch are given up last, and then as few as can be. */
static int64_t cost_of(unsigned remedies, int64_t sequences_lost) {
    return 256 * sequences_lost + 16L * __builtin_popcount(remedies & CHANGE_RESULT) + __builtin_popcount(remedies);
}

/* This returns the remedies that the scenario does not have already. A run that is resumed keeps what shapes its
 * result. */
static unsigned open_remedies(const lm_scenario *s) {
    const lm_memory_options *f = &s->memory;
    unsigned closed = s->start->kind == LM_START_RESUMED ? CHANGE_RESULT : 0;
    if (f->activation_checkpointing >= LM_RECOMPUTE_CHEAP) closed |= RECOMPUTE_CHEAP;
    if (f->activation_checkpointing == LM_RECOMPUTE_BLOCKS) closed |= RECOMPUTE_BLOCKS;
    if (s->world_size == 1 || f->sharding >= LM_SHARD_OPTIMIZER) closed |= SHARD_OPTIMIZER;
    lm_memory_options hybrid = {.sharding = LM_SHARD_HYBRID, .shard_group_size = f->shard_group_size};
    if (s->options->cluster.nodes == 1 || f->sharding >= LM_SHARD_FULL ||
        !lm_cluster_has_groups(&s->options->cluster, &hybrid, s->world_size))
        closed |= SHARD_HYBRID;
    if (s->world_size == 1 || f->sharding == LM_SHARD_FULL) closed |= SHARD_FULL;
    if (lm_scenario_is_per_layer(s)) closed |= PER_LAYER;
    if (f->grad_dtype == LM_BF16) closed |= NARROW_GRADIENTS;
    if (f->state_dtype == LM_BF16) closed |= NARROW_STATE;
    if (!f->master_weights || s->options->device.tf32) closed |= NO_MASTERS;
    return ALL_REMEDIES & ~closed;
}

/* This returns whether the global batch is a multiple of batch_size, so that another batch_size must divide it. */
static bool accumulation_counts(const lm_command *command) {
    return lm_command_given(command, "gradient_accumulation") || !lm_command_given(command, "total_batch_size");
}

/* This applies the remedies, and returns whether the scenario then fits. */
static bool apply(lm_scenario *s, unsigned remedies) {
    lm_memory_options *f = &s->memory;
    if (remedies & RECOMPUTE_CHEAP) f->activation_checkpointing = LM_RECOMPUTE_CHEAP;
    if (remedies & RECOMPUTE_BLOCKS) f->activation_checkpointing = LM_RECOMPUTE_BLOCKS;
    if (remedies & SHARD_OPTIMIZER) f->sharding = LM_SHARD_OPTIMIZER;
    if (remedies & SHARD_HYBRID) lm_scenario_set_sharding(s, LM_SHARD_HYBRID, f->shard_group_size);
    if (remedies & SHARD_FULL) lm_scenario_set_sharding(s, LM_SHARD_FULL, f->shard_group_size);
    if (remedies & PER_LAYER) f->per_layer = true;
    if (remedies & NARROW_GRADIENTS) f->grad_dtype = LM_BF16;
    if (remedies & NARROW_STATE) f->state_dtype = LM_BF16;
    if (remedies & NO_MASTERS) f->master_weights = false, s->dtype = LM_BF16;

    int64_t sequences = lm_scenario_local_batch(s), most = lm_min(s->batch_size, sequences), least = most;
    bool is_free = (remedies & OTHER_BATCH_SIZE) || s->options->batch_size == LM_AUTO;
    if (!lm_scenario_is_per_layer(s)) {
        if (remedies & FEWER_SEQUENCES) return false;
        if (is_free) least = 1;
    } else if (remedies & FEWER_SEQUENCES) {
        least = 1, most = sequences;
    } else {
        if (most < sequences && !is_free) return false;
        least = most = sequences;
    }
    s->batch_size = lm_scenario_largest_batch(s, least, most);
    if (s->batch_size == 0) return false;
    if (remedies & FEWER_SEQUENCES) s->total_batch_size = s->batch_size * s->world_size;
    while (accumulation_counts(&s->options->command) && lm_scenario_local_batch(s) % s->batch_size != 0)
        s->batch_size--;
    return true;
}

static bool both(unsigned remedies, unsigned pair) {
    return (remedies & pair) == pair;
}

static bool find_cheapest(lm_scenario *found, unsigned *chosen, const lm_scenario *scenario, unsigned open) {
    int64_t least_cost = INT64_MAX;
    for (unsigned remedies = 0; remedies <= open; remedies++) {
        if ((remedies & ~open) || cost_of(remedies, (remedies & FEWER_SEQUENCES) != 0) >= least_cost) continue;
        if (both(remedies, RECOMPUTE_CHEAP | RECOMPUTE_BLOCKS) ||
            __builtin_popcount(remedies & (SHARD_OPTIMIZER | SHARD_HYBRID | SHARD_FULL)) > 1 ||
            both(remedies, OTHER_BATCH_SIZE | FEWER_SEQUENCES))
            continue;
        lm_scenario changed = *scenario;
        if (!apply(&changed, remedies)) continue;
        int64_t cost = cost_of(remedies, scenario->total_batch_size - changed.total_batch_size);
        if (cost >= least_cost) continue;
        *found = changed;
        *chosen = remedies;
        least_cost = cost;
    }
    return least_cost < INT64_MAX;
}

static void add_flag(lm_advice *advice, const char *flag) {
    advice->flags = lm_path_of("%s%s%s", advice->flags.text, advice->flags.text[0] ? " " : "", flag);
}

/* The flags are in the terms of the command, so that the global batch stays what the scenario says. A run that
 * chooses its micro-batch leaves no memory for inspection, so an inspected one is given the size. */
static void add_batch_flags(lm_advice *advice, const lm_scenario *s, unsigned remedies) {
    const lm_command *command = &s->options->command;
    const lm_train_options *o = s->options;
    bool counts_tokens = lm_command_source(command, "block_size") > lm_command_source(command, "max_length");
    const char *flag = lm_command_typed(command, "micro_batch_size") ? "micro_batch_size" : "batch_size";
    bool is_chosen = o->batch_size == LM_AUTO || !lm_command_given(command, "batch_size");
    if (((remedies & (OTHER_BATCH_SIZE | FEWER_SEQUENCES)) && o->batch_size != LM_AUTO) ||
        (is_chosen && lm_inspection_logs_tensors(s->inspection))) {
        int64_t accumulation = lm_scenario_local_batch(s) / s->batch_size;
        add_flag(advice, lm_path_of("--%s %" PRId64, flag, s->batch_size).text);
        if (accumulation_counts(command) && (accumulation > 1 || lm_command_given(command, "gradient_accumulation")))
            add_flag(advice, lm_path_of("--gradient_accumulation %" PRId64, accumulation).text);
    }
    if (lm_command_given(command, "total_batch_size") && s->total_batch_size != o->total_batch_size)
        add_flag(
            advice,
            lm_path_of("--total_batch_size %" PRId64, s->total_batch_size * (counts_tokens ? o->max_length : 1)).text);
}

/* The run chooses the width of the optimizer's batches as without inspection, so a narrower one has to be named. */
static void add_batch_memory_flag(lm_advice *advice, lm_scenario s) {
    if (!lm_inspection_logs_tensors(s.inspection)) return;
    s.memory.optimizer_batch_memory = s.options->memory.optimizer_batch_memory;
    int64_t bytes = batch_memory_that_fits(with_copy_on_host(s));
    if (bytes < batch_memory_that_fits(without_inspection(s)))
        add_flag(advice, lm_path_of("--optimizer_batch_memory %" PRId64, bytes).text);
}

static lm_advice advice_for(const lm_scenario *s, unsigned remedies) {
    lm_advice advice = {.world_size = s->world_size,
                        .changes_result = s->total_batch_size != s->options->total_batch_size};
    advice.changes_result |= (remedies & CHANGE_RESULT) != 0;
    add_batch_flags(&advice, s, remedies);
    add_batch_memory_flag(&advice, *s);
    if (remedies & RECOMPUTE_CHEAP) add_flag(&advice, "--activation_checkpointing cheap");
    if (remedies & RECOMPUTE_BLOCKS) add_flag(&advice, "--activation_checkpointing block");
    if (remedies & SHARD_OPTIMIZER) add_flag(&advice, "--sharding optimizer");
    if (remedies & SHARD_HYBRID) add_flag(&advice, "--sharding hybrid");
    if (remedies & SHARD_FULL) add_flag(&advice, "--sharding full");
    if (remedies & PER_LAYER) add_flag(&advice, "--per_layer");
    if (remedies & NARROW_GRADIENTS) add_flag(&advice, "--grad_dtype bfloat16");
    if (remedies & NARROW_STATE) add_flag(&advice, "--state_dtype bfloat16");
    if ((int)s->dtype != s->options->device.dtype) add_flag(&advice, "--dtype bfloat16");
    if (remedies & NO_MASTERS) add_flag(&advice, "--master_weights false");
    return advice;
}

static lm_advice find_advice(const lm_scenario *scenario) {
    lm_scenario found, wider = *scenario;
    unsigned remedies;
    if (find_cheapest(&found, &remedies, scenario, open_remedies(scenario))) return advice_for(&found, remedies);
    for (wider.world_size = 2; wider.world_size <= MOST_RANKS; wider.world_size *= 2) {
        if (wider.world_size <= scenario->world_size) continue;
        if (accumulation_counts(&scenario->options->command))
            wider.total_batch_size = lm_scenario_local_batch(scenario) * wider.world_size;
        if (wider.total_batch_size > LM_MAX_BATCH_SEQUENCES) break;
        wider.memory_bytes = scenario->memory_bytes + lm_scenario_allowance(scenario) - lm_scenario_allowance(&wider);
        if (find_cheapest(&found, &remedies, &wider, open_remedies(&wider) & ~CHANGE_RESULT))
            return advice_for(&found, remedies);
    }
    return (lm_advice){0};
}

lm_advice lm_scenario_advise(const lm_scenario *scenario) {
    lm_advice advice = find_advice(scenario);
    lm_scenario plain = without_inspection(*scenario);
    advice.fits_uninspected = lm_inspection_logs_tensors(scenario->inspection) && fits_on_all_ranks(&plain);
    return advice;
}

lm_path lm_scenario_advice_text(const lm_scenario *scenario, const lm_advice *advice) {
    const char *option = scenario->inspection.log_spectra_every == 0   ? "--log_tensors_every"
                         : scenario->inspection.log_tensors_every == 0 ? "--log_spectra_every"
                                                                       : "--log_tensors_every and --log_spectra_every";
    lm_path start = advice->fits_uninspected ? lm_path_of("it fits without %s, or else ", option) : (lm_path){0};
    if (advice->world_size == 0 && advice->fits_uninspected) return lm_path_of("it fits only without %s", option);
    if (advice->world_size == 0)
        return lm_path_of(
            "neither flags nor up to %d ranks would make it fit, so use more memory, a smaller model or a "
            "lower --max_length",
            MOST_RANKS);
    lm_path where =
        advice->world_size > scenario->world_size ? lm_path_of(" on %d such ranks", advice->world_size) : (lm_path){0};
    return lm_path_of("%sit would fit%s%s%s%s", start.text, where.text, advice->flags.text[0] ? " with " : "",
                      advice->flags.text, advice->changes_result ? ", which changes the result" : "");
}

enum { MOST_DOUBLINGS = 2 };

static lm_scenario as_given(const lm_train_options *o, const lm_device *device, const lm_model_config *config,
                            const lm_start *start, int world_size) {
    return (lm_scenario){o,
                         device,
                         config,
                         start,
                         device->memory_bytes,
                         world_size,
                         o->total_batch_size,
                         o->batch_size,
                         o->device.dtype,
                         o->memory,
                         o->inspection};
}

static int64_t doubled_batch_size(const lm_scenario *s, int doublings) {
    return lm_max(1, (s->device->micro_batch_tokens << doublings) / s->options->max_length);
}

static bool fits_with(lm_scenario s, int64_t batch_size) {
    if (s.total_batch_size == LM_UNSET) s.total_batch_size = batch_size * s.world_size;
    int64_t sequences = lm_min(batch_size, lm_scenario_local_batch(&s));
    return lm_scenario_largest_batch(&s, sequences, sequences) > 0;
}

/* The default keeps the device busy. A small model's kernels are short, so its micro-batch is doubled where that fits,
 * to launch fewer of them. A resumed run that finds more memory stops at the size that it had, which keeps its bits. */
static int64_t default_batch_size(const lm_scenario *s) {
    int64_t elements = s->device->micro_batch_tokens * s->config->hidden_size * s->config->num_hidden_layers;
    int doublings = 0;
    while (doublings < MOST_DOUBLINGS && elements <= s->device->micro_batch_elements >> (doublings + 1) &&
           doubled_batch_size(s, doublings) != json_integer_value(last_option(s, "batch_size")) &&
           fits_with(without_inspection(*s), doubled_batch_size(s, doublings + 1)))
        doublings++;
    return doubled_batch_size(s, doublings);
}

static lm_scenario choose_sizes(lm_scenario given) {
    lm_scenario s = without_inspection(given);
    const lm_train_options *o = s.options;
    int64_t sequences = lm_scenario_local_batch(&s);
    if (o->batch_size > 0)
        s.batch_size = lm_min(o->batch_size, sequences);
    else if (lm_scenario_is_per_layer(&s))
        s.batch_size = sequences;
    else if (o->batch_size == LM_AUTO)
        s.batch_size = lm_max(1, lm_scenario_largest_batch(&s, 1, sequences));
    else
        s.batch_size = lm_min(default_batch_size(&s), sequences);
    s.memory.optimizer_batch_memory = batch_memory_that_fits(s);
    s.inspection = given.inspection;
    return s;
}

static lm_scenario choose_copy_memory(lm_scenario s) {
    return lm_inspection_logs_tensors(s.inspection) && !fits_on_all_ranks(&s) ? with_copy_on_host(s) : s;
}

lm_scenario lm_scenario_choose(lm_train_options *o, const lm_device *device, const lm_model_config *config,
                               const lm_start *start, int world_size) {
    lm_scenario s = as_given(o, device, config, start, world_size);
    if (o->total_batch_size == LM_UNSET) s.total_batch_size = o->total_batch_size = default_batch_size(&s) * world_size;
    return choose_copy_memory(choose_sizes(s));
}

static lm_status check_fit(lm_need *need, const lm_scenario *scenario, lm_error *err) {
    LM_TRY(lm_scenario_need(need, scenario, err));
    if (need->total <= need->available) return LM_OK;
    lm_advice advice = lm_scenario_advise(scenario);
    return lm_refuse_need(need, scenario->device, lm_scenario_advice_text(scenario, &advice).text, err);
}

/* The ranks may differ in memory and in threads, so the least of each answer holds. */
lm_status lm_scenario_fit(lm_need *need, lm_train_options *o, const lm_device *device, const lm_model_config *config,
                          const lm_start *start, lm_error *err) {
    const lm_comm *comm = device->comm;
    lm_scenario s = as_given(o, device, config, start, comm->world_size);
    lm_comm_all_reduce(comm, &s.memory_bytes, 1, LM_I64, LM_REDUCE_MIN);
    if (o->batch_size == LM_UNSET && !lm_scenario_is_per_layer(&s)) {
        o->batch_size = default_batch_size(&s);
        lm_comm_all_reduce(comm, &o->batch_size, 1, LM_I64, LM_REDUCE_MIN);
    }
    s = choose_sizes(s);
    lm_comm_all_reduce(comm, &s.batch_size, 1, LM_I64, LM_REDUCE_MIN);
    lm_comm_all_reduce(comm, &s.memory.optimizer_batch_memory, 1, LM_I64, LM_REDUCE_MIN);
    s = choose_copy_memory(s);
    LM_TRY(lm_agree(comm, check_fit(need, &s, err), err));
    o->batch_size_was_auto = o->batch_size == LM_AUTO;
    if (o->batch_size < 1) o->batch_size = s.batch_size;
    o->memory.optimizer_batch_memory = s.memory.optimizer_batch_memory;
    o->inspection = s.inspection;
    return LM_OK;
}
