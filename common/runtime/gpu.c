#include "common/runtime/gpu.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/runtime/runtime.h"

lm_status lm_gpu_find(const lm_cuda_module **module, bool *absent, lm_error *err) {
    const char *named = getenv("LMSUITE_CUDA_MODULE"), *visible = getenv("CUDA_VISIBLE_DEVICES");
    bool is_named = named && named[0];
    lm_path path =
        is_named ? lm_path_of("%s%s", strchr(named, '/') ? "" : "./", named) : lm_path_in_prefix("lib/lmsuite-cuda.so");
    *module = NULL;
    *absent = true;
    /* NVIDIA's libraries take seconds to load from a cold disk, which a node without a GPU is spared. */
    if (!is_named && !dlopen("libcuda.so.1", RTLD_LAZY)) return lm_refuse(err, LM_CUDA_NO_DRIVER);
    if (!is_named && visible && !visible[0]) return lm_refuse(err, LM_CUDA_NONE_VISIBLE);
    if (!is_named && !lm_path_exists(path.text))
        return lm_refuse(err, "%s is missing; build lmsuite where nvcc and NCCL are found", path.text);
    *absent = false;
    if (!lm_path_exists(path.text)) return lm_refuse(err, "%s is missing; correct LMSUITE_CUDA_MODULE", path.text);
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

/* NCCL would refuse a shared card too, but only as "invalid usage". */
static lm_status check_cards_differ(const lm_ranks *ranks, lm_cuda_card_id own, lm_error *err) {
    lm_cuda_card_id *cards = lm_alloc(ranks->count, sizeof *cards);
    cards[ranks->rank] = own;
    lm_ranks_reduce(ranks, cards, (int64_t)ranks->count * LM_COUNT_OF(own.words), LM_I64, LM_REDUCE_SUM);
    int first = 0;
    while (memcmp(&cards[first], &own, sizeof own) != 0)
        first++;
    free(cards);
    if (first == ranks->rank) return LM_OK;
    return lm_refuse(err,
                     "ranks %d and %d would share a GPU; start one rank for each GPU of a node, or use --device cpu",
                     first, ranks->rank);
}

static lm_status connect_ranks(lm_device *device, const lm_cuda_module *module, lm_error *err) {
    lm_cuda_group_id id = {0};
    const char *problem = device->ranks->rank == 0 ? module->make_group(device, &id) : NULL;
    LM_TRY(lm_agree(device->ranks, problem ? lm_fail(err, "%s", problem) : LM_OK, err));
    lm_ranks_broadcast(device->ranks, &id, sizeof id, 0);
    module->join_group(device, &id);
    return lm_device_status(device, err);
}

lm_status lm_gpu_open(lm_device *device, const lm_cuda_module *module, const lm_ranks *ranks, lm_cuda_options options,
                      bool connect_alone, lm_error *err) {
    lm_cuda_card_id card = {0};
    const char *problem = module->open(device, &card, ranks, options);
    LM_TRY(lm_agree(ranks, problem ? lm_refuse(err, "cannot use the GPU: %s", problem) : LM_OK, err));
    LM_TRY(lm_agree(ranks, check_cards_differ(ranks, card, err), err));
    return ranks->count > 1 || connect_alone ? connect_ranks(device, module, err) : LM_OK;
}
