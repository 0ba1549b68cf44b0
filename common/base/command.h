/* A program's command line: groups of options, operands, --help, --version and --config. */
#pragma once

#include "common/base/option.h"
#include "common/base/program.h"

typedef struct {
    const char *title;
    const lm_option *options; /* ends with a row whose name is NULL */
    void *values;
    bool is_unsaved; /* left out of lm_command_json */
} lm_option_group;

/* --spelling is --name. A row that has a `value`, which may hold wildcards, also turns that value into `meaning`, or
 * refuses it for the reason in `refusal`. */
typedef struct {
    const char *spelling, *name, *value, *meaning, *refusal;
} lm_option_alias;

enum { LM_MAX_OPTION_GROUPS = 64, LM_MAX_CONFIGS = 16 };

/* Where a value comes from. Each beats those before it. Config file i is LM_FROM_CONFIG + i. */
typedef int lm_option_source;
enum { LM_FROM_DEFAULT, LM_FROM_RECIPE, LM_FROM_CONFIG, LM_FROM_WORDS = LM_FROM_CONFIG + LM_MAX_CONFIGS };

typedef struct {
    const char *path;
    json_t *file;
} lm_config;

typedef struct {
    const char *program;
    const char *summary;
    const char *usage;    /* what follows the program's name */
    const char *examples; /* lines, each ending in a newline */
    lm_option_group groups[LM_MAX_OPTION_GROUPS];
    const lm_option_alias *aliases; /* ends with a row whose spelling is NULL */
    bool takes_operands;
    bool operands_may_be_numbers; /* so a 1 or a 0 after a switch is an operand, and not the switch's value */
    bool takes_config;            /* --config FILE: options from a JSON object, or from its "options" member */
    bool reads_last_config_only;

    /* Filled by lm_command_parse. */
    bool answered; /* --help or --version was printed, and there is nothing to run */
    const char **operands;
    int operand_count;
    json_t *given;    /* name -> a text or null for each source; owns the text values */
    json_t *defaults; /* name -> the text or null that lm_command_set_default gave */
    json_t *replaced; /* name -> a value that a later word of the command line changed */
    lm_config configs[LM_MAX_CONFIGS];
    int config_count;
} lm_command;

/* Adding a table again does nothing, so several owners can share one. */
void lm_command_add_group(lm_command *command, lm_option_group group);

/* lm_command_read, then lm_command_check_required. */
LM_CHECKED lm_status lm_command_parse(lm_command *command, int argc, char **argv, lm_error *err);

/* The defaults, the command line and --config. */
LM_CHECKED lm_status lm_command_read(lm_command *command, int argc, char **argv, lm_error *err);
LM_CHECKED lm_status lm_command_check_required(const lm_command *command, lm_error *err);

/* Adds a config file that beats the earlier ones. The command owns config.file, after a failure too. */
LM_CHECKED lm_status lm_command_add_config(lm_command *command, lm_config config, lm_error *err);
/* The result is zeroed if the source is no config file. */
lm_config lm_command_config(const lm_command *command, lm_option_source source);
/* Whether it is the settings.json that a run wrote, which lists every option. */
bool lm_config_is_replay(lm_config config);

/* A file's options: its "options" member if it has one, else the whole object. */
json_t *lm_options_in_file(json_t *file);

/* A member beside "options". One that still has the value given there was derived from others, and is not read. */
#define LM_DERIVED_KEY "derived"
/* Another, which only records how many there were. */
#define LM_RANKS_KEY "ranks"

/* Both leave alone what a later source has set. */
LM_CHECKED lm_status lm_command_set(lm_command *command, const char *spelt, const char *text, lm_option_source source,
                                    lm_error *err);
LM_CHECKED lm_status lm_command_set_from_file(lm_command *command, json_t *file, lm_option_source source,
                                              lm_error *err);

/* Back to its default, as if no source had given it. */
void lm_command_unset(lm_command *command, const char *name);
/* Replaces the option's declared default. With NULL it has none. */
void lm_command_set_default(lm_command *command, const char *name, const char *text);
/* For options that answer one question: unsets `loser` if `winner` has a later source. */
void lm_command_overrule(lm_command *command, const char *winner, const char *loser);

/* The source of the present value. */
lm_option_source lm_command_source(const lm_command *command, const char *name);
/* The value as that source wrote it, or NULL. */
const char *lm_command_text(const lm_command *command, const char *name, lm_option_source source);

/* The present value as it was written, before an alias gave it a meaning, or NULL if no source gave one. */
static inline const char *lm_command_written(const lm_command *command, const char *name) {
    return lm_command_text(command, name, lm_command_source(command, name));
}

static inline bool lm_command_given(const lm_command *command, const char *name) {
    return lm_command_source(command, name) != LM_FROM_DEFAULT;
}

static inline bool lm_command_typed(const lm_command *command, const char *name) {
    return lm_command_source(command, name) == LM_FROM_WORDS;
}

/* Logs each LM_OPT_IGNORED option that was given, and each value that a later word replaced. */
void lm_command_log_ignored(const lm_command *command);
/* Logs that each of these options which the command line has is without effect, "as `reason`". */
void lm_command_log_idle(const lm_command *command, const lm_option *options, const char *reason);

/* The present values, as an object: all of them, or only those that shape the result. */
json_t *lm_command_json(const lm_command *command, bool only_shaping_result);
/* The defaults of the options that shape the result, as an object. */
json_t *lm_command_shaping_defaults(const lm_command *command);

/* Text values die with the command. */
void lm_command_free(lm_command *command);
