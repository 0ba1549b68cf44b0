"""A save in the background lets the steps go on, and writes the files of a save that pauses them."""

import json
import re
import signal
import time

import pytest
from support.file_faults import outcome
from support.methods import options_of
from support.programs import run
from support.sampling import sample
from support.small_run import folder_bytes, metrics
from support.survival import Survivor, checkpoint_steps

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
