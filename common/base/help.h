/* --help is made from the option tables: for a terminal, as a man page, and as a table for completion. */
#pragma once

#include "common/base/command.h"

typedef void lm_help_printer(const lm_command *command);

/* This returns the printer for -h, --help, --help=man or --help=table, and NULL for any other word. */
lm_help_printer *lm_help_printer_for(const char *word);

/* This tells whether the words are [COMMAND] --help=man or --help=table. The build and the shell ask so, where MPI may
 * not start. */
bool lm_help_is_for_a_tool(int argc, char **argv);
