/* This module finds extended grapheme clusters (Unicode's annex 29), with the classes that Hugging Face's library
 * has. */
#pragma once

#include "common/base/buffers.h"

/* This returns where the cluster that starts at `start` ends. `text` is valid UTF-8. */
int64_t lm_grapheme_end(lm_span text, int64_t start);
