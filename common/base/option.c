#include "common/base/option.h"

#include <assert.h>
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/memory.h"

void lm_option_clear(const lm_option *option, void *values) {
    if (option->type == LM_OPT_IGNORED) return;
    void *field = (char *)values + option->offset;
    switch (option->type) {
    case LM_OPT_SWITCH: *(bool *)field = false; break;
    case LM_OPT_COUNT:
    case LM_OPT_BYTES: *(int64_t *)field = LM_UNSET; break;
    case LM_OPT_REAL: *(double *)field = NAN; break;
    case LM_OPT_TEXT: *(const char **)field = NULL; break;
    default: *(int *)field = -1; break;
    }
}

bool lm_parse_switch(const char *text, bool *out) {
    *out = strcasecmp(text, "true") == 0 || strcmp(text, "1") == 0;
    return *out || strcasecmp(text, "false") == 0 || strcmp(text, "0") == 0;
}

/* Digits may be grouped as in Python, 10_000. */
static bool parse_count(const char *text, int64_t *out) {
    char digits[64];
    size_t length = 0;
    for (const char *c = text; *c; c++) {
        if (length + 1 == sizeof digits) return false;
        if (*c != '_' || c == text || !isdigit((unsigned char)c[-1])) digits[length++] = *c;
    }
    digits[length] = '\0';
    if (strpbrk(digits, "xX")) return false;

    char *end;
    long double value = strtold(digits, &end); /* A long double holds every int64 exactly. */
    if (end == digits) return false;
    const char *units = "KMB", *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) value *= powl(1000, (long double)(unit - units + 1));
    if (end[unit ? 1 : 0] != '\0' || !(fabsl(value) < 0x1p63L) || fabsl(value - roundl(value)) > 1e-6L) return false;
    *out = (int64_t)roundl(value);
    return true;
}

static bool parse_real(const char *text, double *out) {
    char *end;
    *out = strtod(text, &end);
    return end != text && *end == '\0' && isfinite(*out);
}

/* 24G, 24GB and 24 GiB are one size, as on a card's label and in SLURM. */
static lm_status set_bytes(const lm_option *option, int64_t *field, const char *text, lm_error *err) {
    static const char units[] = "KMGT";
    char *end;
    double value = strtod(text, &end);
    bool has_number = end != text && !strpbrk(text, "xX");
    end += strspn(end, " ");
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) value = ldexp(value, 10 * (int)(unit - units + 1)), end++;
    if (unit && toupper((unsigned char)*end) == 'I') end++;
    if (toupper((unsigned char)*end) == 'B') end++;
    bool is_off = value == 0 && option->may_be_zero;
    if (!has_number || end[strspn(end, " \r\n")] || !(is_off || (value > 0 && value < 0x1p60)))
        return lm_refuse(err, "'%s' is not a size; write it like 24G, 23028MiB or 1.5T", text);
    if (value < 0x1p20 && !is_off)
        return lm_refuse(err, "'%s' is less than 1 MiB; give a unit, as in 24G or 23028M", text);
    *field = (int64_t)value;
    return LM_OK;
}

static lm_status check_range(const lm_option *option, double value, const char *text, lm_error *err) {
    if (value < option->min) return lm_refuse(err, "%s is too small; give at least %.15g", text, option->min);
    if (option->max != 0 && value > option->max)
        return lm_refuse(err, "%s is too large; give at most %.15g", text, option->max);
    return LM_OK;
}

char *lm_option_choices_text(const lm_option *option) {
    char *text = lm_format("%s", option->choices[0]);
    for (const char *const *choice = option->choices + 1; *choice; choice++) {
        char *longer = lm_format("%s|%s", text, *choice);
        free(text);
        text = longer;
    }
    return text;
}

void lm_describe_bad_choice(const char *text, const char *const *choices, lm_error *err) {
    char *list = lm_option_choices_text(&(lm_option){.choices = choices});
    lm_error_set(err, "'%s' is not available; choose from %s", text, list);
    free(list);
}

