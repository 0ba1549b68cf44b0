#include "train/planning/advice.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/runtime/gpu.h"

enum { MOST_RANKS = 1024 };

/* In order of preference. A set of them is a mask. */
enum {
    OTHER_BATCH_SIZE = 1 << 0,
    RECOMPUTE_CHEAP = 1 << 1,
    RECOMPUTE_BLOCKS = 1 << 2,
    SHARD_OPTIMIZER = 1 << 3,
    SHARD_FULL = 1 << 4,
    PER_LAYER = 1 << 5,
    NARROW_STATE = 1 << 6,
    NO_MASTERS = 1 << 7,
    FEWER_ROWS = 1 << 8, /* in an update, where that is one micro-batch */
    ALL_REMEDIES = (1 << 9) - 1,
    CHANGE_RESULT = NARROW_STATE | NO_MASTERS | FEWER_ROWS,
};

/* Rows of the update are given up last, and then as few as can be. */
static int64_t cost_of(unsigned remedies, int64_t rows_lost) {
    return 256 * rows_lost + 16L * __builtin_popcount(remedies & CHANGE_RESULT) + __builtin_popcount(remedies);
}

/* Those that the scenario does not have already. A run that is resumed keeps what shapes its result. */
static unsigned open_remedies(const lm_scenario *s) {
    const lm_fitting *f = &s->fitting;
    unsigned closed = s->run->start == LM_START_RESUMED ? CHANGE_RESULT : 0;
    if (f->activation_checkpointing >= LM_RECOMPUTE_CHEAP) closed |= RECOMPUTE_CHEAP;
    if (f->activation_checkpointing == LM_RECOMPUTE_BLOCKS) closed |= RECOMPUTE_BLOCKS;
    if (s->ranks == 1 || f->sharding >= LM_SHARD_OPTIMIZER) closed |= SHARD_OPTIMIZER;
    if (s->ranks == 1 || f->sharding == LM_SHARD_FULL) closed |= SHARD_FULL;
    if (lm_scenario_is_per_layer(s)) closed |= PER_LAYER;
    if (f->state_dtype == LM_BF16) closed |= NARROW_STATE;
    if (!f->master_weights || s->run->options.device.tf32) closed |= NO_MASTERS;
    return ALL_REMEDIES & ~closed;
}

/* Whether batch_size is a factor of the rows in an update, so that another must divide them. */
static bool accumulation_counts(const lm_command *command) {
    return lm_command_given(command, "gradient_accumulation") || !lm_command_given(command, "total_batch_size");
}

/* False if the scenario does not fit then. */
static bool apply(lm_scenario *s, unsigned remedies) {
    lm_fitting *f = &s->fitting;
    if (remedies & RECOMPUTE_CHEAP) f->activation_checkpointing = LM_RECOMPUTE_CHEAP;
    if (remedies & RECOMPUTE_BLOCKS) f->activation_checkpointing = LM_RECOMPUTE_BLOCKS;
    if (remedies & SHARD_OPTIMIZER) f->sharding = LM_SHARD_OPTIMIZER;
    if (remedies & SHARD_FULL) f->sharding = LM_SHARD_FULL;
    if (remedies & PER_LAYER) f->per_layer = true;
    if (remedies & NARROW_STATE) f->state_dtype = LM_BF16;
    if (remedies & NO_MASTERS) f->master_weights = false, s->dtype = LM_BF16;

    int64_t rows = lm_rows_a_rank(s), most = lm_min(s->batch_size, rows), least = most;
    bool is_free = (remedies & OTHER_BATCH_SIZE) || s->run->options.batch_size == LM_AUTO;
    if (!lm_scenario_is_per_layer(s)) {
        if (remedies & FEWER_ROWS) return false;
        if (is_free) least = 1;
    } else if (remedies & FEWER_ROWS) {
        least = 1, most = rows;
    } else {
        if (most < rows && !is_free) return false;
        least = most = rows;
    }
    s->batch_size = lm_largest_batch(s, least, most);
    if (s->batch_size == 0) return false;
    if (remedies & FEWER_ROWS) s->total_batch_size = s->batch_size * s->ranks;
    while (accumulation_counts(&s->run->command) && lm_rows_a_rank(s) % s->batch_size != 0)
        s->batch_size--;
    return true;
}

static bool both(unsigned remedies, unsigned pair) {
    return (remedies & pair) == pair;
}

