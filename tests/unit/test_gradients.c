/* The backward pass against finite differences of the forward pass: for every value of a dense model, and for a sample
 * of every tensor's values in each registered form of linear layer, in each kind of block and under dropout.
 * Given a config.json, the program checks that model alone, shrunk to a tiny size. */
#include "tests/support/testing.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/loading/init.h"
#include "kernels/cpu/cpu.h"
#include "kernels/random.h"

static const lm_comm ALONE = {.world_size = 1, .local_world_size = 1, .cores = 1};

static int32_t tokens[] = {3, 1, 4, 1, 5, 9, 2, 6, 5, 10}, targets[] = {1, 4, 1, 5, 0, 7, 6, 5, 10, 8};
static int32_t positions[] = {0, 1, 2, 3, 4, 0, 0, 1, 2, 3}, starts[] = {0, 5, 6, 10};
static int64_t places[] = {0, 1, 2, 3, 4, 10, 5000000000, 5000000001, 5000000002, 5000000003};
static const lm_batch BATCH = {10, 3, tokens, targets, positions, starts, places};

typedef struct {
    bool reference, tied, scores_only, refreshes, biases, post_norm, skips_rope;
    const char *form;         /* NULL is dense. */
    const lm_option *changed; /* This option of the form's own does not have its default. */
    const char *target_modules;
    const char *frozen; /* A parameter is frozen if its name contains this. */
    int64_t rank;
    bool train_scaling;
    lm_qk_norm_kind qk_norm;
    double dropout, attention_dropout, lora_dropout;
    lm_recompute recompute;
    int64_t more_capacity;
} variant;

typedef struct {
    lm_device device;
    lm_plan plan;
    lm_model model;
} fixture;

static lm_model_config given_config;

static float *value_of(lm_tensor t, int64_t index) {
    return lm_element(t, index / t.cols, index % t.cols);
}

/* A default such as 1 would hide a factor that backward has left out. */
static void change_option(const lm_option *option, void *values) {
    void *field = (char *)values + option->offset;
    if (option->type == LM_OPT_SWITCH) *(bool *)field = !*(bool *)field;
    if (option->type == LM_OPT_COUNT)
        *(int64_t *)field += *(int64_t *)field - 1 >= lm_max(1, (int64_t)option->min) ? -1 : 1;
    if (option->type == LM_OPT_CHOICE) *(int *)field = option->choices[*(int *)field + 1] ? *(int *)field + 1 : 0;
    if (option->type == LM_OPT_REAL)
        *(double *)field = fmax(option->min, *(double *)field != 0 ? 0.7 * *(double *)field : 0.3);
}

static lm_linear_config linear_of(variant v) {
    const lm_linear_form *const *row = lm_linear_forms;
    while (v.form && strcmp((*row)->name, v.form) != 0)
        row++;
    const lm_linear_form *form = *row;
    lm_linear_config linear = lm_linear_config_of(form);
    linear.rank = v.rank > 0 ? v.rank : 3;
    if (v.target_modules) snprintf(linear.target_modules, sizeof linear.target_modules, "%s", v.target_modules);
    linear.dropout = v.lora_dropout;
    linear.train_scaling = v.train_scaling;
    if (form->has_scale) linear.scale = 0.7;
    for (const lm_option *option = form->options; option && option->name; option++) {
        /* The default ratio would leave these tiny layers with no sparse entry. */
        if (strcmp(option->name, "sp_ratio") == 0)
            expect_ok(lm_option_set(option, &linear.options, "0.2", &test_error));
    }
    if (v.changed) change_option(v.changed, &linear.options);
    return linear;
}

