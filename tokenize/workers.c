/* Every worker does every step for a batch: read, encode, write. A file is read by one worker at a time, and its
 * batches are written in the order read. Inflating one file can feed only a few workers, so a worker that finds
 * every open file being read opens the next. Memory is one batch for each worker. */
#include "tokenize/workers.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

#include "common/base/log.h"

enum { WORKERS_PER_OPEN_FILE = 3 };
static const double QUIET_SECONDS = 2; /* so that a refusal of bad input is normally the only line */

typedef struct {
    /* Under the pool's lock. */
    bool being_read, exhausted;
    int64_t batches_read, batches_written;
    /* The reading worker's. */
    lm_source source;
    lm_text carry;
    /* The writing worker's. */
    lm_token_writer *writer;
    lm_tally tally;
} file_state;

typedef struct {
    const lm_tokenize_work *work;
    file_state *files;
    double start_time;
    pthread_mutex_t hdf5_lock;
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    int first_unread; /* files before it are exhausted */
    int file_limit;   /* files from here on are given up: the first that failed, or the count */
    lm_tally total;
    bool showed_progress;
    lm_status status;
    lm_error error;
    bool bad_record;
} worker_pool;

/* A batch's place, and what became of it. */
typedef struct {
    int file;
    int64_t number;
    bool last;
    lm_status status;
    lm_error error;
    bool bad_record;
} ticket;

/* The first file that can be read now; -1 if the worker must wait; file_limit or more if all are exhausted. */
static int choose_file(worker_pool *pool) {
    while (pool->first_unread < pool->file_limit && pool->files[pool->first_unread].exhausted)
        pool->first_unread++;
    if (pool->first_unread >= pool->file_limit) return pool->first_unread;
    int may_open = 1 + pool->work->threads / WORKERS_PER_OPEN_FILE;
    for (int i = pool->first_unread; i < pool->file_limit && may_open > 0; i++) {
        if (pool->files[i].exhausted) continue;
        if (!pool->files[i].being_read) return i;
        may_open--;
    }
    return -1;
}

static bool claim_batch(ticket *t, worker_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    for (t->file = choose_file(pool); t->file < 0; t->file = choose_file(pool))
        pthread_cond_wait(&pool->changed, &pool->lock);
    bool claimed = t->file < pool->file_limit;
    if (claimed) {
        pool->files[t->file].being_read = true;
        t->number = pool->files[t->file].batches_read++;
    }
    pthread_mutex_unlock(&pool->lock);
    return claimed;
}

static void close_input(file_state *file) {
    lm_source_close(&file->source);
    free(file->carry.data);
    file->carry = (lm_text){0};
}

