#include "shard/meter.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"

enum { TOKENS_BETWEEN_LOOKS = 1 << 22 };
/* A short job logs only its summary, or its refusal. */
static const double QUIET_SECONDS_IN_A_LOG = 10;

static volatile sig_atomic_t caught_signal;

static void note_signal(int number) {
    caught_signal = number;
}

void lm_catch_stop_signals(void) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    /* A second signal acts at once. */
    struct sigaction noting = {.sa_handler = note_signal, .sa_flags = SA_RESTART | SA_RESETHAND}, inherited;
    for (int i = 0; i < LM_COUNT_OF(numbers); i++)
        if (sigaction(numbers[i], NULL, &inherited) == 0 && inherited.sa_handler != SIG_IGN)
            sigaction(numbers[i], &noting, NULL);
}

void lm_obey_stop_signal(void) {
    if (caught_signal) raise(caught_signal);
}

lm_meter lm_meter_start(const char *doing, int64_t tokens) {
    return (lm_meter){doing, .total = tokens, .next_look = TOKENS_BETWEEN_LOOKS, .start = lm_now()};
}

static void show(lm_meter *meter) {
    double seconds = lm_now() - meter->start, fraction = (double)meter->done / (double)meter->total;
    meter->next_look = meter->done + TOKENS_BETWEEN_LOOKS;
    if (seconds < QUIET_SECONDS_IN_A_LOG && !isatty(STDERR_FILENO)) return;
    meter->shown = true;
    if (meter->total == LM_UNKNOWN_TOTAL) {
        lm_progress(0, "%s: %s tokens so far", meter->doing, lm_count_text((double)meter->done).text);
        return;
    }
    lm_progress(fraction, "%s: %s of %s tokens, %s left", meter->doing, lm_count_text((double)meter->done).text,
                lm_count_text((double)meter->total).text, lm_duration_text(seconds * (1 - fraction) / fraction).text);
}

lm_status lm_meter_add(lm_meter *meter, int64_t tokens, lm_error *err) {
    if (caught_signal) return lm_fail(err, "stopped by a signal (%s); nothing was written", strsignal(caught_signal));
    meter->done += tokens;
    if (meter->done >= meter->next_look || (meter->shown && meter->done == meter->total)) show(meter);
    return LM_OK;
}

void lm_meter_stop(lm_meter *meter) {
    if (meter->shown && meter->done < meter->total) lm_progress(1, "%s: done", meter->doing);
    meter->shown = false;
    meter->next_look = INT64_MAX;
}
