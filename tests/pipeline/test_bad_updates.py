"""An update whose loss or gradient is not finite changes nothing and is counted, and several in a row end the run."""

import json
from signal import SIGKILL, SIGUSR1

import pytest
from safetensors.numpy import load_file, save_file
from support.comparisons import check_same_bits
from support.method_checks import check_finite
from support.methods import LAST_EVENT, METHODS, ONE_PASS, UPDATES, options_of
from support.programs import run
from support.rank_faults import Fault, in_step, with_faults
from support.results import checkpoint_arrays
from support.sampling import in_turn, sample
from support.small_run import metrics

DTYPES = ["float32", "bfloat16", "float16"]


def bad_losses(*updates):
    return [Fault(1, "totals", update, "spoil") for update in updates]


def column(save_dir, key):
    return [line.get(key, 0) for line in metrics(save_dir)]


def saved(save_dir):
    return sorted(int(path.name.removeprefix("model_")) for path in save_dir.glob("model_*"))


def tensors(save_dir, update):
    arrays = checkpoint_arrays(save_dir, update, "weights") | checkpoint_arrays(save_dir, update, "optimizer")
    return {name: array.tobytes() for name, array in arrays.items()}


@pytest.mark.parametrize(("dtype", "spoilt"), in_turn(DTYPES, "gradnorm", "loss"))
def test_a_bad_update_changes_nothing_and_is_counted(small, tmp_path, dtype, spoilt):
    """At a loss scale of 1, fp16 has no lower one to try."""
    options = {"ranks": 2, "dtype": dtype, "loss_scale": 1, "num_training_steps": 5}
    small.train(tmp_path, **options, stop_after=2, status=75)
    fault = in_step(1, 1, "spoil", unit=1) if spoilt == "gradnorm" else bad_losses(1)[0]
    log = small.train(tmp_path, **options, stop_after=3, status=75, prefix=with_faults(fault)).stderr
    assert log.count("skipped (1 in a row") == 1 and ("first not finite in model.layers.1." in log) == (
        spoilt != "loss"
    )
    assert tensors(tmp_path, 3) == tensors(tmp_path, 2)
    small.train(tmp_path, **options)
    assert column(tmp_path, "skipped_updates") == [0, 0, 1, 1, 1]
    assert [value is None for value in column(tmp_path, spoilt)] == [False, False, True, False, False]


def test_only_updates_in_a_row_end_the_run_and_their_count_survives_a_stop(small, tmp_path):
    """Saves wait for an update that goes through, unless the run is stopping."""
    options = {"ranks": 2, "max_bad_updates": 3, "save_every": 3}
    first = with_faults(*bad_losses(2, 3, 5, 6), in_step(6, 0, "signal", SIGUSR1))
    small.train(tmp_path, **options, prefix=first, status=75)
    assert saved(tmp_path) == [4, 6] and column(tmp_path, "skipped_updates") == [0, 1, 2, 2, 3, 4]
    log = small.train(tmp_path, **options, prefix=with_faults(in_step(1, 1, "spoil", unit=2)), status=1).stderr
    (error,) = [line for line in log.splitlines() if "error" in line]
    assert "step 7" in error and "3 such in a row" in error and "model.layers.0." in error
    assert saved(tmp_path) == [4, 6]


def test_a_stop_among_bad_updates_does_not_delete_the_sound_checkpoint(small, tmp_path):
    options = {"ranks": 2, "save_every": 2, "keep_only_last_model": True}
    small.train(tmp_path, **options, stop_after=3, prefix=with_faults(*bad_losses(3)), status=75)
    assert saved(tmp_path) == [2, 3]
    small.train(tmp_path, **options, max_bad_updates=2, prefix=with_faults(*bad_losses(1)), status=1)
    assert saved(tmp_path) == [2, 3]
    small.train(tmp_path, **options)
    assert saved(tmp_path) == [12]


def test_a_run_that_ends_on_a_bad_update_says_so(small, tmp_path):
    log = small.train(tmp_path, ranks=2, num_training_steps=3, prefix=with_faults(*bad_losses(2, 3))).stderr
    assert "warning: the last 2 steps were not finite" in log and saved(tmp_path) == [3]


