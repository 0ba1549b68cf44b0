/* The key of config.json that states the form of the linear layers. A dense model has none. */
#pragma once

#include "common/model/config/config.h"

#define LM_LAYERS_KEY "lmsuite_layers"

/* This refuses linear layers that do not fit this model. The message starts with an option's name. */
LM_CHECKED lm_status lm_model_config_check_linear(const lm_model_config *config, lm_error *err);

/* This sets config->linear from the object under LM_LAYERS_KEY, and removes the members that it has read. */
LM_CHECKED lm_status lm_layers_key_read(lm_model_config *config, json_t *object, lm_error *err);
json_t *lm_layers_key_json(const lm_linear_config *linear);
