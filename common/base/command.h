/* A program's command line: groups of options, operands, --help, --version and --config. */
#pragma once

#include "common/base/option.h"

typedef struct {
    const char *title;
    const lm_option *options; /* ends with a row whose name is NULL */
    void *values;
} lm_option_group;

typedef struct {
    const char *spelling, *name;
} lm_option_alias;

enum { LM_MAX_OPTION_GROUPS = 64 };

typedef struct {
    const char *program;
    const char *summary;
    const char *usage;    /* what follows the program's name */
    const char *examples; /* lines, each ending in a newline */
    lm_option_group groups[LM_MAX_OPTION_GROUPS];
    const lm_option_alias *aliases; /* ends with a row whose spelling is NULL */
    bool takes_operands;
    bool takes_config; /* --config FILE: options from a JSON object, or from its "options" member */

    /* Filled by lm_command_parse. */
    bool answered; /* --help or --version was printed, and there is nothing to run */
    const char **operands;
    int operand_count;
    json_t *given; /* name -> text, for each option that was set; owns the text of values from --config */
    json_t *typed; /* those of them that are from the command line */
} lm_command;

/* Adding a table again does nothing, so several owners can share one. */
void lm_command_add_group(lm_command *command, lm_option_group group);

LM_CHECKED lm_status lm_command_parse(lm_command *command, int argc, char **argv, lm_error *err);

/* Whether the user set it, on the command line or in --config. */
bool lm_command_given(const lm_command *command, const char *name);
/* Whether it is on the command line itself. */
bool lm_command_typed(const lm_command *command, const char *name);

/* The present values, as an object: all of them, or only those that shape the result. */
json_t *lm_command_json(const lm_command *command, bool only_shaping_result);

void lm_command_print_help(const lm_command *command);

/* Text values die with the command. */
void lm_command_free(lm_command *command);

const char *lm_version(void);
