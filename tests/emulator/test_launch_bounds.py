"""No method loses to its launch count: at 8 layers, every registered optimizer adds at most 100 launches to AdamW's
step, and every form of layer takes at most 2.25 times as many. cuSOLVER's own calls are not counted.

The optimizer runs after the host has waited for the gradient norm, so the GPU idles while its kernels are launched.
"""

import json
from collections import defaultdict
from functools import cache

import pytest
from support import emulated, traces
from support.methods import LAYER_FORMS, METHODS, ONE_PASS, add_unlisted_methods, registered
from support.programs import FULL, full_only
from support.results import update_metrics
from support.sampling import sample
from support.small_run import CONFIG

LAYERS, MOST_ADDED, MOST_TIMES = 8, 100, 2.25
SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 1}
SHAPE |= {"num_key_value_heads": 1}
# Moments of fewer than 4,096 values stay in fp32, and at this rank the smallest have as many.
EIGHT_BIT = {"rank": 64, "model": {"hidden_size": 64, "intermediate_size": 80}}
ONE_ROW = {"layout": "stream", "max_length": 4, "total_batch_size": 1, "batch_size": 1, "dtype": "bfloat16"}
ALL_BF16 = {"master_weights": "false", "state_dtype": "bfloat16"}
PERIODS = ("precondition_frequency", "update_proj_gap", "update_gap", "loro_period", "relora", "restart_every")
UNLISTED = add_unlisted_methods()
OPTIMIZERS = [name for name in registered("optimizer") if name not in UNLISTED]
ADDED_OPTIMIZERS = [name for name in registered("optimizer") if name in UNLISTED]
# The other names of --peft_model take the same step as one of these, unless they restart in it.
FORMS = [name for name in registered("peft_model") if FULL or name in LAYER_FORMS + UNLISTED]


@pytest.fixture(scope="module")
def trace(small, tmp_path_factory):
    def events_of(ranks=1, **options):
        folder = tmp_path_factory.mktemp("launches")
        (folder / "config.json").write_text(json.dumps(CONFIG | SHAPE | options.pop("model", {})))
        # Early streams would give the same calls, and take twice as long.
        prefix = emulated.prefix(trace=folder / "trace", streams="late", races="ignore", devices=ranks)
        small.train(folder / "run", ranks, model_config=folder / "config.json", prefix=prefix, **ONE_ROW | options)
        events_of.metrics = update_metrics(folder / "run")
        return [emulated.read_trace(folder / "trace", rank) for rank in range(ranks)]

    return events_of


def second_of_three_steps(events):
    """The steps are told apart by the first kernel that each launches once, which comes before its first matmul."""
    events, indices = traces.after_start(events), defaultdict(list)
    first_matmul = next(i for i, event in enumerate(events) if event["event"] == "matmul")
    for i, event in enumerate(events):
        if event["event"] == "launch":
            indices[event["name"]].append(i)
    _, start, end = next(at for at in indices.values() if len(at) == 3 and at[0] < first_matmul < at[1])
    return events[start:end]


@pytest.fixture(scope="module")
def launches(trace):
    @cache
    def in_a_step(name, **changes):
        """The launches of the second step, in which nothing is refreshed or merged."""
        options = {key: 100 if key in PERIODS else value for key, value in METHODS[name].items()}
        options |= (EIGHT_BIT if "8bit" in name else {}) | changes
        (events,) = trace(num_training_steps=3, **options)
        return traces.launches(second_of_three_steps(events))

    return in_a_step


@pytest.mark.parametrize("name", sample(OPTIMIZERS, 3, first=2) + ADDED_OPTIMIZERS)
def test_an_optimizer_adds_at_most_100_launches(launches, name):
    assert LAYERS < launches(name) <= launches("adamw") + MOST_ADDED


@pytest.mark.parametrize("name", sample(OPTIMIZERS, 6, first=9))
def test_that_holds_with_bf16_weights_and_state(launches, name, request):
    if name == "galore_adamw8bit_per_layer":
        request.applymarker(pytest.mark.xfail(strict=True, reason="it adds 109: each layer loads and stores copies"))
    assert LAYERS < launches(name, **ALL_BF16) <= launches("adamw") + MOST_ADDED


def test_adamw_steps_bf16_weights_and_state_in_one_pass(launches):
    assert launches("adamw", **ALL_BF16) <= launches("adamw")


@pytest.mark.parametrize("name", FORMS)
def test_a_form_of_layer_takes_at_most_9_launches_for_4(launches, name):
    """LoRA's and ReLoRA's rows have dropout, as their recipes do."""
    assert LAYERS < launches(name, train_scaling=None) <= MOST_TIMES * launches("adamw")


@pytest.mark.parametrize("name", ["lora", "sltrain"])
def test_it_does_with_a_trained_scale_in_place_of_dropout(launches, name):
    assert LAYERS < launches(name, train_scaling="true", lora_dropout=None) <= MOST_TIMES * launches("adamw")


@full_only
@pytest.mark.xfail(strict=True, reason="it takes 2.4 times AdamW's launches")
def test_lora_does_with_both(launches):
    assert launches("lora", train_scaling="true", lora_dropout=0.1) <= MOST_TIMES * launches("adamw")


@pytest.mark.parametrize("options", [{}, ONE_PASS | {"per_layer": "true"}], ids=["whole", "per_layer"])
def test_a_refresh_waits_once_for_a_batch_of_matrices(trace, options):
    def waits(gap):
        (events,) = trace(optimizer="galore_adamw", rank=4, update_proj_gap=gap, num_training_steps=2, **options)
        assert ("refresh_seconds" in trace.metrics[1]) == (gap == 1)
        return sum(event["event"] == "wait" for event in events)

    assert waits(gap=1) - waits(gap=100) <= (LAYERS if options else 1)


def matmuls_of(events, **sides):
    matmuls = [e for e in traces.after_start(events) if e["event"] == "matmul"]
    return sum(e.get("batch", 1) for e in matmuls if all(e[side] == size for side, size in sides.items()))


@pytest.mark.parametrize(
    ("options", "sides", "expected"),
    [
        # Only Muon squares a 32 x 32 matrix, which it does five times for each of the 7 x 2 matrices in each of the
        # two steps. The attention's four matrices take ten more matmuls of that shape.
        ({"optimizer": "muon"}, {"m": 32, "n": 32, "k": 32}, 2 * 2 * (7 * 5 + 4 * 10)),
        # Only a merge sums over exactly the rank, since the passes pad it.
        ({"peft_model": "relora", "rank": 5, "relora": 1}, {"k": 5}, 2 * 7),
        # Only SOAP's refresh, in step 3, multiplies 48 x 48 matrices, which it does twice for each of the MLP's 3 x 2.
        ({"optimizer": "soap", "precondition_frequency": 1, "num_training_steps": 3}, dict.fromkeys("mnk", 48), 12),
    ],
    ids=["muon", "relora", "soap"],
)
def test_costly_work_on_a_matrix_is_done_by_one_rank(trace, options, sides, expected):
    two_layers = {"model": {"num_hidden_layers": 2}, "num_training_steps": 2, "total_batch_size": 2}
    counts = [matmuls_of(events, **sides) for events in trace(ranks=2, **two_layers | options)]
    assert sum(counts) == expected and max(counts) <= 0.6 * expected
