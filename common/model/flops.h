/* The FLOPs that the mathematics of training needs. Padding, masked scores and recomputation do not count. */
#pragma once

#include "common/data/loader.h"
#include "common/model/model.h"

/* Forward and backward, over one micro-batch. */
double lm_training_flops(const lm_model *model, const lm_batch *batch);
