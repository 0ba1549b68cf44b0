/* Under --by_size, a line of the table joins the rows of one method at each model size. */
#pragma once

#include "evaluate/compare/comparison.h"

/* The rows differ in this key of their `fixed` or `tuned`. */
typedef struct {
    const char *name;
    bool is_fixed;
} lm_size_key;

typedef struct {
    const lm_comparison *comparison;
    int count, sizes;
    int *rows;         /* [sizes, comparison->row_count] */
    json_t *differing; /* This owns the names of the keys. */
    lm_size_key *keys; /* [key_count] */
    int key_count;
    struct lm_row_traits *traits; /* [the comparison's rows] */
} lm_size_lines;

lm_size_lines lm_size_lines_match(const lm_comparison *c);
/* For each line, the result has the index of its row of this size, or -1. */
int *lm_size_lines_rows(const lm_size_lines *lines, int size);
/* The caller frees the label. */
char *lm_size_line_label(const lm_size_lines *lines, int line);
void lm_size_lines_free(lm_size_lines *lines);
