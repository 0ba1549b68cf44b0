#include "evaluate/compare/figures.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "evaluate/compare/page.h"

enum { PIXELS_PER_INCH = 96, MAX_AXIS_LABEL_BYTES = 200 };

const char *const lm_figure_names[] = {"loss",     "perplexity",           "lr",
                                       "gradnorm", "perplexity_by_memory", "perplexity_by_lr"};
static const char *const x_axis_names[] = {"steps", "tokens", "time", NULL};

#define OPTION(field, type) LM_OPTION(lm_figure_options, field, type)
const lm_option lm_figure_option_table[] = {
    {OPTION(x_axis, LM_OPT_CHOICE), "tokens", "of the curves", .choices = x_axis_names},
    {OPTION(xlim, LM_OPT_TEXT), NULL, "limits of a figure's x axis, or of all four curves', as in 1B:5B or 30min:",
     "[FIGURE=]LOW:HIGH", .is_repeatable = true},
    {OPTION(ylim, LM_OPT_TEXT), NULL,
     "limits of a figure's y axis, or of all three perplexities', as in loss=3:5 or :60", "[FIGURE=]LOW:HIGH",
     .is_repeatable = true},
    {OPTION(xlabel, LM_OPT_TEXT), NULL, "name of a figure's x axis, or of all four curves'", "[FIGURE=]TEXT",
     .is_repeatable = true},
    {OPTION(ylabel, LM_OPT_TEXT), NULL, "name of a figure's y axis, or of all three perplexities'", "[FIGURE=]TEXT",
     .is_repeatable = true},
    {OPTION(figure_width, LM_OPT_REAL), "3.25", "in inches; the letters keep their size", .min = 2, .max = 20},
    {OPTION(figure_height, LM_OPT_REAL), "2.25", "in inches, without the legend", .min = 1.5, .max = 20},
    {NULL},
};

/* This moves *items past their first line, which it copies. */
static bool next_item(lm_path *item, const char **items) {
    if (!*items || !**items) return false;
    size_t length = strcspn(*items, "\n");
    *item = lm_path_of("%.*s", (int)length, *items);
    *items += length + ((*items)[length] == '\n');
    return true;
}

/* This returns the item without its "FIGURE=", and sets *chart to that figure, or to -1. */
static const char *value_of(const char *item, int *chart) {
    size_t length = strcspn(item, "=");
    for (*chart = LM_CHARTS - 1; *chart >= 0; --*chart)
        if (item[length] && strlen(lm_figure_names[*chart]) == length &&
            strncmp(item, lm_figure_names[*chart], length) == 0)
            return item + length + 1;
    return item;
}

/* An item that names no figure is for those that share an axis: the curves' x, or the perplexity. One that names the
 * figure takes precedence, and then the later one does. */
static bool find_value(lm_path *value, const char *items, int chart, bool is_x) {
    bool shares_axis = is_x ? chart < LM_CURVES : chart == LM_CURVE_VALIDATION || chart >= LM_CURVES;
    bool is_named = false, is_found = false;
    for (lm_path item; next_item(&item, &items);) {
        int named;
        const char *text = value_of(item.text, &named);
        if (named != chart && (named >= 0 || is_named || !shares_axis)) continue;
        *value = lm_path_of("%s", text);
        is_named = named == chart, is_found = true;
    }
    return is_found;
}

static bool parse_limit(double *limit, const char *text) {
    static const struct {
        const char *name;
        double factor;
    } units[] = {{"", 1},  {"K", 1e3},  {"M", 1e6},  {"B", 1e9},      {"T", 1e12},
                 {"s", 1}, {"min", 60}, {"h", 3600}, {"MiB", 0x1p20}, {"GiB", 0x1p30}};
    char *end;
    *limit = NAN;
    if (!text[strspn(text, " ")]) return true;
    double number = strtod(text, &end);
    for (int i = 0; i < LM_COUNT_OF(units) && end > text; i++)
        if (strcasecmp(end + strspn(end, " "), units[i].name) == 0) *limit = number * units[i].factor;
    return fabs(*limit) <= 1e30;
}

static bool parse_limits(lm_limits *limits, const char *text) {
    const char *colon = strchr(text, ':');
    return colon && parse_limit(&limits->low, lm_path_of("%.*s", (int)(colon - text), text).text) &&
           parse_limit(&limits->high, colon + 1);
}

static lm_status check_limits(const char *option, const char *items, bool is_x, lm_error *err) {
    for (lm_path item; next_item(&item, &items);) {
        int chart;
        lm_limits limits;
        const char *text = value_of(item.text, &chart);
        if (chart < 0 && strchr(text, '='))
            return lm_refuse(err,
                             "--%s %s: names no figure; give loss, perplexity, lr, gradnorm, perplexity_by_memory or "
                             "perplexity_by_lr",
                             option, item.text);
        if (!parse_limits(&limits, text))
            return lm_refuse(err, "--%s %s: not two limits; write LOW:HIGH, as in 20:60, 1B:5B or :60", option,
                             item.text);
        if (limits.high - limits.low <= 1e-6 * fabs(limits.high) || limits.high <= 0)
            return lm_refuse(err, "--%s %s: leaves nothing to show; give a HIGH above both LOW and 0", option,
                             item.text);
        if (is_x && chart == LM_CHART_BY_LR && limits.low <= 0)
            return lm_refuse(err, "--%s %s: that axis is logarithmic; give a LOW above 0, or none", option, item.text);
    }
    return LM_OK;
}

static lm_status check_lengths(const char *option, const char *items, size_t limit, lm_error *err) {
    for (lm_path item; next_item(&item, &items);)
        if (strlen(item.text) > limit)
            return lm_refuse(err, "--%s: is longer than %zu bytes; shorten it", option, limit);
    return LM_OK;
}

