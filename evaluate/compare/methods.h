/* This module decides which rows are settings of one method. What costs memory or tokens, what the papers publish under
 * a name of its own, and the model and the data are fixed by the method. Every other option can be tuned. */
#pragma once

#include "evaluate/compare/comparison.h"

/* This sets the row's `fixed` and `tuned`, and their hashes, once its rank and its model are known. */
void lm_row_split_setting(lm_table_row *row);
/* This looks in both, and gives NULL for an option that is unset. */
json_t *lm_row_setting(const lm_table_row *row, const char *key);
lm_path lm_setting_text(const json_t *value);

bool lm_same_method(const lm_table_row *a, const lm_table_row *b);
bool lm_differ_only_in_lr(const lm_table_row *a, const lm_table_row *b);
/* This returns an option by which two rows are different methods at any model size, or NULL. */
const char *lm_variant_difference(const lm_table_row *a, const lm_table_row *b);
/* This tells whether a tuned option's values form a grid, whose best one may lie beyond its ends. */
bool lm_option_has_grid(const char *key);
