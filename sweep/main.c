#include <signal.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/results.h"
#include "sweep/local.h"
#include "sweep/report.h"

static const char *const state_names[] = {"due", "finished", "diverged"};

static void list_runs(const lm_run_list *runs) {
    for (const lm_sweep_run *run = runs->items; run < runs->items + runs->count; run++) {
        json_t *words = lm_runs_words(run);
        printf("%s%c%s%c%zu%c", state_names[run->state], 0, run->folder, 0, json_array_size(words), 0);
        for (size_t i = 0; i < json_array_size(words); i++)
            printf("%s%c", lm_words_at(words, i), 0);
        json_decref(words);
    }
}

static lm_status run_study(lm_run_list *runs, const lm_study *study, lm_error *err) {
    LM_TRY(lm_runs_open(runs, study, err));
    if (study->options.list_runs) {
        list_runs(runs);
        return LM_OK;
    }
    if (study->options.dry_run) {
        for (int64_t i = 0; i < runs->count; i++)
            lm_print_line("%-10s%s", state_names[runs->items[i].state], runs->items[i].folder);
        return LM_OK;
    }
    if (!study->options.report_only) LM_TRY(lm_local_train(runs, err));
    lm_error untuned;
    lm_status tuning = lm_runs_log_tunings(runs, &untuned);
    LM_TRY(lm_report_write(runs, err));
    if (tuning) *err = untuned;
    return tuning;
}

int main(int argc, char **argv) {
    lm_error err = {0};
    lm_study study = {0};
    lm_run_list runs = {0};
    lm_program_start("lm-sweep");
    signal(SIGCHLD, SIG_DFL); /* A parent that ignores it would hide how the children end. */
    lm_status status = argc > 0 ? lm_study_read(&study, argv, &err) : LM_OK;
    if (!status && !study.command.answered) status = run_study(&runs, &study, &err);
    lm_runs_close(&runs);
    lm_study_free(&study);
    return lm_program_end(status, &err);
}
