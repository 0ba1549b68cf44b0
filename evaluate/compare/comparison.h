/* A comparison has a table row for each setting, whose runs differ only in their seeds. */
#pragma once

#include <stdio.h>

#include "evaluate/compare/record.h"
#include "evaluate/compare/sheet.h"

/* What is not known is NaN. */
typedef struct {
    char *name, *method;
    char *bare_method;        /* This names the layers and the optimizer alone. */
    char *label;              /* This is what --label calls the row, or NULL. */
    int label_number;         /* This is the index of that --label. */
    char *method_cell;        /* The Method column shows this: the label, or else the method. */
    const char *study_method; /* A sweep gave the method this name. It is empty for other runs. */
    double rank;              /* It is NaN if neither the layers nor the optimizer have one. */
    const lm_record *first;   /* The others follow by `next_in_row`. */
    json_t *model;            /* This is the first run's, or else that of a run with the same flags. It may be NULL. */
    int runs, scored_runs, diverged_runs;
    const char *lr_option; /* This option is the method's main learning rate, and `lr` is its value. */
    double lr;
    double scored_step;        /* This is the last step that all the scored runs have evaluated. */
    double perplexity, spread; /* These are the mean and the sample standard deviation, without diverged runs. */
    double published_perplexity;
    bool published_is_estimate;
    /* The memory is the highest of the runs, and the others are their means. */
    double tokens, padded_tokens, peak_memory, optimizer_bytes, speed, device_hours;
    double progress; /* The run that is furthest behind has done this fraction. */

    /* These two objects hold the setting, with keys such as "lr" and "source lr". Rows of one method share the first,
     * and --best chooses among the values of the second. */
    json_t *fixed, *tuned;
    uint64_t fixed_hash, hash_without_lr; /* The second is that of the other tuned values. */
    int lr_series; /* Rows that differ only in their learning rate have the index of the first of them. */
    /* This is the final score on the seeds that the series shares. It is infinite if one of those diverged, and NaN if
     * the row has not finished. */
    double tuning_perplexity;
    bool is_best; /* --best has kept this row. */
    int size;     /* This is an index into the comparison's `sizes`. */
} lm_table_row;

typedef enum {
    LM_COLUMN_RUN,
    LM_COLUMN_METHOD,
    LM_COLUMN_LR,
    LM_COLUMN_SEEDS,
    LM_COLUMN_TRAINABLE,
    LM_COLUMN_TOKENS,
    LM_COLUMN_PERPLEXITY,
    LM_COLUMN_PUBLISHED,
    LM_COLUMN_STATE,
    LM_COLUMN_MEMORY,
    LM_COLUMN_SPEED,
    LM_COLUMN_HOURS,
    LM_COLUMNS
} lm_table_column;

typedef struct {
    lm_table_column list[LM_COLUMNS];
    int count; /* With none, a table takes those that suit its format. */
} lm_table_columns;

typedef struct {
    bool best, by_size;
    const char *val_set;
    const char *label; /* This has one NAME=TEXT a line. */
    int64_t legacy_rows;
} lm_comparison_options;

typedef struct {
    lm_comparison_options options;
    lm_table_columns columns;
    double table_width; /* A LaTeX table is fitted to so many inches. */
    lm_record *runs;
    /* The first `row_count` rows are shown, with the lowest perplexity first. Those that --best drops follow them. */
    lm_table_row *rows;
    int run_count, row_count, all_row_count;
    json_t *sizes;    /* These strings name the model sizes, the smallest first. */
    json_t *warnings; /* These are strings. */
} lm_comparison;

/* These five are called in this order, once the runs are read. */
void lm_comparison_make_rows(lm_comparison *c);
void lm_comparison_label_rows(lm_comparison *c);
void lm_comparison_find_sizes(lm_comparison *c);
void lm_comparison_find_best(lm_comparison *c);
void lm_comparison_find_warnings(lm_comparison *c);
void lm_comparison_warn(lm_comparison *c, const char *format, ...) LM_PRINTF(2);

/* This gives each row the last --label that names it, and refuses one that names no row. */
LM_CHECKED lm_status lm_comparison_apply_labels(lm_comparison *c, lm_error *err);

/* This reads the names that --columns gives, which commas separate. */
LM_CHECKED lm_status lm_table_columns_parse(lm_table_columns *columns, const char *names, lm_error *err);

/* Row -1 has the headings. */
lm_path lm_table_cell(const lm_comparison *c, int row, int column);
void lm_write_table(FILE *out, const lm_comparison *c, lm_table_format format);
