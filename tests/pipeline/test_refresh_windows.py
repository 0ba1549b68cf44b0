"""Under --project_early, whole gradients are taken a window of blocks at a time."""

import json

import numpy as np
import pytest
from support.bad_gradient import spoil_the_gradient_of_up_proj
from support.comparisons import check_follows_with_state, check_same_values
from support.methods import DROPOUT, SHARDINGS, mixed_groups, options_of
from support.programs import FULL, run
from support.results import checkpoint_arrays, update_metrics

EARLY = {"project_early": "true"}
DEEP = {"num_hidden_layers": 6}
TIED = DEEP | {"tie_word_embeddings": True}
ONE, SEVERAL = {"batch_size": 7}, {"batch_size": 2}


def plan(small, ranks, **options):
    arguments = small.arguments(None, {"device": "cpu"} | options)
    return json.loads(run("lm-train", "--plan", "--json", *arguments, f"--ranks={ranks}").stdout)


SETTINGS = {
    "clipped": ("galore_adamw", {"model": TIED, "grad_clipping": 0.3}),
    "groups": ("golore_adamw", mixed_groups("golore_adamw") | {"model": DEEP, "grad_clipping": 0}),
    "float16": ("golore_sgd", {"model": DEEP, "grad_clipping": 0, "dtype": "float16", "update_proj_gap": 100}),
}
CASES = [("clipped", SEVERAL, "full"), ("groups", ONE, "optimizer"), ("float16", SEVERAL, "none")]
CASES += [(s, b, m) for s in SETTINGS for b in (ONE, SEVERAL) for m in SHARDINGS if (s, b, m) not in CASES]


@pytest.mark.parametrize(("setting", "batch", "sharding"), CASES if FULL else CASES[:3], ids=str)
def test_windows_follow_the_plain_run(setting, batch, sharding, runs):
    name, options = SETTINGS[setting]
    found = runs.train(name, **options, **DROPOUT, **EARLY, **batch, sharding=sharding, ranks=2)
    check_follows_with_state(found, runs.reference(name, **options, **DROPOUT), options.get("dtype", "float32"))
    if setting == "clipped":
        assert all(line["gradnorm"] > options["grad_clipping"] for line in update_metrics(found))


@pytest.mark.parametrize("batch", [ONE, SEVERAL], ids=str)
def test_more_memory_saves_passes_and_changes_no_value(batch, small, runs, tmp_path):
    options = {"model": DEEP, "grad_clipping": 0, "dtype": "bfloat16", "state_dtype": "bfloat16"} | batch | EARLY
    least, ample = (
        plan(small, 1, **options_of("golore_adamw", tmp_path, **options, refresh_memory=m)) for m in (0, "1G")
    )
    assert least["passes_at_refresh"] > ample["passes_at_refresh"] == 1
    assert least["memory"]["gradients"] < ample["memory"]["gradients"] / 2
    check_same_values(*(runs.train("golore_adamw", **options, **DROPOUT, refresh_memory=m) for m in (0, "1G")))


@pytest.mark.parametrize("batch", [ONE, SEVERAL], ids=str)
def test_a_refresh_that_overflows_changes_no_state(batch, runs):
    """GoLore's refresh moves the momentum. The loss scale doubles until the lowest blocks overflow."""
    scaling = {"dtype": "float16", "loss_scale": 2**13, "loss_scale_window": 1, "num_training_steps": 8}
    found = runs.reference("golore_adamw", model=DEEP, update_proj_gap=1, grad_clipping=0, **scaling, **batch, **EARLY)
    skipped = np.flatnonzero(np.diff([line.get("skipped_updates", 0) for line in update_metrics(found)])) + 2
    assert len(skipped) > 0
    for step in skipped:
        before, after = (checkpoint_arrays(found, k, "optimizer") for k in (step - 1, step))
        assert any(before[name].any() for name in before)
        assert [name for name in before if not np.array_equal(before[name], after[name])] == []


@pytest.mark.parametrize(("batch", "layer"), [(SEVERAL, 5), (ONE, 0)], ids=str)
def test_an_overflow_in_the_last_window_alone_changes_no_state(batch, layer, small, tmp_path):
    """The fifth step has a refresh, and only one weight's gradient overflows in it."""
    options = options_of("golore_adamw", tmp_path, model=DEEP, grad_clipping=0, **batch, **EARLY)
    small.train(tmp_path / "run", **options, stop_after=4, status=75)
    spoil_the_gradient_of_up_proj(tmp_path / "run/model_4", layer)
    before = checkpoint_arrays(tmp_path / "run", 4, "optimizer")
    assert f"layers.{layer}.mlp.up_proj" in small.train(tmp_path / "run", **options, stop_after=5, status=75).stderr
    after = checkpoint_arrays(tmp_path / "run", 5, "optimizer")
    assert [name for name in before if not np.array_equal(before[name], after[name])] == []


TRAFFIC = [("golore_adamw", 0, SEVERAL, "full"), ("galore_adamw", 1, SEVERAL, "full"), ("golore_adamw", 0, ONE, "full")]
TRAFFIC += [
    (n, c, b, m) for n, c in (("golore_adamw", 0), ("galore_adamw", 1)) for b in (ONE, SEVERAL) for m in SHARDINGS[:2]
]


@pytest.mark.parametrize(("name", "clipping", "batch", "sharding"), TRAFFIC if FULL else TRAFFIC[:2], ids=str)
def test_the_plan_counts_the_repeated_passes_traffic(name, clipping, batch, sharding, small, tmp_path):
    options = options_of(name, tmp_path, model=DEEP, layout="stream", num_training_steps=2, grad_clipping=clipping)
    options |= EARLY | batch | {"sharding": sharding}
    planned = plan(small, 2, **options)
    small.train(tmp_path / "run", 2, **options)
    sent = [line["bytes_sent"] for line in update_metrics(tmp_path / "run")]
    assert sent == [planned["bytes_sent_at_refresh"], planned["bytes_sent"]]


@pytest.mark.parametrize("batch", [{"batch_size": 1}, ONE][: 2 if FULL else 1], ids=str)
def test_windows_work_in_groups_of_ranks(batch, small, runs, tmp_path):
    options = {"model": DEEP, "grad_clipping": 0, "layout": "stream"}
    hybrid = EARLY | batch | {"shard_group_size": 2}
    found = runs.train("golore_adamw", **options, **hybrid, ranks=4)
    check_follows_with_state(found, runs.reference("golore_adamw", **options), "float32")
    planned = plan(small, 4, **options_of("golore_adamw", tmp_path, **options, **hybrid))
    sent = [line["bytes_sent"] for line in update_metrics(found)]
    assert sent[:2] == [planned["bytes_sent_at_refresh"], planned["bytes_sent"]]
