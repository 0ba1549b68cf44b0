#include "sweep/settings.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "sweep/programs.h"

enum { MAX_VALUE_NAME_BYTES = 40 };

/* lm-train knows all the names of its options. So one of these values is put before the user's words, and if it does
 * not come out again, those set the option too. */
static const char PROBE_FOLDER[] = "/nonexistent/lm-sweep", PROBE_LR[] = "0.0009765625", PROBE_SEED[] = "987654321";

static const char *text_of(const json_t *options, const char *name) {
    return json_string_value(json_object_get(options, name));
}

static bool is_probe(const json_t *options, const char *name, const char *probe) {
    return json_number_value(json_object_get(options, name)) == strtod(probe, NULL);
}

/* A path stands by its last component, and a character that a shell or a file system may mind becomes an underscore. */
lm_path lm_settings_value_name(const char *option, const json_t *value) {
    char *text = json_is_null(value) ? lm_format("none") : lm_study_value_text(value);
    lm_path shown = lm_ends_with(text, ".json") ? lm_path_stem(text) : lm_path_name(text);
    if (json_is_number(value)) shown = lm_path_of("%.15g", json_number_value(value));
    free(text);
    bool is_number = isdigit((unsigned char)shown.text[0]);
    lm_path name = lm_path_of("-%s%s%.*s", option, is_number ? "" : "_", MAX_VALUE_NAME_BYTES, shown.text);
    for (char *c = name.text; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr("._+-", *c)) *c = '_';
    return name;
}

/* This takes over `probes`, which follow the study's first words and precede the setting's. */
static lm_status resolve(json_t **options, json_t *probes, const lm_setting *s, const lm_study *study, lm_error *err) {
    json_t *words = json_copy(study->first_words);
    lm_words_add_all(words, probes);
    lm_words_add_all(words, s->words);
    lm_words_add_all(words, s->data_words);
    lm_status status = lm_programs_resolve(options, words, study->options.run_ranks, err);
    json_decref(words);
    json_decref(probes);
    return status;
}

lm_status lm_settings_resolve_in(json_t **options, const lm_setting *s, const lm_study *study, const char *folder,
                                 lm_error *err) {
    json_t *words = json_array();
    lm_words_add_option(words, "save_dir", folder);
    return resolve(options, words, s, study, err);
}

static lm_status refuse_rivals(const lm_setting *s, const lm_study *study, lm_error *err) {
    bool has_lrs = json_array_size(s->lrs) > 0, has_seeds = json_array_size(s->seeds) > 0;
    if (!has_lrs && !has_seeds) return LM_OK;
    json_t *probes = json_array(), *options = NULL;
    if (has_lrs) lm_words_add_option(probes, s->main_lr, PROBE_LR);
    if (has_seeds) lm_words_add_option(probes, "seed", PROBE_SEED);
    /* The probe itself may be refused, as beside a higher --min_lr, and that tells nothing of the study. */
    if (resolve(&options, probes, s, study, err)) has_lrs = has_seeds = false;
    bool sets_lr = has_lrs && !is_probe(options, s->main_lr, PROBE_LR);
    bool sets_seed = has_seeds && !is_probe(options, "seed", PROBE_SEED);
    json_decref(options);
    if (!sets_lr && !sets_seed) return LM_OK;
    return lm_refuse(err, "--%s: is given, under this or another name, beside --%s; leave one out",
                     sets_lr ? s->main_lr : "seed", sets_lr ? "lrs" : "seeds");
}

bool lm_settings_validates(const lm_setting *s) {
    return text_of(s->options, "val_data_path") || json_array_size(json_object_get(s->options, "val_set")) > 0;
}

static lm_status check_values(const lm_setting *s, const lm_study *study, lm_error *err) {
    static const lm_option lr_option = {"lrs", LM_OPT_REAL}, seed_option = {"seeds", LM_OPT_COUNT};
    double lr = json_number_value(json_object_get(s->options, s->main_lr)),
           lowest = json_array_size(s->lrs) ? INFINITY : lr;
    int64_t seed;
    for (size_t i = 0; i < json_array_size(s->lrs); i++) {
        if (lm_option_set(&lr_option, &lr, lm_words_at(s->lrs, i), err))
            return lm_refuse(err, "--lrs: %s", err->message);
        lowest = fmin(lowest, lr);
    }
    for (size_t i = 0; i < json_array_size(s->seeds); i++)
        if (lm_option_set(&seed_option, &seed, lm_words_at(s->seeds, i), err))
            return lm_refuse(err, "--seeds: %s", err->message);
    if (!text_of(s->options, "data_path")) return lm_refuse(err, "--data_path is missing; give it");
    if (!study->options.tune) return LM_OK;
    if (lowest <= 0) return lm_refuse(err, "--tune: a logarithmic grid has no learning rate of 0; start it higher");
    if (lm_settings_validates(s)) return LM_OK;
    return lm_refuse(err, "--tune: the runs have no validation loss to compare; give --val_data_path");
}

