/* faulty-emulated-cuda.so is the emulated back end with one planted fault, which LMSUITE_FAULT names. It is on the rank
 * that LMSUITE_FAULT_RANK names, or on all. A fault wraps a slot of the device table or a call of the CUDA runtime, so
 * none depends on the text of the back end's kernels.
 *
 * To add a fault, define a static `fault` in operations.cu or data_movement.cu. A new operation of the device table
 * gets a row NO(operation), which makes it do nothing, and a row in test_startup_check.py. */
#pragma once

#include "kernels/cuda/internal.h"

/* A static object of this type registers a fault. `plant` changes the table of a device that has just been opened. */
struct fault {
    fault(const char *name, void (*plant)(lm_device *device));
};

/* This is the table as the back end filled it. */
extern lm_device real;
