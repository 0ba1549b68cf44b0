/* This file writes the table, and users' text in each of its formats. */
#include <math.h>
#include <string.h>
#include <utf8proc.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "evaluate/compare/chart.h"

static int next_character(int32_t *character, const char *text) {
    int bytes = (int)utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)strnlen(text, 4), character);
    return bytes > 0 ? bytes : 1; /* The character of an invalid byte is -1. */
}

/* The unprintable characters are the controls, those that reorder a line, and those that XML forbids. */
static bool is_unprintable(int32_t c) {
    return c < ' ' || (c >= 0x7f && c < 0xa0) || (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069) ||
           c == 0xfffe || c == 0xffff;
}

char *lm_printable(const char *text) {
    char *line = lm_alloc((int64_t)strlen(text) + 1, 1), *end = line;
    for (int32_t character, bytes; *text; text += bytes) {
        bytes = next_character(&character, text);
        end = is_unprintable(character) ? stpcpy(end, "?") : mempcpy(end, text, (size_t)bytes);
    }
    return line;
}

/* The width is in a terminal's cells. */
static int text_width(const char *text) {
    int width = 0;
    for (int32_t character; *text; width += utf8proc_charwidth(character))
        text += next_character(&character, text);
    return width;
}

/* A spreadsheet would run a cell that begins like a formula; after an apostrophe it is text. */
static void write_csv_text(FILE *out, const char *text) {
    char first = text[strspn(text, " ")];
    fputs(first && strchr("=+-@", first) ? "\"'" : "\"", out);
    for (; *text; text++)
        fprintf(out, *text == '"' ? "%c\"" : "%c", *text);
    fputs("\",", out);
}

static void write_csv(FILE *out, const lm_comparison *c) {
    fputs("run,method,lr,seeds,trainable_parameters,tokens,slots,progress,eval_update,perplexity,perplexity_std,"
          "peak_memory_bytes,tokens_per_second,device_hours\n",
          out);
    for (const lm_table_row *r = c->rows; r < c->rows + c->row_count; r++) {
        double numbers[] = {lm_number_in(r->first->options, "lr"),
                            r->runs,
                            r->first->trainable,
                            r->tokens,
                            r->padded_tokens,
                            r->progress,
                            r->scored_step,
                            r->perplexity,
                            r->spread,
                            r->peak_memory,
                            r->speed,
                            r->device_hours};
        write_csv_text(out, r->name);
        write_csv_text(out, r->method);
        for (int i = 0; i < LM_COUNT_OF(numbers); i++) {
            if (isfinite(numbers[i])) fprintf(out, "%.15g", numbers[i]);
            fputc(i + 1 < LM_COUNT_OF(numbers) ? ',' : '\n', out);
        }
    }
}

static const char *const HEADINGS[LM_COLUMNS] = {"Run",    "Method",     "LR",          "Seeds",    "Trainable",
                                                 "Tokens", "Perplexity", "Peak memory", "Tokens/s", "Device-hours"};

static lm_path known(double value, const char *text) {
    return lm_path_of("%s", isfinite(value) ? text : "-");
}

lm_path lm_table_cell(const lm_comparison *c, int row, int column) {
    if (row < 0) return lm_path_of("%s", HEADINGS[column]);
    const lm_table_row *r = &c->rows[row];
    double lr = lm_number_in(r->first->options, "lr"), hours = r->device_hours;
    switch (column) {
    case LM_COLUMN_RUN: return lm_path_of("%s", r->name);
    case LM_COLUMN_METHOD: return lm_path_of("%s", r->method);
    case LM_COLUMN_LR: return known(lr, lm_path_of("%g", lr).text);
    case LM_COLUMN_SEEDS: return lm_path_of("%d", r->runs);
    case LM_COLUMN_TRAINABLE: return known(r->first->trainable, lm_count_text(r->first->trainable).text);
    case LM_COLUMN_TOKENS:
        return lm_path_of(r->progress < 1 ? "%s (%.0f%%)" : "%s", lm_count_text(r->tokens).text,
                          floor(100 * r->progress));
    case LM_COLUMN_PERPLEXITY:
        if (r->perplexity >= 1e6) return lm_path_of("%.2e", r->perplexity);
        return known(r->perplexity,
                     lm_path_of(isnan(r->spread) ? "%.2f" : "%.2f ± %.2f", r->perplexity, r->spread).text);
    case LM_COLUMN_MEMORY: return known(r->peak_memory, lm_bytes_text(r->peak_memory).text);
    case LM_COLUMN_SPEED: return known(r->speed, lm_count_text(r->speed).text);
    default: return known(hours, lm_path_of(hours < 100 ? "%.3g" : "%.0f", hours).text);
    }
}

static void write_aligned(FILE *out, const lm_comparison *c) {
    int widths[LM_COLUMNS] = {0};
    for (int row = -1; row < c->row_count; row++)
        for (int column = 0; column < LM_COLUMNS; column++)
            widths[column] = (int)fmax(widths[column], text_width(lm_table_cell(c, row, column).text));
    for (int row = -1; row < c->row_count; row++)
        for (int column = 0; column < LM_COLUMNS; column++) {
            lm_path text = lm_table_cell(c, row, column);
            int gap = widths[column] - text_width(text.text), before = column > LM_COLUMN_METHOD ? gap : 0;
            fprintf(out, "%*s%s%*s%s", before, "", text.text, gap - before, "", column + 1 < LM_COLUMNS ? "  " : "\n");
        }
}

static void write_markdown(FILE *out, const lm_comparison *c) {
    for (int row = -1; row < c->row_count; row++) {
        for (int column = 0; column < LM_COLUMNS; column++) {
            lm_path text = lm_table_cell(c, row, column);
            fputs("| ", out);
            for (const char *at = text.text; *at; at++)
                fprintf(out, strchr("\\`*_[]<>|&~$:@#", *at) ? "\\%c" : "%c", *at);
            fputc(' ', out);
        }
        fputs("|\n", out);
        for (int column = 0; row < 0 && column <= LM_COLUMNS; column++)
            fputs(column == LM_COLUMNS ? "|\n" : column > LM_COLUMN_METHOD ? "|--:" : "|---", out);
    }
}

static void write_html(FILE *out, const lm_comparison *c) {
    fputs("<table>\n", out);
    for (int row = -1; row < c->row_count; row++) {
        fprintf(out, row < 0 ? "<tr>" : "<tr data-row=\"%d\" tabindex=\"0\">", row);
        for (int column = 0; column < LM_COLUMNS; column++) {
            fputs(row < 0 ? "<th>" : "<td>", out);
            if (row >= 0 && column == LM_COLUMN_RUN) {
                fputs("<svg width=\"30\" height=\"10\">", out);
                lm_write_swatch(out, row, 2, 5);
                fprintf(out, "</svg><i>%d</i>", row + 1);
            }
            lm_write_escaped(out, lm_table_cell(c, row, column).text);
            fputs(row < 0 ? "</th>" : "</td>", out);
        }
        fputs("</tr>\n", out);
    }
    fputs("</table>\n", out);
}

void lm_write_table(FILE *out, const lm_comparison *c, lm_table_format format) {
    static void (*const writers[])(FILE *, const lm_comparison *) = {write_aligned, write_markdown, write_csv,
                                                                     write_html};
    writers[format](out, c);
}
