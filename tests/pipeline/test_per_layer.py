"""Per-layer updates take the same steps as ordinary ones, and refuse what could not be exact."""

import json
import re
from itertools import cycle, product

import pytest
from support.bad_gradient import check_bad_gradient
from support.comparisons import check_follows_with_state, check_losses, check_same_bits
from support.methods import ALWAYS_PER_LAYER, DROPOUT, METHODS, ONE_PASS, SHARDINGS, deep_model, options_of
from support.programs import run
from support.sampling import in_turn, sample


def setting(name, **changes):
    return {"model": deep_model(name), **ONE_PASS, **DROPOUT, **changes}


def ordinary(name, runs, **changes):
    changes |= {"optimizer": name.removesuffix("_per_layer")} if name in ALWAYS_PER_LAYER else {}
    return runs.reference(name, **setting(name, **changes))


@pytest.mark.parametrize(("name", "dtype"), in_turn(sample(METHODS, 3, first=1), "float32", "bfloat16"))
def test_one_rank_changes_no_bit(name, dtype, runs):
    found = runs.train(name, **setting(name, dtype=dtype), per_layer="true")
    check_same_bits(found, ordinary(name, runs, dtype=dtype))


@pytest.mark.parametrize(
    ("case", "ranks"), sample(zip(product(METHODS, SHARDINGS), cycle([2, 2, 3, 2])), 29, 21), ids=str
)
def test_several_ranks_follow_one(case, ranks, runs):
    name, sharding = case
    found = runs.train(name, **setting(name), per_layer="true", sharding=sharding, ranks=ranks)
    check_follows_with_state(found, ordinary(name, runs, dtype="float32"), "float32")


@pytest.mark.parametrize("name", ["adamw", *ALWAYS_PER_LAYER])
@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"batch_size": 2, "total_batch_size": 8}, ["accumulation", "--batch_size 8"]),
        ({"batch_size": 2, "total_batch_size": None, "gradient_accumulation": 4}, ["accumulation"]),
        ({"grad_clipping": 1}, ["global norm", "--grad_clipping 0"]),
        ({"dtype": "float16"}, ["overflow", "bfloat16"]),
    ],
    ids=["accumulation", "accumulation_by_name", "clipping", "float16"],
)
def test_what_cannot_be_exact_is_refused_with_the_reason(name, changes, saying, small, tmp_path):
    flag, cause = ({}, name) if name in ALWAYS_PER_LAYER else ({"per_layer": "true"}, "--per_layer")
    small.refuse(tmp_path / "run", saying=[cause, *saying], **options_of(name, tmp_path, **ONE_PASS | flag | changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "batch",
    [
        {"batch_size": 2, "total_batch_size": None, "gradient_accumulation": 4},
        {"batch_size": 2, "total_batch_size": 8, "gradient_accumulation": 4},
        {"micro_batch_size": 2, "total_batch_size": 8},
    ],
    ids=["accumulation", "both_ways", "micro_batch_size"],
)
def test_the_flags_that_a_refusal_names_keep_the_rows_and_are_accepted(batch, small, tmp_path):
    options = options_of("adamw", tmp_path, **ONE_PASS | batch, per_layer="true", num_training_steps=2)
    line = small.refuse(tmp_path / "run", saying=["accumulation"], **options)
    advice = dict(re.findall(r"give --(\w+) (\d+)", line)) | dict.fromkeys(re.findall(r"no --(\w+)", line))
    small.train(tmp_path / "run", **options | advice)
    assert json.loads((tmp_path / "run" / "settings.json").read_text())["options"]["total_batch_size"] == 8


def test_settings_replay_on_fewer_ranks(runs, tmp_path):
    """The default micro-batch is a rank's rows, so it must not be inherited."""
    first = runs.train("adamw", **ONE_PASS, per_layer="true", ranks=2)
    run("lm-train", "--config", first / "settings.json", "--save_dir", tmp_path)
    check_losses(tmp_path, first, "float32")


DIVISIONS = [("none", 1), ("full", 2), ("optimizer", 2), ("none", 2)]


@pytest.mark.parametrize(("name", "division"), in_turn(["galore_adamw8bit_per_layer", "sltrain"], *DIVISIONS), ids=str)
def test_a_gradient_that_is_not_finite_is_named_and_nothing_is_saved(name, division, small, tmp_path):
    """The layers above it have taken their step by then."""
    options = options_of(name, tmp_path, **setting(name), per_layer="true", sharding=division[0], ranks=division[1])
    check_bad_gradient(small, tmp_path, options)
