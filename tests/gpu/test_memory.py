"""The options that save memory, on one device."""

from itertools import cycle

from support.comparisons import check_follows_with_state, check_losses, check_same_bits
from support.cuda_target import on_targets
from support.device_runs import DTYPES, check_resume
from support.families import FAMILIES, family_model
from support.methods import DROPOUT, LAYER_FORMS, ONE_PASS, options_of, two_rows

# With heads of 32, the 16-bit types take the tensor cores.
MODEL = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
NARROW = {"master_weights": "false", "state_dtype": "bfloat16"}


def tiny(name):
    return {"model": MODEL} | two_rows(name) | ONE_PASS | DROPOUT


@on_targets("name, dtype", list(zip(LAYER_FORMS, cycle(DTYPES))), [("lora", "bfloat16")], both_orders=False)
def test_activation_checkpointing_changes_no_bit(target, name, dtype, runs):
    options = (
        tiny(name) | target.launch(sums="varied") | {"dtype": dtype, "loss_scale": 1024 if dtype == "float16" else None}
    )
    for level in ("cheap", "block"):
        check_same_bits(runs.train(name, **options, activation_checkpointing=level), runs.train(name, **options))


@on_targets("family", FAMILIES, ["olmo2"], both_orders=False)
def test_activation_checkpointing_changes_no_bit_of_a_family(target, family, runs):
    options = tiny("adamw") | target.launch(sums="varied") | {"dtype": "bfloat16"}
    options["model"] = family_model(family, **MODEL, head_dim=32)
    for level in ("cheap", "block"):
        check_same_bits(runs.train("adamw", **options, activation_checkpointing=level), runs.train("adamw", **options))


@on_targets("name", ["galore_adamw", "adam8bit", "loro_optimizer"], ["galore_adamw"], both_orders=False)
def test_per_layer_updates_change_only_the_rounding_of_batched_matmuls(target, name, runs):
    options = (
        tiny(name)
        | target.launch(sums="varied")
        | {"dtype": "float32", "proj_type": "std" if "galore" in name else None}
    )
    check_follows_with_state(runs.train(name, **options, per_layer="true"), runs.reference(name, **options), "float32")
    options["optimizer_batch_memory"] = None if name == "adam8bit" else 0
    check_same_bits(runs.train(name, **options, per_layer="true"), runs.reference(name, **options))


PROJECTIONS = [
    ("galore_adamw", "std", "float32"),
    ("golore_adamw", "full", "float32"),
    ("golore_sgd", "std", "bfloat16"),
]


@on_targets("name, proj_type, dtype", PROJECTIONS, PROJECTIONS[:1], both_orders=False)
def test_early_projection_follows_the_plain_run(target, name, proj_type, dtype, runs):
    options = tiny(name) | target.launch() | {"dtype": dtype, "proj_type": proj_type}
    check_follows_with_state(runs.train(name, **options, project_early="true"), runs.reference(name, **options), dtype)


WINDOWS = [("galore_adamw", 1), ("golore_adamw", 2)]


@on_targets("name, batch_size", WINDOWS, WINDOWS[:1], both_orders=False)
def test_a_refresh_in_several_windows_follows_the_plain_run(target, name, batch_size, runs):
    options = tiny(name) | {"model": MODEL | {"num_hidden_layers": 3}, "dtype": "float32", "num_training_steps": 2}
    found = runs.train(name, **options | target.launch() | {"batch_size": batch_size}, project_early="true")
    check_follows_with_state(found, runs.reference(name, **options), "float32")


@on_targets("name", ["galore_adamw8bit_per_layer", "relora"], ["galore_adamw8bit_per_layer"], both_orders=False)
def test_bf16_weights_and_state_follow_the_cpu_and_resume_to_the_same_bits(target, name, runs, small, tmp_path):
    options = tiny(name) | NARROW | {"dtype": "bfloat16"}
    check_resume(small, tmp_path, options_of(name, tmp_path, **options, **target.launch()))
    on_cpu = runs.train(name, **options, val_data_path=small.validation, eval_max_tokens=200, eval_every=4)
    check_losses(tmp_path / "straight", on_cpu, "bfloat16")
