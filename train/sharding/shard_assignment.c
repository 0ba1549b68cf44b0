#include <stdlib.h>

#include "common/base/memory.h"
#include "train/sharding/shards.h"

enum {
    SPLIT = -1,
    TRAINED_COST = 4, /* A trained weight has a gradient and two moments beside it. */
};

static int costliest_first(const void *left, const void *right) {
    const int64_t *a = *(const int64_t *const *)left, *b = *(const int64_t *const *)right;
    if (*a != *b) return *a > *b ? -1 : 1;
    return a < b ? -1 : a > b;
}

int *lm_balance_over_ranks(const int64_t *costs, int count, int world_size) {
    int *ranks = lm_alloc(count, sizeof *ranks);
    int64_t *loads = lm_alloc(world_size, sizeof *loads);
    const int64_t **order = lm_alloc(count, sizeof *order);
    for (int i = 0; i < count; i++)
        order[i] = &costs[i];
    qsort((void *)order, (size_t)count, sizeof *order, costliest_first);
    for (int i = 0; i < count; i++) {
        int idlest = 0;
        for (int rank = 1; rank < world_size; rank++)
            if (loads[rank] < loads[idlest]) idlest = rank;
        ranks[order[i] - costs] = idlest;
        loads[idlest] += *order[i];
    }
    free((void *)order);
    free(loads);
    return ranks;
}

/* A matrix rule needs its target whole. A frozen tensor has no gradient memory in which all its rows could be drawn. */
static bool is_split(const lm_parameter *p, int64_t split_grain) {
    if (p->is_target || lm_is_frozen(p)) return false;
    return split_grain > 0 && (p->role == LM_ROLE_EMBEDDING || p->role == LM_ROLE_HEAD);
}

/* A module's first parameter bears the cost of all its parts, which then follow it to its rank. Balancing the modules
 * also spreads a block's matrices over the ranks. */
int *lm_assign_owners(const lm_parameters *parameters, int group_size, int64_t split_grain) {
    const lm_parameter *list = parameters->list, *end = list + parameters->count;
    int64_t *costs = lm_alloc(parameters->count, sizeof *costs);
    for (const lm_parameter *p = list; p < end; p++)
        if (!is_split(p, split_grain))
            costs[lm_first_in_module(p) - list] += lm_extent(p) * (lm_is_frozen(p) ? 1 : TRAINED_COST);
    int *owners = lm_balance_over_ranks(costs, parameters->count, group_size);
    for (const lm_parameter *p = list; p < end; p++)
        owners[p - list] = is_split(p, split_grain) ? SPLIT : owners[lm_first_in_module(p) - list];
    free(costs);
    return owners;
}

lm_interval lm_owning_ranks(const lm_shards *shards, const lm_parameter *p) {
    int owner = shards->owners ? shards->owners[p - shards->model->parameters.list] : 0;
    return owner == SPLIT ? (lm_interval){0, shards->storage.group_size} : (lm_interval){owner, 1};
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
    int64_t grain = shards->storage.split_grain, size = shards->storage.group_size, index = rank % size;
    int owner = shards->owners ? shards->owners[p - shards->model->parameters.list] : 0;
    if (owner != SPLIT) return (lm_interval){0, owner == index ? p->region.rows : 0};
    int64_t bundle = grain / greatest_common_divisor(grain, p->region.cols);
    int64_t bundles = lm_ceil_div(p->region.rows, bundle), first = bundles * index / size * bundle;
    return (lm_interval){first, lm_min(p->region.rows, bundles * (index + 1) / size * bundle) - first};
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
    span.first += p->gradient_offset - p->region.offset;
    if (span.count > 0 && p->bases) span.count = projected.rows * projected.stride;
    return span;
}
