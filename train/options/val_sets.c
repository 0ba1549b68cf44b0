#include "train/options/val_sets.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

static const char NAMED[] = "val_set";

/* This returns whether the text opens with a name and "=". A name becomes part of JSON keys and TensorBoard's tags. */
static bool has_name(const char *text) {
    size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-");
    return isalnum((unsigned char)text[0]) && text[length] == '=' && length <= LM_MAX_VAL_NAME;
}

/* Where a file follows a bad name, the name is the user's mistake, and so it is the name that gets refused. */
const char *lm_val_sets_divert(const char *text) {
    const char *equals = strchr(text, '=');
    return equals && !lm_path_exists(text) && (has_name(text) || lm_path_exists(equals + 1)) ? NAMED : NULL;
}

static lm_status check_item(const char *item, lm_error *err) {
    if (!has_name(item))
        return lm_refuse(err,
                         "the validation set %s: is not NAME=PATH; give a name of up to %d letters, digits, '_', '.' "
                         "and '-' that starts with a letter or a digit",
                         item, LM_MAX_VAL_NAME);
    if (strchr(item, '=')[1]) return LM_OK;
    return lm_refuse(err, "the validation set %s: its path is empty; check the shell variable behind it", item);
}

/* `paths` maps each name to its path, and `own` does the same for the items of this item's source. */
static lm_status take_item(json_t *paths, json_t *own, char *item, lm_error *err) {
    if (strcmp(item, "none") == 0) {
        json_object_clear(paths);
        json_object_clear(own);
        return LM_OK;
    }
    LM_TRY(check_item(item, err));
    char *path = strchr(item, '=');
    *path++ = '\0';
    const char *earlier = json_string_value(json_object_get(own, item));
    if (earlier && strcmp(earlier, path) != 0)
        return lm_refuse(err, "the validation set %s: is both %s and %s; give each its own name", item, earlier, path);
    json_object_set_new(own, item, json_string_nocheck(path));
    json_object_set_new(paths, item, json_string_nocheck(path));
    return LM_OK;
}

static lm_status take_source(json_t *paths, const char *text, lm_error *err) {
    json_t *own = json_object();
    char *lines = lm_format("%s", text ? text : ""), *rest;
    lm_status status = LM_OK;
    for (char *item = strtok_r(lines, "\n", &rest); item && !status; item = strtok_r(NULL, "\n", &rest))
        status = take_item(paths, own, item, err);
    free(lines);
    json_decref(own);
    return status;
}

static lm_status add_set(lm_val_sets *sets, const char *name, const char *path, lm_error *err) {
    if (sets->count == LM_MAX_VAL_SETS)
        return lm_refuse(err, "the validation set %s: a run has at most %d sets; score the others with lm-eval", name,
                         LM_MAX_VAL_SETS);
    lm_val_set *set = &sets->list[sets->count++];
    snprintf(set->name, sizeof set->name, "%s", name);
    set->path = lm_format("%s", path);
    return LM_OK;
}

lm_status lm_val_sets_resolve(lm_val_sets *sets, lm_command *command, lm_error *err) {
    const char *unnamed = lm_command_written(command, "val_data_path"), *name;
    if (unnamed) LM_TRY(add_set(sets, "", unnamed, err));
    json_t *paths = json_object(), *path;
    lm_option_source latest = lm_command_source(command, NAMED);
    lm_status status = LM_OK;
    for (lm_option_source source = LM_FROM_DEFAULT; source <= latest && !status; source++)
        status = take_source(paths, lm_command_text(command, NAMED, source), err);
    lm_command_unset(command, NAMED);
    json_object_foreach(paths, name, path) {
        if (!status) status = add_set(sets, name, json_string_value(path), err);
        if (!status)
            status = lm_command_set(command, NAMED, lm_val_sets_text(&sets->list[sets->count - 1]).text, latest, err);
    }
    json_decref(paths);
    return status;
}

void lm_val_sets_free(lm_val_sets *sets) {
    while (sets->count > 0)
        free(sets->list[--sets->count].path);
}

lm_path lm_val_sets_text(const lm_val_set *set) {
    return lm_path_of("%s%s%s", set->name, set->name[0] ? "=" : "", set->path);
}
