#include "train/planning/scenario.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "kernels/random.h"
#include "train/run/memory.h"

static lm_status plan_rank(lm_trial *trial, const lm_scenario *s, int rank, lm_error *err) {
    lm_run *run = &trial->run;
    lm_train_options *o = &run->options;
    *trial = (lm_trial){.comm = {.rank = rank, .world_size = s->ranks}, .run = *s->run};
    run->comm = run->device.comm = &trial->comm;
    run->device.memory_bytes = s->memory_bytes;
    o->total_batch_size = s->total_batch_size;
    o->batch_size = s->batch_size;
    o->device.dtype = (int)s->dtype;
    o->fitting = s->fitting;
    LM_TRY(lm_fitting_check(o, &run->optimizer, s->ranks, err));
    LM_TRY(lm_loader_check_capacity(s->batch_size * o->max_length, o->max_length, err));
    return lm_run_plan_memory(run, s->config, s->batch_size * o->max_length, err);
}

lm_status lm_trial_open(lm_trial *trial, const lm_scenario *scenario, int rank, lm_error *err) {
    lm_status status = plan_rank(trial, scenario, rank, err);
    if (status) lm_trial_close(trial);
    return status;
}

void lm_trial_close(lm_trial *trial) {
    lm_run_free_memory(&trial->run);
}

static lm_status need_of_rank(lm_need *need, const lm_scenario *scenario, int rank, lm_error *err) {
    lm_trial trial;
    LM_TRY(lm_trial_open(&trial, scenario, rank, err));
    *need = lm_plan_need(&trial.run.plan, &trial.run.device);
    lm_trial_close(&trial);
    return LM_OK;
}

/* Equal for ranks that hold the same shapes, whichever blocks they come from. */
static uint64_t holdings_hash(const lm_model *model, int rank) {
    const lm_parameters *parameters = &model->parameters;
    uint64_t hash = 0;
    for (const lm_unit *unit = parameters->units; unit < parameters->units + parameters->unit_count; unit++)
        for (const lm_parameter *p = unit->first; p < unit->end; p++) {
            lm_interval rows = lm_held_rows(model, p, rank);
            if (rows.count == 0) continue;
            uint64_t kind = lm_random_bits(p->role, (uint64_t)(p - unit->first));
            hash += lm_random_bits(lm_random_bits(kind, (uint64_t)rows.count),
                                   (uint64_t)lm_held_elements(model, p, rank).count);
        }
    return hash;
}

typedef struct {
    int *ranks, count;
} rank_list;

/* One rank of each kind: a thousand ranks come in a few kinds, and planning each would take seconds. */
static lm_status list_unlike_ranks(rank_list *list, const lm_scenario *scenario, lm_error *err) {
    lm_trial trial;
    LM_TRY(lm_trial_open(&trial, scenario, 0, err));
    int ranks = scenario->fitting.sharding == LM_SHARD_NONE ? 1 : scenario->ranks;
    uint64_t *hashes = lm_alloc(ranks, sizeof *hashes);
    *list = (rank_list){lm_alloc(ranks, sizeof *list->ranks), 0};
    for (int rank = 0; rank < ranks; rank++) {
        int like = 0;
        hashes[list->count] = holdings_hash(&trial.run.model, rank);
        while (hashes[like] != hashes[list->count])
            like++;
        if (like == list->count) list->ranks[list->count++] = rank;
    }
    free(hashes);
    lm_trial_close(&trial);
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

static bool fits(lm_scenario scenario, int rank, int64_t batch_size) {
    lm_need need;
    lm_error refusal;
    scenario.batch_size = batch_size;
    scenario.fitting.optimizer_batch_memory = 0; /* it takes only what the micro-batch leaves */
    if (lm_scenario_is_per_layer(&scenario)) scenario.total_batch_size = batch_size * scenario.ranks;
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

int64_t lm_largest_batch(const lm_scenario *scenario, int64_t least, int64_t most) {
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
