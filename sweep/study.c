#include "sweep/study.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/help.h"
#include "common/base/memory.h"
#include "common/base/spelling.h"
#include "sweep/programs.h"

/* These hold an option's values as they were typed, one a line. */
typedef struct {
    const char *recipes, *method, *lrs, *seeds, *vary;
} typed_lists;

#define LIST(field) LM_OPTION(typed_lists, field, LM_OPT_TEXT), NULL

static const lm_option method_options[] = {
    {LIST(recipes), "a method for each of these recipes, which are names or files", "LIST", .is_repeatable = true,
     .takes_words = true},
    {LIST(method),
     "'NAME OPTION...' is a method with options of its own, which may be lm-train's or those of the grid. A NAME that "
     "is an optimizer, a form of layer or a recipe also selects that. It may be repeated",
     "METHOD", .is_repeatable = true},
    {NULL},
};

static const lm_option grid_options[] = {
    {LIST(lrs), "values of each method's main learning rate, which is --muon_lr for Muon; by default its own", "LIST",
     .is_repeatable = true, .takes_words = true},
    {LIST(seeds), "seeds; by default lm-train's", "LIST", .is_repeatable = true, .takes_words = true},
    {LIST(vary), "values of any option of lm-train, as in rank=8,16. It may be repeated", "NAME=LIST",
     .is_repeatable = true},
    {NULL},
};

#define OPTION(field, type) LM_OPTION(lm_study_options, field, type)

static const lm_option tune_options[] = {
    {OPTION(tune, LM_OPT_SWITCH), NULL,
     "extend each grid of learning rates until its best lies inside, with the first seed, and then run the other seeds "
     "at the best"},
    {OPTION(tune_budget, LM_OPT_COUNT), "10", "a grid grows to at most this many learning rates", .min = 1, .max = 100},
    {OPTION(tune_factor, LM_OPT_REAL), NULL,
     "the ratio between added learning rates; by default that at the end of --lrs, or the square root of 10",
     .min = 1.05, .max = 100},
    {NULL},
};

static const lm_option run_options[] = {
    {OPTION(study, LM_OPT_TEXT), NULL, "read methods, grids and options from a JSON file; the command line wins",
     "FILE"},
    {OPTION(runs, LM_OPT_TEXT), "runs", "the folder that gets a folder for each run", "DIR"},
    {OPTION(results, LM_OPT_TEXT), NULL,
     "the folder for table.tex, curves.csv and figures/; by default one in results/, named after the study", "DIR"},
    {OPTION(local, LM_OPT_SWITCH), NULL, "makes slurm/sweep.sh run on this machine, as lm-sweep always does"},
    {OPTION(at_once, LM_OPT_COUNT), NULL, "the most runs at a time; by default one for each GPU, or else each core",
     .min = 1, .max = 1e9},
    {OPTION(dry_run, LM_OPT_SWITCH), NULL, "show the runs that are due, and change nothing"},
    {OPTION(report_only, LM_OPT_SWITCH), NULL, "train nothing, and write the table and figures of the runs so far"},
    {NULL},
};

static const lm_option site_options[] = {
    {OPTION(default_recipe, LM_OPT_TEXT), NULL, "the recipe of a method that names no model", "NAME|FILE"},
    {OPTION(default_data, LM_OPT_TEXT), NULL, "holds train.h5 and validation.h5, for runs without --data_path", "DIR"},
    {OPTION(first_options, LM_OPT_TEXT), NULL, "options of lm-train that all others beat, quoted as for a shell",
     "WORDS", .may_be_empty = true},
    {OPTION(run_ranks, LM_OPT_COUNT), "1", "the ranks that each of the listed runs will have", .min = 1, .max = 8192},
    {OPTION(list_runs, LM_OPT_SWITCH), NULL,
     "start nothing, and print each run's state, folder, count of options and options, each ended by a NUL"},
    {NULL},
};

static lm_grid new_grid(void) {
    return (lm_grid){json_array(), json_array(), json_array(), json_object()};
}

static void free_grid(lm_grid *grid) {
    json_decref(grid->words);
    json_decref(grid->lrs);
    json_decref(grid->seeds);
    json_decref(grid->axes);
}

char *lm_study_value_text(const json_t *value) {
    if (json_is_string(value)) return lm_format("%s", json_string_value(value));
    if (!json_is_array(value)) return lm_json_text(value, 0);
    char *text = lm_format("%s", "");
    for (size_t i = 0; i < json_array_size(value); i++) {
        char *longer = lm_format("%s%s%s", text, i ? "," : "", lm_words_at(value, i));
        free(text);
        text = longer;
    }
    return text;
}

