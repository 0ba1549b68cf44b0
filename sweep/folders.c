#include "sweep/folders.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/output.h"
#include "common/base/spelling.h"
#include "common/formats/run_record.h"
#include "sweep/programs.h"

enum { MAX_NAME_BYTES = 100, MAX_DIFFERENCES_BYTES = 60, MAX_NUMBER_BYTES = 32, RESERVATION_VERSION = 1 };

static const char MODEL_FILE_KEY[] = "model_file";

/* This member marks an owner that has no folder yet. */
static const char PLANNED_KEY[] = "is_planned";

static const char PATHS[] = "init_from continue_from data_path val_data_path tokenizer_path";
/* These are incidental to a comparison, which knows them by their effect. Here they tell settings apart. */
static const char INPUTS[] = "seed reset_schedule val_set eval_max_tokens";
/* A run's settings.json has what lm-train chose for these, where they were not given. */
static const char CHOSEN[] = "layout dtype batch_size total_batch_size num_training_steps optimizer_batch_memory";
/* It may lack these although they were given, where they are idle, replaced by others, or implied by its release. */
static const char DROPPED[] = "loss_scale loss_scale_window max_epochs max_train_tokens bitsandbytes_eps";

static bool sweeps_lr(const lm_setting *s, const lm_study *study) {
    return study->options.tune || json_array_size(s->lrs) > 0;
}

/* UTF-8's continuation bytes are not parted from their first. */
static lm_path cut(const char *text, size_t most) {
    size_t length = strnlen(text, most);
    while (length > 0 && ((unsigned char)text[length] & 0xc0) == 0x80)
        length--;
    return lm_path_of("%.*s", (int)length, text);
}

lm_path lm_folders_short_name(const char *name) {
    return cut(name, MAX_NAME_BYTES);
}

/* Names */

bool lm_folders_same_number(const char *a, const char *b) {
    char *unit, *other_unit;
    return strtod(a, &unit) == strtod(b, &other_unit) && strcmp(unit, other_unit) == 0;
}

typedef struct {
    lm_path stem, lr, seed;
} name_parts;

static bool take_number(lm_path *number, char *name, const char *option) {
    lm_path mark = lm_path_of("-%s", option);
    char *last = NULL, *end;
    for (char *at = name; (at = strstr(at, mark.text)); at++)
        last = at;
    if (!last) return false;
    *number = lm_path_of("%s", last + strlen(mark.text));
    (void)strtod(number->text, &end);
    *last = '\0';
    return end > number->text && strlen(end) <= (strcmp(option, "seed") == 0); /* A seed may end in K. */
}

/* This returns false unless the name has the form of the setting's folders. */
static bool parse_name(name_parts *parts, const char *name, const lm_setting *s, const lm_study *study) {
    *parts = (name_parts){lm_path_of("%s", name)};
    return (json_array_size(s->seeds) == 0 || take_number(&parts->seed, parts->stem.text, "seed")) &&
           (!sweeps_lr(s, study) || take_number(&parts->lr, parts->stem.text, s->main_lr));
}

static lm_path name_of_run(const lm_folders *f, const lm_setting *s, const char *lr, const char *seed) {
    lm_path name = s->stem;
    if (lr) name = lm_path_of("%s-%s%.*s", name.text, s->main_lr, MAX_NUMBER_BYTES, lr);
    if (seed) name = lm_path_of("%s-seed%.*s", name.text, MAX_NUMBER_BYTES, seed);
    if ((!lr && !seed) || json_object_get(f->owners, name.text)) return name;
    const char *other;
    json_t *unused;
    name_parts parts;
    json_object_foreach(f->owners, other, unused) {
        if (strncmp(other, s->stem.text, strlen(s->stem.text)) == 0 && parse_name(&parts, other, s, f->study) &&
            strcmp(parts.stem.text, s->stem.text) == 0 && (!lr || lm_folders_same_number(parts.lr.text, lr)) &&
            (!seed || lm_folders_same_number(parts.seed.text, seed)))
            return lm_path_of("%s", other);
    }
    return name;
}

