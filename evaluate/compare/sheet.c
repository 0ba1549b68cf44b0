#include "evaluate/compare/sheet.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "common/base/memory.h"
#include "common/base/paths.h"
#include "kernels/counts.h"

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

/* The LaTeX is ASCII, and needs no font or package but booktabs, so it compiles in any paper's preamble. */

/* The default fonts have other glyphs at the codes of some ASCII characters. A row's first [ or * would be an argument
 * of the \\ before it, and braces also keep -- and '' from becoming ligatures. */
static const char *latex_symbol(int32_t character) {
    static const struct {
        int32_t character;
        const char *latex;
    } symbols[] = {
        {'#', "\\#"},
        {'$', "$\\$$"},
        {'%', "\\%"},
        {'&', "\\&"},
        {'_', "\\_"},
        {'{', "\\{"},
        {'}', "\\}"},
        {'\\', "\\textbackslash{}"},
        {'^', "\\textasciicircum{}"},
        {'~', "\\textasciitilde{}"},
        {'<', "\\textless{}"},
        {'>', "\\textgreater{}"},
        {'|', "\\textbar{}"},
        {'"', "\\texttt{\\char34}"},
        {'[', "{[}"},
        {'*', "{*}"},
        {'`', "{}`{}"},
        {'\'', "'{}"},
        {U'±', "$\\pm$"},
        {U'×', "$\\times$"},
        {U'µ', "$\\mu$"},
        {U'→', "$\\to$"},
        {U'–', "\\textendash{}"},
        {U'—', "\\textemdash{}"},
        {U'’', "'{}"},
        {U'ß', "\\ss{}"},
        {U'æ', "\\ae{}"},
        {U'Æ', "\\AE{}"},
        {U'œ', "\\oe{}"},
        {U'Œ', "\\OE{}"},
        {U'ø', "\\o{}"},
        {U'Ø', "\\O{}"},
        {U'ł', "\\l{}"},
        {U'Ł', "\\L{}"},
        {U'ı', "\\i{}"},
        {U'Γ', "$\\Gamma$"},
        {U'Δ', "$\\Delta$"},
        {U'Θ', "$\\Theta$"},
        {U'Λ', "$\\Lambda$"},
        {U'Π', "$\\Pi$"},
        {U'Σ', "$\\Sigma$"},
        {U'Φ', "$\\Phi$"},
        {U'Ψ', "$\\Psi$"},
        {U'Ω', "$\\Omega$"},
    };
    static const char *const greek[] = {"$\\alpha$",   "$\\beta$",   "$\\gamma$",    "$\\delta$", "$\\varepsilon$",
                                        "$\\zeta$",    "$\\eta$",    "$\\theta$",    "$\\iota$",  "$\\kappa$",
                                        "$\\lambda$",  "$\\mu$",     "$\\nu$",       "$\\xi$",    "$o$",
                                        "$\\pi$",      "$\\rho$",    "$\\varsigma$", "$\\sigma$", "$\\tau$",
                                        "$\\upsilon$", "$\\varphi$", "$\\chi$",      "$\\psi$",   "$\\omega$"};
    for (int i = 0; i < LM_COUNT_OF(symbols); i++)
        if (symbols[i].character == character) return symbols[i].latex;
    int64_t letter = (int64_t)character - U'α';
    return letter >= 0 && letter < LM_COUNT_OF(greek) ? greek[letter] : NULL;
}

/* This returns false unless the character is an ASCII letter under one of TeX's accents. */
static bool write_accented(FILE *out, int32_t character) {
    static const int32_t marks[] = {0x300, 0x301, 0x302, 0x303, 0x304, 0x306, 0x307, 0x308, 0x30a, 0x30b, 0x30c, 0x327};
    static const char accents[] = "`'^~=u.\"rHvc";
    int32_t parts[2];
    if (utf8proc_decompose_char(character, parts, 2, UTF8PROC_DECOMPOSE, NULL) != 2 || parts[0] < 'A' || parts[0] > 'z')
        return false;
    for (int i = 0; i < LM_COUNT_OF(marks); i++)
        if (marks[i] == parts[1])
            return fprintf(out, parts[0] == 'i' ? "\\%c{\\%c}" : "\\%c{%c}", accents[i], parts[0]) > 0;
    return false;
}

