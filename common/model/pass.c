/* stream = embed(tokens)
 * for each block:  stream += output(attention(rope(qkv(norm(stream)))));  stream += down(swiglu(gate_up(norm(stream))))
 * loss = cross_entropy(head(norm(stream)))
 *
 * In training, dropout may follow the embedding, the softmax, `output` and `down`. Backward draws the masks again.
 * Each addition to the stream is fused into the norm that follows it. */
#include "common/model/pass.h"

#include <stdio.h>

#include "common/model/flops.h"
#include "common/model/head.h"
#include "common/model/totals.h"

/* The part of an activation, and of a list with one entry a position, that this batch uses. */
static lm_tensor used(const lm_pass *pass, lm_tensor activation) {
    return lm_rows(activation, 0, pass->batch.count);
}

static lm_tensor used_list(const lm_pass *pass, lm_tensor list) {
    return lm_cols(list, 0, pass->batch.count);
}

static lm_block_activations *block_activations(const lm_pass *pass, int64_t layer) {
    return &pass->blocks[pass->model->gradients ? layer : 0];
}

static lm_dropout block_dropout(const lm_pass *pass, double rate, int64_t layer, const char *site) {
    char name[64];
    snprintf(name, sizeof name, "model.layers.%d.%s", (int)layer, site);
    return lm_site_dropout(pass->model, rate, name, pass->batch.token_index);
}

static lm_dropout embedding_dropout(const lm_pass *pass) {
    return lm_site_dropout(pass->model, pass->model->config.dropout, "model.embed_tokens", pass->batch.token_index);
}

static lm_dropout branch_dropout(const lm_pass *pass, int64_t layer, const char *site) {
    return block_dropout(pass, pass->model->config.dropout, layer, site);
}

/* Gives dropout(x): in y, or x itself at a rate of 0. */
static lm_tensor drop(const lm_pass *pass, lm_tensor y, lm_tensor x, lm_dropout dropout) {
    if (dropout.rate == 0) return x;
    pass->model->device->dropout(pass->model->device, y, x, &dropout, false);
    return y;
}

static lm_projection_call projections_of(const lm_pass *pass, int64_t layer, lm_group_kind group, lm_tensor x) {
    lm_tensor inner = block_activations(pass, layer)->inner[group];
    return (lm_projection_call){.model = pass->model,
                                .block = &pass->model->parameters.blocks[layer],
                                .group = group,
                                .scratch = &pass->projection_scratch,
                                .x = x,
                                .inner = inner.data ? used(pass, inner) : inner,
                                .places = pass->batch.token_index,
                                .adds = !pass->starts_gradients};
}

static lm_attention_args attention_of(const lm_pass *pass, int64_t layer) {
    const lm_block_activations *block = block_activations(pass, layer);
    const lm_model_config *config = &pass->model->config;
    return (lm_attention_args){.out = used(pass, block->attended),
                               .log_sum_exp = used(pass, block->log_sum_exp),
                               .qkv = used(pass, block->qkv),
                               .cu_seqlens = pass->batch.cu_seqlens,
                               .scratch = pass->d_qkv.data ? used(pass, pass->attention_scratch) : (lm_tensor){0},
                               .max_seqlen = pass->batch.max_seqlen,
                               .heads = config->num_attention_heads,
                               .kv_heads = config->num_key_value_heads,
                               .head_dim = config->head_dim,
                               .dropout = block_dropout(pass, config->attention_dropout, layer, "self_attn.softmax"),
                               .cos_sin = pass->cos_sin,
                               .positions = pass->batch.positions};
}

/* norm->stream = previous->stream + branch, unless there is no previous norm and the stream is already there. */
static lm_tensor norm_forward(const lm_pass *pass, const lm_norm_activations *norm, lm_param_slice gain,
                              const lm_norm_activations *previous) {
    lm_rmsnorm_args call = {.y = used(pass, norm->normed),
                            .inv_rms = used_list(pass, norm->inv_rms),
                            .x = used(pass, previous ? previous->stream : norm->stream),
                            .weight = lm_weight(pass->model, gain),
                            .eps = (float)pass->model->config.rms_norm_eps};
    if (previous) {
        call.sum = used(pass, norm->stream);
        call.branch = used(pass, pass->branch);
    }
    pass->model->device->rmsnorm(pass->model->device, &call);
    return call.y;
}

/* Takes the gradient of norm->normed from `branch`. The final norm starts d_stream, and the others add to it. */
static void norm_backward(const lm_pass *pass, const lm_norm_activations *norm, lm_param_slice gain) {
    const lm_model *model = pass->model;
    lm_rmsnorm_backward_args call = {.d_s = used(pass, pass->d_stream),
                                     .d_weight = lm_gradient(model, gain),
                                     .d_y = used(pass, pass->branch),
                                     .s = used(pass, norm->stream),
                                     .inv_rms = used_list(pass, norm->inv_rms),
                                     .weight = lm_weight(model, gain),
                                     .adds_to_d_s = norm != &pass->final_norm,
                                     .adds_to_d_weight = !pass->starts_gradients};
    model->device->rmsnorm_backward(model->device, &call);
}

