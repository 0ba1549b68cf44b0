/* CAME (Luo et al., 2023) takes Adafactor's clipped update U and its momentum M, and divides M by a second factored
 * statistic, that of the residual U - M. So an entry moves less where its updates disagree. A vector has no residual
 * statistic. Means cover whole rows, columns and tensors, so no tensor may be split. */
#include <math.h>

#include "train/optimizers/parts/moments.h"

static struct came_options { double came_beta3, came_eps; } options;

#define OPTION(field) LM_OPTION(struct came_options, field, LM_OPT_REAL)

static const lm_option option_table[] = {
    {OPTION(came_beta3), "0.9999", "the decay rate of the instability statistics, the squares of update minus momentum",
     .max = 0.9999999, .shapes_result = true},
    {OPTION(came_eps), "1e-16", "the epsilon that is added to the instability statistics", .min = 1e-30,
     .shapes_result = true},
    {NULL},
};

static const lm_option_group option_group = {"CAME", option_table, &options};

/* These are the running mean squares of a matrix's rows and of its columns. */
typedef struct {
    lm_tensor rows, columns;
} mean_squares;

typedef struct {
    lm_tensor m;
    mean_squares of_gradient, of_residual;        /* A matrix has these. */
    lm_tensor v;                                  /* A vector has this second moment. */
    lm_tensor row_factors, column_factors, total; /* These are scratch. */
} state;

static void declare(lm_slot *slot) {
    state *s = slot->own;
    int64_t rows = slot->weight.rows, cols = slot->weight.cols;
    lm_declare_moment(slot, &s->m, LM_FIRST_MOMENT_NAME, LM_F32, rows, cols);
    lm_declare_scratch(slot->setup, &s->total, 1, 1);
    if (lm_parameter_shape(slot->parameter).ndim == 1) {
        lm_declare_moment(slot, &s->v, LM_SECOND_MOMENT_NAME, LM_F32, rows, cols);
        return;
    }
    lm_declare_moment(slot, &s->of_gradient.rows, LM_SECOND_MOMENT_NAME "_row", LM_F32, 1, rows);
    lm_declare_moment(slot, &s->of_gradient.columns, LM_SECOND_MOMENT_NAME "_col", LM_F32, 1, cols);
    lm_declare_moment(slot, &s->of_residual.rows, "exp_avg_res_row", LM_F32, 1, rows);
    lm_declare_moment(slot, &s->of_residual.columns, "exp_avg_res_col", LM_F32, 1, cols);
    lm_declare_scratch(slot->setup, &s->row_factors, 1, rows);
    lm_declare_scratch(slot->setup, &s->column_factors, 1, cols);
}

/* The statistic is a running average, with this decay, of (scale x)^2 + eps. */
typedef struct {
    double scale, beta, eps;
} averaging;

/* `factors` comes in as the norms of `length` entries each, and leaves as the inverse roots of their mean squares. */
static void average(lm_device *device, lm_tensor squares, lm_tensor factors, int64_t length, averaging how) {
    double to_rms = how.scale / sqrt((double)length), beta = how.beta, eps = how.eps;
    LM_COMPUTE(device,
               "rms = to_rms * factors;"
               "squares = beta * squares + (1 - beta) * (rms * rms + eps);"
               "factors = 1 / sqrt(squares)",
               squares, factors, to_rms, beta, eps);
}

/* This updates the mean squares from x. The inverse root of the factored estimate for entry (i, j) is then
 * row_factors[i] * column_factors[j]. The roots are taken apart, since the product of two mean squares can vanish. */
static void factorize(const state *s, lm_device *device, mean_squares squares, lm_tensor x, averaging how) {
    lm_tensor factors = s->row_factors, sum = s->total;
    double count = (double)x.rows;
    device->summarize(device, lm_column(factors), x, LM_NORM);
    device->summarize(device, s->column_factors, x, LM_NORM);
    average(device, squares.rows, factors, x.cols, how);
    average(device, squares.columns, s->column_factors, x.rows, how);
    device->summarize(device, sum, squares.rows, LM_SUM);
    LM_COMPUTE(device, "factors = sqrt(sum / count) * factors", factors, sum, count);
}

/* This returns the [1, 1] factor 1 / max(1, rms(u)). */
static lm_tensor clipping_of(const state *s, lm_device *device, lm_tensor u) {
    lm_tensor total = s->total;
    double root_count = sqrt((double)(u.rows * u.cols));
    device->summarize(device, total, u, LM_NORM);
    LM_COMPUTE(device, "total = 1 / max(1, total / root_count)", total, root_count);
    return total;
}

static const double GRADIENT_EPS = 1e-30;

/* The gradient's memory holds U, and then d = U - M with the old M. The new M is M + (1 - beta1) d and the residual is
 * beta1 d, so M is written only in the last formula, and in place if it is stored in bf16. */
static void update_matrix(const state *s, lm_slot *slot, const lm_step *step) {
    lm_device *device = step->device;
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), g = slot->raw_gradient, m = s->m;
    lm_tensor by_row = lm_column(s->row_factors), by_column = s->column_factors;
    double scale = slot->gradient_scale, beta1 = step->options->adam_beta1, lr = step->lr, decay = step->decay;
    factorize(s, device, s->of_gradient, g, (averaging){scale, step->options->adam_beta2, GRADIENT_EPS});
    LM_COMPUTE(device, "g = scale * g * by_row * by_column", g, by_row, by_column, scale);
    lm_tensor clipping = clipping_of(s, device, g), d = g;
    LM_COMPUTE(device, "d = clipping * g - m", d, g, m, clipping);
    factorize(s, device, s->of_residual, d, (averaging){beta1, options.came_beta3, options.came_eps});
    LM_COMPUTE(device, "m = m + (1 - beta1) * d;  w = decay * w - lr * (m * by_row * by_column);  rounded = w", w,
               rounded, d, m, by_row, by_column, beta1, lr, decay);
}

static void update_vector(const state *s, lm_slot *slot, const lm_step *step) {
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), raw = slot->raw_gradient, u = raw;
    lm_tensor m = s->m, v = s->v;
    double beta1 = step->options->adam_beta1, beta2 = step->options->adam_beta2, eps = GRADIENT_EPS;
    double scale = slot->gradient_scale, lr = step->lr, decay = step->decay;
    LM_COMPUTE(step->device, "g = scale * raw;  v = beta2 * v + (1 - beta2) * (g * g + eps);  u = g / sqrt(v)", u, raw,
               v, scale, beta2, eps);
    lm_tensor clipping = clipping_of(s, step->device, u);
    LM_COMPUTE(step->device, "m = m + (1 - beta1) * (clipping * u - m);  w = decay * w - lr * m;  rounded = w", w,
               rounded, u, m, clipping, beta1, lr, decay);
}

static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    slot->steps++;
    if (s->v.data)
        update_vector(s, slot, step);
    else
        update_matrix(s, slot, step);
}

const lm_method lm_method_came = {.name = "came",
                                  .summary = "Adafactor with momentum, which is damped where the updates disagree",
                                  .option_groups = {&option_group},
                                  .default_beta1 = 0.9,
                                  .default_beta2 = 0.999,
                                  .own_bytes = sizeof(state),
                                  .declare = declare,
                                  .update = update};
