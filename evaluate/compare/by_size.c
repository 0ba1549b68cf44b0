#include "evaluate/compare/by_size.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/formats/file_hash.h"
#include "evaluate/compare/methods.h"
#include "evaluate/compare/setting.h"

/* This returns "60M" for llama_60m or galore_60m, and *length is that of the name before it. The result is empty if the
 * name does not end in a size. */
static lm_path size_in_name(const char *name, int *length) {
    const char *mark = strrchr(name, '_');
    int digits = mark ? (int)strspn(mark + 1, "0123456789") : 0;
    bool has_size = digits > 0 && (strcmp(mark + 1 + digits, "m") == 0 || strcmp(mark + 1 + digits, "b") == 0);
    *length = has_size ? (int)(mark - name) : (int)strlen(name);
    return has_size ? lm_path_of("%.*s%c", digits, mark + 1, toupper(mark[1 + digits])) : (lm_path){""};
}

static lm_path config_name(const lm_record *run) {
    lm_path name = lm_path_name(lm_text_in(run->options, "model_config"));
    if (lm_ends_with(name.text, ".json")) name.text[strlen(name.text) - strlen(".json")] = '\0';
    return lm_has_size_flags(run->options) ? (lm_path){""} : name;
}

/* A run of the first release that has no checkpoint, as after a divergence, does not tell its model. */
static json_t *model_of(const lm_comparison *c, const lm_record *run) {
    if (run->model || !lm_text_in(run->options, "model_config")[0]) return run->model;
    for (const lm_record *other = c->runs; other < c->runs + c->run_count; other++)
        if (other->model && lm_same_model_flags(other->options, run->options)) return other->model;
    return NULL;
}

/* A run's own count depends on its layers. This one is the dense model's, without biases. */
static double dense_parameters(const json_t *model) {
    double width = lm_number_in(model, "hidden_size"), heads = lm_number_in(model, "num_attention_heads");
    double head_dim = lm_number_in(model, "head_dim"),
           kv_heads = fmin(lm_number_in(model, "num_key_value_heads"), heads);
    double attention = 2 * (heads + kv_heads) * (isnan(head_dim) ? width / heads : head_dim);
    double per_layer = attention + 3 * lm_number_in(model, "intermediate_size") + 2;
    double embeddings =
        (json_is_true(json_object_get(model, "tie_word_embeddings")) ? 1 : 2) * lm_number_in(model, "vocab_size");
    return width * (embeddings + lm_number_in(model, "num_hidden_layers") * per_layer + 1);
}

typedef struct {
    char *shape, *name;
    double parameters;
    int found_as; /* This is the size's index before the sizes are sorted. */
} model_size;

/* Other differences between models, such as their heads or their norms, make rows and not columns. */
static model_size size_of(const lm_record *run, const json_t *model) {
    int unused;
    lm_path config = config_name(run), name = size_in_name(config.text, &unused);
    double parameters = model ? dense_parameters(model) : run->parameters;
    if (!name.text[0])
        name = (model || !config.text[0]) && parameters > 0 ? lm_path_of("%s", lm_count_text(parameters).text) : config;
    char *shape = model ? lm_format("%.0f layers of %.0f and %.0f, vocabulary %.0f",
                                    lm_number_in(model, "num_hidden_layers"), lm_number_in(model, "hidden_size"),
                                    lm_number_in(model, "intermediate_size"), lm_number_in(model, "vocab_size"))
                        : lm_format("%s", config.text[0] ? lm_text_in(run->options, "model_config") : name.text);
    return (model_size){shape, lm_printable(name.text[0] ? name.text : "unknown"), fmin(parameters, INFINITY)};
}

static int by_parameters(const void *first, const void *second) {
    const model_size *a = first, *b = second;
    return a->parameters != b->parameters ? (a->parameters > b->parameters ? 1 : -1) : strcmp(a->shape, b->shape);
}

void lm_comparison_find_sizes(lm_comparison *c) {
    model_size *sizes = lm_alloc(c->row_count, sizeof *sizes);
    int count = 0;
    for (lm_table_row *row = c->rows; row < c->rows + c->row_count; row++) {
        row->model = model_of(c, row->first);
        model_size own = size_of(row->first, row->model);
        while (row->size < count && strcmp(sizes[row->size].shape, own.shape) != 0)
            row->size++;
        own.found_as = row->size;
        if (row->size == count)
            sizes[count++] = own;
        else
            free(own.shape), free(own.name);
    }
    qsort(sizes, (size_t)count, sizeof *sizes, by_parameters);
    int *sorted_as = lm_alloc(count, sizeof *sorted_as);
    c->sizes = json_array();
    for (int i = 0; i < count; i++) {
        int namesakes = 0;
        for (int j = 0; j < count; j++)
            namesakes += strcmp(sizes[i].name, sizes[j].name) == 0;
        char *name = lm_printable(lm_path_of(namesakes > 1 ? "%s (%s)" : "%s", sizes[i].name, sizes[i].shape).text);
        json_array_append_new(c->sizes, json_string(name));
        free(name);
        sorted_as[sizes[i].found_as] = i;
    }
    for (int i = 0; i < c->row_count; i++)
        c->rows[i].size = sorted_as[c->rows[i].size];
    for (int i = 0; i < count; i++)
        free(sizes[i].shape), free(sizes[i].name);
    free(sorted_as);
    free(sizes);
}

