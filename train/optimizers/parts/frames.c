#include "train/optimizers/parts/frames.h"

#include <inttypes.h>

lm_status lm_frames_check(const lm_model *model, const char *needs, lm_error *err) {
    int64_t narrowest = INT64_MAX;
    for (int i = 0; i < model->parameters.linear_count; i++) {
        const lm_linear *p = &model->parameters.linears[i];
        narrowest = lm_min(narrowest, lm_min(p->outputs, p->inputs));
    }
    if (model->config.linear.rank <= narrowest) return LM_OK;
    return lm_refuse(err, "--rank: %s needs factors no wider than their matrix; give at most %" PRId64, needs,
                     narrowest);
}

void lm_frames_declare(lm_frames *f, const lm_setup *setup, const lm_linear *p, int64_t width) {
    lm_declare_scratch(setup, &f->left, p->outputs, width);
    lm_declare_scratch(setup, &f->core, width, width);
    lm_declare_scratch(setup, &f->right, width, p->inputs);
    lm_declare_scratch(setup, &f->of_b, p->rank, p->rank);
    lm_declare_scratch(setup, &f->of_a, p->rank, p->rank);
    lm_declare_scratch(setup, &f->vectors, width, p->rank);
    lm_declare_scratch(setup, &f->weighted, p->rank, width);
    lm_declare_scratch(setup, &f->values, 1, p->rank);
    lm_workspace_reserve_qr(setup->workspace, lm_max(p->outputs, p->inputs), p->rank);
    lm_workspace_reserve_svd(setup->workspace, width, width, p->rank, 1);
}

void lm_frames_enter(const lm_frames *f, const lm_workspace *workspace, lm_tensor b, lm_tensor a, lm_tensor b_inverse,
                     lm_tensor a_inverse) {
    lm_device *device = workspace->device;
    int64_t rank = a.rows;
    lm_qr(workspace, (lm_qr_job){.q = lm_cols(f->left, 0, rank), .r = f->of_b, .r_inverse = b_inverse, .x = b});
    lm_qr(
        workspace,
        (lm_qr_job){.q = lm_rows(f->right, 0, rank), .r = f->of_a, .r_inverse = a_inverse, .x = a, .transposed = true});
    device->fill(device, f->core, 0);
    device->matmul(device, lm_cols(lm_rows(f->core, 0, rank), 0, rank), f->of_b, f->of_a,
                   (lm_product){.transpose_b = true, .alpha = 1});
}

/* U^T core is S V^T, so each right vector has the sign that goes with its left one. */
void lm_frames_leave(const lm_frames *f, const lm_workspace *workspace, lm_tensor b, lm_tensor a) {
    lm_device *device = workspace->device;
    lm_tensor vectors = f->vectors, weighted = f->weighted, values = f->values, by_row = lm_column(values);
    lm_svd(workspace, (lm_svd_job){.left = vectors, .x = f->core});
    device->matmul(device, weighted, vectors, f->core, (lm_product){.transpose_a = true, .alpha = 1});
    device->summarize(device, by_row, weighted, LM_NORM);
    LM_COMPUTE(device, "vectors = vectors * sqrt(values)", vectors, values);
    LM_COMPUTE(device, "weighted = by_row > 0 ? weighted / sqrt(by_row) : 0", weighted, by_row);
    device->matmul(device, b, f->left, vectors, (lm_product){.alpha = 1});
    LM_COMPUTE(device, "a = by_row > 0 ? 0 : a", a, by_row);
    device->matmul(device, a, weighted, f->right, (lm_product){.alpha = 1, .beta = 1});
}
