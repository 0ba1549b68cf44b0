#include "common/base/help.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

enum { NOTES_COLUMN = 4, HELP_COLUMN = 32, LINE_WIDTH = 100 };

/* A style prints each part of the help in one form: for a terminal, or as a man page. */
typedef struct {
    void (*opening)(const lm_command *command);
    void (*heading)(const char *title);
    void (*entry)(const char *name, const char *value, const char *text);
    void (*notes)(const char *notes, bool follows_heading);
    void (*closing)(const lm_command *command);
} help_style;

#define HELP_ON_VALUES "A count may end in K, M or B, as in 1.5B. A switch may be followed by true or false."
#define HELP_ON_STATUS "0 done, 1 failed, 2 bad usage or input, 75 stopped early with a checkpoint."

static const char *value_name(const lm_option *option) {
    static const char *const by_type[] = {
        [LM_OPT_SWITCH] = "",     [LM_OPT_COUNT] = "N",  [LM_OPT_REAL] = "X",     [LM_OPT_TEXT] = "TEXT",
        [LM_OPT_CHOICE] = "NAME", [LM_OPT_IGNORED] = "", [LM_OPT_BYTES] = "SIZE",
    };
    return option->value_name ? option->value_name : by_type[option->type];
}

static void print_opening(const lm_command *command) {
    const lm_subcommand *subcommands = lm_subcommands();
    printf("Usage: %s %s\n", command->program, command->usage);
    if (subcommands->word) printf("       %s COMMAND ...\n", command->program);
    printf("\n%s\n", command->summary);
    if (command->first_example) printf("\nExample:\n%s", command->first_example);
    if (subcommands->word) printf("\nCommands, each with its own --help:\n");
    for (const lm_subcommand *row = subcommands; row->word; row++)
        printf("  %-9s %s\n", row->word, row->summary);
}

static void print_heading(const char *title) {
    printf("\n%s:\n", title);
}

/* A line may break after a space or a bar, but not between "(default" and its value. */
static int word_length(const char *text, const char *end) {
    const char *at = text + (strncmp(text, "(default ", 9) == 0 ? 9 : 0);
    while (at < end && *at != ' ' && *at++ != '|')
        continue;
    return (int)(at - text);
}

/* This prints the text up to `end` to the right of `margin`. The first line already has `column` characters. */
static void print_wrapped(const char *text, const char *end, int column, int margin) {
    for (int gap = 0; text < end; text += gap) {
        int length = word_length(text, end);
        if (column > margin && column + gap + length > LINE_WIDTH) column = printf("\n") - 1;
        column += printf("%*s%.*s", column < margin ? margin - column : gap, "", length, text);
        text += length;
        gap = (int)strspn(text, " ");
    }
    printf("\n");
}

static void print_entry(const char *name, const char *value, const char *text) {
    int column = printf("  --%s %s", name, value);
    if (column >= HELP_COLUMN) column = printf("\n") - 1;
    print_wrapped(text, text + strlen(text), column, HELP_COLUMN);
}

static const char *next_line(const char *line) {
    line += strcspn(line, "\n");
    return line + strspn(line, "\n");
}

/* Notes are indented further than options, so that a script which reads the help takes no note for an option. */
static void print_notes(const char *notes, bool follows_heading) {
    for (const char *line = notes; *line; line = next_line(line)) {
        int length = (int)strcspn(line, "\n");
        if (line == notes ? !follows_heading : *line != ' ') printf("\n");
        if (*line == ' ')
            printf("%*s%.*s\n", NOTES_COLUMN, "", length, line);
        else
            print_wrapped(line, line + length, 0, NOTES_COLUMN);
    }
}

static void print_closing(const lm_command *command) {
    if (command->notes) {
        print_heading("Notes");
        print_notes(command->notes, true);
    }
    printf("\nExamples:\n%s\n%s\nExit status: %s\n", command->examples, HELP_ON_VALUES, HELP_ON_STATUS);
}

/* The man page is the help text in roff, with the macros of man(7). */

/* Unescaped, roff may set these as typographic dashes, quotes and accents, which a shell does not take. */
static void print_escaped(const char *text, size_t length) {
    static const char *const escapes[128] = {
        ['\\'] = "\\e",  ['-'] = "\\-",   ['\''] = "\\(aq", ['"'] = "\\(dq",
        ['`'] = "\\(ga", ['^'] = "\\(ha", ['~'] = "\\(ti",
    };
    for (size_t i = 0; i < length; i++) {
        unsigned char c = (unsigned char)text[i];
        if (c == '.' && (i == 0 || text[i - 1] == '\n')) printf("\\&"); /* The line would otherwise be a request. */
        if (c < 128 && escapes[c])
            printf("%s", escapes[c]);
        else
            putchar(c);
        if (c == '|') printf("\\:"); /* A long list of choices may break here. */
    }
}

