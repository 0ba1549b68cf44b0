/* The CUDA module for ranks that share one GPU, so that a host with a single card can check NCCL's part. Each rank
 * claims a card of its own on a host of its own, and NCCL joins them by sockets on the loopback interface. The ranks'
 * kernels take turns on the card, so this says nothing about speed. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/module.h"

__attribute__((visibility("default"))) lm_cuda_module lm_cuda_exports;
static const lm_cuda_module *real;

static const char *open_as_own_card(lm_device *device, lm_cuda_uuid *uuid, const lm_comm *comm,
                                    lm_cuda_options options) {
    char host[32];
    snprintf(host, sizeof host, "host-%d", comm->rank);
    setenv("NCCL_HOSTID", host, 1);
    setenv("NCCL_NET", "Socket", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    const char *problem = real->open(device, uuid, comm, options);
    uuid->words[0] ^= comm->rank;
    return problem;
}

__attribute__((constructor)) static void wrap_real_module(void) {
    const char *path = getenv("LMSUITE_REAL_CUDA_MODULE");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    real = library ? dlsym(library, LM_CUDA_MODULE_SYMBOL) : NULL;
    if (!real) {
        fprintf(stderr, "cannot load LMSUITE_REAL_CUDA_MODULE: %s\n", path ? dlerror() : "it is not set");
        return;
    }
    lm_cuda_exports = *real;
    lm_cuda_exports.open = open_as_own_card;
}