static lm_status set_choice(const lm_option *option, int *field, const char *text, lm_error *err) {
    bool on, is_switch = lm_parse_switch(text, &on) && option->acts_as_switch;
    for (int i = 0; option->choices[i]; i++)
        if (is_switch ? !on || !option->choices[i + 1] : strcasecmp(option->choices[i], text) == 0) {
            *field = i;
            return LM_OK;
        }
    lm_describe_bad_choice(text, option->choices, err);
    return LM_BAD_INPUT;
}

lm_status lm_option_set(const lm_option *option, void *values, const char *text, lm_error *err) {
    bool on;
    if (option->is_refused && !(lm_parse_switch(text, &on) && !on)) return lm_refuse(err, "%s", option->help);
    if (option->type == LM_OPT_IGNORED) return LM_OK;
    void *field = (char *)values + option->offset;
    switch (option->type) {
    case LM_OPT_SWITCH:
        return lm_parse_switch(text, field) ? LM_OK : lm_refuse(err, "'%s' is not a switch; give true or false", text);
    case LM_OPT_BYTES: return set_bytes(option, field, text, err);
    case LM_OPT_COUNT:
        if (option->takes_auto && strcasecmp(text, "auto") == 0) {
            *(int64_t *)field = LM_AUTO;
            return LM_OK;
        }
        if (!parse_count(text, field))
            return lm_refuse(err, "'%s' is not a whole number; write it like 512, 10K or 1.5B%s", text,
                             option->takes_auto ? ", or give auto" : "");
        return check_range(option, (double)*(int64_t *)field, text, err);
    case LM_OPT_REAL:
        if (!parse_real(text, field)) return lm_refuse(err, "'%s' is not a number; write it like 0.1 or 3e-4", text);
        return check_range(option, *(double *)field, text, err);
    case LM_OPT_TEXT:
        if (!*text && !option->may_be_empty)
            return lm_refuse(err, "the value is empty; check the shell variable behind it");
        *(const char **)field = text;
        return LM_OK;
    default: return set_choice(option, field, text, err);
    }
}

static json_t *text_json(const lm_option *option, const char *text) {
    if (!text) return json_null();
    if (!option->is_repeatable) return lm_json_string(text);
    json_t *items = json_array();
    char *lines = lm_format("%s", text), *rest;
    for (char *line = strtok_r(lines, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        json_array_append_new(items, lm_json_string(line));
    free(lines);
    return items;
}

json_t *lm_option_json(const lm_option *option, const void *values) {
    if (option->type == LM_OPT_IGNORED) return json_null();
    const void *field = (const char *)values + option->offset;
    switch (option->type) {
    case LM_OPT_SWITCH: return json_boolean(*(const bool *)field);
    case LM_OPT_COUNT:
    case LM_OPT_BYTES:
        if (*(const int64_t *)field == LM_AUTO) return json_string("auto");
        return *(const int64_t *)field == LM_UNSET ? json_null() : json_integer(*(const int64_t *)field);
    case LM_OPT_REAL: return isnan(*(const double *)field) ? json_null() : json_real(*(const double *)field);
    case LM_OPT_TEXT: return text_json(option, *(const char *const *)field);
    default: return *(const int *)field < 0 ? json_null() : json_string(option->choices[*(const int *)field]);
    }
}

void lm_option_reset(const lm_option *option, void *values) {
    lm_error unused;
    lm_option_clear(option, values);
    lm_status status = option->fallback ? lm_option_set(option, values, option->fallback, &unused) : LM_OK;
    assert(status == LM_OK);
}

json_t *lm_option_default_json(const lm_option *option) {
    lm_option alone = *option;
    max_align_t field;
    alone.offset = 0;
    lm_option_reset(&alone, &field);
    return lm_option_json(&alone, &field);
}

bool lm_option_is_default(const lm_option *option, const void *values) {
    json_t *fallback = lm_option_default_json(option), *present = lm_option_json(option, values);
    bool same = json_equal(fallback, present);
    json_decref(fallback);
    json_decref(present);
    return same;
}

void lm_options_log_unused(const lm_option *table, const void *values, const lm_option_use *uses, const char *chooser,
                           const char *choice) {
    for (const lm_option_use *use = uses; use->name; use++)
        for (const lm_option *option = table; option->name && !use->is_used; option++)
            if (strcmp(option->name, use->name) == 0 && !lm_option_is_default(option, values))
                lm_log("--%s has no effect under --%s %s", option->name, chooser, choice);
}
