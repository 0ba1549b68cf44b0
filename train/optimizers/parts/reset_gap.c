#include "train/optimizers/parts/reset_gap.h"

static struct gap_options { int64_t update_gap; } options;

static const lm_option option_table[] = {
    {LM_OPTION(struct gap_options, update_gap, LM_OPT_COUNT), "500",
     "updates between resets of the moments; 0 is never", .shapes_result = true},
    {NULL},
};

const lm_option_group lm_reset_gap_option_group = {"SPAM and Stable-SPAM", option_table, &options};

int64_t lm_since_reset(int64_t update) {
    return options.update_gap > 0 ? update % options.update_gap : update;
}