/* A list is given item by item, but for --target_modules, which is not repeatable. */
void lm_study_add_value(json_t *words, const char *name, const json_t *value) {
    if (json_is_array(value) && strcmp(name, "target_modules") != 0) {
        for (size_t i = 0; i < json_array_size(value); i++)
            lm_words_add_option(words, name, lm_words_at(value, i));
    } else if (!json_is_null(value)) {
        char *text = lm_study_value_text(value), *word = lm_format("--%s=%s", name, text);
        lm_words_add(words, word);
        free(word);
        free(text);
    }
}

/* The command line */

static const lm_option *own_option(const lm_command *command, const char *word) {
    lm_path name = lm_words_option_name(word);
    for (const lm_option_group *group = command->groups; group->options && word[0] && word[1] == '-'; group++)
        for (const lm_option *option = group->options; option->name; option++)
            if (strcmp(option->name, name.text) == 0) return option;
    return NULL;
}

/* The parser keeps a list's values a line each, so a value's own line ends become carriage returns. */
static void add_own_word(json_t *own, const char *word, const lm_option *option) {
    char *copy = lm_format("%s", word);
    for (char *c = copy; option->is_repeatable && (c = strchr(c, '\n'));)
        *c = '\r';
    lm_words_add(own, copy);
    free(copy);
}

/* This parses the command's own options, and adds all other words to `others`. No value of lm-train's starts with two
 * dashes, so a word that does is an option. */
static lm_status parse_own(lm_command *command, json_t *others, char **words, lm_error *err) {
    json_t *own = json_array();
    for (int i = 0; words[i]; i++) {
        const lm_option *option = own_option(command, words[i]);
        bool is_question = (lm_help_printer_for(words[i]) && (i == 0 || words[i][1] == '-')) ||
                           strcmp(words[i], "--version") == 0,
             unused;
        if (!option) {
            lm_words_add(is_question ? own : others, words[i]);
            continue;
        }
        add_own_word(own, words[i], option);
        if (!strchr(words[i], '=') && words[i + 1] &&
            (option->type == LM_OPT_SWITCH ? lm_parse_switch(words[i + 1], &unused)
                                           : strncmp(words[i + 1], "--", 2) != 0))
            add_own_word(own, words[++i], option);
        while (option->takes_words && words[i + 1] && words[i + 1][0] != '-')
            add_own_word(own, words[++i], option);
    }
    char **argv = lm_words_argv(command->program, own);
    lm_status status = lm_command_parse(command, (int)json_array_size(own) + 1, argv, err);
    free((void *)argv);
    json_decref(own);
    return status;
}

static bool has_empty_item(const char *list) {
    for (const char *item = list;; item += strcspn(item, ",") + 1) {
        item += strspn(item, " \t\n\v\f\r");
        if (*item == ',' || !*item) return true;
        if (!strchr(item, ',')) return false;
    }
}

static void add_items(json_t *items, const char *text, const char *separators, bool spaces_divide) {
    char *copy = lm_format("%s", text), *rest, *inner;
    for (char *item = strtok_r(copy, separators, &rest); item; item = strtok_r(NULL, separators, &rest)) {
        item += strspn(item, " \t");
        for (size_t length = strlen(item); length > 0 && strchr(" \t", item[length - 1]);)
            item[--length] = '\0';
        const char *spaces = spaces_divide && !lm_path_exists(item) ? " \t\v\f" : "";
        for (char *word = strtok_r(item, spaces, &inner); word; word = strtok_r(NULL, spaces, &inner))
            lm_words_add(items, word);
    }
    free(copy);
}

/* Commas and white space divide a list, but not the name of a file that is there. A list that was typed replaces the
 * study file's. */
static lm_status read_list(json_t *items, const char *name, const char *text, lm_error *err) {
    if (!text) return LM_OK;
    if (has_empty_item(text)) return lm_refuse(err, "--%s: '%s' is not a list like a,b", name, text);
    json_array_clear(items);
    add_items(items, text, lm_path_exists(text) ? "" : ",\r\n", true);
    return LM_OK;
}

static lm_path axis_name(const char *spelt) {
    return lm_words_option_name(lm_path_of("--%s", spelt).text);
}

