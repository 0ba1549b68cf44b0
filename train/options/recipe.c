#include "train/options/recipe.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/files.h"
#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/spelling.h"
#include "common/formats/hub_cache.h"

static const char SUMMARY[] = "summary", SOURCE[] = "source", GUESSED[] = "guessed", SUFFIX[] = ".json";

const lm_option lm_recipe_option_table[] = {
    {"recipe", LM_OPT_TEXT, offsetof(lm_recipe, name), NULL,
     "a paper's published settings, such as galore_60m; --list_recipes shows them all. Other options override them",
     "NAME|FILE"},
    {NULL},
};

static lm_path stock_folder(void) {
    return lm_path_in_prefix("share/lmsuite/configs/recipes");
}

static int by_version(const void *a, const void *b) {
    return strverscmp(*(char *const *)a, *(char *const *)b);
}

/* This lists the stock recipes' files, with galore_60m before galore_130m. */
static lm_status list_stock_files(lm_path_list *files, lm_error *err) {
    if (!lm_list_folder(files, stock_folder().text, lm_path_of("*%s", SUFFIX).text))
        return lm_refuse(err, "%s: %s; copy lmsuite's configs folder there, or give --recipe a file's path",
                         stock_folder().text, strerror(errno));
    if (files->count > 0) qsort((void *)files->items, (size_t)files->count, sizeof *files->items, by_version);
    return LM_OK;
}

static lm_path stock_path(const char *name) {
    return lm_path_of("%s/%s%s", stock_folder().text, name, SUFFIX);
}

static lm_status refuse_name(const char *name, lm_error *err) {
    lm_path_list files;
    LM_TRY(list_stock_files(&files, err));
    lm_path nearest = {0};
    int least = INT_MAX;
    for (int64_t i = 0; i < files.count; i++) {
        lm_path stock = lm_path_stem(files.items[i]);
        int distance = strstr(stock.text, name) == stock.text ? 1 : lm_edit_distance(name, stock.text);
        if (distance < least) least = distance, nearest = stock;
    }
    lm_path_list_free(&files);
    if (nearest.text[0] && lm_is_slip(name, least))
        return lm_refuse(err, "--recipe %s: there is none; did you mean %s? (--list_recipes lists them)", name,
                         nearest.text);
    return lm_refuse(err, "--recipe %s: there is none; --list_recipes lists them", name);
}

static lm_status find(lm_path *path, const char *name, lm_error *err) {
    *path = lm_path_of("%s", name);
    if (strchr(name, '/') || lm_ends_with(name, SUFFIX)) return LM_OK;
    lm_path plain = *path;
    for (char *c = plain.text; *c; c++)
        *c = (char)(*c == '-' ? '_' : tolower((unsigned char)*c));
    *path = stock_path(plain.text);
    return lm_path_exists(path->text) ? LM_OK : refuse_name(plain.text, err);
}

/* A name such as llama_60m means a stock model, unless there is a file at `own_path`, where it would otherwise lead. */
static bool is_stock_model(lm_path *path, const char *name, const char *own_path) {
    struct stat own;
    if (strchr(name, '/') || (stat(own_path, &own) == 0 && !S_ISDIR(own.st_mode))) return false;
    lm_path folder = lm_path_folder(stock_folder().text);
    return realpath(lm_path_of("%s/%s%s", folder.text, name, SUFFIX).text, path->text) != NULL;
}

static lm_status find_stock_model(lm_command *command, lm_error *err) {
    lm_option_source source = lm_command_source(command, "model_config");
    const char *name = lm_command_text(command, "model_config", source);
    lm_path path;
    if (!name || !is_stock_model(&path, name, name)) return LM_OK;
    return lm_command_set(command, "model_config", path.text, source, err);
}

/* The model's path is made absolute, so that the saved settings replay from any folder. */
static lm_status find_model_beside(const char *recipe_path, lm_command *command, lm_error *err) {
    if (lm_command_source(command, "model_config") != LM_FROM_RECIPE) return LM_OK;
    const char *written = lm_command_text(command, "model_config", LM_FROM_RECIPE);
    if (written[0] == '/') return LM_OK;
    lm_path beside = lm_path_join(lm_path_folder(recipe_path).text, written), real;
    bool found = is_stock_model(&real, written, beside.text) || realpath(beside.text, real.text);
    if (!found && strchr(written, '/') && !lm_ends_with(written, SUFFIX) && lm_hub_is_meant(written)) return LM_OK;
    return lm_command_set(command, "model_config", found ? real.text : beside.text, LM_FROM_RECIPE, err);
}

