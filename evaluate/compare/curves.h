/* A run's curves begin with those of the runs that it continued. They are read only when something is to be drawn or
 * exported, and their memory does not grow with the run's length. */
#pragma once

#include "evaluate/compare/comparison.h"
#include "evaluate/compare/plot/plot.h"

typedef enum { LM_CURVE_LOSS, LM_CURVE_VALIDATION, LM_CURVE_LR, LM_CURVE_GRADNORM, LM_CURVES } lm_curve_kind;
typedef enum { LM_BY_STEPS, LM_BY_TOKENS, LM_BY_TIME, LM_X_AXES } lm_x_axis;

enum { LM_CURVE_POINTS = 256 };

/* This sets the `curves` of the runs in the rows that are shown. */
LM_CHECKED lm_status lm_curves_read(lm_comparison *c, lm_error *err);

/* This gives a series the mean and the sample standard deviation of `runs` seeds from `first` on, at the steps that
 * they all have. As in the table, seeds that diverged do not count, unless all did. Neighbouring steps are merged until
 * a run has no more than `most_points`. */
void lm_curves_pool(lm_series *series, const lm_record *first, int runs, lm_curve_kind kind, lm_x_axis x,
                    int most_points);

/* This writes every step's values as CSV, with one observation a line. */
LM_CHECKED lm_status lm_curves_write_csv(FILE *out, const lm_comparison *c, lm_error *err);
#define LM_CURVES_HEADING "run,method,lr,seed,step,tokens,seconds,inherited,metric,value"
