#include "common/runtime/gpu.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/runtime/agreement.h"
#include "common/runtime/watchdog.h"
#include "kernels/cuda/memory_model.h"

/* These are guesses that were not measured on a GPU. The context includes the libraries' handles. */
enum { CONTEXT_BYTES = 512 << 20, NCCL_BYTES = 512 << 20, SOLVER_SLACK = 1 << 20 };

/* NVIDIA's libraries take seconds to load from a cold disk, which a node without a GPU is spared. */
static const char *why_no_gpu(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!dlopen("libcuda.so.1", RTLD_LAZY)) return LM_CUDA_NO_DRIVER;
    return visible && !visible[0] ? LM_CUDA_NONE_VISIBLE : NULL;
}

static const char *named_module(void) {
    const char *named = getenv("LMSUITE_CUDA_MODULE");
    return named && named[0] ? named : NULL;
}

bool lm_gpu_may_be_present(void) {
    return named_module() || !why_no_gpu();
}

/* This must run before the module loads, since CUDA's threads may read the environment, and so does NCCL's first call.
 * Variables that the user has set are left alone. */
static void set_nccl_defaults(void) {
    setenv("NCCL_NVLS_ENABLE", "0", false);     /* An all-reduce inside an NVSwitch need not be deterministic. */
    setenv("NCCL_RUNTIME_CONNECT", "0", false); /* NCCL would otherwise allocate after the memory plan. */
}

lm_status lm_gpu_find(const lm_cuda_module **module, bool *absent, lm_error *err) {
    const char *named = named_module(), *why_none = named ? NULL : why_no_gpu();
    lm_path path =
        named ? lm_path_of("%s%s", strchr(named, '/') ? "" : "./", named) : lm_path_in_prefix("lib/lmsuite-cuda.so");
    *module = NULL;
    *absent = true;
    if (why_none) return lm_refuse(err, "%s", why_none);
    if (!named && !lm_path_exists(path.text))
        return lm_refuse(err, "%s is missing; build lmsuite where nvcc and NCCL are found", path.text);
    *absent = false;
    if (!lm_path_exists(path.text)) return lm_refuse(err, "%s is missing; correct LMSUITE_CUDA_MODULE", path.text);
    set_nccl_defaults();
    void *library = dlopen(path.text, RTLD_NOW);
    if (!library)
        return lm_refuse(err, "cannot load the CUDA back end: %s; put cuBLAS, cuSOLVER and NCCL on LD_LIBRARY_PATH",
                         dlerror());
    const lm_cuda_module *found = dlsym(library, LM_CUDA_MODULE_SYMBOL);
    if (!found || found->device_bytes != sizeof(lm_device))
        return lm_refuse(err, "%s is not this version's CUDA back end; build it again", path.text);
    const char *problem = found->probe(absent);
    if (problem) return lm_refuse(err, "%s", problem);
    *module = found;
    return LM_OK;
}

/* NCCL would refuse a shared GPU too, but only as "invalid usage". */
static lm_status check_gpus_differ(const lm_comm *comm, lm_cuda_uuid own, lm_error *err) {
    lm_cuda_uuid *uuids = lm_alloc(comm->world_size, sizeof *uuids);
    uuids[comm->rank] = own;
    lm_comm_all_reduce(comm, uuids, (int64_t)comm->world_size * LM_COUNT_OF(own.words), LM_I64, LM_REDUCE_SUM);
    int first = 0;
    while (memcmp(&uuids[first], &own, sizeof own) != 0)
        first++;
    free(uuids);
    if (first == comm->rank) return LM_OK;
    return lm_refuse(err,
                     "ranks %d and %d would share a GPU; start one rank for each GPU of a node, or use --device cpu",
                     first, comm->rank);
}

static lm_status connect_ranks(lm_device *device, const lm_cuda_module *module, lm_error *err) {
    lm_cuda_nccl_id id = {0};
    const char *problem = device->comm->rank == 0 ? module->get_nccl_id(device, &id) : NULL;
    LM_TRY(lm_agree(device->comm, problem ? lm_fail(err, "%s", problem) : LM_OK, err));
    lm_comm_broadcast(device->comm, &id, sizeof id, 0);
    /* All ranks are here, so only a network that drops packets takes long, and that is not worth the slow time-out. */
    lm_watchdog_enter("the start", -1);
    module->init_nccl(device, &id);
    lm_watchdog_allow_slow_work();
    return LM_OK;
}

lm_status lm_gpu_open(lm_device *device, const lm_cuda_module *module, const lm_comm *comm, lm_cuda_options options,
                      bool connect_alone, lm_error *err) {
    lm_cuda_uuid uuid = {0};
    const char *problem = module->open(device, &uuid, comm, options);
    LM_TRY(lm_agree(comm, problem ? lm_refuse(err, "cannot use the GPU: %s", problem) : LM_OK, err));
    LM_TRY(lm_agree(comm, check_gpus_differ(comm, uuid, err), err));
    return comm->world_size > 1 || connect_alone ? connect_ranks(device, module, err) : LM_OK;
}

/* cuSOLVER states no formula for its work. Users report that the eigensolver's 32-bit length overflows at sides from
 * 23,200 up, which is 4 side^2. A blocked QR needs far less than two copies of its matrix. */
static int64_t eigen_work_bound(lm_device *device, int side) {
    (void)device;
    return 4 * (int64_t)side * side + SOLVER_SLACK;
}

static int64_t qr_work_bound(lm_device *device, int length, int count) {
    (void)device;
    return 2 * (int64_t)length * count + SOLVER_SLACK;
}

static int64_t svd_bytes_bound(lm_device *device, int64_t rows, int64_t cols, int64_t vectors, int64_t jobs) {
    (void)jobs;
    return lm_cuda_svd_bytes(device, rows, cols, vectors, eigen_work_bound, qr_work_bound);
}

static int64_t qr_bytes_bound(lm_device *device, int64_t rows, int64_t cols) {
    return lm_cuda_qr_bytes(device, rows, cols, qr_work_bound);
}

static int64_t eigh_bytes_bound(lm_device *device, int64_t side, int64_t jobs) {
    (void)jobs;
    return lm_cuda_eigh_bytes(device, side, eigen_work_bound);
}

void lm_gpu_describe(lm_device *device) {
    *device = (lm_device){.description = "cuda",
                          .peak_bytes = LM_CUDA_SCRATCH_BYTES + LM_CUDA_TABLE_BYTES,
                          .svd_bytes = svd_bytes_bound,
                          .qr_bytes = qr_bytes_bound,
                          .eigh_bytes = eigh_bytes_bound};
    lm_cuda_set_sizes(device);
}

/* Each of NCCL's communicators has buffers of its own. */
int64_t lm_gpu_allowance(int ranks, bool has_groups) {
    int64_t communicators = has_groups ? LM_PROCESS_GROUPS : ranks > 1;
    return (int64_t)CONTEXT_BYTES + LM_CUDA_LIBRARY_MARGIN + communicators * NCCL_BYTES;
}
