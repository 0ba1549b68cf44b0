#include "train/checkpoint/checkpointer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"

/* A checkpoint that is saved while steps are being skipped for NaN may hold diverged weights, so it never causes an
 * older one to be deleted. */
static void delete_surplus(lm_checkpointer *c, lm_progress_counts counts) {
    int64_t keep = c->options->keep_only_last_model ? 1 : c->options->keep_checkpoints;
    if (keep > 0 && counts.consecutive_bad_steps == 0)
        lm_save_dir_keep_newest(&c->kept, c->lease->folder.text, c->saved_step, keep);
}

lm_status lm_checkpointer_tidy(lm_checkpointer *c, bool starts_in_save_dir, lm_progress_counts counts, lm_error *err) {
    lm_save_dir_clear_leftovers(c->lease->folder.text);
    if (!starts_in_save_dir) return LM_OK;
    LM_TRY(lm_save_dir_set_aside_after(c->lease->folder.text, c->saved_step, err));
    delete_surplus(c, counts);
    return LM_OK;
}

/* A periodic checkpoint waits while steps are being skipped for NaN, since the weights may have diverged. */
bool lm_checkpointer_is_due(const lm_checkpointer *c, lm_progress_counts counts, bool interval_has_passed) {
    int64_t every = c->options->save_every;
    bool is_time = interval_has_passed || (every > 0 && counts.step / every > c->saved_step / every);
    return is_time && counts.consecutive_bad_steps == 0;
}

/* The save of a job's last step has no steps to hide behind. */
static bool has_periodic_save_ahead(const lm_checkpointer *c, int64_t last_step) {
    const lm_train_options *o = c->options;
    int64_t end = o->stop_after > c->saved_step ? lm_min(o->stop_after, last_step) : last_step;
    return o->checkpoint_interval > 0 ||
           (o->save_every > 0 && (end - 1) / o->save_every > c->saved_step / o->save_every);
}

static lm_tensor_writer *writer_of(lm_checkpointer *c) {
    if (!c->writer) c->writer = lm_tensor_writer_open(c->optimizer);
    return c->writer;
}

/* The main thread parses the tokenizer, since what that leaves in another thread's heap would count towards max_memory.
 */
static lm_status prepare_tokenizer(lm_checkpointer *c, lm_error *err) {
    if (c->comm->rank != 0 || !c->tokenizer->json || c->prepared_tokenizer.config) return LM_OK;
    return lm_tokenizer_files_prepare(&c->prepared_tokenizer, c->tokenizer, err);
}

static void reserve_or_explain(lm_checkpointer *c) {
    lm_error reason;
    lm_snapshot_request request = {lm_tensor_writer_snapshot_bytes(writer_of(c)), c->snapshot_limit, c->growth};
    if (lm_snapshot_reserve(&c->snapshot, request, c->comm, &reason))
        lm_log("saves pause the training until they are on disk, as there is no room for a copy of the state: %s",
               reason.message);
}

void lm_checkpointer_reserve(lm_checkpointer *c, int64_t last_step, int64_t growth) {
    if (!c->options->background_save || !has_periodic_save_ahead(c, last_step)) return;
    double started = lm_now();
    lm_watchdog_enter("the reserving of memory for saves", -1);
    lm_watchdog_allow_slow_work();
    c->growth = growth;
    prepare_tokenizer(c, &(lm_error){0}); /* The first save would meet a failure again, and report it. */
    reserve_or_explain(c);
    if (c->snapshot.memory)
        lm_log("saves are written in the background, from a copy in host memory; this rank reserved %s in %s",
               lm_bytes_text((double)c->snapshot.bytes).text, lm_duration_text(lm_now() - started).text);
}

