#include "train/optimizers/parts/channels.h"

static struct channel_options { bool disable_nl; } options;

static const lm_option option_table[] = {
    {LM_OPTION(struct channel_options, disable_nl, LM_OPT_SWITCH), NULL, "leave out the norm-growth limiter",
     .shapes_result = true},
    {NULL},
};

const lm_option_group lm_channels_option_group = {"Fira and APOLLO", option_table, &options};

void lm_limiter_declare(lm_limiter *limiter, lm_slot *slot) {
    lm_declare_state(slot, &limiter->last_norm, "limiter_norm", LM_F32, 1, 1);
    lm_declare_scratch(slot->setup, &limiter->norm, 1, 1);
}

void lm_limit(const lm_limiter *limiter, lm_device *device, lm_tensor x, lm_tensor measured, double scale) {
    lm_tensor last = limiter->last_norm, norm = limiter->norm, excess = norm;
    device->summarize(device, norm, measured, LM_NORM);
    LM_COMPUTE(device,
               "excess = last > 0 ? max(scale * norm / (last + 1e-8), 1.01) / 1.01 : 1;  last = scale * norm / excess",
               excess, last, norm, scale);
    LM_COMPUTE(device, "x = x / excess", x, excess);
}

void lm_channels_declare(lm_channels *c, lm_slot *slot, lm_channel_kind kind) {
    int64_t count = kind == LM_EACH_ROW ? slot->weight.rows : kind == LM_EACH_COLUMN ? slot->weight.cols : 1;
    c->kind = kind;
    lm_declare_scratch(slot->setup, &c->factors, 1, count);
    lm_declare_scratch(slot->setup, &c->norms, 1, count);
    if (!options.disable_nl) lm_limiter_declare(&c->limiter, slot);
}

static lm_tensor along(const lm_channels *c, lm_tensor values) {
    return c->kind == LM_EACH_ROW ? lm_column(values) : values;
}

lm_tensor lm_channel_factors(const lm_channels *c, lm_device *device, lm_tensor direction, lm_tensor reduced,
                             lm_tensor full, double scale) {
    lm_tensor factors = c->factors, norms = c->norms;
    device->summarize(device, along(c, factors), direction, LM_NORM);
    device->summarize(device, along(c, norms), reduced, LM_NORM);
    LM_COMPUTE(device, "factors = scale * (factors / (norms + 1e-8))", factors, norms, scale);
    if (c->limiter.last_norm.data) {
        device->summarize(device, along(c, norms), full, LM_NORM);
        LM_COMPUTE(device, "norms = factors * norms", factors, norms);
        lm_limit(&c->limiter, device, factors, norms, 1);
    }
    return along(c, factors);
}
