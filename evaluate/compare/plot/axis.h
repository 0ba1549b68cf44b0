/* An axis maps values to pixels, and chooses ticks whose numbers do not touch. */
#pragma once

#include <stdbool.h>

/* An end that is NaN follows the data. */
typedef struct {
    double low, high;
} lm_limits;

typedef struct {
    const char *label;
    double low, high;
    bool is_log;
    double unit;        /* Ticks are counted in this unit. */
    const char *suffix; /* It follows a tick's number. */
    double from, to;    /* These are the pixels of `low` and `high`, so a vertical axis has `to` below `from`. */
} lm_axis;

/* A new axis is empty, and widens to include values. */
lm_axis lm_axis_new(const char *label);
void lm_axis_include(lm_axis *axis, double value);
/* This sets the ends that have limits, and leaves this fraction of the span free at the others. */
void lm_axis_finish(lm_axis *axis, lm_limits limits, double margin);

bool lm_axis_holds(const lm_axis *axis, double value);
double lm_axis_pixel(const lm_axis *axis, double value);

enum { LM_MAX_TICKS = 32 };

typedef struct {
    int count;
    double values[LM_MAX_TICKS];
    char texts[LM_MAX_TICKS][32];
    double widest; /* This is the width of the widest text. */
} lm_ticks;

lm_ticks lm_axis_ticks(const lm_axis *axis);
