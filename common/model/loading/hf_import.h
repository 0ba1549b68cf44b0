/* Models that others saved: what is recognised, and whether the tensors are those that config.json describes. */
#pragma once

#include "common/model/loading/source.h"

/* This refuses a path that has no model that can be read, and says what it holds instead. */
LM_CHECKED lm_status lm_hf_import_refuse(const char *path, lm_error *err);

/* This opens the weights of a source that has its config. A form of linear layer that the config does not state is read
 * off the tensors. */
LM_CHECKED lm_status lm_hf_import_weights(lm_model_source *source, lm_error *err);