/* Small residual weights and a large epsilon keep the loss smooth on the scale of the step. */
static lm_model_config config_of(variant v) {
    lm_model_config c = given_config;
    c.vocab_size = 11;
    c.hidden_size = 13;
    c.intermediate_size = 9;
    c.num_hidden_layers = 2;
    c.num_attention_heads = c.head_dim = 4;
    c.num_key_value_heads = v.tied ? 4 : 2;
    c.rms_norm_eps = 0.02;
    c.rope_theta = 50;
    c.initializer_range = 0.3;
    c.residual_initializer_range = 0.1;
    c.tie_word_embeddings |= v.tied;
    c.qkv_bias |= v.biases;
    c.output_bias |= v.biases;
    c.mlp_bias |= v.biases;
    c.post_norm |= v.post_norm;
    c.skips_rope[1] |= v.skips_rope;
    if (v.qk_norm != LM_QK_NORM_NONE) c.qk_norm = v.qk_norm;
    c.linear = linear_of(v);
    c.dropout = v.dropout;
    c.attention_dropout = v.attention_dropout;
    return c;
}

/* A factor of 0 or a weight of 1 would hide a slip, so no parameter stays as it starts. */
static void perturb(lm_device *device, const lm_parameter *p, int index) {
    lm_tensor weight = lm_weight(p);
    if (p->part == LM_PART_A || p->part == LM_PART_B) {
        double std = p->part == LM_PART_A ? sqrt(0.3 / (double)p->linear->rank) : p->linear->init_std;
        device->fill_normal(device, weight, (uint64_t)index, (float)std);
    } else if (p->init.kind == LM_FILL_CONSTANT) {
        for (int i = 0; i < weight.rows * weight.cols; i++)
            *value_of(weight, i) += 0.4f * sinf((float)(index + i));
    }
}

/* At a refresh, layers that hold a basis give W's gradient alone. */
static void request_gradients(lm_model *model, bool refreshes) {
    for (lm_parameter *p = model->parameters.list; p < model->parameters.list + model->parameters.count; p++)
        p->requires_grad = p->training == (refreshes && p->linear ? LM_FROZEN_WITH_GRADIENT : LM_TRAINED);
}

static bool contains(const void *word, const char *name) {
    return word && strstr(name, word);
}

static void open_fixture(fixture *f, variant v) {
    lm_model_config config = config_of(v);
    *f = (fixture){0};
    if (v.reference)
        lm_reference_open(&f->device, &ALONE);
    else
        assert_true(lm_cpu_open(&f->device, &ALONE, 1, lm_cpu_vector_level()));
    lm_model_declare_frozen(&f->model, &config, &f->device, LM_F32, (lm_freezer){contains, v.frozen});
    lm_model_plan_weights(&f->model, &f->plan, LM_F32, !v.scores_only);
    request_gradients(&f->model, v.refreshes);
    lm_model_plan_activations(&f->model, &f->plan, 13 + v.more_capacity, 5, v.recompute);
    expect_ok(lm_plan_commit(&f->plan, &f->device, &test_error));
    f->model.head.logits.rows = 4; /* The head takes three chunks. */
    f->model.seed = 1;
    lm_model_prepare(&f->model);
    lm_model_initialize(&f->model, NULL);
    for (int i = 0; i < f->model.parameters.count; i++)
        perturb(&f->device, &f->model.parameters.list[i], i);
}

static void close_fixture(fixture *f) {
    lm_plan_free(&f->plan);
    lm_model_free(&f->model);
    f->device.close(&f->device);
}

static lm_totals take_totals(fixture *f) {
    lm_totals totals;
    expect_ok(lm_accumulator_take(&f->model.accumulator, &totals, &test_error));
    return totals;
}

static void accumulate(fixture *f, const lm_batch *batch, float loss_scale) {
    lm_forward(&f->model, batch, LM_TRAIN);
    lm_backward(&f->model, loss_scale, true);
}

static double mean_loss(fixture *f) {
    lm_model_score(&f->model, &BATCH);
    return take_totals(f).loss / (double)BATCH.count;
}

/* Only training has dropout. */
static double training_loss(fixture *f) {
    if (!f->model.pass.batch.has_dropout) return mean_loss(f);
    accumulate(f, &BATCH, 1);
    return take_totals(f).loss / (double)BATCH.count;
}

