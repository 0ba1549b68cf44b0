"""Qwen3, OLMo 2 and SmolLM3 train under activation checkpointing, resuming and sharding as a LLaMA does."""

import json
from itertools import cycle, product

import pytest
from support.comparing import compare
from support.comparisons import check_follows_with_state, check_same_bits
from support.device_runs import check_resume
from support.families import FAMILIES, SHARDED_FAMILIES, YARN, family_model
from support.methods import DROPOUT, LAYER_FORMS, ONE_PASS, UPDATES, options_of
from support.programs import FULL
from support.results import checkpoint_weights
from support.sampling import in_turn
from support.small_run import CONFIG

FORMS = list(product(FAMILIES, LAYER_FORMS) if FULL else zip(cycle(FAMILIES), LAYER_FORMS))


@pytest.mark.parametrize(("family", "form"), FORMS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_activation_checkpointing_changes_no_bit(family, form, dtype, runs):
    options = DROPOUT | {"model": family_model(family), "dtype": dtype}
    for level in ("cheap", "block"):
        check_same_bits(runs.train(form, **options, activation_checkpointing=level), runs.train(form, **options))


@pytest.mark.quick
@pytest.mark.parametrize(("family", "dtype"), in_turn(FAMILIES, "float32", "bfloat16"))
def test_stop_and_resume_gives_the_same_bits(family, dtype, small, tmp_path):
    check_resume(small, tmp_path, options_of("adamw", tmp_path, model=family_model(family), dtype=dtype, **DROPOUT))


@pytest.mark.parametrize("method", ["adamw", "galore_adamw", "muon", "lora"] if FULL else ["adamw"])
@pytest.mark.parametrize(("family", "sharding", "ranks"), SHARDED_FAMILIES)
def test_every_sharding_mode_follows_one_rank(family, sharding, ranks, method, runs):
    options = runs.evaluating() | {"model": family_model(family)}
    expected = runs.reference(method, **options)
    check_follows_with_state(runs.train(method, **options, sharding=sharding, ranks=ranks), expected, "float32")
    first, last = (checkpoint_weights(expected, step) for step in (1, UPDATES))
    norms = [name for name in first if name.endswith("norm.weight")]
    assert len(norms) == (7 if family == "smollm3" else 13)
    assert all((first[name] == 1).all() and (last[name] != 1).all() for name in norms)


@pytest.mark.parametrize("family", FAMILIES)
def test_per_layer_updates_change_no_bit(family, runs):
    options = ONE_PASS | {"model": family_model(family)}
    check_same_bits(runs.train("adamw", **options, per_layer="true"), runs.train("adamw", **options))


def config_file(path, **keys):
    path.write_text(json.dumps(CONFIG | keys))
    return path


def test_compare_pools_only_runs_of_one_function(small, tmp_path):
    """The last three have exactly a LLaMA's tensors, and swish is another name for silu."""
    smollm3 = {"model_type": "smollm3", "tie_word_embeddings": False, "rope_theta": 10000}
    models = {
        "llama-1": {},
        "llama-2": {"hidden_act": "swish"},
        "qwen3": {"model_type": "qwen3", "head_dim": 10},
        "olmo2": {"model_type": "olmo2", "rms_norm_eps": 1e-6},
        "first": smollm3 | {"no_rope_layers": [0, 1]},
        "second": smollm3 | {"no_rope_layers": [1, 0]},
        "yarn": {"rope_scaling": YARN},
    }
    for seed, (name, keys) in enumerate(models.items()):
        path = config_file(tmp_path / "model.json", **keys)
        small.train(tmp_path / name, model_config=path, seed=seed, num_training_steps=3)
    rows, _ = compare(*(tmp_path / name for name in models))
    assert {row["run"]: int(row["seeds"]) for row in rows} == {"llama-*": 2} | dict.fromkeys(list(models)[2:], 1)


@pytest.mark.parametrize(
    ("first", "change", "key"),
    [
        ({"model_type": "qwen3", "head_dim": 10, "rms_norm_eps": 1e-6}, {"model_type": "olmo2"}, "model_type"),
        ({"model_type": "smollm3"}, {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ({"rope_scaling": YARN}, {"rope_scaling": YARN | {"truncate": False}}, "rope_scaling"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, {"max_position_embeddings": 99}, "rope_scaling"),
    ],
)
def test_a_resume_refuses_another_function(first, change, key, small, tmp_path):
    path = config_file(tmp_path / "model.json", **first)
    small.train(tmp_path / "run", model_config=path, stop_after=1, status=75)
    small.refuse(tmp_path / "run", [f"{key} differs"], model_config=config_file(path, **first | change))


def test_the_interval_decides_for_layers_that_a_flag_adds(small, tmp_path):
    path = config_file(tmp_path / "model.json", model_type="smollm3", no_rope_layers=[0, 1], no_rope_layer_interval=3)
    small.train(tmp_path / "run", model_config=path, no_of_decoder_layers=4, stop_after=1, status=75)
    assert json.loads((tmp_path / "run/model_1/config.json").read_text())["no_rope_layers"] == [0, 1, 0, 1]


def test_a_run_resumes_when_a_flag_leaves_no_layer_with_a_window(small, tmp_path):
    path = config_file(tmp_path / "model.json", model_type="qwen2", use_sliding_window=True, max_window_layers=1)
    small.train(tmp_path / "run", model_config=path, no_of_decoder_layers=1, stop_after=1, status=75)
    assert "resuming from" in small.train(tmp_path / "run", model_config=path, no_of_decoder_layers=1).stderr
