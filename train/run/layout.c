#include "train/run/layout.h"

#include "train/run/settings.h"

/* The stock recipes pad as their papers did, but a bare .bin has no documents to pad. */
static bool recipe_cannot_pad(const lm_run *run) {
    return run->options.layout == LM_LAYOUT_PAD && run->corpus.documents == 0 &&
           lm_command_source(&run->command, "layout") == LM_FROM_RECIPE &&
           lm_recipe_stock_name(&run->options.recipe).text[0];
}

void lm_run_choose_layout(lm_run *run) {
    lm_layout *layout = &run->options.layout;
    if (recipe_cannot_pad(run)) *layout = LM_LAYOUT_STREAM;
    if (*layout == LM_LAYOUT_DEFAULT && run->start == LM_START_RESUMED &&
        lm_settings_same_data(run, run->saved.settings))
        *layout = lm_layout_named(json_string_value(json_object_get(run->saved.settings, "layout")));
    run->layout_is_named = *layout != LM_LAYOUT_DEFAULT;
    *layout = lm_layout_resolve(*layout, &run->corpus);
}

static lm_status measure(lm_coverage *coverage, lm_corpus *corpus, const lm_run *run, lm_error *err) {
    const lm_train_options *o = &run->options;
    if (!corpus->path) return LM_OK;
    LM_TRY(lm_coverage_measure(coverage, corpus, o->layout, o->max_length, err));
    if (run->layout_is_named || corpus->documents == 0 || !lm_loses_most_tokens(o->layout, *coverage)) return LM_OK;
    return lm_refuse_padding(corpus, *coverage, o->max_length, "", err);
}

lm_status lm_run_measure_coverage(lm_run *run, lm_error *err) {
    LM_TRY(measure(&run->coverage, &run->corpus, run, err));
    return measure(&run->validation_coverage, &run->validation.corpus, run, err);
}

void lm_run_log_coverage(const lm_run *run) {
    const lm_scoring_data *validation = &run->validation;
    lm_path cutting = lm_path_of("the %s layout", lm_layout_names[run->options.layout]);
    lm_coverage_log(&run->corpus, run->coverage, cutting.text, (lm_token_limit){0});
    if (!validation->corpus.path) return;
    lm_token_limit limit = {validation->rows < validation->loader.sequences ? "--eval_max_tokens" : NULL,
                            validation->targets};
    lm_coverage_log(&validation->corpus, run->validation_coverage, cutting.text, limit);
}
