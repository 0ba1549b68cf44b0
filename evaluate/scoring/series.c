#include "evaluate/scoring/series.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/results.h"

const lm_option lm_series_option_table[] = {
    {LM_OPTION(lm_series_options, checkpoint, LM_OPT_TEXT), NULL,
     "a model_<step> folder, a save_dir (its newest checkpoint), or a Hugging Face folder or hub name", "DIR",
     .required = true},
    {LM_OPTION(lm_series_options, all_checkpoints, LM_OPT_SWITCH), NULL,
     "score every checkpoint of the save_dir, oldest first. A damaged or diverged one is skipped, and the exit status "
     "is then 1"},
    {LM_OPTION(lm_series_options, tokenizer_path, LM_OPT_TEXT), NULL,
     "tokenize text with this tokenizer's file, folder or hub name, in place of the model's own", "PATH"},
    {LM_OPTION(lm_series_options, json, LM_OPT_SWITCH), NULL,
     "print each line as a JSON object. With --all_checkpoints, it also has the keys checkpoint, update_step and "
     "tokens_seen"},
    {NULL},
};

static void print_numbers(json_t *figures) {
    const char *name, *gap = "";
    json_t *value;
    json_object_foreach(figures, name, value) {
        if (json_is_integer(value)) printf("%s%s %" PRId64, gap, name, (int64_t)json_integer_value(value));
        if (json_is_real(value))
            printf("%s%s %.*f", gap, name, strstr(name, "perplexity") ? 4 : 6, json_real_value(value));
        gap = "  ";
    }
    putchar('\n');
}

/* This takes over the figures. */
static lm_status print(json_t *figures, bool as_json, const lm_comm *comm, lm_error *err) {
    if (comm->rank == 0 && as_json) lm_print_json(json_incref(figures), 0);
    if (comm->rank == 0 && !as_json) print_numbers(figures);
    json_decref(figures);
    return lm_agree(comm, lm_flush_results(err), err);
}

static lm_status run_one(const lm_series_options *options, lm_series_task task, lm_loading *loading,
                         const lm_comm *comm, lm_error *err) {
    json_t *figures = NULL;
    LM_TRY(lm_loading_plan(loading, options->checkpoint, comm, err));
    LM_TRY(task.prepare(task.context, err));
    LM_TRY(task.score(&figures, task.context, err));
    return print(figures, options->json, comm, err);
}

/* The newest step comes first. */
typedef struct {
    int64_t *items;
    int64_t count, capacity;
} step_list;

static lm_status list_steps(step_list *steps, const char *save_dir, const lm_comm *comm, lm_error *err) {
    for (int64_t step = INT64_MAX;;) {
        LM_TRY(lm_save_dir_step_below(&step, save_dir, lm_readers_of(comm), err));
        if (step < 0) break;
        steps->items = lm_grow(steps->items, &steps->capacity, steps->count + 1, sizeof *steps->items);
        steps->items[steps->count++] = step;
    }
    if (steps->count > 0) return LM_OK;
    return lm_refuse(err, "%s: %s; give --all_checkpoints the save_dir of a run", save_dir,
                     lm_path_exists(save_dir) ? "holds no model_<step> folder" : "no such folder");
}

static void add_progress(json_t *figures, const char *folder, int64_t step) {
    lm_training_state state = {0};
    lm_error unused;
    json_object_set_new(figures, "update_step", json_integer(step));
    if (lm_checkpoint_read_state(&state, folder, &unused) == LM_OK)
        json_object_set_new(figures, "tokens_seen", json_integer(state.counts.tokens_seen));
    json_decref(state.settings);
    json_object_set_new(figures, "checkpoint", lm_json_string(folder));
}

static lm_status run_steps(const step_list *steps, const lm_series_options *options, lm_series_task task,
                           lm_loading *loading, const lm_comm *comm, lm_error *err) {
    int64_t skipped = 0;
    bool is_prepared = false;
    LM_TRY(lm_loading_open_device(loading, comm, err));
    for (int64_t i = steps->count - 1; i >= 0; i--) {
        lm_path folder = lm_checkpoint_path(options->checkpoint, steps->items[i]);
        json_t *figures = NULL;
        lm_loading_unload(loading);
        lm_status status = lm_loading_plan(loading, folder.text, comm, err);
        if (!status) {
            if (!is_prepared) LM_TRY(task.prepare(task.context, err));
            status = task.score(&figures, task.context, err);
            if (loading->device_is_faulty) return status;
            /* What the first model refuses is the options or the data, and the others would refuse it too. */
            if (status == LM_BAD_INPUT && !is_prepared) return status;
            is_prepared = true;
        }
        if (status) {
            lm_log("skipping %s: %s", folder.text, err->message);
            skipped++;
            continue;
        }
        add_progress(figures, folder.text, steps->items[i]);
        LM_TRY(print(figures, options->json, comm, err));
    }
    if (skipped == 0) return LM_OK;
    return lm_fail(err, "%s: %" PRId64 " of %" PRId64 " checkpoints could not be scored; see the lines above",
                   options->checkpoint, skipped, steps->count);
}

lm_status lm_series_run(const lm_series_options *options, lm_series_task task, lm_loading *loading, const lm_comm *comm,
                        lm_error *err) {
    if (!options->all_checkpoints) return run_one(options, task, loading, comm, err);
    step_list steps = {0};
    lm_status status = list_steps(&steps, options->checkpoint, comm, err);
    if (!status) status = run_steps(&steps, options, task, loading, comm, err);
    free(steps.items);
    return status;
}
