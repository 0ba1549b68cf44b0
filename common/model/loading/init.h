/* A model's first weights, drawn at random or loaded from a source. */
#pragma once

#include "common/model/loading/source.h"

/* This takes the weights in place of the model's own units, as a rank's local shards do. */
typedef struct {
    const void *context;
    bool (*wants)(const void *context, const lm_parameter *p);
    void (*draw)(const void *context, const lm_parameter *p, lm_init init);
    /* `values` has the whole parameter, and may be overwritten. */
    void (*upload)(const void *context, const lm_parameter *p, float *values);
} lm_weight_sink;

/* In these two, the sink may be NULL. Draws follow from model->seed. */
void lm_model_initialize(const lm_model *model, const lm_weight_sink *sink);
/* The source's tensors are taken as they are if it has the model's linear layers, or a special case of
 * them. Otherwise W takes the source's merged matrix, the other parts start anew, and a form without W is refused. */
LM_CHECKED lm_status lm_model_load(const lm_model *model, lm_model_source *source, const lm_weight_sink *sink,
                                   lm_error *err);
/* This says whether loading the source merges its linear layers. */
bool lm_model_merges_source(const lm_model *model, const lm_model_source *source);

/* This rounds `values` in place to the type of `weight`, and uploads them. */
void lm_upload_weight(lm_device *device, lm_tensor weight, float *values);
