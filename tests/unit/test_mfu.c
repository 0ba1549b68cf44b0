#include "tests/support/testing.h"

#include <math.h>

#include "common/base/memory.h"
#include "kernels/cuda/peak_flops.h"
#include "tests/support/token_data.h"
#include "train/run.h"
#include "train/train_step.h"

static void a_peak_is_known_only_for_a_whole_card_of_that_very_name(void **state) {
    (void)state;
    const lm_cuda_options bf16 = {LM_BF16}, fp32 = {LM_F32}, tf32 = {LM_F32, true};
    expect_near(lm_cuda_peak_flops("NVIDIA H100 80GB HBM3", 132, bf16), 989.4e12, 1e6);
    expect_near(lm_cuda_peak_flops("NVIDIA H100 PCIe", 114, bf16), 756e12, 1e6);
    expect_near(lm_cuda_peak_flops("NVIDIA A100-SXM4-80GB", 108, fp32), 19.5e12, 1e6);
    expect_near(lm_cuda_peak_flops("NVIDIA A100-SXM4-80GB", 108, tf32), 156e12, 1e6);
    expect_near(lm_cuda_peak_flops("NVIDIA GH200 480GB", 132, bf16), 990e12, 1e6);
    expect_near(lm_cuda_peak_flops("NVIDIA B200", 148, bf16), 2250e12, 1e6);
    expect_near(lm_cuda_peak_flops("NVIDIA GB200", 148, bf16), 0, 0);
    expect_near(lm_cuda_peak_flops("NVIDIA A100-SXM4-80GB", 42, bf16), 0, 0);
    expect_near(lm_cuda_peak_flops("NVIDIA H100 80GB HBM3 MIG 7g.80gb", 132, bf16), 0, 0);
    expect_near(lm_cuda_peak_flops("NVIDIA GeForce RTX 4090", 128, bf16), 0, 0);
}

/* MFU x peak / (tokens a second) is the FLOPs of a token, whatever the clock says. */
static double flops_of_a_token(char *peft_model) {
    static const lm_comm alone = {.world_size = 1, .local_world_size = 1, .cores = 1};
    token_data data = token_data_make(40, 9, 0);
    lm_path tokens = token_data_write_file(&data, "tokens", 2), save_dir = scratch_path(peft_model);
    lm_path config = scratch_text("config.json", "{\"vocab_size\": 500, \"hidden_size\": 24, \"intermediate_size\": 50,"
                                                 "\"num_hidden_layers\": 3, \"num_attention_heads\": 4,"
                                                 "\"num_key_value_heads\": 2, \"tie_word_embeddings\": true}");
    char *words[] = {"lm-train",
                     "--model_config",
                     config.text,
                     "--data_path",
                     tokens.text,
                     "--save_dir",
                     save_dir.text,
                     "--device=cpu",
                     "--layout=stream",
                     "--max_length=7",
                     "--total_batch_size=5",
                     "--batch_size=2",
                     "--rank=4",
                     "--peft_model",
                     peft_model};
    lm_run run = {.comm = &alone};
    lm_step_metrics metrics;
    expect_ok(lm_options_parse(&run.options, &alone, LM_COUNT_OF(words), words, &test_error));
    expect_ok(lm_run_setup(&run, 0, &test_error));
    lm_train_step_prefetch(&run.trainer, &run.data, 0);
    expect_ok(lm_train_step(&run.trainer, &run.data, &metrics, &test_error));
    assert_true(isnan(metrics.mfu));

    run.device.peak_flops = 1e12;
    expect_ok(lm_train_step(&run.trainer, &run.data, &metrics, &test_error));
    lm_run_teardown(&run, LM_OK);
    token_data_free(&data);
    return metrics.mfu * 1e12 / metrics.throughput_tokens;
}

/* LoRA's W is frozen, and so is in two of the three products. */
static void mfu_counts_each_form_of_layer_and_the_causal_half_of_attention(void **state) {
    (void)state;
    double dense = 3 * (24 * (24 + 12 + 12) + 24 * 24 + 3 * 24 * 50), keys_seen = (1 + 7) / 2.0;
    double factors = 3 * 4 * (2 * (24 + 24) + 2 * (24 + 12) + 3 * (24 + 50));
    double rest = 6 * 500 * 24 + 12 * 3 * 24 * keys_seen;
    expect_near(flops_of_a_token("full-rank"), 6 * dense + rest, 1e-3);
    expect_near(flops_of_a_token("low-rank"), 6 * factors + rest, 1e-3);
    expect_near(flops_of_a_token("lora"), 4 * dense + 6 * factors + rest, 1e-3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_peak_is_known_only_for_a_whole_card_of_that_very_name),
        cmocka_unit_test(mfu_counts_each_form_of_layer_and_the_causal_half_of_attention),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
