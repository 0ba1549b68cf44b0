/* This module counts and reports what the reading of inputs found. */
#pragma once

#include "common/documents/encoding.h"
#include "common/documents/reading.h"

/* Flaws are what was wrong with an input, and did not stop the reading. */
typedef struct {
    int64_t replaced; /* This many sequences became U+FFFD. */
    int64_t skipped_records, skipped_bytes;
    int64_t cut_files, dropped_files;
} lm_flaws;

void lm_flaws_add(lm_flaws *sum, const lm_flaws *part);

/* Findings start zeroed. */
typedef struct {
    int64_t documents;
    lm_flaws flaws;
    lm_encoding_counts encoding;
    lm_error first_skip; /* It is set if a record was skipped. */
} lm_findings;

void lm_findings_add(lm_findings *sum, const lm_findings *part);

/* This logs what was skipped of one input. `cut` may be NULL. */
void lm_findings_log(const lm_findings *found, const lm_error *cut);

/* Under skip_bad, this turns the refusal of a whole input into a line of the log and a count. */
LM_CHECKED lm_status lm_drop_input(lm_flaws *flaws, lm_status refusal, const lm_reading *reading, const lm_error *err);

/* This logs the totals of a run. */
void lm_flaws_log(const lm_flaws *flaws);
