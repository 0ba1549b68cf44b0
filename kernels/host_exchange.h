/* The device table's `exchange` and `await_exchange` for host memory. The process has one queue, for its main thread.
 */
#pragma once

#include "kernels/device.h"

/* Collective; before it, and on a single rank, a transfer is nothing. */
void lm_host_exchange_start(const lm_ranks *ranks);
void lm_host_exchange_stop(void);

int64_t lm_host_exchange(const lm_transfer *transfers, int64_t count);
void lm_host_exchange_await(int64_t ticket);
void lm_host_exchange_drain(void);

/* Never waits. MPI moves data only inside its own calls, so operations call this, and so does every other wait for a
 * rank: that rank may be waiting for a transfer. */
void lm_host_exchange_advance(void);
