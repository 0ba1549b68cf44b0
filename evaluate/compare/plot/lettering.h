/* This module writes text into SVG and HTML, and measures it. SVG wraps no lines, and the viewer chooses the font, so a
 * width is an estimate from above: it holds for Helvetica and Arial, and for the wider DejaVu Sans. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

/* Lengths are in CSS pixels, of which an inch has 96. The font is then 8.25 points high. */
enum { LM_FONT_SIZE = 11, LM_LINE_HEIGHT = 13 };

/* This escapes text for HTML and SVG, in elements and in attributes. */
void lm_write_escaped(FILE *out, const char *text);

double lm_text_width(const char *text);
/* This returns the height of the text, once it is wrapped into lines that fit `width`. */
double lm_text_height(const char *text, double width);
/* This writes those lines. The first has its baseline at y, and x is their start or, if `is_centred`, their middle. */
void lm_write_text(FILE *out, const char *text, double x, double y, double width, bool is_centred);
