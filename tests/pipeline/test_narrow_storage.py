"""Weights without an fp32 master copy, and optimizer state in bf16."""

from itertools import cycle, product

import numpy as np
import pytest
from support.comparisons import check_losses, check_same_values
from support.device_runs import check_resume
from support.methods import DROPOUT, METHODS, ONE_PASS, SHARDINGS, UPDATES, deep_model, event_of, options_of
from support.results import checkpoint_arrays, checkpoint_weights
from support.sampling import in_turn, sample

BF16 = {"dtype": "bfloat16"}
NARROW = {"weights": {"master_weights": "false"}, "optimizer": {"state_dtype": "bfloat16"}}
NARROW["both"] = NARROW["weights"] | NARROW["optimizer"]


def wider_than_bf16(save_dir, kind):
    """Single values, scales, Adam-mini's shared moments, and Gram matrices and their bases stay in fp32.
    Schedule-Free's training weights lie in the optimizer's files, and are stored as weights are."""
    arrays = checkpoint_arrays(save_dir, UPDATES, kind)
    arrays = {name: array for name, array in arrays.items() if not name.endswith("training_weight")}
    floats = {name: a for name, a in arrays.items() if a.dtype == np.float32 and (a.size > 1 or kind == "weights")}
    kept = {name.replace("_gram", part) for name in floats if name.endswith("_gram") for part in ("_gram", "_basis")}
    floats = {name: a for name, a in floats.items() if name not in kept}
    return [
        name
        for name, a in floats.items()
        if (a.view(np.uint32) & 0xFFFF).any() and not name.endswith(("scales", "_mean"))
    ]


@pytest.mark.parametrize(("name", "narrow"), in_turn(sample(METHODS, 3, first=2), *NARROW))
def test_a_method_follows_its_bf16_run_and_saves_bf16_values(name, narrow, runs):
    found = runs.train(name, **BF16, **NARROW[narrow])
    check_losses(found, runs.train(name, **BF16), "bfloat16")
    for kind in ("weights", "optimizer"):
        wide = wider_than_bf16(found, kind)
        assert wide == [] if narrow in (kind, "both") else wide


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_new_projector_is_used_before_it_is_rounded(ranks, runs):
    """A gradient's projection onto its own singular vectors on both sides is diagonal. Vectors in bf16 would put about
    2^-9 of it beside the diagonal."""
    options = {"num_training_steps": 1, "warmup_steps": 0, "ranks": ranks} | BF16 | NARROW["optimizer"]
    state = checkpoint_arrays(runs.train("galore", **options), 1, "optimizer")
    moments = [array for name, array in state.items() if "_proj" in name and name.endswith("exp_avg")]
    assert len(moments) == 7
    for m in moments:
        assert np.abs(m - np.diag(np.diag(m))).max() < 1e-5 * np.abs(m).max()


def test_steps_far_below_the_spacing_move_the_gains_as_far_on_average(runs):
    """The spacing is 2^-8 below 1 and 2^-7 above, so rounding to the nearest would leave every gain at 1."""
    updates, model = 60, {"hidden_size": 128, "intermediate_size": 16, "num_hidden_layers": 6}
    options = BF16 | {"model": model, "lr": 2e-4, "num_training_steps": updates, "total_batch_size": 3}

    def movement(**changes):
        weights = checkpoint_weights(runs.train("adamw", **options, **changes), updates)
        return np.concatenate([array - 1 for name, array in weights.items() if "norm" in name])

    exact, rounded = movement(), movement(**NARROW["weights"])
    assert rounded @ exact / (exact @ exact) == pytest.approx(1, abs=0.1)
    assert abs(np.mean(rounded - exact)) < 0.15 * np.abs(exact).mean()


@pytest.mark.parametrize("name", sample(METHODS, 9, first=8))
def test_a_resume_gives_the_same_bits(name, small, tmp_path):
    options = options_of(name, tmp_path, **BF16, **NARROW["both"])
    check_resume(small, tmp_path, options, stop=(event_of(name) or 4) - 1)


WAYS = list(product([None, "true"], SHARDINGS[::-1]))


@pytest.mark.parametrize(("name", "way"), sample(zip(METHODS, cycle(WAYS)), 7, first=1), ids=str)
def test_no_mode_changes_a_draw(name, way, runs):
    """With one row, the other rank adds zeros, so no sum rounds differently."""
    options = {"model": deep_model(name), "total_batch_size": 1, "layout": "stream"}
    options |= BF16 | NARROW["both"] | ONE_PASS | DROPOUT
    check_same_values(
        runs.train(name, **options, per_layer=way[0], sharding=way[1], ranks=2), runs.train(name, **options)
    )


@pytest.mark.parametrize("dtype", [None, "float32", "float16"])
def test_weights_without_masters_must_be_bf16(dtype, small, tmp_path):
    small.refuse(tmp_path / "run", saying=["--master_weights", "--dtype bfloat16"], dtype=dtype, **NARROW["weights"])
    assert not (tmp_path / "run").exists()
