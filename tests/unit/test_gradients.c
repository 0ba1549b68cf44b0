/* The backward pass against finite differences of the forward pass, for every value of a dense model, and for a sample
 * of every tensor's values in the other forms of layer and under dropout. */
#include "tests/support/testing.h"

#include <math.h>

#include "common/base/memory.h"
#include "common/model/totals.h"
#include "kernels/cpu/cpu.h"

static const lm_comm ALONE = {.world_size = 1, .local_world_size = 1, .cores = 1};

static int32_t tokens[] = {3, 1, 4, 1, 5, 9, 2, 6, 5, 10}, targets[] = {1, 4, 1, 5, 0, 7, 6, 5, 10, 8};
static int32_t positions[] = {0, 1, 2, 3, 4, 0, 0, 1, 2, 3}, starts[] = {0, 5, 6, 10};
static int64_t places[] = {0, 1, 2, 3, 4, 10, 5000000000, 5000000001, 5000000002, 5000000003};
static const lm_batch BATCH = {10, 3, tokens, targets, positions, starts, places};

typedef struct {
    bool reference, tied, scores_only, dense_gradients, biases;
    lm_linear_config layers;
    double dropout, attention_dropout;
    int64_t more_capacity;
} variant;

typedef struct {
    lm_device device;
    lm_plan plan;
    lm_model model;
    lm_pass pass;
} fixture;

static float *value_of(lm_tensor t, int64_t index) {
    return lm_element(t, index / t.cols, index % t.cols);
}

/* Small residual weights and a large epsilon keep the loss smooth on the scale of the step. */
static void open_fixture(fixture *f, variant v) {
    lm_model_config config = {.vocab_size = 11,
                              .hidden_size = 13,
                              .intermediate_size = 9,
                              .num_hidden_layers = 2,
                              .num_attention_heads = 4,
                              .num_key_value_heads = v.tied ? 4 : 2,
                              .head_dim = 4,
                              .rms_norm_eps = 0.02,
                              .rope_theta = 50,
                              .tie_word_embeddings = v.tied,
                              .qkv_bias = v.biases,
                              .output_bias = v.biases,
                              .mlp_bias = v.biases,
                              .linear = v.layers,
                              .dropout = v.dropout,
                              .attention_dropout = v.attention_dropout,
                              .initializer_range = 0.3,
                              .residual_initializer_range = 0.1};
    *f = (fixture){0};
    if (v.reference)
        lm_reference_open(&f->device, &ALONE);
    else
        assert_true(lm_cpu_open(&f->device, &ALONE, 1, lm_cpu_vector_level()));
    lm_model_plan(&f->model, &f->plan, &f->device, &config, LM_F32, (lm_storage){.trains = !v.scores_only});
    f->model.dense_gradients = v.dense_gradients;
    lm_pass_plan(&f->pass, &f->plan, &f->model, 13 + v.more_capacity, 5, LM_RECOMPUTE_NOTHING);
    expect_ok(lm_plan_commit(&f->plan, &f->device, &test_error));
    f->pass.logits.rows = 4; /* three chunks */
    lm_pass_prepare(&f->pass);
    lm_model_randomize(&f->model, 1);
    for (int i = 0; i < f->model.parameters.count; i++) {
        const lm_parameter *p = &f->model.parameters.list[i];
        if (p->part == LM_PART_A || p->part == LM_PART_B) /* and so would a factor of 0 */
            f->device.fill_normal(&f->device, lm_weight(&f->model, p->slice), (uint64_t)i,
                                  (float)(p->part == LM_PART_A ? sqrt(0.3 / (double)p->linear->rank) : p->init_std));
        for (int c = 0; (p->role == LM_ROLE_NORM || p->role == LM_ROLE_BIAS || p->part == LM_PART_SCALING) &&
                        c < p->slice.region.cols;
             c++)
            *value_of(lm_weight(&f->model, p->slice), c) +=
                0.4f * sinf((float)(i + c)); /* gains of 1 would hide a slip */
    }
}

