#include "tokenize/threads.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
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
    lm_file_step *step;
    void *context;
    const char *doing;
    int64_t count;
    double start_time;
    pthread_mutex_t lock; /* guards the rest */
    int64_t next, limit;  /* the limit is the first file that failed, or the count */
    lm_status status;
    lm_error *err;
} file_loop;

static void *run_steps(void *argument) {
    file_loop *loop = argument;
    pthread_mutex_lock(&loop->lock);
    while (loop->next < loop->limit) {
        int64_t file = loop->next++;
        if (loop->doing && lm_now() - loop->start_time > LM_SECONDS_BEFORE_PROGRESS)
            lm_progress((double)file / (double)loop->count, "%s: file %" PRId64 " of %" PRId64, loop->doing, file + 1,
                        loop->count);
        pthread_mutex_unlock(&loop->lock);
        lm_error err;
        lm_status status = loop->step(loop->context, file, &err);
        pthread_mutex_lock(&loop->lock);
        if (!status || file >= loop->limit) continue;
        loop->limit = file;
        loop->status = status;
        *loop->err = err;
    }
    pthread_mutex_unlock(&loop->lock);
    return NULL;
}

lm_status lm_for_each_file(int threads, int64_t count, lm_file_step *step, void *context, const char *doing,
                           lm_error *err) {
    file_loop loop = {step, context, doing, count, lm_now(), PTHREAD_MUTEX_INITIALIZER, .limit = count, .err = err};
    lm_run_threads((int)lm_min(threads, count), run_steps, &loop);
    return loop.status;
}
