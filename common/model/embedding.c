#include "common/model/embedding.h"

void lm_embedding_declare(lm_embedding *embedding, lm_parameters *parameters, const lm_model_config *config) {
    lm_parameter *weight = lm_declare_matrix(
        parameters, "model.embed_tokens.weight", LM_ROLE_EMBEDDING, lm_padded_width(parameters, config->vocab_size),
        lm_exact_width(config->hidden_size), lm_init_normal(config->initializer_range));
    weight->backward_may_skip = weight->backward_may_use_strips = true;
    embedding->weight = weight;
    embedding->dropout = config->dropout;
    embedding->is_tied = config->tie_word_embeddings;
}

static lm_dropout dropout_of(const lm_pass *pass, const lm_embedding *embedding) {
    return lm_pass_dropout(pass, embedding->dropout, "model.embed_tokens", "");
}

void lm_embedding_forward(const lm_pass *pass, const lm_embedding *embedding, lm_tensor y) {
    pass->device->embed(pass->device, y, lm_padded_weight(embedding->weight), pass->batch.tokens);
    lm_apply_dropout(pass, y, y, dropout_of(pass, embedding));
}

/* A tied head has given the earlier terms of the gradient, which it numbers by their first tokens. */
void lm_embedding_backward(const lm_pass *pass, const lm_embedding *embedding, lm_tensor d_y) {
    if (!embedding->weight->requires_grad) return;
    lm_apply_dropout(pass, d_y, d_y, dropout_of(pass, embedding));
    if (embedding->weight->strip_elements > 0)
        lm_embed_backward_in_strips(pass, embedding->weight, d_y, embedding->is_tied ? d_y.rows : 0);
    else
        pass->device->embed_backward(pass->device, lm_padded_gradient(embedding->weight), d_y, pass->batch.tokens);
}
