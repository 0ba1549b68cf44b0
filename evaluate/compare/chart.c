#include "evaluate/compare/chart.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "kernels/counts.h"

enum { LEFT = 58, RIGHT = LM_CHART_WIDTH - 18, TOP = 30, BOTTOM = LM_CHART_HEIGHT - 42 };
enum { UNCROWDED_RUNS = 4, CROWDED_POINTS = 64 }; /* Many noisy losses hide each other. */
enum { NEARBY_ROWS = 32 };

static const char *const COLOURS[] = {"#2f6fd0", "#e8710a", "#1e9e57", "#d83a4a", "#8e5bd0",
                                      "#12a5b8", "#9c6b3c", "#e06bb5", "#a3a312", "#7a8594"};
static const char *const DASHES[] = {"none", "6 3", "2 3", "8 3 2 3"};

void lm_write_escaped(FILE *out, const char *text) {
    for (; *text; text++)
        if (strchr("&<>\"'", *text))
            fprintf(out, "&#%d;", *text);
        else
            fputc(*text, out);
}

static const char *colour_of(int row) {
    return COLOURS[row % LM_COUNT_OF(COLOURS)];
}

static void open_row(FILE *out, int row, const char *title) {
    fprintf(out, "<g data-row=\"%d\" stroke=\"%s\" stroke-dasharray=\"%s\" fill=\"%s\"><title>", row, colour_of(row),
            DASHES[row / LM_COUNT_OF(COLOURS) % LM_COUNT_OF(DASHES)], colour_of(row));
    lm_write_escaped(out, title);
    fputs("</title>", out);
}

void lm_write_swatch(FILE *out, int row, int x, int y) {
    open_row(out, row, "");
    fprintf(out, "<path d=\"M%d %dh24\" stroke-width=\"3\"/></g>", x, y);
}

typedef struct {
    double low, high;
    double from, to; /* These are in pixels. */
    bool is_log;
    double unit;        /* Ticks are counted in this unit. */
    const char *suffix; /* It follows a tick's number. */
} axis;

static axis new_axis(double from, double to) {
    return (axis){INFINITY, -INFINITY, from, to, .unit = 1, .suffix = ""};
}

static void include(axis *a, double value) {
    if (!isfinite(value)) return;
    value = fmin(value, 1e300); /* This leaves space for margins. */
    a->low = fmin(a->low, value);
    a->high = fmax(a->high, value);
}

static void add_margins(axis *a, double fraction) {
    if (a->is_log) {
        double factor = pow(a->high / a->low, fraction);
        a->low /= factor, a->high *= factor;
        return;
    }
    double span = a->high - a->low,
           margin = span > 1e-9 * fabs(a->high) ? fraction * span : 0.05 * fabs(a->high) + 1e-9;
    a->low = a->low < 0 ? a->low - margin : fmax(0, a->low - margin);
    a->high += margin;
}

/* A diverged run is orders of magnitude above the others, which a linear axis would flatten. Its perplexity may be as
 * high as a double goes, which a logarithmic one would too. */
static void settle_values(axis *a, double fraction) {
    if (a->low > 0) a->high = fmin(a->high, 1e4 * a->low);
    a->is_log = a->low > 0 && a->high > 20 * a->low;
    add_margins(a, fraction);
}

static double pixel(const axis *a, double value) {
    double fraction = a->is_log ? log(value / a->low) / log(a->high / a->low) : (value - a->low) / (a->high - a->low);
    return a->from + fmax(-50, fmin(50, fraction)) * (a->to - a->from);
}

static void write_tick(FILE *out, const axis *a, double value) {
    if (!(value >= a->low && value <= a->high)) return;
    double at = pixel(a, value);
    if (a->from > a->to)
        fprintf(out, "<path d=\"M%d %.1fH%d\" stroke=\"#8883\"/><text x=\"%d\" y=\"%.1f\" text-anchor=\"end\">", LEFT,
                at, RIGHT, LEFT - 6, at + 4);
    else
        fprintf(out, "<path d=\"M%.1f %dV%d\" stroke=\"#8882\"/><text x=\"%.1f\" y=\"%d\" text-anchor=\"middle\">", at,
                TOP, BOTTOM, at, BOTTOM + 16);
    fprintf(out, "%g%s</text>\n", value / a->unit, value > 0 ? a->suffix : "");
}

/* Ticks lie at round numbers, which are 1, 2 or 5 times a power of ten apart. */
static void write_ticks(FILE *out, const axis *a) {
    if (a->is_log) {
        double decades = log10(a->high / a->low), stride = ceil(decades / 7);
        for (int i = 0; i < 10; i++) {
            double power = pow(10, floor(log10(a->low)) + i * stride);
            write_tick(out, a, power);
            if (decades < 3.5) write_tick(out, a, 3 * power);
        }
        return;
    }
    double rough = (a->high - a->low) / a->unit / 7, power = pow(10, floor(log10(rough)));
    double step = a->unit * power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : 2);
    for (int i = 0; i < 9; i++)
        write_tick(out, a, (ceil(a->low / step) + i) * step);
}

