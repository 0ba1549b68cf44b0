"""The examples of the training options do what the page says."""

import json

import pytest
from support.results import update_metrics
from support.small_run import metrics


def test_the_page(checkout):
    checkout.make_first_run()
    result = checkout.follow(
        "docs/train.md", {"lm-train": "--max_length=16 --total_batch_size=2 --eval_max_tokens=512"}
    )
    runs = checkout.folder / "runs"
    printed, _ = json.JSONDecoder().raw_decode(result.stdout)
    assert (printed["lr"], printed["num_training_steps"]) == (1e-3, 50)

    factors = [line["lr"] / 3e-3 for line in update_metrics(runs / "wsd")]
    assert factors == pytest.approx([min(s / 5, 1, (50 - s) / 10) for s in range(50)])
    assert "norm|embed_tokens weight_decay=0" in (runs / "groups/settings.json").read_text()

    scores = [line for line in metrics(runs / "two-sets") if "eval_loss" in line]
    assert [line["update_step"] for line in scores] == [25, 50]
    assert all(line["eval_loss/licence"] != line["eval_loss"] for line in scores)
