#include "evaluate/compare/plot/axis.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "evaluate/compare/plot/lettering.h"

lm_axis lm_axis_new(const char *label) {
    return (lm_axis){label, INFINITY, -INFINITY, .unit = 1, .suffix = ""};
}

void lm_axis_include(lm_axis *a, double value) {
    if (!isfinite(value)) return;
    a->low = fmin(a->low, value);
    a->high = fmax(a->high, value);
}

static void add_margins(lm_axis *a, double fraction) {
    if (a->is_log) {
        double factor = a->high > 1.000001 * a->low ? pow(a->high / a->low, fraction) : 2;
        a->low /= factor, a->high *= factor;
        return;
    }
    double span = a->high - a->low,
           margin = span > 1e-9 * fabs(a->high) ? fraction * span : 0.05 * fabs(a->high) + 1e-9;
    a->low = a->low < 0 ? a->low - margin : fmax(0, a->low - margin);
    a->high += margin;
}

/* Where all the data lie beyond one limit, the axis shrinks to that limit, and gets its span from the margin. */
void lm_axis_finish(lm_axis *a, lm_limits limits, double margin) {
    if (!isnan(limits.low)) a->low = limits.low, a->high = fmax(a->high, a->low);
    if (!isnan(limits.high)) a->high = limits.high, a->low = fmin(a->low, a->high);
    if (a->low > a->high) a->low = a->high = 1;
    if (a->low <= 0) a->is_log = false;
    add_margins(a, margin);
    if (!isnan(limits.low)) a->low = limits.low;
    if (!isnan(limits.high)) a->high = limits.high;
}

bool lm_axis_holds(const lm_axis *a, double value) {
    double rounding = 1e-12 * fabs(value);
    return value >= a->low - rounding && value <= a->high + rounding;
}

/* Viewers draw coordinates that are very far outside the picture wrongly, so those are brought nearer. */
double lm_axis_pixel(const lm_axis *a, double value) {
    double fraction =
        a->is_log ? log(fmax(value, 0) / a->low) / log(a->high / a->low) : (value - a->low) / (a->high - a->low);
    return a->from + fmax(-50, fmin(50, fraction)) * (a->to - a->from);
}

static void add_tick(lm_ticks *ticks, const lm_axis *a, double value) {
    if (!lm_axis_holds(a, value) || ticks->count == LM_MAX_TICKS) return;
    char *text = ticks->texts[ticks->count], number[20];
    double shown = value / a->unit + 0.0; /* Adding 0 takes the sign from a negative zero. */
    snprintf(number, sizeof number, shown >= 1e5 && a->is_log ? "%.5g" : "%.9g", shown);
    char *exponent = strchr(number, 'e');
    if (exponent) snprintf(exponent, 8, "e%d", (int16_t)strtol(exponent + 1, NULL, 10)); /* 1e-05 becomes 1e-5. */
    snprintf(text, sizeof ticks->texts[0], "%s%s", number, value > 0 ? a->suffix : "");
    ticks->widest = fmax(ticks->widest, lm_text_width(text));
    ticks->values[ticks->count++] = value;
}

/* These ticks are 1, 2 or 5 times a power of ten apart, and further with each level. */
static lm_ticks even_ticks(const lm_axis *a, int level) {
    lm_ticks ticks = {0};
    int decades = level / 3;
    double step = a->unit * pow(10, floor(log10((a->high - a->low) / a->unit)) - 1 + decades);
    step *= (double[]){1, 2, 5}[level % 3];
    for (int i = 0; i < LM_MAX_TICKS; i++)
        add_tick(&ticks, a, (floor(a->low / step) + i) * step);
    return ticks;
}

/* The levels have ticks at 1, 2 and 5 times each power of ten; at 1 and 3 times; at each power; and at ever fewer. */
static lm_ticks logarithmic_ticks(const lm_axis *a, int level) {
    lm_ticks ticks = {0};
    double stride = level > 2 ? pow(2, level - 2) : 1, first = stride * floor(log10(a->low) / stride);
    for (int i = 0; i < LM_MAX_TICKS; i++) {
        double power = pow(10, first + i * stride);
        add_tick(&ticks, a, power);
        if (level <= 1) add_tick(&ticks, a, (level == 0 ? 2 : 3) * power);
        if (level == 0) add_tick(&ticks, a, 5 * power);
    }
    return ticks;
}

static bool are_crowded(const lm_ticks *ticks, const lm_axis *a) {
    for (int i = 1; i < ticks->count; i++) {
        double widths = (lm_text_width(ticks->texts[i - 1]) + lm_text_width(ticks->texts[i])) / 2;
        double needed = a->to < a->from ? 1.8 * LM_LINE_HEIGHT : fmax(32, widths + 8);
        if (fabs(lm_axis_pixel(a, ticks->values[i]) - lm_axis_pixel(a, ticks->values[i - 1])) < needed) return true;
    }
    return ticks->count > 9;
}

lm_ticks lm_axis_ticks(const lm_axis *a) {
    for (int level = 0;; level++) {
        lm_ticks ticks = a->is_log && a->high > 6 * a->low ? logarithmic_ticks(a, level) : even_ticks(a, level);
        if (!are_crowded(&ticks, a) || level == 12) return ticks;
    }
}
