#include "evaluate/compare/by_size.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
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

/* This returns "galore" for --recipe galore_60m, and nothing for a run without a recipe. */
static lm_path recipe_family(const lm_table_row *row) {
    lm_path name = lm_path_stem(lm_text_in(json_object_get(row->first->settings, "recipe"), "name"));
    int length;
    size_in_name(name.text, &length);
    return lm_path_of("%.*s", length, name.text);
}

static bool is_same_method_and_size(const lm_table_row *a, const lm_table_row *b) {
    return a->size == b->size && strcmp(a->bare_method, b->bare_method) == 0;
}

/* A row's rank is the `index`-th of the `count` that its method has at its size. */
typedef struct {
    int index, count;
} rank_order;

static rank_order order_of_rank(const lm_comparison *c, const lm_table_row *row) {
    rank_order order = {0};
    json_t *seen = json_object();
    for (const lm_table_row *other = c->rows; other < c->rows + c->row_count; other++) {
        if (!is_same_method_and_size(row, other)) continue;
        json_object_set_new(seen, lm_path_of("%.0f", other->rank).text, json_true());
        order.index += (int)json_object_size(seen) > order.count && other->rank < row->rank;
        order.count = (int)json_object_size(seen);
    }
    json_decref(seen);
    return order;
}

/* The result grows with the ratio of two numbers, and is at most 1, which any other difference gives. */
static double value_distance(const json_t *a, const json_t *b) {
    if (a && b && lm_json_same_value(a, b)) return 0;
    double ratio = json_number_value(a) / json_number_value(b);
    return ratio > 0 && isfinite(ratio) ? 1 - fmin(ratio, 1 / ratio) : 1;
}

static double object_distance(json_t *a, json_t *b) {
    double sum = 0;
    const char *key;
    json_t *value;
    json_object_foreach(a, key, value) sum += value_distance(value, json_object_get(b, key));
    json_object_foreach(b, key, value) sum += !json_object_get(a, key);
    return sum;
}

/* With as many ranks at both sizes, the lowest goes with the lowest. Otherwise a rank goes with the same rank, or with
 * the same share of the width. */
static double rank_distance(const lm_table_row *a, const lm_table_row *b, rank_order ours, rank_order theirs) {
    if (ours.count == theirs.count) return abs(ours.index - theirs.index);
    double widths = lm_number_in(a->model, "hidden_size") / lm_number_in(b->model, "hidden_size");
    return fmin(fmin(fabs(log(a->rank / b->rank)), fabs(log(a->rank / b->rank / widths))), 10);
}

/* Every option may change with the size, so rows are matched by their likeness. The result is infinite for rows that
 * cannot share a line. */
static double row_distance(const lm_comparison *c, const rank_order *orders, int first, int second) {
    enum { OTHER_RECIPE = 1000, RANK_WEIGHT = 10 };
    const lm_table_row *a = &c->rows[first], *b = &c->rows[second];
    if (strcmp(a->bare_method, b->bare_method) != 0) return INFINITY;
    lm_path ours = recipe_family(a), theirs = recipe_family(b);
    bool have_recipes = ours.text[0] && theirs.text[0],
         share_recipe = have_recipes && strcmp(ours.text, theirs.text) == 0;
    if (lm_variant_difference(a, b) || (have_recipes && !share_recipe && !c->options.best)) return INFINITY;
    return (share_recipe || c->options.best ? 0 : OTHER_RECIPE) +
           RANK_WEIGHT * rank_distance(a, b, orders[first], orders[second]) + object_distance(a->fixed, b->fixed) +
           object_distance(a->tuned, b->tuned);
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
static void add_size(lm_size_lines *lines, const rank_order *orders, int size) {
    const lm_comparison *c = lines->comparison;
    pairing *pairs = lm_alloc((int64_t)lines->count * c->row_count, sizeof *pairs);
    int count = 0, *rows = lm_size_lines_rows(lines, size);
    for (int line = 0; line < lines->count; line++)
        for (int row = 0, last = last_row_of(lines, line); row < c->row_count; row++)
            if (c->rows[row].size == size) pairs[count++] = (pairing){line, row, row_distance(c, orders, last, row)};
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
    rank_order *orders = lm_alloc(c->row_count, sizeof *orders);
    for (int i = 0; i < c->row_count; i++)
        orders[i] = order_of_rank(c, &c->rows[i]);
    for (int size = 0; size < lines.sizes; size++)
        add_size(&lines, orders, size);
    free(orders);
    return lines;
}

void lm_size_lines_free(lm_size_lines *lines) {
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

static void add_differences(json_t *keys, json_t *ours, const json_t *theirs) {
    const char *key;
    json_t *value;
    json_object_foreach(ours, key, value) {
        if (value_distance(value, json_object_get(theirs, key)) > 0) json_object_set_new(keys, key, json_true());
    }
}

/* This adds the keys that tell a line from another one. A recipe or a rank does so in one word. */
static void tell_apart(json_t *keys, const lm_size_lines *lines, int line, int other) {
    const lm_comparison *c = lines->comparison;
    const lm_table_row *ours = &c->rows[last_row_of(lines, line)], *theirs = &c->rows[last_row_of(lines, other)];
    if (strcmp(ours->bare_method, theirs->bare_method) != 0) return;
    if (strcmp(recipe_family(ours).text, recipe_family(theirs).text) != 0) {
        json_object_set_new(keys, "recipe", json_true());
        return;
    }
    if (lm_variant_difference(ours, theirs))
        json_object_set_new(keys, lm_variant_difference(ours, theirs), json_true());
    for (int size = 0; size < lines->sizes; size++) {
        const lm_table_row *a = row_at(lines, line, size), *b = row_at(lines, other, size);
        if (!a || !b || (a->rank > 0 && a->rank != b->rank)) continue;
        bool is_fixed_alike = a->fixed_hash == b->fixed_hash;
        if (!is_fixed_alike) add_differences(keys, a->fixed, b->fixed);
        /* Under --best, the tuned values are results, and name a line only if nothing else can. */
        if (is_fixed_alike || !c->options.best) add_differences(keys, a->tuned, b->tuned);
    }
}

char *lm_size_line_label(const lm_size_lines *lines, int line) {
    const lm_table_row *row = &lines->comparison->rows[last_row_of(lines, line)];
    json_t *keys = row->rank > 0 ? json_pack("{s:b}", "rank", true) : json_object(), *unused;
    for (int other = 0; other < lines->count; other++)
        if (other != line) tell_apart(keys, lines, line, other);
    json_object_del(keys, LM_PARAMETERS_KEY); /* It follows from the others. */
    lm_path label = lm_path_of("%s", row->bare_method);
    const char *key;
    json_object_foreach(keys, key, unused) append_values(&label, lines, line, key);
    json_decref(keys);
    return lm_printable(label.text);
}
