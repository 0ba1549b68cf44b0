#include "common/formats/checkpoint.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/formats/file_hash.h"
#include "common/formats/run_record.h"
#include "common/formats/tokenizer_json.h"

enum { VERSION = 1 };
static const char FORMAT[] = "lmsuite-checkpoint", STATE_FILE[] = "training_state.json";
static const char SIZES[] = "files", CHECKSUMS[] = "checksums", OWN_CHECKSUM[] = "checksum";

static const struct {
    const char *stem;
    lm_h5_format format;
} parts[] = {
    [LM_CHECKPOINT_WEIGHTS] = {"weights", {"lmsuite-weights", VERSION}},
    [LM_CHECKPOINT_OPTIMIZER] = {"optimizer", {"lmsuite-optimizer", VERSION}},
};

static lm_path file_path(const char *folder, lm_checkpoint_part part, int unit) {
    return lm_path_join(folder, lm_path_of("%s-%05d.h5", parts[part].stem, unit).text);
}

bool lm_checkpoint_has(const char *folder, lm_checkpoint_part part) {
    return lm_input_may_exist(file_path(folder, part, 0).text);
}

bool lm_checkpoint_has_state(const char *folder) {
    return lm_input_may_exist(lm_path_join(folder, STATE_FILE).text);
}

bool lm_checkpoint_is_recognised(const char *folder) {
    return lm_checkpoint_has_state(folder) || lm_checkpoint_has(folder, LM_CHECKPOINT_WEIGHTS);
}

lm_status lm_checkpoint_create_file(lm_h5 *file, const char *folder, lm_checkpoint_part part, int unit, lm_error *err) {
    return lm_h5_create(file, file_path(folder, part, unit).text, parts[part].format, err);
}

lm_status lm_checkpoint_open_file(lm_h5 *file, const char *folder, lm_checkpoint_part part, int unit, lm_error *err) {
    return lm_h5_open(file, file_path(folder, part, unit).text, parts[part].format, err);
}

static bool is_json(const char *name) {
    return lm_ends_with(name, ".json");
}

/* A JSON file's checksum is that of its values, since an editor may have saved it again. */
static lm_status checksum_of(uint64_t *checksum, const char *path, lm_error *err) {
    if (!is_json(path)) return lm_whole_file_checksum(checksum, path, err);
    char *text;
    int64_t bytes;
    json_t *root;
    LM_TRY(lm_read_text(&text, &bytes, path, LM_MAX_TOKENIZER_BYTES, err));
    lm_status status = lm_tokenizer_json_parse(&root, text, bytes, path, err);
    if (!status) *checksum = lm_json_checksum(root);
    json_decref(root);
    free(text);
    return status;
}

lm_status lm_checkpoint_publish_file(lm_h5 *file, uint64_t *checksum, lm_error *err) {
    LM_TRY(lm_h5_publish(file, err));
    return lm_whole_file_checksum(checksum, file->path, err);
}

static lm_status list_file(json_t *file, const char *path, uint64_t checksum, lm_error *err) {
    int64_t bytes = lm_file_bytes(path);
    if (bytes < 0) return lm_checkpoint_fail_unshared(path, err);
    json_object_set_new(json_object_get(file, SIZES), lm_path_name(path).text, json_integer(bytes));
    json_object_set_new(json_object_get(file, CHECKSUMS), lm_path_name(path).text, lm_json_hash(checksum));
    return LM_OK;
}

lm_status lm_checkpoint_fail_unshared(const char *path, lm_error *err) {
    return lm_fail(err,
                   "%s: one rank wrote it, but another cannot see it; put --save_dir on a file system that all nodes "
                   "share",
                   path);
}

static lm_status list_files(json_t *file, const char *folder, const lm_unit_checksums *checksums, int units,
                            const uint64_t *tokenizer_checksum, lm_error *err) {
    static const char *const beside[] = {LM_CONFIG_FILE, "tokenizer.json", "tokenizer_config.json"};
    for (int i = 0; i < LM_COUNT_OF(beside); i++) {
        lm_path path = lm_path_join(folder, beside[i]);
        uint64_t checksum;
        if (!lm_input_may_exist(path.text)) continue;
        if (tokenizer_checksum && strcmp(beside[i], "tokenizer.json") == 0)
            checksum = *tokenizer_checksum;
        else
            LM_TRY(checksum_of(&checksum, path.text, err));
        LM_TRY(list_file(file, path.text, checksum, err));
    }
    for (lm_checkpoint_part part = 0; part < LM_CHECKPOINT_PARTS; part++)
        for (int unit = 0; unit < units; unit++)
            LM_TRY(list_file(file, file_path(folder, part, unit).text, checksums[unit].of[part], err));
    return LM_OK;
}

