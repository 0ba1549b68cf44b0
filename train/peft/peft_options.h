/* --peft_model and its flags choose the form of the linear layers, and how often their factors are merged or factored
 * anew. The values of --peft_model, and each form's own flags, come from common/model/linear/registry.c. */
#pragma once

#include "train/step/optimizer.h"

typedef enum { LM_RESET_FACTORS, LM_RESET_ALL } lm_reset_scope;

typedef struct {
    int peft_model, factor_init;
    const char *target_modules;
    int64_t rank;
    double lora_alpha, lora_dropout, dropout, attn_dropout;
    bool train_scaling;
    double default_scale; /* This is the method's default_factor_scale. */
    lm_form_options of_forms[LM_MAX_FORMS];

    int64_t relora, restart_every;
    lm_reset_scope relora_reset;
    bool reset_optimizer_on_relora;
    double optimizer_random_pruning, optimizer_magnitude_pruning, max_lr_after_reset;
} lm_peft_options;

/* These count steps, and 0 means never. */
typedef struct {
    int64_t merge, reset, restart;
} lm_periods;

typedef struct {
    lm_peft_model model;
    int form;             /* This is the form's row in the registry. */
    bool names_optimizer; /* Other trainers label a dense run so. The optimizer's name must begin with this one. */
} lm_peft_choice;

/* This lists the values of --peft_model, and ends with one whose name is NULL. */
const lm_peft_choice *lm_peft_choices(void);
const lm_peft_model *lm_peft_model_of(const lm_peft_options *options);
const lm_linear_form *lm_peft_form(const lm_peft_options *options);

void lm_peft_add_options(lm_peft_options *options, lm_command *command);

/* A recipe's period that equals another of its periods, or stands in for it, follows the user's value of that one. */
LM_CHECKED lm_status lm_peft_follow_periods(lm_command *command, lm_error *err);
/* After parsing, this fills in the defaults that depend on the method, and refuses what cannot go together. */
LM_CHECKED lm_status lm_peft_resolve(lm_peft_options *options, const lm_command *command, const lm_method *method,
                                     lm_error *err);

/* This refuses a --peft_model that names a method which the run would not use, or that cannot restart. */
LM_CHECKED lm_status lm_peft_check(const lm_peft_options *options, const lm_method *method, const lm_schedule *schedule,
                                   lm_error *err);

/* This gives the config its linear layers and its dropout, and fills in the defaults that depend on the model. */
LM_CHECKED lm_status lm_peft_configure(lm_model_config *config, lm_peft_options *options, lm_error *err);

lm_periods lm_peft_periods(const lm_peft_options *options, const lm_schedule *schedule);

/* This names the flags that were set for other layers. */
void lm_peft_log_notices(const lm_peft_options *options, const lm_method *method, const lm_schedule *schedule);
