#include "common/runtime/runtime.h"

#include <stdlib.h>

#include "common/base/launcher.h"
#include "common/base/log.h"
#include "common/runtime/gpu.h"
#include "common/runtime/host_memory.h"
#include "kernels/cpu/cpu.h"
#include "kernels/heartbeat.h"

enum { MAX_THREADS = 1024 };

static const char *const device_names[] = {"auto", "cpu", "cuda", NULL};

const lm_option lm_device_option_table[] = {
    {LM_OPTION(lm_device_options, device, LM_OPT_CHOICE), "auto", "where to compute; auto uses GPUs if there are any",
     .choices = device_names},
    {LM_OPTION(lm_device_options, dtype, LM_OPT_CHOICE), NULL,
     "the dtype of the matmuls and activations; the default is bfloat16 on a GPU and float32 on a CPU",
     .choices = lm_float_dtype_names, .shapes_result = true},
    {LM_OPTION(lm_device_options, tf32, LM_OPT_SWITCH), NULL, "run float32 matmuls on a GPU's tensor cores, in TF32",
     .shapes_result = true},
    {LM_OPTION(lm_device_options, threads, LM_OPT_COUNT), NULL,
     "the CPU threads of each rank; the default is OMP_NUM_THREADS, or else the rank's share of the cores, up to "
     "SLURM_CPUS_PER_TASK",
     .min = 1, .max = MAX_THREADS},
    {LM_OPTION(lm_device_options, device_memory, LM_OPT_BYTES), NULL,
     "the most memory that each rank may use, on its GPU or in a CPU run, such as 24G; G, GB and GiB all mean 2^30 "
     "bytes"},
    {NULL},
};

static int thread_count(const lm_comm *comm, const lm_device_options *options) {
    if (options->threads != LM_UNSET) return (int)options->threads;
    const char *variable = getenv("OMP_NUM_THREADS");
    long wanted = variable ? strtol(variable, NULL, 10) : 0;
    return wanted >= 1 && wanted <= MAX_THREADS ? (int)wanted : lm_launcher_limit_cores(comm->cores);
}

/* This call is collective. It leaves *module NULL if the choice is the CPU. */
static lm_status choose_device(const lm_cuda_module **module, const lm_comm *comm, lm_device_options *options,
                               lm_error *err) {
    lm_error why = {"it was given --device cpu; give all ranks the same options"};
    bool absent = true;
    *module = NULL;
    int64_t found = options->device != LM_DEVICE_CPU && lm_gpu_find(module, &absent, &why) == LM_OK, with_gpu = found;
    lm_comm_all_reduce(comm, &with_gpu, 1, LM_I64, LM_REDUCE_SUM);
    if (found) return LM_OK;
    if (with_gpu > 0)
        return lm_refuse(err, "rank %d, unlike others, has no GPU: %s, or use --device cpu", comm->rank, why.message);
    if (options->device == LM_DEVICE_CUDA || !absent)
        return lm_refuse(err, "--device %s: %s, or use --device cpu", device_names[options->device], why.message);
    if (options->device == LM_DEVICE_AUTO) options->why_cpu = why;
    return LM_OK;
}

static lm_status resolve_dtype(lm_device_options *options, bool on_gpu, lm_error *err) {
    if (options->dtype < 0) options->dtype = on_gpu ? LM_BF16 : LM_F32;
    if (options->tf32 && (!on_gpu || options->dtype != LM_F32))
        return lm_refuse(err, "--tf32 is for --dtype float32 on a GPU; give --tf32 false");
    return LM_OK;
}

/* A twentieth of the memory is left to the system and the launcher. */
static lm_status open_cpu(lm_device *device, const lm_comm *comm, const lm_device_options *options, lm_error *err) {
    if (!lm_cpu_open(device, comm, thread_count(comm, options), lm_cpu_vector_level()))
        return lm_fail(err, "out of memory while opening the device");
    device->memory_bytes = lm_min(device->memory_bytes, lm_cgroup_memory_limit("") / comm->local_world_size) / 20 * 19;
    return LM_OK;
}

/* This returns the limit that --device_memory puts on device->memory_bytes. */
static int64_t given_memory(const lm_device *device, const lm_device_options *options, int ranks) {
    if (options->device_memory == LM_UNSET) return LM_UNKNOWN_MEMORY;
    int64_t allowance = lm_gpu_allowance(ranks, options->shard_group_size > 0);
    return options->device_memory - (lm_device_is_gpu(device) ? allowance + device->peak_bytes : 0);
}

lm_status lm_device_open(lm_device *device, const lm_comm *comm, lm_device_options *options, lm_error *err) {
    const lm_cuda_module *module;
    *device = (lm_device){0};
    LM_TRY(lm_agree(comm, choose_device(&module, comm, options, err), err));
    LM_TRY(resolve_dtype(options, module != NULL, err));
    if (module)
        LM_TRY(lm_gpu_open(device, module, comm,
                           (lm_cuda_options){(lm_dtype)options->dtype, options->tf32, options->gpu_index},
                           options->connect_alone, err));
    else
        LM_TRY(lm_agree(comm, open_cpu(device, comm, options, err), err));
    if (options->shard_group_size > 0) device->open_groups(device, options->shard_group_size);
    device->memory_bytes = lm_min(device->memory_bytes, given_memory(device, options, comm->world_size));
    return lm_device_status(device, err);
}

lm_status lm_device_describe(lm_device *device, const lm_comm *comm, int planned_ranks, int ranks_per_node,
                             lm_device_options *options, lm_error *err) {
    bool is_sized = options->device_memory != LM_UNSET;
    bool on_gpu =
        options->device == LM_DEVICE_AUTO ? is_sized || lm_gpu_may_be_present() : options->device == LM_DEVICE_CUDA;
    LM_TRY(resolve_dtype(options, on_gpu, err));
    if (on_gpu) {
        lm_gpu_describe(device);
    } else {
        lm_comm sharing = {.world_size = 1, .local_world_size = ranks_per_node};
        sharing.cores = (int)lm_max(1, comm->cores * comm->local_world_size / ranks_per_node);
        LM_TRY(open_cpu(device, &sharing, options, err));
    }
    device->comm = comm;
    if (on_gpu || is_sized) device->memory_bytes = given_memory(device, options, planned_ranks);
    return LM_OK;
}

int64_t lm_device_process_bytes(const lm_device *device, lm_dtype dtype) {
    return lm_device_is_gpu(device) ? device->peak_bytes
                                    : lm_process_bytes(device->threads, dtype, device->comm->world_size);
}

void lm_device_log_choice(const lm_device_options *options) {
    if (options->why_cpu.message[0]) lm_log("--device auto chose the CPU. For a GPU: %s", options->why_cpu.message);
}

lm_status lm_device_status(const lm_device *device, lm_error *err) {
    if (!device->failure) return LM_OK;
    if (device->comm->world_size == 1) return lm_fail(err, "%s: %s", device->description, device->failure);
    if (!lm_comm_heartbeat()->given_up) { /* Otherwise the watchdog has already said why. */
        lm_log_speak_up();
        lm_log("error: %s: %s: %s", lm_rank_text(device->comm->rank).text, device->description, device->failure);
    }
    lm_comm_abort(LM_FAILED);
    return LM_FAILED;
}

lm_status lm_device_check(lm_device *device, lm_error *err) {
    device->wait(device);
    return lm_device_status(device, err);
}

void lm_device_close(lm_device *device) {
    if (device->close) device->close(device);
}
