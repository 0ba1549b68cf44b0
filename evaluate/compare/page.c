#include "evaluate/compare/page.h"

#include <math.h>

#include "common/base/memory.h"
#include "evaluate/compare/chart.h"

const char lm_page_opening[] = "<!doctype html>\n*<title>Comparison of runs</title>\n<style>\n:root{color-scheme:*";
const char lm_picture_opening[] =
    "<svg xmlns=* color=\"#1f2328\" fill=\"#1f2328\" *<svg class=\"chart\" role=\"img\" *";

static const char HEAD[] =
    "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
    "<meta name=\"viewport\" content=\"width=device-width,initial-scale=1\"><title>Comparison of runs</title>\n"
    "<style>\n"
    ":root{color-scheme:light dark}\n"
    "body{font:14px/1.45 system-ui,sans-serif;max-width:1500px;margin:0 auto;padding:16px 24px}\n"
    "h1{font-size:22px;margin:8px 0}h2{font-size:17px;margin:24px 0 8px}\n"
    ".note,i{opacity:.65;font-style:normal}td i{display:inline-block;width:2em}\n"
    ".warnings{border-left:4px solid #e8a10a;background:#e8a10a22;padding:8px 12px 8px 28px;overflow-wrap:anywhere}\n"
    ".wide{overflow-x:auto;margin-bottom:16px}\n"
    "table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums}\n"
    "th,td{padding:3px 10px;border-bottom:1px solid #8883;text-align:right;white-space:nowrap}\n"
    "tr>:nth-child(-n+2){text-align:left;white-space:normal;overflow-wrap:anywhere;min-width:12em}\n"
    "tr[data-row]{cursor:pointer}tr.lit{background:#8882}tr.off{opacity:.35}\n"
    "label{margin:0 14px 0 2px}\n"
    ".charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(400px,100%),1fr));gap:12px;margin-top:12px}"
    "\n"
    ".chart{width:100%;height:auto}.chart .dim{opacity:.1}.chart .off{display:none}\n"
    ".chart .lit polyline{stroke-width:2.2}\n"
    ".view{display:none}\n"
    "#tokens:checked~#late:checked~.charts .tokens.late,#tokens:checked~#late:not(:checked)~.charts .tokens.all,\n"
    "#time:checked~#late:checked~.charts .time.late,#time:checked~#late:not(:checked)~.charts .time.all"
    "{display:contents}\n"
    "pre{white-space:pre-wrap;overflow-wrap:anywhere;background:#8881;padding:8px 12px;margin:4px 0 12px}\n"
    "</style></head><body>\n";

static const char CONTROLS[] =
    "<input type=\"radio\" name=\"x\" id=\"tokens\" checked><label for=\"tokens\">by tokens</label>\n"
    "<input type=\"radio\" name=\"x\" id=\"time\"><label for=\"time\">by time</label>\n"
    "<input type=\"checkbox\" id=\"late\" checked><label for=\"late\">fit the last four fifths of the better "
    "runs</label>\n";

static const char SCRIPT[] =
    "<script>\n"
    "const marks = [...document.querySelectorAll('[data-row]')];\n"
    "const rowOf = event => event.target.closest('[data-row]')?.dataset.row;\n"
    "function light(event) {\n"
    "  const row = rowOf(event);\n"
    "  for (const mark of marks) {\n"
    "    mark.classList.toggle('lit', mark.dataset.row === row);\n"
    "    mark.classList.toggle('dim', row !== undefined && mark.dataset.row !== row);\n"
    "  }\n"
    "}\n"
    "function hide(event) {\n"
    "  for (const mark of marks) if (mark.dataset.row === rowOf(event)) mark.classList.toggle('off');\n"
    "}\n"
    "document.addEventListener('pointerover', light);\n"
    "document.addEventListener('focusin', light);\n"
    "document.querySelector('table').onclick = hide;\n"
    "document.querySelector('table').onkeydown = event => { if (event.key === 'Enter') hide(event); };\n"
    "</script>\n";

static void write_between(FILE *out, const char *before, const char *text, const char *after) {
    fputs(before, out);
    lm_write_escaped(out, text);
    fputs(after, out);
}

static void write_samples(FILE *out, const lm_comparison *c) {
    int written = 0;
    for (const lm_record *run = c->runs; run < c->runs + c->run_count; run++) {
        size_t index;
        json_t *sample;
        json_array_foreach(run->samples, index, sample) {
            if (written++ == 0) fputs("<h2>Samples</h2>\n", out);
            write_between(out, "<div>", run->name, "");
            fprintf(out, " <i>after step %.0f</i>", lm_number_in(sample, "update_step"));
            write_between(out, "<pre><b>", lm_text_in(sample, "prompt"), "</b>");
            write_between(out, "", lm_text_in(sample, "text"), "</pre></div>\n");
        }
    }
}

static void write_chart(FILE *out, const lm_comparison *c, lm_chart_view view) {
    lm_plot plot = lm_chart_make(c, view);
    bool has_line = view.chart != LM_CHART_BY_LR; /* Without a sweep, that chart would only repeat the table. */
    for (int i = 0; i < plot.count; i++)
        has_line |= plot.series[i].count > 1;
    /* The table is the key of the other charts, and it lacks the rows that --best left out. */
    plot.has_legend = view.chart == LM_CHART_BY_LR;
    if (has_line) lm_plot_write(out, &plot);
    lm_plot_free(&plot);
}

