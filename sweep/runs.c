#include "sweep/runs.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "common/formats/run_outcome.h"
#include "common/formats/save_dir.h"
#include "sweep/tuning.h"

enum { MAX_NAMING_TRIES = 8 };

static bool take_line(void *outcome, json_t *line, int64_t step) {
    lm_outcome_add_line(outcome, line, step);
    return true;
}

/* A run without its last checkpoint is due, whatever its metrics say, unless it has recorded a divergence. */
lm_status lm_runs_read_outcome(lm_sweep_run *run, lm_error *err) {
    json_t *settings;
    run->state = LM_RUN_DUE;
    run->perplexity = NAN;
    lm_status status = lm_json_load(&settings, lm_path_join(run->folder, LM_SETTINGS_FILE).text, 0, err);
    if (status) return status == LM_BAD_INPUT ? LM_OK : status;
    lm_outcome outcome = lm_outcome_start(run->folder, settings);
    int64_t last_step = json_integer_value(json_object_get(settings, LM_LAST_UPDATE_KEY));
    json_decref(settings);
    if (!outcome.has_failed && !lm_checkpoint_has_state(lm_checkpoint_path(run->folder, last_step).text)) return LM_OK;
    lm_line_reader reader = {take_line, &outcome};
    LM_TRY(lm_record_lines_read(&reader, lm_path_join(run->folder, LM_METRICS_FILE).text, err));
    run->state = lm_outcome_has_diverged(&outcome) ? LM_RUN_DIVERGED : LM_RUN_FINISHED;
    run->perplexity = run->state == LM_RUN_DIVERGED ? INFINITY : outcome.final_perplexity;
    return LM_OK;
}

static bool has_ended(const lm_sweep_run *run) {
    return run && (run->state == LM_RUN_FINISHED || run->state == LM_RUN_DIVERGED);
}

static bool is_newer(const char *path, const char *than) {
    struct stat a, b;
    return path && stat(path, &a) == 0 && stat(than, &b) == 0 &&
           (a.st_mtim.tv_sec != b.st_mtim.tv_sec ? a.st_mtim.tv_sec > b.st_mtim.tv_sec
                                                 : a.st_mtim.tv_nsec > b.st_mtim.tv_nsec);
}

/* It is for lm-train to say whether a result is that of today's data, and whether a run that no sweep reserved is of
 * this setting. Under SLURM, pretrain.sh's own record of the command and the files serves for this. */
static bool may_be_outdated(const lm_sweep_run *run) {
    lm_path settings = lm_path_join(run->folder, LM_SETTINGS_FILE);
    const json_t *sets = json_object_get(run->setting->options, "val_set");
    for (size_t i = 0; i < json_array_size(sets); i++)
        if (is_newer(strchr(lm_words_at(sets, i), '=') + 1, settings.text)) return true;
    return !lm_folders_is_reserved(run->folder) ||
           is_newer(json_string_value(json_object_get(run->setting->options, "data_path")), settings.text) ||
           is_newer(json_string_value(json_object_get(run->setting->options, "val_data_path")), settings.text);
}

static char *copy_of(const char *text) {
    return text ? lm_format("%s", text) : NULL;
}

static lm_status refuse_sharing(const char *folder, lm_error *err) {
    return lm_refuse(err, "two runs would share %s; name each value once", folder);
}

static lm_sweep_run *listed_run(const lm_run_list *runs, const char *folder) {
    for (int64_t i = 0; i < runs->count; i++)
        if (strcmp(runs->items[i].folder, folder) == 0) return &runs->items[i];
    return NULL;
}

/* This finds the run in the list, or adds it. *run is valid until the next call. */
static lm_status find_run(lm_sweep_run **run, lm_run_list *runs, const lm_setting *s, const char *lr, const char *seed,
                          lm_error *err) {
    lm_path folder = lm_folders_path(&runs->folders, s, lr, seed);
    *run = listed_run(runs, folder.text);
    if (*run) return (*run)->setting == s ? LM_OK : refuse_sharing(folder.text, err);
    if (runs->count == LM_MAX_STUDY_RUNS)
        return lm_refuse(err, "the study has over %d runs; divide it", LM_MAX_STUDY_RUNS);
    LM_TRY(lm_folders_reserve(&runs->folders, s, lr, seed, err));
    runs->items = lm_grow(runs->items, &runs->capacity, runs->count + 1, sizeof *runs->items);
    *run = &runs->items[runs->count++];
    **run = (lm_sweep_run){s, copy_of(lr), copy_of(seed), copy_of(folder.text)};
    LM_TRY(lm_runs_read_outcome(*run, err));
    const lm_study_options *o = &runs->study->options;
    if ((*run)->state == LM_RUN_FINISHED && !o->list_runs && !o->report_only && may_be_outdated(*run))
        (*run)->state = LM_RUN_DUE;
    return LM_OK;
}

