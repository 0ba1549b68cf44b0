#include "common/model/head.h"

enum { MIN_CHUNK_TOKENS = 256 };

void lm_head_declare(lm_head *head, lm_parameters *parameters, const lm_model_config *config,
                     const lm_embedding *embedding) {
    head->weight = embedding->weight;
    if (config->tie_word_embeddings) return;
    lm_parameter *own =
        lm_declare_matrix(parameters, "lm_head.weight", LM_ROLE_HEAD, lm_padded_width(parameters, config->vocab_size),
                          lm_exact_width(config->hidden_size), lm_init_normal(config->initializer_range));
    own->backward_may_skip = own->backward_may_use_strips = true;
    head->weight = own;
}

/* The logits share their memory with the blocks' temporaries. */
void lm_head_plan(lm_head *head, const lm_planner *planner) {
    int64_t classes = head->weight->padded.rows;
    int64_t chunk = lm_min(planner->capacity, lm_max(MIN_CHUNK_TOKENS, planner->device->chunk_elements / classes));
    lm_plan_fp32_activation(planner, &head->losses, LM_KEPT, 1, planner->capacity);
    lm_arena_rewind(&planner->plan->transient);
    lm_plan_add_transient(planner->plan, &head->logits, LM_MEMORY_ACTIVATIONS, planner->dtype, chunk, classes);
}

void lm_head_logits(const lm_pass *pass, const lm_head *head, lm_tensor logits, lm_tensor x) {
    pass->device->matmul(pass->device, logits, x, lm_padded_weight(head->weight),
                         (lm_product){.transpose_b = true, .alpha = 1});
}

lm_tensor lm_head_losses(const lm_pass *pass, const lm_head *head, lm_tensor x) {
    return lm_head_losses_backward(pass, head, (lm_tensor){0}, x, 0);
}

/* The chunks are about equal. The cross-entropy kernel overwrites the logits with their gradient. */
lm_tensor lm_head_losses_backward(const lm_pass *pass, const lm_head *head, lm_tensor d_x, lm_tensor x,
                                  float loss_scale) {
    lm_device *device = pass->device;
    int64_t chunks = lm_ceil_div(x.rows, head->logits.rows);
    int64_t chunk_tokens = lm_min(lm_padded_rows(device, lm_ceil_div(x.rows, chunks)), head->logits.rows);
    for (int64_t first = 0; first < x.rows; first += chunk_tokens) {
        int64_t tokens = lm_min(chunk_tokens, x.rows - first);
        lm_tensor logits = lm_rows(head->logits, 0, tokens), chunk = lm_rows(x, first, tokens);
        lm_head_logits(pass, head, logits, chunk);
        device->cross_entropy(device, lm_cols(head->losses, first, tokens), logits,
                              lm_cols(pass->batch.targets, first, tokens), head->weight->region.rows, loss_scale,
                              head->z_loss);
        if (!d_x.data) continue;
        device->matmul(device, lm_rows(d_x, first, tokens), logits, lm_padded_weight(head->weight),
                       (lm_product){.alpha = 1});
        if (!head->weight->requires_grad) continue;
        if (head->weight->strip_elements > 0)
            lm_matmul_in_strips(pass, head->weight, logits, chunk, first);
        else
            device->matmul(
                device, lm_padded_gradient(head->weight), logits, chunk,
                (lm_product){.transpose_a = true, .alpha = 1, .beta = first > 0 ? 1 : lm_gradient_beta(pass)});
    }
    return lm_cols(head->losses, 0, x.rows);
}
