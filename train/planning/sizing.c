#include "train/planning/sizing.h"

#include "train/planning/advice.h"
#include "train/run/settings.h"

enum { MOST_DOUBLINGS = 2, LEAST_BATCH_MEMORY = 1 << 20 };

static lm_scenario as_given(const lm_run *run, const lm_model_config *config, int ranks, int64_t memory_bytes) {
    const lm_train_options *o = &run->options;
    return (lm_scenario){run,           config,          memory_bytes, ranks, o->total_batch_size,
                         o->batch_size, o->device.dtype, o->fitting};
}

static int64_t doubled_batch_size(const lm_run *run, int doublings) {
    return lm_max(1, (run->device.micro_batch_tokens << doublings) / run->options.max_length);
}

/* The width of per-layer updates says nothing about that of whole ones. */
lm_status lm_run_read_earlier_sizes(lm_run *run, lm_error *err) {
    json_t *settings;
    if (run->start != LM_START_RESUMED) return LM_OK;
    LM_TRY(lm_settings_load_earlier(&settings, run, err));
    const json_t *options = json_object_get(settings, "options");
    run->earlier.batch_size = json_integer_value(json_object_get(options, "batch_size"));
    if (json_is_true(json_object_get(options, "per_layer")) == run->options.fitting.per_layer)
        run->earlier.optimizer_batch_memory = json_integer_value(json_object_get(options, "optimizer_batch_memory"));
    json_decref(settings);
    return LM_OK;
}

static bool fits_with(lm_scenario s, int64_t batch_size) {
    if (s.total_batch_size == LM_UNSET) s.total_batch_size = batch_size * s.ranks;
    int64_t rows = lm_min(batch_size, lm_rows_a_rank(&s));
    return lm_largest_batch(&s, rows, rows) > 0;
}

/* A small model's kernels are short, so its micro-batch is doubled, to launch fewer of them. A resumed run that finds
 * more memory stops at the size that it had, which keeps its bits. */
int64_t lm_default_batch_size(const lm_run *run, const lm_model_config *config, int ranks, int64_t memory_bytes) {
    int64_t elements = run->device.micro_batch_tokens * config->hidden_size * config->num_hidden_layers;
    int doublings = 0;
    while (doublings < MOST_DOUBLINGS && elements <= run->device.micro_batch_elements >> (doublings + 1) &&
           doubled_batch_size(run, doublings) != run->earlier.batch_size &&
           fits_with(as_given(run, config, ranks, memory_bytes), doubled_batch_size(run, doublings + 1)))
        doublings++;
    return doubled_batch_size(run, doublings);
}

/* The bits of a GPU's batched matmul may depend on the batch, so a resumed run that finds more memory keeps the width
 * that it had. */
static int64_t wanted_batch_memory(const lm_scenario *s) {
    if (s->fitting.optimizer_batch_memory != LM_UNSET) return s->fitting.optimizer_batch_memory;
    int64_t bytes = lm_default_batch_memory(&s->run->device, lm_scenario_is_per_layer(s));
    int64_t earlier = s->run->earlier.optimizer_batch_memory;
    return earlier > 0 ? lm_min(bytes, earlier) : bytes;
}

static int64_t batch_memory_that_fits(lm_scenario s) {
    int64_t *bytes = &s.fitting.optimizer_batch_memory;
    for (*bytes = wanted_batch_memory(&s); *bytes > 0; *bytes = *bytes / 2 >= LEAST_BATCH_MEMORY ? *bytes / 2 : 0) {
        lm_need need;
        if (lm_scenario_need(&need, &s, &(lm_error){0}) == LM_OK && need.total <= need.available) break;
    }
    return *bytes;
}

lm_scenario lm_scenario_of(const lm_run *run, const lm_model_config *config, int ranks, int64_t memory_bytes) {
    const lm_train_options *o = &run->options;
    lm_scenario s = as_given(run, config, ranks, memory_bytes);
    int64_t rows = lm_rows_a_rank(&s);
    if (o->batch_size > 0)
        s.batch_size = lm_min(o->batch_size, rows);
    else if (lm_scenario_is_per_layer(&s))
        s.batch_size = rows;
    else if (o->batch_size == LM_AUTO)
        s.batch_size = lm_max(1, lm_largest_batch(&s, 1, rows));
    else
        s.batch_size = lm_min(lm_default_batch_size(run, config, ranks, memory_bytes), rows);
    s.fitting.optimizer_batch_memory = batch_memory_that_fits(s);
    return s;
}

static lm_status check_fit(lm_need *need, const lm_scenario *scenario, lm_error *err) {
    LM_TRY(lm_scenario_need(need, scenario, err));
    if (need->total <= need->available) return LM_OK;
    lm_advice advice = lm_advise(scenario);
    return lm_refuse_need(need, &scenario->run->device, lm_advice_text(&advice, scenario).text, err);
}

/* The ranks may differ in memory and in threads, so the least of each answer holds. */
lm_status lm_run_fit(lm_run *run, const lm_model_config *config, lm_error *err) {
    lm_train_options *o = &run->options;
    int64_t memory_bytes = run->device.memory_bytes;
    LM_TRY(lm_agree(run->comm, lm_run_read_earlier_sizes(run, err), err));
    lm_comm_all_reduce(run->comm, &memory_bytes, 1, LM_I64, LM_REDUCE_MIN);
    if (o->batch_size == LM_UNSET && !lm_updates_per_layer(&o->fitting, run->optimizer.method)) {
        o->batch_size = lm_default_batch_size(run, config, run->comm->world_size, memory_bytes);
        lm_comm_all_reduce(run->comm, &o->batch_size, 1, LM_I64, LM_REDUCE_MIN);
    }
    lm_scenario scenario = lm_scenario_of(run, config, run->comm->world_size, memory_bytes);
    lm_comm_all_reduce(run->comm, &scenario.batch_size, 1, LM_I64, LM_REDUCE_MIN);
    lm_comm_all_reduce(run->comm, &scenario.fitting.optimizer_batch_memory, 1, LM_I64, LM_REDUCE_MIN);
    LM_TRY(lm_agree(run->comm, check_fit(&run->need, &scenario, err), err));
    run->chose_batch_size = o->batch_size == LM_AUTO;
    if (o->batch_size < 1) o->batch_size = scenario.batch_size;
    o->fitting.optimizer_batch_memory = scenario.fitting.optimizer_batch_memory;
    return LM_OK;
}
