#include <cstdlib>
#include <map>
#include <string>

#include "tests/emulator/faults/faults.h"

extern "C" {
extern const lm_cuda_module lm_real_cuda_exports; /* The build gives the back end's own exports this name. */
__attribute__((visibility("default"))) lm_cuda_module lm_cuda_exports;
}

lm_device real;

static std::map<std::string, void (*)(lm_device *)> &faults() {
    static std::map<std::string, void (*)(lm_device *)> all;
    return all;
}

fault::fault(const char *name, void (*plant)(lm_device *)) {
    faults()[name] = plant;
}

static const char *open_with_fault(lm_device *device, lm_cuda_uuid *uuid, const lm_comm *comm,
                                   lm_cuda_options options) {
    const char *name = getenv("LMSUITE_FAULT"), *rank = getenv("LMSUITE_FAULT_RANK");
    if (const char *problem = lm_real_cuda_exports.open(device, uuid, comm, options)) return problem;
    if (!name) return nullptr;
    if (!faults().count(name)) return "LMSUITE_FAULT names no fault";
    real = *device;
    if (!rank || strtol(rank, nullptr, 10) == comm->rank) faults()[name](device);
    return nullptr;
}

__attribute__((constructor)) static void wrap_real_module() {
    lm_cuda_exports = lm_real_cuda_exports;
    lm_cuda_exports.open = open_with_fault;
}
