#include "train/run/inputs.h"

#include "train/run/layout.h"
#include "train/run/start.h"
#include "train/run/tokenizer_choice.h"
#include "train/run/validation_data.h"

lm_status lm_run_choose_model(lm_run *run, lm_model_config *config, lm_error *err) {
    LM_TRY(lm_run_choose_tokenizer(run, err));
    return lm_start_choose_config(config, run, err);
}

lm_status lm_run_open_data(lm_run *run, int64_t vocab_size, lm_error *err) {
    const lm_train_options *o = &run->options;
    lm_run_choose_layout(run);
    lm_loader_spec spec = {.layout = o->layout,
                           .max_length = o->max_length,
                           .shuffle = o->shuffle,
                           .seed = (uint64_t)o->seed,
                           .vocab_size = vocab_size,
                           .capacity = lm_min(o->batch_size, lm_ceil_div(o->total_batch_size, run->comm->world_size)) *
                                       o->max_length,
                           .max_sequences = o->total_batch_size,
                           .rank = run->comm->rank,
                           .world_size = run->comm->world_size};
    LM_TRY(lm_loader_open(&run->loader, &run->corpus, spec, err));
    if (o->val_data_path) LM_TRY(lm_run_open_validation_data(run, spec, err));
    return lm_run_measure_coverage(run, err);
}

lm_status lm_run_try_first_batch(lm_run *run, lm_error *err) {
    lm_global_batch global;
    lm_batch batch;
    LM_TRY(lm_loader_select(&run->loader, &global, run->counts.sequences_seen, run->options.total_batch_size, err));
    for (int64_t index = 0; index < global.micro_batches; index++)
        LM_TRY(lm_loader_read(&run->loader, &batch, index, err));
    return LM_OK;
}
