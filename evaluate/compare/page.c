/* This file writes the HTML page and the SVG picture. Neither loads anything, and the page is whole without its
 * script. */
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
    "<input type=\"checkbox\" id=\"late\" checked><label for=\"late\">fit the last four fifths</label>\n";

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
        lm_chart_view view = {.by_time = i / 2, .fits_late_part = i % 2};
        fprintf(out, "<div class=\"view %s %s\">\n", view.by_time ? "time" : "tokens",
                view.fits_late_part ? "late" : "all");
        for (; view.kind < LM_CURVES; view.kind++)
            lm_write_curves(out, c, view);
        fputs("</div>\n", out);
    }
    lm_write_memory_chart(out, c);
    fputs("</div>\n", out);
    write_samples(out, c);
    fprintf(out, "%s</body></html>\n", SCRIPT);
}

enum { LINE_HEIGHT = 20, KEY_CHARACTERS = 56, WARNING_CHARACTERS = 150 };

static void write_label(FILE *out, int x, int y, const char *text, int most_bytes) {
    int bytes = 0;
    while (text[bytes] && (bytes < most_bytes || (text[bytes] & 0xc0) == 0x80))
        bytes++;
    fprintf(out, "<text x=\"%d\" y=\"%d\">", x, y);
    write_between(out, "", lm_path_of("%.*s", bytes, text).text, text[bytes] ? "…</text>\n" : "</text>\n");
}

static void write_key(FILE *out, const lm_comparison *c, int top) {
    static const struct {
        int x;
        lm_table_column column;
    } columns[] = {{96, LM_COLUMN_METHOD},     {450, LM_COLUMN_LR},         {530, LM_COLUMN_SEEDS},
                   {610, LM_COLUMN_TRAINABLE}, {710, LM_COLUMN_PERPLEXITY}, {850, LM_COLUMN_MEMORY}};
    for (int row = -1; row < c->row_count; row++) {
        int y = top + (row + 2) * LINE_HEIGHT;
        fputs(row < 0 ? "<g font-weight=\"600\">" : "<g>", out);
        if (row >= 0) lm_write_swatch(out, row, 40, y - 4);
        if (row >= 0) fprintf(out, "<text x=\"72\" y=\"%d\">%d</text>", y, row + 1);
        for (int i = 0; i < LM_COUNT_OF(columns); i++)
            write_label(out, columns[i].x, y, lm_table_cell(c, row, columns[i].column).text, KEY_CHARACTERS);
        fputs("</g>\n", out);
    }
}

/* The picture has no figure of speed, so the same runs give much the same picture on a busy machine. */
void lm_write_picture(FILE *out, const lm_comparison *c) {
    int warnings = (int)json_array_size(c->warnings), top = LM_CHART_HEIGHT + 10;
    int width = 2 * LM_CHART_WIDTH + 20, height = top + (c->row_count + warnings + 2) * LINE_HEIGHT;
    fprintf(
        out,
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" viewBox=\"0 0 %d %d\" color=\"#1f2328\" "
        "fill=\"#1f2328\" font-family=\"Helvetica,Arial,sans-serif\" font-size=\"13\">\n"
        "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n<g transform=\"translate(10 8)\">\n",
        width, height, width, height);
    bool has_validation = false;
    for (int i = 0; i < c->run_count; i++)
        has_validation |= c->runs[i].evaluation_count > 1;
    lm_write_curves(out, c,
                    (lm_chart_view){has_validation ? LM_CURVE_VALIDATION : LM_CURVE_LOSS, .fits_late_part = true});
    fprintf(out, "</g>\n<g transform=\"translate(%d 8)\">\n", LM_CHART_WIDTH + 10);
    lm_write_memory_chart(out, c);
    fputs("</g>\n", out);
    write_key(out, c, top);
    for (int i = 0; i < warnings; i++)
        write_label(out, 40, top + (c->row_count + i + 2) * LINE_HEIGHT,
                    lm_path_of("Warning: %s", json_string_value(json_array_get(c->warnings, (size_t)i))).text,
                    WARNING_CHARACTERS);
    fputs("</svg>\n", out);
}
