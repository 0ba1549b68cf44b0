/* The Method column gives a row's layers, optimizer and rank, and then the settings that tell it from other rows.
 * --label replaces that with a name of the user's, in tables and in legends. */
#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/formats/file_hash.h"
#include "common/model/linear/linear.h"
#include "evaluate/compare/setting.h"

enum { MAX_NAMED_DIFFERENCES = 3, MAX_LABEL_BYTES = 1000 };

typedef struct {
    const lm_record *run; /* This is the row's first. */
    json_t *setting;      /* This is the run's, with a name in place of the model's keys where names will do */
    char *text;
    double lr;
    int differences, named;
    int group[3]; /* For each `grouping`, this is the first row that this one shares a group with. */
} label;

/* Rows are grouped all together, by their method, and by their learning rate and their label so far. */
typedef enum { ALL_ROWS, SAME_METHOD, SAME_LABEL } grouping;

/* A name that is no form's, such as restart_lora, stands for a method on factors. */
static bool layers_have_rank(const char *layers) {
    for (int i = 0; lm_linear_forms[i]; i++)
        if (strcmp(layers, lm_linear_forms[i]->name) == 0) return lm_linear_forms[i]->has_rank;
    return strcmp(layers, "full-rank") != 0;
}

/* This sets the row's `bare_method` and `rank`, and returns the start of its label. */
static char *name_method(lm_table_row *row) {
    const json_t *options = row->first->options;
    const char *optimizer = lm_text_in(options, "optimizer"), *layers = lm_layers_in(options);
    bool is_dense = strcmp(layers, "full-rank") == 0, has_rank = layers_have_rank(layers);
    bool projects = strstr(optimizer, "lore") || strstr(optimizer, "fira") || strstr(optimizer, "apollo") ||
                    strstr(optimizer, "ldadam");
    double rank = lm_number_in(options, "rank");
    if (!has_rank && lm_number_in(options, "opt_rank") > 0) rank = lm_number_in(options, "opt_rank");
    row->bare_method = is_dense ? lm_format("%s", optimizer) : lm_format("%s + %s", layers, optimizer);
    row->rank = (projects || has_rank) && rank > 0 ? rank : NAN;
    return lm_format(row->rank > 0 ? "%s, rank %.0f" : "%s", row->bare_method, rank);
}

/* The main learning rate has a column of its own. */
static json_t *setting_without_lr(const lm_table_row *row) {
    json_t *setting = json_copy(row->first->setting);
    json_t *options = json_copy(json_object_get(setting, LM_OPTIONS_SECTION));
    json_object_del(options, row->lr_option);
    json_object_set_new(setting, LM_OPTIONS_SECTION, options);
    return setting;
}

static void group_by_text(label *labels, int count, grouping by) {
    json_t *firsts = json_object();
    for (int i = 0; i < count; i++) {
        double lr = by == SAME_LABEL ? labels[i].lr : 0;
        char *key = lm_format("%g %s", lr, labels[i].text);
        if (!json_object_get(firsts, key)) json_object_set_new_nocheck(firsts, key, json_integer(i));
        labels[i].group[by] = (int)json_integer_value(json_object_get(firsts, key));
        free(key);
    }
    json_decref(firsts);
}

/* A name such as llama_60m.json is shorter than the keys that differ, but serves only if each name means one model. */
static void name_models(label *labels, int count) {
    /* The first maps a name to its model, and the second lm_json_key(model) to its name. */
    json_t *models = json_object(), *names = json_object();
    bool names_serve = true;
    for (int i = 0; i < count && names_serve; i++) {
        const lm_record *run = labels[i].run;
        if (!run->model) continue;
        lm_path name = lm_path_name(lm_text_in(run->options, "model_config"));
        json_t *known = json_object_get(models, name.text);
        names_serve = lm_text_in(run->options, "model_config")[0] && !lm_has_size_flags(run->options) &&
                      (!known || lm_json_checksum(known) == lm_json_checksum(run->model));
        json_object_set_nocheck(models, name.text, run->model);
        json_object_set_new(names, lm_json_key(run->model).text,
                            json_pack("{s:o}", "model_config", lm_json_string(name.text)));
    }
    for (int i = 0; i < count && names_serve; i++)
        if (labels[i].run->model)
            json_object_set(labels[i].setting, LM_MODEL_SECTION,
                            json_object_get(names, lm_json_key(labels[i].run->model).text));
    json_decref(names);
    json_decref(models);
}

