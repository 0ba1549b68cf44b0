/* This file says what the table's columns show, and lays them out by row or by model size. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "evaluate/compare/by_size.h"
#include "evaluate/compare/comparison.h"
#include "evaluate/compare/latex.h"
#include "evaluate/compare/plot/lettering.h"
#include "evaluate/compare/plot/style.h"

/* `name` is for --columns, and `short_heading` stands under a model size. */
static const struct {
    const char *name, *heading, *short_heading;
} COLUMNS[LM_COLUMNS] = {
    {"run", "Run", "run"},
    {"method", "Method", "setting"},
    {"lr", "LR", "LR"},
    {"seeds", "Seeds", "seeds"},
    {"trainable", "Trainable", "trainable"},
    {"tokens", "Tokens", "tokens"},
    {"perplexity", "Perplexity", "perplexity"},
    {"published", "Published-style", "published-style"},
    {"state", "Optimizer state", "optimizer state"},
    {"memory", "Peak memory", "peak memory"},
    {"speed", "Tokens/s", "tokens/s"},
    {"hours", "Device-hours", "device-hours"},
};

static bool has_column(const lm_table_columns *columns, int column) {
    for (int i = 0; i < columns->count; i++)
        if ((int)columns->list[i] == column) return true;
    return false;
}

lm_status lm_table_columns_parse(lm_table_columns *columns, const char *names, lm_error *err) {
    *columns = (lm_table_columns){0};
    for (const char *at = names; at;) {
        lm_path name = lm_path_of("%.*s", (int)strcspn(at, ","), at), known = {""};
        int column = 0;
        for (; column < LM_COLUMNS && strcmp(name.text, COLUMNS[column].name) != 0; column++)
            known = lm_path_of("%s %s", known.text, COLUMNS[column].name);
        if (column == LM_COLUMNS)
            return lm_refuse(err, "--columns: '%s' is no column; choose from%s", name.text, known.text);
        if (!has_column(columns, column)) columns->list[columns->count++] = (lm_table_column)column;
        at = strchr(at, ',') ? strchr(at, ',') + 1 : NULL;
    }
    return LM_OK;
}

static lm_path known(double value, const char *text) {
    return lm_path_of("%s", isfinite(value) ? text : "-");
}

static lm_path perplexity_text(double mean, double spread) {
    if (mean >= 1e6) return lm_path_of("%.2e", mean);
    return known(mean, lm_path_of(isnan(spread) ? "%.2f" : "%.2f ± %.2f", mean, spread).text);
}

static lm_path cell_text(const lm_table_row *r, int column) {
    double hours = r->device_hours;
    switch (column) {
    case LM_COLUMN_RUN: return lm_path_of("%s", r->name);
    case LM_COLUMN_METHOD: return lm_path_of("%s", r->method_cell);
    case LM_COLUMN_LR: return known(r->lr, lm_path_of("%g", r->lr).text);
    case LM_COLUMN_SEEDS: return lm_path_of("%d", r->runs);
    case LM_COLUMN_TRAINABLE: return known(r->first->trainable, lm_count_text(r->first->trainable).text);
    case LM_COLUMN_TOKENS:
        return lm_path_of(r->progress < 1 ? "%s (%.0f%%)" : "%s", lm_count_text(r->tokens).text,
                          floor(100 * r->progress));
    case LM_COLUMN_PERPLEXITY:
        if (r->diverged_runs == r->runs) return lm_path_of("diverged");
        return lm_path_of(r->diverged_runs > 0 ? "%s (%d diverged)" : "%s",
                          perplexity_text(r->perplexity, r->spread).text, r->diverged_runs);
    case LM_COLUMN_PUBLISHED:
        return known(r->published_perplexity, lm_path_of("%s%s", r->published_is_estimate ? "≈" : "",
                                                         perplexity_text(r->published_perplexity, NAN).text)
                                                  .text);
    case LM_COLUMN_STATE: return known(r->optimizer_bytes, lm_bytes_text(r->optimizer_bytes).text);
    case LM_COLUMN_MEMORY: return known(r->peak_memory, lm_bytes_text(r->peak_memory).text);
    case LM_COLUMN_SPEED: return known(r->speed, lm_count_text(r->speed).text);
    default: return known(hours, lm_path_of(hours < 100 ? "%.3g" : "%.0f", hours).text);
    }
}

lm_path lm_table_cell(const lm_comparison *c, int row, int column) {
    return row < 0 ? lm_path_of("%s", COLUMNS[column].heading) : cell_text(&c->rows[row], column);
}

