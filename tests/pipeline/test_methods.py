"""What every method must do. A new one runs with its default options until support/methods.py has a row for it.

A new method also needs its state's size in support/state_sizes.py. It must then learn, move every trained tensor,
follow fp32 in bf16, export, and survive zero, rank-one and non-finite gradients. It must resume with the same bytes
just before, on and just after a refresh, merge, reset or restart.
"""

from dataclasses import dataclass
from functools import cache
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pytest
from support.bad_gradient import check_bad_gradient
from support.device_runs import check_resume
from support.method_checks import DEGENERATE, check_degenerate_gradients, check_finite
from support.methods import (
    ALWAYS_PER_LAYER,
    DROPOUT,
    LENGTH,
    METHODS,
    OPTIMIZERS,
    PEFT_MODELS,
    UNMERGEABLE,
    UPDATES,
    add_unlisted_methods,
    event_of,
    options_of,
    registered,
)
from support.programs import FULL, run
from support.results import checkpoint_state, checkpoint_weights, evaluate, update_metrics, weight_errors
from support.samples import byte_sample
from support.sampling import in_turn, quick_if, sample
from support.small_run import folder_bytes, metrics
from support.state_sizes import state_bytes

EVALUATED = 200  # targets
UNLISTED = add_unlisted_methods()

IN_BF16 = sample(METHODS, 3)
IN_FP16 = [name for name in sample(METHODS, 19, first=6) if name not in ALWAYS_PER_LAYER]
TYPED = [(name, "bfloat16") for name in IN_BF16] + [
    (name, "float32") for name in METHODS if FULL or name not in IN_BF16
]


@dataclass
class Run:
    save_dir: Path
    options: dict


@pytest.fixture(scope="module")
def straight(small, tmp_path_factory):
    """Gives a method's unbroken run, which has dropout and saves after every update."""

    @cache
    def train(name, dtype):
        folder = tmp_path_factory.mktemp(f"{name}-{dtype}")
        options = options_of(name, folder, dtype=dtype, **DROPOUT)
        options |= {"val_data_path": small.validation, "eval_max_tokens": EVALUATED}
        options |= {"loss_scale": 1024} if dtype == "float16" else {}
        small.train(folder / "run", **options, save_every=1)
        return Run(folder / "run", options)

    return train


def column(save_dir, key):
    return [line.get(key, 0) for line in update_metrics(save_dir)]


def refreshes(save_dir):
    return [k for k, seconds in enumerate(column(save_dir, "refresh_seconds"), 1) if seconds > 0]


def test_every_listed_name_is_tested():
    assert not UNLISTED, (
        f"add {UNLISTED} to OPTIMIZERS or PEFT_MODELS in tests/support/methods.py, with any options that it needs: a "
        "period, such as that of a refresh, must be short enough to come round in a run of 7 steps"
    )
    assert sorted(registered("optimizer")) == sorted(OPTIMIZERS)
    assert sorted(registered("peft_model")) == sorted(PEFT_MODELS)


@pytest.mark.quick
@pytest.mark.parametrize(("name", "dtype"), TYPED + [(name, "float16") for name in IN_FP16])
def test_resume_gives_the_same_bits_before_on_and_after_each_event(name, dtype, straight, small, tmp_path):
    unbroken, event = straight(name, dtype), event_of(name)
    for stop in [event - 1, event, event + 1, UPDATES] if event else [3, UPDATES]:
        ending = {"stop_after": stop, "status": 75} if stop < UPDATES else {}
        small.train(tmp_path, **unbroken.options, **ending)
        ours, theirs = (folder_bytes(folder / f"model_{stop}") for folder in (tmp_path, unbroken.save_dir))
        assert theirs and [file for file in ours | theirs if ours.get(file) != theirs.get(file)] == [], stop
    assert metrics(tmp_path) == metrics(unbroken.save_dir)
    assert refreshes(tmp_path) == refreshes(unbroken.save_dir)


