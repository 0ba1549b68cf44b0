#include "evaluate/compare/sheet.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "common/base/memory.h"
#include "common/base/paths.h"
#include "kernels/counts.h"

int lm_next_character(int32_t *character, const char *text) {
    int bytes = (int)utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)strnlen(text, 4), character);
    return bytes > 0 ? bytes : 1;
}

/* The unprintable characters are the controls, those that reorder a line, and those that XML forbids. */
static bool is_unprintable(int32_t c) {
    return c < ' ' || (c >= 0x7f && c < 0xa0) || (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069) ||
           c == 0xfffe || c == 0xffff;
}

char *lm_printable(const char *text) {
    char *line = lm_alloc((int64_t)strlen(text) + 1, 1), *end = line;
    for (int32_t character, bytes; *text; text += bytes) {
        bytes = lm_next_character(&character, text);
        end = is_unprintable(character) ? stpcpy(end, "?") : mempcpy(end, text, (size_t)bytes);
    }
    return line;
}

/* The width is in a terminal's cells. */
static int text_width(const char *text) {
    int width = 0;
    for (int32_t character; *text; width += utf8proc_charwidth(character))
        text += lm_next_character(&character, text);
    return width;
}

lm_sheet_cell *lm_sheet_add_column(lm_sheet *sheet, const char *group, const char *heading, bool is_text) {
    int64_t capacity = sheet->column_count;
    sheet->columns = lm_grow(sheet->columns, &capacity, sheet->column_count + 1, sizeof *sheet->columns);
    lm_sheet_cell *cells = lm_alloc(sheet->rows, sizeof *cells);
    sheet->columns[sheet->column_count++] = (lm_sheet_column){group, heading, is_text, cells};
    return cells;
}

void lm_sheet_free(lm_sheet *sheet) {
    for (int i = 0; i < sheet->column_count; i++) {
        for (int row = 0; row < sheet->rows; row++)
            free(sheet->columns[i].cells[row].text);
        free(sheet->columns[i].cells);
    }
    free(sheet->columns);
}

/* Row -1 has the heading, after its group's. */
static lm_path text_at(const lm_sheet_column *column, int row) {
    if (row >= 0) return lm_path_of("%s", column->cells[row].text);
    return column->group ? lm_path_of("%s %s", column->group, column->heading) : lm_path_of("%s", column->heading);
}

static void write_aligned(FILE *out, const lm_sheet *sheet) {
    int *widths = lm_alloc(sheet->column_count, sizeof *widths);
    for (int row = -1; row < sheet->rows; row++)
        for (int i = 0; i < sheet->column_count; i++)
            widths[i] = (int)lm_max(widths[i], text_width(text_at(&sheet->columns[i], row).text));
    for (int row = -1; row < sheet->rows; row++)
        for (int i = 0; i < sheet->column_count; i++) {
            lm_path text = text_at(&sheet->columns[i], row);
            int gap = widths[i] - text_width(text.text), before = sheet->columns[i].is_text ? 0 : gap;
            fprintf(out, "%*s%s%*s%s", before, "", text.text, gap - before, "",
                    i + 1 < sheet->column_count ? "  " : "\n");
        }
    free(widths);
}

static void write_markdown(FILE *out, const lm_sheet *sheet) {
    for (int row = -1; row < sheet->rows; row++) {
        for (int i = 0; i < sheet->column_count; i++) {
            lm_path text = text_at(&sheet->columns[i], row);
            fputs("| ", out);
            for (const char *at = text.text; *at; at++)
                fprintf(out, strchr("\\`*_[]<>|&~$:@#", *at) ? "\\%c" : "%c", *at);
            fputc(' ', out);
        }
        fputs("|\n", out);
        for (int i = 0; row < 0 && i <= sheet->column_count; i++)
            fputs(i == sheet->column_count ? "|\n" : sheet->columns[i].is_text ? "|---" : "|--:", out);
    }
}

/* A spreadsheet would run a cell that begins like a formula; after an apostrophe it is text. */
void lm_write_csv_text(FILE *out, const char *text) {
    char first = text[strspn(text, " ")];
    fputs(first && strchr("=+-@", first) ? "\"'" : "\"", out);
    for (; *text; text++)
        fprintf(out, *text == '"' ? "%c\"" : "%c", *text);
    fputc('"', out);
}

static void write_csv(FILE *out, const lm_sheet *sheet) {
    for (int row = -1; row < sheet->rows; row++)
        for (int i = 0; i < sheet->column_count; i++) {
            const lm_sheet_column *column = &sheet->columns[i];
            lm_path text = text_at(column, row);
            if (row < 0 ? column->group != NULL : column->is_text)
                lm_write_csv_text(out, text.text);
            else
                fputs(text.text, out);
            fputc(i + 1 < sheet->column_count ? ',' : '\n', out);
        }
}

void lm_sheet_write(FILE *out, const lm_sheet *sheet, lm_table_format format) {
    static void (*const writers[])(FILE *, const lm_sheet *) = {write_aligned, write_markdown, write_csv};
    writers[format](out, sheet);
}
