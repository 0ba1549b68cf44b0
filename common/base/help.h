/* --help, made from the option tables: for a terminal, as a man page, and as a table for completion. */
#pragma once

#include "common/base/command.h"

typedef void lm_help_printer(const lm_command *command);

/* What answers this word: -h, --help, --help=man or --help=table. NULL for any other. */
lm_help_printer *lm_help_printer_for(const char *word);

/* Whether the words are [COMMAND] --help=man or --help=table. The build and the shell ask so, where MPI may not start.
 */
bool lm_help_is_for_a_tool(int argc, char **argv);

/* How one form sets the parts of the text. */
typedef struct {
    void (*opening)(const lm_command *command);
    void (*heading)(const char *title);
    void (*entry)(const char *name, const char *value, const char *text);
    void (*closing)(const lm_command *command);
} lm_help_style;

extern const lm_help_style lm_man_page_style;

#define LM_HELP_ON_VALUES "Counts take K, M and B. A switch takes an optional true or false."
#define LM_HELP_ON_STATUS "0 done, 1 failed, 2 bad usage or input, 75 stopped early with a checkpoint."
