#include "sweep/report.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"
#include "common/base/ownership.h"
#include "common/base/results.h"
#include "sweep/programs.h"

#define TABLE_OPENING "% lm-sweep wrote this table, and will replace it."

/* A study is named after its file, or else after its settings. */
static lm_path results_folder(const lm_run_list *runs) {
    const lm_study_options *o = &runs->study->options;
    if (o->results) return lm_path_of("%s", o->results);
    lm_path name = o->study ? lm_path_stem(o->study) : (lm_path){0};
    for (int64_t i = 0; i < runs->settings.count && !o->study; i++)
        name = lm_path_of("%s%s%s", name.text, i ? "+" : "", runs->settings.items[i].stem.text);
    return lm_path_join("results", lm_folders_short_name(name.text).text);
}

/* This takes over `options`. Runs without a validation loss have no best. */
static lm_status compare(char **out, json_t *options, const lm_run_list *runs, bool shows_log, lm_error *err) {
    json_t *words = json_pack("[s]", "compare");
    bool all_validate = true;
    for (int64_t i = 0; i < runs->settings.count; i++)
        all_validate &= lm_settings_validates(&runs->settings.items[i]);
    if (all_validate) lm_words_add(words, "--best");
    lm_words_add_all(words, options);
    lm_words_add(words, "--");
    for (int64_t i = 0; i < runs->count; i++)
        if (lm_is_folder(runs->items[i].folder)) lm_words_add(words, runs->items[i].folder);
    lm_status status = lm_programs_ask(out, "lm-eval", words, shows_log, err);
    json_decref(words);
    json_decref(options);
    return status;
}

static lm_status write_files(const char *folder, const lm_run_list *runs, lm_error *err) {
    lm_path path = lm_path_join(folder, "table.tex");
    lm_proof proof = {"a table from lm-sweep", "choose other --results", lm_prove_by_opening, TABLE_OPENING "*"};
    LM_TRY(lm_check_replaceable(path.text, proof, err));
    LM_TRY(lm_make_folders(folder, err));
    json_t *options = json_pack("[s]", "--format=latex");
    lm_words_add_option(options, "figures", lm_path_join(folder, "figures").text);
    lm_words_add_option(options, "curves", lm_path_join(folder, "curves.csv").text);
    char *table;
    lm_status status = compare(&table, options, runs, false, err);
    char *text = lm_format("%s\n%s", TABLE_OPENING, table);
    if (!status) status = lm_write_file(path.text, text, (int64_t)strlen(text), err);
    free(text);
    free(table);
    return status;
}

lm_status lm_report_write(const lm_run_list *runs, lm_error *err) {
    char *table;
    lm_status status = compare(&table, json_array(), runs, true, err);
    if (!status) fputs(table, stdout);
    free(table);
    LM_TRY(status);
    LM_TRY(lm_flush_results(err));
    lm_path folder = results_folder(runs);
    LM_TRY(write_files(folder.text, runs, err));
    lm_log("wrote table.tex, curves.csv and figures/ in %s", folder.text);
    return LM_OK;
}
