/* This module decides what becomes of the files that earlier runs left in the output folder.
 *
 * lm-tokenize may replace a token file that it made from the same input. The index records the input's path, so the
 * inputs of separate commands, such as en/train.json and de/train.json, do not overwrite each other's output.
 *
 * An output is finished, and is kept, if its index names these settings and the checksums of the input and the tokens
 * as they are now. No time stamp counts, so copies of both stay finished. */
#pragma once

#include "common/formats/token_writer.h"
#include "tokenize/plan.h"

/* The index can be checked without the tokenizer. Only one thread may run meanwhile. */
LM_CHECKED lm_status lm_check_index_replaceable(const lm_planned_file *file, lm_error *err);

/* This completes the origin with the flaws and the input's path, and publishes the file if it may have its name. */
LM_CHECKED lm_status lm_publish_output(lm_token_writer *writer, const lm_planned_file *file, lm_token_origin origin,
                                       const lm_flaws *flaws, const lm_tokenize_work *work, lm_error *err);

lm_text_counts lm_recorded_counts(const lm_token_index *index, const lm_token_origin *origin);

uint64_t lm_settings_hash(const lm_tokenize_work *work, lm_input_form form);

/* This marks the plan's files that are finished, with their counts, and those that replace an output. It refuses if one
 * that is to be made may not replace what has its name. With work->overwrites none counts as finished. */
LM_CHECKED lm_status lm_examine_earlier_outputs(const lm_tokenize_work *work, lm_error *err);

/* This removes the temporary files that killed runs left of the plan's outputs. */
void lm_remove_leftovers(const lm_tokenize_plan *plan);
