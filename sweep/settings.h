/* A setting is a method with one value of each option that it varies. Its runs differ only in the main learning rate
 * and the seed. */
#pragma once

#include "sweep/study.h"

typedef struct {
    const char *method;  /* The study owns this name. */
    lm_path name;        /* This is the method's name and the varied values, as in galore_60m-rank8. */
    lm_path stem;        /* The runs' folders start with this, which lm_folders_open derives from the name. */
    json_t *words;       /* These options of lm-train leave out the study's first_words and the data_words. */
    json_t *data_words;  /* These name the site's data, if the setting has none of its own. */
    json_t *options;     /* This is what lm-train makes of all those. */
    json_t *varied;      /* The keys are the options that the method varies. */
    const char *main_lr; /* This is the name of an option. */
    json_t *lrs, *seeds; /* If a list is empty, the runs have the value in `options`. */
} lm_setting;

typedef struct {
    lm_setting *items;
    int64_t count, capacity;
} lm_settings;

/* This lists the study's settings, and has lm-train check each. `settings` must be zeroed. */
LM_CHECKED lm_status lm_settings_expand(lm_settings *settings, const lm_study *study, lm_error *err);
void lm_settings_free(lm_settings *settings);

/* This gives the setting's options as they would be in that folder, where a run keeps the defaults of its release. */
LM_CHECKED lm_status lm_settings_resolve_in(json_t **options, const lm_setting *setting, const lm_study *study,
                                            const char *folder, lm_error *err);

bool lm_settings_validates(const lm_setting *setting);

/* This returns the part of a folder's name that stands for a value, as in "-rank8". */
lm_path lm_settings_value_name(const char *option, const json_t *value);
