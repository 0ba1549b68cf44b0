#include "common/base/command.h"

#include <assert.h>
#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/help.h"
#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/spelling.h"

typedef struct {
    char text[LM_MAX_OPTION_NAME];
} option_name;

/* A cursor is a position in the walk over all groups' options. */
typedef struct {
    const lm_option_group *group;
    const lm_option *option;
} option_cursor;

static bool next_option(option_cursor *at, const lm_command *command) {
    if (!at->group)
        *at = (option_cursor){command->groups, command->groups->options};
    else
        at->option++;
    while (at->option && !at->option->name)
        at->option = ++at->group < command->groups + LM_MAX_OPTION_GROUPS ? at->group->options : NULL;
    return at->option != NULL;
}

void lm_command_add_group(lm_command *command, lm_option_group group) {
    int count = 0;
    for (; count < LM_MAX_OPTION_GROUPS && command->groups[count].options; count++)
        if (command->groups[count].options == group.options) return;
    assert(count < LM_MAX_OPTION_GROUPS);
    command->groups[count] = group;
}

/* "--max-length=8" gives "max_length". */
static option_name normal_name(const char *spelt) {
    option_name name = {0};
    spelt += strspn(spelt, "-");
    for (int i = 0; i < LM_MAX_OPTION_NAME - 1 && spelt[i] && spelt[i] != '='; i++)
        name.text[i] = (char)(spelt[i] == '-' ? '_' : spelt[i]);
    return name;
}

static lm_status find_option(option_cursor *found, const lm_command *command, const char *spelt, lm_error *err) {
    option_name normal = normal_name(spelt);
    const char *name = normal.text, *nearest = "help";
    int least = lm_edit_distance(name, nearest);
    for (const lm_option_alias *alias = command->aliases; alias && alias->spelling; alias++) {
        int distance = lm_edit_distance(normal.text, alias->spelling);
        if (distance == 0) name = alias->name;
        if (distance == 1) least = 2, nearest = alias->spelling; /* A proper name that is as near wins. */
    }
    for (*found = (option_cursor){0}; next_option(found, command);) {
        int distance = lm_edit_distance(name, found->option->name);
        if (distance == 0) return LM_OK;
        /* It is an abbreviation. */
        if (*name && strstr(found->option->name, name) == found->option->name) distance = 1;
        if (distance < least) least = distance, nearest = found->option->name;
    }
    int length = (int)strcspn(spelt, "=");
    if (!lm_is_slip(name, least)) return lm_refuse(err, "unknown option %.*s; --help lists them all", length, spelt);
    return lm_refuse(err, "unknown option %.*s; did you mean --%s? (--help lists them all)", length, spelt, nearest);
}

static const lm_option_alias *alias_of_value(const lm_command *command, const lm_option *option, const char *spelling,
                                             const char *text) {
    for (const lm_option_alias *alias = command->aliases; alias && alias->spelling; alias++) {
        bool applies = strcmp(alias->spelling, spelling) == 0 || strcmp(alias->spelling, option->name) == 0;
        if (applies && alias->value && fnmatch(alias->value, text, FNM_CASEFOLD) == 0) return alias;
    }
    return NULL;
}

/* Another trainer's flag has values of its own, which its user knows, so they come first. */
static void list_own_values(const lm_command *command, const lm_option *option, const char *spelling, const char *text,
                            lm_error *err) {
    enum { MOST = 64 };
    const char *choices[MOST + 1] = {NULL};
    int count = 0;
    for (const lm_option_alias *alias = command->aliases; alias && alias->spelling && count < MOST; alias++)
        if (alias->meaning && strcmp(alias->spelling, spelling) == 0) choices[count++] = alias->value;
    if (count == 0) return;
    for (const char *const *choice = option->choices; *choice && count < MOST; choice++)
        if (!alias_of_value(command, option, spelling, *choice)) choices[count++] = *choice;
    lm_describe_bad_choice(text, choices, err);
}

static void record_text(lm_command *command, const char *name, const char *text, lm_option_source source) {
    if (!json_object_get(command->given, name)) json_object_set_new(command->given, name, json_array());
    json_t *texts = json_object_get(command->given, name);
    while (json_array_size(texts) <= (size_t)source)
        json_array_append_new(texts, json_null());
    json_array_set_new(texts, (size_t)source, json_string_nocheck(text));
}

