/* lm_comm is the MPI communicator of a run's processes. A program that starts without a launcher is the only rank. The
 * functions take host memory, and all ranks must call them together unless a comment says otherwise. A failure inside
 * MPI ends the job. */
#pragma once

#include "kernels/tensor.h"

typedef struct {
    int rank, world_size;
    int local_rank, local_world_size; /* These count only the ranks on this node. */
    int cores;                        /* This rank gets so many of the cores that the node's ranks may use. */
    bool allows_threads;              /* MPI tolerates other threads beside the one that calls it. */
    struct lm_heartbeat *heartbeat;   /* This is NULL on a single rank. */
} lm_comm;

typedef enum { LM_REDUCE_SUM, LM_REDUCE_MIN, LM_REDUCE_MAX } lm_reduction;

/* This returns the communicator of a single rank. It uses no MPI, and needs neither lm_comm_start nor lm_comm_stop. */
lm_comm lm_comm_alone(void);
void lm_comm_start(lm_comm *comm);
void lm_comm_stop(void);
/* This returns the process's heartbeat, even before lm_comm_start. It is not collective. */
struct lm_heartbeat *lm_comm_heartbeat(void);
/* Any one rank may call this, to end all ranks with the exit status. */
void lm_comm_abort(int status);

/* The all-reduce works in place, and its dtype is LM_F32, LM_F64 or LM_I64. */
void lm_comm_all_reduce(const lm_comm *comm, void *values, int64_t count, lm_dtype dtype, lm_reduction reduction);
void lm_comm_broadcast(const lm_comm *comm, void *data, int bytes, int root);

/* Point-to-point messages from one rank to another match its receives in order. A send may block until the receiver has
 * called lm_comm_irecv, and the received `data` is valid once lm_comm_wait has returned. */
typedef struct {
    int handle;
} lm_request;

void lm_comm_send(const void *data, int bytes, int to);
lm_request lm_comm_irecv(void *data, int bytes, int from);
void lm_comm_wait(lm_request receive);

typedef enum { LM_ALL_REDUCE, LM_REDUCE, LM_BROADCAST } lm_collective_kind;

/* With a shard_group_size of G, ranks 0 to G - 1 are one shard group, the next G another, and so on. The ranks that
 * have the same index in their shard groups are a replica group. Both kinds number their ranks in the world's order. */
typedef enum { LM_WORLD, LM_SHARD_GROUP, LM_REPLICA_GROUP, LM_PROCESS_GROUPS } lm_process_group;

/* The ranks of one group have the same color, as MPI_Comm_split and ncclCommSplit call it. */
static inline int lm_group_color(lm_process_group group, int rank, int shard_group_size) {
    return group == LM_WORLD ? 0 : group == LM_SHARD_GROUP ? rank / shard_group_size : rank % shard_group_size;
}

typedef struct {
    lm_collective_kind kind;
    int root; /* This counts within the group. */
    /* The collective works in place on x[1, n]. An all-reduce or a reduce sums fp32 or bf16 values, with each partial
     * sum rounded to the nearest, and a broadcast takes any type. After a reduce, x is unspecified on all ranks but the
     * root. */
    lm_tensor x;
    lm_process_group group;
} lm_collective;

/* These are the device table's `open_groups`, `start_collectives` and `wait_collectives` for tensors in host memory.
 * The process has one queue of them, which only its main thread may use. On a single rank they do nothing. */
void lm_comm_open_groups(int shard_group_size);
int64_t lm_comm_start_collectives(const lm_collective *collectives, int64_t count);
void lm_comm_wait_collectives(int64_t handle);
void lm_comm_wait_all_collectives(void);

/* This advances the queued collectives, and never waits. MPI moves data only inside its own calls, so long operations
 * call this to overlap communication with computation. Between nodes a progress thread does that work instead. */
void lm_comm_progress(void);
