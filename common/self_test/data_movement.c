#include "common/self_test/data_movement.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/self_test/cases.h"

/* This pairs a tensor with a dense copy on the host. */
typedef struct {
    lm_tensor tensor;
    int64_t count, bytes;
    float *host;
} mirrored;

static mirrored make(lm_device *device, int64_t rows, int64_t cols) {
    mirrored m = {.tensor = {NULL, LM_F32, rows, cols, lm_aligned(cols)}, .count = rows * cols};
    m.bytes = rows * m.tensor.stride * (int64_t)sizeof(float);
    m.tensor.data = lm_bench_allocate(device, m.bytes);
    m.host = lm_alloc(m.count, sizeof *m.host);
    return m;
}

/* The pattern has whole numbers, whose sums over ranks are exact. Its period is prime, so no shift by a buffer's size
 * goes unseen. */
static float pattern(int64_t index) {
    return (float)(index % 251);
}

static void upload_pattern(lm_device *device, mirrored m, float offset) {
    for (int64_t i = 0; i < m.count; i++)
        m.host[i] = pattern(i) + offset;
    device->upload(device, m.tensor, m.host);
    memset(m.host, 0xff, (size_t)m.count * sizeof *m.host);
}

/* This says whether the tensor holds factor * pattern + offset, and frees it. */
static bool holds(lm_device *device, mirrored m, float factor, float offset) {
    bool right = true;
    device->download(device, m.host, m.tensor);
    for (int64_t i = 0; i < m.count; i++)
        right &= m.host[i] == factor * pattern(i) + offset;
    device->release(device, m.tensor.data, m.bytes);
    free(m.host);
    return right;
}

static const char *new_memory(lm_device *device) {
    return holds(device, make(device, 33, 1001), 0, 0) ? NULL : "new memory is not zeros";
}

/* Together the tensors are larger than any staging buffer, and no wait comes between the uploads. */
static const char *upload_and_download(lm_device *device) {
    mirrored tall = make(device, 4099, 1365), wide = make(device, 1, 5000011);
    upload_pattern(device, tall, 1);
    upload_pattern(device, wide, 2);
    bool tall_right = holds(device, tall, 1, 1), wide_right = holds(device, wide, 1, 2);
    return tall_right && wide_right ? NULL : "what was downloaded is not what was uploaded";
}

static float sum_of_ranks(const lm_device *device) {
    return (float)device->comm->world_size * (float)(device->comm->world_size - 1) / 2;
}

/* As in the backward pass, each all-reduce follows the work that made its input, and the last handle covers them
 * all. */
static const char *all_reduce(lm_device *device) {
    static const int64_t lengths[] = {1, 1003, 1 << 16, (1 << 21) + 5};
    mirrored parts[LM_COUNT_OF(lengths)];
    float ranks = (float)device->comm->world_size;
    bool right = true;
    for (int i = 0; i < LM_COUNT_OF(lengths); i++) {
        parts[i] = make(device, 1, lengths[i]);
        upload_pattern(device, parts[i], (float)(device->comm->rank + i));
        device->start_collectives(device, &(lm_collective){LM_ALL_REDUCE, 0, parts[i].tensor}, 1);
    }
    device->wait_collectives(device, device->start_collectives(device, NULL, 0));
    for (int i = LM_COUNT_OF(lengths) - 1; i >= 0; i--)
        right &= holds(device, parts[i], ranks, sum_of_ranks(device) + ranks * (float)i);
    return right ? NULL : "the sum over the ranks is wrong";
}

/* The tensor is small enough for every start, and large enough that a ring gives each rank a part of it. */
bool lm_all_reduce_is_exact(lm_device *device) {
    mirrored x = make(device, 1, 16411);
    upload_pattern(device, x, (float)device->comm->rank);
    device->wait_collectives(device,
                             device->start_collectives(device, &(lm_collective){LM_ALL_REDUCE, 0, x.tensor}, 1));
    return holds(device, x, (float)device->comm->world_size, sum_of_ranks(device));
}

/* The first half of a bf16 tensor is all-reduced, and the second is reduced to the last rank. Only four ranks add more
 * than zeros, so that every partial sum is a whole number below 256, which bf16 holds exactly. */
static bool bf16_sums_are_exact(lm_device *device, int64_t half) {
    const lm_comm *comm = device->comm;
    int64_t adding = lm_min(4, comm->world_size), bytes = 2 * half * (int64_t)sizeof(uint16_t);
    lm_tensor x = {lm_bench_allocate(device, bytes), LM_BF16, 1, 2 * half, 2 * half};
    uint16_t *host = lm_alloc(x.cols, sizeof *host);
    for (int64_t i = 0; i < x.cols && comm->rank >= comm->world_size - adding; i++)
        host[i] = lm_f32_to_bf16((float)(i % 53 + comm->world_size - 1 - comm->rank));
    device->upload(device, x, host);
    const lm_collective sums[] = {{LM_ALL_REDUCE, 0, lm_cols(x, 0, half)},
                                  {LM_REDUCE, comm->world_size - 1, lm_cols(x, half, half)}};
    device->wait_collectives(device, device->start_collectives(device, sums, LM_COUNT_OF(sums)));
    device->download(device, host, x);
    bool right = true;
    for (int64_t i = 0; i < (comm->rank == comm->world_size - 1 ? x.cols : half); i++) {
        int64_t expected = adding * (i % 53) + adding * (adding - 1) / 2;
        right &= lm_bf16_to_f32(host[i]) == (float)expected;
    }
    device->release(device, x.data, bytes);
    free(host);
    return right;
}

bool lm_bf16_reductions_are_exact(lm_device *device) {
    return bf16_sums_are_exact(device, 16411);
}

