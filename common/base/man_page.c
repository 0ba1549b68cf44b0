/* --help=man: the help text in roff, with the macros of man(7). */
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "common/base/help.h"
#include "common/base/subcommand.h"

/* Unescaped, roff may set these as typographic dashes, quotes and accents, which a shell does not take. */
static void print_escaped(const char *text, size_t length) {
    static const char *const escapes[128] = {
        ['\\'] = "\\e",  ['-'] = "\\-",   ['\''] = "\\(aq", ['"'] = "\\(dq",
        ['`'] = "\\(ga", ['^'] = "\\(ha", ['~'] = "\\(ti",
    };
    for (size_t i = 0; i < length; i++) {
        unsigned char c = (unsigned char)text[i];
        if (c == '.' && (i == 0 || text[i - 1] == '\n')) printf("\\&"); /* or the line would be a request */
        if (c < 128 && escapes[c])
            printf("%s", escapes[c]);
        else
            putchar(c);
        if (c == '|') printf("\\:"); /* a long list of choices may break here */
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

static void print_opening(const lm_command *command) {
    const lm_subcommand *subcommands = lm_subcommands();
    printf(".TH ");
    print_page_name(command->program, true);
    printf(" 1 \"\" \"lmsuite %s\" \"User Commands\"\n.nh\n.ad l\n", lm_version());
    print_name(command);
    print_between(".SH SYNOPSIS\n\\fB", command->program, "\\fR\n");
    print_between("", command->usage, "\n");
    if (subcommands->word) print_between(".br\n\\fB", command->program, "\\fR COMMAND ...\n");
    print_between(".SH DESCRIPTION\n", command->summary, "\n");
    if (subcommands->word) printf(".SH COMMANDS\n");
    for (const lm_subcommand *row = subcommands; row->word; row++) {
        print_between(".TP\n\\fB", row->word, "\\fR\n");
        print_between("", row->summary, "\n");
    }
    print_between(".SH OPTIONS\n", LM_HELP_ON_VALUES, "\n");
}

static void print_heading(const char *title) {
    print_between(".SS \"", title, "\"\n");
}

static void print_entry(const char *name, const char *value, const char *text) {
    print_between(".TP\n\\fB\\-\\-", name, *value ? "\\fR " : "\\fR\n");
    if (*value) print_between("\\fI", value, "\\fR\n");
    print_between("", text, "\n");
}

static void print_closing(const lm_command *command) {
    print_between(".SH EXIT STATUS\n", LM_HELP_ON_STATUS, "\n");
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

const lm_help_style lm_man_page_style = {print_opening, print_heading, print_entry, print_closing};
