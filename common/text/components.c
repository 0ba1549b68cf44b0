#include "common/text/components.h"

#include <stdlib.h>

static const lm_text_model_kind *const MODELS[] = {&lm_unigram, &lm_bpe};
static const lm_normalizer_kind *const NORMALIZERS[] = {&lm_precompiled, &lm_nfc,       &lm_nfd,           &lm_nfkc,
                                                        &lm_nfkd,        &lm_lowercase, &lm_strip_accents, &lm_nmt,
                                                        &lm_prepend,     &lm_strip,     &lm_replace};
static const lm_pre_tokenizer_kind *const PRE_TOKENIZERS[] = {
    &lm_whitespace_split, &lm_metaspace,   &lm_byte_level, &lm_split,
    &lm_digits,           &lm_punctuation, &lm_whitespace, &lm_delimiter_split};

static lm_status unsupported(const json_t *json, lm_error *err) {
    return lm_refuse(err, "%s " LM_UNSUPPORTED, lm_component_type(json));
}

static lm_status load_state(void **state, const lm_component_kind *kind, json_t *json, lm_error *err) {
    return kind->load ? kind->load(state, json, err) : LM_OK;
}

static lm_status load_model(lm_components *parts, json_t *json, int64_t vocab_size, lm_error *err) {
    for (int i = 0; i < LM_COUNT_OF(MODELS); i++) {
        if (!lm_component_is(json, MODELS[i]->type)) continue;
        LM_TRY(lm_vocabulary_load(&parts->vocabulary, json_object_get(json, "vocab"), vocab_size, err));
        parts->model = MODELS[i];
        return parts->model->load(&parts->model_state, json, &parts->vocabulary, err);
    }
    return unsupported(json, err);
}

static lm_status add_normalizer(lm_components *parts, json_t *json, lm_error *err) {
    for (int i = 0; i < LM_COUNT_OF(NORMALIZERS); i++) {
        if (!lm_component_is(json, NORMALIZERS[i]->kind.type)) continue;
        int step = parts->normalizer_count++;
        parts->normalizers[step].is = NORMALIZERS[i];
        return load_state(&parts->normalizers[step].state, &NORMALIZERS[i]->kind, json, err);
    }
    return unsupported(json, err);
}

static void **append_pre_tokenizer(lm_components *parts, const lm_pre_tokenizer_kind *kind) {
    parts->pre_tokenizers[parts->pre_tokenizer_count].is = kind;
    return &parts->pre_tokenizers[parts->pre_tokenizer_count++].state;
}

static bool has_pre_tokenizer(const lm_components *parts, const lm_pre_tokenizer_kind *kind) {
    for (int i = 0; i < parts->pre_tokenizer_count; i++)
        if (parts->pre_tokenizers[i].is == kind) return true;
    return false;
}

/* After a step that alters the text and one that cuts it, the library may take several pieces for the first. */
static bool knows_the_first_piece(const lm_components *parts) {
    bool altered = parts->normalizer_count > 0 || has_pre_tokenizer(parts, &lm_metaspace) ||
                   has_pre_tokenizer(parts, &lm_byte_level);
    return parts->pre_tokenizer_count == 0 || !altered;
}

static lm_status add_pre_tokenizer(lm_components *parts, json_t *json, lm_error *err) {
    if (lm_spans_equal(lm_json_span(json_object_get(json, "prepend_scheme")), lm_span_of("first")) &&
        !knows_the_first_piece(parts))
        return lm_refuse(err, "prepend_scheme 'first' after the text was altered and split " LM_UNSUPPORTED);
    for (int i = 0; i < LM_COUNT_OF(PRE_TOKENIZERS); i++) {
        const lm_pre_tokenizer_kind *kind = PRE_TOKENIZERS[i];
        if (!lm_component_is(json, kind->kind.type)) continue;
        if (kind == &lm_byte_level && has_pre_tokenizer(parts, kind))
            return lm_refuse(err, "a second ByteLevel " LM_UNSUPPORTED);
        LM_TRY(load_state(append_pre_tokenizer(parts, kind), &kind->kind, json, err));
        if (kind == &lm_byte_level) append_pre_tokenizer(parts, &lm_spell_bytes);
        return LM_OK;
    }
    return unsupported(json, err);
}

static lm_status add_special_id(lm_ids *out, const lm_components *parts, const json_t *value, lm_error *err) {
    int32_t id = lm_tokenizer_json_id(value);
    if (id < 0 || id >= parts->vocabulary.size)
        return lm_refuse(err, "adds an id outside the vocabulary, so it " LM_DAMAGED);
    lm_ids_push(out, id);
    return LM_OK;
}

