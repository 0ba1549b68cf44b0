/* Learning-rate schedules. Update k uses lr * f(k - 1). docs/train.md has the formulas. */
#pragma once

#include "common/base/option.h"

typedef struct {
    int scheduler;
    int64_t num_training_steps, num_extra_training_steps, warmup_steps, cycle_length;
    int64_t restart_warmup_steps, adjust_step, recovery_steps, cooldown, lr_decay_iters, loro_period, lr_adjust_steps;
    double lr, min_lr_ratio;

    int64_t origin;         /* the updates before a warm start, which the schedule leaves out */
    int64_t restart_period; /* unless 0: from the first restart on, the schedule is cosine_quick_recovery */
} lm_schedule;

extern const lm_option lm_schedule_option_table[];

/* Once num_training_steps is final: refuses settings that the schedule's formula cannot take. */
LM_CHECKED lm_status lm_schedule_check(const lm_schedule *schedule, lm_error *err);

/* Logs the settings that will not do what they seem to. `uses_cycle_length` says that the layers' merges or restarts
 * read --cycle_length, and `method_option` names an option that the optimizer reads, or is NULL. */
void lm_schedule_log_notices(const lm_schedule *schedule, bool uses_cycle_length, const char *method_option);

/* Not positive if there is none. */
int64_t lm_schedule_loro_period(const lm_schedule *schedule);

/* f(s), where s counts the finished updates. */
double lm_schedule_factor(const lm_schedule *schedule, int64_t s);
