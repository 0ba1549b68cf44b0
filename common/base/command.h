/* An lm_command is a program's command line: groups of options, operands, --help, --version and --config. */
#pragma once

#include "common/base/option.h"
#include "common/base/program.h"

typedef struct {
    const char *title;
    const lm_option *options; /* The table ends with a row whose name is NULL. */
    void *values;
    bool is_unsaved; /* lm_command_json leaves the group out. */
    const char
        *notes; /* The help prints this text below the group's options. It is written as a command's notes are. */
} lm_option_group;

/* --spelling is --name. A row that has a `value`, which may hold wildcards, also turns that value into `meaning`, or
 * refuses it for the reason in `refusal`. */
typedef struct {
    const char *spelling, *name, *value, *meaning, *refusal;
} lm_option_alias;

enum { LM_MAX_OPTION_GROUPS = 64, LM_MAX_CONFIGS = 16 };

/* A value comes from one of these sources, and a later source takes precedence. Config file i is LM_FROM_CONFIG + i. */
typedef int lm_option_source;
enum { LM_FROM_DEFAULT, LM_FROM_RECIPE, LM_FROM_CONFIG, LM_FROM_WORDS = LM_FROM_CONFIG + LM_MAX_CONFIGS };

typedef struct {
    const char *path;
    json_t *file;
} lm_config;

typedef struct {
    const char *program;
    const char *summary;
    const char *usage;    /* This follows the program's name. */
    const char *examples; /* Each of its lines ends in a newline. */
    /* The help prints this text after all options. Each of its lines is a paragraph, which the help wraps. A line that
     * starts with a space, such as a command or a table's row, is printed as it is. */
    const char *notes;
    /* The help of a command with many options opens with this example, and with the options that this list names. Their
     * own groups then leave them out. The list ends with NULL. */
    const char *first_example;
    const char *const *main_options;
    lm_option_group groups[LM_MAX_OPTION_GROUPS];
    const lm_option_alias *aliases; /* The table ends with a row whose spelling is NULL. */
    bool takes_operands;
    bool operands_may_be_numbers; /* A 1 or a 0 after a switch is then an operand, and not the switch's value. */
    bool takes_config;            /* --config FILE reads options from a JSON object, or from its "options" member. */
    bool reads_last_config_only;

    /* lm_command_parse fills the members from here on. */
    bool answered; /* --help or --version was printed, and there is nothing to run. */
    const char **operands;
    int operand_count;
    json_t *given;    /* It maps a name to a text or null for each source, and owns the text values. */
    json_t *lists;    /* It maps a repeatable option's name to the items of all sources, and owns that text. */
    json_t *defaults; /* It maps a name to the text or null that lm_command_set_default gave. */
    json_t *replaced; /* It maps a name to a value that a later word of the command line changed. */
    lm_config configs[LM_MAX_CONFIGS];
    int config_count;
} lm_command;

/* Adding a table again does nothing, so several owners can share one. */
void lm_command_add_group(lm_command *command, lm_option_group group);

/* This calls lm_command_read, and then lm_command_check_required. */
LM_CHECKED lm_status lm_command_parse(lm_command *command, int argc, char **argv, lm_error *err);

/* This sets the options from their defaults, the command line and --config. */
LM_CHECKED lm_status lm_command_read(lm_command *command, int argc, char **argv, lm_error *err);
LM_CHECKED lm_status lm_command_check_required(const lm_command *command, lm_error *err);

/* This adds a config file that takes precedence over the earlier ones. The command owns config.file, after a failure
 * too. */
LM_CHECKED lm_status lm_command_add_config(lm_command *command, lm_config config, lm_error *err);
/* The result is zeroed if the source is no config file. */
lm_config lm_command_config(const lm_command *command, lm_option_source source);
/* This tells whether the config is the settings.json that a run wrote, which lists every option. */
bool lm_config_is_replay(lm_config config);

/* This returns a file's options: its "options" member if it has one, else the whole object. */
json_t *lm_options_in_file(json_t *file);

/* This member lies beside "options". An option that still has the value given there was derived from others, and is not
 * read. */
#define LM_DERIVED_KEY "derived"
/* This member beside "options" only records the number of ranks. */
#define LM_RANKS_KEY "ranks"

/* These two leave alone what a later source has set. */
LM_CHECKED lm_status lm_command_set(lm_command *command, const char *spelt, const char *text, lm_option_source source,
                                    lm_error *err);
LM_CHECKED lm_status lm_command_set_from_file(lm_command *command, json_t *file, lm_option_source source,
                                              lm_error *err);

/* This returns the option to its default, as if no source had given it. */
void lm_command_unset(lm_command *command, const char *name);
/* This replaces the option's declared default. With NULL it has none. */
void lm_command_set_default(lm_command *command, const char *name, const char *text);
/* Of two options that answer one question, this unsets `loser` if `winner` has a later source. */
void lm_command_overrule(lm_command *command, const char *winner, const char *loser);

/* This returns the source of the present value. */
lm_option_source lm_command_source(const lm_command *command, const char *name);
/* This returns the value as that source wrote it, or NULL. */
const char *lm_command_text(const lm_command *command, const char *name, lm_option_source source);

/* This returns the present value as it was written, before an alias gave it a meaning, or NULL if no source gave
 * one. */
static inline const char *lm_command_written(const lm_command *command, const char *name) {
    return lm_command_text(command, name, lm_command_source(command, name));
}

static inline bool lm_command_given(const lm_command *command, const char *name) {
    return lm_command_source(command, name) != LM_FROM_DEFAULT;
}

static inline bool lm_command_typed(const lm_command *command, const char *name) {
    return lm_command_source(command, name) == LM_FROM_WORDS;
}

/* This logs each LM_OPT_IGNORED option that was given, and each value that a later word replaced. */
void lm_command_log_ignored(const lm_command *command);
/* This logs that each of these options which the command line has is without effect, "as `reason`". */
void lm_command_log_idle(const lm_command *command, const lm_option *options, const char *reason);

/* This returns the present values, as an object: all of them, or only those that shape the result. */
json_t *lm_command_json(const lm_command *command, bool only_shaping_result);
/* This returns the defaults of the options that shape the result, as an object. */
json_t *lm_command_shaping_defaults(const lm_command *command);

/* Text values die with the command. */
void lm_command_free(lm_command *command);
