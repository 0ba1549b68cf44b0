/* Charts are SVG elements, for the page and the picture. They take their text's colour and font from what holds
 * them. */
#pragma once

#include "evaluate/compare/comparison.h"

enum { LM_CHART_WIDTH = 480, LM_CHART_HEIGHT = 320 };

typedef struct {
    lm_curve_kind kind;
    bool by_time;
    bool fits_late_part; /* The value axis leaves out the steep first fifth. */
} lm_chart_view;

/* This escapes text for HTML and SVG, in elements and in attributes. */
void lm_write_escaped(FILE *out, const char *text);

void lm_write_curves(FILE *out, const lm_comparison *c, lm_chart_view view);
void lm_write_memory_chart(FILE *out, const lm_comparison *c);
/* This draws a short piece of a row's line, from (x, y). */
void lm_write_swatch(FILE *out, int row, int x, int y);
