"""A card that computes wrongly stops lm-train and lm-eval at their start. The faults are in faults/."""

import json
import socket
from itertools import accumulate

import pytest
from support import emulated, traces
from support.methods import METHODS, options_of, two_rows
from support.planted_faults import planted
from support.programs import run
from support.rank_faults import errors
from support.results import update_metrics
from support.sampling import sample
from support.small_run import CONFIG, folder_bytes

ONE_STEP = {"num_training_steps": 1, "total_batch_size": 2, "max_length": 16}


def shaped(folder, **shape):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 1} | shape))
    return folder / "config.json"


def assert_names(result, operation, rank=0):
    (error,) = errors(result.stderr)
    assert f"error: rank {rank} on {socket.gethostname()}: cuda (" in error, error
    assert f"failed the start-up check: {operation}: " in error, error
    assert result.stdout == ""


def assert_stops(small, folder, fault, operation, ranks=1, bad_rank=None, **options):
    prefix = planted(fault, bad_rank)
    result = small.train(folder / "stopped", ranks=ranks, status=1, prefix=prefix, **ONE_STEP | options)
    assert_names(result, operation, bad_rank or 0)
    assert not (folder / "stopped").exists()


def assert_trains(small, folder, fault, **options):
    small.train(folder / "trained", prefix=planted(fault), **ONE_STEP | options)


def test_attention_is_checked_at_the_run_s_head_size(small, tmp_path):
    fault = "attention_at_head_size_12"
    saying = "attention in bfloat16, at head size 12"
    assert_stops(small, tmp_path, fault, saying, model_config=shaped(tmp_path, head_dim=12))
    assert_trains(small, tmp_path, fault, model_config=shaped(tmp_path, head_dim=16))


def test_attention_is_checked_at_the_run_s_ratio_of_heads(small, tmp_path):
    fault, saying = "attention_backward_in_groups_of_3", "attention (backward) in bfloat16, at head size 4"
    config = shaped(tmp_path, hidden_size=48, num_attention_heads=12, num_key_value_heads=4)
    assert_stops(small, tmp_path, fault, saying, model_config=config)
    assert_trains(small, tmp_path, fault)


@pytest.mark.parametrize(
    ("length", "shape"),
    [(129, {"head_dim": 8}), (129, {"head_dim": 64, "num_attention_heads": 20}), (512, {"head_dim": 8})],
    ids=["a second tile", "a second tile of a wide model", "long sequences"],
)
def test_attention_is_checked_at_lengths_that_the_run_reaches(small, tmp_path, length, shape):
    saying = f"attention in bfloat16, at head size {shape['head_dim']}"
    options = {"model_config": shaped(tmp_path, **shape), "max_length": length}
    assert_stops(small, tmp_path, f"attention_from_length_{length}", saying, **options)


def test_attention_is_checked_with_dropout_where_the_run_has_it(small, tmp_path):
    fault, saying = "attention_ignores_dropout", "attention with dropout in bfloat16, at head size 10"
    assert_stops(small, tmp_path, fault, saying, attn_dropout=0.1)
    assert_trains(small, tmp_path, fault)


def test_attention_is_checked_without_rope_where_a_layer_skips_it(small, tmp_path):
    fault, saying = "attention_backward_without_rope", "attention (backward) in bfloat16, at head size 10"
    assert_stops(
        small, tmp_path, fault, saying, model_config=shaped(tmp_path, model_type="smollm3", no_rope_layers=[0])
    )
    assert_trains(small, tmp_path, fault)


@pytest.mark.parametrize(
    ("family", "fault", "operation"),
    [
        ("qwen3", "no_qk_norm", "qk_norm in bfloat16"),
        ("olmo2", "no_qk_norm_backward", "qk_norm (backward) in bfloat16"),
    ],
)
def test_qk_norm_is_checked_where_the_model_has_it(small, tmp_path, family, fault, operation):
    assert_stops(small, tmp_path, fault, operation, model_config=shaped(tmp_path, model_type=family))
    assert_trains(small, tmp_path, fault)


