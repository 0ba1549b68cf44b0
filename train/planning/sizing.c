#include "train/planning/sizing.h"

#include "train/planning/advice.h"

/* A small model's kernels are short, so its micro-batch is doubled, at most twice, to launch fewer of them. */
int64_t lm_default_batch_size(const lm_run *run, const lm_model_config *config) {
    int64_t tokens = run->device.micro_batch_tokens, a_token = config->hidden_size * config->num_hidden_layers;
    for (int doublings = 0; doublings < 2 && 2 * tokens * a_token <= run->device.micro_batch_elements; doublings++)
        tokens *= 2;
    return lm_max(1, tokens / run->options.max_length);
}

lm_scenario lm_scenario_of(const lm_run *run, const lm_model_config *config, int ranks, int64_t memory_bytes) {
    const lm_train_options *o = &run->options;
    lm_scenario s = {run, config, memory_bytes, ranks, o->total_batch_size, o->batch_size, o->device.dtype, o->fitting};
    int64_t rows = lm_rows_a_rank(&s);
    if (o->batch_size > 0)
        s.batch_size = lm_min(o->batch_size, rows);
    else if (lm_scenario_is_per_layer(&s))
        s.batch_size = rows;
    else if (o->batch_size == LM_AUTO)
        s.batch_size = lm_max(1, lm_largest_batch(&s, 1, rows));
    else
        s.batch_size = lm_min(lm_default_batch_size(run, config), rows);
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
    lm_ranks_reduce(run->ranks, &memory_bytes, 1, LM_I64, LM_REDUCE_MIN);
    lm_scenario scenario = lm_scenario_of(run, config, run->ranks->count, memory_bytes);
    lm_ranks_reduce(run->ranks, &scenario.batch_size, 1, LM_I64, LM_REDUCE_MIN);
    LM_TRY(lm_agree(run->ranks, check_fit(&run->need, &scenario, err), err));
    run->chose_batch_size = o->batch_size == LM_AUTO;
    if (o->batch_size == LM_UNSET && !lm_scenario_is_per_layer(&scenario))
        o->batch_size = lm_default_batch_size(run, config);
    if (o->batch_size < 1) o->batch_size = scenario.batch_size;
    return LM_OK;
}
