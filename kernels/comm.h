/* The processes of a run, over MPI. A program started without a launcher is the only rank.
 * Calls take host memory, and are collective unless they say otherwise. A failure inside MPI ends the job. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/dtype.h"

typedef struct {
    int rank, world_size;
    int local_rank, local_world_size; /* among the ranks that share this machine */
    int cores;                        /* this rank's share of the cores that those ranks may use */
    bool allows_threads;              /* beside the one that calls MPI */
    struct lm_heartbeat *heartbeat;   /* NULL on a single rank */
} lm_comm;

typedef enum { LM_REDUCE_SUM, LM_REDUCE_MIN, LM_REDUCE_MAX } lm_reduction;

/* The only rank, without MPI. It needs neither a start nor a stop. */
lm_comm lm_comm_alone(void);
void lm_comm_start(lm_comm *comm);
void lm_comm_stop(void);
/* Not collective. The process's own, also before the start. */
struct lm_heartbeat *lm_comm_heartbeat(void);
/* Not collective: ends every rank with this exit status. */
void lm_comm_abort(int status);

/* In place; dtype is LM_F32, LM_F64 or LM_I64. */
void lm_comm_all_reduce(const lm_comm *comm, void *values, int64_t count, lm_dtype dtype, lm_reduction reduction);
void lm_comm_broadcast(const lm_comm *comm, void *data, int bytes, int root);

/* Not collective. The messages from one rank to another fill its receipts in order. Sending may last until the other
 * rank has said that it expects the message, and `data` has arrived once the receipt has been awaited. */
typedef struct {
    int handle;
} lm_request;

void lm_comm_send(const void *data, int bytes, int to);
lm_request lm_comm_irecv(void *data, int bytes, int from);
void lm_comm_wait(lm_request receipt);
