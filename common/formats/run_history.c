#include "common/formats/run_history.h"

#include "common/base/files.h"
#include "common/base/memory.h"
#include "common/formats/save_dir.h"

enum { MAX_SAVE_DIR_DEPTH = 16, MAX_GENERATIONS = 100 };

static const char *text_of(const json_t *options, const char *name) {
    const char *text = json_string_value(json_object_get(options, name));
    return text ? text : "";
}

/* A relative path starts at the job's working directory, which is the folder from which --save_dir leads to the run. */
static lm_path as_the_job_saw(const char *save_dir, const json_t *options, const char *path) {
    const char *given = text_of(options, "save_dir");
    lm_path base = lm_path_of("%s", save_dir);
    for (int i = 0; i < MAX_SAVE_DIR_DEPTH && path[0] != '/' && given[0] != '/'; i++) {
        if (lm_same_file(lm_path_join(base.text, given).text, save_dir)) return lm_path_join(base.text, path);
        base = lm_path_join(base.text, "..");
    }
    return lm_path_of("%s", path);
}

static bool read_state(lm_training_state *state, const char *checkpoint) {
    return lm_checkpoint_has_state(checkpoint) && !lm_checkpoint_read_state(state, checkpoint, &(lm_error){0});
}

lm_path lm_history_find_parent(const char *save_dir, const json_t *options, int64_t step) {
    const char *path = text_of(options, "continue_from");
    if (!path[0] || step < 1) return (lm_path){""};
    lm_path checkpoint = as_the_job_saw(save_dir, options, path);
    if (!lm_checkpoint_has_state(checkpoint.text)) checkpoint = lm_checkpoint_path(checkpoint.text, step);
    lm_training_state state;
    if (!read_state(&state, checkpoint.text)) return (lm_path){""};
    json_decref(state.settings);
    return state.counts.step == step ? checkpoint : (lm_path){""};
}

/* A walk goes through one run. Generation 0 is the run that was asked for, and 1 is its parent. */
typedef struct {
    lm_history_reader reader;
    const char *save_dir;
    const json_t *settings;
    int64_t last_step;
    int generation;
    bool is_in_copy;   /* The lines come from the run's copy of its parents'. */
    bool seeks_parent; /* The run has no such copy, and its first line has yet to tell where it branched. */
    lm_status status;
    lm_error *err;
} walk;

static lm_status walk_to_checkpoint(lm_history_reader reader, const char *checkpoint, int generation, lm_error *err);

static bool take_line(void *context, json_t *line, int64_t step) {
    walk *w = context;
    bool is_evaluation = json_object_get(line, LM_PERPLEXITY_KEY) != NULL;
    if (w->seeks_parent) {
        w->seeks_parent = false;
        const json_t *options = json_object_get(w->settings, "options");
        lm_path parent = lm_history_find_parent(w->save_dir, options, is_evaluation || step < 1 ? step : step - 1);
        if (parent.text[0]) w->status = walk_to_checkpoint(w->reader, parent.text, w->generation + 1, w->err);
    }
    if (w->status || step > w->last_step) return true;
    if (is_evaluation && !json_object_get(line, LM_VAL_DATA_HASH_KEY)) {
        json_t *label = lm_label_of_unlabelled(w->settings);
        json_object_update_missing(line, label);
        json_decref(label);
    }
    w->status = w->reader.take(w->reader.context, line, step, w->is_in_copy || w->generation > 0, w->err);
    return true;
}

static lm_status walk_run(walk *w) {
    lm_line_reader lines = {.take = take_line, .context = w};
    lm_path copy = lm_path_join(w->save_dir, LM_PARENT_METRICS_FILE);
    w->is_in_copy = true;
    LM_TRY(lm_record_lines_read(&lines, copy.text, w->err));
    w->is_in_copy = false;
    w->seeks_parent = !lm_input_may_exist(copy.text) && w->generation < MAX_GENERATIONS;
    LM_TRY(lm_record_lines_read(&lines, lm_path_join(w->save_dir, LM_METRICS_FILE).text, w->err));
    return w->status;
}

static lm_status walk_to_checkpoint(lm_history_reader reader, const char *checkpoint, int generation, lm_error *err) {
    lm_training_state state;
    if (!read_state(&state, checkpoint)) return LM_OK;
    /* A run may have been made longer since it saved the checkpoint. */
    static const char *const lengths[] = {"num_training_steps", "max_train_tokens", "max_epochs"};
    for (int i = 0; i < LM_COUNT_OF(lengths); i++)
        json_object_del(state.settings, lengths[i]);
    json_t *settings;
    lm_path save_dir = lm_path_join(checkpoint, "..");
    lm_status status = lm_run_record_of_checkpoint(&settings, checkpoint, state.settings, err);
    if (settings)
        status = walk_run(&(walk){reader, save_dir.text, settings, state.counts.step, generation, .err = err});
    json_decref(settings);
    json_decref(state.settings);
    return status;
}

lm_status lm_history_read(lm_history_reader reader, const char *save_dir, const json_t *settings, int64_t last_step,
                          lm_error *err) {
    return walk_run(&(walk){reader, save_dir, settings, last_step, .err = err});
}

lm_status lm_history_read_to_checkpoint(lm_history_reader reader, const char *checkpoint, lm_error *err) {
    return walk_to_checkpoint(reader, checkpoint, 1, err);
}