lm_path lm_folders_path(const lm_folders *f, const lm_setting *s, const char *lr, const char *seed) {
    return lm_path_join(f->study->options.runs, name_of_run(f, s, lr, seed).text);
}

/* Owners */

static json_t *model_file(const json_t *options) {
    const char *path = json_string_value(json_object_get(options, "model_config"));
    json_t *file = NULL;
    return path && lm_json_load(&file, path, 0, &(lm_error){0}) == LM_OK ? file : NULL;
}

/* A stock model's path changes with the install, so models are compared by their content. */
static bool has_same_model(const json_t *options, const json_t *owner) {
    const json_t *owned = json_object_get(owner, "options");
    const char *path = json_string_value(json_object_get(options, "model_config"));
    const char *owned_path = json_string_value(json_object_get(owned, "model_config"));
    if (!path || !owned_path) return true; /* The first weights bring the model, and their paths are compared. */
    json_t *ours = model_file(options), *theirs = json_incref(json_object_get(owner, MODEL_FILE_KEY));
    if (!theirs) theirs = model_file(owned);
    bool is_same =
        ours && theirs ? json_equal(ours, theirs) : strcmp(lm_path_name(path).text, lm_path_name(owned_path).text) == 0;
    json_decref(ours);
    json_decref(theirs);
    return is_same;
}

static bool tells_apart(const char *option, const lm_setting *s, const lm_study *study) {
    if (json_object_get(s->varied, option)) return true;
    if (strcmp(option, s->main_lr) == 0) return !sweeps_lr(s, study);
    if (strcmp(option, "seed") == 0 && json_array_size(s->seeds) > 0) return false;
    if (lm_is_listed(PATHS, option) || lm_is_listed(INPUTS, option)) return true;
    return !lm_is_listed(LM_PLACEMENT_OPTIONS, option) && !lm_option_is_incidental(option);
}

/* Each item is NAME=PATH. */
static bool has_same_sets(const json_t *ours, const json_t *theirs) {
    for (size_t i = 0; i < json_array_size(ours); i++) {
        const char *a = lm_words_at(ours, i), *b = lm_words_at(theirs, i);
        size_t start = strcspn(a, "=") + 1;
        if (!b || strncmp(a, b, start) != 0 || (strcmp(a, b) != 0 && !lm_same_file(a + start, b + start))) return false;
    }
    return json_array_size(ours) == json_array_size(theirs);
}

static bool has_same_value(const lm_folders *f, const char *option, const json_t *options, const json_t *owner) {
    const json_t *ours = json_object_get(options, option);
    const json_t *theirs = json_object_get(json_object_get(owner, "options"), option);
    if (strcmp(option, "model_config") == 0) return has_same_model(options, owner);
    bool is_reserved = json_object_get(owner, LM_SWEEP_SETTING_KEY);
    if (!is_reserved && (!theirs || json_is_null(theirs)) && lm_is_listed(DROPPED, option)) return true;
    if (!theirs) return json_is_null(ours) || lm_json_same_value(ours, json_object_get(f->defaults, option));
    if (lm_json_same_value(ours, theirs)) return true;
    if (strcmp(option, "val_set") == 0) return has_same_sets(ours, theirs);
    if (lm_is_listed(PATHS, option) && json_is_string(ours) && json_is_string(theirs))
        return lm_same_file(json_string_value(ours), json_string_value(theirs));
    return !is_reserved && json_is_null(ours) &&
           (lm_is_listed(CHOSEN, option) || json_object_get(json_object_get(owner, LM_DERIVED_KEY), option));
}

