#include "train/optimizers/parts/lowrank_svd.h"

#include <inttypes.h>

lm_status lm_lowrank_svd_check(const lm_model *model, const char *user, lm_error *err) {
    int64_t narrowest = INT64_MAX;
    for (int i = 0; i < model->linears.count; i++) {
        const lm_linear *linear = &model->linears.list[i];
        if (linear->parts[LM_PART_B]) narrowest = lm_min(narrowest, lm_min(linear->outputs, linear->inputs));
    }
    if (model->config.linear.rank <= narrowest) return LM_OK;
    return lm_refuse(err, "--rank: %s needs factors no wider than their matrix; give at most %" PRId64, user,
                     narrowest);
}

void lm_lowrank_svd_declare(lm_lowrank_svd *svd, const lm_setup *setup, const lm_linear *linear, int64_t width) {
    lm_declare_scratch(setup, &svd->left, linear->outputs, width);
    lm_declare_scratch(setup, &svd->core, width, width);
    lm_declare_scratch(setup, &svd->right, width, linear->inputs);
    lm_declare_scratch(setup, &svd->r_b, linear->rank, linear->rank);
    lm_declare_scratch(setup, &svd->r_a, linear->rank, linear->rank);
    lm_declare_scratch(setup, &svd->vectors, width, linear->rank);
    lm_declare_scratch(setup, &svd->weighted, linear->rank, width);
    lm_declare_scratch(setup, &svd->values, 1, linear->rank);
    lm_workspace_reserve_qr(setup->workspace, lm_max(linear->outputs, linear->inputs), linear->rank);
    lm_workspace_reserve_svd(setup->workspace, width, width, linear->rank, 1);
}

void lm_lowrank_svd_load(const lm_lowrank_svd *svd, const lm_workspace *workspace, lm_tensor b, lm_tensor a,
                         lm_tensor b_inverse, lm_tensor a_inverse) {
    lm_device *device = workspace->device;
    int64_t rank = a.rows;
    lm_qr(workspace, (lm_qr_job){.q = lm_cols(svd->left, 0, rank), .r = svd->r_b, .r_inverse = b_inverse, .x = b});
    lm_qr(workspace,
          (lm_qr_job){
              .q = lm_rows(svd->right, 0, rank), .r = svd->r_a, .r_inverse = a_inverse, .x = a, .transposed = true});
    device->fill(device, svd->core, 0);
    device->matmul(device, lm_cols(lm_rows(svd->core, 0, rank), 0, rank), svd->r_b, svd->r_a,
                   (lm_product){.transpose_b = true, .alpha = 1});
}

/* U^T core is S V^T, so each right vector has the sign that goes with its left one. */
void lm_lowrank_svd_split(const lm_lowrank_svd *svd, const lm_workspace *workspace, lm_tensor b, lm_tensor a) {
    lm_device *device = workspace->device;
    lm_tensor vectors = svd->vectors, weighted = svd->weighted, values = svd->values, by_row = lm_column(values);
    lm_svd(workspace, (lm_svd_job){.left = vectors, .x = svd->core});
    device->matmul(device, weighted, vectors, svd->core, (lm_product){.transpose_a = true, .alpha = 1});
    device->summarize(device, by_row, weighted, LM_NORM);
    LM_COMPUTE(device, "vectors = vectors * sqrt(values)", vectors, values);
    LM_COMPUTE(device, "weighted = by_row > 0 ? weighted / sqrt(by_row) : 0", weighted, by_row);
    device->matmul(device, b, svd->left, vectors, (lm_product){.alpha = 1});
    LM_COMPUTE(device, "a = by_row > 0 ? 0 : a", a, by_row);
    device->matmul(device, a, weighted, svd->right, (lm_product){.alpha = 1, .beta = 1});
}
