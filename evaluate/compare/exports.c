#include "evaluate/compare/exports.h"

#include <string.h>

#include "common/base/log.h"
#include "common/base/output.h"
#include "common/base/ownership.h"
#include "evaluate/compare/page.h"

#define OPTION(field) LM_OPTION(lm_export_options, field, LM_OPT_TEXT), NULL
const lm_option lm_export_option_table[] = {
    {OPTION(html), "write one page with the table, the curves and the samples", "FILE"},
    {OPTION(svg), "write a picture of perplexity by tokens and by memory", "FILE"},
    {OPTION(figures),
     "write a paper's figures as SVG: loss, perplexity, lr, gradnorm, perplexity_by_memory and perplexity_by_lr",
     "DIR"},
    {OPTION(curves), "write every step of every seed as CSV, with one observation a line", "FILE"},
    {NULL},
};

/* Each file is an export. The figures come first, under the numbers of their charts. */
enum { PAGE = LM_CHARTS, PICTURE, CURVES, EXPORTS };

/* The path is empty if the file was not asked for. */
static lm_path path_of(const lm_export_options *o, int which) {
    const char *given = which == PAGE ? o->html : which == PICTURE ? o->svg : which == CURVES ? o->curves : o->figures;
    if (!given) return (lm_path){""};
    return which < LM_CHARTS ? lm_path_join(given, lm_path_of("%s.svg", lm_figure_names[which]).text)
                             : lm_path_of("%s", given);
}

static lm_proof proof_of(int which) {
    lm_proof proof = {"a picture from lm-eval compare", "give another name", lm_prove_by_opening, lm_picture_opening};
    if (which == PAGE) proof.what = "a page from lm-eval compare", proof.context = lm_page_opening;
    if (which == CURVES) proof.what = "the curves from lm-eval compare", proof.context = LM_CURVES_HEADING "\n*";
    return proof;
}

lm_status lm_exports_check(const lm_export_options *o, lm_error *err) {
    if (o->figures && lm_path_exists(o->figures) && !lm_is_folder(o->figures))
        return lm_refuse(err, "%s: is not a folder; give --figures a folder's name", o->figures);
    for (int which = 0; which < EXPORTS; which++) {
        lm_path path = path_of(o, which);
        if (!path.text[0]) continue;
        for (int earlier = 0; earlier < which; earlier++)
            if (strcmp(path.text, path_of(o, earlier).text) == 0)
                return lm_refuse(err, "%s: two results would go there; give each its own name", path.text);
        LM_TRY(lm_check_replaceable(path.text, proof_of(which), err));
    }
    return LM_OK;
}

/* The curves may be larger than the memory, so the file is written as a stream. */
static lm_status fill(const lm_output *file, const lm_export_options *o, const lm_comparison *c, int which,
                      lm_error *err) {
    FILE *out = fopen(file->temporary, "we");
    if (!out) return lm_write_failure(file->path, err);
    lm_status status = which == CURVES ? lm_curves_write_csv(out, c, err) : LM_OK;
    if (which == PAGE) lm_write_page(out, c);
    if (which == PICTURE) lm_write_picture(out, c);
    if (which < LM_CHARTS) lm_write_figure(out, c, &o->of_figures, which);
    if (!status && (fflush(out) != 0 || ferror(out))) status = lm_write_failure(file->path, err);
    if (fclose(out) != 0 && !status) status = lm_write_failure(file->path, err);
    return status;
}

static lm_status save(const char *path, const lm_export_options *o, const lm_comparison *c, int which, lm_error *err) {
    lm_output file = {0};
    LM_TRY(lm_make_folders(lm_path_folder(path).text, err));
    lm_status status = lm_output_open(&file, path, err);
    if (!status) status = fill(&file, o, c, which, err);
    if (!status) status = lm_output_publish(&file, err);
    lm_output_close(&file);
    return status;
}

lm_status lm_exports_write(const lm_export_options *o, lm_comparison *c, lm_error *err) {
    if (o->figures) LM_TRY(lm_figure_options_check(&o->of_figures, err));
    if (o->html || o->svg || o->figures) LM_TRY(lm_curves_read(c, err));
    for (int which = 0; which < EXPORTS; which++) {
        lm_path path = path_of(o, which);
        if (!path.text[0]) continue;
        LM_TRY(save(path.text, o, c, which, err));
        if (which >= LM_CHARTS) lm_log("wrote %s", path.text);
    }
    if (o->figures) lm_log("wrote %d figures in %s", LM_CHARTS, o->figures);
    return LM_OK;
}
