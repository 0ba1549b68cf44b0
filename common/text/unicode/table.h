/* This table holds what Hugging Face's library knows of each character. Its parts follow several versions of Unicode,
 * from 8 to 17, and the libraries of a machine follow yet others; with this table the ids are the same on every
 * machine. */
#pragma once

#include "common/text/unicode/properties.h"

/* Each run is its first code point << LM_RUN_VALUE_BITS | its value, and lasts until the next. */
enum { LM_RUN_VALUE_BITS = 11 };
typedef struct {
    const uint32_t *runs;
    int count;
} lm_run_table;

extern const lm_run_table lm_property_table; /* Its values are those of properties.h. */
extern const lm_run_table lm_grapheme_table; /* Its values are graphemes.c's classes. */
/* Its values are 1 + the index in lm_script_names, or 0 for any other script. */
extern const lm_run_table lm_script_table;
extern const char *const lm_script_names[]; /* The list ends with NULL. */

/* A run has the code points from `first` up to `end`. */
typedef struct {
    int32_t first, end;
    unsigned value;
} lm_run;

static inline lm_run lm_run_at(lm_run_table table, int index) {
    uint32_t end = index + 1 < table.count ? table.runs[index + 1] >> LM_RUN_VALUE_BITS : LM_CODE_POINTS;
    return (lm_run){(int32_t)(table.runs[index] >> LM_RUN_VALUE_BITS), (int32_t)end,
                    table.runs[index] & ((1u << LM_RUN_VALUE_BITS) - 1)};
}

/* This fills values[LM_CODE_POINTS]. */
void lm_expand_runs(uint16_t *values, lm_run_table table);

/* The lower case of first, first + stride, ... last is `shift` code points further on. */
typedef struct {
    int32_t first, last, stride, shift;
} lm_case_run;

extern const lm_case_run lm_case_runs[];
extern const int lm_case_run_count;