/* The result is NULL if the row lacks the section, and JSON null if the section lacks the key. */
static json_t *value_in(const label *row, const char *section, const char *key) {
    json_t *values = json_object_get(row->setting, section), *value = json_object_get(values, key);
    return values && !value ? json_null() : value;
}

/* Element g of the result says whether the values differ within the group whose first row is g. */
static bool *find_mixed_groups(const label *labels, json_t *const *values, int count, grouping by) {
    bool *is_mixed = lm_alloc(count, sizeof *is_mixed);
    const json_t **seen = (const json_t **)lm_alloc(count, sizeof(json_t *));
    for (int i = 0; i < count; i++) {
        int group = labels[i].group[by];
        if (!seen[group]) seen[group] = values[i];
        if (values[i] && !lm_json_same_value(values[i], seen[group])) is_mixed[group] = true;
    }
    free((void *)seen);
    return is_mixed;
}

static void append(label *row, const char *section, const char *key, const json_t *value) {
    char *shown = json_is_string(value) ? lm_format("%s", json_string_value(value)) : lm_json_text(value, 0);
    bool is_source = strncmp(section, "source", strlen("source")) == 0;
    /* Weights that are known by their hash also get the name that the command gave them. */
    const char *hash = lm_text_in(json_object_get(row->run->settings, LM_SOURCE_KEY), LM_WEIGHTS_HASH_KEY);
    const char *path = !is_source && hash[0] && strcmp(shown, hash) == 0 ? lm_text_in(row->run->options, key) : "";
    char *longer =
        path[0] ? lm_format("%s, %s %s (%.8s)", row->text, key, lm_path_name(path).text, hash)
                : lm_format("%s, %s%s%s %s", row->text, is_source ? section : "", is_source ? " " : "", key, shown);
    free(shown);
    free(row->text);
    row->text = longer;
    row->named++;
}

/* The first few differences are named, and later ones only where two rows would otherwise look alike. The inputs have
 * warnings of their own, so they are named only in that case. */
static void label_by_key(label *labels, int count, const char *section, const char *key) {
    json_t **values = (json_t **)lm_alloc(count, sizeof(json_t *));
    for (int i = 0; i < count; i++)
        values[i] = value_in(&labels[i], section, key);
    grouping peers = strcmp(section, LM_MODEL_SECTION) == 0    ? ALL_ROWS
                     : strcmp(section, LM_INPUTS_SECTION) == 0 ? SAME_LABEL
                                                               : SAME_METHOD;
    bool *differs = find_mixed_groups(labels, values, count, peers);
    bool *is_needed = find_mixed_groups(labels, values, count, SAME_LABEL), any_grew = false;
    for (int i = 0; i < count; i++) {
        label *row = &labels[i];
        if (!values[i] || json_is_null(values[i]) || !differs[row->group[peers]]) continue;
        if (row->differences++ >= MAX_NAMED_DIFFERENCES && !is_needed[row->group[SAME_LABEL]]) continue;
        append(row, section, key, values[i]);
        any_grew = true;
    }
    if (any_grew) group_by_text(labels, count, SAME_LABEL);
    free(is_needed);
    free(differs);
    free((void *)values);
}

/* The result has every section and key of any row, with the model first and the inputs last. */
static json_t *all_keys(const label *labels, int count) {
    json_t *sections = json_pack("{s:{}}", LM_MODEL_SECTION), *inputs = json_object(), *values;
    const char *section;
    for (int i = 0; i < count; i++)
        json_object_foreach(labels[i].setting, section, values) {
            bool is_inputs = strcmp(section, LM_INPUTS_SECTION) == 0;
            if (!is_inputs && !json_object_get(sections, section))
                json_object_set_new(sections, section, json_object());
            json_object_update_missing(is_inputs ? inputs : json_object_get(sections, section), values);
        }
    json_object_set_new(sections, LM_INPUTS_SECTION, inputs);
    return sections;
}

