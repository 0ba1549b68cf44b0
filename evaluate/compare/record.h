/* A record is one run, as its save_dir records it. The run may be going on. Memory does not grow with its length. */
#pragma once

#include "common/base/paths.h"
#include "common/formats/run_outcome.h"

typedef struct {
    lm_evaluation evaluation;
    double tokens, seconds; /* The tokens are NaN for a continued run's score from before its first step. */
} lm_timed_evaluation;

/* A zeroed record is empty. What is not known is NaN. */
typedef struct lm_record {
    const char *path;
    const char *val_set; /* The scores are this named validation set's, or if it is empty the first set's. */
    char *name;
    json_t *settings, *options;
    json_t *sweep;   /* This is its sweep.json, or NULL. */
    json_t *model;   /* This is lm_model_config_identity, or NULL if it is not known. */
    json_t *samples; /* These are the lines of the last step that has any. */
    double parameters, trainable;
    double last_step; /* The run is to end at this step. */

    int64_t first_step, step; /* The metrics cover these steps. */
    lm_outcome outcome;
    bool has_diverged;
    double tokens, peak_memory;
    double timed_tokens, seconds, device_seconds; /* These cover the steps, without evaluations and saves. */
    struct lm_curve *curves;                      /* They are NULL until lm_curves_read. */
    lm_timed_evaluation *evaluations;             /* Only those that can be compared with the last one are kept. */
    int64_t evaluation_count, evaluation_capacity;
    int64_t other_evaluations; /* This many were left out. */
    lm_evaluation last_other;  /* This is the latest of those that were left out. */
    int64_t damaged_lines, first_damaged_line;

    json_t *setting; /* The runs of one row have equal settings; see setting.h. */
    /* These are the run's seed, and those of the runs that its first weights came through. */
    json_t *seeds;
    const char *known_by_path; /* The record does not tell this option's content. It may be NULL. */
    const struct lm_record *next_in_row;
} lm_record;

/* `val_set` may be NULL. */
LM_CHECKED lm_status lm_record_read(lm_record *record, const char *path, const char *val_set, lm_error *err);
void lm_record_free(lm_record *record);

/* This returns false unless the line of metrics has a score on the record's validation set. */
bool lm_record_evaluation_in(const lm_record *record, json_t *line, int64_t step, lm_evaluation *found);
/* This is NULL if the run has no score yet. */
const lm_evaluation *lm_last_evaluation(const lm_record *record);
/* This is NULL if the run has no score of that step. */
const lm_evaluation *lm_evaluation_at(const lm_record *record, double step);
/* This returns what the last score measured. Before the first score, it is what the options ask for, with no count of
 * targets. */
lm_validation lm_record_validation(const lm_record *record);

/* This returns a hash of the value, as the key of a JSON object that serves as a map. */
lm_path lm_json_key(json_t *value);

/* These two give NaN, or "", if the object has no such member. */
double lm_number_in(const json_t *object, const char *key);
const char *lm_text_in(const json_t *object, const char *key);
