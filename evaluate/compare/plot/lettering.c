#include "evaluate/compare/plot/lettering.h"

#include <string.h>
#include <utf8proc.h>

static void write_escaped_part(FILE *out, const char *text, const char *end) {
    for (; text < end; text++)
        if (strchr("&<>\"'", *text))
            fprintf(out, "&#%d;", *text);
        else
            fputc(*text, out);
}

void lm_write_escaped(FILE *out, const char *text) {
    write_escaped_part(out, text, text + strlen(text));
}

static double width_in_ems(int32_t c) {
    if (c > 0x7f)
        return utf8proc_charwidth(c) == 0 ? 0 : utf8proc_charwidth(c) == 2 || utf8proc_isupper(c) ? 1.1 : 0.85;
    if (strchr(" ',./:;I\\ijl|", c)) return 0.33;
    if (strchr("!()-[]frt", c)) return 0.41;
    if (strchr("%@MWmw", c)) return 1;
    return (c >= 'A' && c <= 'Z') || strchr("#&+<=>^~", c) ? 0.79 : 0.64;
}

/* This returns the width of the character at *text, and moves past it. */
static double advance(const char **text) {
    int32_t c;
    utf8proc_ssize_t bytes = utf8proc_iterate((const uint8_t *)*text, (utf8proc_ssize_t)strnlen(*text, 4), &c);
    *text += bytes > 0 ? bytes : 1;
    return LM_FONT_SIZE * (bytes > 0 ? width_in_ems(c) : 1);
}

double lm_text_width(const char *text) {
    double width = 0;
    while (*text)
        width += advance(&text);
    return width;
}

/* A line ends after its last space, or else after its last separator, or else where it is full. It has at least one
 * character, and an accent, which has no width, stays with its letter. */
static const char *line_end(const char *line, double width) {
    const char *after_space = NULL, *after_separator = NULL, *at = line;
    for (double used = 0; *at;) {
        const char *character = at;
        double own = advance(&at);
        used += own;
        if (*character == ' ') after_space = at;
        if (used > width && own > 0 && character > line)
            return after_space ? after_space : after_separator ? after_separator : character;
        if (strchr("_-/,", *character)) after_separator = at;
    }
    return at;
}

double lm_text_height(const char *text, double width) {
    double height = 0;
    for (; *text; text = line_end(text, width))
        height += LM_LINE_HEIGHT;
    return height;
}

void lm_write_text(FILE *out, const char *text, double x, double y, double width, bool is_centred) {
    for (int line = 0; *text; line++) {
        const char *end = line_end(text, width);
        fprintf(out, "<text x=\"%.1f\" y=\"%.1f\"%s>", x, y + line * LM_LINE_HEIGHT,
                is_centred ? " text-anchor=\"middle\"" : "");
        write_escaped_part(out, text, end);
        fputs("</text>\n", out);
        text = end;
    }
}
