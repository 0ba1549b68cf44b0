/* ReLoRA's --training_config takes options in a YAML file, which this reads with libyaml. */
#pragma once

#include "common/base/json.h"

/* The file is one mapping, of at most LM_SMALL_JSON_BYTES, and *options becomes an object of texts and nulls. A value
 * is a scalar, or a list of scalars, which are joined by commas. After a success, the caller releases *options. */
LM_CHECKED lm_status lm_yaml_config_load(json_t **options, const char *path, lm_error *err);