void lm_write_page(FILE *out, const lm_comparison *c) {
    fputs(HEAD, out);
    fprintf(out, "<h1>Comparison of %d run%s</h1>\n", c->run_count, c->run_count == 1 ? "" : "s");
    size_t count = json_array_size(c->warnings);
    for (size_t i = 0; i < count; i++)
        write_between(out, i == 0 ? "<ul class=\"warnings\"><li>" : "<li>",
                      json_string_value(json_array_get(c->warnings, i)), i + 1 == count ? "</li></ul>\n" : "</li>\n");
    fputs(
        "<p class=\"note\">Perplexity is the mean ± the standard deviation over seeds. Point at a row to pick out its "
        "curves, and click it to hide them.</p>\n<div class=\"wide\">",
        out);
    lm_write_table(out, c, LM_TABLE_HTML);
    fprintf(out, "</div>\n%s<div class=\"charts\">\n", CONTROLS);
    for (int i = 0; i < 4; i++) {
        lm_chart_view view = {.x = i / 2 ? LM_BY_TIME : LM_BY_TOKENS, .fits_late_part = i % 2, .fits_leaders = i % 2};
        fprintf(out, "<div class=\"view %s %s\">\n", i / 2 ? "time" : "tokens", view.fits_late_part ? "late" : "all");
        for (; view.chart < LM_CURVES; view.chart++)
            write_chart(out, c, view);
        fputs("</div>\n", out);
    }
    write_chart(out, c, (lm_chart_view){LM_CHART_BY_MEMORY, .fits_leaders = true});
    write_chart(out, c, (lm_chart_view){LM_CHART_BY_LR, .fits_leaders = true});
    fputs("</div>\n", out);
    write_samples(out, c);
    fprintf(out, "%s</body></html>\n", SCRIPT);
}

void lm_open_picture(FILE *out, double width, double height, bool is_for_print) {
    double scale = is_for_print ? 0.75 : 1;
    const char *unit = is_for_print ? "pt" : "";
    fprintf(out,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%g%s\" height=\"%g%s\" viewBox=\"0 0 %g %g\" "
            "color=\"#1f2328\" fill=\"#1f2328\" font-family=\"Helvetica,Arial,sans-serif\" font-size=\"%d\">\n"
            "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n",
            scale * width, unit, scale * height, unit, width, height, LM_FONT_SIZE);
}

enum { MARGIN = 10, PICTURE_WIDTH = 2 * (LM_CHART_WIDTH + MARGIN), KEY_LEFT = 100, KEY_GAP = 18 };
static const lm_table_column KEY_COLUMNS[] = {LM_COLUMN_METHOD,    LM_COLUMN_LR,         LM_COLUMN_SEEDS,
                                              LM_COLUMN_TRAINABLE, LM_COLUMN_PERPLEXITY, LM_COLUMN_MEMORY};

/* A column is as wide as its widest cell, but the methods wrap in what the others leave. This returns the key's bottom,
 * and only measures if `out` is NULL. */
static double write_key(FILE *out, const lm_comparison *c, double top) {
    double widths[LM_COUNT_OF(KEY_COLUMNS)] = {0}, space = PICTURE_WIDTH - KEY_LEFT - MARGIN;
    for (int i = LM_COUNT_OF(KEY_COLUMNS) - 1; i >= 0; i--) {
        for (int row = -1; row < c->row_count; row++)
            widths[i] = fmax(widths[i], lm_text_width(lm_table_cell(c, row, KEY_COLUMNS[i]).text) + 1);
        widths[i] = fmin(widths[i], i == 0 ? space : 130);
        space -= widths[i] + KEY_GAP;
    }
    for (int row = -1; row < c->row_count; row++) {
        double x = KEY_LEFT, height = LM_LINE_HEIGHT;
        if (out) fputs(row < 0 ? "<g font-weight=\"600\">" : "<g>", out);
        if (out && row >= 0) {
            lm_write_swatch(out, row, KEY_LEFT - 66, (int)top + 7);
            fprintf(out, "<text x=\"%d\" y=\"%g\" text-anchor=\"end\">%d</text>", KEY_LEFT - 10, top + 11, row + 1);
        }
        for (int i = 0; i < LM_COUNT_OF(KEY_COLUMNS); i++) {
            lm_path cell = lm_table_cell(c, row, KEY_COLUMNS[i]);
            if (out) lm_write_text(out, cell.text, x, top + 11, widths[i], false);
            height = fmax(height, lm_text_height(cell.text, widths[i]));
            x += widths[i] + KEY_GAP;
        }
        if (out) fputs("</g>\n", out);
        top += height + 5;
    }
    return top;
}

/* The picture has no figure of speed, so the same runs give much the same picture on a busy machine. */
void lm_write_picture(FILE *out, const lm_comparison *c) {
    bool has_validation = false;
    for (int i = 0; i < c->run_count; i++)
        has_validation |= c->runs[i].evaluation_count > 1;
    lm_chart_view curves = {has_validation ? LM_CURVE_VALIDATION : LM_CURVE_LOSS, LM_BY_TOKENS, .fits_late_part = true,
                            .pools_seeds = true};
    lm_plot plots[] = {lm_chart_make(c, curves), lm_chart_make(c, (lm_chart_view){LM_CHART_BY_MEMORY})};
    double top = fmax(lm_plot_height(&plots[0]), lm_plot_height(&plots[1])) + 2 * MARGIN;
    lm_open_picture(out, PICTURE_WIDTH, write_key(NULL, c, top) + MARGIN, false);
    for (int i = 0; i < LM_COUNT_OF(plots); i++) {
        fprintf(out, "<g transform=\"translate(%d %d)\">\n", MARGIN + i * LM_CHART_WIDTH, MARGIN);
        lm_plot_write(out, &plots[i]);
        fputs("</g>\n", out);
        lm_plot_free(&plots[i]);
    }
    write_key(out, c, top);
    fputs("</svg>\n", out);
}
