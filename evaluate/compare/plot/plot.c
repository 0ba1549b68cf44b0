#include "evaluate/compare/plot/plot.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "evaluate/compare/plot/style.h"

enum { EDGE = 3, TITLE_HEIGHT = 24, LEAST_FRAME_HEIGHT = 90, MOST_MARKERS = 30 };
enum { KEY_WIDTH = 32, COLUMN_GAP = 6, MOST_COLUMNS = 8 };
enum { LANE_HEIGHT = 9, MOST_LANES = 12, STRIP_FONT_SIZE = 9, STRIP_LABEL_WIDTH = 46 };

/* Points that the frame cannot show sit in two strips above it. */
typedef enum { DIVERGED, OFF_SCALE, STRIPS } strip;

/* A layout has the plot's axes with their pixels. The frame runs from x.from to x.to, and from y.to down to y.from. */
typedef struct {
    const lm_plot *plot;
    lm_axis x, y;
    lm_ticks x_ticks, y_ticks;
    double y_label_length, strip_bottoms[STRIPS], legend_top;
    int lanes[STRIPS];
    bool is_empty;
} layout;

typedef struct {
    double x, y;
} position;

static bool has_strips(const lm_plot *p) {
    return p->kind >= LM_PLOT_SWEEP;
}

/* The result is STRIPS for a point that belongs in none. */
static strip strip_of(const layout *l, lm_plot_point point) {
    if (!has_strips(l->plot) || !lm_axis_holds(&l->x, point.x)) return STRIPS;
    return isnan(point.y) ? DIVERGED : point.y > l->y.high && !lm_axis_holds(&l->y, point.y) ? OFF_SCALE : STRIPS;
}

/* Markers that would cover each other in a strip are stacked in lanes. A strip is cut into cells, and a marker goes
 * above those in the cells that it touches. */
enum { STRIP_CELLS = 64 };

typedef struct {
    int filled[STRIPS][STRIP_CELLS + 2];
} lane_use;

static int take_lane(lane_use *use, const layout *l, strip s, double x) {
    double fraction = (lm_axis_pixel(&l->x, x) - l->x.from) / (l->x.to - l->x.from);
    int *cell = &use->filled[s][1 + (int)fmin(fmax(fraction, 0) * STRIP_CELLS, STRIP_CELLS - 1)];
    int lane = (int)fmin(fmax(cell[0], fmax(cell[-1], cell[1])), MOST_LANES - 1);
    *cell = lane + 1;
    return lane;
}

static void count_lanes(layout *l) {
    lane_use use = {0};
    for (int i = l->plot->count - 1; i >= 0; i--)
        for (int j = 0; j < l->plot->series[i].count; j++) {
            lm_plot_point point = l->plot->series[i].points[j];
            strip s = strip_of(l, point);
            if (s != STRIPS) l->lanes[s] = (int)fmax(l->lanes[s], 1 + take_lane(&use, l, s, point.x));
        }
}

/* The heights come first, since they decide the vertical ticks, whose width decides where the frame starts. */
static layout lay_out(const lm_plot *p) {
    layout l = {p, p->x, p->y, .is_empty = true};
    for (int i = 0; i < p->count; i++)
        l.is_empty &= p->series[i].count == 0;
    l.x.from = 0, l.x.to = 1;
    count_lanes(&l);
    double top = p->shows_title ? TITLE_HEIGHT : EDGE;
    for (strip s = 0; s < STRIPS; s++)
        l.strip_bottoms[s] = top += l.lanes[s] > 0 ? l.lanes[s] * LANE_HEIGHT + 4 : 0;
    l.y.to = top + 6;
    /* A label that would take more than three lines makes the frame higher. */
    double least = fmax(LEAST_FRAME_HEIGHT, lm_text_width(p->y.label) / 2.5);
    l.y.from = fmax(l.y.to + least, p->height - 2 * LM_LINE_HEIGHT - 12);
    l.y_ticks = lm_axis_ticks(&l.y);
    l.y_label_length = l.y.from - l.y.to;
    l.x.from = EDGE + lm_text_height(p->y.label, l.y_label_length) + l.y_ticks.widest + 8;
    if (l.lanes[DIVERGED] + l.lanes[OFF_SCALE] > 0) l.x.from = fmax(l.x.from, STRIP_LABEL_WIDTH + 4);
    l.x.to = p->width - 8;
    /* The first and the last number stand out by half their width, and a shorter axis has no wider ones. */
    double overhang = lm_axis_ticks(&l.x).widest / 2 + 1;
    l.x.from = fmax(l.x.from, overhang);
    l.x.to = p->width - fmax(8, overhang);
    l.x_ticks = lm_axis_ticks(&l.x);
    l.legend_top = l.y.from + LM_LINE_HEIGHT + 12 + lm_text_height(p->x.label, l.x.to - l.x.from);
    return l;
}

