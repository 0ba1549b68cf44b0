#include "common/formats/checkpoint.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"

enum { VERSION = 1 };
static const char FORMAT[] = "lmsuite-checkpoint", STATE_FILE[] = "training_state.json", PREFIX[] = "model_";
static const char DRAFT_SUFFIX[] = ".partial";

static const struct {
    const char *stem;
    lm_h5_format format;
} parts[] = {
    [LM_CHECKPOINT_WEIGHTS] = {"weights", {"lmsuite-weights", VERSION}},
    [LM_CHECKPOINT_OPTIMIZER] = {"optimizer", {"lmsuite-optimizer", VERSION}},
};

lm_path lm_checkpoint_path(const char *save_dir, int64_t step) {
    return lm_path_join(save_dir, lm_path_of("%s%" PRId64, PREFIX, step).text);
}

lm_path lm_checkpoint_draft_path(const char *save_dir, int64_t step) {
    return lm_path_of("%s%s", lm_checkpoint_path(save_dir, step).text, DRAFT_SUFFIX);
}

static lm_path file_path(const char *folder, lm_checkpoint_part part, int unit) {
    return lm_path_join(folder, lm_path_of("%s-%05d.h5", parts[part].stem, unit).text);
}

bool lm_checkpoint_has(const char *folder, lm_checkpoint_part part) {
    return lm_path_exists(file_path(folder, part, 0).text);
}

lm_status lm_checkpoint_create_file(lm_h5 *file, const char *folder, lm_checkpoint_part part, int unit, lm_error *err) {
    return lm_h5_create(file, file_path(folder, part, unit).text, parts[part].format, err);
}

lm_status lm_checkpoint_open_file(lm_h5 *file, const char *folder, lm_checkpoint_part part, int unit, lm_error *err) {
    return lm_h5_open(file, file_path(folder, part, unit).text, parts[part].format, err);
}

/* The highest step below `bound` for which save_dir has "model_<step><suffix>", or -1. */
static lm_status newest_step_below(int64_t *newest, const char *save_dir, const char *suffix, int64_t bound,
                                   lm_error *err) {
    *newest = -1;
    DIR *folder = opendir(save_dir);
    if (!folder && (errno == ENOENT || errno == ENOTDIR)) return LM_OK;
    if (!folder) return lm_refuse(err, "%s: %s; check the folder", save_dir, strerror(errno));
    for (struct dirent *entry; (entry = readdir(folder));) {
        if (strncmp(entry->d_name, PREFIX, strlen(PREFIX)) != 0) continue;
        int64_t step = strtoll(entry->d_name + strlen(PREFIX), NULL, 10);
        bool exact = strcmp(lm_path_of("%s%" PRId64 "%s", PREFIX, step, suffix).text, entry->d_name) == 0;
        if (exact && step < bound && step > *newest) *newest = step;
    }
    closedir(folder);
    return LM_OK;
}

lm_status lm_checkpoint_begin(const char *save_dir, int64_t step, lm_error *err) {
    for (int64_t left = INT64_MAX; left >= 0;) {
        LM_TRY(newest_step_below(&left, save_dir, DRAFT_SUFFIX, left, err));
        if (left >= 0) lm_remove_tree(lm_checkpoint_draft_path(save_dir, left).text);
    }
    return lm_make_folders(lm_checkpoint_draft_path(save_dir, step).text, err);
}

static bool list_file(json_t *files, const char *path) {
    int64_t bytes = lm_file_bytes(path);
    if (bytes >= 0) json_object_set_new(files, lm_path_name(path).text, json_integer(bytes));
    return bytes >= 0;
}

/* name -> bytes */
static lm_status list_files(json_t *files, const char *folder, int units, lm_error *err) {
    static const char *const beside[] = {"config.json", "tokenizer.json", "tokenizer_config.json"};
    for (int i = 0; i < LM_COUNT_OF(beside); i++)
        list_file(files, lm_path_join(folder, beside[i]).text);
    for (int part = 0; part < LM_COUNT_OF(parts); part++)
        for (int unit = 0; unit < units; unit++) {
            lm_path path = file_path(folder, (lm_checkpoint_part)part, unit);
            if (!list_file(files, path.text))
                return lm_fail(err,
                               "%s: another rank wrote it, but the first cannot see it; put --save_dir on a file "
                               "system that all nodes share",
                               path.text);
        }
    return LM_OK;
}

lm_status lm_checkpoint_publish(const char *save_dir, const lm_training_state *state, int units, lm_error *err) {
    lm_path draft = lm_checkpoint_draft_path(save_dir, state->counts.update_step);
    lm_path path = lm_checkpoint_path(save_dir, state->counts.update_step);
    json_t *file =
        json_pack("{s:s, s:i, s:I, s:I, s:I, s:O, s:{}}", "format", FORMAT, "format_version", VERSION, "update_step",
                  (json_int_t)state->counts.update_step, "rows_seen", (json_int_t)state->counts.rows_seen,
                  "tokens_seen", (json_int_t)state->counts.tokens_seen, "settings", state->settings, "files");
    if (state->schedule_origin > 0) json_object_set_new(file, "schedule_origin", json_integer(state->schedule_origin));
    const lm_loss_scale *scaling = &state->loss_scale;
    if (scaling->scale > 0)
        json_object_set_new(file, "loss_scale",
                            json_pack("{s:f, s:I, s:I}", "scale", scaling->scale, "clean_updates",
                                      (json_int_t)scaling->clean_updates, "skipped_updates",
                                      (json_int_t)scaling->skipped_updates));
    lm_status status = list_files(json_object_get(file, "files"), draft.text, units, err);
    if (!status) status = lm_json_save(lm_path_join(draft.text, STATE_FILE).text, file, err);
    json_decref(file);
    if (!status && lm_path_exists(path.text)) status = lm_move_aside(path.text, err);
    return status ? status : lm_publish(draft.text, path.text, err);
}

