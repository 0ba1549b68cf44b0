#include "common/model/attention.h"

#include <stdio.h>

#include "common/model/kv_cache.h"

void lm_attention_declare(lm_attention *attention, lm_parameters *parameters, lm_linear_block *linears,
                          const lm_model_config *config, int64_t layer) {
    lm_width hidden = lm_exact_width(config->hidden_size);
    lm_width q_width = lm_exact_width(config->num_attention_heads * config->head_dim);
    lm_width kv_width = lm_exact_width(config->num_key_value_heads * config->head_dim);
    lm_linear_spec qkv = {
        .role = LM_ROLE_ATTENTION,
        .init_std = config->initializer_range,
        .has_bias = config->qkv_bias,
        .inputs = hidden,
        .layers = {{"self_attn.q_proj", q_width}, {"self_attn.k_proj", kv_width}, {"self_attn.v_proj", kv_width}}};
    lm_linear_spec output = {.role = LM_ROLE_ATTENTION,
                             .init_std = config->residual_initializer_range,
                             .has_bias = config->output_bias,
                             .inputs = q_width,
                             .layers = {{"self_attn.o_proj", hidden}}};
    *attention = (lm_attention){.config = config, .layer = layer};
    snprintf(attention->name, sizeof attention->name, "%sself_attn", parameters->prefix);
    attention->qkv_proj = lm_linear_declare(linears, parameters, qkv);
    attention->o_proj = lm_linear_declare(linears, parameters, output);
    if (config->qk_norm == LM_QK_NORM_NONE) return;
    bool per_head = config->qk_norm == LM_QK_NORM_PER_HEAD;
    attention->q_norm = lm_declare_vector(parameters, "self_attn.q_norm.weight", LM_ROLE_NORM,
                                          per_head ? config->head_dim : q_width.size, lm_init_constant(1));
    attention->k_norm = lm_declare_vector(parameters, "self_attn.k_norm.weight", LM_ROLE_NORM,
                                          per_head ? config->head_dim : kv_width.size, lm_init_constant(1));
}

void lm_attention_plan(lm_attention *attention, const lm_planner *planner) {
    const lm_model_config *config = attention->config;
    int64_t heads = config->num_attention_heads, qk_heads = heads + config->num_key_value_heads;
    lm_plan_activation(planner, &attention->qkv, LM_COSTLY, attention->qkv_proj->outputs);
    lm_plan_activation(planner, &attention->attended, LM_COSTLY, attention->o_proj->inputs);
    lm_plan_fp32_activation(planner, &attention->log_sum_exp, LM_COSTLY, planner->capacity, heads);
    lm_plan_activation(planner, &attention->d_qkv, LM_BACKWARD, attention->qkv_proj->outputs);
    lm_plan_activation(planner, &attention->d_attended, LM_BACKWARD, attention->o_proj->inputs);
    lm_plan_fp32_activation(planner, &attention->scratch, LM_BACKWARD, planner->capacity, heads);
    if (!attention->q_norm || !planner->trains) return;
    lm_plan_activation(planner, &attention->raw_qk, LM_COSTLY, qk_heads * config->head_dim);
    lm_plan_fp32_activation(planner, &attention->qk_inv_rms, LM_COSTLY, planner->capacity,
                            config->qk_norm == LM_QK_NORM_PER_HEAD ? qk_heads : 2);
}

/* This gives the columns of q, k and v in a tensor of qkv_proj's outputs. */
static lm_tensor qkv_of(const lm_pass *pass, const lm_attention *attention, lm_tensor outputs) {
    const lm_model_config *config = attention->config;
    int64_t heads = config->num_attention_heads + 2 * config->num_key_value_heads;
    return lm_cols(lm_in_use(pass, outputs), 0, heads * config->head_dim);
}

static lm_attention_args attention_args(const lm_pass *pass, const lm_attention *attention) {
    const lm_model_config *config = attention->config;
    return (lm_attention_args){.out = lm_in_use(pass, attention->attended),
                               .log_sum_exp = lm_in_use(pass, attention->log_sum_exp),
                               .qkv = qkv_of(pass, attention, attention->qkv),
                               .cu_seqlens = pass->batch.cu_seqlens,
                               .scratch = lm_in_use(pass, attention->scratch),
                               .max_seqlen = pass->batch.max_seqlen,
                               .heads = config->num_attention_heads,
                               .kv_heads = config->num_key_value_heads,
                               .head_dim = config->head_dim,
                               .dropout = lm_pass_dropout(pass, config->attention_dropout, attention->name, ".softmax"),
                               .cos_sin = lm_layer_has_rope(config, attention->layer) ? pass->cos_sin : (lm_tensor){0},
                               .positions = pass->batch.positions};
}

static lm_qk_norm_args qk_norm_args(const lm_pass *pass, const lm_attention *attention, const lm_attention_args *args) {
    return (lm_qk_norm_args){.qk = lm_queries_and_keys(args->qkv, args),
                             .input = lm_in_use(pass, attention->raw_qk),
                             .inv_rms = lm_in_use(pass, attention->qk_inv_rms),
                             .q_weight = lm_weight(attention->q_norm),
                             .k_weight = lm_weight(attention->k_norm),
                             .heads = args->heads,
                             .kv_heads = args->kv_heads,
                             .head_dim = args->head_dim,
                             .per_head = attention->config->qk_norm == LM_QK_NORM_PER_HEAD,
                             .eps = (float)attention->config->rms_norm_eps,
                             .cos_sin = args->cos_sin,
                             .positions = args->positions};
}

void lm_attention_forward(const lm_pass *pass, const lm_attention *attention, lm_tensor y, lm_tensor x) {
    lm_device *device = pass->device;
    lm_attention_args args = attention_args(pass, attention);
    lm_linear_forward(pass, attention->qkv_proj, lm_in_use(pass, attention->qkv), x);

    /* Rotary position embeddings (RoPE) are applied to q and k here, in place. With QK-norm, one kernel does both. */
    if (attention->q_norm) {
        lm_qk_norm_args norm = qk_norm_args(pass, attention, &args);
        device->qk_norm(device, &norm);
    } else if (args.cos_sin.data) {
        device->rope(device, lm_queries_and_keys(args.qkv, &args), args.cos_sin, args.positions, false);
    }

    if (pass->kv_cache)
        lm_kv_cache_attend(pass->kv_cache, device, attention->layer, &args);
    else
        device->attention(device, &args);
    lm_linear_forward(pass, attention->o_proj, y, args.out);
}

void lm_attention_backward(const lm_pass *pass, const lm_attention *attention, lm_tensor d_x, lm_tensor d_y,
                           lm_tensor x) {
    lm_device *device = pass->device;
    lm_attention_args args = attention_args(pass, attention);
    lm_tensor d_attended = lm_in_use(pass, attention->d_attended), d_qkv = qkv_of(pass, attention, attention->d_qkv);
    lm_linear_backward(pass, attention->o_proj, d_attended, d_y, args.out);

    /* RoPE's backward pass is fused into this kernel, which gets the table in args.cos_sin. */
    device->attention_backward(device, d_qkv, d_attended, &args);
    if (attention->q_norm) {
        lm_qk_norm_args norm = qk_norm_args(pass, attention, &args);
        device->qk_norm_backward(device, lm_queries_and_keys(d_qkv, &args), lm_gradient(attention->q_norm),
                                 lm_gradient(attention->k_norm), pass->accumulates, &norm);
    }
    lm_linear_backward(pass, attention->qkv_proj, d_x, lm_in_use(pass, attention->d_qkv), x);
}
