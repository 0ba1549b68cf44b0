#include "train/step/param_groups.h"

#define PCRE2_CODE_UNIT_WIDTH 8

#include <inttypes.h>
#include <math.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/paths.h"

typedef struct lm_param_group {
    char *text;
    pcre2_code *pattern;
    pcre2_match_data *match;
    lm_group_settings settings;
} group;

static const lm_group_settings NO_SETTINGS = {NAN, NAN, -1, -1};
static const char *const switches[] = {"false", "true", NULL};

#define KEY(field, type) LM_OPTION(lm_group_settings, field, type)

static const lm_option keys[] = {
    {KEY(lr_scale, LM_OPT_REAL), .max = 1e9},
    {KEY(weight_decay, LM_OPT_REAL)},
    {KEY(frozen, LM_OPT_CHOICE), .choices = switches, .acts_as_switch = true},
    {KEY(target, LM_OPT_CHOICE), .choices = switches, .acts_as_switch = true},
    {NULL},
};

static lm_status parse_setting(lm_group_settings *settings, char *word, lm_error *err) {
    char *value = strchr(word, '=');
    if (!value) return lm_refuse(err, "'%s' is no key=value; write a pattern without spaces, and then settings", word);
    *value++ = '\0';
    const lm_option *key = keys;
    while (key->name && strcmp(key->name, word) != 0)
        key++;
    if (!key->name) return lm_refuse(err, "'%s' is no key; choose from lr_scale|weight_decay|frozen|target", word);
    if (!lm_option_is_default(key, settings)) return lm_refuse(err, "%s is set twice; keep one", word);
    return lm_option_set(key, settings, value, err) ? lm_refuse(err, "%s: %s", word, err->message) : LM_OK;
}

/* No tensor's name has a space, so the pattern is the first word. */
static lm_status parse_words(group *g, char *words, lm_error *err) {
    char *rest, *pattern = strtok_r(words, " \t", &rest), *word = pattern ? strtok_r(NULL, " \t", &rest) : NULL;
    if (!word) return lm_refuse(err, "it needs a pattern and then settings; write it like 'norm weight_decay=0'");
    for (; word; word = strtok_r(NULL, " \t", &rest))
        LM_TRY(parse_setting(&g->settings, word, err));
    int code;
    PCRE2_SIZE offset;
    g->pattern = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, 0, &code, &offset, NULL);
    if (!g->pattern) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(code, reason, sizeof reason);
        return lm_refuse(err, "%s, at offset %zu; give a regular expression", (const char *)reason, offset);
    }
    g->match = pcre2_match_data_create(1, NULL);
    return g->match ? LM_OK : lm_fail(err, "there is no memory for the pattern");
}

static lm_status refuse_group(const group *g, const char *problem, lm_error *err) {
    return lm_refuse(err, "--param_group '%.200s': %s", g->text, problem);
}

lm_status lm_param_groups_parse(lm_param_groups *groups, const char *lines, lm_error *err) {
    *groups = (lm_param_groups){lines ? lm_alloc(LM_MAX_PARAM_GROUPS, sizeof(group)) : NULL};
    while (lines && *lines) {
        size_t length = strcspn(lines, "\n");
        if (groups->count == LM_MAX_PARAM_GROUPS || length > LM_MAX_PARAM_GROUP_BYTES)
            return lm_refuse(err,
                             "--param_group: a run takes at most %d groups of %d bytes; give fewer or shorter ones",
                             LM_MAX_PARAM_GROUPS, LM_MAX_PARAM_GROUP_BYTES);
        group *g = &groups->list[groups->count++];
        *g = (group){lm_format("%.*s", (int)length, lines), .settings = NO_SETTINGS};
        char *words = lm_format("%s", g->text);
        lm_status status = parse_words(g, words, err);
        free(words);
        if (status) return refuse_group(g, err->message, err);
        lines += length + (lines[length] != '\0');
    }
    return LM_OK;
}

void lm_param_groups_free(lm_param_groups *groups) {
    for (int i = 0; i < groups->count; i++) {
        pcre2_match_data_free(groups->list[i].match);
        pcre2_code_free(groups->list[i].pattern);
        free(groups->list[i].text);
    }
    free(groups->list);
    *groups = (lm_param_groups){0};
}

/* The result is at least 0 for a match, and below PCRE2_ERROR_NOMATCH if the search has met a limit. */
static int search(const group *g, const char *name) {
    return pcre2_match(g->pattern, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, g->match, NULL);
}