static lm_status read_axes(json_t *axes, const char *text, lm_error *err) {
    json_t *lines = json_array(), *typed = json_object();
    add_items(lines, text ? text : "", "\n", false);
    lm_status status = LM_OK;
    for (size_t i = 0; i < json_array_size(lines) && !status; i++) {
        const char *line = lm_words_at(lines, i), *equals = strchr(line, '=');
        lm_path name = axis_name(line);
        if (!equals || !name.text[0] || has_empty_item(equals + 1)) {
            status = lm_refuse(err, "--vary: '%s' is not an option and a list like rank=8,16", line);
        } else {
            if (!json_object_get(typed, name.text)) json_object_set_new_nocheck(typed, name.text, json_array());
            add_items(json_object_get(typed, name.text), equals + 1, ",\r", false);
        }
    }
    json_object_update(axes, typed);
    json_decref(typed);
    json_decref(lines);
    return status;
}

static lm_status read_typed_grid(lm_grid *grid, const typed_lists *typed, lm_error *err) {
    LM_TRY(read_list(grid->lrs, "lrs", typed->lrs, err));
    LM_TRY(read_list(grid->seeds, "seeds", typed->seeds, err));
    return read_axes(grid->axes, typed->vary, err);
}

/* Methods */

static lm_study_method *add_method(lm_study *study, const char *name) {
    study->methods = lm_grow(study->methods, &study->method_capacity, study->method_count + 1, sizeof *study->methods);
    lm_study_method *method = &study->methods[study->method_count++];
    *method = (lm_study_method){lm_path_of("%s", name), new_grid()};
    return method;
}

static lm_path recipe_name(const char *recipe) {
    return lm_ends_with(recipe, ".json") ? lm_path_stem(recipe) : lm_path_name(recipe);
}

static lm_study_method *add_recipe(lm_study *study, const char *recipe) {
    lm_study_method *method = add_method(study, recipe_name(recipe).text);
    lm_words_add_option(method->grid.words, "recipe", recipe);
    return method;
}

/* A method called muon must not turn out to be AdamW, so its name selects what its options leave open. A name that is
 * all there is must mean something, and lm-train says if it is no recipe. */
static void select_by_name(const lm_study *study, lm_study_method *method) {
    lm_path name = method->name;
    json_t *words = method->grid.words;
    const char *option = json_string_value(json_object_get(json_object_get(study->known, name.text), "kind"));
    lm_path stock = lm_path_in_prefix(lm_path_of("share/lmsuite/configs/recipes/%s.json", name.text).text);
    if (lm_words_give(words, option ? option : "recipe")) return;
    if (!option) {
        bool is_bare = json_array_size(words) + json_object_size(method->grid.axes) == 0;
        if (!is_bare && !lm_path_exists(stock.text) && !lm_ends_with(name.text, ".json")) return;
        option = "recipe";
        method->name = recipe_name(name.text);
    }
    method->grid.words = json_array();
    lm_words_add_option(method->grid.words, option, name.text);
    lm_words_add_all(method->grid.words, words);
    json_decref(words);
}

static lm_status read_typed_method(lm_study *study, const char *text, lm_error *err) {
    json_t *words = json_array();
    typed_lists typed = {0};
    lm_command command = {.program = "lm-sweep", .groups = {{"Grid", grid_options, &typed}}};
    lm_status status = lm_words_split(words, text, err);
    const char *name = lm_words_at(words, 0);
    if (!status && (!name || !name[0] || name[0] == '-')) status = lm_refuse(err, "it has no name; put one first");
    if (!status) {
        lm_study_method *method = add_method(study, name);
        char **argv = lm_words_argv("", words);
        status = parse_own(&command, method->grid.words, argv + 2, err);
        if (!status) status = read_typed_grid(&method->grid, &typed, err);
        select_by_name(study, method);
        free((void *)argv);
    }
    lm_command_free(&command);
    json_decref(words);
    return status ? lm_refuse(err, "--method '%s': %s", text, err->message) : LM_OK;
}

static lm_status read_typed_methods(lm_study *study, const typed_lists *typed, lm_error *err) {
    json_t *recipes = json_array(), *methods = json_array();
    lm_status status = read_list(recipes, "recipes", typed->recipes, err);
    for (size_t i = 0; i < json_array_size(recipes); i++)
        add_recipe(study, lm_words_at(recipes, i));
    add_items(methods, typed->method ? typed->method : "", "\n", false);
    for (size_t i = 0; i < json_array_size(methods) && !status; i++)
        status = read_typed_method(study, lm_words_at(methods, i), err);
    json_decref(recipes);
    json_decref(methods);
    return status;
}

/* The study file */

static bool is_option_value(const json_t *value) {
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!lm_words_at(value, i)) return false;
    return !json_is_object(value);
}

