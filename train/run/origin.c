#include "train/run/origin.h"

#include "common/base/memory.h"
#include "common/formats/run_record.h"
#include "train/run/lineage.h"
#include "train/run/settings.h"

/* The last job's own --init_from or --continue_from, as {option: path}, or {} if it gave neither. This differs from
 * "options" where that job named its own save_dir or a moved source, or began a phase with --reset_schedule. */
static const char LAST_NAMED[] = "last_named_source";

static lm_named_source named_in(const json_t *options) {
    const char *init_from = json_string_value(json_object_get(options, "init_from"));
    return lm_named_source_of(init_from, json_string_value(json_object_get(options, "continue_from")));
}

static bool names_same_place(lm_named_source recorded, lm_named_source now) {
    if (!recorded.path || !now.path) return !recorded.path && !now.path;
    json_t *as_recorded = lm_json_string(now.path);
    bool same = strcmp(recorded.path, json_string_value(as_recorded)) == 0 || lm_same_file(recorded.path, now.path);
    json_decref(as_recorded);
    return same && strcmp(recorded.option, now.option) == 0;
}

/* --reset_schedule on new data continues a run from a checkpoint in its own save_dir. */
static bool began_in_place(const json_t *options) {
    const char *from = json_string_value(json_object_get(options, "continue_from"));
    const char *save_dir = json_string_value(json_object_get(options, "save_dir"));
    return from && save_dir && json_is_true(json_object_get(options, "reset_schedule")) &&
           (strcmp(lm_path_join(save_dir, lm_path_name(from).text).text, from) == 0 ||
            lm_same_file(lm_path_folder(from).text, save_dir));
}

/* The result is {"weights_hash", "update_step"}, where the step of a Hugging Face folder is 0. */
static lm_status identify(json_t **identity, lm_model_source *source, lm_error *err) {
    lm_training_state state = {0};
    uint64_t hash;
    LM_TRY(lm_model_source_hash(&hash, source, err));
    if (source->is_checkpoint && lm_checkpoint_has_state(source->folder.text))
        LM_TRY(lm_checkpoint_read_state(&state, source->folder.text, err));
    json_decref(state.settings);
    *identity =
        json_pack("{s:o, s:I}", LM_WEIGHTS_HASH_KEY, lm_json_hash(hash), "update_step", (json_int_t)state.counts.step);
    return LM_OK;
}

static bool same_identity(const json_t *a, const json_t *b) {
    return json_equal(json_object_get(a, LM_WEIGHTS_HASH_KEY), json_object_get(b, LM_WEIGHTS_HASH_KEY)) &&
           lm_json_same_value(json_object_get(a, "update_step"), json_object_get(b, "update_step"));
}

/* *identity stays NULL where the command's path holds no model, or one of another architecture than the run's. */
static lm_status identify_named(json_t **identity, const lm_run *run, lm_error *err) {
    lm_readers reader = lm_lone_reader;
    reader.checks_sizes_only = true;
    lm_model_source source = {0};
    lm_path folder;
    lm_status status = lm_model_source_find(&folder, run->named_source.path, LM_CHECKPOINT_WEIGHTS, reader, err);
    if (!status) status = lm_model_source_open(&source, folder.text, err);
    if (!status && !lm_model_config_difference(&source.config, &run->source.config))
        status = identify(identity, &source, err);
    lm_model_source_close(&source);
    return status == LM_BAD_INPUT ? LM_OK : status;
}

static bool continues(lm_named_source named) {
    return named.path && strcmp(named.option, "continue_from") == 0;
}

/* A command is also honoured if it names the first weights at another path, or the checkpoint that is resumed. */
static lm_status names_same_weights(bool *same, const lm_run *run, const json_t *earlier, lm_error *err) {
    lm_named_source now = run->named_source, began = named_in(json_object_get(earlier, "options"));
    *same = continues(now) && lm_same_file(now.path, run->options.save_dir);
    if (*same || !now.path) return LM_OK;
    json_t *identity = NULL;
    LM_TRY(identify_named(&identity, run, err));
    const json_t *first = json_object_get(earlier, LM_SOURCE_KEY);
    *same =
        identity && ((began.path && first && strcmp(began.option, now.option) == 0 && same_identity(identity, first)) ||
                     (continues(now) && same_identity(identity, run->source_identity)));
    json_decref(identity);
    return LM_OK;
}

