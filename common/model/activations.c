/* The memory of a pass. */
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/totals.h"

enum { LEAST_CHUNK_ROWS = 256 };

typedef struct {
    lm_plan *plan;
    lm_dtype dtype;
    int64_t capacity;
    bool transient;
} planner;

static void add(planner p, lm_tensor *tensor, lm_dtype dtype, int64_t rows, int64_t cols) {
    (p.transient ? lm_plan_add_transient : lm_plan_add)(p.plan, tensor, LM_MEMORY_ACTIVATIONS, dtype, rows, cols);
}

static void add_rows(planner p, lm_tensor *tensor, int64_t width) {
    add(p, tensor, p.dtype, p.capacity, width);
}

static void add_list(planner p, lm_tensor *tensor, lm_dtype dtype) {
    add(p, tensor, dtype, 1, p.capacity);
}

static planner transient_if(planner p, bool transient) {
    p.transient = transient;
    return p;
}

static void add_norm(planner for_input, planner for_results, lm_norm_activations *norm, int64_t hidden) {
    add_rows(for_input, &norm->stream, hidden);
    add_rows(for_results, &norm->normed, hidden);
    add_list(for_results, &norm->inv_rms, LM_F32);
}

/* What is computed again lies in the same place for every block. */
static void add_block(planner kept, const lm_pass *pass, lm_block_activations *block) {
    const lm_model_config *config = &pass->model->config;
    const lm_projection_group *groups = pass->model->parameters.blocks[0].groups;
    planner cheap = transient_if(kept, pass->recomputing != LM_RECOMPUTE_NOTHING);
    planner costly = transient_if(kept, pass->recomputing == LM_RECOMPUTE_BLOCKS);
    lm_arena_rewind(&kept.plan->transient);
    add_norm(kept, cheap, &block->attention_norm, config->hidden_size);
    add_rows(costly, &block->qkv, groups[LM_GROUP_QKV].outputs);
    add_rows(costly, &block->attended, groups[LM_GROUP_OUTPUT].inputs);
    add(costly, &block->log_sum_exp, LM_F32, kept.capacity, config->num_attention_heads);
    add_norm(costly, cheap, &block->mlp_norm, config->hidden_size);
    add_rows(costly, &block->gate_up, groups[LM_GROUP_GATE_UP].outputs);
    add_rows(cheap, &block->gated, groups[LM_GROUP_DOWN].inputs);
    for (int group = 0; group < LM_GROUPS && lm_factors_meet_rows(&config->linear); group++)
        add_rows(costly, &block->inner[group], groups[group].inner);
}

/* Beside the last block's transient activations. */
static void add_backward(planner kept, lm_pass *pass) {
    const lm_model_config *config = &pass->model->config;
    const lm_block_activations *block = pass->blocks;
    planner transient = transient_if(kept, true);
    add_rows(kept, &pass->d_stream, config->hidden_size);
    add_rows(transient, &pass->d_qkv, block->qkv.cols);
    add_rows(transient, &pass->d_attended, block->attended.cols);
    add_rows(transient, &pass->d_gate_up, block->gate_up.cols);
    add_rows(transient, &pass->d_gated, block->gated.cols);
    add(transient, &pass->attention_scratch, LM_F32, kept.capacity, config->num_attention_heads);
}

void lm_pass_plan(lm_pass *pass, lm_plan *plan, lm_model *model, int64_t capacity, int64_t max_length,
                  lm_recomputing recomputing) {
    const lm_model_config *config = &model->config;
    int64_t classes = model->parameters.head.region.rows, sums = LM_FIRST_SUM_OF_SQUARES + model->parameters.count;
    int64_t kept_blocks = model->gradients ? config->num_hidden_layers : 1;
    planner kept = {plan, model->dtype, capacity, false};
    *pass = (lm_pass){.model = model,
                      .recomputing = recomputing,
                      .blocks = lm_alloc(kept_blocks, sizeof *pass->blocks),
                      .host_sums = lm_alloc(sums + 1, sizeof *pass->host_sums),
                      .sum_jobs = lm_alloc(model->parameters.count, sizeof *pass->sum_jobs)};

    bool drops = config->dropout > 0 || config->attention_dropout > 0 || config->linear.dropout > 0;
    lm_device_batch_plan(&pass->batch, plan, capacity, drops && model->gradients);
    add(kept, &pass->cos_sin, LM_F32, max_length, config->head_dim);
    for (lm_block_activations *block = pass->blocks; block < pass->blocks + kept_blocks; block++)
        add_block(kept, pass, block);
    if (model->gradients) add_backward(kept, pass);
    lm_projection_scratch_plan(&pass->projection_scratch, plan, model, capacity);
    add_norm(kept, kept, &pass->final_norm, config->hidden_size);
    add_rows(kept, &pass->branch, config->hidden_size);
    add_list(kept, &pass->losses, LM_F32);
    add(kept, &pass->sums, LM_F64, 1, sums);

    int64_t chunk_rows = lm_min(capacity, lm_max(LEAST_CHUNK_ROWS, model->device->chunk_elements / classes));
    lm_arena_rewind(&plan->transient);
    add(transient_if(kept, true), &pass->logits, model->dtype, chunk_rows, classes);
}

void lm_pass_prepare(lm_pass *pass) {
    const lm_model_config *config = &pass->model->config;
    float *table = lm_alloc(pass->cos_sin.rows * config->head_dim, sizeof *table);
    lm_rope_fill_cos_sin(table, pass->cos_sin.rows, config->head_dim, config->rope_theta, &config->rope_scaling);
    pass->model->device->upload(pass->model->device, pass->cos_sin, table);
    free(table);
    lm_device_batch_prepare(&pass->batch);
}

void lm_pass_free(lm_pass *pass) {
    free(pass->blocks);
    free(pass->host_sums);
    free(pass->sum_jobs);
    lm_device_batch_free(&pass->batch);
    *pass = (lm_pass){0};
}
