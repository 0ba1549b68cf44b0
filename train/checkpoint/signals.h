/* USR1, TERM and INT ask a run to save and stop. They are blocked in every thread and looked up between updates, so
 * they interrupt no system call, not even those that SA_RESTART leaves out. */
#pragma once

/* While the process has one thread, as the later ones inherit the block. */
void lm_signals_hold(void);
/* For work that has nothing to save: they act as before, also one that has already come. */
void lm_signals_release(void);

/* The number of one that this process has got since, or 0. */
int lm_signal_received(void);
const char *lm_signal_name(int number);
