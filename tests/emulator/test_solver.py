"""SVDs and eigendecompositions never wait for the device, and a solver that does not converge still ends the run."""

import re
import subprocess

import pytest
from support import emulated
from support.programs import ENVIRONMENT, command, run
from support.small_run import metrics

GALORE = {"optimizer": "galore_adamw", "rank": 4, "update_proj_gap": 2, "total_batch_size": 2, "max_length": 8}
CALLS = {"linalg, singular vectors, odd": 5, "linalg, eigh, odd": 4}  # the jobs in each case's one call
STATUS_BYTES = 8


def self_test(case, status=0, **knobs):
    arguments = ["--self_test", "--self_test_only", case, "--device", "cuda", "--dtype", "float32"]
    return run("lm-train", *arguments, status=status, prefix=emulated.prefix(**knobs))


def checkpoints(save_dir):
    """Returns the complete ones. A rank that ends the job may leave another rank's model_<step>.partial behind."""
    return {path.name for path in save_dir.glob("model_*") if path.suffix != ".partial"}


def solver_calls(events):
    return [index for index, event in enumerate(events) if "syev" in event.get("call", "") and "blocked" not in event]


@pytest.mark.parametrize("case", CALLS)
def test_a_call_with_many_jobs_never_waits_and_copies_one_status(tmp_path, case):
    self_test(case, trace=tmp_path / "trace")
    events = emulated.read_trace(tmp_path / "trace")
    solves = solver_calls(events)[: CALLS[case]]  # the self-test runs each case twice
    assert len(solves) == CALLS[case]

    # The call comes after the case's last allocation, and before the download of its first tensor.
    start = max(index for index in range(solves[0]) if events[index]["event"] == "allocate")
    downloads = [index for index, event in enumerate(events) if index > start and event.get("to") == "pinned"]
    end = next(index for index in downloads if events[index]["bytes"] > STATUS_BYTES)
    assert solves[-1] < end
    assert not [event for event in events[start:end] if event["event"] == "wait"]
    assert downloads.index(end) == 1


@pytest.mark.parametrize(("case", "side"), list(zip(CALLS, (19, 37), strict=True)))
def test_later_jobs_that_converge_do_not_hide_an_earlier_failure(case, side):
    result = self_test(case, status=1, failing_eigh=2)
    assert f"did not converge on the eigenvectors of a {side} x {side} matrix (info 1)" in result.stderr


def test_the_solver_s_verdict_on_a_matrix_of_zeros_is_ignored():
    self_test("linalg, eigh of zeros", failing_eigh=1)
    self_test("linalg, eigh of zeros", failing_eigh=4, status=1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_refresh_that_does_not_converge_ends_the_run_before_its_step_is_saved(small, tmp_path, ranks):
    """Steps 1 and 3 refresh the projectors. The last matrix of the last rank fails, just before the final save."""
    options = GALORE | {"num_training_steps": 3, "save_every": 2, "background_save": ranks == 1}
    prefix = emulated.prefix(trace=tmp_path / "trace", races="ignore")
    small.train(tmp_path / "sound", ranks=ranks, prefix=prefix, **options)
    events = emulated.read_trace(tmp_path / "trace", ranks - 1)
    solves = solver_calls(events)
    first_of_refresh = solves[-14 // ranks]  # two layers have 14 matrices
    assert not [event for event in events[first_of_refresh : solves[-1]] if event["event"] == "wait"]

    prefix = emulated.prefix(failing_eigh=len(solves), failing_rank=ranks - 1, races="ignore")
    words = command("lm-train", *small.arguments(tmp_path / "run", options), ranks=ranks, prefix=prefix)
    result = subprocess.run(words, capture_output=True, text=True, env=ENVIRONMENT, timeout=200)
    assert result.returncode == 1 and "cuSOLVER did not converge" in result.stderr
    assert bool(re.search(r"rank 1 on \S+: cuda", result.stderr)) == (ranks == 2)
    assert metrics(tmp_path / "run")[:2] == metrics(tmp_path / "sound")[:2]
    assert checkpoints(tmp_path / "sound") == {"model_2", "model_3"}
    assert checkpoints(tmp_path / "run") == {"model_2"}
