#include "train/checkpoint/signals.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

enum { COUNT = 3 };
static const int numbers[COUNT] = {SIGUSR1, SIGTERM, SIGINT};

static struct sigaction earlier_actions[COUNT];
static sigset_t earlier_mask;
static atomic_int caught;

/* Runs only in a library's thread that has lifted the block. */
static void note(int number) {
    caught = number;
}

void lm_signals_hold(void) {
    struct sigaction action = {.sa_handler = note, .sa_flags = SA_RESTART};
    sigemptyset(&action.sa_mask);
    for (int i = 0; i < COUNT; i++)
        sigaddset(&action.sa_mask, numbers[i]);
    sigprocmask(SIG_BLOCK, &action.sa_mask, &earlier_mask);
    for (int i = 0; i < COUNT; i++)
        sigaction(numbers[i], &action, &earlier_actions[i]);
}

void lm_signals_release(void) {
    for (int i = 0; i < COUNT; i++)
        sigaction(numbers[i], &earlier_actions[i], NULL);
    pthread_sigmask(SIG_SETMASK, &earlier_mask, NULL);
}

int lm_signal_received(void) {
    sigset_t pending;
    sigpending(&pending);
    for (int i = 0; i < COUNT; i++)
        if (sigismember(&pending, numbers[i])) return numbers[i];
    return caught;
}

const char *lm_signal_name(int number) {
    return number == SIGUSR1 ? "SIGUSR1" : number == SIGTERM ? "SIGTERM" : "SIGINT";
}
