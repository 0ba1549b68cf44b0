/* --beta1, which SGD and Adafactor share. */
#pragma once

#include "train/step/method.h"

#define LM_MOMENTUM_NAME "momentum_buffer"

extern const lm_option_group lm_momentum_option_group;

/* 0 means that there is no momentum. */
double lm_momentum(void);