def test_z_loss_is_checked_where_the_run_has_it(small, tmp_path):
    fault, saying = "cross_entropy_ignores_z_loss", "cross_entropy with z-loss (backward) in bfloat16"
    assert_stops(small, tmp_path, fault, saying, z_loss=1e-4)
    assert_trains(small, tmp_path, fault)


def test_matmul_is_checked_in_the_run_s_type(small, tmp_path):
    assert_stops(small, tmp_path, "matmul_in_float16", "matmul in float16", dtype="float16")
    assert_trains(small, tmp_path, "matmul_in_float16", dtype="bfloat16")


def test_tf32_passes_and_still_shows_an_error_below_its_own_rounding(small, tmp_path):
    """The fault is 2^-14 of the result, and TF32 rounds an operand by up to 2^-11."""
    assert_stops(small, tmp_path, "matmul_in_float32", "matmul in TF32", dtype="float32", tf32=True)
    assert_trains(small, tmp_path, None, dtype="float32", tf32=True)


def test_an_optimizer_s_kernel_is_checked_where_the_run_uses_it(small, tmp_path):
    assert_stops(small, tmp_path, "adam_ignores_weight_decay", "adam in bfloat16")
    assert_stops(small, tmp_path, "adam_8bit_loses_a_sign", "adam_8bit in bfloat16", optimizer="adam8bit")
    assert_trains(small, tmp_path, "adam_8bit_loses_a_sign")


GALORE = {"optimizer": "galore_adamw", "rank": 4}
LDADAM = {"optimizer": "ldadam", "rank": 4}
SLTRAIN = {"peft_model": "sltrain", "rank": 4}

# A slot of the device table, what the message calls it, and the options of a run that uses it.
OPERATIONS = [
    ("multi_fill", "fill in bfloat16", {}),
    ("embed", "embed in bfloat16", {}),
    ("embed_backward", "embed (backward) in bfloat16", {}),
    ("rmsnorm", "rmsnorm in bfloat16", {}),
    ("rmsnorm_backward", "rmsnorm (backward) in bfloat16", {}),
    ("rope", "rope in bfloat16", {}),
    ("swiglu", "swiglu in bfloat16", {}),
    ("swiglu_backward", "swiglu (backward) in bfloat16", {}),
    ("cross_entropy", "cross_entropy in bfloat16", {}),
    ("add_sums", "sums in float32", {}),
    ("dropout", "dropout in bfloat16", {"dropout": 0.1}),
    ("multi_dropout", "multi-tensor dropout in bfloat16", {"peft_model": "lora", "rank": 4, "lora_dropout": 0.1}),
    ("compute", "compute in bfloat16", {"optimizer": "sgd"}),
    ("multi_summarize", "summarize in bfloat16", {"optimizer": "adafactor"}),
    ("batched_matmul", "batched matmul in bfloat16", {"optimizer": "muon"}),
    ("eigh", "eigh in float32", GALORE),
    ("gather", "gather and scatter_add in float32", SLTRAIN),
    ("scatter_add", "gather and scatter_add in float32", SLTRAIN),
    ("singular_vectors", "singular vectors in float32", GALORE),
    ("qr", "qr in float32", {"optimizer": "loro_optimizer", "peft_model": "low-rank", "rank": 4}),
    ("batched_qr", "batched qr in float32", LDADAM),
]


@pytest.mark.parametrize(("slot", "operation", "options"), sample(OPERATIONS, every=2), ids=str)
def test_no_operation_of_a_run_goes_unchecked(small, tmp_path, slot, operation, options):
    assert_stops(small, tmp_path, f"no_{slot}", operation, **options)


