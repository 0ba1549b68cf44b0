/* A batch is read, encoded and written. A file is read by one worker at a time, and so is it written, in the order
 * read, but no worker waits to do either: reading keeps a short queue ahead of the encoding, and a batch that is
 * encoded early is left for the worker that writes the one before. Inflating one file can feed only a few workers, so
 * one that finds every open file being read opens the next. */
#include "tokenize/workers.h"

#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "common/base/log.h"
#include "common/documents/reader.h"
#include "kernels/counts.h"
#include "tokenize/batch.h"
#include "tokenize/ownership.h"
#include "tokenize/threads.h"

enum {
    WORKERS_PER_OPEN_FILE = 3,
    JOBS_PER_WORKER = 3,
    /* No batch is read while this much text is under way, so long records go a few at a time, or alone. */
    BYTES_PER_WORKER = 1 << 20,
    LEAST_BYTES = 16 << 20,
};

typedef struct file_state file_state;

typedef struct job {
    lm_tokenize_batch batch;
    file_state *file;
    int64_t number;
    int64_t file_bytes; /* The batch took this much of the stored file. */
    bool is_last;
    bool has_bad_record; /* An overlong record does not count, as it is refused without reading on. */
    lm_status status;
    lm_error error;
    TAILQ_ENTRY(job) link;
} job;

typedef TAILQ_HEAD(, job) job_list;

/* This is one input on its way to a token file. One thread may read a batch of it while another writes an earlier one.
 */
struct file_state {
    lm_planned_file *planned;
    int64_t number; /* This is its index in the plan. */
    /* The reading thread has these two. The origin is for the writer of the last batch. */
    lm_reader reader;
    lm_token_origin origin;
    /* The writing thread has these. */
    lm_token_writer *writer;
    lm_findings found;
    int64_t text_bytes, tokens;
    /* The pool's lock guards the rest. */
    bool being_read;
    int64_t jobs_read, jobs_written;
    job_list encoded;
    TAILQ_ENTRY(file_state) link;
};

/* The last batch, or a failure, closes the input. */
static lm_status read_batch(job *j, const lm_tokenize_work *work, lm_error *err) {
    file_state *file = j->file;
    lm_chunk *chunk = &j->batch.chunk;
    lm_reader *reader = &file->reader;
    lm_token_origin *origin = &file->origin;
    const lm_planned_file *planned = file->planned;
    bool is_first = !reader->path;
    lm_status status = is_first ? lm_reader_open(reader, planned->input->path, work->reading, err) : LM_OK;
    if (!status && is_first && planned->is_divided) {
        if (reader->table.groups == planned->groups)
            lm_reader_select(reader, planned->first_group, planned->end_group);
        else
            status = lm_fail(err, "%s: has changed since the run began; run it again", planned->input->path);
    }
    if (!status) status = lm_reader_next(chunk, reader, err);
    j->file_bytes = status ? 0 : lm_reader_position(reader) - origin->input_bytes;
    origin->input_bytes += j->file_bytes;
    if (!status && chunk->is_last) {
        origin->input_checksum = lm_reader_checksum(reader);
        origin->settings = lm_settings_hash(work, chunk->form);
        file->planned->form = chunk->form;
    }
    if (status || chunk->is_last) lm_reader_close(reader);
    return status;
}

static lm_status publish(file_state *file, const lm_tokenize_work *work, lm_error *err) {
    lm_flaws flaws = file->found.flaws;
    LM_TRY(lm_publish_output(file->writer, file->planned, file->origin, &flaws, work, err));
    file->planned->counts = (lm_text_counts){1, file->found.documents, file->text_bytes, file->tokens, flaws};
    return LM_OK;
}

/* The batches come in the order read. `status` is that of the batch's reading and encoding, with its message in `err`.
 * After the last batch the output is published, or the input is skipped, and the planned file has its counts. */
