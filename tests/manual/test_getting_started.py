"""The variations of the first run agree with it as closely as the page says."""

import re

import numpy as np
import pytest
from support.results import checkpoint_weights, update_metrics
from support.small_run import metrics

STEPS = 6
SHORTER = {"lm-train": f"--num_training_steps={STEPS} --warmup_steps=1 --total_batch_size=8"}


def losses(run):
    return [line["loss"] for line in update_metrics(run)]


def test_the_page(checkout):
    checkout.make_first_run(SHORTER)
    output = checkout.follow("docs/getting-started.md", SHORTER).stdout
    runs = checkout.folder / "runs"
    first = runs / "first"
    assert {f"model_{STEPS}", "metrics.jsonl", "tensorboard", "settings.json"} <= {
        path.name for path in first.iterdir()
    }

    assert losses(runs / "lower-lr") != pytest.approx(losses(first), rel=1e-3)
    for name in ("accumulated", "two-ranks"):
        assert losses(runs / name) == pytest.approx(losses(first), rel=1e-4), name
    assert "exit status 75" in output
    np.testing.assert_equal(checkpoint_weights(runs / "resumed", STEPS), checkpoint_weights(first, STEPS))

    scored = float(re.search(r"^loss (\S+)", output, re.MULTILINE)[1])
    assert scored == pytest.approx(metrics(first)[-1]["eval_loss"], abs=1e-5) and "\nThe learning rate" in output
    loaded = checkout.run_python("docs/getting-started.md")
    assert loaded["model"].config.vocab_size == len(loaded["tokenizer"]) == 257
