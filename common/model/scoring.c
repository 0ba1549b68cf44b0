#include "common/model/scoring.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/runtime/runtime.h"

/* The papers' loop takes the mean of each batch of legacy_rows sequences. Zeroed, it is not wanted. */
typedef struct {
    float *losses;          /* [capacity] */
    double *sums, *targets; /* [count] each, in one allocation */
    int64_t count;
} legacy_batches;

static void add_to_legacy_batches(legacy_batches *legacy, lm_model *model, const lm_scoring_data *data,
                                  const lm_batch *batch) {
    model->device->download(model->device, legacy->losses, lm_cols(model->head.losses, 0, batch->count));
    for (int64_t i = 0; i < batch->count; i++) {
        int64_t index = batch->token_index[i] / data->loader.spec.max_length / data->legacy_rows;
        legacy->sums[index] += legacy->losses[i];
        legacy->targets[index]++;
    }
}

/* This goes through this rank's share of a round's sequences, and scores them unless `model` is NULL. A rank that fails
 * to read goes on with empty batches, as the others may need its weights. */
static lm_status read_round(lm_model *model, lm_scoring_data *data, legacy_batches *legacy, int64_t micro_batches,
                            lm_error *err) {
    lm_status status = LM_OK;
    for (int64_t index = 0; index < micro_batches; index++) {
        lm_batch batch;
        if (!status) status = lm_loader_read(&data->loader, &batch, index, err);
        if (!model) continue;
        lm_model_score(model, status ? &(lm_batch){0} : &batch);
        if (!status && legacy->count > 0 && batch.count > 0) add_to_legacy_batches(legacy, model, data, &batch);
    }
    return status;
}

static lm_status agree_if_scoring(const lm_model *model, lm_status status, lm_error *err) {
    return model ? lm_agree(model->device->comm, status, err) : status;
}

static lm_status read_sequences(int64_t *targets, lm_model *model, lm_scoring_data *data, legacy_batches *legacy,
                                int64_t first, int64_t end, lm_error *err) {
    lm_status status = LM_OK;
    *targets = 0;
    for (lm_interval sequences = {.first = first}; sequences.first < end; sequences.first += sequences.count) {
        lm_global_batch global = {0};
        sequences.count = lm_min(data->loader.spec.max_sequences, end - sequences.first);
        if (!status) status = lm_loader_select(&data->loader, &global, sequences.first, sequences.count, err);
        if (!status && data->gives_way && data->gives_way(data->context)) status = LM_STOPPED;
        LM_TRY(agree_if_scoring(model, status, err));
        if (data->before_round) LM_TRY(data->before_round(data->context, err));
        status = read_round(model, data, legacy, global.micro_batches, err);
        *targets += global.targets;
    }
    return status;
}

lm_status lm_scoring_data_open(lm_scoring_data *data, const char *path, lm_loader_spec spec, int64_t max_tokens,
                               lm_error *err) {
    *data = (lm_scoring_data){.max_tokens = max_tokens};
    spec.shuffle = false;
    spec.max_sequences =
        lm_min(LM_MAX_BATCH_SEQUENCES, LM_MICRO_BATCHES_A_ROUND * (spec.capacity / spec.max_length) * spec.world_size);
    LM_TRY(lm_corpus_open(&data->corpus, path, err));
    LM_TRY(lm_loader_open(&data->loader, &data->corpus, spec, err));
    LM_TRY(lm_loader_sequences_for(&data->loader, &data->sequences, max_tokens, err));
    LM_TRY(read_sequences(&data->targets, NULL, data, NULL, 0, data->sequences, err));
    if (data->targets > 0) return LM_OK;
    return lm_refuse(err, "%s: every document is empty, so nothing can be scored; use other data", path);
}

void lm_scoring_data_close(lm_scoring_data *data) {
    lm_loader_close(&data->loader);
    lm_corpus_close(&data->corpus);
}

static lm_status score_sequences(lm_score *score, lm_model *model, lm_scoring_data *data, legacy_batches *legacy,
                                 int64_t first, int64_t end, lm_error *err) {
    lm_status status = read_sequences(&score->tokens, model, data, legacy, first, end, err);
    lm_totals totals;
    LM_TRY(lm_accumulator_take(&model->accumulator, &totals, err));
    LM_TRY(lm_agree(model->device->comm, status, err));
    score->loss = totals.loss / (double)score->tokens;
    return LM_OK;
}

/* The loop starts another batch unless it has seen more than max_tokens tokens, each sequence's first included. It
 * divides the sum of n means by n + 1. Its last batch may reach past the run's own sequences, and bad data there costs
 * only this figure. */
static lm_status finish_legacy_loop(lm_score *score, lm_model *model, lm_scoring_data *data, legacy_batches *legacy,
                                    lm_error *err) {
    int64_t end = lm_min(legacy->count * data->legacy_rows, data->loader.sequences);
    lm_status status = score_sequences(&(lm_score){0}, model, data, legacy, data->sequences, end, err);
    if (status) return status == LM_BAD_INPUT ? LM_OK : status;
    lm_comm_all_reduce(model->device->comm, legacy->sums, 2 * legacy->count, LM_F64, LM_REDUCE_SUM);
    double means = 0, divisor = 1, seen = 0;
    for (int64_t i = 0; i < legacy->count && seen <= (double)data->max_tokens; i++) {
        if (legacy->targets[i] > 0) means += legacy->sums[i] / legacy->targets[i], divisor++;
        seen += legacy->targets[i] + (double)data->legacy_rows;
    }
    score->legacy_perplexity = exp(means / divisor);
    return LM_OK;
}

lm_status lm_score_model(lm_score *score, lm_model *model, lm_scoring_data *data, lm_error *err) {
    legacy_batches legacy = {0};
    if (data->legacy_rows > 0 && data->loader.spec.layout == LM_LAYOUT_PAD) {
        legacy.count = lm_ceil_div(data->sequences, data->legacy_rows);
        legacy.losses = lm_alloc(data->loader.spec.capacity, sizeof *legacy.losses);
        legacy.sums = lm_alloc(2 * legacy.count, sizeof *legacy.sums);
        legacy.targets = legacy.sums + legacy.count;
    }
    score->legacy_perplexity = NAN;
    lm_status status = score_sequences(score, model, data, &legacy, 0, data->sequences, err);
    if (!status && legacy.count > 0) status = finish_legacy_loop(score, model, data, &legacy, err);
    free(legacy.losses);
    free(legacy.sums);
    LM_TRY(status);
    score->perplexity = fmin(exp(score->loss), DBL_MAX); /* JSON has no infinity. */
    if (isfinite(score->loss)) return LM_OK;
    return lm_fail(err,
                   "%s: the loss is not finite, so the model has diverged; use an earlier checkpoint or a lower --lr",
                   data->corpus.path);
}
