#include "common/model/head.h"

/* The chunks are about equal, and each goes backward at once. */
lm_tensor lm_head_losses(const lm_pass *pass, lm_tensor hidden, float loss_scale) {
    const lm_model *model = pass->model;
    lm_device *device = model->device;
    int64_t chunks = lm_ceil_div(hidden.rows, pass->logits.rows);
    int64_t chunk_rows = lm_min(lm_padded_rows(device, lm_ceil_div(hidden.rows, chunks)), pass->logits.rows);
    for (int64_t first = 0; first < hidden.rows; first += chunk_rows) {
        int64_t rows = lm_min(chunk_rows, hidden.rows - first);
        lm_tensor logits = lm_rows(pass->logits, 0, rows), chunk = lm_rows(hidden, first, rows);
        lm_linear_forward(model, logits, model->parameters.head, chunk);
        device->cross_entropy(device, lm_cols(pass->losses, first, rows), logits,
                              lm_cols(pass->batch.targets, first, rows), model->config.vocab_size, loss_scale);
        if (loss_scale != 0)
            lm_linear_backward(model, lm_rows(pass->branch, first, rows), model->parameters.head, logits, chunk,
                               first > 0 || !pass->starts_gradients);
    }
    return lm_cols(pass->losses, 0, hidden.rows);
}
