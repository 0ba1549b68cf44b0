/* The language-model head and the cross-entropy loss. The logits exist for one chunk of tokens at a time, so the head
 * takes each chunk forward and backward at once. */
#pragma once

#include "common/model/embedding.h"

typedef struct {
    const lm_parameter *weight; /* [vocab_size, hidden_size]: under weight tying, this is the embedding's. */
    lm_tensor logits;           /* [a chunk's tokens, padded vocab_size] */
    lm_tensor losses;           /* [1, capacity], fp32 */
    float z_loss; /* Backward adds z_loss * logsumexp(logits)^2 to each token's loss. The losses leave it out. */
} lm_head;

void lm_head_declare(lm_head *head, lm_parameters *parameters, const lm_model_config *config,
                     const lm_embedding *embedding);
void lm_head_plan(lm_head *head, const lm_planner *planner);

/* logits [tokens, padded vocab_size] = x W^T. */
void lm_head_logits(const lm_pass *pass, const lm_head *head, lm_tensor logits, lm_tensor x);
/* This gives the loss [1, tokens] of each row of x against the batch's first targets. */
lm_tensor lm_head_losses(const lm_pass *pass, const lm_head *head, lm_tensor x);
/* This gives the same, and the gradient of loss_scale times their sum, for d_x and for the weight. */
lm_tensor lm_head_losses_backward(const lm_pass *pass, const lm_head *head, lm_tensor d_x, lm_tensor x,
                                  float loss_scale);
