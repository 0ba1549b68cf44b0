"""A save in the background lets the steps go on, and writes the files of a save that pauses them."""

import json
import re
import signal
import time

import pytest
from support.file_faults import outcome
from support.methods import options_of
from support.programs import run
from support.rank_faults import Fault
from support.results import update_metrics
from support.sampling import sample
from support.small_run import folder_bytes, metrics
from support.survival import Survivor, checkpoint_steps
from support.tokenizing import json_lines

BACKGROUND, NO_ROOM = "saves are written in the background", "there is no room for a copy of the state"
WIDE = {"embeddings_dims": 512, "total_batch_size": 2, "max_length": 8}  # A writer's files take several rounds.
RUNS = [
    ("adamw", 3, {"sharding": "full", **WIDE}),
    ("adam8bit", 2, {"sharding": "optimizer", "dtype": "bfloat16", "master_weights": "false"}),
    ("muon", 4, {"sharding": "hybrid", "shard_group_size": 2}),
    ("restart_sltrain", 1, {"dtype": "float16"}),
    ("galore_adamw", 2, {}),
    ("relora", 2, {"sharding": "full"}),
]


def checkpoints(save_dir):
    return {step: folder_bytes(save_dir / f"model_{step}") for step in checkpoint_steps(save_dir)}


@pytest.mark.parametrize(("method", "ranks", "changes"), [*RUNS[:2], *sample(RUNS[2:], 3)])
def test_the_files_and_metrics_are_those_of_blocking_saves(small, tmp_path, method, ranks, changes):
    """Each save falls due while the one before may be in flight."""
    options = options_of(method, tmp_path, save_every=1, **changes) | {"ranks": ranks, "stop_after": 3, "status": 75}
    assert BACKGROUND in small.train(tmp_path / "on", **options).stderr
    assert BACKGROUND not in small.train(tmp_path / "off", background_save=False, **options).stderr
    assert checkpoint_steps(tmp_path / "on") == [1, 2, 3]
    assert checkpoints(tmp_path / "on") == checkpoints(tmp_path / "off")
    assert metrics(tmp_path / "on") == metrics(tmp_path / "off")


def last_step(save_dir):
    path = save_dir / "metrics.jsonl"
    return int(["0", *re.findall(r'"update_step": (\d+),', path.read_text() if path.exists() else "")][-1])


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, outcome(process)
        time.sleep(0.01)


@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 1)])
def test_steps_go_on_while_a_save_is_held_up_until_the_next_is_due(small, tmp_path, ranks, rank):
    victim = Survivor(small, tmp_path, ranks, num_training_steps=10, save_every=3, keep_checkpoints=1)
    gate = tmp_path / "gate"
    with victim.launch(calls="write", place="model_6.partial", rank=rank, action="hold", gate=gate) as process:
        wait_until(lambda: last_step(victim.save_dir) >= 9, process)
        assert sorted(path.name for path in victim.save_dir.glob("model_*")) == ["model_3", "model_6.partial"]
        gate.touch()
        status, log = outcome(process)
    assert status == 0 and re.findall(r"saved .*/model_(\d+) in", log) == ["3", "6", "9", "10"]
    victim.check_finished()


def test_a_signal_waits_for_the_save_in_flight_and_then_saves_its_own_step(small, tmp_path):
    victim = Survivor(small, tmp_path, num_training_steps=2, save_every=5)
    victim.options["num_training_steps"], gate = "1B", tmp_path / "gate"
    with victim.launch(calls="write", place="model_5.partial", action="hold", gate=gate) as process:
        wait_until(lambda: last_step(victim.save_dir) >= 10, process)
        process.send_signal(signal.SIGTERM)
        gate.touch()
        assert outcome(process)[0] == 75
    assert checkpoint_steps(victim.save_dir) == [5, 10] and not list(victim.save_dir.glob("*.partial"))