static void write_axes(FILE *out, const layout *l) {
    double left = l->x.from, right = l->x.to, top = l->y.to, bottom = l->y.from;
    static const char GRID[] = "stroke=\"#888\" stroke-opacity=\".25\" stroke-width=\".6\"";
    fputs("<g class=\"x-ticks\" text-anchor=\"middle\">\n", out);
    for (int i = 0; i < l->x_ticks.count; i++) {
        double at = lm_axis_pixel(&l->x, l->x_ticks.values[i]);
        fprintf(out, "<path d=\"M%.1f %.1fV%.1f\" %s/><text x=\"%.1f\" y=\"%.1f\">%s</text>\n", at, top, bottom + 3,
                GRID, at, bottom + LM_LINE_HEIGHT + 3, l->x_ticks.texts[i]);
    }
    fputs("</g><g class=\"y-ticks\" text-anchor=\"end\">\n", out);
    for (int i = 0; i < l->y_ticks.count; i++) {
        double at = lm_axis_pixel(&l->y, l->y_ticks.values[i]);
        fprintf(out, "<path d=\"M%.1f %.1fH%.1f\" %s/><text x=\"%.1f\" y=\"%.1f\">%s</text>\n", left - 3, at, right,
                GRID, left - 5, at + 4, l->y_ticks.texts[i]);
    }
    fprintf(out, "</g><path d=\"M%.1f %.1fV%.1fH%.1f\" fill=\"none\" stroke=\"currentColor\" stroke-width=\".7\"/>\n",
            left, top, bottom, right);
    lm_write_text(out, l->x.label, (left + right) / 2, bottom + 2 * LM_LINE_HEIGHT + 5, right - left, true);
    fputs("<g transform=\"rotate(-90)\">", out);
    lm_write_text(out, l->y.label, -(top + bottom) / 2, EDGE + LM_FONT_SIZE - 1, l->y_label_length, true);
    fputs("</g>\n", out);
    for (strip s = 0; s < STRIPS; s++) {
        double height = l->lanes[s] * LANE_HEIGHT + 2, y = l->strip_bottoms[s] - height;
        if (l->lanes[s] == 0) continue;
        fprintf(out,
                "<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" fill=\"#888\" fill-opacity=\".13\"/>"
                "<text x=\"%.1f\" y=\"%.1f\" text-anchor=\"end\" font-size=\"%d\">%s</text>\n",
                left, y, right - left, height, left - 5, y + height / 2 + 3, STRIP_FONT_SIZE,
                s == DIVERGED ? "diverged" : "off scale");
    }
}

static position position_of(const layout *l, double x, double y) {
    return (position){lm_axis_pixel(&l->x, x), lm_axis_pixel(&l->y, y)};
}

static void write_position(FILE *out, const layout *l, double x, double y) {
    position at = position_of(l, x, y);
    /* A sweep's line heads for the marker in the strip. The true slope would look like a cliff at the last sound point.
     */
    if (has_strips(l->plot) && at.y < l->y.to - 1) at.y = l->y.to - LANE_HEIGHT;
    fprintf(out, "%.1f,%.1f ", at.x, at.y);
}

