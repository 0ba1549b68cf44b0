/* The whole model, top to bottom:
 *
 *     stream = embedding(tokens)
 *     for each block:  stream += attention(norm(stream));  stream += mlp(norm(stream))
 *     loss = cross_entropy(head(norm(stream)))
 *
 * With post_norm, as in OLMo 2, a block is  stream += norm(attention(stream));  stream += norm(mlp(stream)).
 * lm_forward ends at the final norm. The head and the loss run in lm_backward, a chunk of tokens at a time, so that the
 * logits are never stored. In training, dropout may act on each branch before it joins the stream.
 * docs/change-the-model.md has a walk-through.
 */
#include "common/model/llama.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"

/* The parameters. They come in units, which are sharded as FSDP's are: the embedding, then each block, then the final
 * norm with the head. */

static void declare_block(lm_model *model, lm_block *block, int64_t layer) {
    const lm_model_config *c = &model->config;
    lm_parameters *parameters = &model->parameters;
    snprintf(block->prefix, sizeof block->prefix, "model.layers.%d.", (int)layer);
    block->linears.all = &model->linears;
    lm_parameters_begin_unit(parameters, block->prefix);
    lm_norm_declare(&block->attention_norm, parameters,
                    c->post_norm ? "post_attention_layernorm.weight" : "input_layernorm.weight", c->hidden_size,
                    c->rms_norm_eps);
    lm_attention_declare(&block->attention, parameters, &block->linears, c, layer);
    lm_norm_declare(&block->mlp_norm, parameters,
                    c->post_norm ? "post_feedforward_layernorm.weight" : "post_attention_layernorm.weight",
                    c->hidden_size, c->rms_norm_eps);
    lm_mlp_declare(&block->mlp, parameters, &block->linears, c);
    lm_parameters_end_unit(parameters);
}

void lm_model_declare(lm_model *model, const lm_model_config *config, lm_device *device, lm_dtype dtype) {
    lm_model_declare_frozen(model, config, device, dtype, (lm_freezer){0});
}

void lm_model_declare_frozen(lm_model *model, const lm_model_config *config, lm_device *device, lm_dtype dtype,
                             lm_freezer freezer) {
    int64_t layers = config->num_hidden_layers;
    *model =
        (lm_model){.config = *config, .blocks = lm_alloc(layers, sizeof(lm_block)), .device = device, .dtype = dtype};
    lm_parameters *parameters = &model->parameters;
    lm_parameters_open(parameters, (int)layers + 2, device ? device->width_multiple : 1, freezer);
    lm_linear_layers_open(&model->linears, &config->linear, layers);

    lm_parameters_begin_unit(parameters, "");
    lm_embedding_declare(&model->embedding, parameters, config);
    lm_parameters_end_unit(parameters);
    for (int64_t layer = 0; layer < layers; layer++)
        declare_block(model, &model->blocks[layer], layer);
    lm_parameters_begin_unit(parameters, "");
    lm_norm_declare(&model->final_norm, parameters, "model.norm.weight", config->hidden_size, config->rms_norm_eps);
    lm_head_declare(&model->head, parameters, config, &model->embedding);
    lm_parameters_end_unit(parameters);
}

void lm_model_free(lm_model *model) {
    lm_parameters_free(&model->parameters);
    lm_linear_layers_free(&model->linears);
    lm_accumulator_free(&model->accumulator);
    lm_device_batch_free(&model->pass.batch);
    free(model->blocks);
    *model = (lm_model){0};
}

/* The memory. */

void lm_model_plan_weights(lm_model *model, lm_plan *plan, lm_dtype weight_dtype, bool trains) {
    for (lm_unit *unit = model->parameters.units; unit < model->parameters.units + model->parameters.unit_count;
         unit++) {
        lm_plan_add(plan, &unit->weights, LM_MEMORY_WEIGHTS, weight_dtype, 1, unit->elements);
        if (trains) lm_plan_add(plan, &unit->gradients, LM_MEMORY_GRADIENTS, LM_F32, 1, unit->gradient_elements);
    }
    lm_parameters_plan_buffers(&model->parameters, plan);
}

