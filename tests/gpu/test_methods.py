"""The memory-efficient methods on the device, through a refresh, merge, reset or restart."""

from itertools import cycle, product

from support.comparisons import check_losses
from support.cuda_target import EMULATED, on_targets
from support.device_runs import DTYPES, check_agreement, check_resume
from support.families import FAMILIES, TILED, family_model
from support.method_checks import DEGENERATE, check_degenerate_gradients
from support.methods import DROPOUT, METHODS, event_of, mixed_groups, options_of, two_rows
from support.results import update_metrics

# The emulator has time for every method in one of the three tests.
SOME_METHODS = ["galore", "fira_adamw", "golore", "loro_optimizer", "muon", "restart_sltrain"] if EMULATED else METHODS


@on_targets(
    "name", METHODS, ["galore_adamw8bit", "spam_adamw", "loro_optimizer", "relora", "golore", "cola"], both_orders=False
)
def test_a_method_agrees_with_the_cpu_and_its_memory_never_grows(target, name, small, tmp_path):
    options = options_of(name, tmp_path, dtype="float32", **DROPOUT)
    check_agreement(
        small, tmp_path, options | {"device": "cuda", "prefix": target.prefix()}, options | {"device": "cpu"}
    )
    assert len({line["max_memory"] for line in update_metrics(tmp_path / "found")}) == 1


@on_targets("name", ["adamw", "galore_adamw", "muon", "relora", "soap"], ["galore_adamw"], both_orders=False)
def test_parameter_groups_agree_with_the_cpu(target, name, small, tmp_path):
    options = options_of(name, tmp_path, dtype="float32", **two_rows(name) | mixed_groups(name))
    check_agreement(
        small, tmp_path, options | {"device": "cuda", "prefix": target.prefix()}, options | {"device": "cpu"}
    )


@on_targets("name", ["adamw", "lora"], ["adamw"], both_orders=False)
def test_biases_agree_with_the_cpu(target, name, small, tmp_path):
    model = {"attention_bias": True, "mlp_bias": True, "rope_theta": 5}  # so that a key's bias matters in every pair
    options = options_of(name, tmp_path, dtype="float32", model=model, **two_rows(name))
    check_agreement(
        small, tmp_path, options | {"device": "cuda", "prefix": target.prefix()}, options | {"device": "cpu"}
    )


@on_targets(
    "family, dtype",
    list(product(FAMILIES, DTYPES)),
    [("qwen3", "bfloat16"), ("olmo2", "float32"), ("smollm3", "float32")],
    both_orders=False,
)
def test_a_family_trains_and_scores_as_on_the_cpu(target, family, dtype, small, runs, tmp_path):
    model = family_model(family, num_hidden_layers=2, **{} if dtype == "float32" else TILED)
    options = options_of("adamw", tmp_path, dtype=dtype, model=model, **two_rows("adamw"), **runs.evaluating())
    options["loss_scale"] = 1024 if dtype == "float16" else None
    check_agreement(
        small, tmp_path, options | {"device": "cuda", "prefix": target.prefix()}, options | {"device": "cpu"}
    )


@on_targets("family", FAMILIES, ["olmo2"], both_orders=False)
def test_a_family_resumes_to_the_same_bits(target, family, small, tmp_path):
    options = two_rows("adamw") | {"model": family_model(family, num_hidden_layers=2), "dtype": "bfloat16"}
    check_resume(small, tmp_path, options_of("adamw", tmp_path, device="cuda", prefix=target.prefix(), **options))


@on_targets("name", SOME_METHODS, ["muon", "restart_sltrain"], both_orders=False)
def test_stop_and_resume_in_bf16_gives_the_same_bits(target, name, small, tmp_path):
    options = options_of(name, tmp_path, dtype="bfloat16", device="cuda", prefix=target.prefix(), **DROPOUT)
    check_resume(small, tmp_path, options, stop=event_of(name) or 3)


@on_targets(
    "name, kind",
    list(zip(SOME_METHODS, cycle(DEGENERATE))),
    sample=[("galore", "zero"), ("fira_adamw", "rank_one")],
    both_orders=False,
)
def test_a_degenerate_gradient_leaves_sound_state(target, name, kind, small, tmp_path):
    check_degenerate_gradients(small, tmp_path, name, kind, device="cuda", prefix=target.prefix())


@on_targets(
    "name",
    ["schedule_free_adamw", "adam_mini", "lora", "adam8bit_per_layer"],
    ["schedule_free_adamw"],
    both_orders=False,
)
def test_a_method_that_stores_all_in_bf16_agrees_with_the_cpu(target, name, small, tmp_path):
    narrow = dict.fromkeys(["dtype", "state_dtype", "grad_dtype"], "bfloat16") | {"master_weights": "false"}
    options = options_of(name, tmp_path, **two_rows(name), **narrow)
    small.train(tmp_path / "found", **options, device="cuda", prefix=target.prefix())
    small.train(tmp_path / "expected", **options, device="cpu")
    check_losses(tmp_path / "found", tmp_path / "expected", "bfloat16")