static void close_fixture(fixture *f) {
    lm_plan_free(&f->plan);
    lm_pass_free(&f->pass);
    lm_model_free(&f->model);
    f->device.close(&f->device);
}

static lm_pass_totals take_totals(fixture *f) {
    lm_pass_totals totals;
    expect_ok(lm_pass_take_totals(&f->pass, &totals, &test_error));
    return totals;
}

static double mean_loss(fixture *f) {
    lm_pass_score(&f->pass, &BATCH);
    return take_totals(f).loss / (double)BATCH.count;
}

/* Only training drops. */
static double training_loss(fixture *f) {
    if (!f->pass.batch.drops) return mean_loss(f);
    lm_pass_train(&f->pass, &BATCH, 1);
    return take_totals(f).loss / (double)BATCH.count;
}

/* The five-point stencil, whose error falls as step^4, so the step can stand well above fp32's noise. */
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

static void spoil_or_zero(void *context, int unit) {
    fixture *f = context;
    const lm_unit *parameters = &f->model.parameters.units[unit];
    for (const lm_parameter *p = parameters->first; p < parameters->end; p++)
        if (lm_model_needs_gradient(&f->model, p))
            f->device.fill(&f->device, lm_gradient(&f->model, p->slice), lm_pass_needs_zeros(&f->pass, unit) ? 0 : NAN);
}

/* What the pass claims not to read holds NaN. */
static void start_gradients(fixture *f, const lm_batch *batch, float loss_scale) {
    f->pass.listener = (lm_pass_listener){f, .before_forward = spoil_or_zero};
    f->pass.starts_gradients = true;
    lm_pass_train(&f->pass, batch, loss_scale);
    f->pass.starts_gradients = false;
    f->pass.listener = (lm_pass_listener){0};
}