static void plan_block(lm_block *block, const lm_planner *planner, const lm_model_config *config) {
    lm_arena_rewind(planner->arena ? planner->arena : &planner->plan->transient);
    if (config->post_norm) {
        lm_plan_activation(planner, &block->attention_input, LM_KEPT, config->hidden_size);
        lm_plan_activation(planner, &block->mlp_input, LM_COSTLY, config->hidden_size);
        lm_norm_plan(&block->attention_norm, planner, LM_COSTLY, LM_TEMPORARY);
        lm_norm_plan(&block->mlp_norm, planner, LM_COSTLY, LM_TEMPORARY);
    } else {
        lm_norm_plan(&block->attention_norm, planner, LM_KEPT, LM_CHEAP);
        lm_norm_plan(&block->mlp_norm, planner, LM_COSTLY, LM_CHEAP);
    }
    lm_attention_plan(&block->attention, planner);
    lm_mlp_plan(&block->mlp, planner);
    lm_linear_plan_block(&block->linears, planner);
}

/* A vector that has a buffer, such as SLTrain's sparse values, is long, and gets its gradient by other means. */
static int64_t longest_vector(const lm_parameters *parameters) {
    int64_t longest = 0;
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++)
        if (p->is_vector && !p->buffer_kind) longest = lm_max(longest, p->region.cols);
    return longest;
}

void lm_model_plan_activations(lm_model *model, lm_plan *plan, int64_t capacity, int64_t max_length,
                               lm_recompute recompute) {
    const lm_model_config *config = &model->config;
    bool trains = model->parameters.units[0].gradients.cols > 0;
    bool has_dropout = config->dropout > 0 || config->attention_dropout > 0 || config->linear.dropout > 0;
    lm_planner planner = {plan, model->device, model->dtype, capacity, trains, recompute};
    lm_planner of_blocks = planner;
    of_blocks.arena = trains ? NULL : &model->block_arena;
    plan->compute_dtype = model->dtype;
    model->recompute = recompute;

    lm_device_batch_plan(&model->pass.batch, plan, capacity, has_dropout && trains);
    lm_plan_fp32_activation(&planner, &model->pass.cos_sin, LM_KEPT, max_length, config->head_dim);
    for (int64_t layer = 0; layer < config->num_hidden_layers; layer++)
        plan_block(&model->blocks[layer], &of_blocks, config);
    lm_plan_add_arena(plan, &model->block_arena, LM_MEMORY_ACTIVATIONS);
    lm_linear_plan_scratch(&model->blocks[0].linears, &planner);
    lm_norm_plan(&model->final_norm, &planner, LM_KEPT, LM_KEPT);
    lm_head_plan(&model->head, &planner);
    lm_plan_activation(&planner, &model->branch, LM_KEPT, config->hidden_size);
    lm_accumulator_plan(&model->accumulator, plan, model->device, &model->parameters);
    if (!trains) return;
    for (lm_unit *unit = model->parameters.units; unit < model->parameters.units + model->parameters.unit_count;
         unit++) {
        lm_arena_rewind(&model->discard_arena);
        if (unit->discarded_elements > 0)
            lm_arena_add(plan, &model->discard_arena, &unit->discarded, LM_F32, 1, unit->discarded_elements);
    }
    lm_plan_add_arena(plan, &model->discard_arena, LM_MEMORY_ACTIVATIONS);
    lm_plan_activation(&planner, &model->d_stream, LM_KEPT, config->hidden_size);
    lm_plan_fp32_activation(&planner, &model->pass.token_sums, LM_KEPT, 1,
                            LM_MAX_VECTOR_GRADIENTS * longest_vector(&model->parameters));
}

void lm_model_prepare(lm_model *model) {
    const lm_model_config *config = &model->config;
    lm_tensor cos_sin = model->pass.cos_sin;
    float *table = lm_alloc(cos_sin.rows * cos_sin.cols, sizeof *table);
    lm_rope_fill_cos_sin(table, cos_sin.rows, config->head_dim, config->rope_theta, &config->rope_scaling);
    model->device->upload(model->device, cos_sin, table);
    free(table);
    lm_device_batch_prepare(&model->pass.batch);
}