static bool is_newer(const json_t *file) {
    return json_integer_value(json_object_get(file, "format_version")) > VERSION;
}

static bool unpack_loss_scale(lm_loss_scale *scaling, json_t *object) {
    json_int_t clean = 0, skipped = 0;
    double scale = 0;
    bool sound = !object || (json_unpack(object, "{s:F, s:I, s:I}", "scale", &scale, "clean_updates", &clean,
                                         "skipped_updates", &skipped) == 0 &&
                             scale >= 1 && clean >= 0 && skipped >= 0);
    *scaling = (lm_loss_scale){scale, clean, skipped};
    return sound;
}

/* The caller releases *file, after a failure too. */
static lm_status load_state(json_t **file, lm_training_state *state, const char *folder, lm_error *err) {
    lm_path path = lm_path_join(folder, STATE_FILE);
    LM_TRY(lm_json_load(file, path.text, 0, err));
    if (is_newer(*file))
        return lm_refuse(err, "%s: its format is newer than version %d, which this program reads; update lmsuite",
                         path.text, VERSION);
    const char *format;
    json_int_t step, rows, tokens, origin = 0;
    if (json_unpack(*file, "{s:s, s:I, s:I, s:I, s:o, s:{}, s?I}", "format", &format, "update_step", &step, "rows_seen",
                    &rows, "tokens_seen", &tokens, "settings", &state->settings, "files", "schedule_origin", &origin) ||
        strcmp(format, FORMAT) != 0 || !json_is_object(state->settings) || step < 0 || rows < 0 || tokens < 0 ||
        origin < 0 || origin > step || !unpack_loss_scale(&state->loss_scale, json_object_get(*file, "loss_scale")))
        return lm_refuse(err, "%s: not an lmsuite training state, or damaged; use another checkpoint", path.text);
    state->counts = (lm_progress_counts){step, rows, tokens};
    state->schedule_origin = origin;
    return LM_OK;
}

lm_status lm_checkpoint_read_state(lm_training_state *state, const char *folder, lm_error *err) {
    json_t *file;
    lm_status status = load_state(&file, state, folder, err);
    state->settings = status ? NULL : json_incref(state->settings);
    json_decref(file);
    return status;
}

/* The state goes last, so that a removal that was cut short is finished by the next one. */
static void remove_own_files(const char *folder) {
    struct stat entry;
    if (lstat(folder, &entry) != 0 || !S_ISDIR(entry.st_mode)) return;
    json_t *file, *bytes;
    lm_training_state state;
    lm_error unused;
    if (load_state(&file, &state, folder, &unused) == LM_OK) {
        const char *name;
        json_object_foreach(json_object_get(file, "files"), name, bytes) {
            unlink(lm_path_join(folder, lm_path_name(name).text).text);
        }
        unlink(lm_path_join(folder, STATE_FILE).text);
        if (rmdir(folder) != 0) lm_log("%s: the folder stays: %s", folder, strerror(errno));
    }
    json_decref(file);
}

void lm_checkpoint_remove_older(const char *save_dir, int64_t step) {
    lm_error unused;
    while (newest_step_below(&step, save_dir, "", step, &unused) == LM_OK && step >= 0)
        remove_own_files(lm_checkpoint_path(save_dir, step).text);
}

static lm_status check_sizes(json_t *files, const char *folder, lm_checkpoint_part needs, lm_error *err) {
    const char *name, *optimizer = parts[LM_CHECKPOINT_OPTIMIZER].stem;
    json_t *bytes;
    json_object_foreach(files, name, bytes) {
        lm_path path = lm_path_join(folder, name);
        if (needs == LM_CHECKPOINT_WEIGHTS && strncmp(name, optimizer, strlen(optimizer)) == 0) continue;
        int64_t found = lm_file_bytes(path.text);
        if (found > 0 && lm_ends_with(name, ".json")) continue; /* an editor may have saved it again */
        if (found != json_integer_value(bytes))
            return lm_refuse(err, "%s: missing, or not the %" PRId64 " bytes that were written", path.text,
                             (int64_t)json_integer_value(bytes));
    }
    return LM_OK;
}

lm_status lm_checkpoint_find(lm_path *found, const char *save_dir, lm_checkpoint_part needs, lm_error *err) {
    int64_t step;
    *found = (lm_path){0};
    LM_TRY(newest_step_below(&step, save_dir, "", INT64_MAX, err));
    while (step >= 0) {
        json_t *file;
        lm_training_state state;
        lm_error problem;
        *found = lm_checkpoint_path(save_dir, step);
        lm_status status = load_state(&file, &state, found->text, &problem);
        if (!status) status = check_sizes(json_object_get(file, "files"), found->text, needs, &problem);
        bool newer = is_newer(file);
        json_decref(file);
        if (!status) break;
        if (newer) return lm_refuse(err, "%s", problem.message); /* not damage, so not to be passed over */
        LM_TRY(newest_step_below(&step, save_dir, "", step, err));
        if (step < 0)
            return lm_refuse(err, "%s; no checkpoint in %s is whole: restore one, or use another folder",
                             problem.message, save_dir);
        lm_log("skipping %s: %s", found->text, problem.message);
    }
    return LM_OK;
}