/* This gives false, and a closed chart, if there is nothing to draw. */
static bool open_chart(FILE *out, const char *title, const axis *x, const char *x_name, const axis *y) {
    fprintf(out,
            "<svg class=\"chart\" role=\"img\" aria-label=\"%s\" width=\"%d\" height=\"%d\" viewBox=\"0 0 %d %d\" "
            "font-size=\"11\" fill=\"currentColor\"><text x=\"8\" y=\"17\" font-size=\"13\" "
            "font-weight=\"600\">%s%s</text>\n",
            title, LM_CHART_WIDTH, LM_CHART_HEIGHT, LM_CHART_WIDTH, LM_CHART_HEIGHT, title,
            y->is_log ? " (log scale)" : "");
    bool has_points = x->low < x->high && y->low < y->high;
    fprintf(out, "<text x=\"%d\" y=\"%d\" text-anchor=\"middle\">%s</text>\n", (LEFT + RIGHT) / 2,
            has_points ? BOTTOM + 34 : LM_CHART_HEIGHT / 2, has_points ? x_name : "nothing recorded");
    if (!has_points) {
        fputs("</svg>\n", out);
        return false;
    }
    write_ticks(out, x);
    write_ticks(out, y);
    fprintf(out, "<path d=\"M%d %dV%dH%d\" fill=\"none\" stroke=\"#888\"/>\n", LEFT, TOP, BOTTOM, RIGHT);
    return true;
}

typedef struct {
    double x, y;
} position;

/* A mean would hide a spike of the gradient. */
static position position_of(const lm_curve_point *point, lm_chart_view view) {
    double count = (double)point->count;
    return (position){(view.by_time ? point->seconds : point->tokens) / count,
                      view.kind == LM_CURVE_GRADNORM ? point->highest : point->value / count};
}

static const char *choose_unit(axis *x, bool by_time) {
    static const char *const suffixes[] = {"", "K", "M", "B", "T"};
    if (by_time) {
        x->unit = x->high > 7200 ? 3600 : x->high > 180 ? 60 : 1;
        return x->unit == 3600 ? "hours in steps" : x->unit == 60 ? "minutes in steps" : "seconds in steps";
    }
    for (int i = 1; i < LM_COUNT_OF(suffixes) && x->high >= 2000 * x->unit; i++)
        x->unit *= 1000, x->suffix = suffixes[i];
    return "tokens";
}

static void write_curve(FILE *out, int row, const lm_record *run, lm_chart_view view, bool is_crowded, const axis *x,
                        const axis *y) {
    const lm_curve *curve = &run->curves[view.kind];
    if (curve->count == 0) return;
    open_row(out, row, run->name);
    fputs("<polyline fill=\"none\" stroke-width=\"1.4\" stroke-linejoin=\"round\" points=\"", out);
    int group = is_crowded && view.kind == LM_CURVE_LOSS ? 1 + curve->count / CROWDED_POINTS : 1;
    for (int i = 0; i < curve->count; i += group) {
        lm_curve_point point = curve->points[i];
        for (int j = i + 1; j < i + group && j < curve->count; j++)
            point = lm_curve_merged(point, curve->points[j]);
        position p = position_of(&point, view);
        fprintf(out, "%.1f,%.1f ", pixel(x, p.x), pixel(y, p.y));
    }
    fputs("\"/>", out);
    for (int i = 0; i < curve->count && curve->count <= (view.kind == LM_CURVE_VALIDATION ? 30 : 1); i++) {
        position p = position_of(&curve->points[i], view);
        fprintf(out, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"2.5\" stroke=\"none\"><title>", pixel(x, p.x), pixel(y, p.y));
        lm_write_escaped(out, run->name);
        fprintf(out, ": %.5g</title></circle>", p.y);
    }
    fputs("</g>\n", out);
}