static void print_between(const char *before, const char *text, const char *after) {
    printf("%s", before);
    print_escaped(text, strlen(text));
    printf("%s", after);
}

/* "lm-shard info" has the page lm-shard-info. */
static void print_page_name(const char *program, bool in_capitals) {
    for (const char *c = program; *c; c++)
        if (*c == ' ' || *c == '-')
            printf("\\-");
        else
            putchar(in_capitals ? toupper((unsigned char)*c) : *c);
}

static size_t first_sentence_length(const char *text) {
    size_t length = 0;
    while (text[length] && !(text[length] == '.' && (!text[length + 1] || isspace((unsigned char)text[length + 1]))))
        length++;
    return length;
}

static void print_name(const lm_command *command) {
    printf(".SH NAME\n");
    print_page_name(command->program, false);
    printf(" \\- %c", tolower((unsigned char)command->summary[0]));
    print_escaped(command->summary + 1, first_sentence_length(command->summary + 1));
    printf("\n");
}

static void print_man_opening(const lm_command *command) {
    const lm_subcommand *subcommands = lm_subcommands();
    printf(".TH ");
    print_page_name(command->program, true);
    printf(" 1 \"\" \"lmsuite %s\" \"User Commands\"\n.nh\n.ad l\n", lm_version());
    print_name(command);
    print_between(".SH SYNOPSIS\n\\fB", command->program, "\\fR\n");
    print_between("", command->usage, "\n");
    if (subcommands->word) print_between(".br\n\\fB", command->program, "\\fR COMMAND ...\n");
    print_between(".SH DESCRIPTION\n", command->summary, "\n");
    if (command->first_example) print_between(".PP\n.nf\n", command->first_example, ".fi\n");
    if (subcommands->word) printf(".SH COMMANDS\n");
    for (const lm_subcommand *row = subcommands; row->word; row++) {
        print_between(".TP\n\\fB", row->word, "\\fR\n");
        print_between("", row->summary, "\n");
    }
    print_between(".SH OPTIONS\n", HELP_ON_VALUES, "\n");
}

static void print_man_heading(const char *title) {
    print_between(".SS \"", title, "\"\n");
}

static void print_man_entry(const char *name, const char *value, const char *text) {
    print_between(".TP\n\\fB\\-\\-", name, *value ? "\\fR " : "\\fR\n");
    if (*value) print_between("\\fI", value, "\\fR\n");
    print_between("", text, "\n");
}

static void print_man_notes(const char *notes, bool follows_heading) {
    for (const char *line = notes; *line; line = next_line(line)) {
        if (line == notes ? !follows_heading : *line != ' ') printf(".PP\n");
        if (*line == ' ') printf(".nf\n");
        print_escaped(line, strcspn(line, "\n"));
        printf("\n%s", *line == ' ' ? ".fi\n" : "");
    }
}

static void print_man_closing(const lm_command *command) {
    if (command->notes) {
        printf(".SH NOTES\n");
        print_man_notes(command->notes, true);
    }
    print_between(".SH EXIT STATUS\n", HELP_ON_STATUS, "\n");
    print_between(".SH EXAMPLES\n.nf\n", command->examples, ".fi\n");
    printf(".SH SEE ALSO\n");
    for (const lm_subcommand *row = lm_subcommands(); row->word; row++) {
        print_between("\\fB", command->program, "\\-");
        print_between("", row->word, "\\fR(1),\n");
    }
    const char *space = strchr(command->program, ' ');
    if (space) {
        printf("\\fB");
        print_escaped(command->program, (size_t)(space - command->program));
        printf("\\fR(1),\n");
    }
    printf("\\fBlmsuite\\fR(7)\n");
}

static const help_style man_page_style = {print_man_opening, print_man_heading, print_man_entry, print_man_notes,
                                          print_man_closing};

