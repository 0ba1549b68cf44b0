"""--activation_checkpointing changes no bit."""

import pytest
from support.comparisons import check_same_bits
from support.device_runs import DTYPES
from support.methods import DROPOUT, LAYER_FORMS, ONE_PASS, deep_model
from support.results import resolved_options
from support.sampling import in_turn, sample

LEVELS = ["cheap", "block"]


def check_levels(runs, name, **changes):
    options = {"model": deep_model(name), **DROPOUT, **runs.evaluating(), **changes}
    for level in LEVELS:
        check_same_bits(runs.train(name, **options, activation_checkpointing=level), runs.train(name, **options))


@pytest.mark.parametrize(("name", "dtype"), in_turn(LAYER_FORMS, *DTYPES))
def test_each_form_of_layer(name, dtype, runs):
    check_levels(runs, name, dtype=dtype, loss_scale=1024 if dtype == "float16" else None)


OTHERS = {
    "projected_and_sharded": ONE_PASS | {"project_early": "true", "per_layer": "true", "sharding": "full", "ranks": 2},
    "no_dropout": {"dropout": 0, "attn_dropout": 0, "layout": "pack"},
}


@pytest.mark.parametrize("other", sample(OTHERS, 2))
def test_beside_other_options(other, runs):
    check_levels(runs, "galore_adamw", **OTHERS[other])


@pytest.mark.parametrize(
    ("words", "level"),
    [
        ("", "none"),
        ("--activation_checkpointing --seed 1", "block"),
        ("--activation_checkpointing True", "block"),
        ("--activation_checkpointing cheap", "cheap"),
        ("--gradient_checkpointing 1", "block"),
        ("--gradient_checkpointing 0", "none"),
    ],
)
def test_its_spellings(words, level, small):
    assert resolved_options(*small.arguments("run", {}), *words.split())["activation_checkpointing"] == level
