#include "train/planning/sizing.h"

enum { MOST_DOUBLINGS = 2, LEAST_BATCH_MEMORY = 1 << 20 };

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
                         o->memory};
}

/* Returns an option of a resumed run's last job, or NULL. */
static const json_t *last_option(const lm_scenario *s, const char *name) {
    return json_object_get(json_object_get(s->start->last_settings, "options"), name);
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
           fits_with(*s, doubled_batch_size(s, doublings + 1)))
        doublings++;
    return doubled_batch_size(s, doublings);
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
    for (*bytes = wanted_batch_memory(&s); *bytes > 0; *bytes = *bytes / 2 >= LEAST_BATCH_MEMORY ? *bytes / 2 : 0) {
        lm_need need;
        if (lm_scenario_need(&need, &s, &(lm_error){0}) == LM_OK && need.total <= need.available) break;
    }
    return *bytes;
}

static lm_scenario choose_sizes(lm_scenario s) {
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
    return s;
}

lm_scenario lm_sizing_choose(lm_train_options *o, const lm_device *device, const lm_model_config *config,
                             const lm_start *start, int world_size) {
    lm_scenario s = as_given(o, device, config, start, world_size);
    if (o->total_batch_size == LM_UNSET) s.total_batch_size = o->total_batch_size = default_batch_size(&s) * world_size;
    return choose_sizes(s);
}

static lm_status check_fit(lm_need *need, const lm_scenario *scenario, lm_error *err) {
    LM_TRY(lm_scenario_need(need, scenario, err));
    if (need->total <= need->available) return LM_OK;
    lm_advice advice = lm_scenario_advise(scenario);
    return lm_refuse_need(need, scenario->device, lm_scenario_advice_text(scenario, &advice).text, err);
}

/* The ranks may differ in memory and in threads, so the least of each answer holds. */
lm_status lm_sizing_fit(lm_need *need, lm_train_options *o, const lm_device *device, const lm_model_config *config,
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
    LM_TRY(lm_agree(comm, check_fit(need, &s, err), err));
    o->batch_size_was_auto = o->batch_size == LM_AUTO;
    if (o->batch_size < 1) o->batch_size = s.batch_size;
    o->memory.optimizer_batch_memory = s.memory.optimizer_batch_memory;
    return LM_OK;
}
