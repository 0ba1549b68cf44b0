/* lm-convert may replace only the files of an earlier export, as it left them. An export's config.json lists their
 * checksums, and has one of its own. */
#pragma once

#include "common/base/paths.h"

/* This tells whether an export, of any size, has a file of weights by this name. */
bool lm_is_weights_name(const char *name);

/* An export into a folder that exists is drafted under a temporary name of this path. */
lm_path lm_export_draft_stem(const char *output);

/* While the files of a draft move in, the earlier config.json waits here. With the draft's own, it proves the files of
 * both exports after a kill. */
lm_path lm_export_earlier_config(const char *draft);

/* This adds the list to the config.json of a draft that is otherwise complete. */
LM_CHECKED lm_status lm_export_list_files(const char *draft, lm_error *err);

/* This checks every file that an export would overwrite or delete. The model card is neither if it was edited. */
LM_CHECKED lm_status lm_export_check_replaceable(const char *output, bool has_tokenizer, lm_error *err);
