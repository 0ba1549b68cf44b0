/* SLTrain (Han et al., 2024): y = (scale B A + S) x, where S is sparse on indices that are drawn once.
 *
 * Each pass forms W = scale B A + S in scratch memory, and backward then puts W's gradient G there. A GPU forms all
 * matrices of a small block together, which takes a third of the launches. Otherwise the groups are formed one at a
 * time, in the same memory. */
#include <inttypes.h>
#include <math.h>

#include "common/model/core/sparse_mask.h"
#include "common/model/linear/lora.h"

#define SPARSE_VALUES LM_PART_OWN
static const char VALUES_NAME[] = "sparse_value";

typedef struct {
    double sp_ratio;
    int sp_type;
    bool random_subspace;
} sltrain_options;

static const char *const sp_types[] = {"random", NULL};

static const lm_option options[] = {
    {LM_FORM_OPTION(sltrain_options, sp_ratio, LM_OPT_REAL, "0.01", "the density of the sparse matrix S in W = BA + S"),
     .max = 1},
    {LM_FORM_OPTION(sltrain_options, sp_type, LM_OPT_CHOICE, "random", "how the positions of S's entries are chosen"),
     .choices = sp_types},
    {LM_FORM_OPTION(sltrain_options, random_subspace, LM_OPT_SWITCH, NULL,
                    "freeze the factor A at its random initial value")},
    {NULL},
};

static const sltrain_options *options_of(const lm_linear_config *config) {
    return lm_options_of(config);
}

static int64_t sparse_count(const lm_linear_config *config, int64_t outputs, int64_t inputs) {
    return (int64_t)((double)(outputs * inputs) * options_of(config)->sp_ratio);
}

static lm_status check(const lm_linear_config *config, int64_t outputs, int64_t inputs, lm_error *err) {
    if (outputs * inputs > INT32_MAX)
        return lm_refuse(err,
                         "sp_ratio: a sparse matrix has at most %d entries, and a linear layer of this model has "
                         "%" PRId64 "; use other layers",
                         INT32_MAX, outputs * inputs);
    if (sparse_count(config, outputs, inputs) > 0) return LM_OK;
    return lm_refuse(err, "sp_ratio: %g leaves a layer of %" PRId64 " x %" PRId64 " with no sparse entry; raise it",
                     options_of(config)->sp_ratio, outputs, inputs);
}

/* This takes the middle of the ratios that give every layer its count of sparse values. */
static lm_status infer_options(void *values, const lm_linear_layers *dense, const lm_weight_files *weights,
                               lm_error *err) {
    double low = 0, high = 1;
    for (const lm_linear *layer = dense->list; layer < dense->list + dense->count; layer++) {
        double count = (double)lm_weight_files_first_dim(weights, lm_linear_tensor_name(layer, VALUES_NAME).text);
        double size = (double)(layer->outputs * layer->inputs);
        low = fmax(low, count / size);
        high = fmin(high, (count + 1) / size);
        if (low >= high)
            return lm_refuse(err,
                             "%s has %.0f sparse values of %.0f; give every layer floor(sp_ratio x its size), with one "
                             "ratio below 1",
                             layer->name, count, size);
    }
    ((sltrain_options *)values)->sp_ratio = (low + high) / 2;
    return LM_OK;
}

static void draw_indices(int32_t *indices, const lm_parameter *values, uint64_t key) {
    lm_sparse_mask_of_count(indices, values->region.cols, values->linear->outputs * values->linear->inputs, key);
}

static lm_status check_indices(const int64_t *indices, const lm_parameter *values, lm_error *err) {
    int64_t size = values->linear->outputs * values->linear->inputs;
    for (int64_t i = 0; i < values->region.cols; i++)
        if (indices[i] <= (i > 0 ? indices[i - 1] : -1) || indices[i] >= size)
            return lm_refuse(
                err, "entry %" PRId64 " is %" PRId64 "; save distinct indices from 0 to %" PRId64 ", in rising order",
                i, indices[i], size - 1);
    return LM_OK;
}

/* The indices count the entries of the matrix in row-major order, without its padding. */
static const lm_buffer_kind sparse_indices = {"sparse_index", draw_indices, check_indices};

static void declare(lm_part parts[LM_PARTS], lm_linear *layer) {
    lm_lora_declare_factors(parts, layer, lm_init_kaiming(layer->inputs), lm_init_constant(0));
    parts[LM_PART_A].training = options_of(layer->config)->random_subspace ? LM_FROZEN : LM_TRAINED;
    parts[LM_PART_B].is_not_target = true;
    parts[SPARSE_VALUES] =
        (lm_part){VALUES_NAME, lm_init_kaiming(layer->inputs),
                  .cols = sparse_count(layer->config, layer->outputs, layer->inputs), .buffer = &sparse_indices};
}

typedef struct {
    lm_lora_scratch scale;
    /* These hold a group's W or G, in fp32 and in a 16-bit compute type. */
    lm_tensor formed[LM_MAX_BLOCK_GROUPS], formed_16_bit[LM_MAX_BLOCK_GROUPS];
    lm_tensor fp32_values[LM_MAX_BLOCK_LAYERS]; /* These are absent if the compute type is fp32. */
    lm_arena arena;
    bool forms_whole_blocks;
} sltrain_scratch;