/* Rank 0 calls this once all ranks' files are on disk. */
static lm_status publish(lm_checkpointer *c, lm_error *err) {
    lm_save *save = &c->save;
    const char *draft = save->draft.text;
    LM_TRY(lm_model_config_save(&save->config, lm_path_join(draft, LM_CONFIG_FILE).text, lm_float_dtype_names[LM_F32],
                                err));
    if (c->tokenizer->json) LM_TRY(lm_tokenizer_files_save_prepared(&c->prepared_tokenizer, draft, err));
    LM_TRY(lm_checkpoint_write_state(draft, &save->state, save->checksums, save->units, err));
    LM_TRY(lm_lease_check(c->lease, lm_save_dir_publish(c->lease->folder.text, c->saved_step, err), err));
    double seconds = lm_now() - save->started;
    lm_log("saved %s in %s, with a pause of %.3fs", lm_checkpoint_path(c->options->save_dir, c->saved_step).text,
           lm_duration_text(seconds).text, save->is_in_background ? save->pause_seconds : seconds);
    delete_surplus(c, save->state.counts);
    return LM_OK;
}

/* A stage's work uses neither MPI nor the device. A lone rank has nobody to wait for, and does both stages at once. */
static void work(lm_checkpointer *c) {
    lm_save *save = &c->save;
    lm_save_work *w = &save->work;
    if (save->stage == LM_SAVE_WRITING)
        w->status = lm_tensor_writer_write(c->writer, c->snapshot.memory, save->draft.text, save->checksums, &w->error);
    bool publishes = save->stage == LM_SAVE_PUBLISHING || c->comm->world_size == 1;
    if (!w->status && publishes && c->comm->rank == 0) w->status = publish(c, &w->error);
    w->seconds = lm_now() - w->started;
}

static void *work_in_background(void *checkpointer) {
    lm_checkpointer *c = checkpointer;
    work(c);
    c->save.work.is_done = true;
    return NULL;
}

/* The main thread does the work itself if it would only wait. If no thread can be started, the work is left undone. */
static void start_work(lm_checkpointer *c, bool waits) {
    lm_save_work *w = &c->save.work;
    bool is_idle = c->save.stage == LM_SAVE_PUBLISHING && c->comm->rank != 0;
    w->started = lm_now();
    if (waits || is_idle) {
        work(c);
        w->is_started = true;
        w->is_done = true;
    } else {
        w->is_started = w->has_thread = pthread_create(&w->thread, NULL, work_in_background, c) == 0;
    }
}

static void join(lm_save_work *w) {
    if (w->has_thread) pthread_join(w->thread, NULL);
    w->has_thread = false;
}

/* Every rank but a file's writer adds 0 to its checksum. */
static void enter_publishing(lm_checkpointer *c) {
    lm_save *save = &c->save;
    lm_comm_all_reduce(c->comm, save->checksums, (int64_t)save->units * LM_CHECKPOINT_PARTS, LM_I64, LM_REDUCE_SUM);
    save->stage = LM_SAVE_PUBLISHING;
    save->work = (lm_save_work){0};
}

/* All ranks have the same `status`, and none of them is writing any more. */
static lm_status conclude(lm_checkpointer *c, lm_status status, lm_error *err) {
    lm_save *save = &c->save;
    free(save->checksums);
    save->checksums = NULL;
    save->stage = LM_SAVE_OVER;
    if (!status) return LM_OK;
    lm_watchdog_allow_slow_work();
    if (c->comm->rank == 0) {
        status = lm_lease_check(c->lease, status, err);
        lm_remove_tree(save->draft.text);
    }
    return lm_agree(c->comm, status, err);
}

typedef enum { ALL_ARE_DONE, ONE_IS_WORKING, ONE_LACKS_A_THREAD } stage_progress;

/* This returns how far the ranks are with the stage's work, and adds the slowest one's time so far to the save's. */
static stage_progress pool_progress(lm_checkpointer *c) {
    lm_save *save = &c->save;
    bool is_done = save->work.is_done;
    stage_progress own = is_done ? ALL_ARE_DONE : save->work.is_started ? ONE_IS_WORKING : ONE_LACKS_A_THREAD;
    double most[] = {own, is_done ? save->work.seconds : lm_now() - save->work.started};
    lm_comm_all_reduce(c->comm, most, LM_COUNT_OF(most), LM_F64, LM_REDUCE_MAX);
    save->seconds += most[1] - save->work.pooled_seconds;
    save->work.pooled_seconds = most[1];
    return (stage_progress)most[0];
}