/* The five-point stencil's error falls as step^4, so the step can stand well above fp32's noise. */
static double slope(fixture *f, float *value) {
    static const double weights[] = {1, -8, 0, 8, -1}, step = 0x1p-7;
    float original = *value;
    double sum = 0;
    for (int i = 0; i < 5; i++) {
        *value = original + (float)((i - 2) * step);
        if (weights[i] != 0) sum += weights[i] * training_loss(f);
    }
    *value = original;
    return sum / (12 * step);
}

/* Every gradient that backward claims not to read holds NaN. A tied head writes the embedding's before its unit comes.
 */
static void spoil_or_zero(void *context, int unit) {
    fixture *f = context;
    const lm_parameters *parameters = &f->model.parameters;
    if (unit != parameters->unit_count - 1) return;
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++)
        if (p->requires_grad)
            f->device.fill(&f->device, lm_gradient(p), lm_backward_needs_zeros(&f->model, p->unit->index) ? 0 : NAN);
}

static void start_gradients(fixture *f, const lm_batch *batch, float loss_scale) {
    f->model.hooks = (lm_hooks){f, .before_backward = spoil_or_zero};
    lm_forward(&f->model, batch, LM_TRAIN);
    lm_backward(&f->model, loss_scale, false);
    f->model.hooks = (lm_hooks){0};
}

/* The batch goes through in two halves, since gradients must add up over micro-batches. */
static void compute_gradients(fixture *f, variant v) {
    open_fixture(f, v);
    start_gradients(f, &BATCH, 0.5f / (float)BATCH.count);
    accumulate(f, &BATCH, 0.5f / (float)BATCH.count);
    take_totals(f);
}

static void expect_equal_gradients(const fixture *a, const fixture *b, const char *cause) {
    for (int index = a->model.parameters.count - 1; index >= 0; index--) {
        const lm_parameter *p = &a->model.parameters.list[index];
        if (!p->requires_grad) continue;
        lm_tensor got = lm_padded_gradient(p), wanted = lm_padded_gradient(&b->model.parameters.list[index]);
        for (int64_t i = 0; i < got.rows * got.cols; i++)
            if (*value_of(got, i) != *value_of(wanted, i))
                fail_msg("%s with %s layers: its gradient differs %s", p->name,
                         lm_form_of(&a->model.config.linear)->name, cause);
    }
}

static void *download(fixture *f, lm_tensor tensor) {
    void *values = lm_alloc(tensor.rows * tensor.cols, sizeof(float));
    f->device.download(&f->device, values, tensor);
    return values;
}

static float *merged_weight(fixture *f, const lm_linear *layer) {
    lm_stored_linear stored = {layer};
    float *dense = layer->parts[LM_PART_WEIGHT] ? download(f, lm_part_weight(layer, LM_PART_WEIGHT))
                                                : lm_alloc(layer->outputs * layer->inputs, sizeof *dense);
    for (int i = LM_PART_WEIGHT + 1; i < LM_PARTS; i++) {
        if (layer->parts[i]) stored.parts[i] = download(f, lm_part_weight(layer, i));
        if (layer->parts[i] && layer->parts[i]->buffer_kind) stored.buffers[i] = download(f, layer->parts[i]->buffer);
    }
    if (!lm_linear_is_dense(layer->config)) lm_form_of(layer->config)->merge(dense, &stored);
    for (int i = 0; i < LM_PARTS; i++) {
        free(stored.parts[i]);
        free(stored.buffers[i]);
    }
    return dense;
}

/* The dense model that lm-eval and lm-convert make must have the same loss. */
static void check_merge(fixture *f, variant v) {
    fixture dense;
    v.form = NULL;
    v.changed = NULL;
    open_fixture(&dense, v);
    const lm_parameter *own = f->model.parameters.list, *list = dense.model.parameters.list;
    for (const lm_parameter *p = list; p < list + dense.model.parameters.count; p++) {
        while (!p->linear && strcmp(own->name, p->name) != 0)
            own++;
        float *values =
            p->linear ? merged_weight(f, &f->model.linears.list[p->linear->index]) : download(f, lm_weight(own));
        dense.device.upload(&dense.device, lm_weight(p), values);
        free(values);
    }
    double merged = mean_loss(&dense), unmerged = mean_loss(f);
    if (!(fabs(merged - unmerged) <= 1e-5))
        fail_msg("%s layers give a loss of %.7g, but %.7g once merged", lm_form_of(&f->model.config.linear)->name,
                 unmerged, merged);
    close_fixture(&dense);
}