static void check_gradients(variant v, int64_t every) {
    fixture f, probe;
    open_fixture(&f, v);
    open_fixture(&probe, v);
    /* Two halves, since gradients must add up over micro-batches. */
    start_gradients(&f, &BATCH, 0.5f / (float)BATCH.count);
    lm_pass_train(&f.pass, &BATCH, 0.5f / (float)BATCH.count);
    take_totals(&f);
    int64_t nonzero = 0;
    for (const lm_parameter *p = f.model.parameters.list; p < f.model.parameters.list + f.model.parameters.count; p++) {
        if (v.dense_gradients ? p->part != LM_PART_WEIGHT : p->frozen) continue;
        lm_tensor weight = lm_weight(&probe.model, p->slice), gradient = lm_gradient(&f.model, p->slice);
        double largest = 0;
        for (int64_t i = 0; i < weight.rows * weight.cols; i++) {
            if (i % every == 0) expect_near(*value_of(gradient, i), slope(&probe, value_of(weight, i)), 1e-4);
            largest = fmax(largest, fabsf(*value_of(gradient, i)));
            nonzero += *value_of(gradient, i) != 0;
        }
        /* Or the tolerance would prove nothing. A scale is one value, which may happen to be small. */
        assert_true(largest > (p->part == LM_PART_SCALING ? 0 : v.layers.form ? 1e-3 : 1e-2));
    }
    /* Nothing else is written, but for zeros. */
    for (int unit = 0; unit < f.model.parameters.unit_count; unit++)
        for (int64_t i = 0; i < f.model.gradients[unit].cols; i++)
            nonzero -= *value_of(f.model.gradients[unit], i) != 0;
    assert_int_equal(nonzero, 0);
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

enum { SAMPLE_STEP = 11 }; /* shares no factor with a width */

/* Rank 10 is cut in GoLore's k, v and feed-forward layers, and there q has another basis than k and v. */
static void each_form_s_gradients_equal_finite_differences(void **state) {
    (void)state;
    static const variant variants[] = {
        {.layers = {LM_LAYERS_LOW_RANK, 3, 1.5}},
        {.layers = {LM_LAYERS_LOW_RANK, 17, .train_scaling = true}},
        {.layers = {LM_LAYERS_LORA, 3, 0.7}},
        {.layers = {LM_LAYERS_LORA, 3, .train_scaling = true, .freeze_a = true}},
        {.layers = {LM_LAYERS_SLTRAIN, 3, 1.5, .sp_ratio = 0.2}},
        {.layers = {LM_LAYERS_SLTRAIN, 3, .train_scaling = true, .sp_ratio = 0.2}},
        {.layers = {LM_LAYERS_SLTRAIN, 3, 1.5, .sp_ratio = 0.2, .freeze_a = true}},
        {.layers = {LM_LAYERS_LOW_RANK, 3, 1.5}, .biases = true},
        {.layers = {LM_LAYERS_LORA, 3, 0.7}, .biases = true},
        {.layers = {LM_LAYERS_SLTRAIN, 3, 1.5, .sp_ratio = 0.2}, .biases = true},
        {.layers = {LM_LAYERS_GOLORE, 10, -1}, .dense_gradients = true, .biases = true},
        {.layers = {LM_LAYERS_GOLORE, 10, -1}},
        {.layers = {LM_LAYERS_GOLORE, 10, -1}, .dense_gradients = true},
    };
    for (int i = 0; i < LM_COUNT_OF(variants); i++)
        check_gradients(variants[i], SAMPLE_STEP);
}

static const variant WITH_DROPOUT[] = {
    {.dropout = 0.2},
    {.attention_dropout = 0.3, .reference = true},
    {.layers = {LM_LAYERS_LOW_RANK, 3, 1.5, .dropout = 0.2}},
    {.layers = {LM_LAYERS_LORA, 3, .train_scaling = true, .dropout = 0.2}, .dropout = 0.1, .attention_dropout = 0.1},
    {.layers = {LM_LAYERS_GOLORE, 10, -1, .dropout = 0.2}},
    {.layers = {LM_LAYERS_GOLORE, 10, -1, .dropout = 0.2}, .dense_gradients = true},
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
        without.dropout = without.attention_dropout = without.layers.dropout = 0;
        fixture dropping, plain;
        open_fixture(&dropping, WITH_DROPOUT[i]);
        open_fixture(&plain, without);
        assert_true(fabs(training_loss(&dropping) - mean_loss(&plain)) > 1e-4);
        expect_near(mean_loss(&dropping), mean_loss(&plain), 0);
        close_fixture(&dropping);
        close_fixture(&plain);
    }
}

static double gradient_squares(fixture *f, bool dense_gradients) {
    f->model.dense_gradients = dense_gradients;
    start_gradients(f, &BATCH, 1);
    lm_pass_add_gradient_squares(&f->pass, (lm_interval){0, f->model.parameters.unit_count});
    return take_totals(f).gradient_squares;
}

static void golore_leaves_the_dense_gradient_alone_between_refreshes(void **state) {
    (void)state;
    fixture f;
    open_fixture(&f, (variant){.layers = {LM_LAYERS_GOLORE, 3, -1}});
    float *dense = value_of(lm_gradient(&f.model, f.model.parameters.linears->parts[LM_PART_WEIGHT]->slice), 0);
    double between = gradient_squares(&f, false), refreshing = gradient_squares(&f, true), left = *dense;
    assert_true(left != 0 && fabs(refreshing - between) > 1);
    expect_near(gradient_squares(&f, false), between, 0);
    expect_near(*dense, left, 0);
    expect_near(gradient_squares(&f, true), refreshing, 0);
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
        padded.pass.logits.rows = plain.pass.logits.rows = capacity;
        start_gradients(&padded, &batch, 1);
        start_gradients(&plain, &batch, 1);
        assert_int_equal(padded.pass.batch.count, lm_min(PADDED, capacity));
        assert_int_equal(padded.pass.batch.cu_seqlens.cols, plain.pass.batch.cu_seqlens.cols + 2);
        lm_pass_totals got = take_totals(&padded), wanted = take_totals(&plain);
        expect_near(got.loss, wanted.loss, 0);
        expect_near(got.flops, wanted.flops, 0);
        for (int unit = 0; unit < plain.model.parameters.unit_count; unit++)
            for (int64_t i = 0; i < plain.model.gradients[unit].cols; i++)
                expect_near(*value_of(padded.model.gradients[unit], i), *value_of(plain.model.gradients[unit], i), 0);
        close_fixture(&padded);
        close_fixture(&plain);
    }
    lm_batch_free_arrays(&batch);
}