static void print_option(const help_style *style, const lm_option *option) {
    char *choices = option->choices ? lm_option_choices_text(option) : NULL;
    const char *note = option->required ? " (required)" : "";
    char *fallback = option->fallback ? lm_format(" (default %s)", option->fallback) : NULL;
    const char *lead = !choices ? "" : option->choices[1] ? ". One of " : ". It must be ";
    char *text = lm_format("%s%s%s%s", option->help, lead, choices ? choices : "", fallback ? fallback : note);
    style->entry(option->name, value_name(option), text);
    free(text);
    free(fallback);
    free(choices);
}

static void print_alias(const help_style *style, const lm_option_alias *alias) {
    char *text = alias->refusal
                     ? lm_format("refused: %s", alias->refusal)
                     : lm_format("--%s%s%s", alias->name, alias->value ? " " : "", alias->value ? alias->meaning : "");
    style->entry(alias->spelling, alias->value ? alias->value : "", text);
    free(text);
}

static void print_main_options(const help_style *style, const lm_command *command) {
    style->heading("The options that most runs need");
    for (const char *const *name = command->main_options; *name; name++)
        for (int i = 0; i < LM_MAX_OPTION_GROUPS && command->groups[i].options; i++)
            for (const lm_option *option = command->groups[i].options; option->name; option++)
                if (strcmp(option->name, *name) == 0) print_option(style, option);
}

static bool is_main_option(const lm_command *command, const lm_option *option) {
    for (const char *const *name = command->main_options; name && *name; name++)
        if (strcmp(option->name, *name) == 0) return true;
    return false;
}

/* A group that has nothing left to print gets no heading. Groups in a row that have one title share a heading. */
static void print_groups(const help_style *style, const lm_command *command) {
    const char *heading = NULL;
    for (int i = 0; i < LM_MAX_OPTION_GROUPS && command->groups[i].options; i++) {
        const lm_option_group *group = &command->groups[i];
        bool needs_heading = !heading || strcmp(heading, group->title) != 0;
        for (const lm_option *option = group->options; option->name; option++) {
            if (is_main_option(command, option)) continue;
            if (needs_heading) style->heading(heading = group->title);
            needs_heading = false;
            print_option(style, option);
        }
        if (!group->notes) continue;
        if (needs_heading) style->heading(heading = group->title);
        style->notes(group->notes, needs_heading);
    }
}

static void print_in_style(const help_style *style, const lm_command *command) {
    style->opening(command);
    if (command->main_options) print_main_options(style, command);
    print_groups(style, command);
    if (command->aliases) style->heading("Other spellings");
    for (const lm_option_alias *alias = command->aliases; alias && alias->spelling; alias++)
        print_alias(style, alias);
    style->heading("General");
    if (command->takes_config)
        style->entry("config", "FILE",
                     "read options from a JSON file, such as a run's settings.json. Precedence is the command line, "
                     "then the last --config, then earlier ones");
    style->entry("help", "", "print this text");
    style->entry("version", "", "print the version");
    style->closing(command);
}

static void print_text(const lm_command *command) {
    print_in_style(&(help_style){print_opening, print_heading, print_entry, print_notes, print_closing}, command);
}

static void print_man_page(const lm_command *command) {
    print_in_style(&man_page_style, command);
}

/* The table has a line for each word that may follow: a subcommand, or "--option", "--option VALUE" or "--option VALUE
 * a|b|c", with tabs between. */
static void print_table(const lm_command *command) {
    for (const lm_subcommand *row = lm_subcommands(); row->word; row++)
        printf("%s\n", row->word);
    for (int i = 0; i < LM_MAX_OPTION_GROUPS && command->groups[i].options; i++) {
        for (const lm_option *option = command->groups[i].options; option->name; option++) {
            const char *value = value_name(option);
            char *choices = option->choices ? lm_option_choices_text(option) : NULL;
            printf("--%s%s%s%s%s\n", option->name, *value ? "\t" : "", value, choices ? "\t" : "",
                   choices ? choices : "");
            free(choices);
        }
    }
    printf("%s--help\n--version\n", command->takes_config ? "--config\tFILE\n" : "");
}

lm_help_printer *lm_help_printer_for(const char *word) {
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) return print_text;
    if (strcmp(word, "--help=man") == 0) return print_man_page;
    return strcmp(word, "--help=table") == 0 ? print_table : NULL;
}

bool lm_help_is_for_a_tool(int argc, char **argv) {
    if (argc < 2 || argc > 3 || strcmp(argv[1], "--") == 0) return false;
    lm_help_printer *print = lm_help_printer_for(argv[argc - 1]);
    return print && print != print_text;
}