enum { FEWEST_SAMPLES = 9 };

/* This checks one value in `every`, chosen at random, and all of a tiny tensor. Backward visits the parameters from the
 * last to the first, so the one that is named is the nearest to a mistake. */
static void check_gradients(variant v, int64_t every) {
    fixture f, probe;
    compute_gradients(&f, v);
    open_fixture(&probe, v);
    const char *form = lm_form_of(&f.model.config.linear)->name;
    int64_t nonzero = 0;
    for (int index = f.model.parameters.count - 1; index >= 0; index--) {
        const lm_parameter *p = &f.model.parameters.list[index];
        if (!p->requires_grad) continue;
        lm_tensor weight = lm_weight(&probe.model.parameters.list[index]), gradient = lm_gradient(p);
        double largest = 0;
        for (int64_t i = 0; i < weight.rows * weight.cols; i++) {
            largest = fmax(largest, fabsf(*value_of(gradient, i)));
            nonzero += *value_of(gradient, i) != 0;
        }
        /* A small gradient gets a tighter tolerance, which would otherwise prove nothing. A scalar's may happen to be
         * near 0, and softmax all but cancels that of the keys' bias. */
        bool may_vanish = weight.rows * weight.cols == 1 || lm_ends_with(p->name, "k_proj.bias");
        double tolerance = may_vanish ? 1e-4 : fmin(1e-4, largest / (v.form || f.model.config.qk_norm ? 10 : 100));
        for (int64_t i = 0, size = weight.rows * weight.cols; i < size; i++) {
            if (lm_uniform((uint64_t)index, i) >= fmax(1 / (double)every, FEWEST_SAMPLES / (double)size)) continue;
            double got = *value_of(gradient, i), wanted = slope(&probe, value_of(weight, i));
            if (!(fabs(got - wanted) < tolerance))
                fail_msg("%s[%d] with %s layers: backward gives %g, and finite differences %g", p->name, (int)i, form,
                         got, wanted);
        }
    }
    for (int unit = 0; unit < f.model.parameters.unit_count; unit++)
        for (int64_t i = 0; i < f.model.parameters.units[unit].gradients.cols; i++)
            nonzero -= *value_of(f.model.parameters.units[unit].gradients, i) != 0;
    if (nonzero != 0) fail_msg("with %s layers, the padding or a frozen parameter has a gradient", form);

    for (v.recompute = LM_RECOMPUTE_CHEAP; v.recompute <= LM_RECOMPUTE_BLOCKS; v.recompute++) {
        fixture recomputing;
        compute_gradients(&recomputing, v);
        expect_equal_gradients(
            &recomputing, &f,
            "under activation checkpointing, so backward reads an activation that is neither kept nor recomputed");
        close_fixture(&recomputing);
    }
    if (lm_form_of(&f.model.config.linear)->merge) check_merge(&f, v);
    close_fixture(&f);
    close_fixture(&probe);
}

static void reference_gradients_equal_finite_differences(void **state) {
    (void)state;
    check_gradients((variant){.reference = true}, 1);
    check_gradients((variant){.reference = true, .tied = true}, 1);
}

static void tuned_gradients_equal_finite_differences(void **state) {
    (void)state;
    check_gradients((variant){0}, 1);
    check_gradients((variant){.tied = true}, 1);
}

enum { SAMPLE_STEP = 16, SPARSE_STEP = 64 };

