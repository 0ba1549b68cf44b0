/* A comparison has a table row for each setting, whose runs differ only in their seeds. */
#pragma once

#include <stdio.h>

#include "evaluate/compare/record.h"

/* What is not known is NaN. */
typedef struct {
    char *name, *method;
    const lm_record *first; /* The others follow by `next_in_row`. */
    int runs, scored_runs;
    double scored_step;        /* This is the last step that all the scored runs have evaluated. */
    double perplexity, spread; /* These are the mean and the sample standard deviation. */
    /* The memory is the highest of the runs, and the others are their means. */
    double tokens, padded_tokens, peak_memory, speed, device_hours;
    double progress; /* The run that is furthest behind has done this fraction. */
} lm_table_row;

typedef struct {
    lm_record *runs;
    lm_table_row *rows; /* The lowest perplexity comes first. */
    int run_count, row_count;
    json_t *warnings; /* These are strings. */
} lm_comparison;

/* These three are called in this order, once the runs are read. */
void lm_comparison_make_rows(lm_comparison *c);
void lm_comparison_label_rows(lm_comparison *c);
void lm_comparison_find_warnings(lm_comparison *c);
void lm_comparison_warn(lm_comparison *c, const char *format, ...) LM_PRINTF(2);

typedef enum { LM_TABLE_TEXT, LM_TABLE_MARKDOWN, LM_TABLE_CSV, LM_TABLE_HTML } lm_table_format;

typedef enum {
    LM_COLUMN_RUN,
    LM_COLUMN_METHOD,
    LM_COLUMN_LR,
    LM_COLUMN_SEEDS,
    LM_COLUMN_TRAINABLE,
    LM_COLUMN_TOKENS,
    LM_COLUMN_PERPLEXITY,
    LM_COLUMN_MEMORY,
    LM_COLUMN_SPEED,
    LM_COLUMN_HOURS,
    LM_COLUMNS
} lm_table_column;

/* Row -1 has the headings. */
lm_path lm_table_cell(const lm_comparison *c, int row, int column);
void lm_write_table(FILE *out, const lm_comparison *c, lm_table_format format);
void lm_write_page(FILE *out, const lm_comparison *c);
void lm_write_picture(FILE *out, const lm_comparison *c);
/* The page and the picture of every release start as these shell patterns say, and are known by that. */
extern const char lm_page_opening[], lm_picture_opening[];

/* This returns one line of valid UTF-8, with '?' for what a terminal would obey. The caller frees it. */
char *lm_printable(const char *text);
