"""Schedule-Free trains one set of weights and shows another, and looking at those changes nothing in the run."""

import json

import numpy as np
import pytest
from support.methods import LENGTH, ONE_PASS, UPDATES, options_of
from support.programs import FULL, run
from support.results import checkpoint_state, checkpoint_weights, evaluate, update_metrics
from support.small_run import folder_bytes, metrics

NAME = "schedule_free_adamw"
EVALUATED = 200
BF16, NO_MASTERS = {"dtype": "bfloat16"}, {"dtype": "bfloat16", "master_weights": "false"}
ALL_BF16 = NO_MASTERS | {"state_dtype": "bfloat16", "grad_dtype": "bfloat16"}
STORAGES = {
    "zero1_all_bf16": ALL_BF16 | {"ranks": 2, "sharding": "optimizer"},
    "fp32": {},
    "zero1_masters_bf16_state": BF16 | {"ranks": 2, "sharding": "optimizer", "state_dtype": "bfloat16"},
    "fsdp_no_masters": NO_MASTERS | {"ranks": 2, "sharding": "full"},
    "per_layer": ONE_PASS | NO_MASTERS | {"per_layer": "true", "state_dtype": "bfloat16"},
}
if FULL:
    STORAGES |= {
        "fp16_fsdp": {"dtype": "float16", "loss_scale": 1024, "ranks": 3, "sharding": "full"},
        "all_bf16": ALL_BF16,
        "fsdp_all_bf16": ALL_BF16 | {"ranks": 3, "sharding": "full"},
        "zero1_fp32": {"ranks": 2, "sharding": "optimizer"},
        "sltrain": {"peft_model": "sltrain", "rank": 5, "ranks": 2},
    }


def validated(small):
    return {"val_data_path": small.validation, "eval_max_tokens": EVALUATED}


@pytest.mark.parametrize("storage", STORAGES)
def test_evaluations_samples_saves_and_stops_change_no_bit(storage, small, tmp_path):
    options = options_of(NAME, tmp_path, **STORAGES[storage])
    small.train(tmp_path / "quiet", **options)
    options |= validated(small) | {"eval_every": 1, "eval_at_begining": "true", "save_every": 2, "prompt": "the"}
    small.train(tmp_path / "busy", **options, stop_after=3, status=75)
    small.train(tmp_path / "busy", **options)
    ours, theirs = (folder_bytes(tmp_path / name / f"model_{UPDATES}") for name in ("busy", "quiet"))
    assert [file for file in theirs if file.endswith(".h5") and ours[file] != theirs[file]] == []
    assert [line for line in metrics(tmp_path / "busy") if "loss" in line] == metrics(tmp_path / "quiet")

    dtype = options.get("dtype", "float32")
    score = evaluate(tmp_path / "busy", small.validation, "pad", LENGTH, EVALUATED, "--dtype", dtype, "--threads", 1)
    assert score["loss"] == pytest.approx(metrics(tmp_path / "busy")[-1]["eval_loss"], abs=1e-5)


def test_bf16_weights_are_no_noisier_than_one_rounding_a_step(runs):
    """A stochastic rounding near 1 has a variance of at most a quarter of the squared spacing, 2^-7. The first steps'
    errors are magnified most if z is worked out from the two sets of weights."""
    steps, model = 60, {"hidden_size": 128, "intermediate_size": 16, "num_hidden_layers": 3}

    def norm_weights(storage):
        weights = checkpoint_weights(runs.train(NAME, **storage, model=model, num_training_steps=steps), steps)
        return np.concatenate([array for name, array in weights.items() if "norm" in name])

    exact = norm_weights(BF16)
    with_x, without_x = (np.std(norm_weights(storage) - exact) for storage in (NO_MASTERS, ALL_BF16))
    print(f"the errors are {with_x:.5f} where x is kept, and {without_x:.5f} where it is derived")
    assert max(with_x, without_x) < np.sqrt(steps) * 2**-8
    assert without_x < 1.15 * with_x


def test_training_weights_do_not_lag_where_x_is_derived(runs):
    """Step 3 is the first whose y is ahead of x, and by less than bf16's spacing. Without that lead, the loss is about
    0.007 higher for every seed."""

    def loss(storage, seed):
        return update_metrics(runs.train(NAME, **storage, seed=seed))[2]["loss"]

    assert abs(np.mean([loss(ALL_BF16, seed) - loss(BF16, seed) for seed in range(1, 5)])) < 0.003


