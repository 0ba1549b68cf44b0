/* Singular vectors and QR. */
#include "kernels/cpu/reference/reference.h"

void lm_reference_install_factoring(lm_device *device) {
    (void)device;
}