MULTI_TENSOR_FAULTS = [
    ("compute_rounds_to_nearest", "multi-tensor compute in bfloat16", {}),
    ("adam_8bit_rounds_with_other_draws", "adam_8bit in float32", {"optimizer": "adam8bit"}),
    ("adam_rounds_with_other_draws", "adam in float32", {}),
    ("multi_fill_loses_a_job", "multi-tensor fill in bfloat16", {}),
    ("add_sums_loses_a_job", "sums in float32", {}),
    ("compute_loses_a_job", "multi-tensor compute in bfloat16", {}),
    ("multi_summarize_loses_a_job", "multi-tensor summarize in bfloat16", {}),
    ("batched_matmul_loses_a_job", "batched matmul in bfloat16", {}),
    ("gather_loses_a_job", "gather and scatter_add in float32", SLTRAIN),
    ("scatter_add_loses_a_job", "gather and scatter_add in float32", SLTRAIN),
    ("singular_vectors_loses_a_job", "singular vectors in float32", GALORE),
    ("eigh_loses_a_job", "eigh in float32", GALORE),
    ("adam_loses_a_job", "adam in bfloat16", {}),
    ("adam_8bit_loses_a_job", "adam_8bit in float32", {"optimizer": "adam8bit"}),
    ("batched_qr_loses_a_job", "batched qr in float32", LDADAM),
]


@pytest.mark.parametrize(("fault", "operation", "options"), sample(MULTI_TENSOR_FAULTS, every=2), ids=str)
def test_lists_of_jobs_and_stochastic_rounding_are_checked(small, tmp_path, fault, operation, options):
    assert_stops(small, tmp_path, fault, operation, **options)


def test_one_nan_is_a_mismatch(small, tmp_path):
    result = small.train(tmp_path / "run", status=1, prefix=planted("rope_gives_one_nan"), **ONE_STEP)
    assert_names(result, "rope in bfloat16")
    assert "a result is NaN" in result.stderr


def assert_only_checked_kernels_ran(trace):
    events = emulated.read_trace(trace)
    checked = traces.startup_check(events)
    in_check, in_run = (
        {e["name"] for e in part if e["event"] == "launch"} for part in (checked, events[len(checked) :])
    )
    assert in_run and in_run - in_check == set()


@pytest.mark.parametrize("name", sample(METHODS, every=6))
def test_a_method_launches_no_kernel_that_the_check_has_not(small, tmp_path, name):
    """A kernel's name includes its template arguments. The run lasts until the method's refresh, merge or restart."""
    prefix = emulated.prefix(trace=tmp_path / "trace", races="ignore")
    small.train(tmp_path / "run", prefix=prefix, **options_of(name, tmp_path, **two_rows(name)))
    assert_only_checked_kernels_ran(tmp_path / "trace")
    arguments = ["generate", "--checkpoint", tmp_path / "run", "--prompt", "a row", "--max_new_tokens", 2]
    run("lm-eval", *arguments, prefix=prefix)
    assert_only_checked_kernels_ran(tmp_path / "trace")


@pytest.mark.parametrize(
    ("fault", "operation", "rank"),
    [
        ("adam_ignores_weight_decay", "adam in bfloat16", 0),
        ("adam_ignores_weight_decay", "adam in bfloat16", 1),
        ("all_reduce_loses_its_last_element", "all-reduce", 1),
    ],
)
def test_one_bad_rank_of_two_is_named_and_stops_both(small, tmp_path, fault, operation, rank):
    assert_stops(small, tmp_path, fault, operation, ranks=2, bad_rank=rank)


def test_hybrid_sharding_checks_its_groups(small, tmp_path):
    assert_stops(small, tmp_path, "replicas_do_not_sum", "groups of ranks", ranks=4, shard_group_size=2)