/* One block, forward and backward. A block leaves its last branch for the next norm to add to the residual stream, so a
 * zeroed lm_residual says that the block's input is already in place. In backward, d_stream is the gradient of the
 * stream, and model->branch is scratch for the gradients of a branch's output and of its input. */

/* This gives dropout(x), for which it may use y. */
static lm_tensor branch_dropout(const lm_model *model, const lm_block *block, const char *site, lm_tensor y,
                                lm_tensor x) {
    const lm_pass *pass = &model->pass;
    return lm_apply_dropout(pass, y, x, lm_pass_dropout(pass, model->config.dropout, block->prefix, site));
}

static lm_residual pre_norm_forward(const lm_model *model, const lm_block *block, lm_residual residual,
                                    bool recomputes) {
    const lm_pass *pass = &model->pass;
    lm_tensor branch = lm_in_use(pass, model->branch);

    lm_tensor x = lm_add_and_norm_forward(pass, &block->attention_norm, residual);
    lm_attention_forward(pass, &block->attention, branch, x);
    branch_dropout(model, block, "self_attn", branch, branch);
    residual = (lm_residual){lm_in_use(pass, block->attention_norm.input), branch};

    x = lm_add_and_norm_forward(pass, &block->mlp_norm, residual);
    if (recomputes) {
        lm_mlp_recompute(pass, &block->mlp, branch, x);
    } else {
        lm_mlp_forward(pass, &block->mlp, branch, x);
        branch_dropout(model, block, "mlp", branch, branch);
    }
    return (lm_residual){lm_in_use(pass, block->mlp_norm.input), branch};
}

static void pre_norm_backward(const lm_model *model, const lm_block *block) {
    const lm_pass *pass = &model->pass;
    lm_tensor d_stream = lm_in_use(pass, model->d_stream), d_x = lm_in_use(pass, model->branch);
    if (model->recompute == LM_RECOMPUTE_BLOCKS) pre_norm_forward(model, block, (lm_residual){0}, true);
    if (model->recompute == LM_RECOMPUTE_CHEAP) {
        lm_norm_forward(pass, &block->attention_norm);
        lm_norm_forward(pass, &block->mlp_norm);
        lm_mlp_recompute_cheap(pass, &block->mlp);
    }

    lm_tensor d_branch = branch_dropout(model, block, "mlp", d_x, d_stream);
    lm_mlp_backward(pass, &block->mlp, d_x, d_branch, lm_in_use(pass, block->mlp_norm.output));
    lm_add_and_norm_backward(pass, &block->mlp_norm, d_stream, d_x);

    d_branch = branch_dropout(model, block, "self_attn", d_x, d_stream);
    lm_attention_backward(pass, &block->attention, d_x, d_branch, lm_in_use(pass, block->attention_norm.output));
    lm_add_and_norm_backward(pass, &block->attention_norm, d_stream, d_x);
}

static void add(const lm_pass *pass, lm_tensor sum, lm_tensor a, lm_tensor b) {
    LM_COMPUTE(pass->device, "sum = a + b", sum, a, b);
}

static lm_residual post_norm_forward(const lm_model *model, const lm_block *block, lm_residual residual) {
    const lm_pass *pass = &model->pass;
    lm_tensor x = lm_in_use(pass, block->attention_input), mlp_x = lm_in_use(pass, block->mlp_input);
    if (residual.branch.data) add(pass, x, residual.stream, residual.branch);

    lm_attention_forward(pass, &block->attention, lm_in_use(pass, block->attention_norm.input), x);
    lm_tensor branch = lm_norm_forward(pass, &block->attention_norm);
    branch_dropout(model, block, "self_attn", branch, branch);
    add(pass, mlp_x, x, branch);

    lm_mlp_forward(pass, &block->mlp, lm_in_use(pass, block->mlp_norm.input), mlp_x);
    branch = lm_norm_forward(pass, &block->mlp_norm);
    branch_dropout(model, block, "mlp", branch, branch);
    return (lm_residual){mlp_x, branch};
}

