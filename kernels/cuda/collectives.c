/* NCCL, on a stream of its own, so that a unit's gradient travels while the next unit's is computed. */
#include "kernels/cuda/internal.h"

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/heartbeat.h"

static_assert(sizeof(ncclUniqueId) == sizeof(lm_cuda_group_id), "the loader carries NCCL's id");

enum { TICKET_EVENTS = 256 };

struct lm_cuda_group {
    ncclComm_t communicator;
    cudaStream_t stream;
    cudaEvent_t computed;
    cudaEvent_t exchanged[TICKET_EVENTS]; /* the ends of the last tickets, by ticket % TICKET_EVENTS */
    int64_t awaited_ticket;
    unsigned unfinished_kinds; /* a bit for each lm_collective_kind that the host has not seen the end of */
};

static const char *const kind_names[] = {NULL,
                                         "NCCL's all-reduce",
                                         "NCCL's reduce",
                                         "NCCL's all-reduce or reduce",
                                         "NCCL's broadcast",
                                         "NCCL's all-reduce or broadcast",
                                         "NCCL's reduce or broadcast",
                                         "NCCL's all-reduce, reduce or broadcast"};

/* Where SLURM confines each task to its own GPU, NCCL tries to reach the others directly, and cannot. */
static const char *remedy(const lm_device *device, ncclResult_t result) {
    int visible = 0;
    if (device->comm->local_world_size > 1 && cudaGetDeviceCount(&visible) == cudaSuccess && visible == 1)
        return "let each rank see all of its node's GPUs (--gres=gpu:N in place of --gpus-per-task), or run with "
               "NCCL_DEBUG=INFO for the cause";
    if (result == ncclSystemError)
        return "check NCCL_SOCKET_IFNAME, ulimit -l and the room in /dev/shm, or run with NCCL_DEBUG=INFO for the "
               "cause";
    return "run with NCCL_DEBUG=INFO for the cause";
}

typedef struct {
    char text[256];
} cause;

/* NCCL's last warning may have several lines. */
static cause cause_of(ncclResult_t result) {
    cause found;
    snprintf(found.text, sizeof found.text, "%.90s (%.160s)", ncclGetErrorString(result), ncclGetLastError(NULL));
    for (char *at = found.text; (at = strchr(at, '\n'));)
        *at = ' ';
    return found;
}

static bool check(lm_device *device, ncclResult_t result, const char *what) {
    if (result != ncclSuccess)
        lm_cuda_fail(device, "%s: NCCL: %s; %s", what, cause_of(result).text, remedy(device, result));
    return !device->failure;
}

/* What `later` gets from now on runs after all that `earlier` has got. */
static bool order(lm_device *device, cudaStream_t earlier, cudaEvent_t event, cudaStream_t later) {
    return lm_cuda_check(device, cudaEventRecord(event, earlier), "ordering streams") &&
           lm_cuda_check(device, cudaStreamWaitEvent(later, event, 0), "ordering streams");
}

static ncclResult_t start_transfer(const struct lm_cuda_group *group, const lm_collective *transfer) {
    lm_tensor x = transfer->x;
    assert(x.rows == 1 && (x.dtype == LM_F32 || transfer->kind == LM_BROADCAST));
    if (x.cols == 0) return ncclSuccess;
    switch (transfer->kind) {
    case LM_ALL_REDUCE:
        return ncclAllReduce(x.data, x.data, x.cols, ncclFloat32, ncclSum, group->communicator, group->stream);
    case LM_REDUCE:
        return ncclReduce(x.data, x.data, x.cols, ncclFloat32, ncclSum, transfer->root, group->communicator,
                          group->stream);
    default:
        return ncclBroadcast(x.data, x.data, x.cols * lm_dtype_bytes(x.dtype), ncclUint8, transfer->root,
                             group->communicator, group->stream);
    }
}

