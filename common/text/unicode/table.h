/* What Hugging Face's library knows of each character. Its parts follow several versions of Unicode, from 8 to 17, and
 * the libraries of a machine follow yet others; with this table the ids are the same on every machine. */
#pragma once

#include <stdint.h>

/* Each run is its first code point << LM_PROPERTY_BITS | its properties, and lasts until the next. */
enum { LM_PROPERTY_BITS = 11 };
extern const uint32_t lm_property_runs[];
extern const int lm_property_run_count;

/* The lower case of first, first + stride, ... last is `shift` code points further on. */
typedef struct {
    int32_t first, last, stride, shift;
} lm_case_run;

extern const lm_case_run lm_case_runs[];
extern const int lm_case_run_count;
