#include "evaluate/compare/chart.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"

enum { UNCROWDED_RUNS = 4, CROWDED_POINTS = 64 }; /* Many noisy losses hide each other, and hide their dashes. */
enum { FAR_BEHIND = 10 };                         /* Such a perplexity is this many times the best. */

static const struct {
    const char *title, *y_label;
} NAMES[LM_CHARTS] = {
    {"Training loss", "Training loss"},
    {"Validation perplexity", "Validation perplexity"},
    {"Learning rate", "Learning rate"},
    {"Gradient norm", "Gradient norm"},
    {"Perplexity against memory", "Validation perplexity"},
    {"Perplexity against learning rate", "Validation perplexity"},
};

static lm_limits limits_of(const lm_limits *given) {
    return given ? *given : (lm_limits){NAN, NAN};
}

static bool is_within(lm_limits limits, double value) {
    return !(value < limits.low || value > limits.high);
}

static double lowest_perplexity(const lm_comparison *c) {
    double lowest = NAN;
    for (int i = 0; i < c->row_count; i++)
        lowest = fmin(lowest, c->rows[i].perplexity);
    return lowest;
}

static lm_series *add_series(lm_plot *plot, int row, const char *name) {
    plot->series[plot->count] = (lm_series){lm_format("%s", name), row, row};
    return &plot->series[plot->count++];
}

/* A band that reaches nearly to zero comes from one seed's spike, and would waste the axis. */
static void include_point(lm_axis *y, lm_plot_point point) {
    lm_axis_include(y, point.spread < point.y / 2 ? point.y - point.spread : point.y);
    lm_axis_include(y, point.y + point.spread);
}

/* A diverged run is orders of magnitude above the others, which a linear axis would flatten. Its perplexity may be as
 * high as a double goes, which a logarithmic one would too. */
static void finish_values(lm_axis *y, lm_chart_view view, double margin) {
    lm_limits limits = limits_of(view.y_limits);
    if (y->low > 0 && view.chart != LM_CURVE_LR) y->high = fmin(y->high, 1e4 * y->low);
    double low = isnan(limits.low) ? y->low : limits.low, high = isnan(limits.high) ? y->high : limits.high;
    y->is_log = low > 0 && high > (view.chart == LM_CHART_BY_LR ? 4 : 20) * low;
    lm_axis_finish(y, limits, margin);
}

static void choose_unit(lm_axis *x, lm_x_axis by) {
    static const char *const suffixes[] = {"", "K", "M", "B", "T"};
    if (by == LM_BY_TIME) {
        x->unit = x->high > 7200 ? 3600 : x->high > 180 ? 60 : 1;
        x->label = x->unit == 3600 ? "Training time (hours)"
                   : x->unit == 60 ? "Training time (minutes)"
                                   : "Training time (seconds)";
        return;
    }
    x->label = by == LM_BY_STEPS ? "Steps" : "Tokens";
    for (int i = 1; i < LM_COUNT_OF(suffixes) && x->high >= 2000 * x->unit; i++)
        x->unit *= 1000, x->suffix = suffixes[i];
}

static void add_curves(lm_plot *plot, const lm_comparison *c, lm_chart_view view) {
    int shown_runs = 0;
    for (int row = 0; row < c->row_count; row++)
        shown_runs += c->rows[row].runs;
    bool is_crowded = view.chart == LM_CURVE_LOSS && shown_runs > (view.pools_seeds ? 1 : UNCROWDED_RUNS);
    for (int row = 0; row < c->row_count; row++) {
        const lm_table_row *r = &c->rows[row];
        for (const lm_record *run = r->first; run; run = view.pools_seeds ? NULL : run->next_in_row) {
            lm_series *series = add_series(plot, row, view.pools_seeds ? r->name : run->name);
            series->has_diverged = view.pools_seeds ? r->diverged_runs == r->runs : run->has_diverged;
            lm_curves_pool(series, run, view.pools_seeds ? r->runs : 1, (lm_curve_kind)view.chart, view.x,
                           is_crowded ? CROWDED_POINTS : LM_CURVE_POINTS);
        }
    }
}