static void read_batch(lm_batch *batch, ticket *t, worker_pool *pool) {
    file_state *file = &pool->files[t->file];
    const char *path = pool->work->plan->files[t->file].input;
    t->status = t->number == 0 ? lm_source_open(&file->source, path, &t->error) : LM_OK;
    if (!t->status) t->status = lm_batch_read(batch, &file->source, &file->carry, &t->error);
    t->last = t->status || file->source.ended;
    if (t->last) close_input(file);

    pthread_mutex_lock(&pool->lock);
    file->being_read = false;
    file->exhausted = t->last;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

/* False if the file was given up meanwhile. */
static bool await_turn(const ticket *t, worker_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    while (t->file < pool->file_limit && pool->files[t->file].batches_written < t->number)
        pthread_cond_wait(&pool->changed, &pool->lock);
    bool wanted = t->file < pool->file_limit;
    pthread_mutex_unlock(&pool->lock);
    return wanted;
}

static lm_status write_batch(const lm_batch *batch, ticket *t, worker_pool *pool) {
    const lm_tokenize_work *work = pool->work;
    const lm_planned_file *paths = &work->plan->files[t->file];
    file_state *file = &pool->files[t->file];
    lm_error *err = &t->error;
    lm_tally_add(&file->tally, &batch->tally);
    if (t->bad_record) return lm_refuse(err, "%s: line %" PRId64 ", %s", paths->input, file->tally.lines, err->message);
    LM_TRY(t->status);
    if (t->number == 0) LM_TRY(lm_token_writer_open(&file->writer, paths->bin, work->token_bytes, work->files, err));
    LM_TRY(lm_batch_write(batch, file->writer, err));
    if (!t->last) return LM_OK;
    if (file->tally.documents == 0)
        return lm_refuse(err, "%s: line 1: the file is empty or blank; download it again, or leave it out",
                         paths->input);

    pthread_mutex_lock(&pool->hdf5_lock);
    lm_status status = lm_token_writer_publish(file->writer, err);
    pthread_mutex_unlock(&pool->hdf5_lock);
    lm_token_writer_close(file->writer);
    file->writer = NULL;
    return status;
}

static void show_progress(worker_pool *pool, double fraction) {
    double seconds = lm_now() - pool->start_time;
    if (seconds < QUIET_SECONDS) return;
    pool->showed_progress = true;
    lm_progress(fraction, "%.0f%%  %s documents  %s tokens  %.0f MB/s  %s left", 100 * fraction,
                lm_count_text((double)pool->total.documents).text, lm_count_text((double)pool->total.tokens).text,
                (double)pool->total.text_bytes / seconds / 1e6, lm_duration_text(seconds * (1 / fraction - 1)).text);
}

static void end_turn(const lm_batch *batch, const ticket *t, worker_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->files[t->file].batches_written++;
    if (!t->status) {
        lm_tally_add(&pool->total, &batch->tally);
        double fraction = (double)pool->total.file_bytes / (double)pool->work->plan->input_bytes;
        if (fraction > 0 && fraction < 1) show_progress(pool, fraction);
    } else if (t->file < pool->file_limit) {
        pool->file_limit = t->file;
        pool->status = t->status;
        pool->error = t->error;
        pool->bad_record = t->bad_record;
    }
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

static void *run_worker(void *argument) {
    worker_pool *pool = argument;
    int32_t end_id = pool->work->files->special[LM_TOKEN_EOS].id;
    lm_encoder *encoder = lm_encoder_new(pool->work->tokenizer, LM_SPECIALS_PARSED);
    lm_batch batch = {0};
    for (ticket t; claim_batch(&t, pool);) {
        read_batch(&batch, &t, pool);
        t.bad_record = !t.status && lm_batch_encode(&batch, encoder, end_id, &t.error) != LM_OK;
        if (!await_turn(&t, pool)) continue;
        t.status = write_batch(&batch, &t, pool);
        end_turn(&batch, &t, pool);
    }
    lm_batch_free(&batch);
    lm_encoder_free(encoder);
    return NULL;
}

/* If the system grants fewer threads, those that started do all the work. */
static void run_workers(worker_pool *pool) {
    pthread_t *threads = lm_alloc(pool->work->threads, sizeof *threads);
    int started = 0;
    while (started + 1 < pool->work->threads && pthread_create(&threads[started], NULL, run_worker, pool) == 0)
        started++;
    run_worker(pool);
    for (int i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    free(threads);
}

lm_status lm_tokenize_files(lm_tally *total, const lm_tokenize_work *work, lm_error *err) {
    worker_pool pool = {.work = work,
                        .files = lm_alloc(work->plan->count, sizeof *pool.files),
                        .start_time = lm_now(),
                        .hdf5_lock = PTHREAD_MUTEX_INITIALIZER,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER,
                        .file_limit = work->plan->count};
    run_workers(&pool);
    for (int i = 0; i < work->plan->count; i++) {
        close_input(&pool.files[i]);
        lm_token_writer_close(pool.files[i].writer);
    }
    free(pool.files);
    /* Damaged gzip data inflates to broken records long before its checksum comes, and needs another remedy. */
    if (pool.bad_record) LM_TRY(lm_source_verify(work->plan->files[pool.file_limit].input, err));
    if (!pool.status && pool.showed_progress) show_progress(&pool, 1);
    *total = pool.total;
    *err = pool.error;
    return pool.status;
}
