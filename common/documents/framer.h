/* This module finds where records start and end in a stream that arrives in parts. This is the serial step, so it looks
 * only at line ends, or in an array at quotes, brackets and commas. Checking a record is left to record.h. */
#pragma once

#include "common/documents/chunk.h"

typedef enum { LM_OUTSIDE_ARRAY, LM_BEFORE_ELEMENT, LM_IN_ELEMENT, LM_IN_STRING } lm_array_state;

/* Offsets count from the start of the stream. */
typedef struct {
    lm_input_form form;
    lm_text_split split;
    const char *separator;
    /* The chunk's first byte lies here. The caller may drop bytes before `start`, or those of a long record. */
    int64_t base;
    int64_t at; /* This is the next byte to look at. */
    int64_t line, line_start;
    int64_t start, start_line, start_column; /* The open record starts here. */
    lm_array_state state;
    int64_t depth;
    uint8_t first_element; /* This is the first byte of the array's first element. */
} lm_framer;

lm_framer lm_framer_of(lm_input_form form, const lm_reading *reading);

/* This adds a frame for each record that ends in the chunk's new bytes. It marks the chunk cut if an array cannot go
 * on. */
void lm_framer_scan(lm_framer *framer, lm_chunk *chunk);

/* The stream ends with the chunk, and so does the open record. */
void lm_framer_finish(lm_framer *framer, lm_chunk *chunk);
