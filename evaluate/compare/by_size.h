/* Under --by_size, a line of the table joins the rows of one method at each model size. */
#pragma once

#include "evaluate/compare/comparison.h"

typedef struct {
    const lm_comparison *comparison;
    int count, sizes;
    int *rows; /* [sizes, comparison->row_count] */
} lm_size_lines;

lm_size_lines lm_size_lines_match(const lm_comparison *c);
/* For each line, the result has the index of its row of this size, or -1. */
int *lm_size_lines_rows(const lm_size_lines *lines, int size);
/* The caller frees the label. */
char *lm_size_line_label(const lm_size_lines *lines, int line);
void lm_size_lines_free(lm_size_lines *lines);
