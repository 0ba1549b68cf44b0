/* An export's inputs are one model, or several of one architecture and tokenizer. Its weights are their mean. */
#pragma once

#include "common/model/loading/source.h"

enum { LM_MAX_AVERAGED = 256 };

/* Zeroed inputs are closed. */
typedef struct {
    lm_model_source *list; /* [count]; the first has the config and the tokenizer of the export. */
    int count;
} lm_average;

/* This refuses a model that no class of transformers can run, and one that does not fit the first. */
LM_CHECKED lm_status lm_average_open(lm_average *inputs, const char *const *paths, int count, lm_error *err);

/* This reads the mean of a parameter of the dense model, with each input's layers merged first. Rounding `values` to
 * `dtype` then rounds the fp64 mean once. */
LM_CHECKED lm_status lm_average_read(lm_average *inputs, float *values, const lm_parameter *parameter, lm_dtype dtype,
                                     lm_error *err);

void lm_average_close(lm_average *inputs);
