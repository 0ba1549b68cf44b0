/* This module writes the HTML page and the SVG picture. Neither loads anything, and the page is whole without its
 * script. */
#pragma once

#include "evaluate/compare/comparison.h"

void lm_write_page(FILE *out, const lm_comparison *c);
void lm_write_picture(FILE *out, const lm_comparison *c);
/* This starts an SVG file with a white ground. One that is for print states its size in points. */
void lm_open_picture(FILE *out, double width, double height, bool is_for_print);

/* The page and the pictures of every release start as these shell patterns say, and are known by that. */
extern const char lm_page_opening[], lm_picture_opening[];
