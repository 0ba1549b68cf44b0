#include "common/model/flops.h"

/* A matrix that meets the rows is in two products, and in a third if it needs a gradient. SLTrain's W is in three;
 * forming it, and each factor's gradient, is one more product a micro-batch. */
static double multiplications(const lm_model *model, const lm_linear *p, double rows) {
    if (p->parts[LM_PART_SPARSE_VALUES])
        return (double)(p->outputs * p->inputs) *
               (3 * rows + (double)(p->rank * (2 + lm_model_needs_gradient(model, p->parts[LM_PART_A]))));
    const lm_gradient_bases *bases = model->bases ? lm_model_bases(model, p->parts[LM_PART_WEIGHT]) : NULL;
    if (bases) {
        lm_region projected = lm_gradient_place(model, p->parts[LM_PART_WEIGHT]).region;
        return rows * (double)(2 * p->outputs * p->inputs + bases->left.rows * bases->left.cols +
                               bases->right.rows * bases->right.cols + projected.rows * projected.cols);
    }
    double total = 0;
    for (lm_part_kind part = LM_PART_WEIGHT; part <= LM_PART_B; part++) {
        if (!p->parts[part]) continue;
        lm_region matrix = p->parts[part]->slice.region;
        total += (double)(matrix.rows * matrix.cols * (2 + lm_model_needs_gradient(model, p->parts[part]))) * rows;
    }
    return total;
}

/* A multiplication is 2 FLOPs. A position meets each weight of the head in three products. A query and a key that it
 * sees meet in two products forward, and in twice as many backward. */
double lm_training_flops(const lm_model *model, const lm_batch *batch) {
    const lm_model_config *config = &model->config;
    int64_t pairs = 0;
    for (int64_t i = 0; i < batch->sequences; i++) {
        int64_t length = batch->cu_seqlens[i + 1] - batch->cu_seqlens[i];
        pairs += length * (length + 1) / 2;
    }
    double a_pair = (double)(2 * config->num_hidden_layers * config->num_attention_heads * config->head_dim);
    double head = (double)(config->vocab_size * config->hidden_size);
    double total = 3 * (head * (double)batch->count + a_pair * (double)pairs);
    for (int i = 0; i < model->parameters.linear_count && batch->count > 0; i++)
        total += multiplications(model, &model->parameters.linears[i], (double)batch->count);
    return 2 * total;
}