/* Backward does not read the norms' outputs, so their memory takes the gradients of the norms' inputs. */
static void post_norm_backward(const lm_model *model, const lm_block *block) {
    const lm_pass *pass = &model->pass;
    lm_tensor d_stream = lm_in_use(pass, model->d_stream), d_x = lm_in_use(pass, model->branch);
    lm_tensor d_y = lm_in_use(pass, block->mlp_norm.output);
    if (model->recompute == LM_RECOMPUTE_BLOCKS) post_norm_forward(model, block, (lm_residual){0});
    if (model->recompute == LM_RECOMPUTE_CHEAP) lm_mlp_recompute_cheap(pass, &block->mlp);

    lm_norm_backward(pass, &block->mlp_norm, d_y, branch_dropout(model, block, "mlp", d_x, d_stream));
    lm_mlp_backward(pass, &block->mlp, d_x, d_y, lm_in_use(pass, block->mlp_input));
    add(pass, d_stream, d_stream, d_x);

    lm_norm_backward(pass, &block->attention_norm, d_y, branch_dropout(model, block, "self_attn", d_x, d_stream));
    lm_attention_backward(pass, &block->attention, d_x, d_y, lm_in_use(pass, block->attention_input));
    add(pass, d_stream, d_stream, d_x);
}

/* The whole model, forward and backward. */

static void call_hook(const lm_model *model, void (*hook)(void *, int), int unit) {
    if (hook) hook(model->hooks.context, unit);
}

/* These two bracket a unit's work with its hooks and with a range on a profiler's timeline. The first says whether
 * there is work to do. An empty batch has none, but the other ranks still need this one's collectives. */
static bool begin_unit(const lm_model *model, void (*hook)(void *, int), int unit, const char *range, int64_t layer) {
    call_hook(model, hook, unit);
    lm_range_push(model->device, range, layer);
    return model->pass.batch.count > 0;
}

static void end_unit(const lm_model *model, void (*hook)(void *, int), int unit) {
    lm_range_pop(model->device);
    call_hook(model, hook, unit);
}

/* A multiplication is 2 FLOPs. A token meets each weight of the head in three matmuls. A query and a key that it sees
 * meet in two matmuls forward, and in twice as many backward. */
static double training_flops(const lm_model *model, const lm_batch *batch) {
    const lm_model_config *config = &model->config;
    int64_t pairs = 0;
    for (int64_t i = 0; i < batch->sequences; i++) {
        int64_t length = batch->cu_seqlens[i + 1] - batch->cu_seqlens[i];
        pairs += length * (length + 1) / 2;
    }
    double per_pair = (double)(2 * config->num_hidden_layers * config->num_attention_heads * config->head_dim);
    double head = (double)(config->vocab_size * config->hidden_size);
    double total = 3 * (head * (double)batch->count + per_pair * (double)pairs);
    for (int i = 0; i < model->linears.count && batch->count > 0; i++)
        total += lm_linear_multiplications(&model->linears.list[i], (double)batch->count);
    return 2 * total;
}

