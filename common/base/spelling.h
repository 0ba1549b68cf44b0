/* This module tells whether a name is known, and which known name a mistyped one may stand for. */
#pragma once

#include <stdbool.h>

enum { LM_MAX_OPTION_NAME = 64 };

/* This tells whether `name`, which may be NULL, is one of the words of `list`. Spaces divide them. */
bool lm_is_listed(const char *list, const char *name);

/* This returns the Levenshtein distance from what was typed to an option's name. */
int lm_edit_distance(const char *a, const char *b);

/* A distant name is no slip of the hand, and following a hint to it could change the run. */
bool lm_is_slip(const char *typed, int distance);