/* pretrain.sh fills the same gaps in the same way. */
static lm_status resolve_setting(lm_setting *s, const lm_study *study, lm_error *err) {
    const char *data = study->options.default_data;
    LM_TRY(lm_settings_resolve_in(&s->options, s, study, PROBE_FOLDER, err));
    const char *save_dir = text_of(s->options, "save_dir");
    if (!save_dir || strcmp(save_dir, PROBE_FOLDER) != 0)
        return lm_refuse(err, "--save_dir: each run has its own folder; give --runs, or set RUNS in the site file");
    if (data && !text_of(s->options, "data_path")) {
        lm_words_add_option(s->data_words, "data_path", lm_path_join(data, "train.h5").text);
        if (!text_of(s->options, "val_data_path"))
            lm_words_add_option(s->data_words, "val_data_path", lm_path_join(data, "validation.h5").text);
        json_decref(s->options);
        LM_TRY(lm_settings_resolve_in(&s->options, s, study, PROBE_FOLDER, err));
    }
    s->main_lr = text_of(json_object_get(study->known, text_of(s->options, "optimizer")), "main_lr");
    return s->main_lr ? LM_OK : lm_fail(err, "lm-train is from another release; build or install all of lmsuite");
}

/* Of all combinations, in which the last axis changes fastest, this returns the value that number `index` has. */
static const json_t *axis_value(json_t *axes, const char *name, size_t index) {
    size_t stride = 1;
    const char *key;
    json_t *values;
    json_object_foreach(axes, key, values) {
        stride = strcmp(key, name) == 0 ? 1 : stride * json_array_size(values);
    }
    values = json_object_get(axes, name);
    return json_array_get(values, index / stride % json_array_size(values));
}

/* A number is named as lm-train reads it, so 1e-1 and 0.1 are one setting. A learning rate keeps its spelling, as under
 * --lrs. */
static void name_setting(lm_setting *s, const lm_study_method *method, size_t index) {
    const char *key;
    json_t *unused;
    s->name = lm_path_of("%s%s", method->name.text[0] == '.' ? "_" : "", method->name.text);
    for (char *c = s->name.text; *c; c++)
        if (*c == '/' || iscntrl((unsigned char)*c)) *c = '_';
    json_object_foreach(s->varied, key, unused) {
        const json_t *value = axis_value(s->varied, key, index), *read = json_object_get(s->options, key);
        bool is_number = json_is_number(read) && !json_is_null(value) && strcmp(key, "lr") != 0;
        s->name = lm_path_of("%s%s", s->name.text, lm_settings_value_name(key, is_number ? read : value).text);
    }
}

static lm_status add_setting(lm_settings *settings, const lm_study *study, const lm_study_method *method,
                             const lm_grid *grid, size_t index, lm_error *err) {
    settings->items = lm_grow(settings->items, &settings->capacity, settings->count + 1, sizeof *settings->items);
    lm_setting *s = &settings->items[settings->count++];
    *s = (lm_setting){.method = method->name.text,
                      .words = json_copy(grid->words),
                      .data_words = json_array(),
                      .varied = json_incref(grid->axes),
                      .lrs = json_incref(grid->lrs),
                      .seeds = json_incref(grid->seeds)};
    const char *key;
    json_t *unused;
    json_object_foreach(grid->axes, key, unused) {
        lm_study_add_value(s->words, key, axis_value(grid->axes, key, index));
    }
    if (study->options.default_recipe &&
        !lm_words_give(s->words, "recipe config training_config model_config init_from continue_from"))
        json_array_insert_new(s->words, 0,
                              json_string_nocheck(lm_path_of("--recipe=%s", study->options.default_recipe).text));
    LM_TRY(resolve_setting(s, study, err));
    name_setting(s, method, index);
    if (study->options.tune && json_object_get(s->varied, s->main_lr))
        return lm_refuse(err, "--vary %s: --tune searches that option; give its first grid as --lrs", s->main_lr);
    if (study->options.tune && json_object_get(s->varied, "seed"))
        return lm_refuse(err, "--vary seed: --tune would search for each seed on its own; give --seeds");
    LM_TRY(refuse_rivals(s, study, err));
    return check_values(s, study, err);
}

/* A method's options follow the study's, and its lists replace the study's. */
static lm_status expand_method(lm_settings *settings, const lm_study *study, const lm_study_method *method,
                               lm_error *err) {
    const lm_grid *own = &method->grid, *common = &study->common;
    lm_grid grid = {json_copy(common->words), json_array_size(own->lrs) ? own->lrs : common->lrs,
                    json_array_size(own->seeds) ? own->seeds : common->seeds, json_copy(common->axes)};
    lm_words_add_all(grid.words, own->words);
    json_object_update(grid.axes, own->axes);
    double count = 1;
    const char *key;
    json_t *values;
    json_object_foreach(grid.axes, key, values) {
        count *= (double)json_array_size(values);
    }
    lm_status status = LM_OK;
    if ((double)settings->count + count > LM_MAX_STUDY_RUNS)
        status = lm_refuse(err, "the study has over %d runs; divide it", LM_MAX_STUDY_RUNS);
    for (size_t index = 0; (double)index < count && !status; index++)
        status = add_setting(settings, study, method, &grid, index, err);
    json_decref(grid.words);
    json_decref(grid.axes);
    if (status && study->method_count > 1) lm_error_set(err, "%s: %s", method->name.text, err->message);
    return status;
}

lm_status lm_settings_expand(lm_settings *settings, const lm_study *study, lm_error *err) {
    for (int64_t i = 0; i < study->method_count; i++)
        LM_TRY(expand_method(settings, study, &study->methods[i], err));
    return LM_OK;
}

void lm_settings_free(lm_settings *settings) {
    for (lm_setting *s = settings->items; s && s < settings->items + settings->count; s++) {
        json_decref(s->words);
        json_decref(s->data_words);
        json_decref(s->options);
        json_decref(s->varied);
        json_decref(s->lrs);
        json_decref(s->seeds);
    }
    free(settings->items);
    *settings = (lm_settings){0};
}
