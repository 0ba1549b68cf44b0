/* GoLore (He et al., 2024) is GaLore with random bases late in the run, and a momentum that is carried from each basis
 * to the next. In GoLore's layers, y = W x - B A x, one factor is the basis and the other gathers the steps, so that
 * only a refresh needs W's gradient. */
#include "common/base/log.h"
#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/projector.h"

static struct golore_options { double rand_ratio; } options;

static const lm_option option_table[] = {
    {LM_OPTION(struct golore_options, rand_ratio, LM_OPT_REAL), "-1",
     "the fraction of the run after which GoLore switches from SVD projectors to random ones; a negative value uses "
     "random ones from the start",
     .min = -1, .shapes_result = true},
    {NULL},
};

static const lm_option_group option_group = {"GoLore", option_table, &options};

typedef struct {
    lm_projector projector;
    lm_basis_scratch scratch[2];
    lm_moments moments;
    lm_tensor momentum; /* Only golore_sgd has this. */
    bool carries_first_moment;
} state;

static bool in_layers(const lm_setup *setup) {
    return lm_form_of(&setup->model->config.linear)->basis_optimizer;
}

/* Beside GoLore's layers, a parameter group may make a dense matrix a target. */
static bool is_factor(const lm_slot *slot) {
    const lm_linear *layer = slot->parameter->linear;
    return layer && lm_form_of(layer->config)->basis_optimizer;
}

/* A refresh merges the trained factor into W, and takes its basis from W's gradient, so neither works alone. */
static lm_status check(const lm_setup *setup, lm_error *err) {
    const lm_linear_layers *linears = &setup->model->linears;
    for (const lm_linear *layer = linears->list; layer < linears->list + linears->count; layer++) {
        if (!lm_form_of(layer->config)->basis_optimizer) continue;
        const lm_parameter *a = layer->parts[LM_PART_A], *factor = lm_is_frozen(a) ? layer->parts[LM_PART_B] : a;
        if (layer->parts[LM_PART_WEIGHT]->training == LM_FROZEN ? lm_is_frozen(factor) : factor->is_target) continue;
        return lm_refuse(err,
                         "--param_group: the GoLore layer %s needs its weight and its factor as a target; freeze "
                         "all of it or none, or keep it dense with --target_modules",
                         layer->name);
    }
    return LM_OK;
}

static lm_status check_8bit(const lm_setup *setup, lm_error *err) {
    LM_TRY(lm_8bit_check(setup, err));
    return check(setup, err);
}

static int64_t projection_rank(const lm_setup *setup) {
    return in_layers(setup) ? 0 : lm_projector_rank(setup);
}

static void log_notices(const lm_setup *setup) {
    const lm_projector_options *p = &lm_projector_settings;
    if (in_layers(setup) && (p->opt_rank > 0 || p->proj_type != LM_PROJECT_STD || p->galore_scale != 1))
        lm_log("--opt_rank, --proj_type and --galore_scale have no effect under --peft_model golore");
    if (options.rand_ratio > 1) lm_log("--rand_ratio is a fraction of the run, and above 1, so no basis is random");
}

static void log_sgd_notices(const lm_setup *setup) {
    if (setup->options->weight_decay != 0) lm_log("--weight_decay has no effect under --optimizer golore_sgd");
    log_notices(setup);
}

/* This returns a tensor with the shape of the gradient that the inner optimizer sees. */
static lm_tensor declare_projector(lm_slot *slot) {
    state *s = slot->own;
    lm_projector *p = &s->projector;
    lm_tensor matrix = slot->weight;
    if (!slot->is_target) return matrix;
    if (is_factor(slot)) {
        const lm_linear *layer = slot->parameter->linear;
        matrix = (lm_tensor){.rows = layer->outputs, .cols = layer->inputs};
        p->bases[p->count++] = lm_basis_shape(slot->parameter->part == LM_PART_B ? LM_RIGHT : LM_LEFT, matrix.rows,
                                              matrix.cols, layer->rank);
        lm_declare_scratch(slot->setup, &p->reduced, slot->weight.rows, slot->weight.cols);
    } else {
        lm_projector_declare(p, slot);
    }
    lm_projector_declare_svd(p, slot->setup, matrix.rows, matrix.cols);
    for (int i = 0; i < p->count; i++)
        lm_basis_scratch_declare(&s->scratch[i], slot->setup, p->bases[i]);
    return p->reduced;
}

