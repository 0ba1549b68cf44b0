#include "evaluate/compare/latex.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "common/base/memory.h"
#include "common/base/paths.h"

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
        {U'≈', "$\\approx$"},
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
        at += lm_next_character(&character, at);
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

/* Widths */

/* Widths are in points of Computer Modern at size 10, and err on the wide side. */
static double character_width(int32_t character) {
    static const struct {
        const char *characters;
        double width;
    } classes[] = {{".,:;'!il[]", 2.8},     {" -fj", 3.4},         {"()Irst", 4},    {"cez", 4.5},
                   {"0123456789ago/*_", 5}, {"bdhknpquvxyS", 5.6}, {"BEFLPTw", 7.3}, {"%MWm", 10.3}};
    bool is_ascii = character > 0 && character < 0x7f;
    for (int i = 0; is_ascii && i < LM_COUNT_OF(classes); i++)
        if (strchr(classes[i].characters, character)) return classes[i].width;
    return is_ascii || latex_symbol(character) || character < 0x180 ? 7.8 : 50;
}

/* This measures the widest piece of a text that is broken after each of `breaks`. */
static double piece_width(const char *text, const char *breaks) {
    double widest = 0, width = 0;
    for (int32_t character; *text;) {
        bool ends_piece = strchr(breaks, *text);
        text += lm_next_character(&character, text);
        width += character_width(character);
        widest = fmax(widest, width);
        if (ends_piece) width = 0;
    }
    return widest;
}

static double column_width(const lm_sheet *sheet, int index, bool is_wrapped) {
    const lm_sheet_column *column = &sheet->columns[index];
    double width = piece_width(column->heading, " -");
    for (const lm_sheet_cell *cell = column->cells; cell < column->cells + sheet->rows; cell++)
        width = fmax(width,
                     (cell->is_bold ? 1.15 : 1) * piece_width(cell->text, is_wrapped && column->is_text ? " -" : ""));
    return width;
}

/* Layout */

static const struct {
    const char *command;
    double scale, gap; /* The gap is on each side of a column. */
} SIZES[] = {{"", 1, 6}, {"\\small", 0.925, 4}, {"\\footnotesize", 0.85, 3}};
enum { SMALLEST = LM_COUNT_OF(SIZES) - 1 };

/* A part is one tabular. It has the columns without a group, and the others from `first` to before `end`. */
typedef struct {
    const lm_sheet *sheet;
    int first, end;
} part;

static bool is_in(part p, int column) {
    return !p.sheet->columns[column].group || (column >= p.first && column < p.end);
}

static int group_end(const lm_sheet *sheet, int first) {
    int end = first + 1;
    while (end < sheet->column_count && sheet->columns[first].group &&
           sheet->columns[end].group == sheet->columns[first].group)
        end++;
    return end;
}

static double part_width(part p, int size, bool is_wrapped) {
    double total = -2 * SIZES[size].gap;
    for (int first = 0, end; first < p.sheet->column_count; first = end) {
        end = group_end(p.sheet, first);
        if (!is_in(p, first)) continue;
        const char *group = p.sheet->columns[first].group;
        double width = 0;
        for (int i = first; i < end; i++)
            width += SIZES[size].scale * column_width(p.sheet, i, is_wrapped) + 2 * SIZES[size].gap;
        total += fmax(width, SIZES[size].scale * piece_width(group ? group : "", "") + 2 * SIZES[size].gap);
    }
    return total;
}

static part widest_part(const lm_sheet *sheet, int first, double points) {
    part p = {sheet, first, first};
    for (bool has_group = false; p.end < sheet->column_count;) {
        part wider = {sheet, first, group_end(sheet, p.end)};
        if (has_group && part_width(wider, SMALLEST, true) > points) break;
        has_group = sheet->columns[p.end].group;
        p = wider;
    }
    return p;
}

static void write_groups(FILE *out, part p) {
    const lm_sheet *sheet = p.sheet;
    for (int i = 0; i < p.end; i = group_end(sheet, i)) {
        if (i > 0 && is_in(p, i)) fputs(" & ", out);
        if (!sheet->columns[i].group || !is_in(p, i)) continue;
        fprintf(out, "\\multicolumn{%d}{c%s}{", group_end(sheet, i) - i, group_end(sheet, i) == p.end ? "@{}" : "");
        write_latex_text(out, sheet->columns[i].group);
        fputc('}', out);
    }
    fputs(" \\\\\n", out);
    for (int i = 0, shown = 0; i < p.end; i = group_end(sheet, i)) {
        int end = group_end(sheet, i);
        if (!is_in(p, i)) continue;
        if (sheet->columns[i].group)
            fprintf(out, "\\cmidrule(%s){%d-%d}\n", end == p.end ? "l" : "lr", shown + 1, shown + end - i);
        shown += end - i;
    }
}

/* A cell that is wider than `limit` wraps. */
static void write_cell(FILE *out, const lm_sheet_cell *cell, double limit) {
    bool wraps = piece_width(cell->text, "") > limit;
    if (wraps) fprintf(out, "\\parbox[t]{%.2fem}{\\raggedright ", limit / 10);
    if (cell->is_bold) fputs("\\textbf{", out);
    write_latex_text(out, cell->text);
    fprintf(out, "%s%s", cell->is_bold ? "}" : "", wraps ? "\\strut}" : "");
}

/* Each column of texts gives up the same share of what wrapping could save. */
static void write_part(FILE *out, part p, int size, double points) {
    const lm_sheet *sheet = p.sheet;
    double whole = part_width(p, size, false), least = part_width(p, size, true);
    double share = whole > points && whole > least ? fmin(1, (whole - points) / (whole - least)) : 0;
    double *limits = lm_alloc(p.end, sizeof *limits);
    fputs("\\noindent\\begin{tabular}{@{}", out);
    for (int i = 0; i < p.end; i++) {
        limits[i] = (1 - share) * column_width(sheet, i, false) + share * column_width(sheet, i, true);
        if (is_in(p, i)) fputc(sheet->columns[i].is_text ? 'l' : 'r', out);
    }
    fputs("@{}}\n\\toprule\n", out);
    if (sheet->columns[p.end - 1].group) write_groups(out, p);
    for (int row = -1; row < sheet->rows; row++) {
        for (int i = 0; i < p.end; i++) {
            const lm_sheet_column *column = &sheet->columns[i];
            if (!is_in(p, i)) continue;
            if (row < 0)
                write_latex_heading(out, column);
            else
                write_cell(out, &column->cells[row], column->is_text ? limits[i] : INFINITY);
            fputs(i + 1 < p.end ? " & " : " \\\\\n", out);
        }
        if (row < 0) fputs("\\midrule\n", out);
    }
    fputs("\\bottomrule\n\\end{tabular}", out);
    free(limits);
}

void lm_latex_write(FILE *out, const lm_sheet *sheet, double inches) {
    double points = 72.27 * inches;
    int size = 0;
    while (size < SMALLEST && part_width((part){sheet, 0, sheet->column_count}, size, false) > points)
        size++;
    fputs("% This table needs \\usepackage{booktabs}.\n", out);
    if (size > 0) fprintf(out, "{%s\\setlength{\\tabcolsep}{%gpt}%%\n", SIZES[size].command, SIZES[size].gap);
    for (part p = {0}; p.end < sheet->column_count;) {
        if (p.end > 0) fputs("\n\\par\\medskip\n", out);
        p = widest_part(sheet, p.end, points);
        write_part(out, p, size, points);
    }
    fputs(size > 0 ? "}\n" : "\n", out);
}
