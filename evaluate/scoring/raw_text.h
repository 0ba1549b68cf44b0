/* This module makes a corpus in memory from text, with the documents and ids that lm-tokenize would give it. */
#pragma once

#include "common/documents/reading.h"
#include "evaluate/scoring/eval_loader.h"

/* This tells whether the path, or the first match of a pattern, is something other than token data, as "-" is. */
bool lm_is_raw_text(const char *path);

/* This collective, with one status on all ranks, needs the loading's tokenizer. It stops reading once it has all the
 * tokens that `spec` asks for. */
LM_CHECKED lm_status lm_raw_text_read(lm_corpus *corpus, const char *path, const lm_reading *reading,
                                      const lm_eval_spec *spec, const lm_loading *loading, lm_error *err);