/* Up to the input of the last projection. */
static void block_activations_forward(const lm_pass *pass, int64_t layer, const lm_norm_activations *previous) {
    const lm_model *model = pass->model;
    const lm_block_places *places = &model->parameters.blocks[layer];
    const lm_block_activations *block = block_activations(pass, layer);
    lm_device *device = model->device;
    lm_attention_args attention = attention_of(pass, layer);
    lm_tensor branch = used(pass, pass->branch), gate_up = used(pass, block->gate_up), gated = used(pass, block->gated);

    lm_tensor normed = norm_forward(pass, &block->attention_norm, places->attention_norm, previous);
    lm_projections_forward(attention.qkv, projections_of(pass, layer, LM_GROUP_QKV, normed));
    device->rope(device, lm_queries_and_keys(attention.qkv, &attention), attention.cos_sin, attention.positions, false);
    if (pass->cache)
        lm_kv_cache_attend(pass->cache, device, layer, &attention);
    else
        device->attention(device, &attention);
    lm_projections_forward(branch, projections_of(pass, layer, LM_GROUP_OUTPUT, attention.out));
    drop(pass, branch, branch, branch_dropout(pass, layer, "self_attn"));

    normed = norm_forward(pass, &block->mlp_norm, places->mlp_norm, &block->attention_norm);
    lm_projections_forward(gate_up, projections_of(pass, layer, LM_GROUP_GATE_UP, normed));
    device->swiglu(device, gated, gate_up);
}

static void block_output_forward(const lm_pass *pass, int64_t layer) {
    lm_tensor branch = used(pass, pass->branch), gated = used(pass, block_activations(pass, layer)->gated);
    lm_projections_forward(branch, projections_of(pass, layer, LM_GROUP_DOWN, gated));
    drop(pass, branch, branch, branch_dropout(pass, layer, "mlp"));
}

static void recompute(const lm_pass *pass, int64_t layer) {
    const lm_model *model = pass->model;
    const lm_block_places *places = &model->parameters.blocks[layer];
    const lm_block_activations *block = block_activations(pass, layer);
    if (pass->recomputing == LM_RECOMPUTE_CHEAP) {
        norm_forward(pass, &block->attention_norm, places->attention_norm, NULL);
        norm_forward(pass, &block->mlp_norm, places->mlp_norm, NULL);
        model->device->swiglu(model->device, used(pass, block->gated), used(pass, block->gate_up));
    } else if (pass->recomputing == LM_RECOMPUTE_BLOCKS) {
        block_activations_forward(pass, layer, NULL);
        if (lm_factors_meet_rows(&model->config.linear)) block_output_forward(pass, layer); /* for its `inner` */
    }
}

static void block_backward(const lm_pass *pass, int64_t layer) {
    const lm_model *model = pass->model;
    const lm_block_places *places = &model->parameters.blocks[layer];
    const lm_block_activations *block = block_activations(pass, layer);
    lm_device *device = model->device;
    lm_attention_args attention = attention_of(pass, layer);
    lm_tensor d_stream = used(pass, pass->d_stream), d_normed = used(pass, pass->branch);
    lm_tensor d_gated = used(pass, pass->d_gated), d_gate_up = used(pass, pass->d_gate_up);
    lm_tensor d_attended = used(pass, pass->d_attended), d_qkv = used(pass, pass->d_qkv);

    lm_tensor d_branch = drop(pass, used(pass, pass->branch), d_stream, branch_dropout(pass, layer, "mlp"));
    lm_projections_backward(d_gated, d_branch, projections_of(pass, layer, LM_GROUP_DOWN, used(pass, block->gated)));
    device->swiglu_backward(device, d_gate_up, d_gated, used(pass, block->gate_up));
    lm_projections_backward(d_normed, d_gate_up,
                            projections_of(pass, layer, LM_GROUP_GATE_UP, used(pass, block->mlp_norm.normed)));
    norm_backward(pass, &block->mlp_norm, places->mlp_norm);

    d_branch = drop(pass, used(pass, pass->branch), d_stream, branch_dropout(pass, layer, "self_attn"));
    lm_projections_backward(d_attended, d_branch, projections_of(pass, layer, LM_GROUP_OUTPUT, attention.out));
    device->attention_backward(device, d_qkv, d_attended, &attention);
    lm_projections_backward(d_normed, d_qkv,
                            projections_of(pass, layer, LM_GROUP_QKV, used(pass, block->attention_norm.normed)));
    norm_backward(pass, &block->attention_norm, places->attention_norm);
}

