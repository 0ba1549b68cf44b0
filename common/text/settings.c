#include "common/text/settings.h"

#include "common/text/unicode/utf8.h"

const char *lm_component_type(const json_t *json) {
    const char *type = json_string_value(json_object_get(json, "type"));
    if (type) return type;
    if (json_is_array(json_object_get(json, "vocab"))) return "Unigram";
    if (json_object_get(json, "merges")) return "BPE";
    if (json_object_get(json, "max_input_chars_per_word")) return "WordPiece";
    return json_object_get(json, "vocab") ? "WordLevel" : "(no type)";
}

lm_status lm_list_components(lm_component_list *steps, json_t *section, const char *member, lm_error *err) {
    *steps = (lm_component_list){{section}, section && !json_is_null(section)};
    for (int at = 0; at < steps->count;) {
        if (!lm_component_is(steps->items[at], "Sequence")) {
            at++;
            continue;
        }
        json_t *inner = json_object_get(steps->items[at], member);
        if (!json_is_array(inner)) return lm_refuse(err, "the Sequence " LM_DAMAGED);
        if (json_array_size(inner) > (size_t)(LM_MAX_STEPS + 1 - steps->count))
            return lm_refuse(err, "a Sequence of more than %d steps " LM_UNSUPPORTED, LM_MAX_STEPS);
        int count = (int)json_array_size(inner);
        memmove(&steps->items[at + count], &steps->items[at + 1], (size_t)(steps->count - at - 1) * sizeof(json_t *));
        for (int i = 0; i < count; i++)
            steps->items[at + i] = json_array_get(inner, (size_t)i);
        steps->count += count - 1;
    }
    return LM_OK;
}

static lm_status damaged(const json_t *json, const char *name, lm_error *err) {
    return lm_refuse(err, "%s's %s " LM_DAMAGED, lm_component_type(json), name);
}

lm_status lm_read_text_setting(lm_setting *out, const json_t *json, const char *name, lm_error *err) {
    if (!json_is_string(json_object_get(json, name))) return damaged(json, name, err);
    lm_span text = lm_json_span(json_object_get(json, name));
    if (text.bytes > LM_MAX_SETTING_BYTES)
        return lm_refuse(err, "%s with a %s of more than %d bytes " LM_UNSUPPORTED, lm_component_type(json), name,
                         LM_MAX_SETTING_BYTES);
    *out = (lm_setting){.bytes = (int)text.bytes};
    memcpy(out->data, text.data, (size_t)text.bytes);
    return LM_OK;
}

lm_status lm_read_character_setting(lm_setting *out, const json_t *json, const char *name, lm_error *err) {
    LM_TRY(lm_read_text_setting(out, json, name, err));
    return out->bytes == lm_utf8_length(out->data[0]) ? LM_OK : damaged(json, name, err);
}

lm_status lm_read_choice_setting(int *out, const json_t *json, const char *name, const char *const *choices,
                                 lm_error *err) {
    json_t *value = json_object_get(json, name);
    for (*out = 0; choices[*out]; ++*out)
        if (!value || lm_spans_equal(lm_json_span(value), lm_span_of(choices[*out]))) return LM_OK;
    return lm_refuse(err, "%s '%s' " LM_UNSUPPORTED, name, lm_json_span(value).data);
}

lm_status lm_read_pattern_setting(lm_pattern **out, const json_t *json, lm_error *err) {
    json_t *pattern = json_object_get(json, "pattern"), *regex = json_object_get(pattern, "Regex");
    json_t *source = regex ? regex : json_object_get(pattern, "String");
    if (!json_is_string(source)) return damaged(json, "pattern", err);
    if (!lm_pattern_compile(out, lm_json_span(source), regex != NULL, err)) return LM_OK;
    return lm_refuse(err, "%s's pattern: %s " LM_UNSUPPORTED, lm_component_type(json), err->message);
}

lm_status lm_read_metaspace(lm_metaspace_settings *out, const json_t *json, lm_error *err) {
    static const char *const schemes[] = {"always", "first", "never", NULL};
    int scheme;
    LM_TRY(lm_read_character_setting(&out->mark, json, "replacement", err));
    LM_TRY(lm_read_choice_setting(&scheme, json, "prepend_scheme", schemes, err));
    bool never = json_is_false(json_object_get(json, "add_prefix_space")); /* This is the old spelling. */
    out->scheme = never ? LM_PREPEND_NEVER : scheme;
    out->splits = !json_is_false(json_object_get(json, "split"));
    return LM_OK;
}
