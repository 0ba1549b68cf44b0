#include "sweep/local.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/launcher.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"
#include "sweep/programs.h"

static const char LOG_FILE[] = "train.log", VISIBLE_GPUS[] = "CUDA_VISIBLE_DEVICES", THREADS[] = "OMP_NUM_THREADS";

/* A worker trains one run at a time. */
typedef struct {
    const char *gpu; /* This is its value of CUDA_VISIBLE_DEVICES, or NULL. */
    pid_t child;     /* This is 0 while it is idle. */
    int64_t run;
} worker;

typedef struct {
    lm_run_list *runs;
    json_t *gpus;
    worker *workers;
    int64_t worker_count;
    bool is_stopping;
    lm_status status; /* This and `error` are those of the first failure. */
    lm_error error;
} scheduler;

static int64_t clamp(int64_t value, int64_t most) {
    return value < 1 || most < 1 ? 1 : value < most ? value : most;
}

/* CUDA reads its variable up to the first entry that is no device, such as -1. */
static json_t *find_gpus(void) {
    json_t *gpus = json_array(), *words = json_pack("[s]", "-L");
    const char *visible = getenv(VISIBLE_GPUS);
    char *text = NULL, *rest;
    if (visible) {
        text = lm_format("%s", visible);
        for (char *id = strtok_r(text, ", ", &rest); id && strchr("0123456789GM", id[0]);
             id = strtok_r(NULL, ", ", &rest))
            lm_words_add(gpus, id);
    } else if (lm_programs_ask(&text, "nvidia-smi", words, false, &(lm_error){0}) == LM_OK) {
        for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
            if (strncmp(line, "GPU ", strlen("GPU ")) == 0)
                lm_words_add(gpus, lm_path_of("%zu", json_array_size(gpus)).text);
    }
    free(text);
    json_decref(words);
    return gpus;
}

static void make_workers(scheduler *s) {
    const lm_settings *settings = &s->runs->settings;
    int64_t cores = lm_usable_cores(), threads = lm_number_in_environment(THREADS, 1);
    bool may_use_gpus = false;
    for (int64_t i = 0; i < settings->count; i++) {
        const json_t *options = settings->items[i].options;
        const char *device = json_string_value(json_object_get(options, "device"));
        may_use_gpus |= !device || strcmp(device, "cpu") != 0;
        if (json_is_integer(json_object_get(options, "threads")))
            threads = json_integer_value(json_object_get(options, "threads"));
    }
    s->gpus = may_use_gpus ? find_gpus() : NULL;
    int64_t gpus = (int64_t)json_array_size(s->gpus), at_once = s->runs->study->options.at_once;
    int64_t expected_runs = 0; /* A tuning adds runs, so its finished ones count too. */
    for (int64_t i = 0; i < s->runs->count; i++)
        expected_runs += s->runs->items[i].state == LM_RUN_DUE || s->runs->study->options.tune;
    if (gpus > 0)
        s->worker_count = at_once == LM_UNSET ? gpus : clamp(at_once, gpus);
    else
        s->worker_count = clamp(at_once == LM_UNSET ? cores / clamp(threads, cores) : at_once, expected_runs);
    s->workers = lm_alloc(s->worker_count, sizeof *s->workers);
    for (int64_t i = 0; i < s->worker_count; i++)
        s->workers[i].gpu = lm_words_at(s->gpus, (size_t)i);
    setenv(THREADS, lm_path_of("%" PRId64, clamp(cores / s->worker_count, cores)).text, false);
}

static void note_failure(scheduler *s, lm_status status, const lm_error *err) {
    if (s->status && s->status != LM_STOPPED) return;
    s->status = status;
    s->error = *err;
}

