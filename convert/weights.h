/* An export's tensors: model.safetensors, or numbered parts with an index. */
#pragma once

#include "common/model/loading/source.h"

/* Writes the `dense` parameters, merged, with one of them in memory at a time. A part holds up to `max_part_bytes` of
 * tensors, or one tensor that is larger. */
LM_CHECKED lm_status lm_export_weights(const char *folder, lm_model_source *source, const lm_parameters *dense,
                                       lm_dtype dtype, int64_t max_part_bytes, lm_error *err);

/* Whether an export, of any size, has a file of weights by this name. */
bool lm_is_weights_name(const char *name);
