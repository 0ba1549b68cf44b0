/* lm-train --self_test compares every operation, copy and collective of the user's device with the reference loops. */
#pragma once

#include "common/runtime/runtime.h"

/* This call is collective. It runs the checks whose names contain `only`, or all if that is NULL, and fails if any
 * does. */
LM_CHECKED lm_status lm_self_test(const lm_comm *comm, lm_device_options *options, const char *only, lm_error *err);
