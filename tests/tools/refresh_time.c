/* Times the singular vectors of each matrix's shorter side, all in one call, as in a refresh of GaLore's projectors. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "common/base/command.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/runtime/runtime.h"
#include "kernels/factoring.h"

enum { MOST_MATRICES = 256 };

static lm_tensor host_tensor(lm_dtype dtype, int64_t rows, int64_t cols) {
    int64_t bytes = rows * cols * lm_dtype_bytes(dtype);
    return (lm_tensor){memset(lm_alloc(bytes, 1), 1, (size_t)bytes), dtype, rows, cols, cols};
}

static bool read_job(lm_svd_job *job) {
    int64_t sizes[3];
    if (fread(sizes, sizeof sizes, 1, stdin) != 1) return false;
    job->x = host_tensor(LM_F32, sizes[0], sizes[1]);
    if (sizes[0] < sizes[1])
        job->left = host_tensor(LM_F32, sizes[0], sizes[2]);
    else
        job->right = host_tensor(LM_F32, sizes[2], sizes[1]);
    return fread(job->x.data, (size_t)(sizes[0] * sizes[1]) * sizeof(float), 1, stdin) == 1;
}

static void print_times(lm_device *device, const lm_svd_job *jobs, int count) {
    int64_t bytes = 1;
    for (const lm_svd_job *job = jobs; job < jobs + count; job++)
        bytes = lm_max(bytes, device->factoring_bytes(device, job->x.rows, job->x.cols, lm_svd_count(job), count));
    lm_tensor workspace = host_tensor(LM_U8, 1, bytes);
    double started = lm_now();
    clock_t used = clock();
    device->singular_vectors(device, jobs, count, workspace);
    printf("{\"matrices\": %d, \"wall\": %.4f, \"cpu\": %.4f}\n", count, lm_now() - started,
           (double)(clock() - used) / CLOCKS_PER_SEC);
    free(workspace.data);
}

static lm_status measure(const lm_ranks *ranks, lm_device_options *options, lm_error *err) {
    lm_device device;
    lm_svd_job jobs[MOST_MATRICES] = {0};
    int count = 0;
    options->device = LM_DEVICE_CPU;
    LM_TRY(lm_device_open(&device, ranks, options, err));
    while (count < MOST_MATRICES && read_job(&jobs[count]))
        count++;
    print_times(&device, jobs, count);
    for (const lm_svd_job *job = jobs; job < jobs + MOST_MATRICES; job++) {
        free(job->x.data);
        free(job->left.data);
        free(job->right.data);
    }
    lm_device_close(&device);
    return LM_OK;
}

static lm_status refresh_time(const lm_ranks *ranks, int argc, char **argv, lm_error *err) {
    lm_device_options options;
    lm_command command = {.program = "refresh_time",
                          .summary = "Prints the CPU's seconds as JSON. Each matrix on stdin is its rows, columns and "
                                     "count of vectors in int64, and then its entries in fp32.",
                          .usage = "[--threads N]",
                          .examples = "",
                          .groups = {{"Device", lm_device_option_table, &options}}};
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = measure(ranks, &options, err);
    lm_command_free(&command);
    return status;
}

int main(int argc, char **argv) {
    return lm_run_on_ranks("refresh_time", refresh_time, argc, argv);
}