static void each_kind_of_block_s_gradients_equal_finite_differences(void **state) {
    (void)state;
    static const variant variants[] = {
        {.qk_norm = LM_QK_NORM_PER_HEAD},
        {.qk_norm = LM_QK_NORM_PER_HEAD, .reference = true, .biases = true, .skips_rope = true},
        {.qk_norm = LM_QK_NORM_FULL_WIDTH, .post_norm = true},
        {.qk_norm = LM_QK_NORM_FULL_WIDTH, .post_norm = true, .reference = true, .tied = true, .dropout = 0.2},
        {.skips_rope = true},
    };
    for (int i = 0; i < LM_COUNT_OF(variants); i++)
        check_gradients(variants[i], 5);
}

/* Rank 10 is cut in GoLore's k, v and MLP, and there q has another basis than k and v. Rank 17 is padded twice over. */
static void each_form_s_gradients_equal_finite_differences(void **state) {
    (void)state;
    for (const lm_linear_form *const *row = lm_linear_forms; *row; row++) {
        const lm_linear_form *form = *row;
        const char *name = form->name;
        check_gradients((variant){.form = name}, SAMPLE_STEP);
        check_gradients((variant){.form = name, .rank = 10, .biases = true}, SAMPLE_STEP);
        if (form->has_scale) check_gradients((variant){.form = name, .rank = 17, .train_scaling = true}, SAMPLE_STEP);
        if (form->basis_optimizer)
            check_gradients((variant){.form = name, .rank = 10, .refreshes = true, .biases = true}, SAMPLE_STEP);
        for (const lm_option *option = form->options; option && option->name; option++)
            check_gradients((variant){.form = name, .changed = option}, SAMPLE_STEP);
        if (form->has_dropout) check_gradients((variant){.form = name, .lora_dropout = 0.2}, SAMPLE_STEP);
    }
}

/* Each case splits q, k and v into subgroups, or makes the two blocks differ. */
static void gradients_are_right_beside_frozen_parameters_and_dense_layers(void **state) {
    (void)state;
    static const char *const frozen[] = {"norm", "embed", "lm_head", "layers.1.", "k_proj", "bias"};
    for (int i = 0; i < LM_COUNT_OF(frozen); i++)
        check_gradients((variant){.frozen = frozen[i], .biases = true, .qk_norm = LM_QK_NORM_PER_HEAD, .tied = i == 1},
                        SPARSE_STEP);
    for (const lm_linear_form *const *form = lm_linear_forms + 1; *form; form++) {
        variant v = {
            .form = (*form)->name, .train_scaling = (*form)->has_scale, .lora_dropout = (*form)->has_dropout ? 0.1 : 0};
        v.target_modules = "1.self_attn.k_proj,v_proj,up_proj";
        check_gradients(v, SPARSE_STEP);
        v.target_modules = NULL;
        v.frozen = "k_proj";
        check_gradients(v, SPARSE_STEP);
    }
    check_gradients((variant){.form = "lora", .train_scaling = true, .frozen = "lora_B"}, SAMPLE_STEP);
}

static const variant WITH_DROPOUT[] = {
    {.dropout = 0.2},
    {.attention_dropout = 0.3, .reference = true},
    {.form = "low-rank", .lora_dropout = 0.2},
    {.form = "lora", .train_scaling = true, .lora_dropout = 0.2, .dropout = 0.1, .attention_dropout = 0.1},
    {.form = "golore", .rank = 10, .lora_dropout = 0.2},
    {.form = "golore", .rank = 10, .lora_dropout = 0.2, .refreshes = true},
};

static void gradients_under_dropout_equal_finite_differences(void **state) {
    (void)state;
    for (int i = 0; i < LM_COUNT_OF(WITH_DROPOUT); i++)
        check_gradients(WITH_DROPOUT[i], SAMPLE_STEP);
}

static void each_dropout_acts_in_training_alone(void **state) {
    (void)state;
    for (int i = 0; i < LM_COUNT_OF(WITH_DROPOUT); i++) {
        variant without = WITH_DROPOUT[i];
        without.dropout = without.attention_dropout = without.lora_dropout = 0;
        fixture dropping, plain;
        open_fixture(&dropping, WITH_DROPOUT[i]);
        open_fixture(&plain, without);
        assert_true(fabs(training_loss(&dropping) - mean_loss(&plain)) > 1e-4);
        expect_near(mean_loss(&dropping), mean_loss(&plain), 0);
        close_fixture(&dropping);
        close_fixture(&plain);
    }
}