/* Matching and labelling look at pairs of rows, so what they need of each row is worked out once, as numbers. */

typedef struct {
    uint64_t hash; /* This is 0 if the row lacks the key. */
    double number;
} setting_value;

typedef struct lm_row_traits {
    /* These are hashes of the row's bare method, its recipe's family and its study's method. 0 stands for none. */
    uint64_t method, recipe, study_method;
    int variant;                /* This is the first row from which no lm_variant_difference parts it. */
    int rank_index, rank_count; /* Its method has so many ranks at its size, of which this is one. */
    double width;
    setting_value *values; /* There is one for each of the lines' `keys`. */
} lm_row_traits;

/* This returns "galore" for galore_60m. */
static lm_path family_of(const char *name) {
    int length;
    size_in_name(name, &length);
    return lm_path_of("%.*s", length, name);
}

/* The result is empty for a run without a recipe. */
static lm_path recipe_family(const lm_table_row *row) {
    return family_of(lm_path_stem(lm_text_in(json_object_get(row->first->settings, "recipe"), "name")).text);
}

static uint64_t text_hash(const char *text) {
    json_t *value = lm_json_string(text);
    uint64_t hash = text[0] ? lm_json_checksum(value) : 0;
    json_decref(value);
    return hash;
}

static void add_differences(json_t *keys, json_t *ours, const json_t *theirs, bool is_fixed) {
    const char *key;
    json_t *value;
    json_object_foreach(ours, key, value) {
        const json_t *other = json_object_get(theirs, key);
        if (!other || !lm_json_same_value(value, other)) json_object_set_new(keys, key, json_boolean(is_fixed));
    }
}

/* Most options are the same in all rows, and play no part. */
static void find_keys(lm_size_lines *lines) {
    const lm_comparison *c = lines->comparison;
    lines->differing = json_object();
    for (const lm_table_row *row = c->rows; row < c->rows + c->row_count; row++) {
        add_differences(lines->differing, row->fixed, c->rows->fixed, true);
        add_differences(lines->differing, c->rows->fixed, row->fixed, true);
        add_differences(lines->differing, row->tuned, c->rows->tuned, false);
        add_differences(lines->differing, c->rows->tuned, row->tuned, false);
    }
    lines->keys = lm_alloc((int64_t)json_object_size(lines->differing), sizeof *lines->keys);
    const char *key;
    json_t *is_fixed;
    json_object_foreach(lines->differing, key, is_fixed) {
        lines->keys[lines->key_count++] = (lm_size_key){key, json_is_true(is_fixed)};
    }
}

static lm_row_traits traits_of(const lm_size_lines *lines, int index) {
    const lm_table_row *rows = lines->comparison->rows, *row = &rows[index];
    lm_row_traits t = {text_hash(row->bare_method), text_hash(recipe_family(row).text),
                       text_hash(family_of(row->study_method).text), .width = lm_number_in(row->model, "hidden_size"),
                       .values = lm_alloc(lines->key_count, sizeof *t.values)};
    while (t.variant < index &&
           (lines->traits[t.variant].variant != t.variant || lm_variant_difference(row, &rows[t.variant])))
        t.variant++;
    for (int i = 0; i < lines->key_count; i++) {
        json_t *value = lm_row_setting(row, lines->keys[i].name);
        if (value) t.values[i] = (setting_value){lm_json_checksum(value), json_number_value(value)};
    }
    return t;
}

static bool are_peers(const lm_size_lines *lines, int a, int b) {
    const lm_table_row *rows = lines->comparison->rows;
    return rows[a].size == rows[b].size && lines->traits[a].method == lines->traits[b].method;
}

/* The first row of each method, size and rank counts that rank for its peers. */
static void order_ranks(lm_size_lines *lines) {
    const lm_comparison *c = lines->comparison;
    for (int i = 0; i < c->row_count; i++) {
        int first = 0;
        while (!are_peers(lines, i, first) || fmax(c->rows[first].rank, 0) != fmax(c->rows[i].rank, 0))
            first++;
        for (int peer = 0; first == i && peer < c->row_count; peer++) {
            if (!are_peers(lines, i, peer)) continue;
            lines->traits[peer].rank_count++;
            lines->traits[peer].rank_index += c->rows[i].rank < c->rows[peer].rank;
        }
    }
}