static lm_status write_batch(file_state *file, const lm_tokenize_work *work, const lm_tokenize_batch *batch,
                             lm_status status, lm_error *err) {
    const lm_chunk *chunk = &batch->chunk;
    if (!status) {
        lm_findings_add(&file->found, &batch->found);
        file->text_bytes += batch->text_bytes;
        file->tokens += batch->ids.count;
        status = lm_chunk_check_encoding(chunk, &file->found, chunk->is_last, err);
        if (!status && chunk->is_last) status = lm_chunk_conclude(chunk, &file->found, file->planned->is_divided, err);
    }
    if (status) return lm_drop_input(&file->planned->counts.flaws, status, work->reading, err);

    if (!file->writer)
        LM_TRY(lm_token_writer_open(&file->writer, file->planned->bin, work->token_bytes, work->files, err));
    LM_TRY(lm_tokenize_batch_write(batch, file->writer, err));
    return chunk->is_last ? publish(file, work, err) : LM_OK;
}

/* This leaves nothing on disk that was not published. */
static void close_file(file_state *file) {
    lm_reader_close(&file->reader);
    lm_token_writer_close(file->writer);
}

/* The functions below are called with the lock, and let go of it while they work. */
typedef struct {
    const lm_tokenize_work *work;
    double start_time;
    int64_t input_bytes; /* All the files to do have this size, which is -1 with a pipe among them. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    TAILQ_HEAD(, file_state) open; /* These have more to read. */
    int open_count;
    int64_t next_file;
    int64_t file_limit; /* Files from here on are given up. It is the first that failed, or the count. */
    job_list spare, to_encode;
    int64_t jobs_ahead; /* These are being read, or waiting to be encoded. */
    int64_t jobs_under_way, bytes_under_way, byte_limit;
    int64_t last_job_bytes;                            /* This stands for those of a job that is being read. */
    int64_t file_bytes, documents, text_bytes, tokens; /* These have been written so far. */
    bool showed_progress;
    lm_status status;
    lm_error error;
    bool has_bad_record;
} worker_pool;

static bool has_unopened(worker_pool *pool) {
    while (pool->next_file < pool->file_limit && pool->work->plan->files[pool->next_file].is_finished)
        pool->next_file++;
    return pool->next_file < pool->file_limit;
}

static bool may_read_ahead(const worker_pool *pool) {
    int64_t workers = pool->work->threads;
    return pool->jobs_ahead < workers && pool->jobs_under_way < JOBS_PER_WORKER * workers &&
           pool->bytes_under_way < pool->byte_limit;
}

/* The result is NULL if none is to be read now. */
static file_state *choose_file(worker_pool *pool) {
    if (!may_read_ahead(pool)) return NULL;
    file_state *file;
    TAILQ_FOREACH(file, &pool->open, link) {
        if (!file->being_read && file->number < pool->file_limit) return file;
    }
    if (pool->open_count > pool->work->threads / WORKERS_PER_OPEN_FILE || !has_unopened(pool)) return NULL;
    file = lm_alloc(1, sizeof *file);
    file->number = pool->next_file++;
    file->planned = &pool->work->plan->files[file->number];
    TAILQ_INIT(&file->encoded);
    TAILQ_INSERT_TAIL(&pool->open, file, link);
    pool->open_count++;
    return file;
}

static bool has_more_to_read(worker_pool *pool) {
    return has_unopened(pool) || (pool->open_count > 0 && TAILQ_FIRST(&pool->open)->number < pool->file_limit);
}

static job *take_first(job_list *list) {
    job *first = TAILQ_FIRST(list);
    if (first) TAILQ_REMOVE(list, first, link);
    return first;
}

/* This wakes one worker, which does the same if it finds work. Waking all would crowd the lock when reading is the
 * limit. */
