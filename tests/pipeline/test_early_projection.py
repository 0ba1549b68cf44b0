"""--project_early gives the plain run's weights, from the projected gradient alone."""

from itertools import product

import numpy as np
import pytest
from support.comparisons import check_follows_with_state
from support.device_runs import check_resume
from support.methods import ALWAYS_PER_LAYER, DROPOUT, ONE_PASS, OPTIMIZERS, SHARDINGS, deep_model, options_of
from support.programs import FULL
from support.results import checkpoint_state, update_metrics
from support.sampling import in_turn, sample

PROJECTING = [name for name in OPTIMIZERS if name.startswith(("galore", "golore"))]
PROJ_TYPES = ["std", "full", "left", "right", "reverse_std"]
EARLY = {"project_early": "true"}
REFRESHES, BETA1 = [1, 5], 0.9


def setting(name, **changes):
    return {"model": deep_model(name), "grad_clipping": 0, **DROPOUT, **changes}


@pytest.mark.parametrize(("name", "proj_type"), in_turn(PROJECTING, *PROJ_TYPES))
def test_it_follows_the_plain_run(name, proj_type, runs):
    options = setting(name, proj_type=proj_type)
    accumulation = {} if name in ALWAYS_PER_LAYER else {"batch_size": 2}
    found = runs.train(name, **options, **accumulation, **EARLY)
    check_follows_with_state(found, runs.reference(name, **options), "float32")


WAYS = {"accumulating": {"batch_size": 2}, "per_layer": ONE_PASS | {"per_layer": "true"}}
DIVIDED = list(product([("galore_adamw", "std"), ("golore_adamw", "full")], ["float32", "bfloat16"], WAYS, SHARDINGS))


@pytest.mark.parametrize(("method", "dtype", "way", "sharding"), sample(DIVIDED, 7, first=2), ids=str)
def test_it_follows_on_several_ranks_and_sends_less(method, dtype, way, sharding, runs):
    """bf16 has one refresh: its noise can turn a later basis's vectors, or flip their signs, under the old moments.
    Its epsilon is above that noise, or Adam would turn the sign of a gradient near 0 into a whole step."""
    name, proj_type = method
    options = setting(name, proj_type=proj_type, dtype=dtype) | (
        {"update_proj_gap": 100, "adam_eps": 1e-2} if dtype == "bfloat16" else {}
    )
    found = runs.train(name, **options | WAYS[way], **EARLY, sharding=sharding, ranks=2)
    check_follows_with_state(found, runs.reference(name, **options), dtype)
    if way == "per_layer":  # otherwise the updates differ in their count of micro-batches
        sent = [line["bytes_sent"] for line in update_metrics(found)]
        assert max(sent[1:4]) < sent[0]


def test_the_projected_norm_has_its_own_name(runs):
    """Adam's first moment shows each gradient as the optimizer saw it."""
    plain = runs.reference("galore_adamw", **setting("galore_adamw", proj_type="std"))
    for line in update_metrics(runs.train("galore_adamw", **setting("galore_adamw"), **EARLY)):
        step = line["update_step"]
        assert ("gradnorm" in line, "projected_gradnorm" in line) == (step in REFRESHES, step not in REFRESHES)
        if step not in REFRESHES:
            before, after = checkpoint_state(plain, step - 1), checkpoint_state(plain, step)
            norms = [np.linalg.norm(after[p]["exp_avg"] - BETA1 * before[p]["exp_avg"]) / (1 - BETA1) for p in after]
            assert line["projected_gradnorm"] == pytest.approx(np.linalg.norm(norms), rel=1e-4)


RESUMED = [("galore_adamw", "float32", "none", 1), ("golore_adamw", "bfloat16", "full", 2)]
RESUMED += [("galore_adamw8bit_per_layer", "bfloat16", "none", 1), ("galore_adafactor", "float32", "optimizer", 3)]


@pytest.mark.parametrize(("name", "dtype", "sharding", "ranks"), RESUMED if FULL else RESUMED[:2])
def test_a_resume_between_refreshes_gives_the_same_bits(name, dtype, sharding, ranks, small, tmp_path):
    options = setting(name, dtype=dtype, sharding=sharding, ranks=ranks, **EARLY)
    check_resume(small, tmp_path, options_of(name, tmp_path, **options), stop=2)


@pytest.mark.parametrize("name", sample([name for name in OPTIMIZERS if name not in PROJECTING], 2, first=1))
def test_a_method_that_needs_the_whole_gradient_is_refused(name, small, tmp_path):
    options = options_of(name, tmp_path, grad_clipping=0, **EARLY)
    small.refuse(tmp_path / "run", saying=["--project_early", name, "whole gradient"], **options)


def test_layers_of_factors_are_refused(small, tmp_path):
    options = options_of("galore_adamw", tmp_path, peft_model="low-rank", **EARLY)
    small.refuse(tmp_path / "run", saying=["--project_early", "low-rank"], **options)
    assert not (tmp_path / "run").exists()