/* Chosen limits of x take the place of the late part. The leaders' late part also leaves out what lies above `ceiling`,
 * as in a run that blew up and recovered. */
static void include_curve(lm_axis *y, const lm_series *s, lm_chart_view view, double ceiling) {
    lm_limits x = limits_of(view.x_limits);
    bool is_late = view.fits_late_part && isnan(x.low) && isnan(x.high);
    for (const lm_plot_point *point = s->points; point < s->points + s->count; point++) {
        if (is_late && (point->x < s->points[s->count - 1].x / 5 || (view.fits_leaders && point->y > ceiling)))
            continue;
        if (is_within(x, point->x) && point->y > 0) include_point(y, *point);
    }
}

static void include_values(lm_plot *plot, const lm_comparison *c, lm_chart_view view) {
    double far = FAR_BEHIND * lowest_perplexity(c);
    double ceiling = view.chart == LM_CURVE_VALIDATION ? far : view.chart == LM_CURVE_LOSS ? log(far) : NAN;
    lm_axis all = plot->y;
    for (lm_series *s = plot->series; s < plot->series + plot->count; s++) {
        bool is_outlier = s->has_diverged || c->rows[s->row].perplexity > far;
        /* The band between a seed that blew up and a sound one would cover the chart. */
        for (int i = 0; i < s->count && is_outlier; i++)
            if (s->points[i].spread > s->points[i].y / 2) s->points[i].spread = 0;
        include_curve(&all, s, view, NAN);
        if (!is_outlier || !view.fits_leaders) include_curve(&plot->y, s, view, ceiling);
    }
    if (plot->y.low > plot->y.high) plot->y = all;
}

/* Schedules start or end near zero, so only their peaks tell whether the axis should be logarithmic. */
static void include_learning_rates(lm_plot *plot) {
    lm_axis *y = &plot->y;
    for (const lm_series *s = plot->series; s < plot->series + plot->count; s++) {
        double peak = 0;
        for (int i = 0; i < s->count; i++)
            peak = fmax(peak, s->points[i].y);
        if (peak > 0) lm_axis_include(y, peak);
    }
    lm_axis_include(y, y->high > 20 * y->low ? y->low / 12 : 0);
}

static void make_curves(lm_plot *plot, const lm_comparison *c, lm_chart_view view) {
    plot->kind = view.chart == LM_CURVE_VALIDATION ? LM_PLOT_MARKED_LINES : LM_PLOT_LINES;
    add_curves(plot, c, view);
    lm_axis_include(&plot->x, 0);
    for (const lm_series *s = plot->series; s < plot->series + plot->count; s++)
        if (s->count > 0) lm_axis_include(&plot->x, s->points[s->count - 1].x);
    if (view.chart == LM_CURVE_LR)
        include_learning_rates(plot);
    else
        include_values(plot, c, view);
    lm_axis_finish(&plot->x, limits_of(view.x_limits), 0.02);
    choose_unit(&plot->x, view.x);
    finish_values(&plot->y, view, 0.04);
}

static void include_scores(lm_plot *plot, const lm_comparison *c, lm_chart_view view) {
    double ceiling = view.fits_leaders ? FAR_BEHIND * lowest_perplexity(c) : NAN;
    for (const lm_series *s = plot->series; s < plot->series + plot->count; s++)
        for (const lm_plot_point *point = s->points; point < s->points + s->count; point++) {
            lm_axis_include(&plot->x, point->x);
            if (!(point->y > ceiling) && is_within(limits_of(view.x_limits), point->x)) include_point(&plot->y, *point);
        }
    finish_values(&plot->y, view, 0.08);
}

static lm_plot_point score_point(double x, double perplexity, double spread, bool has_diverged) {
    return (lm_plot_point){x, has_diverged ? NAN : fmin(perplexity, 1e100), isfinite(spread) ? spread : 0};
}

