/* What TensorBoard's events say, in its protocol buffers. events.h keeps their files. */
#pragma once

#include "common/base/json.h"
#include "train/records/wire.h"

enum { LM_EVENT_STEP_OFFSET = 10 }; /* in our events: after the time, and the step's own key */

/* Both add to a summary: a text, or each number of a line of the metrics. */
void lm_put_text(lm_wire *summary, const char *tag, const char *text);
void lm_put_scalars(lm_wire *summary, json_t *line);

/* Both add framed events: those that open a file, or one that takes over the summary. */
void lm_put_opening(lm_wire *records, int64_t step, const json_t *settings);
void lm_put_summary(lm_wire *records, int64_t step, lm_wire *summary);