/* The result grows with the ratio of two numbers, and is at most 1, which any other difference gives. */
static double value_distance(setting_value a, setting_value b) {
    if (a.hash == b.hash) return 0;
    double ratio = a.number / b.number;
    return ratio > 0 && isfinite(ratio) ? 1 - fmin(ratio, 1 / ratio) : 1;
}

/* With as many ranks at both sizes, the lowest goes with the lowest. Otherwise a rank goes with the same rank, or with
 * the same share of the width. */
static double rank_distance(const lm_row_traits *a, const lm_row_traits *b, double ratio) {
    if (a->rank_count == b->rank_count) return abs(a->rank_index - b->rank_index);
    return fmin(fmin(fabs(log(ratio)), fabs(log(ratio * b->width / a->width))), 10);
}

/* Every option may change with the size, so rows are matched by their likeness. The result is infinite for rows that
 * cannot share a line. */
static double row_distance(const lm_size_lines *lines, int first, int second) {
    enum { OTHER_NAME = 1000, RANK_WEIGHT = 10 };
    const lm_comparison *c = lines->comparison;
    const lm_row_traits *a = &lines->traits[first], *b = &lines->traits[second];
    bool have_recipes = a->recipe && b->recipe, share_recipe = have_recipes && a->recipe == b->recipe;
    if (a->method != b->method || a->variant != b->variant || (have_recipes && !share_recipe && !c->options.best))
        return INFINITY;
    double distance = (share_recipe || c->options.best ? 0 : OTHER_NAME) +
                      (a->study_method == b->study_method ? 0 : OTHER_NAME) +
                      RANK_WEIGHT * rank_distance(a, b, c->rows[first].rank / c->rows[second].rank);
    for (int i = 0; i < lines->key_count; i++)
        distance += value_distance(a->values[i], b->values[i]);
    return distance;
}

int *lm_size_lines_rows(const lm_size_lines *lines, int size) {
    return lines->rows + (int64_t)size * lines->comparison->row_count;
}

/* This returns the line's row of the largest size that it has so far. */
static int last_row_of(const lm_size_lines *lines, int line) {
    int size = lines->sizes - 1;
    while (lm_size_lines_rows(lines, size)[line] < 0)
        size--;
    return lm_size_lines_rows(lines, size)[line];
}

typedef struct {
    int line, row;
    double distance;
} pairing;

static int by_distance(const void *first, const void *second) {
    const pairing *a = first, *b = second;
    if (a->distance != b->distance) return a->distance > b->distance ? 1 : -1;
    return a->line != b->line ? a->line - b->line : a->row - b->row;
}

/* The closest pairs of a line and a row are joined first, and each row that is left over begins a line. */
static void add_size(lm_size_lines *lines, int size) {
    const lm_comparison *c = lines->comparison;
    pairing *pairs = lm_alloc((int64_t)lines->count * c->row_count, sizeof *pairs);
    int count = 0, *rows = lm_size_lines_rows(lines, size);
    for (int line = 0; line < lines->count; line++)
        for (int row = 0, last = last_row_of(lines, line); row < c->row_count; row++)
            if (c->rows[row].size == size) pairs[count++] = (pairing){line, row, row_distance(lines, last, row)};
    qsort(pairs, (size_t)count, sizeof *pairs, by_distance);
    bool *has_line = lm_alloc(c->row_count, sizeof *has_line);
    for (const pairing *pair = pairs; pair < pairs + count && isfinite(pair->distance); pair++) {
        if (rows[pair->line] >= 0 || has_line[pair->row]) continue;
        rows[pair->line] = pair->row;
        has_line[pair->row] = true;
    }
    for (int row = 0; row < c->row_count; row++)
        if (c->rows[row].size == size && !has_line[row]) rows[lines->count++] = row;
    free(has_line);
    free(pairs);
}

lm_size_lines lm_size_lines_match(const lm_comparison *c) {
    lm_size_lines lines = {c, .sizes = (int)json_array_size(c->sizes)};
    int64_t cells = (int64_t)lines.sizes * c->row_count;
    lines.rows = memset(lm_alloc(cells, sizeof(int)), -1, (size_t)cells * sizeof(int));
    find_keys(&lines);
    lines.traits = lm_alloc(c->row_count, sizeof *lines.traits);
    for (int i = 0; i < c->row_count; i++)
        lines.traits[i] = traits_of(&lines, i);
    order_ranks(&lines);
    for (int size = 0; size < lines.sizes; size++)
        add_size(&lines, size);
    return lines;
}