static bool find_cheapest(lm_scenario *found, unsigned *chosen, const lm_scenario *scenario, unsigned open) {
    int64_t least_cost = INT64_MAX;
    for (unsigned remedies = 0; remedies <= open; remedies++) {
        if ((remedies & ~open) || cost_of(remedies, (remedies & FEWER_ROWS) != 0) >= least_cost) continue;
        if (both(remedies, RECOMPUTE_CHEAP | RECOMPUTE_BLOCKS) || both(remedies, SHARD_OPTIMIZER | SHARD_FULL) ||
            both(remedies, OTHER_BATCH_SIZE | FEWER_ROWS))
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

LM_PRINTF(2) static void add_flag(lm_advice *advice, const char *format, ...) {
    size_t used = strlen(advice->flags);
    if (used > 0) advice->flags[used++] = ' ';
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(advice->flags + used, sizeof advice->flags - used, format, arguments);
    va_end(arguments);
}

/* In the terms of the command, so that the rows of an update stay what the scenario says. */
static void add_batch_flags(lm_advice *advice, const lm_scenario *s, unsigned remedies) {
    const lm_command *command = &s->run->command;
    const lm_train_options *o = &s->run->options;
    bool counts_tokens = lm_command_source(command, "block_size") > lm_command_source(command, "max_length");
    const char *flag = lm_command_typed(command, "micro_batch_size") ? "micro_batch_size" : "batch_size";
    if ((remedies & (OTHER_BATCH_SIZE | FEWER_ROWS)) && o->batch_size != LM_AUTO) {
        int64_t accumulation = lm_rows_a_rank(s) / s->batch_size;
        add_flag(advice, "--%s %" PRId64, flag, s->batch_size);
        if (accumulation_counts(command) && (accumulation > 1 || lm_command_given(command, "gradient_accumulation")))
            add_flag(advice, "--gradient_accumulation %" PRId64, accumulation);
    }
    if (lm_command_given(command, "total_batch_size") && s->total_batch_size != o->total_batch_size)
        add_flag(advice, "--total_batch_size %" PRId64, s->total_batch_size * (counts_tokens ? o->max_length : 1));
}

static lm_advice advice_for(const lm_scenario *s, unsigned remedies) {
    lm_advice advice = {.ranks = s->ranks, .changes_result = s->total_batch_size != s->run->options.total_batch_size};
    advice.changes_result |= (remedies & CHANGE_RESULT) != 0;
    add_batch_flags(&advice, s, remedies);
    if (remedies & RECOMPUTE_CHEAP) add_flag(&advice, "--activation_checkpointing cheap");
    if (remedies & RECOMPUTE_BLOCKS) add_flag(&advice, "--activation_checkpointing block");
    if (remedies & SHARD_OPTIMIZER) add_flag(&advice, "--sharding optimizer");
    if (remedies & SHARD_FULL) add_flag(&advice, "--sharding full");
    if (remedies & PER_LAYER) add_flag(&advice, "--per_layer");
    if (remedies & NARROW_STATE) add_flag(&advice, "--state_dtype bfloat16");
    if ((int)s->dtype != s->run->options.device.dtype) add_flag(&advice, "--dtype bfloat16");
    if (remedies & NO_MASTERS) add_flag(&advice, "--master_weights false");
    return advice;
}

lm_advice lm_advise(const lm_scenario *scenario) {
    lm_scenario found, wider = *scenario;
    unsigned remedies;
    if (find_cheapest(&found, &remedies, scenario, open_remedies(scenario))) return advice_for(&found, remedies);
    for (wider.ranks = 2; wider.ranks <= MOST_RANKS; wider.ranks *= 2) {
        if (wider.ranks <= scenario->ranks) continue;
        if (accumulation_counts(&scenario->run->command))
            wider.total_batch_size = lm_rows_a_rank(scenario) * wider.ranks;
        if (wider.total_batch_size > LM_MAX_BATCH_SEQUENCES) break;
        if (lm_device_is_gpu(&scenario->run->device))
            wider.memory_bytes =
                scenario->memory_bytes + lm_gpu_allowance(scenario->ranks) - lm_gpu_allowance(wider.ranks);
        if (find_cheapest(&found, &remedies, &wider, open_remedies(&wider) & ~CHANGE_RESULT))
            return advice_for(&found, remedies);
    }
    return (lm_advice){0};
}

lm_path lm_advice_text(const lm_advice *advice, const lm_scenario *scenario) {
    if (advice->ranks == 0)
        return lm_path_of(
            "neither flags nor up to %d ranks would make it fit, so use more memory, a smaller model or a "
            "lower --max_length",
            MOST_RANKS);
    lm_path where = advice->ranks > scenario->ranks ? lm_path_of(" on %d such ranks", advice->ranks) : (lm_path){0};
    return lm_path_of("it would fit%s%s%s%s", where.text, advice->flags[0] ? " with " : "", advice->flags,
                      advice->changes_result ? ", which changes the result" : "");
}