/* A block is small if its matrices take at most a quarter of the device's batch_bytes. */
static bool is_small(const lm_linear_block *block, const lm_planner *planner) {
    int64_t element_bytes = lm_dtype_bytes(LM_F32) + (planner->dtype == LM_F32 ? 0 : lm_dtype_bytes(planner->dtype));
    int64_t elements = 0;
    for (int i = 0; i < block->group_count; i++)
        elements += block->groups[i].outputs * block->groups[i].inputs;
    return elements * element_bytes <= planner->device->batch_bytes / 4;
}

static void plan(const lm_linear_block *block, const lm_planner *planner) {
    sltrain_scratch *s = block->all->scratch;
    s->forms_whole_blocks = is_small(block, planner);
    for (int i = 0; i < block->group_count; i++) {
        const lm_linear_group *group = &block->groups[i];
        if (!s->forms_whole_blocks) lm_arena_rewind(&s->arena);
        lm_arena_add(planner->plan, &s->arena, &s->formed[i], LM_F32, group->outputs, group->inputs);
        if (planner->dtype == LM_F32) continue;
        lm_arena_add(planner->plan, &s->arena, &s->formed_16_bit[i], planner->dtype, group->outputs, group->inputs);
    }
    lm_plan_add_arena(planner->plan, &s->arena, LM_MEMORY_ACTIVATIONS);
    for (const lm_linear *layer = block->first; layer < block->end && planner->dtype != LM_F32; layer++) {
        const lm_linear *like = lm_like_in_any_block(block, layer);
        if (like)
            lm_plan_fp32_activation(planner, &s->fp32_values[layer - block->first], LM_KEPT, 1,
                                    like->parts[SPARSE_VALUES]->region.cols);
    }
    lm_lora_scale_plan(block, planner);
}

static lm_tensor rows_of_subgroup(const lm_tensor *of_groups, const lm_linear_group *sub) {
    return lm_rows(of_groups[sub->whole - sub->block->groups], sub->first->first_output, sub->outputs);
}

static lm_tensor formed_in_fp32(const lm_linear_group *group) {
    const sltrain_scratch *s = group->block->all->scratch;
    return rows_of_subgroup(s->formed, group);
}

static lm_tensor formed_in_compute_type(const lm_linear_group *group) {
    const sltrain_scratch *s = group->block->all->scratch;
    return rows_of_subgroup(s->formed_16_bit[0].data ? s->formed_16_bit : s->formed, group);
}

static lm_tensor rows_of(lm_tensor formed, const lm_linear *layer) {
    return lm_rows(formed, layer->output_cols.first, layer->output_cols.count);
}

static lm_sparse_job sparse_job(const lm_linear_group *group, const lm_linear *layer, lm_tensor values, float factor) {
    lm_tensor unpadded =
        lm_rows(lm_cols(formed_in_fp32(group), 0, layer->inputs), layer->output_cols.first, layer->outputs);
    return (lm_sparse_job){values, unpadded, layer->parts[SPARSE_VALUES]->buffer, factor};
}

static void round_to_compute_type(lm_device *device, const lm_linear_group *first, const lm_linear_group *end) {
    lm_formula_list formulas = {.device = device};
    for (const lm_linear_group *group = first; group < end; group++) {
        lm_tensor rounded = formed_in_compute_type(group), formed = formed_in_fp32(group);
        if (rounded.dtype != LM_F32 && lm_has_form(group->block, group->first))
            LM_LIST_FORMULA(&formulas, "rounded = formed", rounded, formed);
    }
    lm_formula_list_run(&formulas);
}

static void form_weights(lm_device *device, const lm_linear_group *first, const lm_linear_group *end) {
    const lm_linear_block *block = first->block;
    const sltrain_scratch *s = block->all->scratch;
    lm_matmul_list matmuls = {.device = device};
    lm_sparse_job sparse[LM_MAX_BLOCK_LAYERS];
    int count = 0;
    for (const lm_linear_group *group = first; group < end; group++)
        for (const lm_linear *layer = group->first; layer < group->end && lm_has_form(group->block, layer); layer++) {
            lm_scaled_b b = lm_lora_scaled_b(block, layer);
            lm_tensor values = s->fp32_values[layer - block->first];
            lm_list_matmul(&matmuls, rows_of(formed_in_fp32(group), layer), b.matrix,
                           lm_padded_weight(layer->parts[LM_PART_A]), (lm_product){.alpha = b.factor});
            sparse[count++] = sparse_job(group, layer, values.data ? values : lm_part_weight(layer, SPARSE_VALUES), 1);
        }
    lm_matmul_list_run(&matmuls);
    device->scatter_add(device, sparse, count);
    round_to_compute_type(device, first, end);
}