static void golore_leaves_the_dense_gradient_alone_between_refreshes(void **state) {
    (void)state;
    fixture f;
    open_fixture(&f, (variant){.form = "golore", .refreshes = true});
    float *dense = value_of(lm_part_gradient(f.model.linears.list, LM_PART_WEIGHT), 0);
    start_gradients(&f, &BATCH, 1);
    float left = *dense;
    assert_true(left != 0);
    request_gradients(&f.model, false);
    start_gradients(&f, &BATCH, 2);
    expect_near(*dense, left, 0);
    close_fixture(&f);
}

static void rows_are_padded_to_few_counts(void **state) {
    (void)state;
    const lm_device tiled = {.row_multiple = 128}, plain = {0};
    const int64_t padded[][2] = {{1, 1},       {31, 31},       {33, 34},      {2047, 2048},
                                 {2049, 2176}, {50001, 50048}, {65536, 65536}};
    for (int i = 0; i < LM_COUNT_OF(padded); i++) {
        assert_int_equal(lm_padded_rows(&tiled, padded[i][0]), padded[i][1]);
        assert_int_equal(lm_padded_rows(&plain, padded[i][0]), padded[i][0]);
    }
}

/* The reference loops sum in order, so zeros at the end change no bit. The padding has one sequence and a part. */
static void padding_changes_no_loss_and_no_gradient(void **state) {
    (void)state;
    enum { COUNT = 130, SEQUENCES = 33, PADDED = 136 };
    lm_batch batch = lm_batch_alloc(COUNT);
    for (int32_t i = 0; i < COUNT; i++) {
        batch.tokens[i] = i * 7 % 11;
        batch.targets[i] = i * 5 % 11;
        batch.positions[i] = i % 4;
        batch.token_index[i] = i;
        batch.cu_seqlens[i / 4 + 1] = i + 1;
    }
    batch.count = COUNT;
    batch.sequences = SEQUENCES;
    for (int64_t capacity = PADDED - 1; capacity <= PADDED + 1; capacity += 2) {
        variant v = {.reference = true, .dropout = 0.1, .attention_dropout = 0.1, .more_capacity = capacity - 13};
        fixture padded, plain;
        open_fixture(&padded, v);
        open_fixture(&plain, v);
        padded.device.row_multiple = 128;
        padded.model.head.z_loss = plain.model.head.z_loss = 0.1f;
        padded.model.head.logits.rows = plain.model.head.logits.rows = capacity;
        start_gradients(&padded, &batch, 1);
        start_gradients(&plain, &batch, 1);
        assert_int_equal(padded.model.pass.batch.count, lm_min(PADDED, capacity));
        assert_int_equal(padded.model.pass.batch.cu_seqlens.cols, plain.model.pass.batch.cu_seqlens.cols + 2);
        lm_totals got = take_totals(&padded), wanted = take_totals(&plain);
        expect_near(got.loss, wanted.loss, 0);
        expect_near(got.flops, wanted.flops, 0);
        expect_equal_gradients(&padded, &plain, "in a padded batch");
        close_fixture(&padded);
        close_fixture(&plain);
    }
    lm_batch_free_arrays(&batch);
}

static double flops_of(variant v) {
    fixture f;
    open_fixture(&f, v);
    accumulate(&f, &BATCH, 1);
    double flops = take_totals(&f).flops;
    close_fixture(&f);
    return flops;
}

