/* What Fira and APOLLO share: a full-rank matrix is scaled, channel by channel, as Adam scaled the projected one. */
#pragma once

#include "train/optimizers/parts/limiter.h"

typedef enum { LM_EACH_ROW, LM_EACH_COLUMN, LM_WHOLE_MATRIX } lm_channel_kind;

typedef struct {
    lm_channel_kind kind;
    lm_tensor factors, norms; /* scratch, [1, channels] */
    lm_limiter limiter;       /* absent under --disable_nl */
} lm_channels;

extern const lm_option_group lm_channels_option_group;

void lm_channels_declare(lm_channels *channels, lm_slot *slot, lm_channel_kind kind);

/* The factors scale * |direction| / (|reduced| + 1e-8), shrunk so that their product with `full` passes the limiter.
 * They are shaped to multiply it in a formula. */
lm_tensor lm_channel_factors(const lm_channels *channels, lm_device *device, lm_tensor direction, lm_tensor reduced,
                             lm_tensor full, double scale);