static void unlock_and_wake(worker_pool *pool) {
    pthread_cond_signal(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

static void read_job(worker_pool *pool, file_state *file) {
    job *j = take_first(&pool->spare);
    if (!j) j = lm_alloc(1, sizeof *j);
    j->file = file;
    j->number = file->jobs_read++;
    file->being_read = true;
    pool->jobs_ahead++;
    pool->jobs_under_way++;
    int64_t expected_bytes = pool->last_job_bytes;
    pool->bytes_under_way += expected_bytes;

    unlock_and_wake(pool);
    j->status = read_batch(j, pool->work, &j->error);
    j->is_last = j->status || j->batch.chunk.is_last;
    pthread_mutex_lock(&pool->lock);

    file->being_read = false;
    pool->bytes_under_way += j->batch.chunk.bytes.bytes - expected_bytes;
    if (j->batch.chunk.frame_count > 0) pool->last_job_bytes = j->batch.chunk.bytes.bytes;
    TAILQ_INSERT_TAIL(&pool->to_encode, j, link);
    if (!j->is_last) return;
    TAILQ_REMOVE(&pool->open, file, link);
    pool->open_count--;
}

static void show_progress(worker_pool *pool, bool is_end) {
    double seconds = lm_now() - pool->start_time, fraction = (double)pool->file_bytes / (double)pool->input_bytes;
    bool is_due = is_end ? pool->showed_progress : pool->work->shows_progress && seconds > LM_SECONDS_BEFORE_PROGRESS;
    if (!is_due) return;
    pool->showed_progress = true;
    lm_path counts = lm_path_of("%s documents  %s tokens  %.0f MB/s", lm_count_text((double)pool->documents).text,
                                lm_count_text((double)pool->tokens).text, (double)pool->text_bytes / seconds / 1e6);
    if (is_end)
        lm_progress(1, "100%%  %s", counts.text);
    else if (pool->input_bytes < 0)
        lm_progress(0, "%s", counts.text);
    else if (fraction > 0 && fraction < 1)
        lm_progress(fraction, "%.0f%%  %s  %s left", 100 * fraction, counts.text,
                    lm_duration_text(seconds * (1 / fraction - 1)).text);
}

static void note_outcome(worker_pool *pool, const job *j, bool had_tokens) {
    if (j->file->number >= pool->file_limit) return;
    if (j->status) {
        pool->file_limit = j->file->number;
        pool->status = j->status;
        pool->error = j->error;
        pool->has_bad_record = j->has_bad_record;
    } else if (had_tokens) {
        pool->file_bytes += j->file_bytes;
        pool->documents += j->batch.found.documents;
        pool->text_bytes += j->batch.text_bytes;
        pool->tokens += j->batch.ids.count;
        show_progress(pool, false);
    }
}

static void write_job(worker_pool *pool, job *j) {
    bool is_wanted = j->file->number < pool->file_limit, had_tokens = !j->status;
    int64_t bytes = j->batch.chunk.bytes.bytes;
    unlock_and_wake(pool);
    if (is_wanted) j->status = write_batch(j->file, pool->work, &j->batch, j->status, &j->error);
    if (j->is_last) close_file(j->file);
    pthread_mutex_lock(&pool->lock);

    note_outcome(pool, j, had_tokens);
    j->file->jobs_written++;
    pool->jobs_under_way--;
    pool->bytes_under_way -= bytes;
    if (j->batch.chunk.bytes.capacity > BYTES_PER_WORKER) lm_tokenize_batch_free(&j->batch);
    TAILQ_INSERT_HEAD(&pool->spare, j, link);
}

/* The result is NULL if the next job is not encoded yet, or is being written. */
static job *take_next_to_write(file_state *file) {
    job *j;
    TAILQ_FOREACH(j, &file->encoded, link) {
        if (j->number == file->jobs_written) break;
    }
    if (j) TAILQ_REMOVE(&file->encoded, j, link);
    return j;
}

/* A worker's buffers are made when they are needed. */
typedef struct {
    lm_encoder *encoder;
    lm_record record;
} scratch;

static void free_scratch(scratch *own) {
    lm_encoder_free(own->encoder);
    free(own->record.text.data);
    *own = (scratch){0};
}

static void encode_job(worker_pool *pool, job *j, scratch *own) {
    const lm_tokenize_work *work = pool->work;
    file_state *file = j->file;
    bool is_wanted = !j->status && file->number < pool->file_limit;
    pool->jobs_ahead--;
    unlock_and_wake(pool);
    if (!own->encoder) own->encoder = lm_encoder_new(work->tokenizer, work->specials);
    if (is_wanted) j->status = lm_tokenize_batch_encode(&j->batch, work, own->encoder, &own->record, &j->error);
    if (j->batch.chunk.bytes.bytes > pool->byte_limit / work->threads) free_scratch(own);
    j->has_bad_record = is_wanted && j->status && j->batch.chunk.bytes.bytes <= LM_MAX_RECORD_BYTES;
    pthread_mutex_lock(&pool->lock);

    TAILQ_INSERT_TAIL(&file->encoded, j, link);
    bool is_done = false;
    while ((j = take_next_to_write(file))) {
        is_done = j->is_last;
        write_job(pool, j);
    }
    if (is_done) free(file);
}

static void *run_worker(void *argument) {
    worker_pool *pool = argument;
    scratch own = {0};
    pthread_mutex_lock(&pool->lock);
    for (;;) {
        file_state *file = choose_file(pool);
        job *j = file ? NULL : take_first(&pool->to_encode);
        if (file) {
            read_job(pool, file);
        } else if (j) {
            encode_job(pool, j, &own);
        } else if (has_more_to_read(pool)) {
            pthread_cond_wait(&pool->changed, &pool->lock);
        } else {
            break;
        }
    }
    unlock_and_wake(pool);
    free_scratch(&own);
    return NULL;
}

static int64_t bytes_to_do(const lm_tokenize_plan *plan) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < plan->count; i++) {
        const lm_planned_file *file = &plan->files[i];
        if (file->input->bytes < 0) return -1;
        double fraction = file->is_divided ? (double)(file->end_group - file->first_group) / (double)file->groups : 1;
        if (!file->is_finished) bytes += (int64_t)(fraction * (double)file->input->bytes);
    }
    return bytes;
}

