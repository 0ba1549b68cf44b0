/* Starts an all-reduce, and then only watches its last value, as if the rank were inside one long matmul. */
#include <stdlib.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/runtime/ranks_main.h"

enum { ELEMENTS = 4 << 20, PATIENCE_MILLISECONDS = 60000 };

static lm_status watch(const lm_comm *comm, int argc, char **argv, lm_error *err) {
    (void)argc, (void)argv;
    float *values = lm_alloc(ELEMENTS, sizeof *values);
    const volatile float *last = &values[ELEMENTS - 1];
    values[ELEMENTS - 1] = 1;
    lm_tensor x = {.data = values, .dtype = LM_F32, .rows = 1, .cols = ELEMENTS, .stride = ELEMENTS};
    int64_t handle = lm_comm_start_collectives(&(lm_collective){LM_ALL_REDUCE, 0, x, LM_WORLD}, 1);
    for (int naps = 0; naps < PATIENCE_MILLISECONDS && *last != (float)comm->world_size; naps++)
        usleep(1000);
    bool has_arrived = *last == (float)comm->world_size;
    lm_comm_wait_collectives(handle);
    free(values);
    return has_arrived ? LM_OK : lm_fail(err, "the sum did not arrive until the rank waited for it");
}

int main(int argc, char **argv) {
    return lm_run_on_ranks("unattended_all_reduce", NULL, watch, argc, argv);
}
