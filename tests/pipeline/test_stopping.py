"""Signals and the clock: all ranks save one update once, and the resumed run is the unbroken one.

A signal arrives before main, in MPI_Init, in a read, a step, an evaluation or a save, or at each all-reduce in turn. A
case fails unless each of its injected faults has fired.
"""

import json
import re
import subprocess
from signal import SIGINT, SIGTERM, SIGUSR1

import pytest
from support.file_faults import running
from support.programs import ENVIRONMENT, command, run
from support.rank_faults import EVERY, Fault, in_step
from support.sampling import sample
from support.small_run import folder_bytes, metrics

SIGNALS = [SIGUSR1, SIGTERM, SIGINT]
LAST = 6


@pytest.fixture(scope="module")
def options(small):
    """An evaluation has several rounds."""
    evaluating = {"val_data_path": small.validation, "eval_every": 2, "eval_at_begining": True, "batch_size": 1}
    return {
        "ranks": 2,
        "num_training_steps": LAST,
        "max_length": 16,
        "total_batch_size": 4,
        "save_every": 4,
    } | evaluating


@pytest.fixture(scope="module")
def unbroken(small, options, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("unbroken")
    small.train(save_dir, **options)
    return save_dir


def saves(log):
    return [int(update) for update in re.findall(r"saved .*/model_(\d+) in", log)]


def stop(small, inject, save_dir, options, *faults):
    """Gives the update that it stopped after."""
    log = small.train(save_dir, **options, prefix=inject(*faults), status=75).stderr
    (update,) = map(int, re.findall(r"stopped after step (\d+)", log))
    assert len(set(saves(log))) == len(saves(log)) and (save_dir / f"model_{update}").is_dir()
    assert not list(save_dir.glob("*.partial")) and metrics(save_dir)[-1]["update_step"] == update
    return update


def check_resume(small, save_dir, options, unbroken):
    small.train(save_dir, **options)
    assert metrics(save_dir) == metrics(unbroken)
    assert folder_bytes(save_dir / f"model_{LAST}") == folder_bytes(unbroken / f"model_{LAST}")


@pytest.mark.parametrize(
    ("fault", "update"),
    [
        (Fault(1, "load", 1, "signal", SIGUSR1), 1),
        (Fault(0, "init", 1, "signal", SIGTERM), 1),
        (Fault(1, "data", 1, "signal", SIGINT), 1),
        (in_step(3, 1, "signal", SIGTERM), 3),
        (in_step(4, 0, "signal", SIGUSR1), 4),
        (Fault(1, "sync", 1, "signal", SIGINT), 4),
        (Fault(0, "publish", 1, "signal", SIGTERM), 4),
    ],
    ids=lambda value: value.event if isinstance(value, Fault) else None,
)
def test_a_signal_at_one_rank_stops_all_at_the_next_update(small, inject, options, unbroken, tmp_path, fault, update):
    """In the background, a save would meet its signal at no fixed step."""
    blocking = {"background_save": False} if fault.event in ("sync", "publish") else {}
    assert stop(small, inject, tmp_path, options | blocking, fault) == update
    check_resume(small, tmp_path, options, unbroken)


@pytest.mark.parametrize("collective", sample(range(1, 100), every=25, first=17))
def test_a_signal_at_any_collective(small, inject, options, unbroken, tmp_path, collective):
    fault = Fault(collective % 2, "all_reduce", collective, "signal", SIGNALS[collective % 3])
    stop(small, inject, tmp_path, options, fault)
    check_resume(small, tmp_path, options, unbroken)


def test_signals_without_end_spoil_neither_the_save_nor_the_exit(small, inject, options, unbroken, tmp_path):
    events = ["load", "init", "data", "all_reduce", "sync", "publish", "finalize"]
    faults = [Fault(EVERY, event, EVERY, "signal", SIGNALS[i % 3]) for i, event in enumerate(events)]
    assert stop(small, inject, tmp_path, options, *faults) == 1
    check_resume(small, tmp_path, options, unbroken)


@pytest.mark.parametrize("update", [2, LAST])
def test_an_evaluation_gives_way_and_is_made_after_the_resume(small, inject, options, unbroken, tmp_path, update):
    """The first job is signalled before the evaluation, the second within it, and the third while it starts."""
    assert stop(small, inject, tmp_path, options, in_step(update, 1, "signal", SIGUSR1)) == update
    saved = folder_bytes(tmp_path / f"model_{update}")
    for fault in (Fault(0, "scoring", 1, "signal", SIGTERM), Fault(0, "load", 1, "signal", SIGINT)):
        assert stop(small, inject, tmp_path, options, fault) == update
        assert "eval_loss" not in metrics(tmp_path)[-1] and folder_bytes(tmp_path / f"model_{update}") == saved
    check_resume(small, tmp_path, options, unbroken)


def test_a_signal_at_the_start_of_a_resumed_or_finished_run_changes_nothing(small, inject, tmp_path):
    signal = Fault(0, "load", 1, "signal", SIGTERM)
    assert saves(small.train(tmp_path, prefix=inject(signal), status=75).stderr) == [1]
    log = small.train(tmp_path, prefix=inject(signal), status=75).stderr
    assert saves(log) == [] and "stopped after step 1 by SIGTERM" in log
    small.train(tmp_path)
    assert "had already finished" in small.train(tmp_path, prefix=inject(signal)).stderr


@pytest.mark.parametrize(("ranks", "number"), [(1, SIGINT), (2, SIGUSR1), (2, SIGTERM)])
def test_a_signal_from_outside(small, tmp_path, ranks, number):
    """To the lone process, or to the launcher. MPICH's may lose the ranks' status once it has passed a signal on."""
    telling = ["sh", "-c", 'trap : USR1 TERM; "$@"; echo "status $?" >&2', "sh"] if ranks > 1 else []
    arguments = small.arguments(tmp_path, {"num_training_steps": "1B", "threads": 2})
    words = command("lm-train", *arguments, ranks=ranks, prefix=telling)
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT) as job:
        assert any("loss" in line for line in job.stderr)
        job.send_signal(number)
        log = job.stderr.read()
    assert log.count("status 75") == ranks if telling else job.returncode == 75
    assert f"by {number.name}" in log
    assert saves(log) == [metrics(tmp_path)[-1]["update_step"]]


