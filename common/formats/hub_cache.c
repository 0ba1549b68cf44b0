/* The cache has a folder models--OWNER--NAME for each model. In it, refs/REVISION holds a commit's hash, and
 * snapshots/HASH has a link for each file that has been fetched. */
#include "common/formats/hub_cache.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/files.h"
#include "common/base/memory.h"
#include "common/formats/checkpoint.h"
#include "common/formats/tokenizer_conversion.h"
#include "common/formats/weight_files.h"

#define WORD_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

enum { MAX_PART = 96, MAX_TEXT = 400 };

typedef struct {
    char owner[MAX_PART + 1]; /* It is empty in a name from before all models had owners. */
    char model[MAX_PART + 1];
    const char *revision; /* It is NULL for the main branch. */
} hub_name;

/* The hub redirects a name without an owner, and the cache keeps a model under the name that fetched it. */
static const struct {
    const char *pattern, *owner;
} FORMER_NAMES[] = {
    {"t5-*", "google-t5"},           {"gpt2*", "openai-community"}, {"roberta-*", "FacebookAI"},
    {"xlm-roberta-*", "FacebookAI"}, {"distil*", "distilbert"},     {"bert-*", "google-bert"},
};

static const struct {
    const char *absent, *arguments;
} USES[] = {
    [LM_HUB_TOKENIZER] = {"No such file or directory",
                          " --include '*.json' --include '*.txt' --include '*.model' --include '*.jinja'"},
    [LM_HUB_MODEL] = {"no such folder", ""},
    [LM_HUB_CONFIG] = {"No such file or directory", " " LM_CONFIG_FILE},
};

/* This copies an owner or a model's name, and returns what follows it, or NULL. */
static const char *take_part(char *part, const char *text) {
    size_t length = strspn(text, WORD_CHARACTERS ".-");
    if (length == 0 || length > MAX_PART || strchr(".-", text[0]) || strchr(".-", text[length - 1])) return NULL;
    memcpy(part, text, length);
    part[length] = '\0';
    return strstr(part, "--") ? NULL : text + length;
}

static bool parse_name(hub_name *name, const char *text) {
    *name = (hub_name){0};
    if (strlen(text) > MAX_TEXT || strstr(text, "..")) return false;
    const char *rest = take_part(name->model, text);
    if (rest && *rest == '/') {
        memcpy(name->owner, name->model, sizeof name->owner);
        rest = take_part(name->model, rest + 1);
    }
    if (!rest || *rest != '@') return rest && !*rest;
    name->revision = ++rest;
    return strspn(rest, WORD_CHARACTERS) > 0 && !rest[strspn(rest, WORD_CHARACTERS "./-")];
}

bool lm_hub_is_name(const char *text) {
    return parse_name(&(hub_name){0}, text);
}

bool lm_hub_is_meant(const char *text) {
    struct stat link;
    return lm_hub_is_name(text) && !lm_input_may_exist(text) && lstat(text, &link) != 0;
}

/* Like huggingface_hub, this expands a leading ~, and $NAME or ${NAME} where that variable is set. */
static lm_path expand(const char *text) {
    lm_path path = {""};
    if (text[0] == '~' && (!text[1] || text[1] == '/') && getenv("HOME")) {
        path = lm_path_of("%s", getenv("HOME"));
        text++;
    }
    while (*text) {
        int brace = text[0] == '$' && text[1] == '{', length = (int)strspn(text + 1 + brace, WORD_CHARACTERS);
        bool is_variable = text[0] == '$' && length > 0 && (!brace || text[2 + length] == '}');
        const char *value = is_variable ? getenv(lm_path_of("%.*s", length, text + 1 + brace).text) : NULL;
        int taken = value ? 1 + length + 2 * brace : 1 + (int)strcspn(text + 1, "$");
        path = value ? lm_path_of("%s%s", path.text, value) : lm_path_of("%s%.*s", path.text, taken, text);
        text += taken;
    }
    return path;
}

static lm_path cache_folder(void) {
    static const char *const variables[][2] = {{"HF_HUB_CACHE", ""},
                                               {"HUGGINGFACE_HUB_CACHE", ""},
                                               {"HF_HOME", "/hub"},
                                               {"XDG_CACHE_HOME", "/huggingface/hub"}};
    for (int i = 0; i < LM_COUNT_OF(variables); i++) {
        const char *value = getenv(variables[i][0]);
        if (value && *value) return lm_path_of("%s%s", expand(value).text, variables[i][1]);
    }
    return expand("~/.cache/huggingface/hub");
}

/* This gives the owner under which the same model may also be cached, which may be empty, or else NULL. */
static const char *other_owner(const hub_name *name) {
    for (int i = 0; i < LM_COUNT_OF(FORMER_NAMES); i++) {
        if (fnmatch(FORMER_NAMES[i].pattern, name->model, 0) != 0) continue;
        if (!name->owner[0]) return FORMER_NAMES[i].owner;
        if (strcmp(name->owner, FORMER_NAMES[i].owner) == 0) return "";
    }
    return NULL;
}

