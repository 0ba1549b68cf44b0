"""The commands of docs/evaluate.md run as they are written."""

import json

import pytest
from support.manual import SHORT_RUN
from support.small_run import metrics


def test_the_first_run_is_scored_and_sampled(checkout):
    folder = checkout.folder
    checkout.make_first_run({"lm-train": f"{SHORT_RUN} --max_length=128"})
    (folder / "book.txt").write_text("It was a dark and stormy night.\n\n" * 10)
    result = checkout.follow("docs/evaluate.md")
    lines = result.stdout.splitlines()

    own_loss = [line["eval_loss"] for line in metrics(folder / "runs/first") if "eval_loss" in line][-1]
    assert float(lines[0].split()[1].rstrip(",")) == pytest.approx(own_loss, abs=1e-4)
    legacy = json.loads(lines[1])
    assert legacy["legacy_perplexity"] < legacy["perplexity"]
    assert "bits_per_byte" in lines[2] and "acc_norm" in lines[3]
    assert result.stdout.count("The model") == 2
    assert (folder / "export/model.safetensors").exists()