def test_a_log_whose_reader_has_gone_does_not_cost_the_save(small, tmp_path):
    """Ctrl-C ends `tee` too."""
    with running("lm-train", *small.arguments(tmp_path, {"num_training_steps": "1B"})) as job:
        assert any("loss" in line for line in job.stderr)
        job.stderr.close()
        job.send_signal(SIGINT)
        assert job.wait() == 75
    assert (tmp_path / f"model_{metrics(tmp_path)[-1]['update_step']}").is_dir()


def test_a_signal_ends_work_that_has_nothing_to_save(inject):
    run("lm-train", "--self_test", prefix=inject(Fault(0, "init", 1, "signal", SIGTERM)), status=-SIGTERM)


def updates_last(seconds):
    return Fault(1, "totals", EVERY, "last", seconds)


def test_the_margin_is_twice_the_longest_update_and_save(small, inject, tmp_path):
    """Only the second rank's updates seem long, and the first rank's saves. A minute is kept for launch and exit."""
    options = {"ranks": 2, "num_training_steps": 40, "wall_time": 10_500}
    assert stop(small, inject, tmp_path / "updates", options, updates_last(1000)) == 9
    slow_saves = Fault(0, "publish", EVERY, "last", 3000), Fault(0, "totals", EVERY, "last", 100)
    assert (
        stop(small, inject, tmp_path / "saves", options | {"save_every": 10, "background_save": False}, *slow_saves)
        == 13
    )


@pytest.mark.parametrize(("background", "update"), [(True, 4), (False, 5)])
def test_the_margin_allows_for_a_save_in_flight(small, inject, tmp_path, background, update):
    """Steps take a second each. After step 4 the time left allows for another
    step and one and a half saves, so a run with a save in flight stops with that one."""
    plan = json.loads(run("lm-train", *small.arguments(tmp_path, {"plan": True, "json": True})).stdout)
    limit = (4 + 2 * (1 + 1.5 * plan["checkpoint_bytes"] / 200e6)) / 0.9
    faults = [Fault(EVERY, "load", 1, "halt_clock"), Fault(EVERY, "totals", EVERY, "last", 1)]
    options = {"ranks": 2, "wall_time": limit, "save_every": 4, "background_save": background}
    assert stop(small, inject, tmp_path, options, *faults) == update


def test_the_margin_allows_for_an_evaluation_s_rounds(small, inject, options, tmp_path):
    """The evaluation would end in time, but a second round like its first might not."""
    slow = Fault(0, "scoring", 1, "last", 1000)
    assert stop(small, inject, tmp_path, options | {"eval_at_begining": False, "wall_time": 2500}, slow) == 2
    assert "eval_loss" not in metrics(tmp_path)[-1]


def test_the_first_evaluation_is_not_taken_for_part_of_an_update(small, inject, options, tmp_path):
    """Its first two rounds of 16 reads are long. Twice the longer is left after them, but not twice their sum."""
    slow = [Fault(0, "scoring", read, "last", 1000) for read in (1, 20)]
    log = small.train(tmp_path, **options, wall_time=5000, prefix=inject(*slow)).stderr
    assert log[: log.index("step 0: validation loss")].count("rank_faults: last 1000 at scoring\n") == 2


@pytest.mark.parametrize(("share", "update"), [(0.9, 5), (1.1, 6)])
def test_before_any_save_its_time_follows_from_its_size(small, inject, tmp_path, share, update):
    """Only updates take time, a second each. After update 5, this share of the save's allowance is left."""
    plan = json.loads(run("lm-train", *small.arguments(tmp_path, {"plan": True, "json": True})).stdout)
    limit = (5 + 2 * (1 + share * plan["checkpoint_bytes"] / 200e6)) / 0.9
    faults = [Fault(EVERY, "load", 1, "halt_clock"), Fault(EVERY, "totals", EVERY, "last", 1)]
    assert stop(small, inject, tmp_path, {"ranks": 2, "wall_time": limit}, *faults) == update


def test_one_rank_s_clock_makes_all_save(small, inject, tmp_path):
    log = small.train(tmp_path, ranks=2, checkpoint_interval=4500, prefix=inject(updates_last(1000))).stderr
    assert saves(log) == [5, 10, 12]