/* A column may have several fields in CSV. Programs read them by position, so a new one goes last. */
typedef struct {
    const char *name;
    lm_table_column column;
    double number;
    const char *text; /* A field with a text has no number. */
} csv_field;

enum { CSV_FIELDS = 19 };

static csv_field csv_field_of(const lm_table_row *r, int index) {
    const csv_field fields[CSV_FIELDS] = {
        {"run", LM_COLUMN_RUN, .text = r->name},
        {"method", LM_COLUMN_METHOD, .text = r->method_cell},
        {"lr", LM_COLUMN_LR, r->lr},
        {"seeds", LM_COLUMN_SEEDS, r->runs},
        {"trainable_parameters", LM_COLUMN_TRAINABLE, r->first->trainable},
        {"tokens", LM_COLUMN_TOKENS, r->tokens},
        {"slots", LM_COLUMN_TOKENS, r->padded_tokens},
        {"progress", LM_COLUMN_TOKENS, r->progress},
        {"eval_update", LM_COLUMN_PERPLEXITY, r->scored_step},
        {"perplexity", LM_COLUMN_PERPLEXITY, r->perplexity},
        {"perplexity_std", LM_COLUMN_PERPLEXITY, r->spread},
        {"peak_memory_bytes", LM_COLUMN_MEMORY, r->peak_memory},
        {"tokens_per_second", LM_COLUMN_SPEED, r->speed},
        {"device_hours", LM_COLUMN_HOURS, r->device_hours},
        {"optimizer_state_bytes", LM_COLUMN_STATE, r->optimizer_bytes},
        {"published_perplexity", LM_COLUMN_PUBLISHED, r->published_perplexity},
        {"diverged_seeds", LM_COLUMN_PERPLEXITY, r->diverged_runs},
        {"lr_option", LM_COLUMN_LR, .text = r->lr_option},
        {"published_is_estimate", LM_COLUMN_PUBLISHED,
         isnan(r->published_perplexity) ? NAN : (double)r->published_is_estimate},
    };
    return fields[index];
}

/* A block is a set of columns for a list of rows: the whole table, or one model size's part of it. */
typedef struct {
    const lm_comparison *comparison;
    const char *size;
    const int *rows; /* Each line of the sheet has the index of a row, or -1. */
    lm_table_columns columns;
} block;

static const lm_table_row *row_in(const block *b, int line) {
    return b->rows[line] < 0 ? NULL : &b->comparison->rows[b->rows[line]];
}

static void add_csv_field(lm_sheet *sheet, const block *b, int index) {
    csv_field field = csv_field_of(b->comparison->rows, index);
    if (!has_column(&b->columns, field.column)) return;
    lm_sheet_cell *cells = lm_sheet_add_column(sheet, b->size, field.name, field.text != NULL);
    for (int i = 0; i < sheet->rows; i++) {
        field = row_in(b, i) ? csv_field_of(row_in(b, i), index) : (csv_field){.text = ""};
        cells[i].text = field.text
                            ? lm_printable(field.text)
                            : lm_format("%s", isfinite(field.number) ? lm_path_of("%.15g", field.number).text : "");
    }
}

static bool is_early(const lm_table_row *row) {
    return row->scored_step < row->first->last_step;
}

/* The lowest of these figures is the best of its column. A row without a final score from every seed has none. */
static double contested_figure(const lm_table_row *row, int column) {
    if (!row || is_early(row) || row->diverged_runs > 0) return NAN;
    return column == LM_COLUMN_PERPLEXITY  ? row->perplexity
           : column == LM_COLUMN_PUBLISHED ? row->published_perplexity
           : column == LM_COLUMN_STATE     ? row->optimizer_bytes
                                           : NAN;
}

static void add_column(lm_sheet *sheet, const block *b, int column) {
    lm_sheet_cell *cells = lm_sheet_add_column(
        sheet, b->size, b->size ? COLUMNS[column].short_heading : COLUMNS[column].heading, column <= LM_COLUMN_METHOD);
    double lowest = NAN, highest = NAN;
    for (int i = 0; i < sheet->rows; i++) {
        lowest = fmin(lowest, contested_figure(row_in(b, i), column));
        highest = fmax(highest, contested_figure(row_in(b, i), column));
    }
    /* An early score must not pass for a final one where no other column shows the progress. */
    bool marks_early = column == LM_COLUMN_PERPLEXITY && !has_column(&b->columns, LM_COLUMN_TOKENS);
    for (int i = 0; i < sheet->rows; i++) {
        const lm_table_row *row = row_in(b, i);
        cells[i].text = row && marks_early && is_early(row)
                            ? lm_format("%s (step %.0f)", cell_text(row, column).text, row->scored_step)
                            : lm_format("%s", row ? cell_text(row, column).text : "-");
        cells[i].is_bold = lowest < highest && contested_figure(row, column) == lowest;
    }
}