static bool is_given_up(lm_device *device) {
    const lm_heartbeat *heartbeat = device->comm->heartbeat;
    if (heartbeat && heartbeat->given_up) lm_cuda_fail(device, "the collectives were aborted");
    return device->failure;
}

static void start_group(lm_device *device, const lm_collective *transfers, int64_t count, const char *what) {
    struct lm_cuda_group *group = lm_cuda_of(device)->group;
    lm_heartbeat *heartbeat = device->comm->heartbeat;
    for (int64_t i = 0; i < count; i++)
        group->unfinished_kinds |= 1u << transfers[i].kind;
    lm_heartbeat_begin_wait(heartbeat, kind_names[group->unfinished_kinds]);
    if (heartbeat) pthread_mutex_lock(&heartbeat->lock);
    if (!is_given_up(device) && check(device, ncclGroupStart(), what)) {
        for (int64_t i = 0; i < count && !device->failure; i++)
            check(device, start_transfer(group, &transfers[i]), what);
        check(device, ncclGroupEnd(), what);
    }
    if (heartbeat) pthread_mutex_unlock(&heartbeat->lock);
    lm_heartbeat_end_wait(heartbeat);
}

/* A group's work reaches the stream only at ncclGroupEnd, so the event is recorded after that. */
static int64_t exchange(lm_device *device, const lm_collective *transfers, int64_t count) {
    static const char what[] = "exchanging with the other ranks";
    lm_cuda *cuda = lm_cuda_of(device);
    struct lm_cuda_group *group = cuda->group;
    int64_t ticket = ++cuda->last_ticket;
    if (!group || device->failure) return ticket;
    if (count > 0 && order(device, cuda->stream, group->computed, group->stream)) {
        static const char *const names[] = {
            [LM_ALL_REDUCE] = "all-reduce", [LM_REDUCE] = "reduce", [LM_BROADCAST] = "broadcast"};
        device->push_range(names[transfers->kind]);
        start_group(device, transfers, count, what);
        device->pop_range();
    }
    if (device->failure) return ticket;
    lm_cuda_check(device, cudaEventRecord(group->exchanged[ticket % TICKET_EVENTS], group->stream), what);
    return ticket;
}

/* A ticket whose event has been used again is covered by the oldest that still has one. */
static void wait_collectives(lm_device *device, int64_t ticket) {
    lm_cuda *cuda = lm_cuda_of(device);
    struct lm_cuda_group *group = cuda->group;
    assert(ticket >= 0 && ticket <= cuda->last_ticket);
    if (!group || device->failure || ticket <= group->awaited_ticket) return;
    group->awaited_ticket = lm_max(ticket, cuda->last_ticket - TICKET_EVENTS + 1);
    cudaEvent_t end = group->exchanged[group->awaited_ticket % TICKET_EVENTS];
    lm_cuda_check(device, cudaStreamWaitEvent(cuda->stream, end, 0), "ordering streams");
}

void lm_cuda_begin_wait(lm_device *device) {
    const struct lm_cuda_group *group = lm_cuda_of(device)->group;
    if (group) lm_heartbeat_begin_wait(device->comm->heartbeat, kind_names[group->unfinished_kinds]);
}

void lm_cuda_end_wait(lm_device *device) {
    lm_cuda *cuda = lm_cuda_of(device);
    lm_heartbeat_end_wait(device->comm->heartbeat);
    if (!is_given_up(device) && cuda->group && cuda->group->awaited_ticket == cuda->last_ticket)
        cuda->group->unfinished_kinds = 0;
}

/* This and the next run in the watchdog's threads. */
static const char *late_failure(void *communicator) {
    static cause found;
    ncclResult_t state = ncclSuccess, result = ncclCommGetAsyncError(communicator, &state);
    if (result == ncclSuccess) result = state;
    if (result == ncclSuccess || result == ncclInProgress) return NULL;
    found = cause_of(result);
    return found.text;
}

static void abort_communicator(void *communicator) {
    ncclCommAbort(communicator);
}