static lm_status start(worker *w, const lm_sweep_run *run, const lm_study *study, lm_error *err) {
    lm_path path = lm_path_join(run->folder, LOG_FILE);
    LM_TRY(lm_make_folders(run->folder, err));
    int log = open(path.text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (log < 0) return lm_write_failure(path.text, err);
    json_t *words = json_copy(study->first_words), *own = lm_runs_words(run);
    lm_words_add_all(words, run->setting->data_words);
    lm_words_add_all(words, own);
    if (w->gpu) setenv(VISIBLE_GPUS, w->gpu, true);
    lm_status status = lm_programs_start(&w->child, "lm-train", words, log, log, err);
    if (status) w->child = 0;
    json_decref(words);
    json_decref(own);
    close(log);
    return status;
}

/* This returns whether any run is in progress. */
static bool start_due_runs(scheduler *s) {
    bool is_busy = false;
    int64_t next = 0;
    for (worker *w = s->workers; w < s->workers + s->worker_count; w++) {
        for (; !w->child && !s->is_stopping && next < s->runs->count; next++) {
            lm_sweep_run *run = &s->runs->items[next];
            if (run->state != LM_RUN_DUE) continue;
            lm_error err;
            lm_status status = start(w, run, s->runs->study, &err);
            w->run = next;
            run->state = status ? LM_RUN_FAILED : LM_RUN_RUNNING;
            if (status)
                note_failure(s, status, &err);
            else
                lm_log("training %s%s%s", run->folder, w->gpu ? " on GPU " : "", w->gpu ? w->gpu : "");
        }
        is_busy |= w->child != 0;
    }
    return is_busy;
}

static lm_status end_run(lm_sweep_run *run, int wait_status, lm_error *err) {
    lm_error why;
    lm_status status = lm_programs_status("lm-train", wait_status, lm_path_join(run->folder, LOG_FILE).text, &why);
    LM_TRY(lm_runs_read_outcome(run, err));
    if (run->state == LM_RUN_DIVERGED && (!status || status == LM_FAILED)) {
        lm_log("diverged: %s", run->folder);
        return LM_OK;
    }
    if (!status && run->state != LM_RUN_FINISHED)
        status = lm_refuse(&why, "lm-train trained nothing; leave out its questions, such as --plan");
    if (status) {
        lm_error_set(err, "%s: %s", run->folder, why.message);
        return status;
    }
    lm_log("finished: %s%s", run->folder,
           lm_settings_validates(run->setting)
               ? lm_path_of(", with a validation loss of %.4f", log(run->perplexity)).text
               : "");
    return LM_OK;
}

static void collect_ended_runs(scheduler *s) {
    lm_error err;
    for (worker *w = s->workers; w < s->workers + s->worker_count; w++) {
        int wait_status;
        if (!w->child || waitpid(w->child, &wait_status, WNOHANG) != w->child) continue;
        w->child = 0;
        lm_sweep_run *run = &s->runs->items[w->run];
        lm_status status = end_run(run, wait_status, &err);
        if (!status) continue;
        run->state = LM_RUN_FAILED;
        if (s->is_stopping && WIFSIGNALED(wait_status)) continue; /* The signal came before lm-train could catch it. */
        lm_log("%s: %s", status == LM_STOPPED ? "stopped" : "failed", err.message);
        if (status != LM_STOPPED || !s->status) note_failure(s, status, &err);
    }
    lm_status status = s->is_stopping ? LM_OK : lm_runs_extend(s->runs, &err);
    if (status) note_failure(s, status, &err);
}

static void stop_runs(scheduler *s) {
    s->is_stopping = true;
    for (const worker *w = s->workers; w < s->workers + s->worker_count; w++)
        if (w->child) kill(w->child, SIGTERM);
}

lm_status lm_local_train(lm_run_list *runs, lm_error *err) {
    scheduler s = {runs};
    make_workers(&s);
    static const int awaited[] = {SIGINT, SIGTERM, SIGUSR1, SIGCHLD};
    sigset_t signals, earlier;
    sigemptyset(&signals);
    for (int i = 0; i < LM_COUNT_OF(awaited); i++)
        sigaddset(&signals, awaited[i]);
    sigprocmask(SIG_BLOCK, &signals, &earlier);
    while (start_due_runs(&s)) {
        int number = sigwaitinfo(&signals, NULL);
        if (number == SIGCHLD)
            collect_ended_runs(&s);
        else if (number > 0)
            stop_runs(&s);
    }
    for (int64_t i = 0; i < runs->count; i++)
        lm_folders_release(runs->items[i].folder);
    sigprocmask(SIG_SETMASK, &earlier, NULL);
    free(s.workers);
    json_decref(s.gpus);
    if (s.status && s.status != LM_STOPPED) {
        lm_error_set(err, "%s", s.error.message);
        return s.status;
    }
    if (!s.status && !s.is_stopping) return LM_OK;
    lm_log("stopped; the same command carries on");
    return LM_STOPPED;
}
