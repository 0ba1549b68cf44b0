#pragma once

#include "kernels/cuda/module.h"

/* This returns the data sheet's dense FLOP/s, which MFU divides by, or 0 if no GPU of this name and size is known. */
double lm_cuda_peak_flops(const char *name, int multiprocessors, lm_cuda_options options);
