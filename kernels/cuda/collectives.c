/* NCCL runs on a stream of its own, so that one layer's gradient all-reduce overlaps the next layer's backward pass.
 * All communicators share that stream, since NCCL can deadlock if the kernels of two of them run side by side. */
#include "kernels/cuda/internal.h"

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/heartbeat.h"

static_assert(sizeof(ncclUniqueId) == sizeof(lm_cuda_nccl_id), "the loader carries NCCL's id");

enum { HANDLE_EVENTS = 256 };

struct lm_cuda_nccl {
    ncclComm_t communicators[LM_PROCESS_GROUPS]; /* Those of the groups are NULL until the split. */
    cudaStream_t stream;
    cudaEvent_t computed;
    cudaEvent_t finished[HANDLE_EVENTS]; /* These mark the ends of the last calls, by handle % HANDLE_EVENTS. */
    int64_t awaited_handle;
    /* This has a bit for each lm_collective_kind that the host has not yet seen finish. */
    unsigned unfinished_kinds;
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
        return "check NCCL_SOCKET_IFNAME, ulimit -l and the space in /dev/shm, or run with NCCL_DEBUG=INFO for the "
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

/* Work that is queued on `later` from now on runs after all that is already queued on `earlier`. */
static bool order(lm_device *device, cudaStream_t earlier, cudaEvent_t event, cudaStream_t later) {
    return lm_cuda_check(device, cudaEventRecord(event, earlier), "ordering streams") &&
           lm_cuda_check(device, cudaStreamWaitEvent(later, event, 0), "ordering streams");
}

static ncclResult_t enqueue(const struct lm_cuda_nccl *nccl, const lm_collective *collective) {
    ncclComm_t communicator = nccl->communicators[collective->group];
    lm_tensor x = collective->x;
    assert(x.rows == 1 && (x.dtype == LM_F32 || x.dtype == LM_BF16 || collective->kind == LM_BROADCAST));
    ncclDataType_t type = x.dtype == LM_BF16 ? ncclBfloat16 : ncclFloat32;
    if (x.cols == 0) return ncclSuccess;
    switch (collective->kind) {
    case LM_ALL_REDUCE: return ncclAllReduce(x.data, x.data, x.cols, type, ncclSum, communicator, nccl->stream);
    case LM_REDUCE:
        return ncclReduce(x.data, x.data, x.cols, type, ncclSum, collective->root, communicator, nccl->stream);
    default:
        return ncclBroadcast(x.data, x.data, x.cols * lm_dtype_bytes(x.dtype), ncclUint8, collective->root,
                             communicator, nccl->stream);
    }
}

static bool is_given_up(lm_device *device) {
    const lm_heartbeat *heartbeat = device->comm->heartbeat;
    if (heartbeat && heartbeat->given_up) lm_cuda_fail(device, "the collectives were aborted");
    return device->failure;
}

static void enqueue_group(lm_device *device, const lm_collective *collectives, int64_t count, const char *what) {
    struct lm_cuda_nccl *nccl = lm_cuda_of(device)->nccl;
    lm_heartbeat *heartbeat = device->comm->heartbeat;
    for (int64_t i = 0; i < count; i++)
        nccl->unfinished_kinds |= 1u << collectives[i].kind;
    lm_heartbeat_begin_wait(heartbeat, kind_names[nccl->unfinished_kinds]);
    if (heartbeat) pthread_mutex_lock(&heartbeat->lock);
    if (!is_given_up(device) && check(device, ncclGroupStart(), what)) {
        for (int64_t i = 0; i < count && !device->failure; i++)
            check(device, enqueue(nccl, &collectives[i]), what);
        check(device, ncclGroupEnd(), what);
    }
    if (heartbeat) pthread_mutex_unlock(&heartbeat->lock);
    lm_heartbeat_end_wait(heartbeat);
}

/* An NCCL group's work reaches the stream only at ncclGroupEnd, so the event is recorded after that. */
static int64_t start_collectives(lm_device *device, const lm_collective *collectives, int64_t count) {
    static const char what[] = "starting a collective";
    lm_cuda *cuda = lm_cuda_of(device);
    struct lm_cuda_nccl *nccl = cuda->nccl;
    int64_t handle = ++cuda->last_handle;
    if (!nccl || device->failure) return handle;
    if (count > 0 && order(device, cuda->stream, nccl->computed, nccl->stream)) {
        static const char *const names[] = {
            [LM_ALL_REDUCE] = "all-reduce", [LM_REDUCE] = "reduce", [LM_BROADCAST] = "broadcast"};
        device->push_range(names[collectives->kind]);
        enqueue_group(device, collectives, count, what);
        device->pop_range();
    }
    if (device->failure) return handle;
    lm_cuda_check(device, cudaEventRecord(nccl->finished[handle % HANDLE_EVENTS], nccl->stream), what);
    return handle;
}

/* If a handle's event has been reused, the oldest handle that still has an event covers it. */
static void wait_collectives(lm_device *device, int64_t handle) {
    lm_cuda *cuda = lm_cuda_of(device);
    struct lm_cuda_nccl *nccl = cuda->nccl;
    assert(handle >= 0 && handle <= cuda->last_handle);
    if (!nccl || device->failure || handle <= nccl->awaited_handle) return;
    nccl->awaited_handle = lm_max(handle, cuda->last_handle - HANDLE_EVENTS + 1);
    cudaEvent_t end = nccl->finished[nccl->awaited_handle % HANDLE_EVENTS];
    lm_cuda_check(device, cudaStreamWaitEvent(cuda->stream, end, 0), "ordering streams");
}

void lm_cuda_begin_wait(lm_device *device) {
    const struct lm_cuda_nccl *nccl = lm_cuda_of(device)->nccl;
    if (nccl) lm_heartbeat_begin_wait(device->comm->heartbeat, kind_names[nccl->unfinished_kinds]);
}

void lm_cuda_end_wait(lm_device *device) {
    lm_cuda *cuda = lm_cuda_of(device);
    lm_heartbeat_end_wait(device->comm->heartbeat);
    if (!is_given_up(device) && cuda->nccl && cuda->nccl->awaited_handle == cuda->last_handle)
        cuda->nccl->unfinished_kinds = 0;
}

/* late_failure and abort_communicators run in the watchdog's threads. */
static const char *late_failure(void *library) {
    static cause found;
    const struct lm_cuda_nccl *nccl = library;
    for (int group = 0; group < LM_PROCESS_GROUPS && nccl->communicators[group]; group++) {
        ncclResult_t state = ncclSuccess, result = ncclCommGetAsyncError(nccl->communicators[group], &state);
        if (result == ncclSuccess) result = state;
        if (result == ncclSuccess || result == ncclInProgress) continue;
        found = cause_of(result);
        return found.text;
    }
    return NULL;
}

static void *abort_communicator(void *communicator) {
    if (communicator) ncclCommAbort(communicator);
    return NULL;
}

/* An abort waits for the GPU, where another communicator's kernel may be the stuck one, so all are aborted at once. */
static void abort_communicators(void *library) {
    const struct lm_cuda_nccl *nccl = library;
    pthread_t threads[LM_PROCESS_GROUPS];
    int started = 0;
    for (int group = LM_SHARD_GROUP; group < LM_PROCESS_GROUPS && nccl->communicators[group]; group++)
        started += pthread_create(&threads[started], NULL, abort_communicator, nccl->communicators[group]) == 0;
    abort_communicator(nccl->communicators[LM_WORLD]);
    while (started > 0)
        pthread_join(threads[--started], NULL);
}

static void show_to_watchdog(lm_heartbeat *heartbeat, struct lm_cuda_nccl *nccl) {
    if (!heartbeat) return;
    pthread_mutex_lock(&heartbeat->lock);
    heartbeat->library = nccl;
    heartbeat->failure = late_failure;
    heartbeat->abort = abort_communicators;
    pthread_mutex_unlock(&heartbeat->lock);
}

/* The driver takes memory for a kernel at its first launch, and NCCL chooses a kernel by the collective's kind and
 * size. The warm-up makes them take that memory before the plan measures what is free. */
static void warm_up(lm_device *device, lm_process_group group) {
    for (int64_t count = LM_CUDA_SCRATCH_BYTES / sizeof(float); count > 0; count /= 64)
        for (lm_collective_kind kind = LM_ALL_REDUCE; kind <= LM_BROADCAST; kind++) {
            lm_collective collective = {kind, 0, {lm_cuda_of(device)->scratch, LM_F32, 1, count, count}, group};
            start_collectives(device, &collective, 1);
        }
    device->wait(device);
}

const char *lm_cuda_get_nccl_id(lm_device *device, lm_cuda_nccl_id *id) {
    ncclUniqueId own;
    if (check(device, ncclGetUniqueId(&own), "connecting the ranks")) memcpy(id, &own, sizeof own);
    return device->failure;
}

void lm_cuda_init_nccl(lm_device *device, const lm_cuda_nccl_id *id) {
    lm_cuda *cuda = lm_cuda_of(device);
    struct lm_cuda_nccl *nccl = cuda->nccl = lm_cuda_new_state(device, sizeof *nccl);
    if (!nccl) return;
    ncclUniqueId own;
    int lowest = 0, highest = 0;
    memcpy(&own, id, sizeof own);
    lm_heartbeat_begin_wait(device->comm->heartbeat, "NCCL's start-up");
    check(device, ncclCommInitRank(&nccl->communicators[LM_WORLD], device->comm->world_size, own, device->comm->rank),
          "connecting the ranks");
    lm_heartbeat_end_wait(device->comm->heartbeat);
    if (!device->failure) show_to_watchdog(device->comm->heartbeat, nccl);
    /* At the highest priority, NCCL's few blocks do not queue behind a matmul's thousands. */
    lm_cuda_check(device, cudaDeviceGetStreamPriorityRange(&lowest, &highest), "making a stream");
    lm_cuda_check(device, cudaStreamCreateWithPriority(&nccl->stream, cudaStreamNonBlocking, highest),
                  "making a stream");
    lm_cuda_check(device, cudaEventCreateWithFlags(&nccl->computed, cudaEventDisableTiming), "making an event");
    for (int i = 0; i < HANDLE_EVENTS; i++)
        lm_cuda_check(device, cudaEventCreateWithFlags(&nccl->finished[i], cudaEventDisableTiming), "making an event");
    warm_up(device, LM_WORLD);
}

static void split(lm_device *device, lm_process_group group) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 18, 1)
    ncclComm_t *communicators = lm_cuda_of(device)->nccl->communicators, made = NULL;
    int rank = device->comm->rank, color = lm_group_color(group, rank, device->shard_group_size);
    if (check(device, ncclCommSplit(communicators[LM_WORLD], color, rank, &made, NULL), "grouping the ranks"))
        communicators[group] = made;
