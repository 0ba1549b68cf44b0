/* Dynamic loss scaling keeps small gradients from underflowing in fp16. The backward pass runs on a multiple of the
 * loss, which is halved after a step that overflows, and doubled after a window of steps that do not. */
#pragma once

#include "common/base/command.h"
#include "common/formats/checkpoint.h"

typedef struct {
    double loss_scale;
    int64_t loss_scale_window;
} lm_loss_scale_options;

extern const lm_option lm_loss_scale_option_table[];

/* In fp16, the scale starts at --loss_scale if `afresh` is set or no checkpoint gave one. In another type, the state is
 * cleared, and so are the options, so that a resume need not repeat them. */
void lm_loss_scale_start(lm_loss_scale *state, lm_loss_scale_options *options, lm_dtype dtype, bool afresh);
void lm_loss_scale_log_notices(const lm_loss_scale *state, const lm_command *command);

static inline double lm_loss_scale_factor(const lm_loss_scale *state) {
    return state->scale > 0 ? state->scale : 1;
}

/* This halves the scale after gradients that are not finite. It returns false if no lower scale is left to try. */
bool lm_loss_scale_back_off(lm_loss_scale *state);
/* This counts a step with finite gradients, and doubles the scale at the end of a window. */
void lm_loss_scale_advance(lm_loss_scale *state, const lm_loss_scale_options *options);