def test_a_save_is_published_during_a_long_evaluation(small, tmp_path):
    """The second rank writes its files only once the evaluation is due. That would take long, so it is stopped."""
    (tmp_path / "long.jsonl").write_bytes(json_lines(["a" * 600_000]))
    run("lm-tokenize", "--tokenizer", "bytes", "--output", tmp_path, tmp_path / "long.jsonl")
    victim, gate = Survivor(small, tmp_path, 2, num_training_steps=1, save_every=2), tmp_path / "gate"
    victim.options |= {"num_training_steps": 4, "eval_every": 3, "val_data_path": tmp_path / "long.bin"}
    victim.options |= {"layout": "stream", "max_length": 4, "batch_size": 1}
    with victim.launch(calls="write", place="model_2.partial", rank=1, action="hold", gate=gate) as process:
        wait_until(lambda: last_step(victim.save_dir) >= 3, process)
        time.sleep(0.1)  # The ranks ask about the save once more before they evaluate.
        gate.touch()
        wait_until((victim.save_dir / "model_2").exists, process)
        process.send_signal(signal.SIGUSR1)
        _, log = outcome(process)
    assert "validation loss" not in log and checkpoint_steps(victim.save_dir) == [2, 3], log


def test_a_peak_of_memory_beside_a_save_is_counted(small, inject, tmp_path):
    """The second rank is still writing the checkpoint of step 2 during step 3."""
    faults = [Fault(1, "sync_2", 1, "sleep", 1), Fault(1, "totals", 3, "borrow", 64 << 20)]
    small.train(tmp_path, ranks=2, save_every=2, num_training_steps=6, prefix=inject(*faults))
    peaks = [line["max_memory"] for line in update_metrics(tmp_path)]
    assert all(56 << 20 < peak - peaks[1] < 68 << 20 for peak in peaks[2:]), peaks


NO_THREAD = [(1, 1, "sync_4", 0), (1, 1, "sync_4", 3), (0, 2, "publish", 3)]


@pytest.mark.parametrize(("rank", "thread", "call", "seconds"), sample(NO_THREAD, 3))
def test_a_save_without_a_thread_blocks_with_the_slow_time_out(small, inject, tmp_path, rank, thread, call, seconds):
    """The first rank's second thread would publish the checkpoint."""
    faults = inject(Fault(rank, "thread", thread, "spoil"), Fault(rank, call, 1, "sleep", seconds))
    log = small.train(tmp_path, ranks=2, save_every=4, watchdog_timeout=2 if seconds else None, prefix=faults).stderr
    assert log.count("pauses the training, as a rank cannot start a thread") == 1
    assert checkpoint_steps(tmp_path) == [4, 8, 12]


def plan(small, tmp_path, **options):
    return json.loads(run("lm-train", *small.arguments(tmp_path, {"plan": True, "json": True} | options)).stdout)


def test_the_plan_has_the_copy_and_a_run_without_room_for_it_saves_as_before(small, tmp_path):
    options = WIDE | {"device": "cpu", "num_training_steps": 2, "save_every": 1, "batch_size": "auto"}
    planned = plan(small, tmp_path, **options)
    total, copy = planned["memory"]["total"], planned["background_save_bytes"]
    assert copy == pytest.approx(planned["checkpoint_bytes"], abs=1024)
    assert plan(small, tmp_path, background_save=False, **options)["background_save_bytes"] == 0
    assert copy / 2 < plan(small, tmp_path, ranks=2, **options)["background_save_bytes"] < copy * 0.6
    for name, spare, line in (("roomy", copy, BACKGROUND), ("tight", copy - 4096, NO_ROOM)):
        sized = plan(small, tmp_path, device_memory=total + spare, **options)
        assert (sized["fits"], sized["background_save_fits"]) == (True, name == "roomy")
        assert sized["batch_size"] == planned["batch_size"]
        assert line in small.train(tmp_path / name, device_memory=total + spare, **options).stderr
    assert checkpoints(tmp_path / "roomy") == checkpoints(tmp_path / "tight")


def test_a_job_whose_only_save_is_its_last_reserves_nothing(small, tmp_path):
    assert BACKGROUND not in small.train(tmp_path, save_every=4, stop_after=4, status=75).stderr
    assert BACKGROUND in small.train(tmp_path, save_every=4, stop_after=9, status=75).stderr
    assert BACKGROUND not in small.train(tmp_path, save_every=4).stderr