static lm_status add_template(lm_components *parts, json_t *json, lm_error *err) {
    int sequences = 0;
    size_t index, position;
    json_t *item, *id;
    json_array_foreach(json_object_get(json, "single"), index, item) {
        if (json_object_get(item, "Sequence")) {
            sequences++;
            continue;
        }
        const char *name = json_string_value(json_object_get(json_object_get(item, "SpecialToken"), "id"));
        json_t *special = name ? json_object_get(json_object_get(json, "special_tokens"), name) : NULL;
        if (!special) return lm_refuse(err, "single[%zu] " LM_DAMAGED, index);
        json_array_foreach(json_object_get(special, "ids"), position, id) {
            LM_TRY(add_special_id(sequences ? &parts->suffix : &parts->prefix, parts, id, err));
        }
    }
    return sequences == 1 ? LM_OK : lm_refuse(err, "a template with the text %d times " LM_UNSUPPORTED, sequences);
}

static lm_status add_post_processor(lm_components *parts, json_t *json, lm_error *err) {
    if (lm_component_is(json, "ByteLevel")) return LM_OK; /* It moves offsets and leaves ids alone. */
    if (parts->prefix.count + parts->suffix.count > 0) return lm_refuse(err, "a second template " LM_UNSUPPORTED);
    if (lm_component_is(json, "TemplateProcessing")) return add_template(parts, json, err);
    if (!lm_component_is(json, "RobertaProcessing") && !lm_component_is(json, "BertProcessing"))
        return unsupported(json, err);
    LM_TRY(add_special_id(&parts->prefix, parts, json_array_get(json_object_get(json, "cls"), 1), err));
    return add_special_id(&parts->suffix, parts, json_array_get(json_object_get(json, "sep"), 1), err);
}

/* Neither shortcut changes an id: one saves a copy of each word, and the other gives the cache words where there were
 * none. */
static void shorten_the_way_to_bpe(lm_components *parts) {
    int last = parts->pre_tokenizer_count - 1;
    if (last >= 0 && parts->pre_tokenizers[last].is == &lm_spell_bytes) {
        parts->pre_tokenizer_count--;
        lm_bpe_take_bytes(parts->model_state);
    } else if (lm_bpe_find_cuts(parts->model_state)) {
        *append_pre_tokenizer(parts, &lm_cut_between_merges) = parts->model_state;
    }
}

lm_status lm_components_load(lm_components *parts, json_t *root, int64_t vocab_size, lm_error *err) {
    static const struct {
        const char *name, *steps;
        lm_status (*add)(lm_components *parts, json_t *json, lm_error *err);
    } sections[] = {{"normalizer", "normalizers", add_normalizer},
                    {"pre_tokenizer", "pretokenizers", add_pre_tokenizer},
                    {"post_processor", "processors", add_post_processor}};
    if (load_model(parts, json_object_get(root, "model"), vocab_size, err))
        return lm_refuse(err, "model: %s", err->message);
    for (int i = 0; i < LM_COUNT_OF(sections); i++) {
        lm_component_list steps;
        lm_status status = lm_list_components(&steps, json_object_get(root, sections[i].name), sections[i].steps, err);
        for (int step = 0; !status && step < steps.count; step++)
            status = sections[i].add(parts, steps.items[step], err);
        if (status) return lm_refuse(err, "%s: %s", sections[i].name, err->message);
    }
    if (parts->model == &lm_bpe) shorten_the_way_to_bpe(parts);
    return LM_OK;
}

static void release_state(void (*release)(void *state), void *state) {
    if (release && state) release(state);
}

void lm_components_free(lm_components *parts) {
    for (int i = 0; i < parts->normalizer_count; i++)
        release_state(parts->normalizers[i].is->kind.release, parts->normalizers[i].state);
    for (int i = 0; i < parts->pre_tokenizer_count; i++)
        release_state(parts->pre_tokenizers[i].is->kind.release, parts->pre_tokenizers[i].state);
    if (parts->model) release_state(parts->model->release, parts->model_state);
    lm_vocabulary_free(&parts->vocabulary);
    free(parts->prefix.data);
    free(parts->suffix.data);
}

lm_span lm_normalize(lm_normalizing *memory, const lm_components *parts, lm_span text) {
    memory->keeps_opening = true;
    if (parts->normalizer_count == 0) {
        memory->buffers[0].bytes = 0;
        lm_text_append_span(&memory->buffers[0], text);
        return lm_text_span(&memory->buffers[0]);
    }
    const int64_t bytes_at_first = text.bytes;
    for (int i = 0; i < parts->normalizer_count && text.bytes > 0; i++) {
        lm_text *out = &memory->buffers[i % 2];
        out->bytes = 0;
        memory->keeps_opening &=
            parts->normalizers[i].is->apply(out, &memory->search, parts->normalizers[i].state, text);
        memory->overgrown |= lm_is_overgrown(out->bytes, bytes_at_first);
        text = lm_span_part(lm_text_span(out), 0, memory->overgrown ? 0 : out->bytes);
    }
    return text;
}

void lm_normalizing_free(lm_normalizing *memory) {
    free(memory->buffers[0].data);
    free(memory->buffers[1].data);
    lm_search_free(&memory->search);
}