static lm_status read_numbers(json_t *items, const char *key, const json_t *list, lm_error *err) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        if (!json_is_number(item) && !json_is_string(item)) break;
        char *text = lm_study_value_text(item);
        lm_words_add(items, text);
        free(text);
    }
    if (!list || (json_array_size(list) > 0 && json_array_size(items) == json_array_size(list))) return LM_OK;
    return lm_refuse(err, "%s: is not a list of numbers; write it like [1, 2]", key);
}

/* A key that starts with an underscore is a note. */
static lm_status check_keys(json_t *object, const char *keys, lm_error *err) {
    const char *key;
    json_t *unused;
    json_object_foreach(object, key, unused) {
        if (key[0] != '_' && !lm_is_listed(keys, key))
            return lm_refuse(err, "%s: is none of the keys (%s); put lm-train's options in \"options\"", key, keys);
    }
    return LM_OK;
}

static lm_status read_file_grid(lm_grid *grid, json_t *object, lm_error *err) {
    json_t *options = json_object_get(object, "options"), *axes = json_object_get(object, "vary"), *value;
    const char *key;
    if (options && !json_is_object(options))
        return lm_refuse(err, "options: is not an object; write it like {\"rank\": 8}");
    if (axes && !json_is_object(axes))
        return lm_refuse(err, "vary: is not an object; write it like {\"rank\": [8, 16]}");
    json_object_foreach(options, key, value) {
        if (!is_option_value(value))
            return lm_refuse(err, "options: %s: has several values; give one, or move it to \"vary\"", key);
        if (key[0] != '_') lm_study_add_value(grid->words, axis_name(key).text, value);
    }
    json_object_foreach(axes, key, value) {
        bool is_good = json_array_size(value) > 0;
        for (size_t i = 0; i < json_array_size(value); i++)
            is_good &= is_option_value(json_array_get(value, i));
        if (!is_good) return lm_refuse(err, "vary: %s: is not a list of values; write it like [8, 16]", key);
        json_object_set(grid->axes, axis_name(key).text, value);
    }
    LM_TRY(read_numbers(grid->lrs, "lrs", json_object_get(object, "lrs"), err));
    return read_numbers(grid->seeds, "seeds", json_object_get(object, "seeds"), err);
}

static lm_status read_file_method(lm_study *study, json_t *entry, lm_error *err) {
    const char *name = json_string_value(entry), *recipe = NULL;
    if (!name) LM_TRY(check_keys(entry, "name recipe options lrs seeds vary", err));
    if ((!name && json_unpack(entry, "{s?s, s?s}", "name", &name, "recipe", &recipe) != 0) || !(name     ? name
                                                                                                : recipe ? recipe
                                                                                                         : "")[0])
        return lm_refuse(err, "has no name; give a \"name\" or a \"recipe\", as text");
    lm_study_method *method = recipe ? add_recipe(study, recipe) : add_method(study, name);
    if (name) method->name = lm_path_of("%s", name);
    LM_TRY(read_file_grid(&method->grid, entry, err));
    select_by_name(study, method);
    return LM_OK;
}

static lm_status read_file_members(lm_study *study, json_t *file, lm_error *err) {
    LM_TRY(check_keys(file, "methods options lrs seeds vary tune tune_budget tune_factor", err));
    LM_TRY(read_file_grid(&study->common, file, err));
    for (const lm_option *option = tune_options; option->name; option++) {
        const json_t *value = json_object_get(file, option->name);
        char *text = json_is_string(value) ? lm_study_value_text(value) : value ? lm_json_text(value, 0) : NULL;
        lm_status status = text ? lm_command_set(&study->command, option->name, text, LM_FROM_CONFIG, err) : LM_OK;
        free(text);
        LM_TRY(status);
    }
    json_t *methods = json_object_get(file, "methods");
    if (methods && json_array_size(methods) == 0)
        return lm_refuse(err,
                         "methods: is not a list of methods; write it like [\"galore_60m\", {\"name\": \"muon\"}]");
    for (size_t i = 0; i < json_array_size(methods); i++)
        if (read_file_method(study, json_array_get(methods, i), err))
            return lm_refuse(err, "method %zu: %s", i + 1, err->message);
    return LM_OK;
}

static lm_status read_file(lm_study *study, const char *path, lm_error *err) {
    json_t *file;
    LM_TRY(lm_json_load(&file, path, JSON_REJECT_DUPLICATES, err));
    lm_status status = read_file_members(study, file, err);
    json_decref(file);
    return status ? lm_refuse(err, "%s: %s", path, err->message) : LM_OK;
}

