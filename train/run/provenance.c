#include "train/run/provenance.h"

#include "common/base/memory.h"
#include "common/formats/run_record.h"
#include "common/formats/save_dir.h"

/* This key has the last job's --init_from or --continue_from, as {option: path}, or {} if it gave neither. It differs
 * from "options" where that job named its own save_dir or a moved source, or began a phase with --reset_schedule. */
static const char LAST_NAMED[] = "last_named_source";

static lm_named_source named_in(const json_t *options) {
    const char *init_from = json_string_value(json_object_get(options, "init_from"));
    return lm_start_named_source(init_from, json_string_value(json_object_get(options, "continue_from")));
}

static bool names_same_path(lm_named_source recorded, lm_named_source now) {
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
static lm_status identify_named(json_t **identity, const lm_start *start, lm_error *err) {
    lm_readers reader = lm_lone_reader;
    reader.checks_sizes_only = true;
    lm_model_source source = {0};
    lm_path folder;
    lm_status status = lm_model_source_find(&folder, start->named.path, LM_CHECKPOINT_WEIGHTS, reader, err);
    if (!status) status = lm_model_source_open(&source, folder.text, err);
    if (!status && !lm_model_config_difference(&source.config, &start->source.config))
        status = identify(identity, &source, err);
    lm_model_source_close(&source);
    return status == LM_BAD_INPUT ? LM_OK : status;
}

static bool continues(lm_named_source named) {
    return named.path && strcmp(named.option, "continue_from") == 0;
}

/* A command is also honoured if it names the first weights at another path, or the checkpoint that is resumed. */
static lm_status names_same_weights(bool *same, const lm_start *start, const char *save_dir, lm_error *err) {
    lm_named_source now = start->named, began = named_in(json_object_get(start->last_settings, "options"));
    *same = continues(now) && lm_same_file(now.path, save_dir);
    if (*same || !now.path) return LM_OK;
    json_t *identity = NULL;
    LM_TRY(identify_named(&identity, start, err));
    const json_t *first = json_object_get(start->last_settings, LM_SOURCE_KEY);
    *same =
        identity && ((began.path && first && strcmp(began.option, now.option) == 0 && same_identity(identity, first)) ||
                     (continues(now) && same_identity(identity, start->source_identity)));
    json_decref(identity);
    return LM_OK;
}

static lm_status refuse_other_source(const lm_start *start, const char *save_dir, lm_named_source began,
                                     lm_error *err) {
    lm_named_source now = start->named;
    if (continues(now) && lm_same_file(lm_path_folder(now.path).text, save_dir))
        return lm_refuse(
            err,
            "%s: its run goes on from %s, not from --continue_from %s; to go back to that checkpoint, give "
            "a new --save_dir, or to resume, give --continue_from %s",
            save_dir, lm_path_name(start->source.folder.text).text, now.path, save_dir);
    lm_path was = began.path ? lm_path_of("--%s %s", began.option, began.path) : lm_path_of("random weights");
    lm_path is = now.path ? lm_path_of("--%s %s", now.option, now.path) : lm_path_of("random weights");
    lm_path remedy = began.path ? lm_path_of("give that option") : lm_path_of("leave --%s out", now.option);
    return lm_refuse(err, "%s: its run began from %s, not from %s; %s to resume it, or use another --save_dir",
                     save_dir, was.text, is.text, remedy.text);
}

static lm_status check_same_source(const lm_start *start, const char *save_dir, lm_error *err) {
    const json_t *options = json_object_get(start->last_settings, "options"),
                 *last = json_object_get(start->last_settings, LAST_NAMED);
    lm_named_source now = start->named, began = named_in(options);
    if (names_same_path(began, now) || (last && names_same_path(named_in(last), now))) return LM_OK;
    /* A phase that began in place overwrote the run's first options, so only LAST_NAMED can speak against a command. */
    if (began_in_place(options) && (!last || !now.path)) return LM_OK;
    bool same;
    LM_TRY(names_same_weights(&same, start, save_dir, err));
    return same ? LM_OK : refuse_other_source(start, save_dir, began, err);
}

/* This adds to the source's identity the run that saved it, and the runs before that one. */
static lm_status read_source_runs(lm_start *start, lm_error *err) {
    if (!start->source.is_checkpoint) return LM_OK;
    json_t *model = lm_model_config_identity(&start->source.config), *runs;
    lm_status status = lm_source_runs_read(&runs, start->source.folder.text, model, err);
    if (runs) json_object_set_new(start->source_identity, LM_SOURCE_RUNS_KEY, runs);
    json_decref(model);
    return status;
}

/* A checkpoint that was copied without its settings.json has no provenance to compare with, and resumes. */
static lm_status identify_and_check(lm_start *start, const char *save_dir, lm_error *err) {
    LM_TRY(identify(&start->source_identity, &start->source, err));
    LM_TRY(read_source_runs(start, err));
    return json_object_get(start->last_settings, "options") ? check_same_source(start, save_dir, err) : LM_OK;
}

lm_status lm_provenance_check(lm_start *start, const lm_train_options *o, const lm_comm *comm, lm_error *err) {
    if (start->kind == LM_START_RANDOM || (start->kind != LM_START_RESUMED && o->plan)) return LM_OK;
    return lm_agree(comm, comm->rank == 0 ? identify_and_check(start, o->save_dir, err) : LM_OK, err);
}

/* Weights from further back are known by their hash alone. */
enum { MAX_SOURCE_RUNS = 100 };

static json_t *source_of(const lm_start *start, const lm_train_options *o, bool is_same_run) {
    if (start->kind == LM_START_RANDOM) return json_null();
    json_t *runs = json_copy(json_object_get(start->source_identity, LM_SOURCE_RUNS_KEY)), *source;
    if (is_same_run) { /* The first of the runs is then this one. */
        source = json_copy(json_object_get(json_array_get(runs, 0), LM_SOURCE_KEY));
        json_array_remove(runs, 0);
    } else {
        source = json_copy(start->source_identity);
        json_object_del(source, LM_SOURCE_RUNS_KEY); /* It comes last, so that a resumed run writes the same bytes. */
        bool is_continued = start->kind == LM_START_CONTINUED;
        json_object_set_new(source, LM_CONTINUED_KEY, json_boolean(is_continued));
        json_object_set_new(source, "reset_schedule", json_boolean(is_continued && o->reset_schedule));
        json_array_remove(runs, MAX_SOURCE_RUNS);
    }
    if (json_array_size(runs) > 0) json_object_set(source, LM_SOURCE_RUNS_KEY, runs);
    json_decref(runs);
    return source;
}

json_t *lm_provenance_of_checkpoints(const lm_start *start, const lm_train_options *o, const json_t *settings) {
    const json_t *trunk = json_array_get(json_object_get(start->source_identity, LM_SOURCE_RUNS_KEY), 0);
    bool goes_on_unchanged = start->kind == LM_START_CONTINUED && !o->reset_schedule &&
                             json_equal(settings, json_object_get(trunk, "options"));
    return source_of(start, o, start->kind == LM_START_RESUMED || goes_on_unchanged);
}

/* A resumed run did not read these options, so the first job's values are the true ones. */
static void keep_first_options(json_t *settings, const json_t *earlier) {
    static const char *const names[] = {"model_config", "init_from", "continue_from", "reset_schedule"};
    for (int i = 0; i < LM_COUNT_OF(names); i++) {
        json_t *value = json_object_get(json_object_get(earlier, "options"), names[i]);
        if (value) json_object_set(json_object_get(settings, "options"), names[i], value);
    }
}

void lm_provenance_record(json_t *settings, const lm_start *start, const lm_train_options *o) {
    const json_t *earlier = start->last_settings;
    bool resumed = start->kind == LM_START_RESUMED;
    json_t *recorded = resumed ? json_object_get(earlier, LM_SOURCE_KEY) : NULL;
    json_t *source = recorded ? json_incref(recorded) : source_of(start, o, resumed);
    if (json_is_object(source)) json_object_set(settings, LM_SOURCE_KEY, source);
    json_decref(source);
    if (resumed) keep_first_options(settings, earlier);
    lm_named_source named = start->named;
    json_object_set_new(settings, LAST_NAMED,
                        named.path ? json_pack("{s:o}", named.option, lm_json_string(named.path)) : json_object());
}
