/* These checks see to it that no key of config.json is silently lost: it is read, known to be harmless, or refused. */
#pragma once

#include "common/model/config/config.h"

/* The first two checks apply to every config, and take the file with RoPE's keys flattened. One refuses a near miss of
 * a key that is absent, and the other a feature that is not implemented. */
LM_CHECKED lm_status lm_config_check_spelling(json_t *file, lm_error *err);
LM_CHECKED lm_status lm_config_check_supported(const lm_model_config *config, const json_t *file, lm_error *err);

/* The other two take the file as it was written. One refuses what transformers would read differently, and the other
 * refuses what neither transformers nor lmsuite would read. */
LM_CHECKED lm_status lm_config_check_published(const lm_model_config *config, const json_t *file, lm_error *err);
LM_CHECKED lm_status lm_config_check_unread(const lm_model_config *config, const json_t *file, lm_error *err);