static void declare_adamw(lm_slot *slot) {
    state *s = slot->own;
    lm_moments_declare(&s->moments, slot, LM_ADAM_HUGGING_FACE, declare_projector(slot));
    s->carries_first_moment = true;
}

static void declare_8bit(lm_slot *slot) {
    state *s = slot->own;
    lm_moments_declare_8bit(&s->moments, slot, lm_8bit_projected_form(), declare_projector(slot));
}

static void declare_sgd(lm_slot *slot) {
    state *s = slot->own;
    lm_tensor like = declare_projector(slot);
    if (!in_layers(slot->setup) || (slot->is_target && !is_factor(slot)))
        lm_declare_moment(slot, &s->momentum, LM_MOMENTUM_NAME, LM_F32, like.rows, like.cols);
}

static const lm_parameter *basis_factor(const lm_slot *slot) {
    return slot->parameter->linear->parts[slot->parameter->part == LM_PART_B ? LM_PART_A : LM_PART_B];
}

static lm_slot *dense_slot(const lm_slot *slot, const lm_step *step) {
    return lm_slot_of(step, slot->parameter->linear->parts[LM_PART_WEIGHT]);
}

/* The rank that does the work merges the layer, W = W - B A, and the trained factor is zeroed. This returns
 * W's slot. */
static const lm_slot *merge_layer(lm_slot *slot, const lm_step *step, bool does_work) {
    const lm_slot *w = dense_slot(slot, step);
    lm_basis *basis = &((state *)slot->own)->projector.bases[0];
    basis->vectors = lm_slot_of(step, basis_factor(slot))->weight;
    if (does_work) lm_basis_up(*basis, step->device, w->weight, slot->weight, -1, 1);
    step->device->fill(step->device, slot->weight, 0);
    return w;
}

static void renew_bases(const state *s, const lm_slot *matrix, const lm_step *step, bool random) {
    const lm_projector *p = &s->projector;
    for (int i = 0; i < p->count; i++) {
        lm_tensor old = s->scratch[i].old, vectors = p->bases[i].vectors;
        LM_COMPUTE(step->device, "old = vectors", old, vectors);
        if (random)
            lm_basis_randomize(p->bases[i], &s->scratch[i], step->workspace,
                               lm_projector_key(step->setup->model->seed, matrix->parameter->name, step, p->bases[i]));
    }
    if (!random) lm_projector_find(p, matrix, step);
}

static bool takes_random_bases(const lm_schedule *schedule, int64_t step_number) {
    return (double)(step_number - 1) >= options.rand_ratio * (double)schedule->num_training_steps;
}

static const char *length_dependence(const lm_schedule *former, const lm_schedule *longer, int64_t step_number) {
    bool is_same = takes_random_bases(former, step_number) == takes_random_bases(longer, step_number);
    return is_same ? NULL : "GoLore's switch to random bases at --rand_ratio";
}

/* As in the authors' programs, SGD carries its momentum only to a random basis, and 8-bit Adam carries nothing. */
static void refresh(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    const lm_projector *p = &s->projector;
    bool random = takes_random_bases(step->setup->schedule, step->update);
    lm_tensor carried = s->carries_first_moment ? s->moments.m : random ? s->momentum : (lm_tensor){0};
    bool does_work = lm_take_turn(step->workspace);
    const lm_slot *matrix = is_factor(slot) ? merge_layer(slot, step, does_work) : slot;
    if (does_work) renew_bases(s, matrix, step, random);
    for (int i = 0; i < p->count && does_work && carried.data; i++)
        lm_basis_carry(p->bases[i], &s->scratch[i], step->device, carried, p->reduced);
    for (int i = 0; i < p->count; i++)
        lm_share(step->workspace, p->bases[i].vectors);
    if (matrix != slot) lm_share(step->workspace, matrix->weight);
    if (carried.data) lm_share(step->workspace, carried);
}

