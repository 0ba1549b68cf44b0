/* Adam-mini (Zhang et al., 2024) is AdamW with one second moment for each run of rows: an attention head's rows in
 * q_proj and k_proj, and one row in any other matrix. A norm weight is one row. The remaining tensors, such as biases,
 * keep a second moment for each entry. Norm weights and biases decay only if a parameter group says so. */
#include <math.h>

#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/vectors.h"

typedef struct {
    lm_moments moments;         /* Where entries share their second moments, these have only m. */
    lm_tensor mean_squares;     /* [1, runs] */
    lm_tensor of_rows, of_runs; /* These are scratch, [1, rows] and [1, runs]. They hold norms, and then factors. */
} state;

static bool shares_second_moments(const lm_slot *slot) {
    return lm_takes_matrix_rule(slot) || slot->parameter->role == LM_ROLE_NORM;
}

/* In a factored layer, B's rows are the outputs and so belong to heads, whereas A's do not. */
static int64_t rows_in_a_run(const lm_slot *slot) {
    const lm_parameter *p = slot->parameter;
    bool has_output_rows = p->linear && (p->part == LM_PART_WEIGHT || p->part == LM_PART_B);
    bool by_heads = has_output_rows && (strstr(p->name, ".q_proj.") || strstr(p->name, ".k_proj."));
    return by_heads ? slot->setup->model->config.head_dim : 1;
}

static void declare(lm_slot *slot) {
    state *s = slot->own;
    if (!shares_second_moments(slot)) {
        lm_moments_declare(&s->moments, slot, LM_ADAM_TORCH, slot->weight);
        return;
    }
    int64_t rows = slot->weight.rows, runs = rows / rows_in_a_run(slot);
    s->moments.form = LM_ADAM_TORCH;
    lm_declare_moment(slot, &s->moments.m, LM_FIRST_MOMENT_NAME, LM_F32, rows, slot->weight.cols);
    lm_declare_moment(slot, &s->mean_squares, LM_SECOND_MOMENT_NAME "_mean", LM_F32, 1, runs);
    lm_declare_scratch(slot->setup, &s->of_rows, 1, rows);
    if (runs < rows) lm_declare_scratch(slot->setup, &s->of_runs, 1, runs);
}

/* This updates the second moments, and returns each row's h / (sqrt(v / b2) + eps) as [rows, 1]. A run's norm is the
 * norm of its rows' norms, so the gradient is read once. */
static lm_tensor row_factors(const state *s, const lm_slot *slot, const lm_step *step, double h) {
    lm_device *device = step->device;
    int64_t runs = s->mean_squares.cols, run_rows = s->of_rows.cols / runs;
    lm_tensor by_runs = {s->of_rows.data, LM_F32, runs, run_rows, run_rows};
    lm_tensor v = lm_column(s->mean_squares), x = lm_column(run_rows > 1 ? s->of_runs : s->of_rows);
    double beta2 = step->options->adam_beta2, eps = step->options->adam_eps;
    double to_rms = slot->gradient_scale / sqrt((double)(run_rows * slot->weight.cols));
    double root_scale = 1 / sqrt(1 - pow(beta2, (double)slot->steps));
    device->summarize(device, lm_column(s->of_rows), slot->raw_gradient, LM_NORM);
    if (run_rows > 1) device->summarize(device, x, by_runs, LM_NORM);
    LM_COMPUTE(device,
               "rms = to_rms * x;  v = beta2 * v + (1 - beta2) * rms * rms;  x = h / (root_scale * sqrt(v) + eps)", x,
               v, to_rms, beta2, h, root_scale, eps);
    if (run_rows > 1) LM_COMPUTE(device, "by_runs = x", by_runs, x);
    return lm_column(s->of_rows);
}

static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    lm_role role = slot->parameter->role;
    bool is_exempt = (role == LM_ROLE_NORM || role == LM_ROLE_BIAS) && !slot->has_group_decay;
    double decay = is_exempt ? 1 : step->decay;
    double h = lm_moments_advance(&s->moments, slot, step);
    if (!shares_second_moments(slot)) {
        lm_moments_move(&s->moments, slot, step, decay, h);
        return;
    }
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), g = slot->raw_gradient, m = s->moments.m;
    lm_tensor factors = row_factors(s, slot, step, h);
    double beta1 = step->options->adam_beta1, scale = slot->gradient_scale;
    LM_COMPUTE(step->device, "m = m + (1 - beta1) * (scale * g - m);  w = decay * w - factors * m;  rounded = w", w,
               rounded, g, m, factors, beta1, scale, decay);
}

static int64_t split_grain(void) {
    return LM_ROW_GRAIN;
}

const lm_method lm_method_adam_mini = {.name = "adam_mini",
                                       .summary = "AdamW with one second moment for each row or attention head",
                                       .default_lr = 1e-3,
                                       .default_eps = 1e-8,
                                       .own_bytes = sizeof(state),
                                       .split_grain = split_grain,
                                       .declare = declare,
                                       .update = update};
