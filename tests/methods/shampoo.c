/* One-sided Shampoo, written as a user would, for the parts of the interface that no shipped method uses: an
 * eigendecomposition, pow, exp and log, logged means and numbers, and a number that is read back in mid-step.
 * L = beta L + G G^T, and W -= lr (L + eps)^(-1/4) G / |G|. Other tensors take SGD's step. */
#include "train/step/method.h"

static struct shampoo_options {
    bool shampoo_download;
    int64_t shampoo_names, shampoo_name_length;
} options;

static const lm_option option_table[] = {
    {LM_OPTION(struct shampoo_options, shampoo_download, LM_OPT_SWITCH), "true", "divide by |G|, which is read back"},
    {LM_OPTION(struct shampoo_options, shampoo_names, LM_OPT_COUNT), "0", "log so many more numbers a tensor"},
    {LM_OPTION(struct shampoo_options, shampoo_name_length, LM_OPT_COUNT), "1",
     "under names that are at least so long"},
    {NULL},
};

static const lm_option_group option_group = {"Shampoo", option_table, &options};

typedef struct {
    lm_tensor statistics;
    lm_tensor vectors, values, rotated, norm; /* scratch */
} state;

static void declare(lm_slot *slot) {
    state *s = slot->own;
    int64_t rows = slot->weight.rows;
    if (!slot->is_target) return;
    lm_declare_moment(slot, &s->statistics, "statistics", LM_F32, rows, rows);
    lm_declare_scratch(slot->setup, &s->vectors, rows, rows);
    lm_declare_scratch(slot->setup, &s->values, 1, rows);
    lm_declare_scratch(slot->setup, &s->rotated, rows, slot->weight.cols);
    lm_declare_scratch(slot->setup, &s->norm, 1, 1);
    lm_workspace_reserve_eigh(slot->setup->workspace, rows, 1);
}

static void precondition(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    if (!slot->is_target) return;
    lm_device *device = step->device;
    lm_tensor g = lm_slot_gradient(slot, step), rotated = s->rotated, values = lm_column(s->values);
    device->matmul(device, s->statistics, g, g, (lm_product){.transpose_b = true, .alpha = 1, .beta = 0.9f});
    if (lm_take_turn(step->workspace)) {
        float norm = 1;
        device->summarize(device, s->norm, g, LM_NORM);
        lm_eigh(step->workspace, (lm_eigh_job){s->vectors, s->values, s->statistics});
        device->matmul(device, rotated, s->vectors, g, (lm_product){.transpose_a = true, .alpha = 1});
        lm_log_mean(slot, step, "mean_eigenvalue", values);
        if (options.shampoo_download) device->download(device, &norm, s->norm);
        LM_COMPUTE(device, "shifted = values + 1e-3;  rotated = rotated * pow(shifted, -0.125) / exp(log(shifted) / 8)",
                   rotated, values);
        device->matmul(device, g, s->vectors, rotated, (lm_product){.alpha = 1 / norm});
    }
    lm_share(step->workspace, g);
}

static void update(lm_slot *slot, lm_step *step) {
    lm_tensor w = slot->weight, g = lm_slot_gradient(slot, step);
    double lr = step->lr;
    LM_COMPUTE(step->device, "w = w - lr * g", w, g, lr);
    lm_log_number(slot, step, "rows", (double)w.rows);
    for (int i = 0; i < options.shampoo_names; i++)
        lm_log_norm(slot, step, lm_path_of("%0*d", (int)options.shampoo_name_length, i).text, w);
}

const lm_method lm_method_shampoo = {.name = "shampoo",
                                     .summary = "gradients that are whitened on one side",
                                     .option_groups = {&option_group},
                                     .own_bytes = sizeof(state),
                                     .declare = declare,
                                     .precondition = precondition,
                                     .update = update};