static void free_pool(worker_pool *pool) {
    for (file_state *file = TAILQ_FIRST(&pool->open), *next; file; file = next) {
        next = TAILQ_NEXT(file, link);
        close_file(file);
        free(file);
    }
    for (job *j = TAILQ_FIRST(&pool->spare), *next; j; j = next) {
        next = TAILQ_NEXT(j, link);
        lm_tokenize_batch_free(&j->batch);
        free(j);
    }
}

lm_status lm_tokenize_files(const lm_tokenize_work *work, lm_error *err) {
    worker_pool pool = {.work = work,
                        .start_time = lm_now(),
                        .input_bytes = bytes_to_do(work->plan),
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER,
                        .open = TAILQ_HEAD_INITIALIZER(pool.open),
                        .spare = TAILQ_HEAD_INITIALIZER(pool.spare),
                        .to_encode = TAILQ_HEAD_INITIALIZER(pool.to_encode),
                        .file_limit = work->plan->count,
                        .byte_limit = lm_max(LEAST_BYTES, (int64_t)BYTES_PER_WORKER * work->threads),
                        .last_job_bytes = LEAST_BYTES};
    /* Else glibc raises this threshold as long records are freed, and each thread's arena keeps their memory. */
    mallopt(M_MMAP_THRESHOLD, BYTES_PER_WORKER);
    malloc_trim(0); /* This gives back what the parse of the tokenizer left. */
    lm_run_threads(work->threads, run_worker, &pool);
    free_pool(&pool);
    if (!pool.status) show_progress(&pool, true);
    /* Damaged data inflates to broken records long before its checksum comes, and needs another remedy. */
    const lm_listed_input *suspect = pool.has_bad_record ? work->plan->files[pool.file_limit].input : NULL;
    if (suspect && suspect->bytes >= 0) LM_TRY(lm_source_verify(suspect->path, err));
    *err = pool.error;
    return pool.status;
}
