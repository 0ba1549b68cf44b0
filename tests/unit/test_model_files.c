/* config.json, the parameter layout and safetensors. */
#include "tests/support/testing.h"

#include <glob.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/llama.h"
#include "kernels/random.h"

static lm_model_config config;

static lm_status load_with(const char *members) {
    static const char sizes[] = "\"vocab_size\": 50, \"hidden_size\": 24, \"intermediate_size\": 10, "
                                "\"num_hidden_layers\": 1, \"num_attention_heads\": 4";
    return lm_model_config_load(&config, scratch_text("config.json", lm_path_of("{%s, %s}", sizes, members).text).text,
                                &test_error);
}

static void absent_keys_take_hugging_faces_defaults(void **state) {
    (void)state;
    expect_ok(load_with("\"pad_token_id\": -1, \"eos_token_id\": [7, 8], \"max_sequence_length\": 1024.0, "
                        "\"head_dim\": null, \"rope_scaling\": null"));
    assert_true(config.head_dim == 6 && config.num_key_value_heads == 4 && !config.tie_word_embeddings);
    assert_true(config.rope_theta == 10000 && config.rms_norm_eps == 1e-6 && config.residual_initializer_range == 0.02);
    assert_true(config.pad_token_id == -1 && config.eos_token_id == 7 && config.max_position_embeddings == 1024);
}

static void both_rope_spellings_give_one_model_that_saves_and_loads(void **state) {
    (void)state;
    expect_ok(load_with("\"rope_theta\": \"5e5\""));
    lm_model_config flat = config;
    expect_ok(load_with("\"rope_parameters\": {\"rope_type\": \"default\", \"rope_theta\": 500000.0}"));
    assert_null(lm_model_config_difference(&flat, &config));
    expect_ok(lm_model_config_save(&flat, scratch_path("saved.json").text, "float32", &test_error));
    expect_ok(lm_model_config_load(&config, scratch_path("saved.json").text, &test_error));
    assert_null(lm_model_config_difference(&flat, &config));
    expect_ok(load_with("\"initializer_range\": 1"));
    assert_string_equal(lm_model_config_difference(&flat, &config), "rope_theta");
}

static void a_window_is_read_as_transformers_reads_it(void **state) {
    (void)state;
    static const struct {
        const char *members;
        int64_t window;
    } cases[] = {
        {"\"model_type\": \"mistral\"", 4096},
        {"\"model_type\": \"mistral\", \"sliding_window\": null", 0},
        {"\"model_type\": \"qwen2\", \"sliding_window\": 9", 0},
        {"\"model_type\": \"qwen2\", \"sliding_window\": 9, \"use_sliding_window\": true, \"max_window_layers\": 1", 0},
        {"\"model_type\": \"qwen2\", \"sliding_window\": 9, \"use_sliding_window\": true, \"max_window_layers\": 0", 9},
    };
    for (int i = 0; i < LM_COUNT_OF(cases); i++) {
        expect_ok(load_with(cases[i].members));
        expect_ok(lm_model_config_save(&config, scratch_path("saved.json").text, "float32", &test_error));
        expect_ok(lm_model_config_load(&config, scratch_path("saved.json").text, &test_error));
        assert_int_equal(config.sliding_window, cases[i].window);
    }
    lm_model_config sliding = config;
    expect_ok(load_with("\"model_type\": \"qwen2\""));
    assert_string_equal(lm_model_config_difference(&sliding, &config), "sliding_window");
}

