/* A sheet is a table whose cells are texts. This module writes one in the plain formats, so that users' text stays
 * text. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef enum { LM_TABLE_TEXT, LM_TABLE_MARKDOWN, LM_TABLE_CSV, LM_TABLE_LATEX, LM_TABLE_HTML } lm_table_format;

typedef struct {
    char *text;
    bool is_bold; /* Only LaTeX shows this. */
} lm_sheet_cell;

typedef struct {
    const char *group; /* Neighbours with the same pointer stand under this one heading. It may be NULL. */
    const char *heading;
    bool is_text;         /* Text is aligned to the left, and quoted in CSV. */
    lm_sheet_cell *cells; /* [rows] */
} lm_sheet_column;

/* A sheet with only its `rows` set is empty. */
typedef struct {
    lm_sheet_column *columns;
    int rows, column_count;
} lm_sheet;

/* This returns the new column's cells. The caller gives each a text from malloc, which the sheet then owns. */
lm_sheet_cell *lm_sheet_add_column(lm_sheet *sheet, const char *group, const char *heading, bool is_text);
/* The format may be text, Markdown or CSV. */
void lm_sheet_write(FILE *out, const lm_sheet *sheet, lm_table_format format);
void lm_sheet_free(lm_sheet *sheet);

/* This returns the bytes of the first character, which is -1 for a byte that is not UTF-8. */
int lm_next_character(int32_t *character, const char *text);
/* This returns one line of valid UTF-8, with '?' for what a terminal would obey. The caller frees it. */
char *lm_printable(const char *text);
/* This writes one quoted field, without a comma. */
void lm_write_csv_text(FILE *out, const char *text);
