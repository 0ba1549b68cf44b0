/* The token embedding, with its dropout. */
#pragma once

#include "common/model/config/config.h"

typedef struct {
    const lm_parameter *weight; /* [vocab_size, hidden_size] */
    double dropout;
    bool is_tied; /* The head has the same weight. */
} lm_embedding;

void lm_embedding_declare(lm_embedding *embedding, lm_parameters *parameters, const lm_model_config *config);

/* y [tokens, hidden_size] gets the rows of the batch's tokens. */
void lm_embedding_forward(const lm_pass *pass, const lm_embedding *embedding, lm_tensor y);
/* This always adds to the gradient, and only in the rows of the batch's tokens. It may overwrite d_y. */
void lm_embedding_backward(const lm_pass *pass, const lm_embedding *embedding, lm_tensor d_y);