@pytest.mark.parametrize("name", METHODS)
def test_refreshes_and_restarts_are_logged(name, straight):
    save_dir, options = straight(name, "float32").save_dir, METHODS[name]
    if "update_proj_gap" in options:
        assert refreshes(save_dir) == [1, 5]
    if "loro_period" in options:
        assert refreshes(save_dir) == [4]
    if "restart_every" in options:
        assert column(save_dir, "n_lora_restarts") == [0, 0, 0, 1, 1, 1, 1]
    if "relora" in options:
        assert column(save_dir, "n_lora_restarts") == column(save_dir, "n_optimizer_resets") == [0, 0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("name", ["galore", "golore", "loro_optimizer", "relora", "spam_adamw"] if FULL else ["galore"])
def test_two_ranks_resume_to_the_same_bits(name, small, tmp_path):
    check_resume(small, tmp_path, options_of(name, tmp_path, ranks=2), stop=event_of(name))


@pytest.mark.parametrize("name", [name for name in IN_BF16 if name not in ALWAYS_PER_LAYER])
def test_bf16_follows_fp32_and_moves_the_gains_as_far(name, straight):
    """Unclipped, 8-bit Adam strays by 0.011. test_per_layer.py ties the names left out to their ordinary runs' bits."""
    half, single = straight(name, "bfloat16").save_dir, straight(name, "float32").save_dir
    assert column(half, "loss") == pytest.approx(column(single, "loss"), abs=1e-2)
    assert column(half, "loss") != column(single, "loss")
    assert weight_errors(half, single, UPDATES)["model.norm.weight"] <= 0.1


@pytest.mark.parametrize(("name", "dtype"), TYPED)
def test_the_state_has_the_bytes_of_its_formula(name, dtype, straight):
    save_dir = straight(name, dtype).save_dir
    state = checkpoint_state(save_dir, UPDATES)
    found = {p: sum(array.nbytes for key, array in arrays.items() if key != "step") for p, arrays in state.items()}
    expected = state_bytes(checkpoint_weights(save_dir, UPDATES), METHODS[name])
    assert found == expected, f"if {name} is new, add the size of its state to tests/support/state_sizes.py"


EXPORTED = [name for name in METHODS if name not in UNMERGEABLE]


@pytest.mark.parametrize("name", EXPORTED if FULL else ["loro_optimizer", "lora", "relora", "sltrain", "golore"])
def test_the_export_scores_as_the_run_did(name, straight, small, tmp_path):
    save_dir = straight(name, "float32").save_dir
    run("lm-convert", save_dir, tmp_path / "export")
    for model in (save_dir, tmp_path / "export"):
        score = evaluate(model, small.validation, "pad", LENGTH, EVALUATED, "--threads", 1)
        assert score["loss"] == pytest.approx(metrics(save_dir)[-1]["eval_loss"], abs=2e-6)


@pytest.fixture(scope="module")
def c4_bytes(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c4")
    run(
        "lm-tokenize",
        "--tokenizer",
        "bytes",
        "--output",
        folder,
        shared / "data/c4/c4-validation.00000-of-00001.json.gz",
    )
    return next(folder.glob("*.bin"))


@pytest.fixture(scope="module")
def lines_of_text(real_text, tmp_path_factory):
    return byte_sample(
        [line.strip() for line in real_text.decode().splitlines() if line], tmp_path_factory.mktemp("text")
    ).path


LEARNING = [name for name in METHODS if name in sample(METHODS, 3, first=1) + UNLISTED]


@pytest.mark.parametrize("name", [quick_if(name in UNLISTED, name) for name in LEARNING])
def test_the_loss_falls_on_real_text(name, small, lines_of_text, tmp_path):
    options = options_of(name, tmp_path, num_training_steps=40, data_path=lines_of_text, layout="pad")
    small.train(tmp_path / "run", **options)
    losses = column(tmp_path / "run", "loss")
    assert np.mean(losses[-5:]) < losses[0] - 1, (
        f"if {name} needs another lr than 3e-3, give it one in tests/support/methods.py"
    )
    if FULL:
        small.train(tmp_path / "broken", **options, stop_after=17, status=75)
        small.train(tmp_path / "broken", **options)
        assert folder_bytes(tmp_path / "broken/model_40") == folder_bytes(tmp_path / "run/model_40")


@pytest.mark.parametrize("name", [quick_if(name in UNLISTED, name) for name in METHODS])
def test_every_trained_tensor_moves(name, straight):
    """The embedding and the head alone would make the loss fall."""
    save_dir = straight(name, "float32").save_dir
    before, after = (checkpoint_weights(save_dir, k) for k in (UPDATES - 1, UPDATES))
    for p in checkpoint_state(save_dir, UPDATES):
        a, b = before[p].astype(np.float64).ravel(), after[p].astype(np.float64).ravel()
        assert a.size == 1 and a != b or np.linalg.norm(b - a * (a @ b) / (a @ a)) > 1e-6 * np.linalg.norm(a), p


PAIRS = list(product(OPTIMIZERS, PEFT_MODELS))


def is_refused(optimizer, peft_model):
    if optimizer == "loro_optimizer":
        return peft_model != "low-rank"
    if peft_model in ("golore", "galore", "fira", "apollo"):
        return not optimizer.startswith(peft_model)
    if optimizer == "schedule_free_adamw":
        return bool(PEFT_MODELS[peft_model].keys() & {"relora", "restart_every"})
    return (optimizer, peft_model) == ("spam_adamw", "relora")


@pytest.mark.parametrize(("optimizer", "peft_model"), sample(PAIRS, 13, first=10))
def test_a_pair_runs_or_is_refused_at_the_start(optimizer, peft_model, small, tmp_path):
    layers = {} if peft_model in ("galore", "fira", "apollo") else PEFT_MODELS[peft_model]
    changes = layers | {"optimizer": optimizer, "peft_model": peft_model, "optimizer_random_pruning": None}
    options = options_of(optimizer, tmp_path, **changes)
    if is_refused(optimizer, peft_model):
        small.refuse(tmp_path / "run", saying=[optimizer], **options)
        assert not (tmp_path / "run").exists()
    else:
        small.train(tmp_path / "run", **options)
        check_finite(tmp_path / "run", UPDATES)


@pytest.mark.parametrize(
    ("name", "changes", "saying"),
    [
        ("fira_adamw", {"proj_type": "full"}, "--proj_type"),
        ("apollo_adamw", {"proj_type": "left"}, "--proj_type"),
        ("apollo_adamw", {"proj_type": "full", "proj": "svd"}, "--proj_type"),
        ("relora", {"optimizer": "adam8bit"}, "pruning"),
        ("relora", {"optimizer": "adafactor"}, "pruning"),
        ("relora", {"optimizer_magnitude_pruning": 0.5}, "pruning"),
        ("loro_optimizer", {"rank": 21}, "--rank"),
        ("restart_sltrain", {"rank": 21}, "--rank"),
        ("restart_sltrain", {"random_subspace": "true"}, "--random_subspace"),
        ("adam8bit", {"adam8bit_block_size": 100}, "--adam8bit_block_size"),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else value,
)
def test_settings_that_cannot_work_are_refused(name, changes, saying, small, tmp_path):
    small.refuse(tmp_path / "run", saying=[saying], **options_of(name, tmp_path, **changes))


@pytest.mark.parametrize(("name", "kind"), in_turn(sample(METHODS, 4, first=3), *DEGENERATE))
def test_a_degenerate_gradient_leaves_sound_state(name, kind, small, tmp_path):
    check_degenerate_gradients(small, tmp_path, name, kind)


@pytest.mark.parametrize(("name", "ranks"), list(zip(sample(METHODS, 6, first=5), cycle([1, 1, 2]))))
def test_a_gradient_that_is_not_finite_is_named_and_reaches_nothing(name, ranks, small, tmp_path):
    check_bad_gradient(small, tmp_path, options_of(name, tmp_path, ranks=ranks))


def test_a_randomized_svd_keeps_99_percent_of_the_energy(small, c4_bytes, tmp_path):
    """After one update, the first moment is the projected gradient times a constant."""
    model, energies = {"hidden_size": 192, "intermediate_size": 300}, {}
    for method in ("exact", "randomized"):
        options = options_of(
            "galore_adamw", tmp_path, model=model, max_length=128, rank=24, svd_method=method, data_path=c4_bytes
        )
        small.train(tmp_path / method, **options, layout="pad", stop_after=1, status=75)
        state = checkpoint_state(tmp_path / method, 1)
        energies[method] = np.array([np.square(state[p]["exp_avg"]).sum(dtype=float) for p in state if "_proj" in p])
    shares = energies["randomized"] / energies["exact"]
    assert len(shares) == 7 and 0.99 <= shares.min() < 1 and shares.max() <= 1 + 1e-5, shares


@pytest.mark.parametrize(
    ("changes", "share", "spread"),
    [
        ({"dtype": "bfloat16"}, 1, 0),
        ({"optimizer_random_pruning": 0.7}, 0.7, 0.03),
        ({"optimizer_magnitude_pruning": 0.8}, 0.8, 0.005),
    ],
    ids=["zeroing_in_bf16", "random", "magnitude"],
)
def test_a_merge_keeps_the_function_and_a_reset_prunes_its_share(changes, share, spread, small, tmp_path):
    scores = []
    for period in (4, 6):
        options = options_of("relora", tmp_path, **{"optimizer_random_pruning": None} | changes, relora=period)
        small.train(tmp_path / str(period), **options, stop_after=5, status=75)
        scores.append(evaluate(tmp_path / str(period), small.validation, "pad", LENGTH, EVALUATED)["loss"])
    assert scores[0] == pytest.approx(scores[1], abs=1e-6)
    for name, array in checkpoint_weights(tmp_path / "4", 5).items():
        assert array.any() != name.endswith("lora_B")

    reset, kept = (checkpoint_state(tmp_path / period, 5) for period in "46")
    for key in ("exp_avg", "exp_avg_sq"):
        pruned, whole = (np.concatenate([s[p][key].ravel() for p in s if ".lora_" in p]) for s in (reset, kept))
        assert whole.all() and np.mean(pruned == 0) == pytest.approx(share, abs=spread)
        assert (pruned == whole)[pruned != 0].all()
        assert all((reset[p][key] == kept[p][key]).all() for p in reset if ".lora_" not in p)


@pytest.mark.parametrize("pruning", ["optimizer_random_pruning", "optimizer_magnitude_pruning"])
def test_a_reset_prunes_the_slow_average_of_ademamix(pruning, small, tmp_path):
    changes = {"optimizer": "ademamix", "optimizer_random_pruning": None} | {pruning: 0.6}
    small.train(tmp_path / "run", **options_of("relora", tmp_path, **changes), stop_after=5, status=75)
    factors = [arrays for p, arrays in checkpoint_state(tmp_path / "run", 5).items() if ".lora_" in p]
    slow, second = (np.concatenate([s[key].ravel() for s in factors]) for key in ("exp_avg_slow", "exp_avg_sq"))
    assert np.mean(slow == 0) == pytest.approx(0.6, abs=0.03)
    assert "magnitude" in pruning or ((slow == 0) == (second == 0)).all()


@pytest.mark.parametrize("ramp", [False, True])
def test_a_high_rate_after_a_reset_gets_a_warning(ramp, small, tmp_path):
    schedule = {"scheduler": "cosine_restarts", "cycle_length": 4, "restart_warmup_steps": 3} if ramp else {}
    changes = schedule | {"num_training_steps": 8, "max_lr_after_reset": 1e-3}
    log = small.train(tmp_path / "run", **options_of("relora", tmp_path, **changes)).stderr
    assert ("the learning rate after the reset at step 5" in log) != ramp