/* This names the setting's values that the folder's owner lacks, as in "-rank16", or is empty if there are none. */
static lm_path differences(const lm_folders *f, const lm_setting *s, const char *name) {
    const json_t *owner = json_object_get(f->owners, name);
    json_t *options = NULL, *value;
    lm_path path = lm_path_join(f->study->options.runs, name), found = {0};
    if (json_object_get(owner, LM_SWEEP_SETTING_KEY) ||
        lm_settings_resolve_in(&options, s, f->study, path.text, &(lm_error){0})) {
        json_decref(options);
        options = json_incref(s->options);
    }
    const char *option;
    json_object_foreach(options, option, value) {
        if (!tells_apart(option, s, f->study) || has_same_value(f, option, options, owner)) continue;
        lm_path longer = lm_path_of("%s%s", found.text, lm_settings_value_name(option, value).text);
        if (!found.text[0] || strlen(longer.text) <= MAX_DIFFERENCES_BYTES)
            found = cut(longer.text, MAX_DIFFERENCES_BYTES);
    }
    json_decref(options);
    return found;
}

/* A run that no sweep has reserved is known by its settings.json. lm-train judges a folder that has neither file. */
static void read_owner(lm_folders *f, const char *name) {
    const char *const files[] = {LM_SWEEP_FILE, LM_SETTINGS_FILE};
    lm_path folder = lm_path_join(f->study->options.runs, name);
    for (int i = 0; i < 2; i++) {
        json_t *owner;
        if (lm_json_load(&owner, lm_path_join(folder.text, files[i]).text, 0, &(lm_error){0})) continue;
        if (json_is_object(json_object_get(owner, "options"))) {
            json_object_set_new_nocheck(f->owners, name, owner);
            return;
        }
        json_decref(owner);
    }
}

static json_t *reservation(const lm_setting *s, const char *lr, const char *seed) {
    json_t *options = json_copy(s->options);
    json_object_del(options, "save_dir");
    if (lr) json_object_set_new(options, s->main_lr, json_real(strtod(lr, NULL)));
    if (seed) json_object_set_new(options, "seed", json_integer(strtoll(seed, NULL, 10)));
    return json_pack("{s:i, s:o, s:o, s:o, s:o*}", "format_version", RESERVATION_VERSION, LM_SWEEP_METHOD_KEY,
                     lm_json_string(s->method), LM_SWEEP_SETTING_KEY, lm_json_string(s->name.text), "options", options,
                     MODEL_FILE_KEY, model_file(options));
}

/* This returns true if the setting has runs already. Otherwise `taken` maps each stem of others to our differences. */
static bool find_stem(lm_setting *s, json_t *taken, const lm_folders *f) {
    lm_path plain = lm_folders_short_name(s->name.text);
    json_t *own_name = lm_json_string(s->name.text), *owner;
    const char *name;
    name_parts parts;
    json_object_foreach(f->owners, name, owner) {
        if (strncmp(name, plain.text, strlen(plain.text)) != 0 || !parse_name(&parts, name, s, f->study)) continue;
        bool may_be_ours = strcmp(parts.stem.text, plain.text) == 0 ||
                           json_equal(json_object_get(owner, LM_SWEEP_SETTING_KEY), own_name);
        lm_path changes = may_be_ours ? differences(f, s, name) : lm_path_of("-");
        if (!changes.text[0]) {
            s->stem = parts.stem;
            break;
        }
        json_object_set_new_nocheck(taken, parts.stem.text, json_string_nocheck(changes.text));
    }
    json_decref(own_name);
    return s->stem.text[0];
}

/* A new setting enters the owners at once, with "nan" for the numbers that it sweeps, so that later ones avoid its
 * stem. */
static void choose_stem(lm_setting *s, lm_folders *f) {
    json_t *taken = json_object();
    if (!find_stem(s, taken, f)) {
        lm_path plain = lm_folders_short_name(s->name.text);
        const char *changes = json_string_value(json_object_get(taken, plain.text));
        lm_path wanted = s->stem = lm_path_of("%s%s", plain.text, changes ? changes : "");
        for (int number = 2; json_object_get(taken, s->stem.text); number++)
            s->stem = lm_path_of("%s-%d", wanted.text, number);
        const char *lr = sweeps_lr(s, f->study) ? "nan" : NULL, *seed = json_array_size(s->seeds) > 0 ? "nan" : NULL;
        json_t *owner = reservation(s, NULL, NULL);
        json_object_set_new(owner, PLANNED_KEY, json_true());
        json_object_set_new_nocheck(f->owners, name_of_run(f, s, lr, seed).text, owner);
    }
    json_decref(taken);
}