lm_status lm_figure_options_check(const lm_figure_options *o, lm_error *err) {
    LM_TRY(check_lengths("xlabel", o->xlabel, MAX_AXIS_LABEL_BYTES, err));
    LM_TRY(check_lengths("ylabel", o->ylabel, MAX_AXIS_LABEL_BYTES, err));
    LM_TRY(check_limits("xlim", o->xlim, true, err));
    LM_TRY(check_limits("ylim", o->ylim, false, err));
    return LM_OK;
}

/* Until the series are sorted, a series' style is its label's number. Those without a label follow, and then the rows
 * that --best left out, so that a row has one style in all the figures. */
static void label_series(lm_series *s, const lm_comparison *c) {
    enum { UNLABELLED = 1 << 24 };
    const lm_table_row *row = &c->rows[s->row];
    free(s->name);
    s->name = lm_format("%s", row->label ? row->label : row->method);
    s->style = row->label ? row->label_number : UNLABELLED;
    if (s->row >= c->row_count) s->style += UNLABELLED + 1;
}

static int by_style(const void *first, const void *second) {
    const lm_series *a = first, *b = second;
    return a->style != b->style ? a->style - b->style : a->row - b->row;
}

static void append(char **name, const char *text) {
    char *longer = lm_format("%s%s", *name, text);
    free(*name);
    *name = longer;
}

/* Each of these lists what may tell two rows apart, with ", " before each part. */

static lm_path method_parts(const lm_table_row *row) {
    return lm_path_of(", %s", row->method);
}

static lm_path lr_part(const lm_table_row *row) {
    return lm_path_of(", LR %g", row->lr);
}

static lm_path name_part(const lm_table_row *row) {
    return lm_path_of(", %s", row->name);
}

static bool has_part(const char *parts, const char *part, size_t length) {
    for (; parts; parts = strstr(parts + 1, ", "))
        if (strncmp(parts, part, length) == 0 && (!parts[length] || parts[length] == ',')) return true;
    return false;
}

/* A series gets each of its parts that another series of the same name lacks. */
static void tell_apart(lm_plot *plot, const lm_comparison *c, lm_path (*parts_of)(const lm_table_row *)) {
    lm_path *parts = lm_alloc(plot->count, sizeof *parts);
    char **names = (char **)lm_alloc(plot->count, sizeof(char *));
    for (int i = 0; i < plot->count; i++) {
        parts[i] = parts_of(&c->rows[plot->series[i].row]);
        names[i] = lm_format("%s", plot->series[i].name);
    }
    for (int i = 0; i < plot->count; i++)
        for (const char *part = parts[i].text, *next; part; part = next) {
            next = strstr(part + 1, ", ");
            size_t length = next ? (size_t)(next - part) : strlen(part);
            bool is_needed = false;
            for (int other = 0; other < plot->count && !is_needed; other++)
                is_needed = strcmp(names[i], names[other]) == 0 && !has_part(parts[other].text, part, length);
            if (is_needed) append(&plot->series[i].name, lm_path_of("%.*s", (int)length, part).text);
        }
    for (int i = 0; i < plot->count; i++)
        free(names[i]);
    free((void *)names);
    free(parts);
}

static void name_series(lm_plot *plot, const lm_comparison *c, int chart) {
    for (int i = 0; i < plot->count; i++)
        label_series(&plot->series[i], c);
    qsort(plot->series, (size_t)plot->count, sizeof *plot->series, by_style);
    tell_apart(plot, c, method_parts);
    if (chart != LM_CHART_BY_LR) tell_apart(plot, c, lr_part);
    tell_apart(plot, c, name_part);
    for (int i = 0; i < plot->count; i++) {
        lm_series *s = &plot->series[i];
        const lm_table_row *row = &c->rows[s->row];
        s->style = i;
        if (chart == LM_CHART_BY_LR || row->diverged_runs == 0) continue;
        append(&s->name, row->diverged_runs == row->runs
                             ? " (diverged)"
                             : lm_path_of(" (%d of %d diverged)", row->diverged_runs, row->runs).text);
    }
}

/* The limits have been checked. */
static lm_limits find_limits(const char *items, int chart, bool is_x) {
    lm_path text;
    lm_limits limits;
    return find_value(&text, items, chart, is_x) && parse_limits(&limits, text.text) ? limits : (lm_limits){NAN, NAN};
}

static char *find_axis_label(const char *items, int chart, bool is_x, const char *otherwise) {
    lm_path text;
    return lm_printable(find_value(&text, items, chart, is_x) ? text.text : otherwise);
}

void lm_write_figure(FILE *out, const lm_comparison *c, const lm_figure_options *o, int chart) {
    lm_limits x = find_limits(o->xlim, chart, true), y = find_limits(o->ylim, chart, false);
    lm_plot plot =
        lm_chart_make(c, (lm_chart_view){chart, (lm_x_axis)o->x_axis, .fits_late_part = true, .pools_seeds = true,
                                         .fits_leaders = true, .is_figure = true, &x, &y});
    name_series(&plot, c, chart);
    char *x_label = find_axis_label(o->xlabel, chart, true, plot.x.label);
    char *y_label = find_axis_label(o->ylabel, chart, false, plot.y.label);
    plot.x.label = x_label, plot.y.label = y_label;
    plot.width = o->figure_width * PIXELS_PER_INCH, plot.height = o->figure_height * PIXELS_PER_INCH;
    lm_open_picture(out, plot.width, lm_plot_height(&plot), true);
    lm_plot_write(out, &plot);
    fputs("</svg>\n", out);
    free(y_label);
    free(x_label);
    lm_plot_free(&plot);
}
