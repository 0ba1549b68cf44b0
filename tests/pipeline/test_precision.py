"""Mixed precision: fp32 master weights under 16-bit compute, and fp16's loss scale."""

import json
import shutil

import numpy as np
import pytest
from support.programs import run
from support.results import checkpoint_weights, reseal
from support.small_run import folder_bytes, metrics

HALVES = ["bfloat16", "float16"]
OVERFLOWING = 2.0**26  # the gradient of a target's logit is about this over the 200 targets, far above 65504


def column(save_dir, key):
    return [line[key] for line in metrics(save_dir) if "loss" in line]


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 5e-3), ("float16", 1e-3)])
def test_training_follows_fp32_but_is_not_fp32(small, finished, tmp_path, dtype, tolerance):
    assert f"in {dtype}" in small.train(tmp_path, dtype=dtype).stderr
    assert column(tmp_path, "loss") == pytest.approx(column(finished, "loss"), abs=tolerance)
    assert column(tmp_path, "loss") != pytest.approx(column(finished, "loss"), abs=1e-5)
    assert column(tmp_path, "gradnorm") == pytest.approx(column(finished, "gradnorm"), rel=4 * tolerance)
    assert ("loss_scale" in metrics(tmp_path)[0]) == (dtype == "float16")


def test_steps_below_the_16_bit_spacing_add_up(small, tmp_path):
    """Near 1, bf16 values are 2^-8 apart or more, so a gain kept in bf16 would never move at this rate."""
    moved = {}
    for dtype in ("float32", "bfloat16"):
        small.train(tmp_path / dtype, dtype=dtype, lr=1e-4, num_training_steps=100, total_batch_size=4)
        moved[dtype] = checkpoint_weights(tmp_path / dtype, 100)["model.norm.weight"] - 1
    assert moved["bfloat16"].dtype == np.float32 and np.abs(moved["float32"]).max() > 2e-3
    assert np.linalg.norm(moved["bfloat16"] - moved["float32"]) < 0.05 * np.linalg.norm(moved["float32"])


@pytest.mark.parametrize("dtype", HALVES)
def test_lm_eval_rounds_the_weights_as_training_does(small, tmp_path, dtype):
    small.train(tmp_path, dtype=dtype, val_data_path=small.validation)
    arguments = ["--checkpoint", tmp_path, "--data_path", small.validation, "--max_length", 48, "--batch_size", 4]
    score = json.loads(run("lm-eval", *arguments, "--threads", 1, "--dtype", dtype, "--json").stdout)
    assert score["loss"] == metrics(tmp_path)[-1]["eval_loss"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_overflow_skips_the_update_and_halves_the_scale(small, tmp_path, ranks):
    options = {"dtype": "float16", "ranks": ranks, "num_training_steps": 16, "save_every": 1, "warmup_steps": 0}
    log = small.train(tmp_path, loss_scale=OVERFLOWING, **options).stderr
    norms = column(tmp_path, "gradnorm")
    skips = norms.count(None)
    assert 3 <= skips < 12 and norms[:3] == [None] * 3 and log.count("skipped, as a gradient overflowed") == skips
    so_far = [norms[: k + 1].count(None) for k in range(16)]
    assert column(tmp_path, "skipped_updates") == so_far
    assert column(tmp_path, "loss_scale") == [OVERFLOWING / 2**count for count in [0, *so_far[:-1]]]
    for k in range(2, 17):
        unchanged = [
            (tmp_path / f"model_{k}" / name).read_bytes() == (tmp_path / f"model_{k - 1}" / name).read_bytes()
            for name in ("weights-00001.h5", "optimizer-00001.h5")
        ]
        assert unchanged == [norms[k - 1] is None] * 2, k


def test_the_scale_doubles_after_a_window_and_changes_nothing_else(small, tmp_path):
    """With eps near the gradients' size and no clipping, Adam would show a scale that was not divided out."""
    options = {"adam_eps": 1e-2, "grad_clipping": None, "lr": 3e-2}
    small.train(tmp_path / "fp16", dtype="float16", loss_scale=64, loss_scale_window=5, **options)
    small.train(tmp_path / "fp32", **options)
    assert column(tmp_path / "fp16", "loss_scale") == [64] * 5 + [128] * 5 + [256] * 2
    assert column(tmp_path / "fp16", "loss") == pytest.approx(column(tmp_path / "fp32", "loss"), abs=2e-3)


@pytest.mark.parametrize(("dtype", "ranks"), [("bfloat16", 1), ("float16", 2)])
def test_resume_gives_the_same_bits_and_keeps_the_type(small, tmp_path, dtype, ranks):
    options = {"ranks": ranks, "num_training_steps": 20, "loss_scale": OVERFLOWING, "loss_scale_window": 3}
    log = small.train(tmp_path / "straight", dtype=dtype, **options).stderr
    assert ("--loss_scale has no effect" in log) == (dtype == "bfloat16")
    small.train(tmp_path / "broken", dtype=dtype, stop_after=2, status=75, **options)
    small.train(tmp_path / "broken", stop_after=13, status=75, **options)
    small.refuse(tmp_path / "broken", saying=["--dtype", dtype, "float32"], dtype="float32", **options)
    small.train(tmp_path / "broken", **options)
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "straight")
    assert folder_bytes(tmp_path / "broken" / "model_20") == folder_bytes(tmp_path / "straight" / "model_20")


