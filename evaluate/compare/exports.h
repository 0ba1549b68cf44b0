/* The exports are the files that lm-eval compare writes beside its table: the page, the picture, the figures and the
 * curves. */
#pragma once

#include "evaluate/compare/figures.h"

typedef struct {
    const char *html, *svg, *figures, *curves;
    lm_figure_options of_figures;
} lm_export_options;

extern const lm_option lm_export_option_table[];

/* This refuses to replace a file that is not an earlier export, before anything is written. */
LM_CHECKED lm_status lm_exports_check(const lm_export_options *options, lm_error *err);
LM_CHECKED lm_status lm_exports_write(const lm_export_options *options, lm_comparison *c, lm_error *err);