static void show_to_watchdog(lm_heartbeat *heartbeat, ncclComm_t communicator) {
    if (!heartbeat) return;
    pthread_mutex_lock(&heartbeat->lock);
    heartbeat->library = communicator;
    heartbeat->failure = late_failure;
    heartbeat->abort = abort_communicator;
    pthread_mutex_unlock(&heartbeat->lock);
}

/* The driver takes memory for a kernel at its first launch, and NCCL chooses one by a transfer's kind and size. The
 * memory plan must see that memory gone. */
static void warm_up(lm_device *device) {
    for (int64_t count = LM_CUDA_SCRATCH_BYTES / sizeof(float); count > 0; count /= 64)
        for (lm_collective_kind kind = LM_ALL_REDUCE; kind <= LM_BROADCAST; kind++) {
            lm_collective transfer = {kind, 0, {lm_cuda_of(device)->scratch, LM_F32, 1, count, count}};
            exchange(device, &transfer, 1);
        }
    device->wait(device);
}

const char *lm_cuda_make_group(lm_device *device, lm_cuda_group_id *id) {
    ncclUniqueId own;
    if (check(device, ncclGetUniqueId(&own), "connecting the ranks")) memcpy(id, &own, sizeof own);
    return device->failure;
}

const char *lm_cuda_join_group(lm_device *device, const lm_cuda_group_id *id) {
    lm_cuda *cuda = lm_cuda_of(device);
    struct lm_cuda_group *group = cuda->group = lm_cuda_new_state(device, sizeof *group);
    if (!group) return device->failure;
    ncclUniqueId own;
    int lowest = 0, highest = 0;
    memcpy(&own, id, sizeof own);
    lm_heartbeat_begin_wait(device->comm->heartbeat, "NCCL's start-up");
    check(device, ncclCommInitRank(&group->communicator, device->comm->world_size, own, device->comm->rank),
          "connecting the ranks");
    lm_heartbeat_end_wait(device->comm->heartbeat);
    if (!device->failure) show_to_watchdog(device->comm->heartbeat, group->communicator);
    /* At the highest priority, NCCL's few blocks do not queue behind a product's thousands. */
    lm_cuda_check(device, cudaDeviceGetStreamPriorityRange(&lowest, &highest), "making a stream");
    lm_cuda_check(device, cudaStreamCreateWithPriority(&group->stream, cudaStreamNonBlocking, highest),
                  "making a stream");
    lm_cuda_check(device, cudaEventCreateWithFlags(&group->computed, cudaEventDisableTiming), "making an event");
    for (int i = 0; i < TICKET_EVENTS; i++)
        lm_cuda_check(device, cudaEventCreateWithFlags(&group->exchanged[i], cudaEventDisableTiming),
                      "making an event");
    warm_up(device);
    lm_cuda_measure_memory(device);
    return device->failure;
}

void lm_cuda_open_collectives(lm_device *device) {
    device->start_collectives = exchange;
    device->wait_collectives = wait_collectives;
}

void lm_cuda_close_collectives(lm_device *device) {
    struct lm_cuda_group *group = lm_cuda_of(device)->group;
    if (!group) return;
    lm_heartbeat *heartbeat = device->comm->heartbeat;
    lm_heartbeat_begin_wait(heartbeat, "NCCL's shutdown");
    show_to_watchdog(heartbeat, NULL);
    if (group->communicator && !(heartbeat && heartbeat->given_up))
        (device->failure ? ncclCommAbort : ncclCommDestroy)(group->communicator);
    lm_heartbeat_end_wait(heartbeat);
    if (group->stream) cudaStreamDestroy(group->stream);
    if (group->computed) cudaEventDestroy(group->computed);
    for (int i = 0; i < TICKET_EVENTS; i++)
        if (group->exchanged[i]) cudaEventDestroy(group->exchanged[i]);
    free(group);
}