/* If one rank has to do its work in the main thread, all wait for the save, so that all have the slow time-out. */
lm_status lm_checkpointer_advance(lm_checkpointer *c, bool waits, lm_error *err) {
    lm_save *save = &c->save;
    while (lm_checkpointer_is_saving(c)) {
        lm_watchdog_enter("the save of step", c->saved_step);
        if (waits) lm_watchdog_allow_slow_work();
        if (!save->work.is_started) start_work(c, waits);
        if (waits) join(&save->work);
        stage_progress progress = pool_progress(c);
        if (progress == ONE_IS_WORKING) break;
        if (progress == ONE_LACKS_A_THREAD) {
            lm_log("warning: the save of step %" PRId64 " pauses the training, as a rank cannot start a thread for it; "
                   "raise ulimit -u",
                   c->saved_step);
            save->is_in_background = false;
            waits = true;
            continue;
        }
        join(&save->work);
        lm_status status = lm_agree(c->comm, save->work.status, &save->work.error);
        if (status) *err = save->work.error;
        if (status || save->stage == LM_SAVE_PUBLISHING || c->comm->world_size == 1) return conclude(c, status, err);
        enter_publishing(c);
    }
    return LM_OK;
}

static lm_status take_tensors(lm_checkpointer *c, lm_error *err) {
    lm_save *save = &c->save;
    const char *draft = save->draft.text;
    lm_status status = prepare_tokenizer(c, err);
    /* The folders above the draft are not made, since that would bring a lost lease back. */
    if (!status && c->comm->rank == 0 && mkdir(draft, 0777) != 0) status = lm_write_failure(draft, err);
    LM_TRY(lm_agree(c->comm, status, err));
    return save->is_in_background ? lm_tensor_writer_gather(writer_of(c), c->snapshot.memory, err)
                                  : lm_tensor_writer_stream(writer_of(c), draft, save->checksums, err);
}

lm_status lm_checkpointer_save(lm_checkpointer *c, lm_save_request request, lm_error *err) {
    assert(!lm_checkpointer_is_saving(c));
    const lm_model *model = c->optimizer->model;
    lm_save *save = &c->save;
    lm_watchdog_allow_slow_work();
    if (c->snapshot.memory && !request.is_last) reserve_or_explain(c);
    c->saved_step = request.counts.step;
    *save = (lm_save){.stage = LM_SAVE_WRITING,
                      .is_in_background = c->snapshot.memory && !request.is_last,
                      .state = {request.counts, request.loss_scale, c->settings, c->options->schedule.origin, c->source,
                                &c->prepared_tokenizer.checksum},
                      .config = model->config,
                      .draft = lm_checkpoint_draft_path(c->lease->folder.text, c->saved_step),
                      .units = model->parameters.unit_count,
                      .checksums = lm_alloc(model->parameters.unit_count, sizeof(lm_unit_checksums)),
                      .started = request.started};
    lm_status status = take_tensors(c, err);
    if (status) return conclude(c, status, err);
    save->seconds = save->pause_seconds = lm_now() - save->started;
    if (save->is_in_background) return LM_OK;
    enter_publishing(c);
    return lm_checkpointer_advance(c, true, err);
}

void lm_checkpointer_close(lm_checkpointer *c) {
    assert(!lm_checkpointer_is_saving(c));
    lm_snapshot_free(&c->snapshot);
    lm_tensor_writer_close(c->writer);
    free(c->kept.items);
    json_decref(c->prepared_tokenizer.config);
    json_decref(c->settings);
    json_decref(c->source);
    *c = (lm_checkpointer){0};
}
