/* Models that others saved: what is recognised, and whether the tensors are those that config.json describes. */
#pragma once

#include "common/model/source.h"

/* For a path with no model that can be read. Says what it holds instead. */
LM_CHECKED lm_status lm_import_refuse(const char *path, lm_error *err);

/* Opens the weights of a source that has its config, and reads off them the layers that it does not state. */
LM_CHECKED lm_status lm_import_weights(lm_model_source *source, lm_error *err);
