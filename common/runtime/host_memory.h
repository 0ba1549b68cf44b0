/* These functions find how much host memory a CPU rank may have, and how much it takes beside its tensors. */
#pragma once

#include "kernels/device.h"

/* This returns the lowest memory limit on the process's cgroup and those above it, or INT64_MAX if there is none. SLURM
 * and containers enforce their limits in this way. `root` is put before /proc and /sys. */
int64_t lm_cgroup_memory_limit(const char *root);

/* This returns how much more memory the machine and the process's cgroups can give right now, with a twentieth of each
 * limit left over. Cached files count as free. The result is negative where even that twentieth is in use. */
int64_t lm_spare_host_memory(const char *root);

/* This estimates the bytes of the libraries, MPI, the threads' scratch and the checkpoint's buffers. It is fitted to
 * measured runs, and tests/pipeline/test_plan.py holds the whole plan within 5% of those. */
int64_t lm_process_bytes(int threads, lm_dtype dtype, int ranks);
