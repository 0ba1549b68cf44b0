/* A tokenizer.json. It also serves as the text to encode, since it spells all of its own tokens. */
#include "common/base/json.h"
#include "tests/fuzz/fuzzing.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lm_span file = {data, (int64_t)size};
    fuzz_tokenizer(file, file);
    return 0;
}

typedef struct {
    json_t *parent;
    const char *key; /* NULL in an array */
    size_t index;
    json_t *value;
} place;

/* A walk down from the root, so that a setting is reached as often as the whole vocabulary. */
static place pick(json_t *root, unsigned *seed) {
    place at = {.value = root};
    for (size_t size; (size = json_object_size(at.value) + json_array_size(at.value)) > 0;) {
        at = (place){.parent = at.value, .index = (size_t)rand_r(seed) % size};
        void *member = json_object_iter(at.parent);
        for (size_t i = 0; member && i < at.index; i++)
            member = json_object_iter_next(at.parent, member);
        at.key = json_object_iter_key(member);
        at.value = member ? json_object_iter_value(member) : json_array_get(at.parent, at.index);
        if (rand_r(seed) % 6 == 0) break;
    }
    return at;
}

static json_t *changed(const json_t *value, json_t *root, unsigned *seed) {
    static const char *const EDGES[] = {"null",  "true",   "false", "\"\"",       "[]",        "{}",
                                        "-1",    "0",      "1",     "255",        "256",       "0.5",
                                        "1e300", "-1e300", "65536", "2147483646", "4294967296"};
    int way = rand_r(seed) % 4;
    if (way == 0) return json_deep_copy(pick(root, seed).value);
    if (way > 1 && json_is_boolean(value)) return json_boolean(json_is_false(value));
    uint8_t text[256];
    size_t length = json_string_length(value);
    if (way > 1 && length > 0 && length < sizeof text) {
        memcpy(text, json_string_value(value), length);
        return json_stringn_nocheck((const char *)text, LLVMFuzzerMutate(text, length, sizeof text));
    }
    return json_loads(EDGES[rand_r(seed) % LM_COUNT_OF(EDGES)], JSON_DECODE_ANY, NULL);
}

static void mutate(json_t *root, unsigned *seed) {
    place at = pick(root, seed);
    int way = rand_r(seed) % 8;
    if (at.key && way == 0)
        json_object_del(at.parent, at.key);
    else if (at.key)
        json_object_set_new(at.parent, at.key, changed(at.value, root, seed));
    else if (way == 0)
        json_array_remove(at.parent, at.index);
    else if (way == 1)
        json_array_append_new(at.parent, json_deep_copy(at.value));
    else
        json_array_set_new(at.parent, at.index, changed(at.value, root, seed));
}

/* A changed byte mostly breaks the syntax, which is jansson's affair. So three times in four a value is changed. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    json_t *root = rand_r(&seed) % 4 ? json_loadb((const char *)data, size, JSON_ALLOW_NUL, NULL) : NULL;
    if (root) mutate(root, &seed);
    char *text = json_dumps(root, JSON_COMPACT);
    size_t length = text ? strlen(text) : 0;
    bool fits = text && length <= max_size;
    if (fits) memcpy(data, text, length); // NOLINT(bugprone-not-null-terminated-result)
    free(text);
    json_decref(root);
    return fits ? length : LLVMFuzzerMutate(data, size, max_size);
}
