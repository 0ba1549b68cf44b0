/* What a rank on the CPU may have of the machine's memory, and what it takes there beside its tensors. */
#pragma once

#include "kernels/device.h"

/* The least limit on this process's control group and those above it, which is how SLURM and containers enforce theirs;
 * INT64_MAX if there is none. `root` is put before /proc and /sys. */
int64_t lm_cgroup_memory_limit(const char *root);

/* Libraries, MPI, the threads' scratch and a checkpoint's pieces. docs/plan.md has the measurements. */
int64_t lm_process_bytes(int threads, lm_dtype dtype, int ranks);