static void add_block(lm_sheet *sheet, const block *b, lm_table_format format) {
    for (int i = 0; format == LM_TABLE_CSV && i < CSV_FIELDS; i++)
        add_csv_field(sheet, b, i);
    for (int i = 0; format != LM_TABLE_CSV && i < b->columns.count; i++)
        add_column(sheet, b, b->columns.list[i]);
}

static bool has_published(const lm_comparison *c) {
    for (int i = 0; i < c->row_count; i++)
        if (!isnan(c->rows[i].published_perplexity)) return true;
    return false;
}

/* A table for a paper has few columns, since a page is narrow. */
static lm_table_columns default_columns(const lm_comparison *c, lm_table_format format) {
    bool lacks_state = false;
    for (int i = 0; i < c->row_count; i++)
        lacks_state |= isnan(c->rows[i].optimizer_bytes);
    bool is_latex = format == LM_TABLE_LATEX, is_short = c->options.by_size || is_latex;
    bool shows_published = has_published(c) && !c->options.by_size;
    lm_table_columns columns = {0};
    for (int column = 0; column < LM_COLUMNS; column++) {
        bool is_shown = !is_short;
        switch (column) {
        case LM_COLUMN_METHOD:
        case LM_COLUMN_LR:
        case LM_COLUMN_SEEDS: is_shown = !c->options.by_size; break;
        case LM_COLUMN_PERPLEXITY:
        case LM_COLUMN_STATE: is_shown = true; break;
        case LM_COLUMN_PUBLISHED: is_shown = format == LM_TABLE_CSV || shows_published; break;
        case LM_COLUMN_MEMORY: is_shown = !is_latex || lacks_state || !(c->options.by_size || shows_published); break;
        default: break;
        }
        if (is_shown) columns.list[columns.count++] = (lm_table_column)column;
    }
    return columns;
}

static lm_sheet sheet_by_row(const lm_comparison *c, lm_table_format format, lm_table_columns columns) {
    lm_sheet sheet = {.rows = c->row_count};
    int *rows = lm_alloc(c->row_count, sizeof *rows);
    for (int i = 0; i < c->row_count; i++)
        rows[i] = i;
    add_block(&sheet, &(block){c, NULL, rows, columns}, format);
    free(rows);
    return sheet;
}

static lm_sheet sheet_by_size(const lm_comparison *c, lm_table_format format, lm_table_columns columns) {
    lm_size_lines lines = lm_size_lines_match(c);
    lm_sheet sheet = {.rows = lines.count};
    lm_sheet_cell *labels = lm_sheet_add_column(&sheet, NULL, format == LM_TABLE_CSV ? "method" : "Method", true);
    for (int i = 0; i < lines.count; i++)
        labels[i].text = lm_size_line_label(&lines, i);
    for (int size = 0; size < lines.sizes; size++) {
        const char *name = json_string_value(json_array_get(c->sizes, (size_t)size));
        add_block(&sheet, &(block){c, name, lm_size_lines_rows(&lines, size), columns}, format);
    }
    lm_size_lines_free(&lines);
    return sheet;
}

/* The page lists every row with its curves, whatever the printed table shows. */
static void write_html(FILE *out, const lm_comparison *c) {
    fputs("<table>\n", out);
    for (int row = -1; row < c->row_count; row++) {
        fprintf(out, row < 0 ? "<tr>" : "<tr data-row=\"%d\" tabindex=\"0\">", row);
        for (int column = 0; column < LM_COLUMNS; column++) {
            if (column == LM_COLUMN_PUBLISHED && !has_published(c)) continue;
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
    if (format == LM_TABLE_HTML) {
        write_html(out, c);
        return;
    }
    lm_table_columns columns = c->columns.count > 0 ? c->columns : default_columns(c, format);
    lm_sheet sheet = (c->options.by_size ? sheet_by_size : sheet_by_row)(c, format, columns);
    if (format == LM_TABLE_LATEX)
        lm_latex_write(out, &sheet, c->table_width);
    else
        lm_sheet_write(out, &sheet, format);
    lm_sheet_free(&sheet);
}
