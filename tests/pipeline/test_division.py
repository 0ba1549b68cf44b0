"""Ranks, micro-batches and threads only divide the work."""

import json
import math

import pytest
from support.programs import FULL, run
from support.small_run import metrics

LAYOUTS = ["pad", "pack", "stream"]
# (ranks, batch_size, threads)
SAMPLE = [(1, 1, 1), (1, 3, 2), (2, 2, 1), (2, 64, 1), (3, 1, 1), (3, 3, 1)]
DIVISIONS = [(r, b, 1 + b % 2) for r in (1, 2, 3) for b in (1, 2, 3, 5, 64)] if FULL else SAMPLE


def assert_same_run(got, wanted):
    assert len(got) == len(wanted) > 0
    for line, wanted_line in zip(got, wanted, strict=True):
        assert line.keys() == wanted_line.keys()
        for key in line:
            if key in ("loss", "eval_loss"):
                assert abs(line[key] - wanted_line[key]) <= 1e-5, (key, line)
            elif key in ("gradnorm", "eval_perplexity", "legacy_perplexity"):
                assert line[key] == pytest.approx(wanted_line[key], rel=1e-5), (key, line)
            else:
                assert line[key] == wanted_line[key], (key, line)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_division_gives_the_same_losses(small, tmp_path, layout):
    options = {"layout": layout, "num_training_steps": 20, "val_data_path": small.validation, "eval_every": 8}
    small.train(tmp_path / "whole", batch_size=11, **options)
    whole = metrics(tmp_path / "whole")
    assert [line["update_step"] for line in whole if "eval_loss" in line] == [8, 16, 20]
    assert whole[-2]["loss"] < whole[0]["loss"] - 1
    for ranks, batch_size, threads in DIVISIONS:
        save_dir = tmp_path / f"{ranks}-{batch_size}"
        small.train(save_dir, ranks=ranks, batch_size=batch_size, threads=threads, **options)
        assert_same_run(metrics(save_dir), whole)


def test_ranks_with_no_rows_and_updates_with_no_targets(small, tmp_path):
    for ranks in (1, 3):
        small.train(tmp_path / str(ranks), ranks=ranks, total_batch_size=1, num_training_steps=40)
    alone = metrics(tmp_path / "1")
    assert any(line["gradnorm"] == 0 for line in alone), "no update met an empty document"
    assert_same_run(metrics(tmp_path / "3"), alone)


def test_a_run_goes_on_under_another_division(small, finished, tmp_path):
    small.train(tmp_path, ranks=3, batch_size=1, stop_after=4, status=75)
    small.train(tmp_path, ranks=2, batch_size=5, stop_after=9, status=75)
    small.train(tmp_path, threads=2)
    assert_same_run(metrics(tmp_path), metrics(finished))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_evaluation_is_the_same_for_any_division(small, finished, layout):
    def score(ranks, batch_size):
        options = ["--layout", layout, "--max_length", 48, "--max_tokens", 700, "--batch_size", batch_size, "--json"]
        result = run("lm-eval", "--checkpoint", finished, "--data_path", small.validation, *options, ranks=ranks)
        return json.loads(result.stdout)

    whole = score(1, 1000)
    assert 700 <= whole["tokens"] < 748 and whole["perplexity"] == pytest.approx(math.exp(whole["loss"]))
    for ranks, batch_size in [(1, 1), (2, 3), (3, 1)]:
        divided = score(ranks, batch_size)
        assert divided["tokens"] == whole["tokens"] and abs(divided["loss"] - whole["loss"]) <= 1e-6