lm_status lm_checkpoint_write_state(const char *folder, const lm_training_state *state,
                                    const lm_unit_checksums *checksums, int units, lm_error *err) {
    json_t *file =
        json_pack("{s:s, s:i, s:I, s:I, s:I, s:O, s:{}, s:{}}", "format", FORMAT, "format_version", VERSION,
                  "update_step", (json_int_t)state->counts.step, "rows_seen", (json_int_t)state->counts.sequences_seen,
                  "tokens_seen", (json_int_t)state->counts.tokens_seen, "settings", state->settings, SIZES, CHECKSUMS);
    if (state->schedule_origin > 0) json_object_set_new(file, "schedule_origin", json_integer(state->schedule_origin));
    if (state->source) json_object_set(file, LM_SOURCE_KEY, state->source);
    const lm_loss_scale *scaling = &state->loss_scale;
    if (scaling->scale > 0)
        json_object_set_new(file, "loss_scale",
                            json_pack("{s:f, s:I, s:I}", "scale", scaling->scale, "clean_updates",
                                      (json_int_t)scaling->clean_steps, "skipped_updates",
                                      (json_int_t)state->counts.skipped_steps));
    if (state->counts.skipped_steps > 0)
        json_object_set_new(file, "skipped",
                            json_pack("{s:I, s:I}", "updates", (json_int_t)state->counts.skipped_steps, "in_a_row",
                                      (json_int_t)state->counts.consecutive_bad_steps));
    lm_status status = list_files(file, folder, checksums, units, state->tokenizer_checksum, err);
    json_object_set_new(file, OWN_CHECKSUM, lm_json_hash(lm_json_checksum(file)));
    if (!status) status = lm_json_save(lm_path_join(folder, STATE_FILE).text, file, err);
    json_decref(file);
    return status;
}

static bool is_hash(const json_t *text, uint64_t hash) {
    json_t *expected = lm_json_hash(hash);
    bool same = json_equal(text, expected);
    json_decref(expected);
    return same;
}

static bool matches_own_checksum(json_t *file) {
    json_t *promised = json_object_get(file, OWN_CHECKSUM), *rest = json_copy(file);
    json_object_del(rest, OWN_CHECKSUM);
    bool matches = is_hash(promised, lm_json_checksum(rest));
    json_decref(rest);
    return matches;
}

static bool is_newer(json_t *file) {
    return json_integer_value(json_object_get(file, "format_version")) > VERSION && matches_own_checksum(file);
}

/* Both members are optional: a run in fp16 has "loss_scale", and a run that has skipped a step has "skipped". */
static bool unpack_skips(lm_training_state *state, const json_t *file) {
    json_t *scaling = json_object_get(file, "loss_scale"), *skips = json_object_get(file, "skipped");
    json_int_t clean = 0, skipped = 0, consecutive = 0;
    double scale = 0;
    if (scaling && (json_unpack(scaling, "{s:F, s:I}", "scale", &scale, "clean_updates", &clean) || scale < 1))
        return false;
    if (skips && json_unpack(skips, "{s:I, s:I}", "updates", &skipped, "in_a_row", &consecutive)) return false;
    state->loss_scale = (lm_loss_scale){scale, clean};
    state->counts.skipped_steps = skipped;
    state->counts.consecutive_bad_steps = consecutive;
    return clean >= 0 && consecutive >= 0 && skipped >= consecutive;
}

