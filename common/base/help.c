/* --help, made from the option tables. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/command.h"
#include "common/base/memory.h"
#include "common/base/subcommand.h"

enum { HELP_COLUMN = 32, LINE_WIDTH = 100 };

static const char *value_name(const lm_option *option) {
    static const char *const by_type[] = {
        [LM_OPT_SWITCH] = "",     [LM_OPT_COUNT] = "N",  [LM_OPT_REAL] = "X",     [LM_OPT_TEXT] = "TEXT",
        [LM_OPT_CHOICE] = "NAME", [LM_OPT_IGNORED] = "", [LM_OPT_BYTES] = "SIZE",
    };
    return option->value_name ? option->value_name : by_type[option->type];
}

static void print_entry(const char *name, const char *value, const char *text) {
    int column = printf("  --%s %s", name, value);
    if (column >= HELP_COLUMN) column = printf("\n") - 1;
    while (*text) {
        int length = (int)strcspn(text, " |");
        length += text[length] != '\0';
        if (column >= HELP_COLUMN && column + length > LINE_WIDTH) column = printf("\n") - 1;
        if (column < HELP_COLUMN) column += printf("%*s", HELP_COLUMN - column, "");
        column += printf("%.*s", length, text);
        text += length;
    }
    printf("\n");
}

static void print_option(const lm_option *option) {
    char *choices = option->choices ? lm_option_choices_text(option) : NULL;
    const char *note = option->required ? " (required)" : "";
    char *fallback = option->fallback ? lm_format(" (default %s)", option->fallback) : NULL;
    char *text =
        lm_format("%s%s%s%s", option->help, choices ? ": " : "", choices ? choices : "", fallback ? fallback : note);
    print_entry(option->name, value_name(option), text);
    free(text);
    free(fallback);
    free(choices);
}

static void print_alias(const lm_option_alias *alias) {
    char *text = lm_format("--%s%s%s", alias->name, alias->value ? " " : "", alias->value ? alias->meaning : "");
    print_entry(alias->spelling, alias->value ? alias->value : "", text);
    free(text);
}

void lm_command_print_help(const lm_command *command) {
    const lm_subcommand *subcommands = lm_subcommands();
    printf("Usage: %s %s\n", command->program, command->usage);
    if (subcommands->word) printf("       %s COMMAND ...\n", command->program);
    printf("\n%s\n", command->summary);
    if (subcommands->word) printf("\nCommands, each with its own --help:\n");
    for (const lm_subcommand *row = subcommands; row->word; row++)
        printf("  %-9s %s\n", row->word, row->summary);
    for (int i = 0; i < LM_MAX_OPTION_GROUPS && command->groups[i].options; i++) {
        printf("\n%s:\n", command->groups[i].title);
        for (const lm_option *option = command->groups[i].options; option->name; option++)
            print_option(option);
    }
    if (command->aliases) printf("\nOther spellings:\n");
    for (const lm_option_alias *alias = command->aliases; alias && alias->spelling; alias++)
        print_alias(alias);
    printf("\nGeneral:\n");
    if (command->takes_config)
        print_entry("config", "FILE", "options from a JSON file, such as a settings.json; the command line wins");
    print_entry("help", "", "print this text");
    print_entry("version", "", "print the version");
    printf("\nExamples:\n%s", command->examples);
    printf("\nCounts take K, M and B. A switch takes an optional true or false.\n"
           "Exit status: 0 done, 1 failed, 2 bad usage or input, 75 stopped early with a checkpoint.\n");
}
