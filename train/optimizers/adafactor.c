#include "train/optimizers/adafactor.h"

#include <math.h>

void lm_adafactor_declare(lm_adafactor *adafactor, lm_slot *slot, lm_tensor like) {
    if (lm_parameter_shape(slot->parameter).ndim == 1) {
        lm_declare_moment(slot, &adafactor->squares, LM_SECOND_MOMENT_NAME, LM_F32, 1, like.cols);
    } else {
        lm_declare_moment(slot, &adafactor->row_squares, LM_SECOND_MOMENT_NAME "_row", LM_F32, 1, like.rows);
        lm_declare_moment(slot, &adafactor->column_squares, LM_SECOND_MOMENT_NAME "_col", LM_F32, 1, like.cols);
        lm_declare_scratch(slot->setup, &adafactor->row_factors, 1, like.rows);
        lm_declare_scratch(slot->setup, &adafactor->column_factors, 1, like.cols);
    }
    if (lm_momentum() != 0)
        lm_declare_moment(slot, &adafactor->momentum, LM_FIRST_MOMENT_NAME, LM_F32, like.rows, like.cols);
    lm_declare_scratch(slot->setup, &adafactor->total, 1, 1);
}

static void average(lm_device *device, lm_tensor squares, lm_tensor norms, int64_t length, double rho) {
    double count = (double)length;
    LM_COMPUTE(device, "squares = rho * squares + (1 - rho) * (norms * norms / count + 1e-30)", squares, norms, count,
               rho);
}

/* The two roots are taken apart: an unused row's mean square is 1e-30, so its product with a column's can vanish. */
static void normalize_matrix(const lm_adafactor *adafactor, lm_device *device, lm_tensor g, double rho) {
    lm_tensor a = adafactor->row_squares, c = adafactor->column_squares, rows = adafactor->row_factors,
              columns = adafactor->column_factors;
    lm_tensor sum = adafactor->total, by_row = lm_column(rows);
    double count = (double)g.rows;
    device->summarize(device, by_row, g, LM_NORM);
    device->summarize(device, columns, g, LM_NORM);
    average(device, a, rows, g.cols, rho);
    average(device, c, columns, g.rows, rho);
    device->summarize(device, sum, a, LM_SUM);
    LM_COMPUTE(device, "rows = sqrt(sum / count) / sqrt(a)", rows, a, sum, count);
    LM_COMPUTE(device, "columns = 1 / sqrt(c)", columns, c);
    LM_COMPUTE(device, "g = g * by_row * columns", g, by_row, columns);
}

/* This replaces g by the paper's U, and returns the [1, 1] step size lr / max(1, rms(U)). */
static lm_tensor normalize(const lm_adafactor *adafactor, lm_slot *slot, const lm_step *step, lm_tensor g) {
    lm_device *device = step->device;
    lm_tensor v = adafactor->squares, total = adafactor->total;
    double rho = 1 - pow((double)++slot->steps, -0.8), lr = step->lr, root_count = sqrt((double)(g.rows * g.cols));
    if (v.data)
        LM_COMPUTE(device, "v = rho * v + (1 - rho) * (g * g + 1e-30);  g = g / sqrt(v)", g, v, rho);
    else
        normalize_matrix(adafactor, device, g, rho);
    device->summarize(device, total, g, LM_NORM);
    LM_COMPUTE(device, "total = lr / max(1, total / root_count)", total, lr, root_count);
    return total;
}

void lm_adafactor_direction(const lm_adafactor *adafactor, lm_slot *slot, const lm_step *step, lm_tensor g) {
    lm_tensor size = normalize(adafactor, slot, step, g), m = adafactor->momentum;
    double beta = lm_momentum();
    if (m.data)
        LM_COMPUTE(step->device, "m = beta * m + (1 - beta) * (size * g);  g = m", g, m, size, beta);
    else
        LM_COMPUTE(step->device, "g = size * g", g, size);
}

void lm_adafactor_update(const lm_adafactor *adafactor, lm_slot *slot, const lm_step *step) {
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), g = lm_slot_gradient(slot, step);
    lm_tensor size = normalize(adafactor, slot, step, g), m = adafactor->momentum;
    double beta = lm_momentum(), decay = step->decay;
    if (m.data)
        LM_COMPUTE(step->device, "m = beta * m + (1 - beta) * (size * g);  w = decay * w - m;  rounded = w", w, rounded,
                   g, m, size, beta, decay);
    else
        LM_COMPUTE(step->device, "w = decay * w - size * g;  rounded = w", w, rounded, g, size, decay);
}

static void declare(lm_slot *slot) {
    lm_adafactor_declare(slot->own, slot, slot->weight);
}

static void update(lm_slot *slot, lm_step *step) {
    lm_adafactor_update(slot->own, slot, step);
}

const lm_method lm_method_adafactor = {.name = "adafactor",
                                       .summary = "a second moment for each row and each column",
                                       .option_groups = {&lm_momentum_option_group},
                                       .own_bytes = sizeof(lm_adafactor),
                                       .declare = declare,
                                       .update = update};