/* *snapshot is empty if the cache has no such revision. A revision that no ref names may be a commit's hash. */
static lm_status find_snapshot(lm_path *snapshot, const char *cache, const char *owner, const hub_name *name,
                               lm_error *err) {
    const char *revision = name->revision ? name->revision : "main";
    lm_path model = lm_path_of("%s/models--%s%s%s", cache, owner, *owner ? "--" : "", name->model);
    lm_path ref = lm_path_of("%s/refs/%s", model.text, revision);
    char *text = NULL;
    int64_t bytes;
    if (lm_input_may_exist(ref.text)) LM_TRY(lm_read_text(&text, &bytes, ref.text, MAX_TEXT, err));
    const char *commit = text ? text : revision;
    int length = (int)strspn(commit, WORD_CHARACTERS);
    bool is_hash = length > 0 && !commit[length + (int)strspn(commit + length, " \r\n")];
    *snapshot = lm_path_of("%s/snapshots/%.*s", model.text, length, commit);
    if (!is_hash || !lm_input_may_exist(snapshot->text)) snapshot->text[0] = '\0';
    free(text);
    return LM_OK;
}

static bool has(const char *snapshot, const char *name) {
    return lm_input_may_exist(lm_path_join(snapshot, name).text);
}

/* A link outlives its blob if that was deleted by hand, or left out of a copy. */
static lm_path find_broken_link(const char *snapshot, lm_hub_use use) {
    lm_path_list names = {0};
    lm_path broken = {""};
    lm_list_folder(&names, snapshot, NULL);
    for (int64_t i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        bool is_read = lm_ends_with(name, ".json") || lm_ends_with(name, ".jinja") ||
                       (use == LM_HUB_MODEL && lm_ends_with(name, ".safetensors"));
        if (is_read && !has(snapshot, name)) broken = lm_path_of("%s", name);
    }
    lm_path_list_free(&names);
    return broken;
}

/* The reader of weights reports an index that is damaged, and explains what to do with a pickle. */
static lm_path find_missing_weights(const char *snapshot) {
    if (!lm_weight_files_exist(snapshot))
        return lm_path_of("%s", has(snapshot, "pytorch_model.bin") || has(snapshot, "pytorch_model.bin.index.json")
                                    ? ""
                                    : "the weights");
    lm_path missing = {""};
    json_t *index, *file;
    const char *tensor;
    if (lm_json_load(&index, lm_path_join(snapshot, LM_WEIGHTS_INDEX).text, 0, &(lm_error){0})) return missing;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, file) {
        if (!missing.text[0] && json_is_string(file) && !has(snapshot, json_string_value(file)))
            missing = lm_path_of("%s", json_string_value(file));
    }
    json_decref(index);
    return missing;
}

/* This names something that the use needs and the snapshot lacks, or is empty. */
static lm_path find_missing(const char *snapshot, lm_hub_use use) {
    if (use != LM_HUB_TOKENIZER && !has(snapshot, LM_CONFIG_FILE)) return lm_path_of(LM_CONFIG_FILE);
    if (use == LM_HUB_CONFIG) return (lm_path){""};
    lm_path broken = find_broken_link(snapshot, use);
    if (broken.text[0]) return broken;
    if (use == LM_HUB_MODEL) return find_missing_weights(snapshot);
    lm_path file = lm_tokenizer_file_in(snapshot);
    if (lm_ends_with(file.text, "/vocab.json") && !has(snapshot, "merges.txt")) return lm_path_of("merges.txt");
    return lm_path_of("%s", file.text[0] ? "" : "a tokenizer");
}

/* A stock model of --model_config has no slash, and a hub name has no extension of a file that we read. */
static bool looks_like_path(const hub_name *name, lm_hub_use use) {
    static const char *const extensions[] = {".json", ".model", ".txt", ".safetensors", ".bin", ".h5", ".pt"};
    for (int i = 0; i < LM_COUNT_OF(extensions); i++)
        if (lm_ends_with(name->model, extensions[i])) return true;
    return name->owner[0] ? lm_is_folder(name->owner) : use == LM_HUB_CONFIG;
}

lm_status lm_hub_resolve(lm_path *path, const char *text, lm_hub_use use, lm_error *err) {
    hub_name name;
    *path = lm_path_of("%s", text);
    if (!parse_name(&name, text) || !lm_hub_is_meant(text)) return LM_OK;
    lm_path cache = cache_folder(), lack = {""};
    const char *owners[] = {name.owner, other_owner(&name)};
    for (int i = 0; i < LM_COUNT_OF(owners) && owners[i]; i++) {
        lm_path snapshot;
        LM_TRY(find_snapshot(&snapshot, cache.text, owners[i], &name, err));
        if (!snapshot.text[0]) continue;
        lm_path missing = find_missing(snapshot.text, use);
        if (!missing.text[0]) {
            *path = use == LM_HUB_CONFIG ? lm_path_join(snapshot.text, LM_CONFIG_FILE) : snapshot;
            return LM_OK;
        }
        if (!lack.text[0]) lack = lm_path_of("its copy in %s lacks %s", snapshot.text, missing.text);
    }
    lm_path command = lm_path_of("hf download %.*s%s%s%s", (int)strcspn(text, "@"), text, USES[use].arguments,
                                 name.revision ? " --revision " : "", name.revision ? name.revision : "");
    if (lack.text[0]) return lm_refuse(err, "%s: %s; fetch the rest with: %s", text, lack.text, command.text);
    if (looks_like_path(&name, use)) return LM_OK;
    return lm_refuse(err, "%s: %s; check the path, or if it is a hub name, fetch it into %s with: %s", text,
                     USES[use].absent, cache.text, command.text);
}