def test_a_run_can_be_continued_in_another_type(small, finished, tmp_path):
    small.train(tmp_path / "a", continue_from=finished / "model_6", dtype="float16", stop_after=9, status=75)
    small.train(tmp_path / "b", continue_from=tmp_path / "a", dtype="bfloat16")
    assert column(tmp_path / "a", "loss_scale") == [65536] * 3 and "loss_scale" not in metrics(tmp_path / "b")[0]
    assert column(tmp_path / "b", "loss") == pytest.approx(column(finished, "loss")[9:], abs=5e-3)


def test_a_continued_run_keeps_its_scale_unless_one_is_typed(small, tmp_path):
    small.train(tmp_path / "a", dtype="float16", loss_scale=512, stop_after=10, status=75)
    for typed, scale in ((None, 512), (8, 8)):
        small.train(tmp_path / str(scale), continue_from=tmp_path / "a", dtype="float16", loss_scale=typed)
        assert column(tmp_path / str(scale), "loss_scale") == [scale] * 2


def test_a_scale_that_has_no_effect_does_not_bind_a_resume(small, tmp_path):
    small.train(tmp_path / "a", dtype="bfloat16", loss_scale=8, stop_after=2, status=75)
    small.train(tmp_path / "a")
    replay = ["--config", tmp_path / "a" / "settings.json", "--dtype", "float16", "--save_dir", tmp_path / "b"]
    run("lm-train", *replay)
    assert column(tmp_path / "b", "loss_scale")[0] == 65536


def test_an_overflow_in_the_forward_pass_ends_the_run(small, tmp_path):
    log = small.train(tmp_path, dtype="float16", lr=1e3, warmup_steps=0, status=1).stderr
    assert "diverged" in log and "--dtype bfloat16" in log
    assert not list(tmp_path.glob("model_*"))


def test_a_damaged_loss_scale_is_not_taken(small, tmp_path):
    small.train(tmp_path / "run", dtype="float16", stop_after=2, status=75)
    damaged = shutil.copytree(tmp_path / "run" / "model_2", tmp_path / "damaged")
    state = json.loads((damaged / "training_state.json").read_text())
    assert state["loss_scale"] == {"scale": 65536, "clean_updates": 2, "skipped_updates": 0}
    reseal(damaged, loss_scale=state["loss_scale"] | {"scale": -1})
    small.refuse(tmp_path / "next", saying=["training_state.json", "damaged"], continue_from=damaged, dtype="float16")
