#include "evaluate/compare/plot/style.h"

#include "common/base/memory.h"
#include "evaluate/compare/plot/lettering.h"

/* These are Okabe and Ito's colours, less the yellow, and with the text's colour for black. Seven colours and eight
 * dashes give 56 pairs. */
static const char *const COLOURS[] = {"#0072b2", "#d55e00", "#009e73", "currentColor", "#cc79a7", "#e69f00", "#56b4e9"};

/* A marker has about the area of the unit circle. */
static const struct {
    const char *dashes, *marker;
} SHAPES[] = {
    {"none", "M-1 0A1 1 0 0 0 1 0A1 1 0 0 0 -1 0z"},
    {"5 2", "M-.9 -.9H.9V.9H-.9z"},
    {"1.5 1.5", "M0 -1.4L1.25 .85H-1.25z"},
    {"6 1.7 1.5 1.7", "M0 -1.3L1.2 0L0 1.3L-1.2 0z"},
    {"10 2.5", "M0 1.4L1.25 -.85H-1.25z"},
    {"3 3", "M-.4 -1.3H.4V-.4H1.3V.4H.4V1.3H-.4V.4H-1.3V-.4H-.4z"},
    {"6 1.5 1.5 1.5 1.5 1.5", "M1.4 0L-.85 1.25V-1.25z"},
    {"1.5 1.5 1.5 4.5", "M-1.4 0L.85 1.25V-1.25z"},
};

void lm_style_open(FILE *out, int row, int style, const char *title) {
    const char *colour = COLOURS[style % LM_COUNT_OF(COLOURS)];
    fprintf(out, "<g data-row=\"%d\" stroke=\"%s\" stroke-dasharray=\"%s\" fill=\"%s\"><title>", row, colour,
            SHAPES[style % LM_COUNT_OF(SHAPES)].dashes, colour);
    lm_write_escaped(out, title);
    fputs("</title>", out);
}

void lm_style_write_marker(FILE *out, int style, double x, double y, double radius) {
    fprintf(out, "<path class=\"marker\" transform=\"translate(%.1f %.1f) scale(%g)\" d=\"%s\" stroke=\"none\"/>", x, y,
            radius, SHAPES[style % LM_COUNT_OF(SHAPES)].marker);
}

void lm_write_swatch(FILE *out, int row, int x, int y) {
    lm_style_open(out, row, row, "");
    fprintf(out, "<path d=\"M%d %dh24\" stroke-width=\"2.5\"/></g>", x, y);
}
