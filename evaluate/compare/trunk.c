#include "evaluate/compare/trunk.h"

#include "common/formats/run_record.h"
#include "common/formats/save_dir.h"
#include "common/formats/source_runs.h"

enum { MAX_SAVE_DIR_DEPTH = 16 };

/* A relative path starts at the job's working directory, which is the folder from which --save_dir leads to the run. */
static lm_path as_the_job_saw(const lm_record *run, const char *path) {
    const char *save_dir = lm_text_in(run->options, "save_dir");
    lm_path base = lm_path_of("%s", run->path);
    for (int i = 0; i < MAX_SAVE_DIR_DEPTH && path[0] != '/' && save_dir[0] != '/'; i++) {
        if (lm_same_file(lm_path_join(base.text, save_dir).text, run->path)) return lm_path_join(base.text, path);
        base = lm_path_join(base.text, "..");
    }
    return lm_path_of("%s", path);
}

static bool is_checkpoint_of_step(const char *folder, int64_t step) {
    lm_training_state state;
    if (!lm_checkpoint_has_state(folder) || lm_checkpoint_read_state(&state, folder, &(lm_error){0})) return false;
    json_decref(state.settings);
    return state.counts.step == step;
}

/* The branch's first line of metrics tells the step at which it left its trunk. */
json_t *lm_trace_trunk(const lm_record *run) {
    const char *path = lm_text_in(run->options, "continue_from");
    int64_t step = run->first_update - 1;
    if (!path[0] || step < 1) return NULL;
    lm_path checkpoint = as_the_job_saw(run, path);
    if (!lm_checkpoint_has_state(checkpoint.text)) checkpoint = lm_checkpoint_path(checkpoint.text, step);
    json_t *runs;
    if (!is_checkpoint_of_step(checkpoint.text, step) ||
        lm_source_runs_read(&runs, checkpoint.text, run->model, &(lm_error){0}) || !runs)
        return NULL;
    return json_pack("{s:I, s:b, s:b, s:o}", "update_step", (json_int_t)step, LM_CONTINUED_KEY, true, "reset_schedule",
                     json_is_true(json_object_get(run->options, "reset_schedule")), LM_SOURCE_RUNS_KEY, runs);
}