@pytest.mark.parametrize("early", [False, True])
def test_a_refresh_waits_for_a_finite_gradient(small, tmp_path, early):
    options = options_of("galore_adamw", tmp_path, ranks=2, grad_clipping=0, project_early=early)
    faults = with_faults(*bad_losses(1, 1 + LAST_EVENT))
    small.train(tmp_path / "run", **options, prefix=faults)
    lines = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [line["update_step"] for line in lines if "refresh_seconds" in line] == [2, 2 + LAST_EVENT]
    check_finite(tmp_path / "run", UPDATES)


@pytest.mark.parametrize("name", sample([name for name in METHODS if "per_layer" not in name], every=9, first=7))
def test_every_method_goes_on_after_a_skip_at_its_event(small, tmp_path, name):
    """Also when it is stopped just there."""
    options = options_of(name, tmp_path, ranks=2, sharding="optimizer")
    small.train(tmp_path / "run", **options, prefix=with_faults(*bad_losses(1, LAST_EVENT - 1, LAST_EVENT)))
    assert column(tmp_path / "run", "skipped_updates") == [1, 1, 1, 2, 3, 3, 3]
    check_finite(tmp_path / "run", UPDATES)
    faults = with_faults(*bad_losses(1, LAST_EVENT - 1, LAST_EVENT))
    small.train(tmp_path / "stopped", **options, prefix=faults, stop_after=LAST_EVENT, status=75)
    small.train(tmp_path / "stopped", **options)
    assert tensors(tmp_path / "stopped", UPDATES) == tensors(tmp_path / "run", UPDATES)


def test_per_layer_updates_skip_what_shows_before_their_first_step(small, tmp_path):
    for per_layer in (False, True):
        faults = with_faults(in_step(3, 1, "spoil", unit=0))
        small.train(tmp_path / str(per_layer), **ONE_PASS, ranks=2, per_layer=per_layer, prefix=faults)
    assert column(tmp_path / "True", "skipped_updates")[-1] == 1
    check_same_bits(tmp_path / "True", tmp_path / "False")


def test_a_half_made_per_layer_update_is_not_saved_even_on_a_signal(small, tmp_path):
    """No SVD sees the bad gradient: the first would kill its rank."""
    options = ONE_PASS | {"ranks": 2, "per_layer": True, "optimizer": "galore_adamw", "rank": 4, "update_proj_gap": 2}
    small.train(tmp_path, **options, stop_after=2, status=75)
    faults = [in_step(1, 1, "spoil", unit=1), in_step(1, 0, "signal", SIGUSR1)]
    faults += [Fault(rank, "svd", 1, "signal", SIGKILL) for rank in (0, 1)]
    log = small.train(tmp_path, **options, prefix=with_faults(*faults), status=1).stderr
    assert "model.layers.1." in log and "--per_layer has already changed" in log and saved(tmp_path) == [2]


def train_with_a_huge_gain(small, finished, folder, gain, is_read, **options):
    """The first norm's first input is zero except for the letter v, which only some rows have."""
    run("lm-convert", finished, folder / "model", "--dtype", "float32")
    weights = load_file(folder / "model" / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][ord("v"), 0] = 100
    weights["model.layers.0.input_layernorm.weight"][0] = gain
    for name in "qkv":
        weights[f"model.layers.0.self_attn.{name}_proj.weight"][:, 0] *= is_read
    save_file(weights, folder / "model" / "model.safetensors", {"format": "pt"})
    start = {"model_config": None, "init_from": folder / "model", "total_batch_size": 1, "lr": 0}
    return small.train(folder / "run", **ONE_PASS, **start, **options).stderr


@pytest.mark.parametrize(("dtype", "per_layer"), in_turn(DTYPES, False, True))
def test_a_forward_pass_that_overflows_leaves_nothing_behind(small, finished, tmp_path, dtype, per_layer):
    gain, per_layer = (6e4, False) if dtype == "float16" else (3e38, per_layer)
    train_with_a_huge_gain(small, finished, tmp_path, gain, False, dtype=dtype, loss_scale=1, per_layer=per_layer)
    assert [line["update_step"] for line in metrics(tmp_path / "run") if line["loss"] is None] == [5, 11]
    assert column(tmp_path / "run", "skipped_updates")[-1] == 2


def test_a_gradient_whose_square_overflows_counts_as_not_finite(small, finished, tmp_path):
    log = train_with_a_huge_gain(small, finished, tmp_path, 1e25, True, num_training_steps=2, warmup_steps=0)
    assert log.count("gradient norm inf (first not finite in model.embed_tokens.weight)") == 2
    check_finite(tmp_path / "run", 2)
