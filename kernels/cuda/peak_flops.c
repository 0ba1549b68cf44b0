/* These peak FLOP/s come from NVIDIA's data sheets, for dense matmuls with fp32 accumulation. Variants of one chip
 * differ, so a GPU must match by its whole name. A MIG slice or a virtual GPU has fewer multiprocessors. */
#include "kernels/cuda/peak_flops.h"

static const struct {
    const char *name;
    int multiprocessors;
    double fp32, tf32, half; /* TFLOP/s */
} gpus[] = {
    {"NVIDIA A100-SXM4-40GB", 108, 19.5, 156, 312},
    {"NVIDIA A100-SXM4-80GB", 108, 19.5, 156, 312},
    {"NVIDIA A100-PCIE-40GB", 108, 19.5, 156, 312},
    {"NVIDIA A100 80GB PCIe", 108, 19.5, 156, 312},
    {"NVIDIA H100 80GB HBM3", 132, 66.9, 494.7, 989.4},
    {"NVIDIA H100 PCIe", 114, 51.2, 378, 756},
    {"NVIDIA H100 NVL", 132, 60, 417.5, 835.5},
    {"NVIDIA H200", 132, 66.9, 494.7, 989.4},
    {"NVIDIA H200 NVL", 132, 60, 417.5, 835.5},
    /* The first two names give the size of the Grace CPU's memory. All three have the same GPU rates. */
    {"NVIDIA GH200 120GB", 132, 67, 494, 990},
    {"NVIDIA GH200 480GB", 132, 67, 494, 990},
    {"NVIDIA GH200 144G HBM3e", 132, 67, 494, 990},
    /* This is the GPU of the HGX and DGX B200. The one in a GB200 is faster, and has another name. */
    {"NVIDIA B200", 148, 75, 1100, 2250},
};

double lm_cuda_peak_flops(const char *name, int multiprocessors, lm_cuda_options options) {
    for (size_t i = 0; i < sizeof gpus / sizeof *gpus; i++)
        if (strcmp(name, gpus[i].name) == 0 && multiprocessors == gpus[i].multiprocessors)
            return 1e12 * (options.dtype != LM_F32 ? gpus[i].half : options.tf32 ? gpus[i].tf32 : gpus[i].fp32);
    return 0;
}