lm_tensor lm_forward(lm_model *model, const lm_batch *batch, lm_mode mode) {
    const lm_hooks *hooks = &model->hooks;
    const bool post_norm = model->config.post_norm;
    const int layers = (int)model->config.num_hidden_layers;
    lm_pass *pass = &model->pass;
    pass->device = model->device;
    pass->seed = model->seed;
    lm_device_batch_upload(&pass->batch, model->device, batch, mode == LM_TRAIN);
    if (mode == LM_TRAIN) model->accumulator.flops += training_flops(model, batch);

    /* The embedding goes straight to where the first block keeps the residual stream. */
    lm_residual residual = {
        lm_in_use(pass, post_norm ? model->blocks[0].attention_input : model->blocks[0].attention_norm.input)};
    if (begin_unit(model, hooks->before_forward, 0, "forward embedding", -1))
        lm_embedding_forward(pass, &model->embedding, residual.stream);
    end_unit(model, NULL, 0);

    for (int layer = 0; layer < layers; layer++) {
        const lm_block *block = &model->blocks[layer];
        if (begin_unit(model, hooks->before_forward, 1 + layer, "forward layer", layer)) {
            lm_linear_begin_block(pass, &block->linears);
            residual =
                post_norm ? post_norm_forward(model, block, residual) : pre_norm_forward(model, block, residual, false);
        }
        end_unit(model, NULL, 1 + layer);
    }

    lm_tensor hidden = {0};
    if (begin_unit(model, hooks->before_forward, 1 + layers, "forward final norm", -1))
        hidden = lm_add_and_norm_forward(pass, &model->final_norm, residual);
    end_unit(model, NULL, 1 + layers);
    return hidden;
}

void lm_backward(lm_model *model, float loss_scale, bool accumulates) {
    const lm_hooks *hooks = &model->hooks;
    const int layers = (int)model->config.num_hidden_layers;
    lm_pass *pass = &model->pass;
    lm_tensor d_stream = lm_in_use(pass, model->d_stream), d_hidden = lm_in_use(pass, model->branch);
    assert(loss_scale > 0);
    pass->accumulates = accumulates;

    if (begin_unit(model, hooks->before_backward, 1 + layers, "head, loss and their backward", -1)) {
        lm_tensor hidden = lm_in_use(pass, model->final_norm.output);
        lm_accumulator_add_losses(&model->accumulator,
                                  lm_head_losses_backward(pass, &model->head, d_hidden, hidden, loss_scale));
        lm_norm_backward(pass, &model->final_norm, d_stream, d_hidden);
    }
    end_unit(model, hooks->after_backward, 1 + layers);

    for (int layer = layers - 1; layer >= 0 && 1 + layer >= model->lowest_backward_unit; layer--) {
        const lm_block *block = &model->blocks[layer];
        if (begin_unit(model, hooks->before_backward, 1 + layer, "backward layer", layer)) {
            lm_linear_begin_block(pass, &block->linears);
            (model->config.post_norm ? post_norm_backward : pre_norm_backward)(model, block);
            lm_linear_end_block_backward(pass, &block->linears);
        }
        end_unit(model, hooks->after_backward, 1 + layer);
    }

    if (model->lowest_backward_unit > 0) return;
    if (begin_unit(model, hooks->before_backward, 0, "backward embedding", -1))
        lm_embedding_backward(pass, &model->embedding, d_stream);
    end_unit(model, hooks->after_backward, 0);
}

/* The embedding's backward pass adds to its gradient, which must therefore start as zeros. With weight tying it need
 * not, since the head's backward pass comes first and overwrites that gradient. */
bool lm_backward_needs_zeros(const lm_model *model, int unit) {
    if (model->pass.accumulates) return false;
    return model->pass.batch.count == 0 || (unit == 0 && !model->config.tie_word_embeddings);
}

void lm_model_score(lm_model *model, const lm_batch *batch) {
    lm_tensor hidden = lm_forward(model, batch, LM_EVAL);
    if (hidden.data) lm_accumulator_add_losses(&model->accumulator, lm_head_losses(&model->pass, &model->head, hidden));
}

void lm_model_predict(lm_model *model, float *logits, const lm_batch *batch, lm_kv_cache *cache) {
    model->pass.kv_cache = cache;
    lm_tensor hidden = lm_forward(model, batch, LM_EVAL);
    model->pass.kv_cache = NULL;
    if (!hidden.data) return;
    if (cache) cache->length += batch->count;
    lm_tensor last = lm_rows(model->head.logits, 0, 1);
    lm_head_logits(&model->pass, &model->head, last, lm_rows(hidden, hidden.rows - 1, 1));
    model->device->download(model->device, logits, lm_cols(last, 0, model->config.vocab_size));
    lm_widen_in_place(logits, last.dtype, model->config.vocab_size);
}
