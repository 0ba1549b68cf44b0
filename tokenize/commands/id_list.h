/* This module reads token ids as people paste them. */
#pragma once

#include "common/base/buffers.h"

/* This appends the ids of `text`: numbers between spaces, commas, semicolons, quotes or brackets; what NumPy, PyTorch
 * and transformers print; any output of lm-tokenize encode; or a JSON object with "ids" or "input_ids". The message
 * names no file. */
LM_CHECKED lm_status lm_id_list_parse(lm_ids *ids, lm_span text, lm_error *err);
