/* A meter shows the progress of a pass over tokens, and is where a signal to stop takes effect. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

typedef struct {
    const char *doing;
    int64_t done, total, next_look;
    double start;
    bool shown;
} lm_meter;

/* A meter without a total shows a count, and needs lm_meter_stop. */
#define LM_UNKNOWN_TOTAL INT64_MAX

lm_meter lm_meter_start(const char *doing, int64_t tokens);

/* This fails once a signal has been caught. */
LM_CHECKED lm_status lm_meter_add(lm_meter *meter, int64_t tokens, lm_error *err);
/* This ends the bar of a pass that may have stopped early, before results are printed. */
void lm_meter_stop(lm_meter *meter);

/* From here on SIGINT, SIGTERM and SIGHUP wait for a meter, so that the run can remove its files. */
void lm_catch_stop_signals(void);
/* This ends the process by the signal that was caught, if one was. */
void lm_obey_stop_signal(void);
