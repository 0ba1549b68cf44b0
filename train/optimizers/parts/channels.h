/* Fira and APOLLO scale each channel of a full-rank matrix, a row or a column, as Adam scaled that channel of the
 * projected one. They pass the result through Fira's norm-growth limiter, which GaLore can use too. */
#pragma once

#include "train/step/method.h"

/* The limiter lets the norm of a tensor's update grow by at most 1% from one step to the next. */
typedef struct {
    lm_tensor last_norm; /* This is 0 before the first step. */
    lm_tensor norm;      /* This is scratch. */
} lm_limiter;

void lm_limiter_declare(lm_limiter *limiter, lm_slot *slot);

/* This shrinks `x` as the limit demands, for an update whose norm is `scale` times that of `measured`. */
void lm_limit(const lm_limiter *limiter, lm_device *device, lm_tensor x, lm_tensor measured, double scale);

typedef enum { LM_EACH_ROW, LM_EACH_COLUMN, LM_WHOLE_MATRIX } lm_channel_kind;

typedef struct {
    lm_channel_kind kind;
    lm_tensor factors, norms; /* These are [1, channels] scratch. */
    lm_limiter limiter;       /* Its tensors are absent under --disable_nl. */
} lm_channels;

extern const lm_option_group lm_channels_option_group;

void lm_channels_declare(lm_channels *channels, lm_slot *slot, lm_channel_kind kind);

/* This returns scale * |direction| / (|reduced| + 1e-8) for each channel, shrunk so that `full` times these factors
 * passes the limiter. They are shaped so that a formula can multiply `full` by them. */
lm_tensor lm_channel_factors(const lm_channels *channels, lm_device *device, lm_tensor direction, lm_tensor reduced,
                             lm_tensor full, double scale);
