/* An export is a model as a Hugging Face folder: config.json, generation_config.json, the weights, the tokenizer and a
 * card. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

typedef struct {
    int dtype;              /* It is LM_F32, LM_BF16 or LM_F16. */
    int64_t max_shard_size; /* It is in bytes. */
    const char *tokenizer_path;
    bool average;
} lm_export_options;

/* This exports the mean of the `count` inputs. `output` may exist. An earlier export there is replaced, and any other
 * file in the way is refused. */
LM_CHECKED lm_status lm_export(const char *output, const char *const *paths, int count,
                               const lm_export_options *options, lm_error *err);