/* This frees `list`, which may be NULL, and returns it with the item added. */
static char *joined(char *list, const char *separator, const char *item) {
    char *longer = lm_format("%s%s%s", list ? list : "", list ? separator : "", item);
    free(list);
    return longer;
}

/* A repeated item counts only where it comes last, so that a replay beside the run's own flags has the run's list. */
static json_t *items_of_all_sources(const lm_command *command, const char *name) {
    json_t *items = json_object(); /* The keys keep their order. */
    for (lm_option_source source = LM_FROM_DEFAULT; source <= LM_FROM_WORDS; source++) {
        const char *text = lm_command_text(command, name, source);
        char *lines = lm_format("%s", text ? text : ""), *rest;
        for (char *item = strtok_r(lines, "\n", &rest); item; item = strtok_r(NULL, "\n", &rest)) {
            json_object_del(items, item);
            if (strcmp(item, "none") == 0)
                json_object_clear(items);
            else
                json_object_set_new_nocheck(items, item, json_null());
        }
        free(lines);
    }
    return items;
}

static lm_status add_item(lm_command *command, option_cursor at, const char *item, lm_option_source source,
                          lm_error *err) {
    const char *name = at.option->name, *earlier = lm_command_text(command, name, source), *key;
    if (!*item) return lm_refuse(err, "--%s: the value is empty; check the shell variable behind it", name);
    if (strchr(item, '\n')) return lm_refuse(err, "--%s: the value has several lines; give the option for each", name);
    char *own = joined(earlier ? lm_format("%s", earlier) : NULL, "\n", item), *all = NULL;
    record_text(command, name, own, source);
    json_t *items = items_of_all_sources(command, name), *unused;
    json_object_foreach(items, key, unused) {
        all = joined(all, "\n", key);
    }
    json_object_set_new(command->lists, name, all ? json_string_nocheck(all) : json_null());
    json_decref(items);
    free(all);
    free(own);
    const char *list = json_string_value(json_object_get(command->lists, name));
    lm_option_clear(at.option, at.group->values);
    return list ? lm_option_set(at.option, at.group->values, list, err) : LM_OK;
}

static const char *diverted_to(const lm_option *option, const char *text) {
    return option->diverted_to ? option->diverted_to(text) : NULL;
}

static lm_status set_option(lm_command *command, option_cursor at, const char *spelt, const char *text,
                            lm_option_source source, lm_error *err) {
    const char *other = diverted_to(at.option, text);
    if (other) LM_TRY(find_option(&at, command, other, err));
    const char *name = at.option->name;
    if (at.option->is_repeatable) return add_item(command, at, text, source, err);
    record_text(command, name, text, source);
    if (lm_command_source(command, name) > source) return LM_OK;
    option_name spelling = normal_name(spelt);
    const char *value = lm_command_text(command, name, source);
    const lm_option_alias *alias = alias_of_value(command, at.option, spelling.text, value);
    if (alias && alias->refusal) return lm_refuse(err, "--%s %s: %s", spelling.text, value, alias->refusal);
    if (alias) value = alias->meaning;
    if (lm_option_set(at.option, at.group->values, value, err) == LM_OK) return LM_OK;
    if (at.option->type == LM_OPT_CHOICE && strcmp(spelling.text, name) != 0)
        list_own_values(command, at.option, spelling.text, value, err);
    return lm_refuse(err, "--%s: %s", spelling.text, err->message);
}

lm_status lm_command_set(lm_command *command, const char *spelt, const char *text, lm_option_source source,
                         lm_error *err) {
    option_cursor at;
    LM_TRY(find_option(&at, command, spelt, err));
    return set_option(command, at, spelt, text, source, err);
}

static lm_status set_from_list(lm_command *command, option_cursor at, const char *key, const json_t *list,
                               lm_option_source source, lm_error *err) {
    lm_status status = LM_OK;
    char *words = NULL;
    for (size_t i = 0; i < json_array_size(list) && !status; i++) {
        const char *item = json_string_value(json_array_get(list, i));
        if (!item)
            status = lm_refuse(err, "--%s: item %zu of the list is not a string; write it in quotes", key, i + 1);
        else if (at.option->is_repeatable || diverted_to(at.option, item))
            status = set_option(command, at, key, item, source, err);
        else if (words && !at.option->takes_words)
            status = lm_refuse(err, "--%s: %s and %s both lack a name; write one as NAME=%s", key, words, item, item);
        else
            words = joined(words, ",", item);
    }
    if (words && !status) status = set_option(command, at, key, words, source, err);
    free(words);
    return status;
}

