/* This module divides the row groups of a Parquet or Arrow file among processes, and among threads that decode at once.
 *
 * A part is a range of row groups, which becomes a hidden token file in the output folder. The process that finds all
 * parts there joins them into the bytes that one thread would have written, and removes them. So no process waits for
 * another, and the tasks of a job array may run at different times. */
#pragma once

#include "tokenize/plan.h"

/* This tokenizes the plan's files that are not finished, whole or in parts, and sets their counts. The counts of a
 * shared file are those of this process's parts, and only the process that joins them counts the file itself. */
LM_CHECKED lm_status lm_tokenize_in_parts(const lm_tokenize_work *work, lm_error *err);
