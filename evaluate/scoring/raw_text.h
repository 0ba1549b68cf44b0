/* Text as a corpus in memory, with the documents and ids that lm-tokenize would give it. */
#pragma once

#include "common/documents/reading.h"
#include "evaluate/loading.h"
#include "evaluate/scoring/eval_loader.h"

/* Whether the path, or the first match of a pattern, is something else than token data. "-" is. */
bool lm_is_raw_text(const char *path);

/* Collective, with the same status on all ranks. Needs the loading's tokenizer. It stops reading once it has all that
 * the spec will take. */
LM_CHECKED lm_status lm_raw_text_read(lm_corpus *corpus, const char *path, const lm_reading *reading,
                                      const lm_eval_spec *spec, const lm_loading *loading, lm_error *err);
