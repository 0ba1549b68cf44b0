/* The device table's `start_collectives` and `wait_collectives` for host memory. The process has one queue, for its
 * main thread.
 */
#pragma once

#include "kernels/device.h"

/* Collective; before it, and on a single rank, a transfer is nothing. */
void lm_mpi_collectives_start(const lm_comm *comm);
void lm_mpi_collectives_stop(void);

int64_t lm_mpi_collectives(const lm_collective *transfers, int64_t count);
void lm_mpi_collectives_await(int64_t ticket);
void lm_mpi_collectives_drain(void);

/* Never waits. MPI moves data only inside its own calls, so operations call this, and so does every other wait for a
 * rank: that rank may be waiting for a transfer. */
void lm_mpi_collectives_advance(void);
