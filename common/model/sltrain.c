/* SLTrain's layers (Han et al., 2024). W = scale B A + S is formed for each pass, and then its gradient G takes its
 * memory. A GPU forms a small block's seven matrices together, which takes a third of the launches. Otherwise the
 * groups are formed one at a time, in the same memory. */
#include "common/model/projection_forms.h"

/* A block is small if its matrices take at most this part of the device's batch_bytes. */
enum { SMALL_BLOCK_DIVISOR = 4 };

static bool forms_whole_blocks(const lm_model *model) {
    const lm_projection_group *groups = model->parameters.blocks[0].groups;
    int64_t element_bytes = lm_dtype_bytes(LM_F32) + (model->dtype == LM_F32 ? 0 : lm_dtype_bytes(model->dtype));
    int64_t elements = 0;
    for (const lm_projection_group *group = groups; group < groups + LM_GROUPS; group++)
        elements += group->outputs * group->inputs;
    return elements * element_bytes <= model->device->batch_bytes / SMALL_BLOCK_DIVISOR;
}

void lm_sltrain_plan(lm_projection_scratch *scratch, lm_plan *plan, const lm_model *model) {
    const lm_block_places *block = model->parameters.blocks;
    lm_arena *room = &scratch->formed_memory;
    scratch->forms_whole_blocks = forms_whole_blocks(model);
    for (int i = 0; i < LM_GROUPS; i++) {
        const lm_projection_group *group = &block->groups[i];
        if (!scratch->forms_whole_blocks) lm_arena_rewind(room);
        lm_arena_add(plan, room, &scratch->formed[i], LM_F32, group->outputs, group->inputs);
        if (model->dtype == LM_F32) continue;
        lm_arena_add(plan, room, &scratch->formed_16_bit[i], model->dtype, group->outputs, group->inputs);
        for (const lm_linear *p = group->first; p < group->end; p++)
            lm_arena_add(plan, room, &scratch->sparse_values[lm_index_in_block(block, p)], LM_F32, 1,
                         p->parts[LM_PART_SPARSE_VALUES]->slice.region.cols);
    }
    lm_plan_add_arena(plan, room, LM_MEMORY_ACTIVATIONS);
}

/* These are the groups that are formed together with the call's. */
typedef struct {
    int first, last;
} group_range;

static group_range range_of(const lm_projection_call *call) {
    if (call->scratch->forms_whole_blocks) return (group_range){0, LM_GROUPS - 1};
    return (group_range){(int)call->group, (int)call->group};
}

static lm_tensor rows_of(lm_tensor formed, const lm_linear *p) {
    return lm_rows(formed, p->first_output, p->b.region.rows);
}

/* The support counts entries of the matrix without its padding. */
static lm_sparse_job sparse_job(const lm_projection_call *call, int group, const lm_linear *p, lm_tensor values,
                                float factor) {
    lm_tensor unpadded = lm_cols(lm_rows(call->scratch->formed[group], p->first_output, p->outputs), 0, p->inputs);
    return (lm_sparse_job){values, unpadded, call->model->supports[p->index], factor};
}

static lm_tensor in_compute_type(const lm_projection_call *call, int group) {
    return (call->model->dtype == LM_F32 ? call->scratch->formed : call->scratch->formed_16_bit)[group];
}

static void round_to_compute_type(const lm_projection_call *call, group_range range) {
    lm_formula_list formulas = {.device = call->model->device};
    for (int i = range.first; i <= range.last && call->model->dtype != LM_F32; i++) {
        lm_tensor rounded = in_compute_type(call, i), formed = call->scratch->formed[i];
        LM_LIST_FORMULA(&formulas, "rounded = formed", rounded, formed);
    }
    lm_formula_list_run(&formulas);
}

static lm_tensor sparse_values_in_fp32(lm_formula_list *formulas, const lm_projection_call *call, const lm_linear *p) {
    lm_tensor values = lm_weight(call->model, p->parts[LM_PART_SPARSE_VALUES]->slice);
    if (values.dtype == LM_F32) return values;
    lm_tensor widened = call->scratch->sparse_values[lm_index_in_block(call->block, p)];
    LM_LIST_FORMULA(formulas, "widened = values", widened, values);
    return widened;
}

static void form_weights(const lm_projection_call *call, group_range range, bool starts_block) {
    const lm_model *model = call->model;
    lm_formula_list formulas = {.device = model->device};
    lm_matmul_list matmuls = {.count = 0};
    lm_sparse_job sparse[LM_BLOCK_PROJECTIONS];
    int count = 0;
    if (starts_block) lm_factor_scale_prepare(&formulas, call);
    for (int i = range.first; i <= range.last; i++)
        for (const lm_linear *p = call->block->groups[i].first; p < call->block->groups[i].end; p++) {
            lm_scaled_b b = lm_scaled_b_of(call, p);
            lm_list_matmul(&matmuls, rows_of(call->scratch->formed[i], p), b.matrix, lm_weight(model, p->a),
                           (lm_product){.alpha = b.factor});
            sparse[count++] = sparse_job(call, i, p, sparse_values_in_fp32(&formulas, call, p), 1);
        }
    lm_formula_list_run(&formulas);
    lm_run_matmuls(&matmuls, model);
    model->device->scatter_add(model->device, sparse, count);
    round_to_compute_type(call, range);
}

/* The gradient of S is G on the support, that of scale * B is G A^T, and that of A is scale B^T G. */
static void parts_backward(const lm_projection_call *call, group_range range) {
    const lm_model *model = call->model;
    lm_matmul_list matmuls = {.count = 0};
    lm_sparse_job sparse[LM_BLOCK_PROJECTIONS];
    int count = 0;
    round_to_compute_type(call, range);
    for (int i = range.first; i <= range.last; i++)
        for (const lm_linear *p = call->block->groups[i].first; p < call->block->groups[i].end; p++) {
            lm_tensor g = rows_of(in_compute_type(call, i), p);
            lm_scaled_b b = lm_scaled_b_of(call, p);
            sparse[count++] =
                sparse_job(call, i, p, lm_gradient(model, p->parts[LM_PART_SPARSE_VALUES]->slice), call->adds);
            lm_scaled_b_backward(&matmuls, call, p, g, lm_weight(model, p->a), (lm_product){.transpose_b = true});
            if (lm_part_needs_gradient(model, p, LM_PART_A))
                lm_list_matmul(&matmuls, lm_gradient(model, p->a), b.matrix, g,
                               (lm_product){.transpose_a = true, .alpha = b.factor, .beta = call->adds});
        }
    model->device->gather(model->device, sparse, count);
    lm_run_matmuls(&matmuls, model);
}

void lm_sltrain_forward(lm_tensor y, const lm_projection_call *call) {
    lm_device *device = call->model->device;
    group_range range = range_of(call);
    int group = (int)call->group;
    if (group == range.first) form_weights(call, range, group == 0);
    device->matmul(device, y, call->x, in_compute_type(call, group), (lm_product){.transpose_b = true, .alpha = 1});
}

void lm_sltrain_backward(lm_tensor d_x, lm_tensor d_y, const lm_projection_call *call) {
    lm_device *device = call->model->device;
    group_range range = range_of(call);
    int group = (int)call->group;
    if (group == range.last) form_weights(call, range, group == LM_GROUPS - 1);
    device->matmul(device, d_x, d_y, in_compute_type(call, group), (lm_product){.alpha = 1});
    device->matmul(device, call->scratch->formed[group], d_y, call->x, (lm_product){.transpose_a = true, .alpha = 1});
    if (group == range.first) parts_backward(call, range);
    if (group == 0) lm_factor_scale_backward(call);
}