lm_status lm_folders_open(lm_folders *f, const lm_study *study, lm_settings *settings, lm_error *err) {
    *f = (lm_folders){study, json_object()};
    json_t *any_model = json_pack("[s]", "--model_config=llama_60m");
    lm_status status = lm_programs_resolve(&f->defaults, any_model, 1, err);
    json_decref(any_model);
    LM_TRY(status);
    lm_path_list names;
    if (!lm_list_folder(&names, study->options.runs, NULL) && errno != ENOENT)
        return lm_read_failure(study->options.runs, errno, err);
    for (int64_t i = 0; i < settings->count; i++) {
        lm_path plain = lm_folders_short_name(settings->items[i].name.text);
        for (int64_t j = 0; j < names.count; j++)
            if (strncmp(names.items[j], plain.text, strlen(plain.text)) == 0 &&
                !json_object_get(f->owners, names.items[j]))
                read_owner(f, names.items[j]);
        settings->items[i].stem = (lm_path){0};
        choose_stem(&settings->items[i], f);
    }
    lm_path_list_free(&names);
    return LM_OK;
}

void lm_folders_close(lm_folders *f) {
    json_decref(f->owners);
    json_decref(f->defaults);
    *f = (lm_folders){0};
}

/* Of two sweeps that reserve one folder at once, the link succeeds for one. Not every file system has links. */
static lm_status write_reservation(const char *folder, const json_t *record, lm_error *err) {
    lm_path path = lm_path_join(folder, LM_SWEEP_FILE), draft = lm_path_of("%s.new-%d", path.text, (int)getpid());
    LM_TRY(lm_make_folders(folder, err));
    LM_TRY(lm_json_save(draft.text, record, err));
    bool is_settled =
        link(draft.text, path.text) == 0 || lm_path_exists(path.text) || rename(draft.text, path.text) == 0;
    lm_status status = is_settled ? LM_OK : lm_write_failure(path.text, err);
    unlink(draft.text);
    return status;
}

lm_status lm_folders_reserve(lm_folders *f, const lm_setting *s, const char *lr, const char *seed, lm_error *err) {
    lm_path name = name_of_run(f, s, lr, seed), path = lm_path_join(f->study->options.runs, name.text);
    const json_t *owner = json_object_get(f->owners, name.text);
    if ((!owner || lm_json_is_on(owner, PLANNED_KEY)) && !f->study->options.dry_run) {
        json_t *record = reservation(s, lr, seed);
        lm_status status = write_reservation(path.text, record, err);
        json_decref(record);
        LM_TRY(status);
        read_owner(f, name.text);
    }
    lm_path changes = json_object_get(f->owners, name.text) ? differences(f, s, name.text) : (lm_path){0};
    if (!changes.text[0]) return LM_OK;
    return lm_refuse(err, "%s: holds a run of another setting, without %s; move it, or give other --runs", path.text,
                     changes.text + 1);
}

bool lm_folders_is_reserved(const char *path) {
    return lm_path_exists(lm_path_join(path, LM_SWEEP_FILE).text);
}

void lm_folders_release(const char *path) {
    lm_path file = lm_path_join(path, LM_SWEEP_FILE);
    json_t *record;
    if (lm_path_exists(lm_path_join(path, LM_SETTINGS_FILE).text) ||
        lm_json_load(&record, file.text, 0, &(lm_error){0}))
        return;
    if (json_object_get(record, LM_SWEEP_SETTING_KEY) && unlink(file.text) == 0) rmdir(path);
    json_decref(record);
}