static void write_band(FILE *out, const layout *l, const lm_series *s) {
    bool has_spread = false;
    for (int i = 0; i < s->count; i++)
        has_spread |= s->points[i].spread > 0;
    if (!has_spread) return;
    lm_style_open(out, s->row, s->style, s->name);
    fputs("<polygon stroke=\"none\" fill-opacity=\".2\" points=\"", out);
    for (int i = 0; i < s->count; i++)
        write_position(out, l, s->points[i].x, s->points[i].y + s->points[i].spread);
    for (int i = s->count - 1; i >= 0; i--)
        write_position(out, l, s->points[i].x, s->points[i].y - s->points[i].spread);
    fputs("\"/></g>\n", out);
}

/* A line breaks at a point that has no value. */
static void write_line(FILE *out, const layout *l, const lm_series *s) {
    lm_style_open(out, s->row, s->style, s->name);
    for (int i = 0; i < s->count; i++) {
        if (isnan(s->points[i].y)) continue;
        fputs("<polyline fill=\"none\" stroke-width=\"1.4\" stroke-linejoin=\"round\" points=\"", out);
        for (; i < s->count && !isnan(s->points[i].y); i++)
            write_position(out, l, s->points[i].x, s->points[i].y);
        fputs("\"/>", out);
    }
    fputs("</g>\n", out);
}

/* An inner viewport clips the bands and the lines to the frame. */
static void write_lines(FILE *out, const layout *l) {
    const lm_plot *p = l->plot;
    double x = l->x.from, y = l->y.to, width = l->x.to - x, height = l->y.from - y;
    fprintf(
        out,
        "<svg class=\"frame\" x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" viewBox=\"%.1f %.1f %.1f %.1f\">\n",
        x, y, width, height, x, y, width, height);
    for (int i = p->count - 1; i >= 0 && !has_strips(p); i--)
        write_band(out, l, &p->series[i]);
    for (int i = p->count - 1; i >= 0 && p->kind <= LM_PLOT_SWEEP; i--)
        if (p->series[i].count > 0) write_line(out, l, &p->series[i]);
    fputs("</svg>\n", out);
}

static bool has_markers(const lm_plot *p, const lm_series *s) {
    return has_strips(p) || s->count <= (p->kind == LM_PLOT_MARKED_LINES ? MOST_MARKERS : 1);
}

static double marker_radius(const lm_plot *p) {
    return p->kind == LM_PLOT_SCATTER ? 3.5 : p->kind == LM_PLOT_SWEEP ? 2.6 : 2;
}

static void write_ring(FILE *out, position at) {
    fprintf(out,
            "<circle class=\"best\" cx=\"%.1f\" cy=\"%.1f\" r=\"5.5\" fill=\"none\" stroke-width=\".9\" "
            "stroke-dasharray=\"none\"/>",
            at.x, at.y);
}

static void write_cross(FILE *out, position at) {
    fprintf(out,
            "<path class=\"diverged\" d=\"M%.1f %.1fm-3.5 -3.5l7 7m0 -7l-7 7\" stroke-width=\"1.5\" "
            "stroke-dasharray=\"none\"/>",
            at.x, at.y);
}

static void write_bar(FILE *out, const layout *l, lm_plot_point point) {
    fprintf(out, "<path class=\"bar\" d=\"M%.1f %.1fV%.1f\" stroke-dasharray=\"none\"/>", lm_axis_pixel(&l->x, point.x),
            lm_axis_pixel(&l->y, fmax(l->y.low, point.y - point.spread)),
            lm_axis_pixel(&l->y, fmin(l->y.high, point.y + point.spread)));
}