static void another_function_is_refused_by_name(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"\"rope_theta\": 1e4, \"rope_parameters\": {\"rope_theta\": 5e5}", "disagree"},
        {"\"rope_scaling\": {\"type\": \"dynamic\", \"factor\": 2}", "rope_type: \"dynamic\""},
        {"\"rope_scaling\": {\"type\": \"llama3\", \"factor\": 2}", "low_freq_factor: missing"},
        {"\"rope_scaling\": {\"type\": \"linear\"}, \"rope_parameters\": {\"rope_type\": \"default\"}", "disagree"},
        {"\"rope_scaling\": {\"factor\": 2}", "factor: 2"},
        {"\"rope_scaling\": {\"type\": \"yarn\"}", "factor: missing"},
        {"\"rope_scaling\": {\"type\": \"yarn\", \"factor\": 2, \"beta_slow\": 40}", "below beta_slow"},
        {"\"rope_scaling\": {\"type\": \"yarn\", \"factor\": 2}, \"rope_theta\": 1", "rope_theta: is 1"},
        {"\"rope_scaling\": {\"type\": \"yarn\", \"factor\": 2}, \"model_type\": \"mistral\"",
         "original_max_position_embeddings: missing"},
        {"\"model_type\": \"qwen3\"", "num_key_value_heads: 32 does not divide"},
        {"\"model_type\": \"olmo2\", \"sliding_window\": 8", "sliding_window: is not supported"},
        {"\"model_type\": \"smollm3\", \"no_rope_layers\": []", "must list all 1 layers"},
        {"\"model_type\": \"smollm3\", \"no_rope_layers\": [\"yes\"]", "no_rope_layers: entry 0"},
        {"\"model_type\": \"smollm3\", \"no_rope_layer_interval\": 0", "no_rope_layer_interval"},
        {"\"rope_thta\": 2", "rope_thta: unknown key, and rope_theta is absent"},
        {"\"rope_scaling\": 2", "rope_scaling: must be an object"},
        {"\"model_type\": \"gpt2\"", "model_type: \"gpt2\""},
        {"\"hidden_act\": \"gelu\"", "hidden_act"},
        {"\"attention_bias\": 3", "attention_bias"},
        {"\"sliding_window\": 8", "sliding_window"},
        {"\"model_type\": \"qwen2\", \"layer_types\": [\"sliding_attention\"]", "layer_types: entry 0"},
        {"\"quantization_config\": {\"bits\": 4}", "quantization_config"},
        {"\"tie_word_embedings\": true", "tie_word_embeddings is absent"},
        {"\"num_key_value_heads\": 3", "does not divide"},
        {"\"head_dim\": 7", "even"},
        {"\"head_dim\": 1e12", "head_dim: 1000000000000.0 is too large"},
        {"\"head_dim\": 2.5", "whole number"},
        {"\"rms_norm_eps\": \"small\"", "rms_norm_eps"},
        {"\"hidden_size\": 8", "duplicate"},
    };
    for (int i = 0; i < LM_COUNT_OF(cases); i++)
        expect_refusal(load_with(cases[i][0]), cases[i][1]);
}

static void sizes_past_32_bits_are_exact(void **state) {
    (void)state;
    lm_plan plan = {0};
    lm_model model;
    expect_ok(lm_model_config_load(&config, LM_SOURCE_DIR "/configs/llama_13b.json", &test_error));
    lm_model_declare(&model, &config, &(lm_device){.width_multiple = 16}, LM_F32);
    lm_model_plan_weights(&model, &plan, LM_F32, true);
    assert_int_equal(model.parameters.values, 13015864320 + 2L * 100 * 5120);
    assert_int_equal(plan.bytes[LM_MEMORY_GRADIENTS], 4 * (13015864320 + 2L * 112 * 5120));
    lm_plan_free(&plan);
    lm_model_free(&model);
}

/* Tensor cores need every operand to start, and to have its rows and its transpose's, on 16 bytes of a 16-bit type. */
static void expect_aligned(lm_region r) {
    assert_int_equal((r.offset | r.rows | r.cols | r.stride) % 8, 0);
}

