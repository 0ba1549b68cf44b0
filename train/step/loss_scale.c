#include "train/step/loss_scale.h"

#include <math.h>

#include "common/base/log.h"

#define HIGHEST_SCALE 0x1p40

const lm_option lm_loss_scale_option_table[] = {
    {LM_OPTION(lm_loss_scale_options, loss_scale, LM_OPT_REAL), "65536", "the initial loss scale", .min = 1,
     .max = HIGHEST_SCALE, .shapes_result = true},
    {LM_OPTION(lm_loss_scale_options, loss_scale_window, LM_OPT_COUNT), "2000",
     "the loss scale doubles after this many steps without an overflow", .min = 1, .shapes_result = true},
    {NULL},
};

void lm_loss_scale_start(lm_loss_scale *state, lm_loss_scale_options *options, lm_dtype dtype, bool afresh) {
    if (dtype != LM_F16) {
        *state = (lm_loss_scale){0};
        *options = (lm_loss_scale_options){NAN, LM_UNSET};
    } else if (afresh || state->scale == 0) {
        state->scale = options->loss_scale;
        state->clean_steps = 0;
    }
}

void lm_loss_scale_log_notices(const lm_loss_scale *state, const lm_command *command) {
    for (const lm_option *option = lm_loss_scale_option_table; option->name; option++)
        if (state->scale == 0 && lm_command_typed(command, option->name))
            lm_log("--%s has no effect unless --dtype is float16", option->name);
}

bool lm_loss_scale_back_off(lm_loss_scale *state) {
    if (state->scale <= 1) return false;
    state->scale = fmax(1, state->scale / 2);
    state->clean_steps = 0;
    return true;
}

void lm_loss_scale_advance(lm_loss_scale *state, const lm_loss_scale_options *options) {
    if (state->scale == 0 || ++state->clean_steps < options->loss_scale_window) return;
    state->scale = fmin(HIGHEST_SCALE, 2 * state->scale);
    state->clean_steps = 0;
}
