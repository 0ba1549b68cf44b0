/* A chart is a plot of a comparison, for the page, the picture or a figure. */
#pragma once

#include "evaluate/compare/curves.h"
#include "evaluate/compare/plot/style.h"

/* The charts of curves come first, under their lm_curve_kind. */
enum { LM_CHART_BY_MEMORY = LM_CURVES, LM_CHART_BY_LR, LM_CHARTS };
enum { LM_CHART_WIDTH = 480, LM_CHART_HEIGHT = 320 };

typedef struct {
    int chart;
    lm_x_axis x;
    bool fits_late_part;                  /* The value axis leaves out the steep first fifth. */
    bool pools_seeds;                     /* A row has one line in a band, and not a line for each seed. */
    bool fits_leaders;                    /* The value axis leaves out what diverged, or is far behind the best row. */
    bool is_figure;                       /* A figure has a legend and a named value axis in place of a title. */
    const lm_limits *x_limits, *y_limits; /* Either may be NULL. */
} lm_chart_view;

/* A series has its row's index as its style. In the chart by learning rate, that is the best of its rows. */
lm_plot lm_chart_make(const lm_comparison *c, lm_chart_view view);