static void every_config_s_matmuls_are_aligned(void **state) {
    (void)state;
    glob_t paths;
    assert_int_equal(glob(LM_SOURCE_DIR "/configs/*.json", 0, NULL, &paths), 0);
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        expect_ok(lm_model_config_load(&config, paths.gl_pathv[i], &test_error));
        for (const lm_linear_form *const *form = lm_linear_forms; *form; form++) {
            lm_model model;
            config.linear = lm_linear_config_of(*form);
            config.linear.rank = 5;
            lm_model_declare(&model, &config, &(lm_device){.width_multiple = 16}, LM_F32);
            for (const lm_parameter *p = model.parameters.list; p < model.parameters.list + model.parameters.count; p++)
                if (!p->is_vector && p->part < LM_PART_OWN) expect_aligned(p->padded);
            lm_model_free(&model);
        }
    }
    globfree(&paths);
}

static const lm_safetensor MATRIX = {"w", 2, {2, 3}};
static const float VALUES[] = {1, -2.5f, 0, 0.125f, 448, -0x1p-14f};

static lm_status read_matrix(float *values, const char *path, lm_safetensor tensor) {
    lm_safetensors in;
    lm_status status = lm_safetensors_open(&in, path, &test_error);
    if (!status) status = lm_safetensors_read(&in, values, tensor, &test_error);
    lm_safetensors_close(&in);
    return status;
}

static lm_status write_matrix(const char *path, const float *values, lm_dtype dtype) {
    lm_output out;
    lm_status status = lm_output_open(&out, path, &test_error);
    if (!status) status = lm_safetensors_begin(&out, &MATRIX, 1, dtype, NULL, &test_error);
    if (!status) status = lm_safetensors_append(&out, values, MATRIX, dtype, &test_error);
    if (!status) status = lm_output_publish(&out, &test_error);
    lm_output_close(&out);
    return status;
}

static void safetensors_round_trip_in_each_type(void **state) {
    (void)state;
    lm_path path = scratch_path("w.safetensors");
    float values[6] = {0};
    for (lm_dtype dtype = LM_F32; dtype <= LM_F16; dtype++) {
        expect_ok(write_matrix(path.text, VALUES, dtype));
        expect_ok(read_matrix(values, path.text, MATRIX));
        assert_memory_equal(values, VALUES, sizeof VALUES);
    }
    expect_refusal(read_matrix(values, path.text, (lm_safetensor){"w", 2, {3, 2}}), "shape [2, 3]");
    expect_refusal(read_matrix(values, path.text, (lm_safetensor){"v", 1, {6}}), "no tensor v");
    expect_refusal(write_matrix(path.text, (float[6]){0, 70000}, LM_F16), "element 1 is 70000");
}

static void a_cut_or_altered_safetensors_file_is_refused_or_read_in_bounds(void **state) {
    (void)state;
    lm_path path = scratch_path("w.safetensors");
    expect_ok(write_matrix(path.text, VALUES, LM_F32));
    char *bytes;
    int64_t size, refused = 0;
    float values[6];
    expect_ok(lm_read_text(&bytes, &size, path.text, 4096, &test_error));
    for (int64_t at = 0; at < size; at++) {
        expect_refusal(read_matrix(values, scratch_file("cut", bytes, at).text, MATRIX), "cut");
        char original = bytes[at];
        bytes[at] = (char)lm_random_bits(3, at);
        refused += read_matrix(values, scratch_file("altered", bytes, size).text, MATRIX) == LM_BAD_INPUT;
        bytes[at] = original;
    }
    assert_true(refused > size / 3);
    free(bytes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(absent_keys_take_hugging_faces_defaults),
        cmocka_unit_test(both_rope_spellings_give_one_model_that_saves_and_loads),
        cmocka_unit_test(a_window_is_read_as_transformers_reads_it),
        cmocka_unit_test(another_function_is_refused_by_name),
        cmocka_unit_test(sizes_past_32_bits_are_exact),
        cmocka_unit_test(every_config_s_matmuls_are_aligned),
        cmocka_unit_test(safetensors_round_trip_in_each_type),
        cmocka_unit_test(a_cut_or_altered_safetensors_file_is_refused_or_read_in_bounds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