lm_group_settings lm_param_groups_settings(const lm_param_groups *groups, const char *name) {
    lm_group_settings all = NO_SETTINGS;
    for (int i = 0; groups && i < groups->count; i++) {
        lm_group_settings own = groups->list[i].settings;
        if (search(&groups->list[i], name) < 0) continue;
        if (!isnan(own.lr_scale)) all.lr_scale = own.lr_scale;
        if (!isnan(own.weight_decay)) all.weight_decay = own.weight_decay;
        if (own.frozen >= 0) all.frozen = own.frozen;
        if (own.target >= 0) all.target = own.target;
    }
    return all;
}

static bool is_frozen(const void *groups, const char *name) {
    return lm_param_groups_settings(groups, name).frozen == 1;
}

lm_freezer lm_param_groups_freezer(const lm_param_groups *groups) {
    return (lm_freezer){is_frozen, groups};
}

/* The next functions serve --target_modules. As in the reference trainers, a word is a substring of the name of an
 * nn.Linear, which the head is too. */

static bool is_in_modules(const lm_parameter *p, const char *words) {
    const char *module = p->linear ? p->linear->name : p->role == LM_ROLE_HEAD ? "lm_head" : "";
    return lm_is_target_module(words, module);
}

static lm_status check_modules(const lm_model *model, const char *words, lm_error *err) {
    bool is_dense = lm_linear_is_dense(&model->config.linear);
    for (const lm_parameter *p = model->parameters.list; p < model->parameters.list + model->parameters.count; p++)
        if ((p->linear || is_dense) && is_in_modules(p, words)) return LM_OK;
    return lm_refuse(err,
                     "--target_modules: '%.200s' is in the name of no linear layer%s; give parts of names such as %s",
                     words, is_dense ? "" : " of a block", model->linears.list[0].name);
}

/* The reference trainers list "attention" beside "attn" for other families, so that word alone may match nothing. */
static lm_status choose_modules(lm_model *model, const char *words, lm_error *err) {
    lm_status status = check_modules(model, words, err);
    char *copy = lm_format("%s", words), *rest;
    for (char *word = strtok_r(copy, LM_MODULE_SEPARATORS, &rest); word && !status;
         word = strtok_r(NULL, LM_MODULE_SEPARATORS, &rest))
        if (strcmp(word, "attention") != 0) status = check_modules(model, word, err);
    free(copy);
    bool is_dense = lm_linear_is_dense(&model->config.linear);
    for (lm_parameter *p = model->parameters.list; p < model->parameters.list + model->parameters.count; p++)
        p->is_target = (p->linear ? p->is_target : is_dense && !lm_is_frozen(p)) && is_in_modules(p, words);
    return status;
}

static lm_status check_group(const lm_param_groups *groups, const group *g, const lm_parameters *parameters,
                             lm_error *err) {
    int matches = 0, frozen_by_form = 0;
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++) {
        int found = search(g, p->name);
        if (found < PCRE2_ERROR_NOMATCH) return refuse_group(g, "the search takes too long; simplify the pattern", err);
        matches += found >= 0;
        frozen_by_form += found >= 0 && lm_is_frozen(p) && !is_frozen(groups, p->name);
    }
    if (matches == 0)
        return lm_refuse(err, "--param_group '%.200s': the pattern matches no tensor; names are like %s and %s",
                         g->text, parameters->list[0].name, parameters->units[1].end[-1].name);
    if (frozen_by_form == matches && g->settings.frozen != 1)
        return refuse_group(g,
                            "--peft_model freezes all that it matches; name the factors, or keep those layers dense "
                            "with --target_modules",
                            err);
    return LM_OK;
}

lm_status lm_param_groups_apply(const lm_param_groups *groups, lm_model *model, lm_error *err) {
    lm_parameters *parameters = &model->parameters;
    if (groups->target_modules) LM_TRY(choose_modules(model, groups->target_modules, err));
    for (int i = 0; i < groups->count; i++)
        LM_TRY(check_group(groups, &groups->list[i], parameters, err));
    if (parameters->trained_values == 0)
        return lm_refuse(err, "--param_group: every tensor is frozen; leave some to be trained");
    for (lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++) {
        int target = lm_param_groups_settings(groups, p->name).target;
        if (target < 0 || lm_is_frozen(p)) continue;
        if (target && p->is_vector)
            return lm_refuse(err, "--param_group: target=true is for matrices, and %s is a vector; narrow the pattern",
                             p->name);
        p->is_target = target;
    }
    return LM_OK;
}

