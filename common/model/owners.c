#include "common/model/owners.h"

#include <stdlib.h>

#include "common/base/memory.h"

enum {
    SPLIT = -1,
    TRAINED_COST = 4, /* a gradient and two moments beside the weight */
};

typedef struct {
    const lm_parameter *first;
    int64_t cost;
} module;

static int64_t cost_of(const lm_parameter *p) {
    return p ? p->extent * (p->frozen ? 1 : TRAINED_COST) : 0;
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

static int lightest(const int64_t *loads, int ranks) {
    int found = 0;
    for (int rank = 1; rank < ranks; rank++)
        if (loads[rank] < loads[found]) found = rank;
    return found;
}

/* Each module in turn goes to the least loaded rank, which also spreads a block's matrices over the ranks. */
void lm_owners_choose(lm_owners *owners, const lm_parameters *parameters, int ranks, int64_t split_grain) {
    const lm_parameter *list = parameters->list, *end = list + parameters->count;
    int *owner = lm_alloc(parameters->count, sizeof *owner);
    int64_t *loads = lm_alloc(ranks, sizeof *loads), count = 0;
    module *modules = lm_alloc(parameters->count, sizeof *modules);
    for (const lm_parameter *p = list; p < end; p++) {
        if (split_grain > 0 && (p->role == LM_ROLE_EMBEDDING || p->role == LM_ROLE_HEAD))
            owner[p - list] = SPLIT;
        else if (p == lm_first_in_module(p))
            modules[count++] = module_of(p);
    }
    qsort(modules, (size_t)count, sizeof *modules, costliest_first);
    for (const module *m = modules; m < modules + count; m++) {
        owner[m->first - list] = lightest(loads, ranks);
        loads[owner[m->first - list]] += m->cost;
    }
    for (const lm_parameter *p = list; p < end; p++)
        owner[p - list] = owner[lm_first_in_module(p) - list];
    *owners = (lm_owners){ranks, split_grain, owner};
    free(modules);
    free(loads);
}

void lm_owners_free(lm_owners *owners) {
    free(owners->of_parameter);
    *owners = (lm_owners){0};
}

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b > 0) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

lm_interval lm_owned_rows(const lm_owners *owners, const lm_parameters *parameters, const lm_parameter *p, int rank) {
    lm_region whole = p->slice.region;
    int owner = owners->of_parameter ? owners->of_parameter[p - parameters->list] : rank;
    if (owner != SPLIT) return (lm_interval){0, owner == rank ? whole.rows : 0};
    int64_t bundle = owners->split_grain / common_divisor(owners->split_grain, whole.cols);
    int64_t bundles = lm_ceil_div(whole.rows, bundle), first = bundles * rank / owners->ranks * bundle;
    return (lm_interval){first, lm_min(whole.rows, bundles * (rank + 1) / owners->ranks * bundle) - first};
}

lm_interval lm_owning_ranks(const lm_owners *owners, const lm_parameters *parameters, const lm_parameter *p) {
    if (!owners->of_parameter) return (lm_interval){0, 1};
    int owner = owners->of_parameter[p - parameters->list];
    return owner == SPLIT ? (lm_interval){0, owners->ranks} : (lm_interval){owner, 1};
}
