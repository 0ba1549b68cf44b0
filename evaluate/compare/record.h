/* One run, as its save_dir records it. The run may be going on. Memory does not grow with its length. */
#pragma once

#include "common/formats/record_lines.h"

typedef enum { LM_CURVE_LOSS, LM_CURVE_VALIDATION, LM_CURVE_RATE, LM_CURVE_GRADNORM, LM_CURVES } lm_curve_kind;

enum { LM_CURVE_POINTS = 256 };

typedef struct {
    double tokens, seconds, value; /* sums over `count` updates */
    double highest;
    int64_t count;
} lm_curve_point;

lm_curve_point lm_curve_merged(lm_curve_point a, lm_curve_point b);

/* When it is full, neighbours merge, and a point takes twice as many updates from then on. */
typedef struct {
    lm_curve_point points[LM_CURVE_POINTS];
    int count, halvings;
} lm_curve;

/* Zeroed means empty. What is not known is NaN. */
typedef struct {
    const char *path;
    char *name;
    json_t *settings, *options;
    json_t *samples; /* the lines of the last update that has any */
    double parameters, trainable;
    double last_update; /* where the run is to end */

    int64_t first_update, update; /* that are recorded here */
    double tokens, peak_memory;
    double timed_tokens, seconds, device_seconds; /* of the updates, without evaluations and saves */
    lm_curve curves[LM_CURVES];
    lm_evaluation *evaluations;
    int64_t evaluation_count, evaluation_capacity;
    int64_t damaged_lines, first_damaged_line;
    int row; /* of the table */
} lm_record;

LM_CHECKED lm_status lm_record_read(lm_record *record, const char *path, lm_error *err);
void lm_record_free(lm_record *record);

/* NaN, or "", if the object has no such member. */
double lm_number_in(const json_t *object, const char *key);
const char *lm_text_in(const json_t *object, const char *key);