static lm_status add_seeds(lm_run_list *runs, const lm_setting *s, const char *lr, lm_error *err) {
    lm_sweep_run *unused;
    for (size_t i = 0; i == 0 || i < json_array_size(s->seeds); i++)
        LM_TRY(find_run(&unused, runs, s, lr, lm_words_at(s->seeds, i), err));
    return LM_OK;
}

/* The search asks only for the first seed. Another one counts if it has ended, as after a sweep without --tune. */
static lm_status find_trial_run(lm_sweep_run **run, lm_run_list *runs, const lm_setting *s, const char *lr,
                                int64_t seed_index, lm_error *err) {
    const char *seed = lm_words_at(s->seeds, (size_t)seed_index);
    lm_path folder = lm_folders_path(&runs->folders, s, lr, seed);
    *run = NULL;
    if (seed_index > 0 && !listed_run(runs, folder.text)) {
        lm_sweep_run unlisted = {.folder = folder.text};
        LM_TRY(lm_runs_read_outcome(&unlisted, err));
        if (!has_ended(&unlisted)) return LM_OK;
    }
    return find_run(run, runs, s, lr, seed, err);
}

static lm_status score_trials(lm_search *search, bool *is_over, lm_run_list *runs, const lm_setting *s, lm_error *err) {
    int64_t seeds = json_array_size(s->seeds) > 0 ? (int64_t)json_array_size(s->seeds) : 1;
    double *perplexities = lm_alloc(search->count * seeds, sizeof *perplexities);
    lm_status status = LM_OK;
    *is_over = true;
    for (int64_t i = 0; i < search->count * seeds && !status; i++) {
        lm_sweep_run *run = NULL;
        status = find_trial_run(&run, runs, s, search->trials[i / seeds].text.text, i % seeds, err);
        perplexities[i] = has_ended(run) ? run->perplexity : NAN;
        if (i % seeds == 0) *is_over &= has_ended(run);
    }
    lm_tuning_choose(search, perplexities, seeds);
    free(perplexities);
    return status;
}

/* This follows the search as far as its runs have ended. The caller frees search->trials. */
static lm_status replay(lm_search *search, bool *is_over, lm_run_list *runs, const lm_setting *s, lm_error *err) {
    *search = lm_tuning_start(s, &runs->study->options);
    do {
        LM_TRY(score_trials(search, is_over, runs, s, err));
    } while (*is_over && lm_tuning_extend(search, runs->study->options.tune_budget));
    return LM_OK;
}

static lm_status add_tuning(lm_run_list *runs, const lm_setting *s, lm_error *err) {
    lm_search search;
    bool is_over;
    lm_status status = replay(&search, &is_over, runs, s, err);
    if (!status && is_over && isfinite(search.perplexity))
        status = add_seeds(runs, s, search.trials[search.best].text.text, err);
    free(search.trials);
    return status;
}

lm_status lm_runs_extend(lm_run_list *runs, lm_error *err) {
    for (int64_t i = 0; i < runs->settings.count && runs->study->options.tune; i++)
        LM_TRY(add_tuning(runs, &runs->settings.items[i], err));
    return LM_OK;
}

static lm_status list_first_runs(lm_run_list *runs, lm_error *err) {
    LM_TRY(lm_folders_open(&runs->folders, runs->study, &runs->settings, err));
    for (int64_t i = 0; i < runs->settings.count && !runs->study->options.tune; i++) {
        const lm_setting *s = &runs->settings.items[i];
        for (size_t j = 0; j == 0 || j < json_array_size(s->lrs); j++)
            LM_TRY(add_seeds(runs, s, lm_words_at(s->lrs, j), err));
    }
    return lm_runs_extend(runs, err);
}

