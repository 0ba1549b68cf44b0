/* A study is what the command line and a study file ask for: methods, each with a grid, and how to run them. */
#pragma once

#include "common/base/command.h"
#include "sweep/words.h"

enum { LM_MAX_STUDY_RUNS = 1000 }; /* lm-eval compare takes as many, and so does SLURM's default MaxArraySize. */

/* A grid has lists of words. One that is empty is left to the study's grid, and then to lm-train. */
typedef struct {
    json_t *words; /* These options of lm-train are the same in all of the grid's runs. */
    json_t *lrs, *seeds;
    json_t *axes; /* This maps an option's name to its values, each a JSON value as a study file has it. */
} lm_grid;

typedef struct {
    lm_path name;
    lm_grid grid;
} lm_study_method;

typedef struct {
    const char *study, *runs, *results;
    bool tune, local, dry_run, report_only, list_runs;
    int64_t tune_budget, at_once;
    double tune_factor;
    const char *default_recipe, *default_data, *first_options;
    int64_t run_ranks;
} lm_study_options;

typedef struct {
    lm_command command;
    lm_study_options options;
    json_t *first_words; /* These are the words of --first_options. */
    json_t *known;       /* This is the answer of lm_programs_list_methods. */
    lm_grid common;
    lm_study_method *methods;
    int64_t method_count, method_capacity;
} lm_study;

/* The study must be zeroed. There is nothing to run if study->command.answered is set. */
LM_CHECKED lm_status lm_study_read(lm_study *study, char **argv, lm_error *err);
void lm_study_free(lm_study *study);

/* This returns a number, a switch, a string or a list of strings as it would be typed. The caller frees it. */
char *lm_study_value_text(const json_t *value);
/* This adds the words that give lm-train's option this value. JSON's null adds none. */
void lm_study_add_value(json_t *words, const char *name, const json_t *value);