/* A character that pdflatex cannot set is given by its code point, so that different names stay different. */
static void write_latex_text(FILE *out, const char *text) {
    char *composed = (char *)utf8proc_NFC((const uint8_t *)text);
    const char *at = composed ? composed : text;
    for (int32_t character; *at;) {
        at += next_character(&character, at);
        if (latex_symbol(character))
            fputs(latex_symbol(character), out);
        else if (character >= ' ' && character < 0x7f)
            fprintf(out, character == '-' && *at == '-' ? "%c{}" : "%c", character);
        else if (!write_accented(out, character))
            fprintf(out, "{[}U+%04" PRIX32 "]", (uint32_t)character);
    }
    free(composed);
}

/* A heading takes two lines where it can, since a page is narrow. */
static void write_latex_heading(FILE *out, const lm_sheet_column *column) {
    const char *gap = strpbrk(column->heading, " -");
    if (!gap) {
        write_latex_text(out, column->heading);
        return;
    }
    fputs("\\shortstack[r]{\\strut ", out);
    write_latex_text(out, lm_path_of("%.*s", (int)(gap - column->heading) + (*gap == '-'), column->heading).text);
    fputs("\\cr\\vphantom{l}", out);
    write_latex_text(out, gap + 1);
    fputc('}', out);
}

static int group_width(const lm_sheet *sheet, int first) {
    int end = first + 1;
    while (end < sheet->column_count && sheet->columns[end].group == sheet->columns[first].group)
        end++;
    return sheet->columns[first].group ? end - first : 1;
}

static void write_latex_groups(FILE *out, const lm_sheet *sheet) {
    for (int i = 0; i < sheet->column_count; i += group_width(sheet, i)) {
        if (i > 0) fputs(" & ", out);
        if (!sheet->columns[i].group) continue;
        fprintf(out, "\\multicolumn{%d}{c}{", group_width(sheet, i));
        write_latex_text(out, sheet->columns[i].group);
        fputc('}', out);
    }
    fputs(" \\\\\n", out);
    for (int i = 0; i < sheet->column_count; i += group_width(sheet, i))
        if (sheet->columns[i].group) fprintf(out, "\\cmidrule(lr){%d-%d}\n", i + 1, i + group_width(sheet, i));
}

static void write_latex(FILE *out, const lm_sheet *sheet) {
    fputs("% This table needs \\usepackage{booktabs}.\n\\begin{tabular}{", out);
    for (int i = 0; i < sheet->column_count; i++)
        fputc(sheet->columns[i].is_text ? 'l' : 'r', out);
    fputs("}\n\\toprule\n", out);
    if (sheet->columns[sheet->column_count - 1].group) write_latex_groups(out, sheet);
    for (int row = -1; row < sheet->rows; row++) {
        for (int i = 0; i < sheet->column_count; i++) {
            const lm_sheet_column *column = &sheet->columns[i];
            bool is_bold = row >= 0 && column->cells[row].is_bold;
            if (is_bold) fputs("\\textbf{", out);
            if (row < 0)
                write_latex_heading(out, column);
            else
                write_latex_text(out, column->cells[row].text);
            fprintf(out, "%s%s", is_bold ? "}" : "", i + 1 < sheet->column_count ? " & " : " \\\\\n");
        }
        if (row < 0) fputs("\\midrule\n", out);
    }
    fputs("\\bottomrule\n\\end{tabular}\n", out);
}

void lm_sheet_write(FILE *out, const lm_sheet *sheet, lm_table_format format) {
    static void (*const writers[])(FILE *, const lm_sheet *) = {write_aligned, write_markdown, write_csv, write_latex};
    writers[format](out, sheet);
}