#else
    (void)group;
    lm_cuda_fail(device, "groups of ranks need ncclCommSplit; build lmsuite with NCCL 2.18 or later");
#endif
}

/* ncclCommSplit may deadlock while its parent has a collective outstanding. */
void lm_cuda_split_nccl(lm_device *device) {
    lm_heartbeat *heartbeat = device->comm->heartbeat;
    device->wait(device);
    lm_heartbeat_begin_wait(heartbeat, "NCCL's split into groups");
    if (heartbeat) pthread_mutex_lock(&heartbeat->lock);
    for (lm_process_group group = LM_SHARD_GROUP; group < LM_PROCESS_GROUPS && !is_given_up(device); group++)
        split(device, group);
    if (heartbeat) pthread_mutex_unlock(&heartbeat->lock);
    lm_heartbeat_end_wait(heartbeat);
    warm_up(device, LM_SHARD_GROUP);
    warm_up(device, LM_REPLICA_GROUP);
}

void lm_cuda_open_collectives(lm_device *device) {
    device->start_collectives = start_collectives;
    device->wait_collectives = wait_collectives;
}

void lm_cuda_close_collectives(lm_device *device) {
    struct lm_cuda_nccl *nccl = lm_cuda_of(device)->nccl;
    if (!nccl) return;
    lm_heartbeat *heartbeat = device->comm->heartbeat;
    lm_heartbeat_begin_wait(heartbeat, "NCCL's shutdown");
    show_to_watchdog(heartbeat, NULL);
    bool is_aborted = heartbeat && heartbeat->given_up;
    if (device->failure && !is_aborted) abort_communicators(nccl);
    for (int group = LM_PROCESS_GROUPS - 1; group >= 0 && !device->failure && !is_aborted; group--)
        if (nccl->communicators[group]) ncclCommDestroy(nccl->communicators[group]);
    lm_heartbeat_end_wait(heartbeat);
    if (nccl->stream) cudaStreamDestroy(nccl->stream);
    if (nccl->computed) cudaEventDestroy(nccl->computed);
    for (int i = 0; i < HANDLE_EVENTS; i++)
        if (nccl->finished[i]) cudaEventDestroy(nccl->finished[i]);
    free(nccl);
}