/* The result is the position of the last marker, whose x is NaN if there is none. */
static position write_markers(FILE *out, const layout *l, const lm_series *s, lane_use *use) {
    const lm_plot *p = l->plot;
    position last = {NAN, NAN};
    double lowest = INFINITY;
    for (int i = 0; i < s->count; i++)
        lowest = fmin(lowest, s->points[i].y);
    lm_style_open(out, s->row, s->style, s->name);
    for (int i = 0; i < s->count; i++) {
        lm_plot_point point = s->points[i];
        position at = position_of(l, point.x, point.y);
        strip above = strip_of(l, point);
        bool is_inside = lm_axis_holds(&l->x, point.x) && lm_axis_holds(&l->y, point.y);
        if (above != STRIPS)
            at.y = l->strip_bottoms[above] - 1 - (take_lane(use, l, above, point.x) + 0.5) * LANE_HEIGHT;
        if (is_inside && s->has_diverged && i == s->count - 1) write_cross(out, at);
        if (!has_markers(p, s) || (!is_inside && above == STRIPS)) continue;
        if (is_inside && (has_strips(p) || s->count == 1) && point.spread > 0) write_bar(out, l, point);
        if (is_inside && p->kind == LM_PLOT_SWEEP && point.y == lowest) write_ring(out, at);
        fputs("<g><title>", out);
        lm_write_escaped(out, s->name);
        fprintf(out, isnan(point.y) ? ": diverged</title>" : ": %.5g</title>", point.y);
        if (p->kind == LM_PLOT_NUMBERED)
            fprintf(out, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"4.5\" stroke=\"none\"/>", at.x, at.y);
        else
            lm_style_write_marker(out, s->style, at.x, at.y, marker_radius(p));
        fputs("</g>", out);
        last = at;
    }
    fputs("</g>\n", out);
    return last;
}

/* A number goes on the first side of its dot where it touches no dot and no earlier number, and is left out if there is
 * none. `taken` has the dots, and space for as many numbers. */
static void write_numbers(FILE *out, const layout *l, position *taken) {
    static const position sides[] = {{1, 0}, {-1, 0}, {0, -1}, {0, 1}, {1, -1}, {-1, -1}, {1, 1}, {-1, 1}};
    const lm_plot *p = l->plot;
    char number[16];
    snprintf(number, sizeof number, "%d", p->count);
    double width = lm_text_width(number) + 2, height = LM_FONT_SIZE;
    for (int i = 0, used = p->count; i < p->count; i++)
        for (int side = 0; side < LM_COUNT_OF(sides) && !isnan(taken[i].x); side++) {
            position at = {taken[i].x + sides[side].x * (width / 2 + 6), taken[i].y + sides[side].y * (height / 2 + 6)};
            bool is_free = at.x - width / 2 > l->x.from && at.x + width / 2 < p->width &&
                           at.y + height / 2 < l->y.from && at.y - height / 2 > TITLE_HEIGHT;
            for (int other = 0; other < used && is_free; other++)
                is_free = !(fabs(taken[other].x - at.x) < (other < p->count ? width / 2 + 4 : width) &&
                            fabs(taken[other].y - at.y) < (other < p->count ? height / 2 + 4 : height + 1));
            if (!is_free) continue;
            taken[used++] = at;
            lm_style_open(out, p->series[i].row, p->series[i].style, p->series[i].name);
            fprintf(out,
                    "<text x=\"%.1f\" y=\"%.1f\" stroke=\"none\" text-anchor=\"middle\" "
                    "font-weight=\"600\">%d</text></g>\n",
                    at.x, at.y + 4, p->series[i].row + 1);
            break;
        }
}

static void write_key(FILE *out, const lm_plot *p, const lm_series *s, position at) {
    lm_style_open(out, s->row, s->style, s->name);
    if (p->kind <= LM_PLOT_SWEEP)
        fprintf(out, "<path d=\"M%.1f %.1fh%d\" stroke-width=\"1.4\"/>", at.x, at.y, KEY_WIDTH - 5);
    at.x += (KEY_WIDTH - 5) / 2.0;
    if (has_markers(p, s)) lm_style_write_marker(out, s->style, at.x, at.y, marker_radius(p));
    fputs("</g>", out);
}

/* Entry `count` of a sweep's legend explains the ring. The result is NULL for an entry that is left out. */
static const char *legend_entry(const lm_plot *p, int i) {
    if (i == p->count) return p->kind == LM_PLOT_SWEEP ? "best" : NULL;
    return p->series[i].count > 0 || p->series[i].has_diverged ? p->series[i].name : NULL;
}

