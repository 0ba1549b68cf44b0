"""Biases are trained by every method, however the ranks divide the model."""

from itertools import cycle

import pytest
from support.comparisons import check_follows_with_state
from support.methods import METHODS, ONE_PASS, SHARDINGS, UPDATES
from support.programs import FULL
from support.results import checkpoint_weights
from support.sampling import sample

# A key's bias acts only as RoPE turns it. With a low base every pair turns, and no gradient is mere rounding.
QWEN2 = {"model_type": "qwen2", "rope_theta": 5, "num_hidden_layers": 3}
ALL_BIASES = {"attention_bias": True, "mlp_bias": True, "rope_theta": 5, "num_hidden_layers": 3}
MODES = [(name, sharding) for name in METHODS for sharding in SHARDINGS]


def check_biases_train(runs, name, sharding, model, count, **options):
    expected = runs.reference(name, model=model, **options)
    first, last = (checkpoint_weights(expected, step) for step in (1, UPDATES))
    biases = [key for key in first if key.endswith(".bias")]
    assert len(biases) == count
    assert all(last[key].ndim == 1 and not first[key].any() and last[key].all() for key in biases)
    found = runs.train(name, model=model, **options, sharding=sharding, ranks=2)
    check_follows_with_state(found, expected, "float32")


@pytest.mark.parametrize(("name", "sharding"), MODES if FULL else sample(zip(METHODS, cycle(SHARDINGS)), 4, first=1))
def test_qwen2(name, sharding, runs):
    check_biases_train(runs, name, sharding, QWEN2, 9)


@pytest.mark.parametrize(
    ("name", "options"),
    [("golore", {}), ("galore_adamw", ONE_PASS | {"project_early": "true"})],
    ids=["golore", "early"],
)
def test_a_bias_in_every_projection(name, options, runs):
    check_biases_train(runs, name, "full", ALL_BIASES, 21, **options)