void lm_comparison_label_rows(lm_comparison *c) {
    int count = c->row_count;
    label *labels = lm_alloc(count, sizeof *labels);
    for (int i = 0; i < count; i++) {
        lm_table_row *row = &c->rows[i];
        labels[i] = (label){row->first, setting_without_lr(row), name_method(row), row->lr};
    }
    name_models(labels, count);
    group_by_text(labels, count, SAME_METHOD);
    group_by_text(labels, count, SAME_LABEL);
    json_t *sections = all_keys(labels, count), *keys, *unused;
    const char *section, *key;
    json_object_foreach(sections, section, keys) {
        json_object_foreach(keys, key, unused) {
            label_by_key(labels, count, section, key);
        }
    }
    for (int i = 0; i < count; i++) {
        char *text = lm_format("%s%s", labels[i].text, labels[i].differences > labels[i].named ? ", ..." : "");
        c->rows[i].method = lm_printable(text);
        free(text);
        free(labels[i].text);
        json_decref(labels[i].setting);
    }
    json_decref(sections);
    free(labels);
}

static bool matches(const char *pattern, const char *text) {
    return strcmp(pattern, text) == 0 || fnmatch(pattern, text, 0) == 0;
}

/* A row goes by its method, by that up to any comma, and by its runs' names and paths. */
static bool names_row(const char *pattern, const lm_table_row *row) {
    for (const char *comma = row->method; (comma = strchr(comma, ',')); comma++)
        if (matches(pattern, lm_path_of("%.*s", (int)(comma - row->method), row->method).text)) return true;
    for (const lm_record *run = row->first; run; run = run->next_in_row)
        if (matches(pattern, run->name) || matches(pattern, run->path)) return true;
    return matches(pattern, row->method) || strcmp(pattern, row->name) == 0;
}

/* Both sides of NAME=TEXT may have an equals sign, so the name ends at the first one where it names the row. This
 * returns the text, or NULL. */
static const char *label_in(const char *item, const lm_table_row *row) {
    for (const char *sign = item; (sign = strchr(sign, '=')); sign++)
        if (sign[1] && names_row(lm_path_of("%.*s", (int)(sign - item), item).text, row)) return sign + 1;
    return NULL;
}

static bool apply_label(lm_comparison *c, const char *item, int number) {
    bool is_used = false;
    for (lm_table_row *row = c->rows; row < c->rows + c->all_row_count; row++) {
        const char *text = label_in(item, row);
        if (!text) continue;
        free(row->label);
        row->label = lm_printable(text);
        row->label_number = number;
        is_used = true;
    }
    return is_used;
}

/* Where one label names rows of different settings, each keeps the settings that follow its method's name. */
static char *method_cell(const lm_comparison *c, const lm_table_row *row) {
    if (!row->label) return lm_format("%s", row->method);
    bool is_shared = false;
    for (const lm_table_row *other = c->rows; other < c->rows + c->row_count; other++)
        is_shared |= other->label && strcmp(other->label, row->label) == 0 && strcmp(other->method, row->method) != 0;
    const char *settings = strchr(row->method, ',');
    return lm_format("%s%s", row->label, is_shared && settings ? settings : "");
}

lm_status lm_comparison_apply_labels(lm_comparison *c, lm_error *err) {
    const char *line = c->options.label;
    for (int number = 0; line && *line; number++) {
        size_t length = strcspn(line, "\n");
        if (length > MAX_LABEL_BYTES)
            return lm_refuse(err, "--label: is longer than %d bytes; shorten it", MAX_LABEL_BYTES);
        lm_path item = lm_path_of("%.*s", (int)length, line);
        if (!apply_label(c, item.text, number))
            return lm_refuse(err,
                             "--label %s: names no method or run; write NAME=TEXT with a name from the table, as in %s",
                             item.text, lm_shell_word(lm_path_of("%s=Ours", c->rows[0].method).text).text);
        line += length + (line[length] == '\n');
    }
    for (lm_table_row *row = c->rows; row < c->rows + c->all_row_count; row++)
        row->method_cell = method_cell(c, row);
    return LM_OK;
}
