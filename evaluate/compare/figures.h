/* A figure is one chart in a file of its own, for a paper's column, with the labels and the limits that the user
 * chose. */
#pragma once

#include "common/base/option.h"
#include "evaluate/compare/chart.h"

typedef struct {
    int x_axis; /* This is an lm_x_axis. */
    double figure_width, figure_height;
    const char *xlabel, *ylabel, *xlim, *ylim; /* Each has one item a line. */
} lm_figure_options;

extern const lm_option lm_figure_option_table[];
/* A chart's file has this name, and the options use it too. */
extern const char *const lm_figure_names[LM_CHARTS];

/* This refuses limits that cannot be read, and names that are too long. */
LM_CHECKED lm_status lm_figure_options_check(const lm_figure_options *options, lm_error *err);
void lm_write_figure(FILE *out, const lm_comparison *c, const lm_figure_options *options, int chart);