static double flops_of(variant v) {
    fixture f;
    open_fixture(&f, v);
    lm_pass_train(&f.pass, &BATCH, 1);
    double flops = take_totals(&f).flops;
    close_fixture(&f);
    return flops;
}

static void flops_count_each_form_s_products(void **state) {
    (void)state;
    /* Values in two blocks at rank 3. GoLore's basis is A in q, and in down; B elsewhere. */
    double w = 2 * 13 * (16 + 8 + 8 + 16 + 3 * 9), a = 2 * 3 * (5 * 13 + 16 + 9),
           b = 2 * 3 * (16 + 8 + 8 + 13 + 9 + 9 + 13);
    double bases = 2 * 3 * (13 + 8 + 8 + 13 + 9 + 9 + 9), rest = flops_of((variant){0}) - 60 * w;
    lm_linear_config golore = {LM_LAYERS_GOLORE, 3, -1};
    expect_near(flops_of((variant){.layers = {LM_LAYERS_LOW_RANK, 3, 1}}), rest + 60 * (a + b), 0);
    expect_near(flops_of((variant){.layers = {LM_LAYERS_LORA, 3, 1, .freeze_a = true}}), rest + 40 * (w + a) + 60 * b,
                0);
    expect_near(flops_of((variant){.layers = {LM_LAYERS_SLTRAIN, 3, 1, .sp_ratio = 0.2}}), rest + 60 * w + 6 * 3 * w,
                0);
    expect_near(flops_of((variant){.layers = golore}), rest + 40 * w + 60 * (a + b) - 20 * bases, 0);
    expect_near(flops_of((variant){.layers = golore, .dense_gradients = true}), rest + 60 * w + 40 * (a + b), 0);
}

static void one_shared_set_of_activations_scores_the_same(void **state) {
    (void)state;
    fixture training, scoring;
    open_fixture(&training, (variant){0});
    open_fixture(&scoring, (variant){.scores_only = true});
    expect_near(mean_loss(&scoring), mean_loss(&training), 0);
    close_fixture(&training);
    close_fixture(&scoring);
}

static void uniform_logits_score_the_log_of_the_true_vocabulary(void **state) {
    (void)state;
    fixture f;
    open_fixture(&f, (variant){.scores_only = true});
    f.device.fill(&f.device, lm_weight(&f.model, f.model.parameters.head), 0);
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
    f.pass.listener = (lm_pass_listener){&empty, note_unit, NULL, note_unit};
    lm_pass_train(&f.pass, &(lm_batch){0}, 1);
    expect_near(take_totals(&f).loss, 0, 0);
    f.pass.listener.context = &full;
    lm_pass_train(&f.pass, &BATCH, 1);
    assert_int_equal(empty, 12344321);
    assert_int_equal(full, 12344321);
    close_fixture(&f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reference_gradients_equal_finite_differences),
        cmocka_unit_test(tuned_gradients_equal_finite_differences),
        cmocka_unit_test(each_form_s_gradients_equal_finite_differences),
        cmocka_unit_test(gradients_under_dropout_equal_finite_differences),
        cmocka_unit_test(each_dropout_acts_in_training_alone),
        cmocka_unit_test(golore_leaves_the_dense_gradient_alone_between_refreshes),
        cmocka_unit_test(rows_are_padded_to_few_counts),
        cmocka_unit_test(padding_changes_no_loss_and_no_gradient),
        cmocka_unit_test(flops_count_each_form_s_products),
        cmocka_unit_test(one_shared_set_of_activations_scores_the_same),
        cmocka_unit_test(uniform_logits_score_the_log_of_the_true_vocabulary),
        cmocka_unit_test(an_empty_batch_reports_the_same_units),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
