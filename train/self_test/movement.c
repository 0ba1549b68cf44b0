#include "train/self_test/movement.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "train/self_test/cases.h"

/* A tensor, and a dense copy on the host. */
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

/* Whole numbers, whose sums over ranks are exact. The period is prime, so no shift by a buffer's size goes unseen. */
static float pattern(int64_t index) {
    return (float)(index % 251);
}

static void upload_pattern(lm_device *device, mirrored m, float offset) {
    for (int64_t i = 0; i < m.count; i++)
        m.host[i] = pattern(i) + offset;
    device->upload(device, m.tensor, m.host);
    memset(m.host, 0xff, (size_t)m.count * sizeof *m.host);
}

/* Whether it holds factor * pattern + offset. Frees it. */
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

/* Together they are larger than any staging buffer, and no wait comes between the uploads. */
static const char *transfers(lm_device *device) {
    mirrored tall = make(device, 4099, 1365), wide = make(device, 1, 5000011);
    upload_pattern(device, tall, 1);
    upload_pattern(device, wide, 2);
    bool tall_right = holds(device, tall, 1, 1), wide_right = holds(device, wide, 1, 2);
    return tall_right && wide_right ? NULL : "what was downloaded is not what was uploaded";
}

/* As in backward: each sum follows the work that made its input, and one join covers them all. */
static const char *all_reduce(lm_device *device) {
    static const int64_t lengths[] = {1, 1003, 1 << 16, (1 << 21) + 5};
    mirrored parts[LM_COUNT_OF(lengths)];
    float ranks = (float)device->ranks->count;
    bool right = true;
    for (int i = 0; i < LM_COUNT_OF(lengths); i++) {
        parts[i] = make(device, 1, lengths[i]);
        upload_pattern(device, parts[i], (float)(device->ranks->rank + i));
        device->exchange(device, &(lm_transfer){LM_SUM_FOR_ALL, 0, parts[i].tensor}, 1);
    }
    device->await_exchange(device, device->exchange(device, NULL, 0));
    for (int i = LM_COUNT_OF(lengths) - 1; i >= 0; i--)
        right &= holds(device, parts[i], ranks, ranks * ((ranks - 1) / 2 + (float)i));
    return right ? NULL : "the sum over the ranks is wrong";
}

const lm_movement_check lm_movement_checks[] = {
    {"allocate", new_memory},
    {"upload and download", transfers},
    {"all_reduce", all_reduce},
    {NULL},
};