static lm_status set_from_json(lm_command *command, const char *key, const json_t *value, lm_option_source source,
                               lm_error *err) {
    option_cursor at;
    LM_TRY(find_option(&at, command, key, err));
    if (json_is_null(value)) return LM_OK;
    if (lm_command_text(command, at.option->name, source))
        return lm_refuse(err, "%s: is --%s, which the file sets twice; keep one spelling", key, at.option->name);
    if (json_is_string(value)) return set_option(command, at, key, json_string_value(value), source, err);
    if (json_is_array(value) && (at.option->is_repeatable || at.option->takes_words || at.option->diverted_to))
        return set_from_list(command, at, key, value, source, err);
    if (json_is_array(value) || json_is_object(value))
        return lm_refuse(err, "--%s: the value is a list or an object; give one number, string or switch", key);
    char *text = lm_json_text(value, 0);
    lm_status status = set_option(command, at, key, text, source, err);
    free(text);
    return status;
}

lm_status lm_command_set_from_file(lm_command *command, json_t *file, lm_option_source source, lm_error *err) {
    json_t *options = lm_options_in_file(file), *value;
    const char *key;
    json_object_foreach(options == file ? NULL : file, key, value) {
        option_cursor at;
        if (!json_is_object(value) && strcmp(key, LM_RANKS_KEY) != 0 && find_option(&at, command, key, err) == LM_OK)
            return lm_refuse(err, "%s: is an option, but stands beside \"options\"; move it inside", key);
    }
    json_object_foreach(options, key, value) {
        if (!json_equal(value, json_object_get(json_object_get(file, LM_DERIVED_KEY), key)))
            LM_TRY(set_from_json(command, key, value, source, err));
    }
    return LM_OK;
}

json_t *lm_options_in_file(json_t *file) {
    return json_is_object(json_object_get(file, "options")) ? json_object_get(file, "options") : file;
}

static lm_status refuse_more_configs(const char *path, lm_error *err) {
    return lm_refuse(err, "%s: a command takes at most %d config files; merge some", path, LM_MAX_CONFIGS);
}

lm_status lm_command_add_config(lm_command *command, lm_config config, lm_error *err) {
    if (command->config_count == LM_MAX_CONFIGS) {
        json_decref(config.file);
        return refuse_more_configs(config.path, err);
    }
    lm_option_source source = LM_FROM_CONFIG + command->config_count;
    command->configs[command->config_count++] = config;
    lm_status status = lm_command_set_from_file(command, config.file, source, err);
    return status ? lm_refuse(err, "%s: %s", config.path, err->message) : LM_OK;
}

lm_config lm_command_config(const lm_command *command, lm_option_source source) {
    int index = source - LM_FROM_CONFIG;
    return index >= 0 && index < command->config_count ? command->configs[index] : (lm_config){0};
}

bool lm_config_is_replay(lm_config config) {
    return json_object_get(config.file, "format_version") && json_object_get(config.file, "options");
}

typedef struct {
    const char *paths[LM_MAX_CONFIGS];
    int count;
} config_paths;

static lm_status read_configs(lm_command *command, const config_paths *configs, lm_error *err) {
    int first = command->reads_last_config_only && configs->count > 0 ? configs->count - 1 : 0;
    for (int i = first; i < configs->count; i++) {
        lm_config config = {configs->paths[i]};
        LM_TRY(lm_json_load(&config.file, config.path, JSON_REJECT_DUPLICATES, err));
        LM_TRY(lm_command_add_config(command, config, err));
    }
    return LM_OK;
}

/* This takes the value of the option at argv[*index], which moves on if the value is a word of its own. */
static lm_status take_value(const char **value, bool is_switch, int argc, char **argv, int *index, lm_error *err) {
    const char *word = argv[*index], *equals = strchr(word, '='), *next = *index + 1 < argc ? argv[*index + 1] : NULL;
    bool unused;
    if (equals)
        *value = equals + 1;
    else if (next && (is_switch ? lm_parse_switch(next, &unused) : strncmp(next, "--", 2) != 0))
        *value = argv[++*index];
    else if (is_switch)
        *value = "true";
    else
        return lm_refuse(err, "%s needs a value; see --help", word);
    return LM_OK;
}