/* This sets the widths of the names in each column, and returns the legend's whole width. */
static double measure_columns(double *widths, const lm_plot *p, int columns) {
    double total = -COLUMN_GAP;
    for (int column = 0; column < columns; column++)
        widths[column] = 0;
    for (int i = 0, entry = 0; i <= p->count; i++) {
        if (!legend_entry(p, i)) continue;
        double *width = &widths[entry++ % columns];
        *width = fmax(*width, lm_text_width(legend_entry(p, i)) + 1);
    }
    for (int column = 0; column < columns && widths[column] > 0; column++)
        total += KEY_WIDTH + widths[column] + COLUMN_GAP;
    return total;
}

/* The legend lies below the frame, where it covers no data. It has as many columns as fit, and names wrap only if there
 * is one. This returns its bottom, and only measures if `out` is NULL. */
static double write_legend(FILE *out, const layout *l) {
    const lm_plot *p = l->plot;
    if (!p->has_legend || l->is_empty) return l->legend_top;
    double widths[MOST_COLUMNS], space = p->width - 2 * EDGE;
    int columns = MOST_COLUMNS, column = 0;
    while (columns > 1 && measure_columns(widths, p, columns) > space)
        columns--;
    double total = fmin(measure_columns(widths, p, columns), space);
    double left = fmin(fmax(EDGE, (l->x.from + l->x.to - total) / 2), p->width - EDGE - total);
    double x = left, top = l->legend_top, bottom = top;
    if (out) fputs("<g class=\"legend\">\n", out);
    for (int i = 0; i <= p->count; i++) {
        const char *name = legend_entry(p, i);
        if (!name) continue;
        if (column == columns) column = 0, x = left, top = bottom;
        double width = fmin(widths[column++], space - KEY_WIDTH);
        position key = {x, top + LM_LINE_HEIGHT / 2.0};
        x += KEY_WIDTH + width + COLUMN_GAP;
        bottom = fmax(bottom, top + fmax(LM_LINE_HEIGHT, lm_text_height(name, width)) + 1);
        if (!out) continue;
        if (i < p->count) {
            write_key(out, p, &p->series[i], key);
        } else {
            fputs("<g stroke=\"currentColor\">", out);
            write_ring(out, (position){key.x + (KEY_WIDTH - 5) / 2.0, key.y});
            fputs("</g>", out);
        }
        lm_write_text(out, name, key.x + KEY_WIDTH, key.y + 4, width, false);
    }
    if (out) fputs("</g>\n", out);
    return bottom + EDGE;
}

double lm_plot_height(const lm_plot *p) {
    layout l = lay_out(p);
    return ceil(write_legend(NULL, &l));
}

void lm_plot_write(FILE *out, const lm_plot *p) {
    layout l = lay_out(p);
    double height = lm_plot_height(p);
    fprintf(out,
            "<svg class=\"chart\" role=\"img\" aria-label=\"%s\" width=\"%g\" height=\"%g\" viewBox=\"0 0 %g %g\" "
            "font-size=\"%d\" fill=\"currentColor\">\n",
            p->title, p->width, height, p->width, height, LM_FONT_SIZE);
    if (p->shows_title)
        fprintf(out, "<text x=\"%d\" y=\"16\" font-size=\"13\" font-weight=\"600\">%s</text>\n", EDGE, p->title);
    if (l.is_empty) {
        lm_write_text(out, "nothing recorded", p->width / 2, height / 2, p->width, true);
        fputs("</svg>\n", out);
        return;
    }
    write_axes(out, &l);
    write_lines(out, &l);
    lane_use use = {0};
    position *dots = lm_alloc(2 * (int64_t)p->count, sizeof *dots);
    for (int i = p->count - 1; i >= 0; i--)
        dots[i] = write_markers(out, &l, &p->series[i], &use);
    if (p->kind == LM_PLOT_NUMBERED) write_numbers(out, &l, dots);
    free(dots);
    write_legend(out, &l);
    fputs("</svg>\n", out);
}

void lm_plot_free(lm_plot *p) {
    for (int i = 0; i < p->count; i++) {
        free(p->series[i].name);
        free(p->series[i].points);
    }
    free(p->series);
}