static void make_by_memory(lm_plot *plot, const lm_comparison *c, lm_chart_view view) {
    plot->kind = view.is_figure ? LM_PLOT_SCATTER : LM_PLOT_NUMBERED;
    for (int row = 0; row < c->row_count; row++) {
        const lm_table_row *r = &c->rows[row];
        lm_series *s = add_series(plot, row, r->name);
        s->points = lm_alloc(1, sizeof *s->points);
        bool has_diverged = r->diverged_runs == r->runs;
        if (isfinite(r->peak_memory) && (has_diverged || !isnan(r->perplexity)))
            s->points[s->count++] = score_point(r->peak_memory, r->perplexity, r->spread, has_diverged);
    }
    include_scores(plot, c, view);
    lm_axis *x = &plot->x;
    /* Noise would otherwise fill the axis. */
    if (x->high - x->low < 0.05 * x->high) x->low *= 0.975, x->high *= 1.025;
    lm_axis_finish(x, limits_of(view.x_limits), 0.1);
    x->unit = x->high > 0x1p31 ? 0x1p30 : 0x1p20;
    x->label = x->unit == 0x1p30 ? "Peak memory per rank (GiB)" : "Peak memory per rank (MiB)";
}

static int by_x(const void *first, const void *second) {
    const lm_plot_point *a = first, *b = second;
    return (a->x > b->x) - (a->x < b->x);
}

/* The points of a line are scored on the seeds that they share, so a row's spread applies only if it has no others. */
static void make_by_lr(lm_plot *plot, const lm_comparison *c, lm_chart_view view) {
    plot->kind = LM_PLOT_SWEEP;
    int *sizes = lm_alloc(c->all_row_count, sizeof *sizes);
    lm_series **lines = (lm_series **)lm_alloc(c->all_row_count, sizeof(lm_series *));
    for (int row = 0; row < c->all_row_count; row++)
        sizes[c->rows[row].lr_series]++;
    for (int row = 0; row < c->all_row_count; row++) {
        const lm_table_row *r = &c->rows[row];
        lm_series *s = lines[r->lr_series];
        if (!s) {
            s = lines[r->lr_series] = add_series(plot, row, r->method);
            s->points = lm_alloc(2 * (int64_t)sizes[r->lr_series], sizeof *s->points);
        }
        double score = r->tuning_perplexity, spread = fabs(score - r->perplexity) <= 1e-9 * score ? r->spread : 0;
        if (r->lr > 0 && !isnan(score)) s->points[s->count++] = score_point(r->lr, score, spread, isinf(score));
    }
    for (lm_series *s = plot->series; s < plot->series + plot->count; s++)
        qsort(s->points, (size_t)s->count, sizeof *s->points, by_x);
    /* A further seed that diverged has a marker too. It comes last, so that it does not break the line. */
    for (const lm_table_row *r = c->rows; r < c->rows + c->all_row_count; r++) {
        lm_series *s = lines[r->lr_series];
        if (r->lr > 0 && r->diverged_runs > 0 && !isinf(r->tuning_perplexity))
            s->points[s->count++] = score_point(r->lr, NAN, 0, true);
    }
    free((void *)lines);
    free(sizes);
    include_scores(plot, c, view);
    plot->x.label = "Learning rate", plot->x.is_log = true;
    lm_axis_finish(&plot->x, limits_of(view.x_limits), 0.06);
}

lm_plot lm_chart_make(const lm_comparison *c, lm_chart_view view) {
    lm_plot plot = {.title = NAMES[view.chart].title,
                    .shows_title = !view.is_figure,
                    .has_legend = view.is_figure,
                    .width = LM_CHART_WIDTH,
                    .height = LM_CHART_HEIGHT,
                    .x = lm_axis_new(""),
                    .y = lm_axis_new(view.is_figure ? NAMES[view.chart].y_label : ""),
                    .series = lm_alloc(c->run_count, sizeof *plot.series)};
    if (view.chart == LM_CHART_BY_LR)
        make_by_lr(&plot, c, view);
    else if (view.chart == LM_CHART_BY_MEMORY)
        make_by_memory(&plot, c, view);
    else
        make_curves(&plot, c, view);
    return plot;
}
