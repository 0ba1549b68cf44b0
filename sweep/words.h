/* A list of words, such as a command line or the values of a grid, is a JSON array of strings, which need not be
 * UTF-8. NULL is an empty list. */
#pragma once

#include "common/base/json.h"
#include "common/base/paths.h"

void lm_words_add(json_t *words, const char *word);
void lm_words_add_all(json_t *words, const json_t *more);
/* This adds "--name" and the value. */
void lm_words_add_option(json_t *words, const char *name, const char *value);

static inline const char *lm_words_at(const json_t *words, size_t index) {
    return json_string_value(json_array_get(words, index));
}

/* This returns the array that main or execv takes, after `program`. The caller frees the array, and not its words. */
char **lm_words_argv(const char *program, const json_t *words);

/* This splits text at white space, as a shell would with quotes and backslashes, but expands nothing. */
LM_CHECKED lm_status lm_words_split(json_t *words, const char *text, lm_error *err);

/* "--max-length=8" gives "max_length", and a word that does not start with a dash gives "". */
lm_path lm_words_option_name(const char *word);
/* This tells whether the words give one of the options in `names`, which spaces divide. */
bool lm_words_give(const json_t *words, const char *names);