/* The caller releases *file, after a failure too. */
static lm_status load_state(json_t **file, lm_training_state *state, const char *folder, lm_error *err) {
    lm_path path = lm_path_join(folder, STATE_FILE);
    LM_TRY(lm_json_load(file, path.text, 0, err));
    if (is_newer(*file))
        return lm_refuse(err, "%s: its format is newer than version %d, which this program reads; update lmsuite",
                         path.text, VERSION);
    const char *format;
    json_int_t step, sequences, tokens, origin = 0;
    if (json_unpack(*file, "{s:s, s:I, s:I, s:I, s:o, s:{}, s?I}", "format", &format, "update_step", &step, "rows_seen",
                    &sequences, "tokens_seen", &tokens, "settings", &state->settings, SIZES, "schedule_origin",
                    &origin) ||
        !matches_own_checksum(*file) || strcmp(format, FORMAT) != 0 || !json_is_object(state->settings) || step < 0 ||
        sequences < 0 || tokens < 0 || origin < 0 || origin > step || !unpack_skips(state, *file))
        return lm_refuse(err, "%s: not an lmsuite training state, or damaged; use another checkpoint", path.text);
    state->counts.step = step;
    state->counts.sequences_seen = sequences;
    state->counts.tokens_seen = tokens;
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

lm_status lm_checkpoint_weights_hash(uint64_t *hash, const char *folder, int units, lm_error *err) {
    json_t *file = NULL;
    lm_training_state state;
    lm_status status = lm_checkpoint_has_state(folder) ? load_state(&file, &state, folder, err) : LM_OK;
    *hash = 0;
    for (int unit = 0; unit < units && !status; unit++) {
        lm_path path = file_path(folder, LM_CHECKPOINT_WEIGHTS, unit);
        const char *listed =
            json_string_value(json_object_get(json_object_get(file, CHECKSUMS), lm_path_name(path.text).text));
        uint64_t checksum = listed ? strtoull(listed, NULL, 16) : 0;
        if (!listed) status = lm_whole_file_checksum(&checksum, path.text, err);
        *hash = XXH3_64bits_withSeed(&checksum, sizeof checksum, *hash);
    }
    json_decref(file);
    return status;
}

lm_status lm_checkpoint_read_source(json_t **source, const char *folder, lm_error *err) {
    json_t *file;
    lm_status status = load_state(&file, &(lm_training_state){0}, folder, err);
    *source = status ? NULL : json_incref(json_object_get(file, LM_SOURCE_KEY));
    json_decref(file);
    return status;
}

void lm_checkpoint_remove_files(const char *folder) {
    json_t *file, *bytes;
    lm_training_state state;
    lm_error unused;
    if (load_state(&file, &state, folder, &unused) == LM_OK) {
        const char *name;
        bool all_gone = true;
        json_object_foreach(json_object_get(file, SIZES), name, bytes) {
            lm_path path = lm_path_join(folder, lm_path_name(name).text);
            all_gone &= unlink(path.text) == 0 || !lm_path_exists(path.text);
        }
        if (all_gone) unlink(lm_path_join(folder, STATE_FILE).text);
    }
    json_decref(file);
}

static lm_checkpoint_part part_of(const char *name) {
    const char *stem = parts[LM_CHECKPOINT_OPTIMIZER].stem;
    return strncmp(name, stem, strlen(stem)) == 0 ? LM_CHECKPOINT_OPTIMIZER : LM_CHECKPOINT_WEIGHTS;
}

static lm_status check_sizes(json_t *file, const char *folder, lm_checkpoint_part needs, lm_error *err) {
    const char *name;
    json_t *bytes;
    json_object_foreach(json_object_get(file, SIZES), name, bytes) {
        if (part_of(name) > needs) continue;
        lm_path path = lm_path_join(folder, name);
        int64_t found = lm_file_bytes(path.text);
        if (found < 0) LM_TRY(lm_check_file_system(path.text, errno, err));
        if (is_json(name) ? found <= 0 : found != json_integer_value(bytes))
            return lm_refuse(err, "%s: missing, or not the %" PRId64 " bytes that were written", path.text,
                             (int64_t)json_integer_value(bytes));
    }
    return LM_OK;
}

/* A file that this user may not open says nothing about damage. */
static lm_status check_permitted(const char *path, lm_error *err) {
    if (access(path, R_OK) == 0 || errno != EACCES) return LM_OK;
    return lm_refuse(err, "%s: %s; check the path's permissions", path, strerror(EACCES));
}

lm_status lm_checkpoint_check_sizes(lm_damage *damage, const char *folder, int64_t step, lm_checkpoint_part needs,
                                    lm_error *err) {
    json_t *file;
    lm_training_state state;
    LM_TRY(check_permitted(lm_path_join(folder, STATE_FILE).text, err));
    lm_status status = load_state(&file, &state, folder, &damage->cause);
    if (!status && step >= 0 && state.counts.step != step)
        status = lm_refuse(&damage->cause, "%s: is of step %" PRId64 ", not of the one in its folder's name",
                           lm_path_join(folder, STATE_FILE).text, state.counts.step);
    if (!status) status = check_sizes(file, folder, needs, &damage->cause);
    bool newer = is_newer(file);
    json_decref(file);
    damage->found = newer ? LM_OK : status;
    return newer ? lm_refuse(err, "%s", damage->cause.message) : LM_OK;
}

static lm_status check_contents(const char *path, const json_t *promised, lm_error *err) {
    uint64_t checksum;
    LM_TRY(checksum_of(&checksum, path, err));
    return is_hash(promised, checksum) ? LM_OK : lm_refuse(err, "%s: does not match its checksum", path);
}

static lm_status check_own_files(lm_damage *damage, json_t *file, const char *folder, lm_checkpoint_part needs,
                                 int rank, int world_size, lm_error *err) {
    const char *name;
    json_t *bytes;
    int number = 0;
    json_object_foreach(json_object_get(file, SIZES), name, bytes) {
        if (damage->found || part_of(name) > needs || number++ % world_size != rank) continue;
        lm_path path = lm_path_join(folder, name);
        lm_input probe;
        LM_TRY(lm_input_open(&probe, path.text, err));
        lm_input_close(&probe);
        damage->found =
            check_contents(path.text, json_object_get(json_object_get(file, CHECKSUMS), name), &damage->cause);
    }
    return LM_OK;
}

lm_status lm_checkpoint_check_contents(lm_damage *damage, const char *folder, lm_checkpoint_part needs, int rank,
                                       int world_size, lm_error *err) {
    json_t *file;
    lm_training_state state;
    damage->found = LM_OK;
    lm_status status = load_state(&file, &state, folder, err);
    if (!status) status = check_own_files(damage, file, folder, needs, rank, world_size, err);
    json_decref(file);
    return status;
}
