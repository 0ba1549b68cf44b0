/* lm-train --self_test: every operation, transfer and collective of the user's device, against the CPU. */
#pragma once

#include "common/runtime/runtime.h"

/* Collective. Takes the checks whose names hold `only`, or all if it is NULL. Fails if any differs. */
LM_CHECKED lm_status lm_self_test(const lm_comm *comm, lm_device_options *options, const char *only, lm_error *err);
