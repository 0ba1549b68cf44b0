/* This module decides which runs are seeds of one setting. Whatever a command gives by a path or a name counts by its
 * content. */
#pragma once

#include "evaluate/compare/comparison.h"

/* A run's `setting` is an object of sections, each of which maps keys to values. The sections are, in this order: the
 * model, unless it is not known; the options; one for each run that its first weights came through, called "source",
 * "source 2" and so on; and the hashes of the inputs. */
#define LM_MODEL_SECTION "model"
#define LM_OPTIONS_SECTION "options"
#define LM_INPUTS_SECTION "inputs"

/* This sets each run's `setting`, `seeds` and `known_by_path`. */
void lm_comparison_find_settings(lm_comparison *c);

/* This returns the --peft_model that a run's layers amount to. galore, fira and apollo are full-rank, and the first
 * release took them under any optimizer. It also took restart_lora and restart_sltrain without a period. */
const char *lm_layers_in(const json_t *options);

/* This tells whether the command changed the sizes that its --model_config states. */
bool lm_has_size_flags(const json_t *options);
/* This tells whether two commands give the same --model_config, by its path, and the same sizes. */
bool lm_same_model_flags(const json_t *a, const json_t *b);
/* This tells whether the option is --model_config or one of the size flags. */
bool lm_is_model_flag(const char *name);
