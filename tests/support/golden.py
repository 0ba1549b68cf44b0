"""Replays the runs that were recorded from the reference trainers."""

import json

import pytest

from support.programs import SHARED, run
from support.results import evaluate, update_metrics

# The fallback keeps a missing folder visible, as a skip or a failure, where an empty list would hide it.
GOLDEN_CASES = sorted(path.stem for path in SHARED.glob("golden/cases/*.json")) or ["adamw"]
# These are the cases of golden/next that lm-train implements.
NEXT_CASES = ["lion", "cautious_adamw", "ademamix", "came", "param_groups", "z_loss", "qwen3", "cola", "cola_silu"]
NEXT_CASES += ["adam_mini", "mars", "normuon", "ldadam", "scale", "soap", "schedule_free_adamw"]


def read_case(name, shared):
    folder = "next" if name in NEXT_CASES else "cases"
    return json.loads((shared / "golden" / folder / f"{name}.json").read_text())


def check_updates(updates, case):
    assert [line["loss"] for line in updates] == pytest.approx(case["loss"], abs=case["tolerance"])
    assert [line["lr"] for line in updates] == pytest.approx(case["lr"], rel=1e-7, abs=0)
    assert [line["gradnorm"] for line in updates] == pytest.approx(case["gradnorm"], rel=1e-3)


def check_replay(name, shared, save_dir, device, sharded_start=None, **launch):
    """`launch` goes to programs.run. So does `sharded_start`, for a first job of 12 steps under full sharding."""
    golden, case = shared / "golden", read_case(name, shared)
    tokens, computing = golden / "tokens.bin", ["--device", device, "--dtype", "float32"]
    length, rows = (int(case["args"][case["args"].index(flag) + 1]) for flag in ("--max_length", "--total_batch_size"))

    inputs = ["--init_from", golden / case["init"], "--data_path", tokens, "--layout", "stream", "--shuffle", "false"]
    train = ["lm-train", *case["args"], *inputs, *computing, "--save_dir", save_dir]
    if sharded_start:
        run(*train, "--sharding", "full", "--stop_after", 12, status=75, **sharded_start)
    run(*train, "--batch_size", rows, **launch)

    check_updates(update_metrics(save_dir), case)
    first_batch = evaluate(save_dir, tokens, "stream", length, rows * length, *computing, **launch)
    assert first_batch["tokens"] == rows * length
    assert first_batch["loss"] == pytest.approx(case["final_loss"], abs=case["tolerance"])
