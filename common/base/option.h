/* An option is declared once, beside its owner. The row drives parsing, help and the saved settings. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/error.h"

/* Each type's comment gives the C type of its field, and what the field holds when there is neither a value nor a
 * default. */
typedef enum {
    LM_OPT_SWITCH, /* bool, false */
    LM_OPT_COUNT,  /* int64_t, LM_UNSET; takes K, M and B */
    LM_OPT_BYTES,  /* int64_t, LM_UNSET; takes K, M, G and T, as powers of 1,024 */
    LM_OPT_REAL,   /* double, NaN */
    LM_OPT_TEXT,   /* const char *, NULL */
    LM_OPT_CHOICE, /* int or an enum, -1: the index in `choices`, matched in any letter case */
    /* It has no field, means something to PyTorch only, and gets a notice. `value_name` says if it takes a value. */
    LM_OPT_IGNORED,
} lm_option_type;

#define LM_UNSET INT64_MIN
#define LM_AUTO (LM_UNSET + 1)

typedef struct {
    const char *name;
    lm_option_type type;
    size_t offset;        /* The field lies at this offset in its group's values. */
    const char *fallback; /* This is the default, as it would be typed. */
    const char *help;
    const char *value_name;     /* The help shows this for the value, as in FILE or DIR. */
    double min, max;            /* The bounds are inclusive, and a max of 0 means no bound. */
    const char *const *choices; /* The list ends with NULL. */
    bool required;
    bool may_be_empty;   /* The text may be empty. */
    bool may_be_zero;    /* The size may be 0. It is otherwise at least 1 MiB. */
    bool takes_auto;     /* The count may be "auto", which gives LM_AUTO. */
    bool acts_as_switch; /* The first choice is also false, and the last is also true or no value. */
    bool stands_alone;   /* When this switch is on, no option is required. */
    bool is_refused;     /* This LM_OPT_IGNORED option is taken only as false or 0. Its help is the reason. */
    /* The text may be given many times, or as a JSON list. The field has one item a line, from the earliest source to
     * the latest. An item that comes again moves to the end, and the item "none" drops those before it. */
    bool is_repeatable;
    bool takes_words;   /* The text may be several words, or a JSON list, which are joined by commas. */
    bool shapes_result; /* A run cannot be resumed under another value. */
    /* If this returns a name for a text, the text is an item of that repeatable option instead. A JSON list may then
     * hold such items, and one value of the option's own. */
    const char *(*diverted_to)(const char *text);
} lm_option;

/* This opens a row whose option is named after its field: {LM_OPTION(my_options, seed, LM_OPT_COUNT), "42", "help"} */
#define LM_OPTION(owner, field, option_type) #field, option_type, offsetof(owner, field)

void lm_option_clear(const lm_option *option, void *values);
/* This sets the option to its default, if it has one. */
void lm_option_reset(const lm_option *option, void *values);

/* A text value is kept by reference. The message does not name the option: the caller knows how it was spelt. */
LM_CHECKED lm_status lm_option_set(const lm_option *option, void *values, const char *text, lm_error *err);

/* These two give JSON null for an option that is unset. */
json_t *lm_option_json(const lm_option *option, const void *values);
json_t *lm_option_default_json(const lm_option *option);

bool lm_option_is_default(const lm_option *option, const void *values);

typedef struct {
    const char *name; /* NULL ends a list. */
    bool is_used;
} lm_option_use;

/* This says which of the table's listed options are set, but not used under --`chooser` `choice`. */
void lm_options_log_unused(const lm_option *table, const void *values, const lm_option_use *uses, const char *chooser,
                           const char *choice);

/* This accepts "true", "false", "1" or "0", in any letter case. */
bool lm_parse_switch(const char *text, bool *out);

/* This returns the choices as "a|b|c". The caller frees the text. */
char *lm_option_choices_text(const lm_option *option);
void lm_describe_bad_choice(const char *text, const char *const *choices, lm_error *err);
