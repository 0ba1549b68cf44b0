/* For inputs that only the first rank reads, since they may be pipes. */
#pragma once

#include <stddef.h>

#include "kernels/comm.h"

/* Collective. Gives the first rank its own `items`, and every other a new copy of them. All give the same count. */
void *lm_share_array(const lm_comm *comm, void *items, int64_t count, size_t item_bytes);
