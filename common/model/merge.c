/* A stored projection of any form as one dense matrix, on the host. */
#include <cblas.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/source.h"

static lm_status read_scale(lm_model_source *source, float *scale, const lm_linear *stored, lm_error *err) {
    const lm_linear_config *layers = &source->config.linear;
    if (stored->parts[LM_PART_SCALING]) {
        LM_TRY(lm_model_source_read(source, scale, stored->parts[LM_PART_SCALING], err));
        *scale = tanhf(*scale);
        return LM_OK;
    }
    *scale = (float)layers->scale;
    if (!isnan(*scale)) return LM_OK;
    lm_path ratio =
        layers->form == LM_LAYERS_SLTRAIN ? lm_path_of(", \"sp_ratio\": %.12g", layers->sp_ratio) : (lm_path){0};
    return lm_refuse(err,
                     "%s: its factors cannot be merged, as it states no scale; train them as they are with "
                     "lm-train --peft_model %s --rank %" PRId64 ", or add to its config.json \"" LM_LAYERS_KEY
                     "\": {\"form\": \"%s\", \"rank\": %" PRId64 "%s, \"scale\": LORA_ALPHA_OVER_RANK}",
                     source->folder.text, lm_layer_form_names[layers->form], layers->rank,
                     lm_layer_form_names[layers->form], layers->rank, ratio.text);
}

static lm_status add_factors(lm_model_source *source, float *dense, const lm_linear *stored, lm_error *err) {
    int outputs = (int)stored->outputs, inputs = (int)stored->inputs, rank = (int)stored->rank;
    float scale;
    LM_TRY(read_scale(source, &scale, stored, err));
    float *a = lm_alloc(stored->rank * (stored->inputs + stored->outputs), sizeof *a),
          *b = a + stored->rank * stored->inputs;
    lm_status status = lm_model_source_read(source, a, stored->parts[LM_PART_A], err);
    if (!status) status = lm_model_source_read(source, b, stored->parts[LM_PART_B], err);
    if (!status)
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, outputs, inputs, rank, scale, b, rank, a, inputs, 1,
                    dense, inputs);
    free(a);
    return status;
}

static lm_status add_sparse(lm_model_source *source, float *dense, const lm_parameter *stored, lm_error *err) {
    int64_t count = stored->slice.region.cols;
    float *values = lm_alloc(count, sizeof *values);
    int32_t *places = lm_alloc(count, sizeof *places);
    lm_status status = lm_model_source_read(source, values, stored, err);
    if (!status) status = lm_model_source_read_support(source, places, stored, err);
    for (int64_t i = 0; i < count && !status; i++)
        dense[places[i]] += values[i];
    free(places);
    free(values);
    return status;
}

lm_status lm_model_source_read_merged(lm_model_source *source, float *values, const lm_parameter *parameter,
                                      lm_error *err) {
    assert(parameter->part == LM_PART_WEIGHT);
    if (!parameter->linear) return lm_model_source_read(source, values, parameter, err);
    const lm_linear *stored = &source->parameters.linears[parameter->linear->index];
    if (stored->parts[LM_PART_WEIGHT])
        LM_TRY(lm_model_source_read(source, values, parameter, err));
    else
        memset(values, 0, (size_t)(stored->outputs * stored->inputs) * sizeof *values);
    if (stored->parts[LM_PART_A]) LM_TRY(add_factors(source, values, stored, err));
    return stored->parts[LM_PART_SPARSE_VALUES] ? add_sparse(source, values, stored->parts[LM_PART_SPARSE_VALUES], err)
                                                : LM_OK;
}
