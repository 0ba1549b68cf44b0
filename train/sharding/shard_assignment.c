#include <stdlib.h>

#include "common/base/memory.h"
#include "train/sharding/shards.h"

enum {
    SPLIT = -1,
    TRAINED_COST = 4, /* A trained weight has a gradient and two moments beside it. */
};

typedef struct {
    const lm_parameter *first;
    int64_t cost;
} module;

static int64_t cost_of(const lm_parameter *p) {
    return p ? lm_extent(p) * (lm_is_frozen(p) ? 1 : TRAINED_COST) : 0;
}

static module module_of(const lm_parameter *p) {
    module m = {p, p->linear ? 0 : cost_of(p)};
    for (int part = 0; p->linear && part < LM_PARTS; part++)
        m.cost += cost_of(p->linear->parts[part]);
    return m;
}

static int costliest_first(const void *left, const void *right) {
    const module *a = left, *b = right;
    if (a->cost != b->cost) return a->cost > b->cost ? -1 : 1;
    return a->first < b->first ? -1 : a->first > b->first;
}

static int least_loaded(const int64_t *loads, int world_size) {
    int found = 0;
    for (int rank = 1; rank < world_size; rank++)
        if (loads[rank] < loads[found]) found = rank;
    return found;
}

/* Each module goes to the least loaded rank, which also spreads a block's matrices over the ranks. */
int *lm_assign_owners(const lm_parameters *parameters, int world_size, int64_t split_grain) {
    const lm_parameter *list = parameters->list, *end = list + parameters->count;
    int *owners = lm_alloc(parameters->count, sizeof *owners);
    int64_t *loads = lm_alloc(world_size, sizeof *loads), count = 0;
    module *modules = lm_alloc(parameters->count, sizeof *modules);
    for (const lm_parameter *p = list; p < end; p++) {
        if (split_grain > 0 && (p->role == LM_ROLE_EMBEDDING || p->role == LM_ROLE_HEAD))
            owners[p - list] = SPLIT;
        else if (p == lm_first_in_module(p))
            modules[count++] = module_of(p);
    }
    qsort(modules, (size_t)count, sizeof *modules, costliest_first);
    for (const module *m = modules; m < modules + count; m++) {
        owners[m->first - list] = least_loaded(loads, world_size);
        loads[owners[m->first - list]] += m->cost;
    }
    for (const lm_parameter *p = list; p < end; p++)
        owners[p - list] = owners[lm_first_in_module(p) - list];
    free(modules);
    free(loads);
    return owners;
}

lm_interval lm_owning_ranks(const lm_shards *shards, const lm_parameter *p) {
    int owner = shards->owners ? shards->owners[p - shards->model->parameters.list] : 0;
    return owner == SPLIT ? (lm_interval){0, shards->model->device->comm->world_size} : (lm_interval){owner, 1};
}

static int64_t greatest_common_divisor(int64_t a, int64_t b) {
    while (b > 0) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

lm_interval lm_owned_rows(const lm_shards *shards, const lm_parameter *p, int rank) {
    int owner = shards->owners ? shards->owners[p - shards->model->parameters.list] : rank;
    if (owner != SPLIT) return (lm_interval){0, owner == rank ? p->region.rows : 0};
    int64_t grain = shards->storage.split_grain, world_size = shards->model->device->comm->world_size;
    int64_t bundle = grain / greatest_common_divisor(grain, p->region.cols);
    int64_t bundles = lm_ceil_div(p->region.rows, bundle), first = bundles * rank / world_size * bundle;
    return (lm_interval){first, lm_min(p->region.rows, bundles * (rank + 1) / world_size * bundle) - first};
}

lm_interval lm_owned_elements(const lm_shards *shards, const lm_parameter *p, int rank) {
    lm_interval rows = lm_owned_rows(shards, p, rank);
    int64_t first = rows.first * p->region.stride;
    bool has_last = rows.count > 0 && rows.first + rows.count == p->region.rows;
    return (lm_interval){p->region.offset + first, has_last ? lm_extent(p) - first : rows.count * p->region.stride};
}

lm_interval lm_owned_gradient_elements(const lm_shards *shards, const lm_parameter *p, int rank) {
    lm_interval span = lm_owned_elements(shards, p, rank);
    lm_region projected = lm_gradient_region(p);
    if (span.count > 0 && p->bases) span.count = projected.rows * projected.stride;
    return span;
}