static lm_status check_notes(json_t *file, lm_error *err) {
    json_t *options = lm_options_in_file(file), *guessed = json_object_get(file, GUESSED), *value;
    const char *key;
    if (json_object_get(options, "recipe"))
        return lm_refuse(err, "recipe: a recipe cannot build on another; give this file as --config");
    if (guessed && !json_is_object(guessed))
        return lm_refuse(err, "%s: must be an object, such as {\"lr\": \"the reason\"}", GUESSED);
    json_object_foreach(guessed, key, value) {
        if (!json_is_string(value) || !json_object_get(options, key))
            return lm_refuse(err, "%s.%s: name one of the recipe's options, and give the reason as text", GUESSED, key);
    }
    return LM_OK;
}

lm_status lm_recipe_apply(lm_recipe *recipe, lm_command *command, lm_error *err) {
    LM_TRY(find_stock_model(command, err));
    if (!recipe->name) return LM_OK;
    lm_path path;
    LM_TRY(find(&path, recipe->name, err));
    LM_TRY(lm_json_load(&recipe->file, path.text, JSON_REJECT_DUPLICATES, err));
    if (check_notes(recipe->file, err) || lm_command_set_from_file(command, recipe->file, LM_FROM_RECIPE, err))
        return lm_refuse(err, "%s: %s", path.text, err->message);
    return find_model_beside(path.text, command, err);
}

lm_path lm_recipe_stock_name(const lm_recipe *recipe) {
    lm_path path;
    lm_error unused;
    json_t *stock = NULL;
    if (!recipe->name || find(&path, recipe->name, &unused) != LM_OK) return (lm_path){0};
    lm_path name = lm_path_stem(path.text);
    bool is_stock =
        lm_json_load(&stock, stock_path(name.text).text, 0, &unused) == LM_OK && json_equal(stock, recipe->file);
    json_decref(stock);
    return is_stock ? name : (lm_path){0};
}

lm_status lm_recipe_check_use(const lm_recipe *recipe, const lm_command *command, lm_error *err) {
    if (!recipe->name) return LM_OK;
    const char *first = json_string_value(json_object_get(command->replaced, "recipe"));
    if (first)
        return lm_refuse(err,
                         "--recipe %s and --recipe %s: a run has one recipe; leave one out, or give your changes "
                         "as --config",
                         first, recipe->name);
    for (int i = 0; i < command->config_count; i++) {
        lm_config config = command->configs[i];
        const char *own = json_string_value(json_object_get(json_object_get(config.file, "recipe"), "name"));
        if (lm_config_is_replay(config) && !(own && strcmp(own, recipe->name) == 0))
            return lm_refuse(err, "%s: sets every option, so nothing of --recipe %s would be used; leave one out",
                             config.path, recipe->name);
    }
    return LM_OK;
}

json_t *lm_recipe_json(const lm_recipe *recipe, const lm_command *command) {
    json_t *in_use = json_object(), *reason;
    const char *key;
    json_object_foreach(json_object_get(recipe->file, GUESSED), key, reason) {
        if (lm_command_source(command, key) == LM_FROM_RECIPE) json_object_set(in_use, key, reason);
    }
    return json_pack("{s:o, s:O?, s:o}", "name", lm_json_string(recipe->name), SOURCE,
                     json_object_get(recipe->file, SOURCE), GUESSED, in_use);
}

static const char *note(const json_t *file, const char *key) {
    const char *text = json_string_value(json_object_get(file, key));
    return text ? text : "none given";
}

void lm_recipe_log(const lm_recipe *recipe, const lm_command *command) {
    if (!recipe->name) return;
    lm_log("recipe: %s; source: %s", recipe->name, note(recipe->file, SOURCE));
    json_t *notes = lm_recipe_json(recipe, command), *reason;
    const char *key;
    json_object_foreach(json_object_get(notes, GUESSED), key, reason) {
        lm_log("recipe: --%s %s is a guess: %s", key, lm_command_text(command, key, LM_FROM_RECIPE),
               json_string_value(reason));
    }
    json_decref(notes);
}

void lm_recipe_free(lm_recipe *recipe) {
    json_decref(recipe->file);
    recipe->file = NULL;
}

static lm_status print_recipe(const char *name, lm_error *err) {
    json_t *file;
    LM_TRY(lm_json_load(&file, stock_path(name).text, 0, err));
    printf("%-24s%s%s\n", name, note(file, SUMMARY),
           json_object_size(json_object_get(file, GUESSED)) > 0 ? " (has guesses)" : "");
    json_decref(file);
    return LM_OK;
}

lm_status lm_recipe_print_list(lm_error *err) {
    lm_path_list files;
    lm_status status = list_stock_files(&files, err);
    for (int64_t i = 0; i < files.count && !status; i++)
        status = print_recipe(lm_path_stem(files.items[i]).text, err);
    lm_path_list_free(&files);
    return status;
}
