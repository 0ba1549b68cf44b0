#include "common/model/embedding.h"

void lm_embedding_declare(lm_embedding *embedding, lm_parameters *parameters, const lm_model_config *config) {
    lm_parameter *weight = lm_declare_matrix(
        parameters, "model.embed_tokens.weight", LM_ROLE_EMBEDDING, lm_padded_width(parameters, config->vocab_size),
        lm_exact_width(config->hidden_size), lm_init_normal(config->initializer_range));
    weight->backward_may_skip = true;
    embedding->weight = weight;
    embedding->dropout = config->dropout;
}

static lm_dropout dropout_of(const lm_pass *pass, const lm_embedding *embedding) {
    return lm_pass_dropout(pass, embedding->dropout, "model.embed_tokens", "");
}

void lm_embedding_forward(const lm_pass *pass, const lm_embedding *embedding, lm_tensor y) {
    pass->device->embed(pass->device, y, lm_padded_weight(embedding->weight), pass->batch.tokens);
    lm_apply_dropout(pass, y, y, dropout_of(pass, embedding));
}

void lm_embedding_backward(const lm_pass *pass, const lm_embedding *embedding, lm_tensor d_y) {
    if (!embedding->weight->requires_grad) return;
    lm_apply_dropout(pass, d_y, d_y, dropout_of(pass, embedding));
    pass->device->embed_backward(pass->device, lm_padded_gradient(embedding->weight), d_y, pass->batch.tokens);
}
