/* This module names the runs' folders. The first setting to use a name keeps it, and a later one adds what it changes.
 * A folder is reserved by a file in it, which records the run's options from before lm-train has started. */
#pragma once

#include "sweep/settings.h"

typedef struct {
    const lm_study *study;
    json_t *owners;   /* This maps a name in the runs' folder to its reservation, or to its run's settings.json. */
    json_t *defaults; /* An option that an owner is too old to know had the value that it has here. */
} lm_folders;

/* This reads who owns the folders that the settings could use, and gives each setting its stem. */
LM_CHECKED lm_status lm_folders_open(lm_folders *folders, const lm_study *study, lm_settings *settings, lm_error *err);
void lm_folders_close(lm_folders *folders);

/* Two spellings of a learning rate or a seed, such as 1 and 1.0, lead to one folder. */
bool lm_folders_same_number(const char *a, const char *b);

/* This returns the folder of the setting's run. `lr` and `seed` are NULL if they are not swept. A folder that is there
 * is found under any spelling of its numbers. */
lm_path lm_folders_path(const lm_folders *folders, const lm_setting *setting, const char *lr, const char *seed);

/* This refuses a folder that another setting owns, and reserves a free one unless the study is a dry run. */
LM_CHECKED lm_status lm_folders_reserve(lm_folders *folders, const lm_setting *setting, const char *lr,
                                        const char *seed, lm_error *err);
bool lm_folders_is_reserved(const char *path);
/* This frees the folder's name, unless lm-train has begun a run there. */
void lm_folders_release(const char *path);

/* This returns the name, cut to a length that leaves a folder's name space for what follows. */
lm_path lm_folders_short_name(const char *name);