void lm_write_curves(FILE *out, const lm_comparison *c, lm_chart_view view) {
    static const char *const titles[] = {"Training loss", "Validation perplexity", "Learning rate", "Gradient norm"};
    axis x = new_axis(LEFT, RIGHT), y = new_axis(BOTTOM, TOP);
    include(&x, 0);
    for (const lm_record *run = c->runs; run < c->runs + c->run_count; run++) {
        const lm_curve *curve = &run->curves[view.kind];
        for (int i = 0; i < curve->count; i++) {
            position p = position_of(&curve->points[i], view);
            include(&x, p.x);
            if (!view.fits_late_part || view.kind == LM_CURVE_LR || 5 * (i + 1) >= curve->count) include(&y, p.y);
        }
    }
    add_margins(&x, 0.02);
    if (view.kind == LM_CURVE_LR && y.low <= y.high) include(&y, 0);
    settle_values(&y, 0.04);
    if (!open_chart(out, titles[view.kind], &x, choose_unit(&x, view.by_time), &y)) return;
    /* An inner viewport clips the lines. The best row is drawn last, on top. */
    fprintf(out, "<svg x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" viewBox=\"%d %d %d %d\">\n", LEFT, TOP,
            RIGHT - LEFT, BOTTOM - TOP, LEFT, TOP, RIGHT - LEFT, BOTTOM - TOP);
    for (int row = c->row_count - 1; row >= 0; row--)
        for (const lm_record *run = c->rows[row].first; run; run = run->next_in_row)
            write_curve(out, row, run, view, c->run_count > UNCROWDED_RUNS, &x, &y);
    fputs("</svg></svg>\n", out);
}

/* What is above the axis sits at its end. */
static position row_position(const lm_table_row *row, const axis *x, const axis *y) {
    return (position){pixel(x, row->peak_memory), pixel(y, row->perplexity > y->high ? y->high : row->perplexity)};
}

/* A point's number goes to the side where it is furthest from the other points, and from the numbers of later rows.
 * The rows are sorted by perplexity, which is the height, so only nearby ones are looked at. */
static position label_position(const lm_comparison *c, int row, const position *labels, const axis *x, const axis *y) {
    static const position sides[] = {{13, 0}, {-13, 0}, {10, -11}, {-10, -11}, {10, 11}, {-10, 11}};
    position best = {0}, own = row_position(&c->rows[row], x, y);
    double widest = -1;
    int first = (int)lm_max(0, row - NEARBY_ROWS), end = (int)lm_min(c->row_count, row + 1 + NEARBY_ROWS);
    for (int i = 0; i < LM_COUNT_OF(sides); i++) {
        position p = {own.x + sides[i].x, own.y + sides[i].y};
        double clearance = 24;
        for (int other = first; other < end; other++) {
            position theirs = row_position(&c->rows[other], x, y);
            if (other != row) clearance = fmin(clearance, hypot(theirs.x - p.x, theirs.y - p.y));
        }
        for (int later = row + 1; later < end; later++)
            clearance = fmin(clearance, hypot(labels[later].x - p.x, labels[later].y - p.y));
        if (clearance > widest) widest = clearance, best = p;
    }
    return best;
}

void lm_write_memory_chart(FILE *out, const lm_comparison *c) {
    axis x = new_axis(LEFT, RIGHT), y = new_axis(BOTTOM, TOP);
    for (const lm_table_row *r = c->rows; r < c->rows + c->row_count; r++) {
        if (isnan(r->perplexity + r->peak_memory)) continue;
        include(&x, r->peak_memory);
        include(&y, r->perplexity - fmin(fmax(r->spread, 0), r->perplexity / 2));
        include(&y, r->perplexity + fmax(r->spread, 0));
    }
    /* Noise would otherwise fill the axis. */
    if (x.high - x.low < 0.05 * x.high) x.low *= 0.975, x.high *= 1.025;
    add_margins(&x, 0.1);
    settle_values(&y, 0.08);
    x.unit = x.high > 0x1p31 ? 0x1p30 : 0x1p20;
    const char *x_name = x.unit == 0x1p30 ? "peak memory a rank, GiB" : "peak memory a rank, MiB";
    if (!open_chart(out, "Perplexity against memory", &x, x_name, &y)) return;
    position *labels = lm_alloc(c->row_count, sizeof *labels);
    for (int row = c->row_count - 1; row >= 0; row--) {
        const lm_table_row *r = &c->rows[row];
        if (isnan(r->perplexity + r->peak_memory)) continue;
        position at = row_position(r, &x, &y);
        position label = labels[row] = label_position(c, row, labels, &x, &y);
        open_row(out, row, lm_path_of("%s: %.5g", r->name, r->perplexity).text);
        if (r->spread > 0 && r->perplexity < y.high)
            fprintf(out, "<path d=\"M%.1f %.1fV%.1f\" stroke-width=\"1.5\" stroke-dasharray=\"none\"/>", at.x,
                    pixel(&y, fmax(y.low, r->perplexity - r->spread)),
                    pixel(&y, fmin(y.high, r->perplexity + r->spread)));
        fprintf(
            out,
            "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"4.5\" stroke=\"none\"/><text x=\"%.1f\" y=\"%.1f\" stroke=\"none\" "
            "text-anchor=\"middle\" font-weight=\"600\">%d</text></g>\n",
            at.x, at.y, label.x, label.y + 4, row + 1);
    }
    free(labels);
    fputs("</svg>\n", out);
}