/* This projects a dense target's gradient, and returns true if it has. In GoLore's layers it returns false, and after a
 * refresh it derives the trained factor's gradient from W's. */
static bool project(lm_slot *slot, const lm_step *step) {
    const lm_projector *p = &((const state *)slot->own)->projector;
    if (!slot->is_target) return false;
    if (!is_factor(slot))
        lm_projector_down(p, slot, step->device);
    else if (lm_projector_is_due(slot, step))
        lm_basis_down(p->bases[0], step->device, slot->raw_gradient, dense_slot(slot, step)->raw_gradient, -1);
    lm_log_gradient_share(slot, step, LM_KEPT_ENERGY, is_factor(slot) ? slot->raw_gradient : p->reduced);
    return !is_factor(slot);
}

static void update_adam(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    const lm_projector *p = &s->projector;
    if (!project(slot, step)) {
        lm_moments_update(&s->moments, slot, step);
        return;
    }
    double size = lm_projector_settings.galore_scale * lm_moments_advance(&s->moments, slot, step);
    lm_moments_direction(&s->moments, slot, step, p->direction, p->reduced);
    lm_projector_up(p, step->device, slot->weight, p->direction, -step->decay * size, step->decay);
}

static void update_sgd(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    bool projected = project(slot, step);
    lm_tensor w = slot->weight, g = projected ? s->projector.reduced : lm_slot_gradient(slot, step), b = s->momentum;
    double beta = slot->steps++ == 0 ? 0 : 0.9, lr = step->lr;
    if (b.data)
        LM_COMPUTE(step->device, "b = beta * b + (1 - beta) * g", b, g, beta);
    else
        b = g;
    if (projected)
        lm_projector_up(&s->projector, step->device, w, b, -lr * lm_projector_settings.galore_scale, 1);
    else
        LM_COMPUTE(step->device, "w = w - lr * b", w, b, lr);
}

#define GOLORE(own_group)                                                                                              \
    .option_groups = {&lm_projector_option_group, &lm_galore_scale_option_group, &option_group, own_group},            \
    .projects_only = true, .own_bytes = sizeof(state), .projection_rank = projection_rank,                             \
    .length_dependence = length_dependence, .refresh_is_due = lm_projector_is_due, .refresh = refresh

const lm_method lm_method_golore_adamw = {.name = "golore_adamw",
                                          .summary = "GaLore with random bases late in the run",
                                          .default_eps = 1e-6,
                                          .split_grain = lm_any_split,
                                          .check = check,
                                          .log_notices = log_notices,
                                          .declare = declare_adamw,
                                          .update = update_adam,
                                          GOLORE(NULL)};

const lm_method lm_method_golore_adamw8bit = {.name = "golore_adamw8bit",
                                              .summary = "GoLore with a byte for each moment",
                                              .default_eps = 1e-6,
                                              .choose_default_eps = lm_8bit_projected_eps,
                                              .split_grain = lm_8bit_split_grain,
                                              .quantizes_moments = true,
                                              .check = check_8bit,
                                              .log_notices = log_notices,
                                              .declare = declare_8bit,
                                              .update = update_adam,
                                              GOLORE(&lm_8bit_option_group)};

const lm_method lm_method_golore_sgd = {.name = "golore_sgd",
                                        .summary = "GoLore with gradient descent",
                                        .split_grain = lm_any_split,
                                        .check = check,
                                        .log_notices = log_sgd_notices,
                                        .declare = declare_sgd,
                                        .update = update_sgd,
                                        GOLORE(NULL)};