static void forget_runs(lm_run_list *runs) {
    while (runs->count > 0) {
        lm_sweep_run *run = &runs->items[--runs->count];
        free(run->lr);
        free(run->seed);
        free(run->folder);
    }
    lm_folders_close(&runs->folders);
}

static const char *repeated_number(const json_t *numbers) {
    for (size_t i = 0; i < json_array_size(numbers); i++)
        for (size_t j = 0; j < i; j++)
            if (lm_folders_same_number(lm_words_at(numbers, i), lm_words_at(numbers, j)))
                return lm_words_at(numbers, i);
    return NULL;
}

/* A dry run finds what is wrong with the study before any folder is made. A refusal after that means that another sweep
 * has just taken a name, so the names are chosen again. */
lm_status lm_runs_open(lm_run_list *runs, const lm_study *study, lm_error *err) {
    LM_TRY(lm_settings_expand(&runs->settings, study, err));
    for (const lm_setting *s = runs->settings.items; s < runs->settings.items + runs->settings.count; s++) {
        const char *lr = repeated_number(s->lrs), *seed = repeated_number(s->seeds);
        if (lr || seed)
            return refuse_sharing(lm_path_of("the %s %s", lr ? "learning rate" : "seed", lr ? lr : seed).text, err);
    }
    lm_study dry = *study;
    dry.options.dry_run = true;
    runs->study = &dry;
    lm_status status = list_first_runs(runs, err);
    runs->study = runs->folders.study = study;
    if (status || study->options.dry_run || study->options.report_only) return status;
    int tries = 0;
    do {
        forget_runs(runs);
        status = list_first_runs(runs, err);
    } while (status == LM_BAD_INPUT && ++tries < MAX_NAMING_TRIES);
    return status;
}

void lm_runs_close(lm_run_list *runs) {
    forget_runs(runs);
    free(runs->items);
    lm_settings_free(&runs->settings);
}

json_t *lm_runs_words(const lm_sweep_run *run) {
    json_t *words = json_copy(run->setting->words);
    if (run->lr) lm_words_add_option(words, run->setting->main_lr, run->lr);
    if (run->seed) lm_words_add_option(words, "seed", run->seed);
    lm_words_add_option(words, "save_dir", run->folder);
    return words;
}

static lm_status log_tuning(const lm_search *search, const lm_setting *s, lm_error *err) {
    lm_path grid = lm_path_of("%" PRId64 " values from %s to %s", search->count, search->trials->text.text,
                              search->trials[search->count - 1].text.text);
    if (!isfinite(search->perplexity))
        return lm_fail(err, "%s: diverged at every --%s (%s); raise --tune_budget, or start --lrs lower", s->stem.text,
                       s->main_lr, grid.text);
    lm_log("%s: the best --%s is %s, with a validation loss of %.4f (%s were tried)", s->stem.text, s->main_lr,
           search->trials[search->best].text.text, log(search->perplexity), grid.text);
    if (lm_tuning_is_at_edge(search))
        lm_log("warning: %s: the budget is spent, and the best is still on the edge of the grid; raise --tune_budget",
               s->stem.text);
    return LM_OK;
}

/* lm-train's default is far too low for most models, so it would hold the method back beside tuned ones. */
static void warn_of_untuned_lr(const lm_run_list *runs, const lm_setting *s) {
    const json_t *lr = json_object_get(s->options, "lr");
    if (strcmp(s->main_lr, "lr") != 0 && !json_object_get(s->varied, "lr") &&
        lm_json_same_value(lr, json_object_get(runs->folders.defaults, "lr")))
        lm_log("warning: %s: only --%s is tuned, and its other tensors have the default --lr, %g; give or --vary that",
               s->stem.text, s->main_lr, json_number_value(lr));
}

lm_status lm_runs_log_tunings(lm_run_list *runs, lm_error *err) {
    lm_status result = LM_OK;
    for (int64_t i = 0; i < runs->settings.count && runs->study->options.tune; i++) {
        lm_search search;
        bool is_over;
        lm_error why;
        lm_status status = replay(&search, &is_over, runs, &runs->settings.items[i], &why);
        if (!status && is_over) status = log_tuning(&search, &runs->settings.items[i], &why);
        free(search.trials);
        warn_of_untuned_lr(runs, &runs->settings.items[i]);
        if (status && result) lm_log("error: %s", err->message);
        if (status) result = status, *err = why;
    }
    return result;
}
