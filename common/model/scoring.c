#include "common/model/scoring.h"

#include <float.h>
#include <math.h>

#include "common/runtime/runtime.h"

/* This goes through this rank's share of a round's sequences, and scores them unless `model` is NULL. A rank that fails
 * to read goes on with empty batches, as the others may need its weights. */
static lm_status read_round(lm_model *model, lm_scoring_data *data, int64_t micro_batches, lm_error *err) {
    lm_status status = LM_OK;
    for (int64_t index = 0; index < micro_batches; index++) {
        lm_batch batch;
        if (!status) status = lm_loader_read(&data->loader, &batch, index, err);
        if (model) lm_model_score(model, status ? &(lm_batch){0} : &batch);
    }
    return status;
}

static lm_status agree_if_scoring(const lm_model *model, lm_status status, lm_error *err) {
    return model ? lm_agree(model->device->comm, status, err) : status;
}

static lm_status read_sequences(int64_t *targets, lm_model *model, lm_scoring_data *data, lm_error *err) {
    lm_status status = LM_OK;
    *targets = 0;
    for (lm_interval sequences = {0}; sequences.first < data->sequences; sequences.first += sequences.count) {
        lm_global_batch global = {0};
        sequences.count = lm_min(data->loader.spec.max_sequences, data->sequences - sequences.first);
        if (!status) status = lm_loader_select(&data->loader, &global, sequences.first, sequences.count, err);
        if (!status && data->gives_way && data->gives_way(data->context)) status = LM_STOPPED;
        LM_TRY(agree_if_scoring(model, status, err));
        status = read_round(model, data, global.micro_batches, err);
        *targets += global.targets;
    }
    return status;
}

lm_status lm_scoring_data_open(lm_scoring_data *data, const char *path, lm_loader_spec spec, int64_t max_tokens,
                               lm_error *err) {
    *data = (lm_scoring_data){0};
    spec.shuffle = false;
    spec.max_sequences =
        lm_min(LM_MAX_BATCH_SEQUENCES, LM_MICRO_BATCHES_A_ROUND * (spec.capacity / spec.max_length) * spec.world_size);
    LM_TRY(lm_corpus_open(&data->corpus, path, err));
    LM_TRY(lm_loader_open(&data->loader, &data->corpus, spec, err));
    LM_TRY(lm_loader_sequences_for(&data->loader, &data->sequences, max_tokens, err));
    LM_TRY(read_sequences(&data->targets, NULL, data, err));
    if (data->targets > 0) return LM_OK;
    return lm_refuse(err, "%s: every document is empty, so nothing can be scored; use other data", path);
}

void lm_scoring_data_close(lm_scoring_data *data) {
    lm_loader_close(&data->loader);
    lm_corpus_close(&data->corpus);
}

lm_status lm_score_model(lm_score *score, lm_model *model, lm_scoring_data *data, lm_error *err) {
    lm_device *device = model->device;
    lm_status status = read_sequences(&score->tokens, model, data, err);
    lm_totals totals;
    LM_TRY(lm_accumulator_take(&model->accumulator, &totals, err));
    LM_TRY(lm_agree(device->comm, status, err));
    score->loss = totals.loss / (double)score->tokens;
    score->perplexity = fmin(exp(score->loss), DBL_MAX); /* JSON has no infinity. */
    if (isfinite(score->loss)) return LM_OK;
    return lm_fail(err,
                   "%s: the loss is not finite, so the model has diverged; use an earlier checkpoint or a lower --lr",
                   data->corpus.path);
}
