/* APOLLO (Zhu et al., 2024): Adam runs on a projection only to learn how to scale the gradient, by channel or as a
 * whole. APOLLO-Mini is rank 1 with one scale. */
#include <math.h>

#include "common/base/log.h"
#include "train/optimizers/parts/channels.h"
#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/projector.h"

enum { RANDOM, SVD, ONE_RANDOM_STREAM };
enum { BY_TENSOR, BY_CHANNEL };
static const char *const projections[] = {"random", "svd", "full", NULL};
static const char *const scale_types[] = {"tensor", "channel", NULL};

static struct apollo_options {
    int proj, scale_type;
    double apollo_scale;
    bool scale_front;
} options;

#define OPTION(field, type) LM_OPTION(struct apollo_options, field, type)

static const lm_option option_table[] = {
    {OPTION(proj, LM_OPT_CHOICE), "random",
     "how the projector is chosen; full is like random, but all matrices use the same random numbers",
     .choices = projections, .shapes_result = true},
    {OPTION(scale_type, LM_OPT_CHOICE), "tensor",
     "tensor computes one gradient scale for each matrix (APOLLO-Mini), and channel one for each row or column",
     .choices = scale_types, .shapes_result = true},
    {OPTION(apollo_scale, LM_OPT_REAL), "1", "the update is multiplied by the square root of this value",
     .shapes_result = true},
    {OPTION(scale_front, LM_OPT_SWITCH), NULL, "apply --apollo_scale before the norm-growth limiter",
     .shapes_result = true},
    {NULL},
};

static const lm_option_group option_group = {"APOLLO", option_table, &options};

typedef struct {
    lm_projector projector;
    lm_moments moments;
    lm_channels channels;
} state;

/* A random projector of type full leaves the gradient as it is. */
static bool projects(void) {
    return options.proj == SVD || lm_projector_settings.proj_type != LM_PROJECT_FULL;
}

static void log_notices(const lm_setup *setup) {
    (void)setup;
    if (options.proj != SVD && lm_projector_settings.svd_method != LM_SVD_EXACT)
        lm_log("--svd_method has no effect without --proj svd");
}

static lm_status check(const lm_setup *setup, lm_error *err) {
    (void)setup;
    if (options.scale_type == BY_TENSOR || !projects() || lm_projector_settings.proj_type == LM_PROJECT_STD)
        return LM_OK;
    return lm_refuse(err, "--scale_type channel: only --proj_type std keeps the channels; use that, or tensor");
}

static void declare(lm_slot *slot) {
    state *s = slot->own;
    lm_projector *p = &s->projector;
    lm_tensor w = slot->weight;
    if (slot->is_target) {
        if (projects())
            lm_projector_declare(p, slot);
        else
            lm_declare_scratch(slot->setup, &p->direction, w.rows, w.cols);
        if (options.proj == SVD) lm_projector_declare_svd(p, slot->setup, w.rows, w.cols);
        lm_channel_kind channel = w.rows < w.cols ? LM_EACH_COLUMN : LM_EACH_ROW;
        lm_channels_declare(&s->channels, slot, options.scale_type == BY_CHANNEL ? channel : LM_WHOLE_MATRIX);
    }
    lm_moments_declare(&s->moments, slot, LM_ADAM_HUGGING_FACE, slot->is_target ? p->direction : w);
}

/* As in the authors' program, the draws do not depend on --seed. */
static void refresh(lm_slot *slot, lm_step *step) {
    const lm_projector *p = &((const state *)slot->own)->projector;
    if (options.proj == SVD) {
        lm_projector_refresh(p, slot, step);
        return;
    }
    const char *name = options.proj == ONE_RANDOM_STREAM ? "" : slot->parameter->name;
    for (const lm_basis *basis = p->bases; basis < p->bases + p->count; basis++)
        step->device->fill_normal(step->device, basis->vectors, lm_projector_key(0, name, step, *basis),
                                  (float)(1 / sqrt((double)lm_basis_rank(*basis))));
}

static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    const lm_projector *p = &s->projector;
    if (!slot->is_target) {
        lm_moments_update(&s->moments, slot, step);
        return;
    }
    lm_device *device = step->device;
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), g = lm_slot_gradient(slot, step);
    lm_tensor reduced = projects() ? p->reduced : g;
    double root = sqrt(options.apollo_scale), decay = step->decay;
    double size = decay * lm_moments_advance(&s->moments, slot, step) * (options.scale_front ? 1 : root);
    if (projects()) lm_projector_down(p, slot, device);
    /* A Gaussian projector is not orthonormal, and keeps all the energy on average whatever the gradient is. */
    if (options.proj == SVD) lm_log_gradient_share(slot, step, LM_KEPT_ENERGY, p->reduced);
    lm_moments_direction(&s->moments, slot, step, p->direction, reduced);
    lm_tensor factors =
        lm_channel_factors(&s->channels, device, p->direction, reduced, g, options.scale_front ? root : 1);
    LM_COMPUTE(device, "w = decay * w - size * (factors * g);  rounded = w", w, rounded, g, factors, decay, size);
}

const lm_method lm_method_apollo_adamw = {
    .name = "apollo_adamw",
    .summary = "the gradient, scaled as Adam scales a projection of it; APOLLO-Mini at rank 1",
    .option_groups = {&lm_projector_option_group, &lm_channels_option_group, &option_group},
    .default_eps = 1e-6,
    .own_bytes = sizeof(state),
    .projection_rank = lm_projector_rank,
    .check = check,
    .log_notices = log_notices,
    .split_grain = lm_any_split,
    .declare = declare,
    .refresh_is_due = lm_projector_is_due,
    .refresh = refresh,
    .update = update};