static lm_status refuse_other_source(const lm_run *run, lm_named_source began, lm_error *err) {
    lm_named_source now = run->named_source;
    const char *save_dir = run->options.save_dir;
    if (continues(now) && lm_same_file(lm_path_folder(now.path).text, save_dir))
        return lm_refuse(
            err,
            "%s: its run goes on from %s, not from --continue_from %s; to go back to that checkpoint, give "
            "a new --save_dir, or to resume, give --continue_from %s",
            save_dir, lm_path_name(run->source.folder.text).text, now.path, save_dir);
    lm_path was = began.path ? lm_path_of("--%s %s", began.option, began.path) : lm_path_of("random weights");
    lm_path is = now.path ? lm_path_of("--%s %s", now.option, now.path) : lm_path_of("random weights");
    lm_path remedy = began.path ? lm_path_of("give that option") : lm_path_of("leave --%s out", now.option);
    return lm_refuse(err, "%s: its run began from %s, not from %s; %s to resume it, or use another --save_dir",
                     save_dir, was.text, is.text, remedy.text);
}

static lm_status check_same_source(const lm_run *run, const json_t *earlier, lm_error *err) {
    const json_t *options = json_object_get(earlier, "options"), *last = json_object_get(earlier, LAST_NAMED);
    lm_named_source now = run->named_source, began = named_in(options);
    if (names_same_place(began, now) || (last && names_same_place(named_in(last), now))) return LM_OK;
    /* A phase that began in place overwrote the run's first options, so only LAST_NAMED can speak against a command. */
    if (began_in_place(options) && (!last || !now.path)) return LM_OK;
    bool same;
    LM_TRY(names_same_weights(&same, run, earlier, err));
    return same ? LM_OK : refuse_other_source(run, began, err);
}

/* A checkpoint that was copied without its settings.json has no origin to compare with, and resumes. */
lm_status lm_origin_check(lm_run *run, lm_error *err) {
    if (run->start == LM_START_RANDOM || (run->start != LM_START_RESUMED && run->options.plan)) return LM_OK;
    LM_TRY(identify(&run->source_identity, &run->source, err));
    LM_TRY(lm_lineage_read(run, err));
    if (run->start != LM_START_RESUMED) return LM_OK;
    json_t *earlier;
    LM_TRY(lm_settings_load_earlier(&earlier, run, err));
    lm_status status = json_object_get(earlier, "options") ? check_same_source(run, earlier, err) : LM_OK;
    json_decref(earlier);
    return status;
}

lm_status lm_origin_check_reset(const lm_run *run, lm_error *err) {
    if (!run->options.reset_schedule || !continues(run->named_source)) return LM_OK;
    json_t *earlier;
    LM_TRY(lm_settings_load_earlier(&earlier, run, err));
    bool is_added = json_is_false(json_object_get(json_object_get(earlier, "options"), "reset_schedule"));
    json_decref(earlier);
    if (!is_added) return LM_OK;
    return lm_refuse(
        err, "%s: its run began without --reset_schedule; leave that out to resume it, or use another --save_dir",
        run->options.save_dir);
}

/* A resumed run did not read these options, so the first job's values are the true ones. */
static void keep_first_options(json_t *settings, const json_t *earlier) {
    static const char *const names[] = {"model_config", "init_from", "continue_from", "reset_schedule"};
    for (int i = 0; i < LM_COUNT_OF(names); i++) {
        json_t *value = json_object_get(json_object_get(earlier, "options"), names[i]);
        if (value) json_object_set(json_object_get(settings, "options"), names[i], value);
    }
}

void lm_origin_record(json_t *settings, const lm_run *run, const json_t *earlier) {
    bool resumed = run->start == LM_START_RESUMED;
    json_t *recorded = resumed ? json_object_get(earlier, LM_SOURCE_KEY) : NULL;
    json_t *source = recorded ? json_incref(recorded) : lm_lineage_json(run);
    if (json_is_object(source)) json_object_set(settings, LM_SOURCE_KEY, source);
    json_decref(source);
    if (resumed) keep_first_options(settings, earlier);
    lm_named_source named = run->named_source;
    json_object_set_new(settings, LAST_NAMED,
                        named.path ? json_pack("{s:o}", named.option, lm_json_string(named.path)) : json_object());
}