static void flops_count_each_form_s_matmuls(void **state) {
    (void)state;
    /* Values in two blocks at rank 3. GoLore's basis is A in q, and in down; B elsewhere. */
    double w = 2 * 13 * (16 + 8 + 8 + 16 + 3 * 9), a = 2 * 3 * (5 * 13 + 16 + 9),
           b = 2 * 3 * (16 + 8 + 8 + 13 + 9 + 9 + 13);
    double bases = 2 * 3 * (13 + 8 + 8 + 13 + 9 + 9 + 9), rest = flops_of((variant){0}) - 60 * w;
    expect_near(flops_of((variant){.form = "low-rank"}), rest + 60 * (a + b), 0);
    expect_near(flops_of((variant){.form = "cola"}), rest + 60 * (a + b), 0);
    expect_near(flops_of((variant){.form = "lora"}), rest + 40 * w + 60 * (a + b), 0);
    expect_near(flops_of((variant){.form = "sltrain"}), rest + 60 * w + 6 * 3 * w, 0);
    expect_near(flops_of((variant){.form = "golore"}), rest + 40 * w + 60 * (a + b) - 20 * bases, 0);
    expect_near(flops_of((variant){.form = "golore", .refreshes = true}), rest + 60 * w + 40 * (a + b), 0);
}

static void one_shared_set_of_activations_scores_the_same(void **state) {
    (void)state;
    for (const lm_linear_form *const *form = lm_linear_forms; *form; form++)
        for (int post_norm = 0; post_norm < 2; post_norm++) {
            fixture training, scoring;
            open_fixture(&training, (variant){.form = (*form)->name, .post_norm = post_norm});
            open_fixture(&scoring, (variant){.form = (*form)->name, .post_norm = post_norm, .scores_only = true});
            expect_near(mean_loss(&scoring), mean_loss(&training), 0);
            close_fixture(&training);
            close_fixture(&scoring);
        }
}

static void uniform_logits_score_the_log_of_the_true_vocabulary(void **state) {
    (void)state;
    fixture f;
    open_fixture(&f, (variant){.scores_only = true});
    f.device.fill(&f.device, lm_weight(f.model.head.weight), 0);
    expect_near(mean_loss(&f), log(11), 1e-6);
    close_fixture(&f);
}

static void note_unit(void *context, int unit) {
    *(int *)context = *(int *)context * 10 + unit + 1;
}

static void an_empty_batch_reports_the_same_units(void **state) {
    (void)state;
    fixture f;
    open_fixture(&f, (variant){.tied = true});
    int empty = 0, full = 0;
    f.model.hooks = (lm_hooks){&empty, note_unit, NULL, note_unit};
    accumulate(&f, &(lm_batch){0}, 1);
    expect_near(take_totals(&f).loss, 0, 0);
    f.model.hooks.context = &full;
    accumulate(&f, &BATCH, 1);
    assert_int_equal(empty, 12344321);
    assert_int_equal(full, 12344321);
    close_fixture(&f);
}

int main(int argc, char **argv) {
    if (argc > 1) {
        const struct CMUnitTest of_config[] = {
            cmocka_unit_test(tuned_gradients_equal_finite_differences),
            cmocka_unit_test(each_form_s_gradients_equal_finite_differences),
        };
        if (!lm_model_config_load_strictly(&given_config, argv[1], NULL, &test_error))
            return cmocka_run_group_tests(of_config, NULL, NULL);
        print_error("%s\n", test_error.message);
        return 2;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reference_gradients_equal_finite_differences),
        cmocka_unit_test(tuned_gradients_equal_finite_differences),
        cmocka_unit_test(each_form_s_gradients_equal_finite_differences),
        cmocka_unit_test(each_kind_of_block_s_gradients_equal_finite_differences),
        cmocka_unit_test(gradients_are_right_beside_frozen_parameters_and_dense_layers),
        cmocka_unit_test(gradients_under_dropout_equal_finite_differences),
        cmocka_unit_test(each_dropout_acts_in_training_alone),
        cmocka_unit_test(golore_leaves_the_dense_gradient_alone_between_refreshes),
        cmocka_unit_test(rows_are_padded_to_few_counts),
        cmocka_unit_test(padding_changes_no_loss_and_no_gradient),
        cmocka_unit_test(flops_count_each_form_s_matmuls),
        cmocka_unit_test(one_shared_set_of_activations_scores_the_same),
        cmocka_unit_test(uniform_logits_score_the_log_of_the_true_vocabulary),
        cmocka_unit_test(an_empty_batch_reports_the_same_units),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
