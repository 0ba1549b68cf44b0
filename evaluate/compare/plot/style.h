/* Series differ in colour, dashes and marker all at once, so that they can be told apart in grey and without colour
 * vision. */
#pragma once

#include <stdio.h>

/* This opens a group, whose title a viewer shows under the pointer. */
void lm_style_open(FILE *out, int row, int style, const char *title);
void lm_style_write_marker(FILE *out, int style, double x, double y, double radius);
/* This draws a short piece of a table row's line, from (x, y). */
void lm_write_swatch(FILE *out, int row, int x, int y);