/* `first` is the value that argv[*index] holds. An option that takes several words moves *index to the last. */
static lm_status set_from_words(lm_command *command, option_cursor at, const char *spelt, const char *first, int argc,
                                char **argv, int *index, lm_error *err) {
    char *value = lm_format("%s", first);
    while (at.option->takes_words && *index + 1 < argc && argv[*index + 1][0] != '-')
        value = joined(value, ",", argv[++*index]);
    const char *earlier = lm_command_text(command, at.option->name, LM_FROM_WORDS);
    if (earlier && !at.option->is_repeatable && !diverted_to(at.option, value) && strcmp(earlier, value) != 0)
        json_object_set_new(command->replaced, at.option->name, json_string_nocheck(earlier));
    lm_status status = set_option(command, at, spelt, value, LM_FROM_WORDS, err);
    free(value);
    return status;
}

static lm_status read_words(lm_command *command, config_paths *configs, int argc, char **argv, lm_error *err) {
    bool only_operands = false;
    for (int i = 1; i < argc; i++) {
        const char *word = argv[i], *value;
        if (only_operands || word[0] != '-' || word[1] == '\0') {
            if (!command->takes_operands)
                return lm_refuse(err, "unexpected argument '%s'; every value follows its --option", word);
            command->operands[command->operand_count++] = word;
        } else if (strcmp(word, "--") == 0) {
            only_operands = true;
        } else if (command->takes_config && strcmp(normal_name(word).text, "config") == 0) {
            LM_TRY(take_value(&value, false, argc, argv, &i, err));
            if (configs->count == LM_MAX_CONFIGS) return refuse_more_configs(value, err);
            configs->paths[configs->count++] = value;
        } else {
            option_cursor at;
            LM_TRY(find_option(&at, command, word, err));
            bool is_switch =
                at.option->type == LM_OPT_SWITCH || (at.option->type == LM_OPT_IGNORED && !at.option->value_name);
            is_switch |= at.option->acts_as_switch && (i + 1 == argc || strncmp(argv[i + 1], "--", 2) == 0);
            bool operand_follows =
                is_switch && command->operands_may_be_numbers && i + 1 < argc && isdigit((unsigned char)argv[i + 1][0]);
            LM_TRY(take_value(&value, is_switch, operand_follows ? i + 1 : argc, argv, &i, err));
            LM_TRY(set_from_words(command, at, word, value, argc, argv, &i, err));
        }
    }
    return LM_OK;
}

static bool takes_next_word_as_text(const lm_command *command, const char *word) {
    option_cursor at;
    return strncmp(word, "--", 2) == 0 && !strchr(word, '=') &&
           find_option(&at, command, word, &(lm_error){0}) == LM_OK && at.option->type == LM_OPT_TEXT;
}

static bool answer_question(const lm_command *command, int argc, char **argv) {
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++) {
        if (strcmp(argv[i], "-h") == 0 && i > 1 && takes_next_word_as_text(command, argv[i - 1])) continue;
        lm_help_printer *print_help = lm_help_printer_for(argv[i]);
        if (!print_help && strcmp(argv[i], "--version") != 0) continue;
        if (lm_log_is_silent()) return true;
        if (print_help)
            print_help(command);
        else
            printf("%s (lmsuite) %s\n", command->program, lm_version());
        return true;
    }
    return false;
}

static option_cursor declared(const lm_command *command, const char *name) {
    option_cursor at = {0};
    while (next_option(&at, command) && strcmp(at.option->name, name) != 0)
        ;
    assert(at.option);
    return at;
}

lm_status lm_command_read(lm_command *command, int argc, char **argv, lm_error *err) {
    command->given = json_object();
    command->lists = json_object();
    command->defaults = json_object();
    command->replaced = json_object();
    command->operands = lm_alloc(argc, sizeof *command->operands);
    command->answered = answer_question(command, argc, argv);
    if (command->answered) return LM_OK;

    for (option_cursor at = {0}; next_option(&at, command);) {
        option_cursor first = declared(command, at.option->name);
        if (first.option != at.option)
            return lm_fail(err, "--%s is declared for both \"%s\" and \"%s\"; rename one, or let them share a group",
                           at.option->name, first.group->title, at.group->title);
        lm_option_reset(at.option, at.group->values);
    }
    config_paths configs = {0};
    LM_TRY(read_words(command, &configs, argc, argv, err));
    return read_configs(command, &configs, err);
}

