/* The documents of any inputs, one after another, on the calling thread. */
#pragma once

#include "common/documents/reading.h"

/* The operands are files, folders, pipes or "-". `use` may end the reading early, and well, with LM_STOPPED.
 * What was skipped or replaced is logged. */
LM_CHECKED lm_status lm_read_documents(const char *const *operands, int count, const lm_reading *reading,
                                       lm_document_use *use, void *context, lm_error *err);
