/* The LaTeX is ASCII, and needs no font or package but booktabs, so it compiles in any paper's preamble. */
#pragma once

#include "evaluate/compare/sheet.h"

/* A sheet that is wider than so many inches in a paper of 10 points gets smaller letters, and then wraps its texts. If
 * that is not enough, its groups go into several tabulars, each with the columns that have no group. */
void lm_latex_write(FILE *out, const lm_sheet *sheet, double inches);