static const char NOTES[] =
    "A setting is a method with one value of each varied option. Each setting is tuned on its own, and a method's "
    "options and lists override the study's. lm-train --list_methods shows each method's main learning rate as "
    "main_lr. Commas or white space divide a list, but only commas divide that of --vary.\n"
    "With --tune, a single learning rate, or without --lrs the method's own, first gets a neighbour on each side. "
    "If every run diverges, the grid grows downwards. A diverged run is not repeated unless you delete its folder. "
    "A search that has used up --tune_budget carries on when you raise that.\n"
    "A study file has the keys options, lrs, seeds, vary, tune, tune_budget, tune_factor and methods. A method is a "
    "name, or an object with name, recipe, options, lrs, seeds and vary. A value of null leaves an option out, and "
    "a key that starts with an underscore is a comment. Paths are relative to the working directory, and the "
    "command line adds methods to the file's.\n"
    "A run's folder is named after its method, varied values, main learning rate and seed. If another setting has "
    "that name already, the options that differ are added to it. The device, the threads and the options for saving "
    "and logging do not make a new setting. The folder's sweep.json records the setting.\n"
    "The runs share out the GPUs in CUDA_VISIBLE_DEVICES, or else all that nvidia-smi lists, which has been tested "
    "only with stand-ins for GPUs. On the CPU, lower --at_once if the runs do not all fit in memory. Each run has "
    "one rank, and is not exported.\n"
    "Under slurm/sweep.sh, queued runs are listed in RUNS/.sweeps, which can be deleted when no study is queued. "
    "While they are queued, the same command only prints their job's id.\n";

static lm_status read_sources(lm_study *study, json_t *train_words, char **argv, lm_error *err) {
    static typed_lists typed;
    const lm_study_options *o = &study->options;
    study->command = (lm_command){
        .program = "lm-sweep",
        .summary = "Trains a grid of runs on this machine, and writes their table and figures. All other options go to "
                   "lm-train. The same command carries on.",
        .usage = "[--recipes A,B | --method METHOD... | --study FILE] [options] [LM_TRAIN_OPTION...]",
        .examples = "  lm-sweep --recipes galore_60m,muon_60m --tune --seeds 1,2,3 \\\n"
                    "      --data_path data/train.h5 --val_data_path data/validation.h5\n"
                    "  lm-sweep --method adamw_60m --method 'galore_60m --vary rank=64,128 --lrs 0.005,0.01' \\\n"
                    "      --data_path data/train.h5 --val_data_path data/validation.h5\n"
                    "  lm-sweep --study study.json --dry_run\n",
        .notes = NOTES,
        .groups = {{"Methods", method_options, &typed},
                   {"Grid", grid_options, &typed},
                   {"Tuning", tune_options, &study->options},
                   {"Running", run_options, &study->options},
                   {"What slurm/sweep.sh takes from the site file", site_options, &study->options}},
    };
    LM_TRY(parse_own(&study->command, train_words, argv + 1, err));
    if (study->command.answered) return LM_OK;
    LM_TRY(lm_programs_list_methods(&study->known, train_words, err));
    if (o->first_options) LM_TRY(lm_words_split(study->first_words, o->first_options, err));
    if (o->study) LM_TRY(read_file(study, o->study, err));
    lm_words_add_all(study->common.words, train_words);
    LM_TRY(read_typed_grid(&study->common, &typed, err));
    LM_TRY(read_typed_methods(study, &typed, err));
    if ((typed.recipes || study->method_count == 0) && lm_words_give(study->common.words, "recipe"))
        return lm_refuse(err, "--recipe: a sweep takes --recipes");
    if (json_object_get(study->common.axes, "recipe")) return lm_refuse(err, "--vary recipe: a sweep takes --recipes");
    if (study->method_count == 0) o->default_recipe ? add_recipe(study, o->default_recipe) : add_method(study, "run");
    return LM_OK;
}

lm_status lm_study_read(lm_study *study, char **argv, lm_error *err) {
    json_t *train_words = json_array();
    study->common = new_grid();
    study->first_words = json_array();
    lm_status status = read_sources(study, train_words, argv, err);
    json_decref(train_words);
    return status;
}

void lm_study_free(lm_study *study) {
    for (int64_t i = 0; i < study->method_count; i++)
        free_grid(&study->methods[i].grid);
    free(study->methods);
    free_grid(&study->common);
    json_decref(study->first_words);
    json_decref(study->known);
    lm_command_free(&study->command);
}