@pytest.fixture(scope="module")
def trained(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("schedule_free")
    options = options_of(NAME, folder, **validated(small), lr=0.03)
    small.train(folder / "run", **options, prompt="the", temperature=0)
    return folder / "run", options


@pytest.mark.parametrize(
    ("flag", "optimizer"), [("init_from", NAME), ("init_from", "adamw"), ("continue_from", "adamw")]
)
def test_another_run_starts_from_the_evaluation_weights(flag, optimizer, trained, small, tmp_path):
    source, options = trained
    steps = UPDATES + 1 if flag == "continue_from" else 1
    changes = {flag: source, "optimizer": optimizer, "lr": 0, "num_training_steps": steps, "eval_at_begining": "true"}
    small.train(tmp_path, **options | changes, prompt="the", temperature=0)
    scores = [line["eval_loss"] for line in metrics(tmp_path) if "eval_loss" in line]
    assert scores == [metrics(source)[-1]["eval_loss"]] * 2
    ours, theirs = checkpoint_weights(tmp_path, steps), checkpoint_weights(source, UPDATES)
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)
    texts = [json.loads((folder / "samples.jsonl").read_text())["text"] for folder in (tmp_path, source)]
    assert texts[0] == texts[1]


def test_a_longer_run_continues_from_the_training_weights(trained, small, tmp_path):
    source, options = trained
    options = options | {"num_training_steps": UPDATES + 2}
    small.train(tmp_path / "continued", **options, continue_from=source)
    small.train(tmp_path / "straight", **options)
    assert metrics(tmp_path / "continued") == metrics(tmp_path / "straight")[UPDATES:]


def test_the_average_starts_anew_after_another_optimizer(small, tmp_path):
    """The first z is the whole average, so the two sets of weights are equal after one step."""
    options = options_of("adamw", tmp_path)
    small.train(tmp_path / "adamw", **options, stop_after=3, status=75)
    small.train(tmp_path / "run", **options | {"optimizer": NAME}, continue_from=tmp_path / "adamw", save_every=1)
    before, after = checkpoint_weights(tmp_path / "adamw", 3), checkpoint_weights(tmp_path / "run", 4)
    for name, state in checkpoint_state(tmp_path / "run", 4).items():
        assert after[name] == pytest.approx(state["training_weight"], abs=1e-6)
        assert np.abs(after[name] - before[name]).max() == pytest.approx(3e-3, rel=0.15)


def test_the_average_counts_only_the_steps_that_were_taken(small, tmp_path):
    """At a beta1 of 0 the training weights are z, and a step moves the average by c times its distance from z."""
    steps, warmup = 14, 4
    options = options_of(NAME, tmp_path, num_training_steps=steps, warmup_steps=warmup, adam_beta1=0, save_every=1)
    options |= {"dtype": "float16", "loss_scale": 2**22}
    small.train(tmp_path / "run", **options, stop_after=steps - 2, status=75)
    small.train(tmp_path / "run", **options)
    taken = [line["update_step"] for line in metrics(tmp_path / "run") if line["gradnorm"] is not None]
    assert warmup < len(taken) < steps - 1
    weights, name = [min(1, t / warmup) ** 2 for t in range(1, len(taken) + 1)], "lm_head.weight"
    for t, k in enumerate(taken[1:], 2):
        before, after = (checkpoint_weights(tmp_path / "run", step)[name] for step in (k - 1, k))
        z = checkpoint_state(tmp_path / "run", k)[name]["training_weight"]
        share = np.linalg.norm(after - before) / np.linalg.norm(z - before)
        assert share == pytest.approx(weights[t - 1] / sum(weights[:t]), rel=1e-4), k


def test_the_export_has_the_evaluation_weights(trained, small, tmp_path):
    run("lm-convert", trained[0], tmp_path / "export")
    score = evaluate(tmp_path / "export", small.validation, "pad", LENGTH, EVALUATED, "--threads", 1)
    assert score["loss"] == pytest.approx(metrics(trained[0])[-1]["eval_loss"], abs=2e-6)


@pytest.mark.parametrize(("layers", "saying"), [("relora", "merge"), ("restart_lora", "restart")])
def test_merges_and_restarts_are_refused(layers, saying, small, tmp_path):
    small.refuse(tmp_path / "run", saying=[NAME, saying], **options_of(layers, tmp_path, optimizer=NAME))
