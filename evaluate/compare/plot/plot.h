/* A plot is one panel with its legend, as an SVG element. It knows nothing of runs, and takes its text's colour and
 * font from what holds it. */
#pragma once

#include "evaluate/compare/plot/axis.h"
#include "evaluate/compare/plot/lettering.h"

typedef struct {
    double x, y;   /* y is NaN for a setting that diverged. */
    double spread; /* A band or a bar reaches this far above and below. It is 0 where there is none. */
} lm_plot_point;

typedef struct {
    char *name;
    int row;   /* The page's script finds the series by this. */
    int style; /* This chooses the colour, the dashes and the marker. */
    lm_plot_point *points;
    int count;
    bool has_diverged; /* A curve then ends in a cross. */
} lm_series;

typedef enum {
    LM_PLOT_LINES,        /* A series is a line in a band. */
    LM_PLOT_MARKED_LINES, /* A line with few points also has markers. */
    /* In the others a point has a marker and a bar, and one that is off the axis sits in a strip above the frame. */
    LM_PLOT_SWEEP, /* The points are joined, and the lowest has a ring. */
    LM_PLOT_SCATTER,
    LM_PLOT_NUMBERED, /* The markers are dots, with their rows' numbers beside them. */
} lm_plot_kind;

typedef struct {
    lm_plot_kind kind;
    const char *title;
    bool shows_title, has_legend;
    double width, height; /* The legend adds to this height, and so does whatever else would crush the frame. */
    lm_axis x, y;
    lm_series *series; /* The first is drawn on top. */
    int count;
} lm_plot;

/* This includes the legend. */
double lm_plot_height(const lm_plot *plot);
void lm_plot_write(FILE *out, const lm_plot *plot);
void lm_plot_free(lm_plot *plot);
