#include "train/planning/forecast.h"

#include <inttypes.h>

#include "common/base/results.h"
#include "train/checkpoint/contents.h"
#include "train/planning/report.h"
#include "train/planning/sizing.h"
#include "train/run/inputs.h"
#include "train/run/layout.h"
#include "train/run/start.h"

static lm_status count_traffic(lm_forecast *f, lm_run *planned, lm_error *err) {
    int64_t most_a_micro_batch = lm_parallel_bytes_sent(&planned->parallel, 1, true);
    if (most_a_micro_batch > INT64_MAX / 4 / f->micro_batches)
        return lm_refuse(err, "an update of %" PRId64 " micro-batches would send exabytes; lower --total_batch_size",
                         f->micro_batches);
    f->bytes_sent = lm_parallel_bytes_sent(&planned->parallel, f->micro_batches, false);
    f->bytes_sent_at_refresh = lm_parallel_bytes_sent(&planned->parallel, f->micro_batches, true);
    return LM_OK;
}

static lm_status make_forecast(lm_forecast *f, lm_scenario scenario, lm_error *err) {
    *f = (lm_forecast){scenario, .micro_batches = lm_ceil_div(lm_rows_a_rank(&scenario), scenario.batch_size)};
    LM_TRY(lm_scenario_need(&f->need, &scenario, err));
    if (lm_forecast_has_limit(f)) f->largest_batch_size = lm_largest_batch(&scenario, 1, LM_MAX_BATCH_SEQUENCES);
    if (f->need.total > f->need.available) f->advice = lm_advise(&scenario);

    lm_trial trial;
    LM_TRY(lm_trial_open(&trial, &scenario, 0, err));
    f->parameters = trial.run.model.parameters.values;
    f->trained_parameters = trial.run.model.parameters.trained_values;
    f->checkpoint_bytes = lm_checkpoint_bytes(&trial.run.optimizer);
    lm_status status = count_traffic(f, &trial.run, err);
    lm_trial_close(&trial);
    return status;
}

/* A plan needs no data, so data that cannot be opened is passed over. */
static lm_status check_coverage(lm_run *run, lm_error *err) {
    const lm_train_options *o = &run->options;
    lm_error unused;
    if (!o->data_path || (!run->corpus.path && lm_corpus_open(&run->corpus, o->data_path, &unused))) return LM_OK;
    if (o->val_data_path && lm_corpus_open(&run->validation.corpus, o->val_data_path, &unused))
        lm_corpus_close(&run->validation.corpus);
    lm_run_choose_layout(run);
    LM_TRY(lm_run_measure_coverage(run, err));
    lm_run_log_coverage(run);
    return LM_OK;
}

static lm_status print_forecast(lm_run *run, lm_error *err) {
    lm_train_options *o = &run->options;
    int ranks = (int)o->ranks;
    lm_model_config config = {0};
    lm_forecast forecast;
    LM_TRY(lm_device_outline(&run->device, run->comm, ranks, &o->device, err));
    /* Only this vocabulary is not known without the data. */
    if (o->shape.vocab_size == 0 && o->data_path) LM_TRY(lm_corpus_open(&run->corpus, o->data_path, err));
    LM_TRY(lm_run_choose_model(run, &config, err));
    LM_TRY(lm_run_read_earlier_sizes(run, err));
    if (o->total_batch_size == LM_UNSET)
        o->total_batch_size = lm_default_batch_size(run, &config, ranks, run->device.memory_bytes) * ranks;
    LM_TRY(make_forecast(&forecast, lm_scenario_of(run, &config, ranks, run->device.memory_bytes), err));
    LM_TRY(check_coverage(run, err));
    if (o->json)
        lm_print_json(lm_forecast_json(&forecast), JSON_INDENT(2));
    else
        lm_forecast_print_table(&forecast);
    return lm_flush_results(err);
}

lm_status lm_run_forecast(lm_run *run, lm_error *err) {
    LM_TRY(lm_start_find(run, err));
    return run->comm->rank == 0 ? print_forecast(run, err) : LM_OK;
}