def test_a_card_that_fails_outright_in_the_check_saves_nothing(small, tmp_path):
    prefix = emulated.prefix(failing_launch=1)
    (error,) = errors(small.train(tmp_path / "run", status=1, prefix=prefix, **ONE_STEP).stderr)
    assert f"rank 0 on {socket.gethostname()}: cuda (" in error and "illegal" in error
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def two_checkpoints(small, tmp_path_factory):
    """A run in bf16 that has stopped before its end."""
    save_dir = tmp_path_factory.mktemp("run")
    small.train(save_dir, dtype="bfloat16", save_every=1, stop_after=2, status=75)
    return save_dir


def test_a_resume_on_a_bad_card_leaves_the_run_as_it_was(small, two_checkpoints):
    before = folder_bytes(two_checkpoints)
    assert_names(small.train(two_checkpoints, status=1, prefix=planted("no_swiglu")), "swiglu in bfloat16")
    assert folder_bytes(two_checkpoints) == before


def test_lm_eval_checks_the_forward_pass_and_skips_no_checkpoint_for_it(small, two_checkpoints):
    arguments = ["--checkpoint", two_checkpoints, "--data_path", small.validation, "--max_length", 16]
    result = run("lm-eval", *arguments, "--all_checkpoints", ranks=2, status=1, prefix=planted("no_attention", 1))
    assert_names(result, "attention in bfloat16, at head size 10", rank=1)
    assert "skipping" not in result.stderr
    run("lm-eval", *arguments, prefix=planted("no_attention_backward"))


def test_lm_eval_choices_checks_its_kernels(two_checkpoints, tmp_path):
    (tmp_path / "questions.jsonl").write_text(json.dumps({"context": "a", "choices": [" row", " rank"], "label": 0}))
    arguments = ["choices", "--checkpoint", two_checkpoints, "--data_path", tmp_path / "questions.jsonl"]
    assert_names(run("lm-eval", *arguments, status=1, prefix=planted("no_rope")), "rope in bfloat16")


def test_lm_eval_generate_checks_the_decoding_kernel(two_checkpoints):
    arguments = ["generate", "--checkpoint", two_checkpoints, "--prompt", "a", "--max_new_tokens", 2]
    result = run("lm-eval", *arguments, status=1, prefix=planted("no_attention_decode"))
    assert_names(result, "attention_decode in bfloat16, at head size 10")


def memory_held(events):
    """The bytes on the card after each allocation and each release."""
    changes = [e for e in events if e["event"] in ("allocate", "free") and e["memory"] == "device"]
    return list(accumulate(e["bytes"] if e["event"] == "allocate" else -e["bytes"] for e in changes))


@pytest.mark.parametrize("shape", [{}, {"hidden_size": 256, "num_attention_heads": 4}], ids=["narrow", "head of 64"])
def test_the_check_frees_its_memory_and_needs_less_than_the_run(small, tmp_path, shape):
    prefix = emulated.prefix(trace=tmp_path / "trace", races="ignore")
    small.train(tmp_path / "run", prefix=prefix, model_config=shaped(tmp_path, **shape), **ONE_STEP)
    events = emulated.read_trace(tmp_path / "trace")
    check = traces.startup_check(events)
    opening = check[: next(index for index, event in enumerate(check) if event["event"] == "launch")]
    assert memory_held(check)[-1] in memory_held(opening)
    assert memory_held(check)[-1] < max(memory_held(check)) < update_metrics(tmp_path / "run")[0]["max_memory"]


def test_the_check_s_memory_does_not_count_as_the_run_s(small, tmp_path):
    """This model is so small that the check holds more than it does."""
    config = shaped(tmp_path, hidden_size=8, intermediate_size=8, num_attention_heads=1, num_key_value_heads=1)
    small.train(tmp_path / "run", prefix=emulated.prefix(trace=tmp_path / "trace"), model_config=config, **ONE_STEP)
    check = traces.startup_check(emulated.read_trace(tmp_path / "trace"))
    assert update_metrics(tmp_path / "run")[0]["max_memory"] < max(memory_held(check)) - 4096
