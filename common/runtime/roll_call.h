/* The roll call tells the watchdog why a collective does not end. It goes through the shared file system, because MPI
 * may be what has failed. A rank that stands still answers by rewriting a file of its own, again and again, so one that
 * is dead or frozen has no recent answer. */
#pragma once

#include "common/base/paths.h"
#include "kernels/comm.h"

/* This collective tells every rank the others' hosts, and writes nothing. The first answer makes `folder`, whose parent
 * must exist then. Until this call, those that take no folder do nothing. */
void lm_roll_call_open(const char *folder, const lm_comm *comm);

/* Any thread may call these three, which hang if the file system does. */
void lm_roll_call_answer(bool is_waiting);
/* This returns the cause as a clause, which names the silent ranks' hosts or else blames the network, or an empty text
 * if the answers show none. An answer counts if it is at most `max_age` seconds older than this rank's own. */
lm_path lm_roll_call_cause(double max_age);
/* This leaves the watchdog's report in the folder, since the host that writes the job's log may be the lost one. */
void lm_roll_call_leave_report(const char *report);

/* This returns the report that an earlier job has left in `folder`, or an empty text. */
lm_path lm_roll_call_find_report(const char *folder);