lm_status lm_command_check_required(const lm_command *command, lm_error *err) {
    for (option_cursor at = {0}; next_option(&at, command);)
        if (at.option->stands_alone && *(const bool *)((const char *)at.group->values + at.option->offset))
            return LM_OK;
    for (option_cursor at = {0}; next_option(&at, command);)
        if (at.option->required && !lm_command_given(command, at.option->name))
            return lm_refuse(err, "--%s is missing (%s); see --help", at.option->name, at.option->help);
    return LM_OK;
}

lm_status lm_command_parse(lm_command *command, int argc, char **argv, lm_error *err) {
    LM_TRY(lm_command_read(command, argc, argv, err));
    return command->answered ? LM_OK : lm_command_check_required(command, err);
}

static lm_option with_present_default(const lm_command *command, const lm_option *option) {
    lm_option row = *option;
    const json_t *replacement = json_object_get(command->defaults, option->name);
    if (replacement) row.fallback = json_string_value(replacement);
    return row;
}

void lm_command_unset(lm_command *command, const char *name) {
    option_cursor at = declared(command, name);
    lm_option row = with_present_default(command, at.option);
    lm_option_reset(&row, at.group->values);
    json_object_del(command->given, name);
}

void lm_command_set_default(lm_command *command, const char *name, const char *text) {
    json_object_set_new(command->defaults, name, text ? json_string(text) : json_null());
    if (!lm_command_given(command, name)) lm_command_unset(command, name);
}

json_t *lm_command_shaping_defaults(const lm_command *command) {
    json_t *object = json_object();
    for (option_cursor at = {0}; next_option(&at, command);) {
        lm_option row = with_present_default(command, at.option);
        if (!at.group->is_unsaved && row.shapes_result)
            json_object_set_new(object, row.name, lm_option_default_json(&row));
    }
    return object;
}

void lm_command_overrule(lm_command *command, const char *winner, const char *loser) {
    if (lm_command_source(command, winner) > lm_command_source(command, loser)) lm_command_unset(command, loser);
}

lm_option_source lm_command_source(const lm_command *command, const char *name) {
    lm_option_source source = LM_FROM_WORDS;
    while (source > LM_FROM_DEFAULT && !lm_command_text(command, name, source))
        source--;
    return source;
}

const char *lm_command_text(const lm_command *command, const char *name, lm_option_source source) {
    return json_string_value(json_array_get(json_object_get(command->given, name), (size_t)source));
}

void lm_command_log_ignored(const lm_command *command) {
    for (option_cursor at = {0}; next_option(&at, command);) {
        const char *name = at.option->name, *earlier = json_string_value(json_object_get(command->replaced, name));
        if (at.option->type == LM_OPT_IGNORED && !at.option->is_refused && lm_command_given(command, name))
            lm_log("--%s has no effect here: %s", name, at.option->help);
        else if (earlier)
            lm_log("--%s takes one value, so the last counts, and not %s", name, earlier);
    }
}

void lm_command_log_idle(const lm_command *command, const lm_option *options, const char *reason) {
    for (const lm_option *option = options; option->name; option++)
        if (lm_command_typed(command, option->name)) lm_log("--%s has no effect, as %s", option->name, reason);
}

json_t *lm_command_json(const lm_command *command, bool only_shaping_result) {
    json_t *object = json_object();
    for (option_cursor at = {0}; next_option(&at, command);)
        if (!at.group->is_unsaved && (at.option->shapes_result || !only_shaping_result))
            json_object_set_new(object, at.option->name, lm_option_json(at.option, at.group->values));
    return object;
}

void lm_command_free(lm_command *command) {
    json_decref(command->given);
    json_decref(command->lists);
    json_decref(command->defaults);
    json_decref(command->replaced);
    while (command->config_count > 0)
        json_decref(command->configs[--command->config_count].file);
    free(command->operands);
    command->given = command->lists = command->defaults = command->replaced = NULL;
    command->operands = NULL;
}
