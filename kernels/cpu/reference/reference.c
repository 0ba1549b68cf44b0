#include "kernels/cpu/reference/reference.h"

void lm_reference_open(lm_device *device, const lm_comm *comm) {
    *device = (lm_device){.description = "reference loops", .comm = comm};
    lm_cpu_install_memory(device);
    lm_reference_install_algebra(device);
    lm_reference_install_factoring(device);
    lm_reference_install_model(device);
    lm_reference_install_adam(device);
}