static const char *bf16_reductions(lm_device *device) {
    bool short_is_right = bf16_sums_are_exact(device, 1), long_is_right = bf16_sums_are_exact(device, 1000003);
    return short_is_right && long_is_right ? NULL : "the sum over the ranks is wrong";
}

/* As under sharding, each part is reduced to its owner and then broadcast, with no wait between. The broadcasts are cut
 * at other offsets, within a float. Rank 0 is in a host collective while the others wait for its queued ones. */
static const char *reduce_and_broadcast(lm_device *device) {
    enum { PART = 600011 };
    const lm_comm *comm = device->comm;
    mirrored x = make(device, 1, (int64_t)PART * comm->world_size);
    lm_collective *list = lm_alloc(2 * (int64_t)comm->world_size, sizeof *list);
    upload_pattern(device, x, (float)comm->rank);
    for (int root = 0; root < comm->world_size; root++)
        list[root] = (lm_collective){LM_REDUCE, root, lm_cols(x.tensor, (int64_t)root * PART, PART)};
    device->start_collectives(device, list, comm->world_size);
    for (int64_t root = 0, last = comm->world_size - 1; root <= last; root++) {
        lm_tensor bytes = {lm_element(x.tensor, 0, root * PART), LM_U8, 1, PART * sizeof(float), PART * sizeof(float)};
        list[2 * (last - root)] = (lm_collective){LM_BROADCAST, (int)root, lm_cols(bytes, 7, bytes.cols - 7)};
        list[2 * (last - root) + 1] = (lm_collective){LM_BROADCAST, (int)root, lm_cols(bytes, 0, 7)};
    }
    int64_t handle = device->start_collectives(device, list, 2 * (int64_t)comm->world_size), nothing = 0;
    free(list);
    if (comm->rank != 0) device->wait(device);
    lm_comm_all_reduce(comm, &nothing, 1, LM_I64, LM_REDUCE_SUM);
    if (comm->rank == 0) device->wait_collectives(device, handle);
    return holds(device, x, (float)comm->world_size, sum_of_ranks(device)) ? NULL : "a reduce or broadcast is wrong";
}

/* This has more handles in flight than a back end has events. Each part is changed right after the wait for its own
 * handle. */
static const char *many_in_flight(lm_device *device) {
    enum { HANDLES = 300, PART = 5 };
    mirrored x = make(device, 1, (int64_t)HANDLES * PART);
    int64_t handles[HANDLES + 1] = {0};
    bool rising = true;
    upload_pattern(device, x, (float)device->comm->rank);
    for (int64_t i = 0; i < HANDLES; i++) {
        lm_collective sum = {LM_ALL_REDUCE, 0, lm_cols(x.tensor, i * PART, PART)};
        lm_collective empty = {LM_BROADCAST, 0, lm_cols(x.tensor, 0, 0)};
        handles[i + 1] = device->start_collectives(device, (lm_collective[]){empty, sum}, 2);
        rising &= handles[i + 1] > handles[i];
    }
    for (int64_t i = 0; i < HANDLES; i++) {
        lm_tensor part = lm_cols(x.tensor, i * PART, PART);
        device->wait_collectives(device, handles[i + 1]);
        device->wait_collectives(device, handles[i / 2]);
        LM_COMPUTE(device, "part = part + 1", part);
    }
    bool right = holds(device, x, (float)device->comm->world_size, sum_of_ranks(device) + 1);
    return !rising ? "the handles do not rise" : right ? NULL : "an all-reduce was unfinished after its wait";
}

/* As under hybrid sharding, a part is reduced to its owner in the shard group, summed over the owner's replicas, and
 * broadcast again, with no wait between. The replicas of owner 0 also broadcast its part, so that the ranks' calls
 * differ. */
bool lm_group_collectives_are_exact(lm_device *device) {
    enum { PART = 4099 };
    int size = device->shard_group_size, own = device->comm->rank % size, replicas = device->comm->world_size / size;
    mirrored x = make(device, 1, (int64_t)PART * size);
    lm_collective *list = lm_alloc(size, sizeof *list);
    upload_pattern(device, x, (float)device->comm->rank);
    for (int root = 0; root < size; root++)
        list[root] = (lm_collective){LM_REDUCE, root, lm_cols(x.tensor, (int64_t)root * PART, PART), LM_SHARD_GROUP};
    lm_collective across = {LM_ALL_REDUCE, 0, list[own].x, LM_REPLICA_GROUP};
    device->start_collectives(device, list, size);
    device->start_collectives(device, &across, 1);
    across = (lm_collective){LM_BROADCAST, replicas - 1, across.x, LM_REPLICA_GROUP};
    device->start_collectives(device, &across, own == 0);
    for (int root = 0; root < size; root++)
        list[root].kind = LM_BROADCAST;
    device->wait_collectives(device, device->start_collectives(device, list, size));
    free(list);
    return holds(device, x, (float)device->comm->world_size, sum_of_ranks(device));
}

/* The groups are the largest that divide the ranks into several, and a single rank is its own group. */
static const char *in_groups(lm_device *device) {
    int size = (int)lm_max(1, device->comm->world_size / 2);
    while (device->comm->world_size % size != 0)
        size--;
    if (device->shard_group_size == 0) device->open_groups(device, size);
    return lm_group_collectives_are_exact(device) ? NULL : "a sum within and across groups of ranks is wrong";
}

const lm_movement_check lm_movement_checks[] = {
    {"allocate", new_memory},
    {"upload and download", upload_and_download},
    {"collectives, all-reduce", all_reduce},
    {"collectives, reduce and broadcast by owner", reduce_and_broadcast},
    {"collectives, sums in bf16", bf16_reductions},
    {"collectives, many in flight", many_in_flight},
    {"collectives, in groups of ranks", in_groups},
    {NULL},
};