bool lm_param_groups_exclude(const lm_param_groups *groups, const lm_parameter *p) {
    int target = lm_param_groups_settings(groups, p->name).target;
    if (target >= 0) return !target;
    return groups && groups->target_modules && p->linear && !is_in_modules(p, groups->target_modules);
}

/* The remaining functions show the groups. */

/* The entry is that of the group, or with none that of `target_modules`. */
static json_t *entry_json(const group *g, const char *target_modules, const lm_parameters *parameters) {
    json_t *tensors = json_array();
    json_int_t values = 0, trained = 0;
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++) {
        if (g ? search(g, p->name) < 0 : !is_in_modules(p, target_modules)) continue;
        json_int_t rows = p->region.rows, cols = p->region.cols;
        json_t *shape = p->is_vector ? json_pack("[I]", cols) : json_pack("[I, I]", rows, cols);
        json_array_append_new(tensors, json_pack("{s:s, s:o, s:b, s:b}", "name", p->name, "shape", shape, "frozen",
                                                 lm_is_frozen(p), "target", p->is_target));
        values += rows * cols;
        trained += lm_is_frozen(p) ? 0 : rows * cols;
    }
    return json_pack("{s:s, s:o, s:I, s:I, s:o}", "option", g ? "param_group" : "target_modules", "value",
                     lm_json_string(g ? g->text : target_modules), "parameters", values, "trainable_parameters",
                     trained, "tensors", tensors);
}

json_t *lm_param_groups_json(const lm_param_groups *groups, const lm_model *model) {
    json_t *list = json_array();
    if (groups->target_modules)
        json_array_append_new(list, entry_json(NULL, groups->target_modules, &model->parameters));
    for (int i = 0; i < groups->count; i++)
        json_array_append_new(list, entry_json(&groups->list[i], NULL, &model->parameters));
    return list;
}

/* With `any_block`, the block's number in the name becomes a star. The caller frees the text. */
static char *tensor_text(const json_t *tensor, bool any_block) {
    const char *name = json_string_value(json_object_get(tensor, "name"));
    size_t before = strcspn(name, "0123456789"), digits = any_block ? strspn(name + before, "0123456789") : 0;
    char *shape = lm_json_text(json_object_get(tensor, "shape"), 0);
    char *text = lm_format("%.*s%s%s %s%s", (int)before, name, digits ? "*" : "", name + before + digits, shape,
                           lm_json_is_on(tensor, "frozen")   ? ", frozen"
                           : lm_json_is_on(tensor, "target") ? ", target"
                                                             : "");
    free(shape);
    return text;
}

static void describe_tensors(const json_t *tensors, void (*print)(const char *line)) {
    json_t *kinds = json_object(), *tensor, *alike;
    const char *kind;
    size_t index;
    json_array_foreach(tensors, index, tensor) {
        char *key = tensor_text(tensor, true);
        if (!json_object_get(kinds, key)) json_object_set_new(kinds, key, json_array());
        json_array_append(json_object_get(kinds, key), tensor);
        free(key);
    }
    json_object_foreach(kinds, kind, alike) {
        char *first = tensor_text(json_array_get(alike, 0), false);
        size_t count = json_array_size(alike);
        print((count > 1 ? lm_path_of("  %zu x %s", count, kind) : lm_path_of("  %s", first)).text);
        free(first);
    }
    json_decref(kinds);
}

void lm_param_groups_describe(const json_t *list, void (*print)(const char *line)) {
    json_t *entry;
    size_t index;
    json_array_foreach(list, index, entry) {
        const json_t *tensors = json_object_get(entry, "tensors");
        size_t count = json_array_size(tensors);
        print(lm_path_of("--%s '%s': %zu tensor%s, %" PRId64 " parameters, %" PRId64 " trained",
                         json_string_value(json_object_get(entry, "option")),
                         json_string_value(json_object_get(entry, "value")), count, count == 1 ? "" : "s",
                         (int64_t)json_integer_value(json_object_get(entry, "parameters")),
                         (int64_t)json_integer_value(json_object_get(entry, "trainable_parameters")))
                  .text);
        describe_tensors(tensors, print);
    }
}
