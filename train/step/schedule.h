/* A learning rate schedule is a function f, and step k has the learning rate lr * f(k - 1). schedule.c has the
 * formulas. */
#pragma once

#include "common/base/option.h"

typedef struct {
    int scheduler;
    int64_t num_training_steps, num_extra_training_steps, warmup_steps, cycle_length;
    int64_t restart_warmup_steps, adjust_step, recovery_steps, cooldown, lr_decay_iters, loro_period, lr_adjust_steps;
    double lr, min_lr_ratio;

    int64_t origin;         /* The schedule leaves out this many steps, which came before a warm start. */
    int64_t restart_period; /* Unless this is 0, the schedule is cosine_quick_recovery from that step on. */
} lm_schedule;

extern const lm_option lm_schedule_option_table[];

/* This refuses settings that the schedule's formula cannot take. num_training_steps must be final. */
LM_CHECKED lm_status lm_schedule_check(const lm_schedule *schedule, lm_error *err);

/* This logs the settings that will not do what they seem to. `uses_cycle_length` says that the layers' merges or
 * restarts read --cycle_length, and `method_option` names an option that the optimizer reads, or is NULL. */
void lm_schedule_log_notices(const lm_schedule *schedule, bool uses_cycle_length, const char *method_option);

/* cosine_loro's period is --loro_period, or else --cycle_length. The result is not positive if neither is set. */
int64_t lm_schedule_loro_period(const lm_schedule *schedule);

static inline int64_t lm_schedule_steps(const lm_schedule *schedule) {
    return schedule->num_training_steps + schedule->num_extra_training_steps;
}

/* This names, for a message, the part of the schedule through which f(s) may depend on num_training_steps. */
const char *lm_schedule_decay_name(const lm_schedule *schedule, int64_t s);

/* This returns f(s), where s counts the finished steps. */
double lm_schedule_factor(const lm_schedule *schedule, int64_t s);
