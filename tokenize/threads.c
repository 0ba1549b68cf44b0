#include "tokenize/threads.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "kernels/counts.h"

void lm_run_threads(int threads, void *(*body)(void *), void *argument) {
    pthread_t *others = lm_alloc(threads, sizeof *others);
    int started = 0;
    while (started + 1 < threads && pthread_create(&others[started], NULL, body, argument) == 0)
        started++;
    body(argument);
    for (int i = 0; i < started; i++)
        pthread_join(others[i], NULL);
    free(others);
}

typedef struct {
    const lm_tokenize_work *work;
    lm_file_visitor *visit;
    const char *doing;
    double start_time;
    pthread_mutex_t lock; /* It guards the rest. */
    int64_t next, limit;  /* The limit is the first file that failed, or the count. */
    lm_status status;
    lm_error *err;
} file_loop;

static void *visit_files(void *argument) {
    file_loop *loop = argument;
    const lm_tokenize_plan *plan = loop->work->plan;
    pthread_mutex_lock(&loop->lock);
    while (loop->next < loop->limit) {
        int64_t file = loop->next++;
        if (loop->doing && lm_now() - loop->start_time > LM_SECONDS_BEFORE_PROGRESS)
            lm_progress((double)file / (double)plan->count, "%s: file %" PRId64 " of %" PRId64, loop->doing, file + 1,
                        plan->count);
        pthread_mutex_unlock(&loop->lock);
        lm_error err;
        lm_status status = loop->visit(loop->work, &plan->files[file], &err);
        pthread_mutex_lock(&loop->lock);
        if (!status || file >= loop->limit) continue;
        loop->limit = file;
        loop->status = status;
        *loop->err = err;
    }
    pthread_mutex_unlock(&loop->lock);
    return NULL;
}

lm_status lm_for_each_file(const lm_tokenize_work *work, lm_file_visitor *visit, const char *doing, lm_error *err) {
    file_loop loop = {work, visit, doing, lm_now(), PTHREAD_MUTEX_INITIALIZER, .limit = work->plan->count, .err = err};
    lm_run_threads((int)lm_min(work->threads, work->plan->count), visit_files, &loop);
    return loop.status;
}
