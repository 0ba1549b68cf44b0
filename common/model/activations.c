/* The memory of a pass. */
#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/pass.h"

enum { LEAST_CHUNK_ROWS = 256 };

typedef struct {
    lm_plan *plan;
    lm_dtype dtype;
    int64_t capacity;
} planner;

static void add_rows(planner p, lm_tensor *tensor, int64_t width) {
    lm_plan_add(p.plan, tensor, LM_MEMORY_ACTIVATIONS, p.dtype, p.capacity, width);
}

static void add_list(planner p, lm_tensor *tensor, lm_dtype dtype, int64_t length) {
    lm_plan_add(p.plan, tensor, LM_MEMORY_ACTIVATIONS, dtype, 1, length);
}

static void add_norm(planner p, lm_norm_activations *norm, int64_t hidden) {
    add_rows(p, &norm->stream, hidden);
    add_rows(p, &norm->normed, hidden);
    add_list(p, &norm->inv_rms, LM_F32, p.capacity);
}

void lm_pass_plan(lm_pass *pass, lm_plan *plan, lm_model *model, int64_t capacity, int64_t max_length) {
    const lm_model_config *config = &model->config;
    const lm_projection_group *groups = model->parameters.blocks[0].groups;
    int64_t hidden = config->hidden_size, qkv = groups[LM_GROUP_QKV].outputs, attended = groups[LM_GROUP_OUTPUT].inputs;
    int64_t gated = groups[LM_GROUP_DOWN].inputs, classes = model->parameters.head.region.rows;
    int64_t kept_blocks = model->gradients ? config->num_hidden_layers : 1;
    planner p = {plan, model->dtype, capacity}, fp32 = {plan, LM_F32, capacity};
    *pass = (lm_pass){.model = model, .blocks = lm_alloc(kept_blocks, sizeof *pass->blocks)};

    add_list(p, &pass->tokens, LM_I32, capacity);
    add_list(p, &pass->targets, LM_I32, capacity);
    add_list(p, &pass->positions, LM_I32, capacity);
    add_list(p, &pass->starts, LM_I32, capacity + 1);
    add_rows((planner){plan, LM_F32, max_length}, &pass->angles, config->head_dim);
    for (lm_block_activations *block = pass->blocks; block < pass->blocks + kept_blocks; block++) {
        add_norm(p, &block->attention_norm, hidden);
        add_rows(p, &block->qkv, qkv);
        add_rows(p, &block->attended, attended);
        add_rows(fp32, &block->log_sum_exp, config->num_attention_heads);
        add_norm(p, &block->mlp_norm, hidden);
        add_rows(p, &block->gate_up, 2 * gated);
        add_rows(p, &block->gated, gated);
        for (int group = 0; group < LM_GROUPS && lm_factors_meet_rows(&config->layers); group++)
            add_rows(p, &block->inner[group], groups[group].inner);
    }
    lm_projection_scratch_plan(&pass->projection_scratch, plan, model, capacity);
    add_norm(p, &pass->final_norm, hidden);
    add_rows(p, &pass->branch, hidden);
    int64_t chunk_rows = lm_min(capacity, lm_max(LEAST_CHUNK_ROWS, model->device->chunk_elements / classes));
    add_rows((planner){plan, model->dtype, chunk_rows}, &pass->logits, classes);
    add_list(p, &pass->losses, LM_F32, capacity);
    add_list(p, &pass->sums, LM_F64, LM_PASS_SUMS);
    if (!model->gradients) return;

    if (config->dropout > 0 || config->attention_dropout > 0 || config->layers.dropout > 0)
        add_list(p, &pass->places, LM_I64, capacity);
    add_rows(p, &pass->d_stream, hidden);
    add_rows(p, &pass->d_qkv, qkv);
    add_rows(p, &pass->d_attended, attended);
    add_rows(p, &pass->d_gate_up, 2 * gated);
    add_rows(p, &pass->d_gated, gated);
    add_rows(fp32, &pass->attention_scratch, config->num_attention_heads);
}

/* angle = position * theta^(-2i / head_dim), rounded to fp32 at each step as transformers does: at long positions that
 * rounding is larger than all of the model's other rounding. */
void lm_pass_prepare(lm_pass *pass) {
    int64_t head_dim = pass->angles.cols, half = head_dim / 2;
    float *table = lm_alloc(pass->angles.rows * head_dim, sizeof *table);
    for (int64_t i = 0; i < half; i++) {
        float frequency = 1 / powf((float)pass->model->config.rope_theta, (float)(2 * i) / (float)head_dim);
        for (int64_t position = 0; position < pass->angles.rows; position++) {
            float angle = (float)position * frequency;
            table[position * head_dim + i] = cosf(angle);
            table[position * head_dim + half + i] = sinf(angle);
        }
    }
    pass->model->device->upload(pass->model->device, pass->angles, table);
    free(table);
}

void lm_pass_free(lm_pass *pass) {
    free(pass->blocks);
    *pass = (lm_pass){0};
}
