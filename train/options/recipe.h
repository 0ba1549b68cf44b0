/* A recipe is a file of options that says where they were published, and which are guesses. configs/recipes holds the
 * stock recipes. */
#pragma once

#include "common/base/command.h"
#include "common/base/paths.h"

typedef struct {
    const char *name; /* The name is NULL if the run has no recipe. */
    json_t *file;
} lm_recipe;

extern const lm_option lm_recipe_option_table[];

/* This fills in what the command line and --config left unset, and turns a stock model's name into its path. */
LM_CHECKED lm_status lm_recipe_apply(lm_recipe *recipe, lm_command *command, lm_error *err);

/* This returns the name of the stock recipe that this is, also if it was given by its path or as an unchanged copy. The
 * name is empty for any other recipe. */
lm_path lm_recipe_stock_name(const lm_recipe *recipe);

/* This refuses a recipe that the command names, but that the run would not follow. */
LM_CHECKED lm_status lm_recipe_check_use(const lm_recipe *recipe, const lm_command *command, lm_error *err);

/* This returns the recipe's name, its source, and the guesses that the run uses. */
json_t *lm_recipe_json(const lm_recipe *recipe, const lm_command *command);
void lm_recipe_log(const lm_recipe *recipe, const lm_command *command);

void lm_recipe_free(lm_recipe *recipe);

LM_CHECKED lm_status lm_recipe_print_list(lm_error *err);