void lm_size_lines_free(lm_size_lines *lines) {
    for (int i = 0; i < lines->comparison->row_count; i++)
        free(lines->traits[i].values);
    free(lines->traits);
    free(lines->keys);
    json_decref(lines->differing);
    free(lines->rows);
}

static const lm_table_row *row_at(const lm_size_lines *lines, int line, int size) {
    int row = lm_size_lines_rows(lines, size)[line];
    return row < 0 ? NULL : &lines->comparison->rows[row];
}

static lm_path value_text(const lm_table_row *row, const char *key) {
    if (strcmp(key, "recipe") == 0) return recipe_family(row);
    if (strcmp(key, "rank") == 0 && row->rank > 0) return lm_path_of("%.0f", row->rank);
    return lm_setting_text(lm_row_setting(row, key));
}

/* Values that change with the size are listed in the columns' order, as in "rank 128/256". */
static void append_values(lm_path *label, const lm_size_lines *lines, int line, const char *key) {
    lm_path last = value_text(&lines->comparison->rows[last_row_of(lines, line)], key), list = {""};
    bool changes = false;
    for (int size = 0; size < lines->sizes; size++) {
        const lm_table_row *row = row_at(lines, line, size);
        lm_path value = row ? value_text(row, key) : (lm_path){""};
        changes |= row && strcmp(value.text, last.text) != 0;
        list = lm_path_of("%s/%s", list.text, value.text[0] ? value.text : "-");
    }
    if (changes || last.text[0])
        *label = lm_path_of("%s, %s %s", label->text, key, changes ? list.text + 1 : last.text);
}

/* This marks the keys in which two lines differ at one size, unless their ranks tell them apart there. */
static void mark_differences(bool *is_named, const lm_size_lines *lines, int line, int other) {
    const lm_comparison *c = lines->comparison;
    for (int size = 0; size < lines->sizes; size++) {
        const lm_table_row *a = row_at(lines, line, size), *b = row_at(lines, other, size);
        if (!a || !b || (a->rank > 0 && a->rank != b->rank)) continue;
        const setting_value *ours = lines->traits[a - c->rows].values, *theirs = lines->traits[b - c->rows].values;
        /* Under --best, the tuned values are results, and name a line only if nothing else can. */
        bool names_tuned = a->fixed_hash == b->fixed_hash || !c->options.best;
        for (int i = 0; i < lines->key_count; i++)
            is_named[i] |= ours[i].hash && ours[i].hash != theirs[i].hash && (lines->keys[i].is_fixed || names_tuned);
    }
}

/* A label names what tells its line from the others. A recipe or a rank does so in one word. */
char *lm_size_line_label(const lm_size_lines *lines, int line) {
    const lm_table_row *rows = lines->comparison->rows, *row = &rows[last_row_of(lines, line)];
    const lm_row_traits *ours = &lines->traits[row - rows];
    json_t *keys = row->rank > 0 ? json_pack("{s:b}", "rank", true) : json_object(), *unused;
    bool *is_named = lm_alloc(lines->key_count, sizeof *is_named), names_recipe = false, shares_label = false;
    bool *saw_variant = lm_alloc(lines->comparison->row_count, sizeof *saw_variant);
    saw_variant[ours->variant] = true;
    for (int other = 0; other < lines->count; other++) {
        const lm_row_traits *theirs = &lines->traits[last_row_of(lines, other)];
        const char *their_label = rows[last_row_of(lines, other)].label;
        shares_label |= other != line && row->label && their_label && strcmp(row->label, their_label) == 0;
        if (other == line || ours->method != theirs->method) continue;
        names_recipe |= ours->recipe != theirs->recipe;
        if (ours->recipe != theirs->recipe) continue;
        if (!saw_variant[theirs->variant])
            json_object_set_new(keys, lm_variant_difference(row, &rows[theirs->variant]), json_true());
        saw_variant[theirs->variant] = true;
        mark_differences(is_named, lines, line, other);
    }
    if (names_recipe) json_object_set_new(keys, "recipe", json_true());
    for (int i = 0; i < lines->key_count; i++)
        if (is_named[i]) json_object_set_new(keys, lines->keys[i].name, json_true());
    json_object_del(keys, LM_PARAMETERS_KEY); /* It follows from the others. */
    lm_path label = lm_path_of("%s", row->label ? row->label : row->bare_method);
    if (row->label && !shares_label) json_object_clear(keys);
    const char *key;
    json_object_foreach(keys, key, unused) append_values(&label, lines, line, key);
    json_decref(keys);
    free(saw_variant);
    free(is_named);
    return lm_printable(label.text);
}
