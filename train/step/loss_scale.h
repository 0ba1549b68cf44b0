/* Dynamic loss scaling. fp16 has no room for small gradients, so backward runs on a multiple of the loss: halved after
 * an update that overflows, and doubled after a window of updates that do not. */
#pragma once

#include "common/base/command.h"
#include "common/formats/checkpoint.h"

typedef struct {
    double loss_scale;
    int64_t loss_scale_window;
} lm_loss_scale_options;

extern const lm_option lm_loss_scale_option_table[];

/* In fp16, starts at the option's scale if `afresh` or if a checkpoint gave none. In another type, clears the state,
 * and the options too, so that they do not bind a resume. */
void lm_loss_scale_start(lm_loss_scale *state, lm_loss_scale_options *options, lm_dtype dtype, bool afresh);
void lm_loss_scale_log_notices(const lm_loss_scale *state, const lm_command *command);

static inline double lm_loss_scale_factor(const lm_loss_scale *state) {
    return state->scale > 0 ? state->scale : 1;
}

/* After gradients that are not finite. Whether a lower scale is left to try. */
bool lm_loss_scale_back_off(lm_loss_scale *state);
/* After finite ones. */
void lm_loss_scale_advance(lm_loss_scale *state, const lm_loss_scale_options *options);