/* Units are the embedding, then the blocks, then the final norm with the head. */
static void unit_forward(const lm_pass *pass, int unit) {
    const lm_model *model = pass->model;
    const lm_norm_activations *previous = unit > 1 ? &block_activations(pass, unit - 2)->mlp_norm : NULL;
    if (unit == model->parameters.embedding.unit) {
        lm_tensor embedded = used(pass, pass->blocks[0].attention_norm.stream);
        model->device->embed(model->device, embedded, lm_weight(model, model->parameters.embedding),
                             pass->batch.tokens);
        drop(pass, embedded, embedded, embedding_dropout(pass));
    } else if (unit == model->parameters.final_norm.unit) {
        norm_forward(pass, &pass->final_norm, model->parameters.final_norm, previous);
    } else {
        block_activations_forward(pass, unit - 1, previous);
        block_output_forward(pass, unit - 1);
    }
}

static void tell(const lm_pass *pass, void (*event)(void *, int), int unit) {
    if (event) event(pass->listener.context, unit);
}

/* Opens a unit's range on a profiler's timeline. */
static void push_unit_range(const lm_pass *pass, int unit, bool is_backward) {
    const lm_parameters *parameters = &pass->model->parameters;
    const lm_device *device = pass->model->device;
    if (unit == parameters->embedding.unit)
        lm_range_push(device, is_backward ? "backward embedding" : "forward embedding", -1);
    else if (unit == parameters->final_norm.unit)
        lm_range_push(device, is_backward ? "head, loss and their backward" : "forward final norm", -1);
    else
        lm_range_push(device, is_backward ? "backward layer" : "forward layer", unit - 1);
}

static void forward(lm_pass *pass, const lm_batch *batch, bool trains) {
    lm_device_batch_take(&pass->batch, pass->model->device, batch, trains);
    for (int unit = 0; unit < pass->model->parameters.unit_count; unit++) {
        tell(pass, pass->listener.before_forward, unit);
        push_unit_range(pass, unit, false);
        if (pass->batch.count > 0) unit_forward(pass, unit);
        lm_range_pop(pass->model->device);
    }
}

lm_tensor lm_pass_forward(lm_pass *pass, const lm_batch *batch) {
    forward(pass, batch, false);
    return used(pass, pass->final_norm.normed);
}

void lm_pass_predict(lm_pass *pass, float *logits, const lm_batch *batch, lm_kv_cache *cache) {
    const lm_model *model = pass->model;
    pass->cache = cache;
    forward(pass, batch, false);
    pass->cache = NULL;
    if (batch->count == 0) return;
    if (cache) cache->length += batch->count;
    lm_tensor row = lm_rows(pass->logits, 0, 1);
    lm_linear_forward(model, row, model->parameters.head, lm_rows(pass->final_norm.normed, batch->count - 1, 1));
    model->device->download(model->device, logits, lm_cols(row, 0, model->config.vocab_size));
    lm_widen_in_place(logits, row.dtype, model->config.vocab_size);
}

static void head_and_loss(const lm_pass *pass, float loss_scale) {
    lm_pass_add_losses(pass, lm_head_losses(pass, used(pass, pass->final_norm.normed), loss_scale));
}

void lm_pass_score(lm_pass *pass, const lm_batch *batch) {
    forward(pass, batch, false);
    if (batch->count > 0) head_and_loss(pass, 0);
}

static void unit_backward(const lm_pass *pass, int unit, float loss_scale) {
    const lm_model *model = pass->model;
    lm_device *device = model->device;
    if (unit == model->parameters.final_norm.unit) {
        head_and_loss(pass, loss_scale);
        norm_backward(pass, &pass->final_norm, model->parameters.final_norm);
    } else if (unit == model->parameters.embedding.unit) {
        lm_tensor d_stream = used(pass, pass->d_stream);
        drop(pass, d_stream, d_stream, embedding_dropout(pass));
        device->embed_backward(device, lm_gradient(model, model->parameters.embedding), d_stream, pass->batch.tokens);
    } else {
        recompute(pass, unit - 1);
        block_backward(pass, unit - 1);
    }
}

void lm_pass_train(lm_pass *pass, const lm_batch *batch, float loss_scale) {
    assert(loss_scale > 0);
    pass->flops += lm_training_flops(pass->model, batch);
    forward(pass, batch, true);
    for (int unit = pass->model->parameters.unit_count - 1; unit >= 0; unit--) {
        tell(pass, pass->listener.before_backward, unit);
        push_unit_range(pass, unit, true);
        if (batch->count > 0) unit_backward(pass, unit, loss_scale);
        lm_range_pop(pass->model->device);
        tell(pass, pass->listener.after_backward, unit);
    }
}

/* The embedding's backward pass adds to the rows of its tokens alone, but a tied head has written all rows before. */
bool lm_pass_needs_zeros(const lm_pass *pass, int unit) {
    const lm_parameters *parameters = &pass->model->parameters;
    return pass->batch.count == 0 || (unit == parameters->embedding.unit && unit != parameters->head.unit);
}