/* The gradient of S is G at the indices, that of scale B is G A^T, and that of A is scale B^T G. */
static void parts_backward(const lm_pass *pass, const lm_linear_group *first, const lm_linear_group *end) {
    lm_matmul_list matmuls = {.device = pass->device};
    lm_sparse_job sparse[LM_MAX_BLOCK_LAYERS];
    int count = 0;
    round_to_compute_type(pass->device, first, end);
    for (const lm_linear_group *group = first; group < end; group++)
        for (const lm_linear *layer = group->first; layer < group->end && lm_has_form(group->block, layer); layer++) {
            const lm_parameter *a = layer->parts[LM_PART_A];
            lm_tensor g = rows_of(formed_in_compute_type(group), layer);
            lm_scaled_b b = lm_lora_scaled_b(group->block, layer);
            sparse[count++] = sparse_job(group, layer, lm_part_gradient(layer, SPARSE_VALUES), lm_gradient_beta(pass));
            lm_lora_scaled_b_backward(
                &matmuls, group->block, layer, pass,
                (lm_matmul_job){.a = g, .b = lm_padded_weight(a), .product = {.transpose_b = true}});
            if (a->requires_grad)
                lm_list_matmul(&matmuls, lm_padded_gradient(a), b.matrix, g,
                               (lm_product){.transpose_a = true, .alpha = b.factor, .beta = lm_gradient_beta(pass)});
        }
    pass->device->gather(pass->device, sparse, count);
    lm_matmul_list_run(&matmuls);
}

static void begin_block(const lm_linear_block *block, const lm_pass *pass) {
    const sltrain_scratch *s = block->all->scratch;
    lm_formula_list formulas = {.device = pass->device};
    lm_lora_scale_prepare(&formulas, block);
    for (const lm_linear *layer = block->first; layer < block->end; layer++) {
        if (!lm_has_form(block, layer)) continue;
        lm_tensor widened = s->fp32_values[layer - block->first], values = lm_part_weight(layer, SPARSE_VALUES);
        if (widened.data) LM_LIST_FORMULA(&formulas, "widened = values", widened, values);
    }
    lm_formula_list_run(&formulas);
    if (s->forms_whole_blocks) form_weights(pass->device, block->subgroups, block->subgroups + block->subgroup_count);
}

static void forward(lm_tensor y, const lm_linear_call *call) {
    const sltrain_scratch *s = call->scratch;
    const lm_linear_group *group = call->group;
    if (!s->forms_whole_blocks) form_weights(call->device, group, group + 1);
    call->device->matmul(call->device, y, call->x, formed_in_compute_type(group),
                         (lm_product){.transpose_b = true, .alpha = 1});
}

static void backward(lm_tensor d_x, lm_tensor d_y, const lm_linear_call *call) {
    const sltrain_scratch *s = call->scratch;
    const lm_linear_group *group = call->group;
    lm_device *device = call->device;
    if (!s->forms_whole_blocks) form_weights(device, group, group + 1);
    device->matmul(device, d_x, d_y, formed_in_compute_type(group), (lm_product){.alpha = 1, .beta = call->d_x_beta});
    device->matmul(device, formed_in_fp32(group), d_y, call->x, (lm_product){.transpose_a = true, .alpha = 1});
    if (!s->forms_whole_blocks) parts_backward(call->pass, group, group + 1);
}

static void end_block_backward(const lm_linear_block *block, const lm_pass *pass) {
    const sltrain_scratch *s = block->all->scratch;
    if (s->forms_whole_blocks) parts_backward(pass, block->subgroups, block->subgroups + block->subgroup_count);
    lm_lora_scale_backward(block, pass);
}

static void merge(float *dense, const lm_stored_linear *stored) {
    lm_lora_merge(dense, stored);
    for (int64_t i = 0; i < stored->layer->parts[SPARSE_VALUES]->region.cols; i++)
        dense[stored->buffers[SPARSE_VALUES][i]] += stored->parts[SPARSE_VALUES][i];
}

/* W is in three matmuls with the tokens. Forming it, and each factor's gradient, is one more for each micro-batch. */
static double multiplications(const lm_linear *layer, double tokens) {
    return (double)(layer->outputs * layer->inputs) *
           (3 * tokens + (double)(layer->rank * (2 + layer->parts[LM_PART_A]->requires_grad)));
}

const lm_linear_form lm_form_sltrain = {
    .name = "sltrain",
    .peft_models = {{"sltrain", "y = (scale B A + S) x, with S sparse", LM_RESTARTS},
                    {"restart_sltrain", "sltrain, factored anew every --restart_every steps", LM_RESTARTS}},
    .has_rank = true,
    .has_scale = true,
    .options = options,
    .training_options = "sp_type random_subspace",
    .size_options = "sp_ratio",
    .check = check,
    .declare = declare,
    .group_forward = forward,
    .group_backward = backward,
    .merge = merge,
    .scratch_bytes = sizeof(sltrain_scratch),
    .plan = plan,
    .begin_block = begin_block,
    .end_block_backward = end_block_backward,
    .multiplications = multiplications,
    .settings_file = "splora_config.json",
    .infer_options = infer_options};
