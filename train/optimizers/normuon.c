/* NorMuon (Li et al., 2025) divides each row of Muon's direction X by its running root mean square, and gives the
 * result Y the norm of X. The other tensors take AdamW's step. */
#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/muon_step.h"

static struct normuon_options { double normuon_beta2; } options;

static const lm_option option_table[] = {
    {LM_OPTION(struct normuon_options, normuon_beta2, LM_OPT_REAL), "0.95",
     "the decay rate of each row's second moment", .max = 0.999999, .shapes_result = true},
    {NULL},
};

static const lm_option_group option_group = {"NorMuon", option_table, &options};

typedef struct {
    lm_moments moments; /* A tensor that is no target has these. */
    lm_muon muon;
    lm_tensor mean_squares;           /* [1, rows] */
    lm_tensor x_rows, y_rows, scales; /* These are [1, rows] scratch: the rows' norms, and Y's rows over X's. */
    lm_tensor x_norm, y_norm;         /* These are [1, 1] scratch. */
} state;

static void declare(lm_slot *slot) {
    state *s = slot->own;
    if (!slot->is_target) {
        lm_moments_declare(&s->moments, slot, LM_ADAM_TORCH, slot->weight);
        return;
    }
    int64_t rows = slot->weight.rows;
    lm_muon_declare(&s->muon, slot);
    lm_declare_moment(slot, &s->mean_squares, LM_SECOND_MOMENT_NAME "_row", LM_F32, 1, rows);
    lm_declare_scratch(slot->setup, &s->x_rows, 1, rows);
    lm_declare_scratch(slot->setup, &s->y_rows, 1, rows);
    lm_declare_scratch(slot->setup, &s->scales, 1, rows);
    lm_declare_scratch(slot->setup, &s->x_norm, 1, 1);
    lm_declare_scratch(slot->setup, &s->y_norm, 1, 1);
}

static void precondition(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    if (slot->is_target) lm_muon_orthogonalize(&s->muon, slot, step);
}

/* This returns the [rows, 1] factors that take X to size * Y. The norms of X and Y follow from those of X's rows, so X
 * is read once and Y is never stored. */
static lm_tensor row_factors(const state *s, lm_device *device, lm_tensor x, double size) {
    lm_tensor v = s->mean_squares, x_rows = s->x_rows, y_rows = s->y_rows, scales = s->scales;
    lm_tensor x_norm = s->x_norm, y_norm = s->y_norm;
    double beta2 = options.normuon_beta2, cols = (double)x.cols;
    device->summarize(device, lm_column(x_rows), x, LM_NORM);
    LM_COMPUTE(device,
               "v = beta2 * v + (1 - beta2) / cols * x_rows * x_rows;"
               "scales = 1 / (sqrt(v) + 1e-10);  y_rows = scales * x_rows",
               v, x_rows, y_rows, scales, beta2, cols);
    device->summarize(device, x_norm, x_rows, LM_NORM);
    device->summarize(device, y_norm, y_rows, LM_NORM);
    LM_COMPUTE(device, "scales = size * scales * (x_norm / (y_norm + 1e-10))", scales, x_norm, y_norm, size);
    return lm_column(scales);
}

static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    if (!slot->is_target) {
        lm_moments_update(&s->moments, slot, step);
        return;
    }
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), x = lm_muon_direction(slot);
    lm_tensor factors = row_factors(s, step->device, x, lm_muon_step_size(slot, step));
    double decay = lm_muon_decay(step);
    slot->steps++;
    LM_COMPUTE(step->device, "w = decay * w - factors * x;  rounded = w", w, rounded, x, factors, decay);
}

const lm_method lm_method_normuon = {.name = "normuon",
                                     .summary = "Muon, with the rows of its update evened out",
                                     .main_lr = "muon_lr",
                                     .default_lr = 3e-4,
                                     .default_eps = 1e-10,
                                     .default_beta2 = 0.95,
                                     .option_groups = {&lm_muon_option_group, &option_group},
                                     .own_bytes = sizeof(state),
                                     .split_grain = lm_any_split,
                                     .declare = declare,
                                     .precondition = precondition,
                                     .update = update};
