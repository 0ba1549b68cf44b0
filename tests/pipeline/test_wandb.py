"""--report_to wandb and lm-wandb, by what the real client writes offline, or sends to a stand-in for its server."""

import contextlib
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.inspecting import tensor_lines
from support.programs import BUILD, ENVIRONMENT, FULL, ROOT, command, refused, run
from support.results import saved_settings
from support.small_run import metrics
from support.wandb_files import OFFLINE, segments
from support.wandb_server import wandb_server

ENDLESS = {"num_training_steps": 10**6, "max_length": 8, "total_batch_size": 1, "batch_size": 1}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    """No test has the user's key or settings, and the client reaches no host."""
    for name in [name for name in ENVIRONMENT if name.startswith("WANDB_") or name == "NETRC"]:
        monkeypatch.delitem(ENVIRONMENT, name)
    home = str(tmp_path_factory.mktemp("home"))
    for name, value in (OFFLINE | {"LMSUITE_PYTHON": sys.executable, "HOME": home, "WANDB_CONFIG_DIR": home}).items():
        monkeypatch.setitem(ENVIRONMENT, name, value)


def recorded_rows(save_dir):
    rows = {}
    for line in map(json.loads, (save_dir / "metrics.jsonl").read_text().splitlines()):
        numbers = {key: value for key, value in line.items() if not isinstance(value, str) and key != "max_length"}
        rows.setdefault(line["update_step"], {"_step": line["update_step"]}).update(numbers)
    for step, lines in tensor_lines(save_dir).items() if (save_dir / "tensors.jsonl").exists() else ():
        for name, line in lines.items():
            rows[step] |= {f"{key}/{name}": value for key, value in line.items() if isinstance(value, float)}
    return list(rows.values())


def sent_rows(folder):
    found = segments(folder)
    assert len({segment.run.run_id for segment in found}) == 1 and all(segment.run.resume for segment in found)
    return [row for segment in found for row in segment.rows]


def losses(rows):
    return [(row["_step"], row["loss"]) for row in rows]


def evaluated(small):
    return {"val_data_path": small.validation, "eval_max_tokens": 60, "eval_every": 3}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def started(program, *arguments):
    options = {"stderr": subprocess.PIPE, "text": True, "env": ENVIRONMENT, "start_new_session": True}
    with subprocess.Popen(command(program, *arguments), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_up_to(process, text):
    assert any(text in line for line in process.stderr)


def descendants(pid):
    children = [int(n) for path in Path(f"/proc/{pid}/task").glob("*/children") for n in path.read_text().split()]
    return children + [later for child in children for later in descendants(child)]


def stand_in(folder, body):
    """A program for LMSUITE_PYTHON."""
    path = folder / "python"
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return {"LMSUITE_PYTHON": str(path)}


def test_two_ranks_send_the_numbers_the_settings_and_the_labels_and_no_more(small, tmp_path):
    save_dir, key = tmp_path / "it's $a run", "0123456789abcdef" * 2 + "01234567"
    seen = shlex.quote(str(tmp_path / "seen"))
    env = stand_in(tmp_path, f'{{ env; ls -l /proc/self/fd; }} >>{seen}; exec {shlex.quote(sys.executable)} "$@"')
    env |= {"WANDB_PROJECT": "other", "WANDB_TAGS": "b,c", "WANDB_RUN_GROUP": "seeds", "WANDB_API_KEY": key}
    labels = {"project": "c4", "entity": "lab", "name": "é `x`", "model_name": "tiny", "tags": "a, b,"}
    small.train(save_dir, 2, env=env, report_to="wandb", eval_at_begining=True, **evaluated(small), **labels)

    (segment,) = segments(save_dir)
    assert segment.rows == recorded_rows(save_dir) and len(segment.rows) == 13 and segment.exit_codes == [0]
    about, settings = segment.run, saved_settings(save_dir)
    assert (about.project, about.entity, about.display_name, about.run_group) == ("c4", "lab", "é `x`", "seeds")
    assert list(about.tags) == ["a", "b", "c"]
    assert settings["options"].items() <= segment.config.items() and "report_to" not in settings["options"]
    assert segment.config["parameters"] == settings["parameters"]
    assert segment.kinds <= {"header", "run", "telemetry", "history", "summary", "exit"}
    assert not list(save_dir.glob("wandb/*/files/*")) and not about.git.commit
    written = [path for folder in (save_dir, Path(ENVIRONMENT["HOME"])) for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in written if key.encode() in path.read_bytes()]
    inherited = (tmp_path / "seen").read_text()
    assert "PMI_" not in inherited and inherited.count(" -> ") == 4  # ls has three streams, and the folder.


def test_nothing_starts_without_the_flag(small, tmp_path):
    env = stand_in(tmp_path, f"touch {shlex.quote(str(tmp_path / 'started'))}")
    save_dir = tmp_path / "it's $a run"
    log = small.train(save_dir, env=env, project="c4", with_tracking=True, wandb_watch=True).stderr
    assert shlex.split(log.partition("to upload the run: ")[2].splitlines()[0]) == ["lm-wandb", str(save_dir)]
    assert not (tmp_path / "started").exists()
    small.train(save_dir, env=env, report_to="wandb")
    (tmp_path / "started").unlink()
    run("lm-train", "--config", save_dir / "settings.json", "--save_dir", tmp_path / "replay", env=env)
    assert not (tmp_path / "started").exists()


def test_each_step_is_there_once_through_undone_steps_an_extension_and_another_score(small, tmp_path):
    options = {"report_to": "wandb", "save_every": 2, "scheduler": "constant", **evaluated(small)}
    small.train(tmp_path, num_training_steps=5, project="c4", **options)
    for name in ("model_4", "model_5"):
        shutil.rmtree(tmp_path / name)
    small.train(tmp_path, num_training_steps=7, **options | {"report_to": None})
    small.train(tmp_path, **options)
    scored = metrics(tmp_path)[-1]["eval_loss"]
    small.train(tmp_path, **options | {"val_data_path": small.tokens, "allow_val_overlap": True})

    first, extended, rescored = segments(tmp_path)
    assert (len(first.rows), extended.run.project, extended.config["num_training_steps"]) == (5, "c4", 12)
    assert losses(sent_rows(tmp_path)) == losses(recorded_rows(tmp_path))
    assert extended.rows[-1]["eval_loss"] == scored
    assert rescored.summary["eval_loss"] == metrics(tmp_path)[-1]["eval_loss"] != scored


def test_tensors_and_named_sets_through_an_extension_and_a_branch(small, tmp_path):
    run_dir, branch = tmp_path / "run", tmp_path / "branch"
    options = evaluated(small) | {"val_data_path": [f"web={small.validation}", f"seen={small.tokens}"]}
    options |= {"allow_val_overlap": True, "optimizer": "galore_adamw", "rank": 4, "scheduler": "constant"}
    options |= {"log_tensors_every": 2, "log_spectra_every": 3, "report_to": "wandb"}
    small.train(run_dir, 2, num_training_steps=4, sharding="full", **options)
    small.train(run_dir, num_training_steps=6, **options)
    small.train(branch, num_training_steps=9, continue_from=run_dir, **options)

    for save_dir, steps in ((run_dir, range(1, 7)), (branch, range(7, 10))):
        rows = sent_rows(save_dir)
        assert rows == recorded_rows(save_dir) and [row["_step"] for row in rows] == list(steps)
        keys = [
            f"{key}/model.layers.1.mlp.up_proj.weight" for key in ("update_norm", "kept_energy", "grad_stable_rank")
        ]
        assert rows[-1].keys() >= {*keys, "optimizer/kept_energy", "eval_loss", "eval_loss/web", "eval_loss/seen"}
    assert segments(run_dir)[0].run.run_id != segments(branch)[0].run.run_id


def test_a_start_from_nothing_is_the_same_run_only_with_the_same_settings_and_folder(small, tmp_path):
    def start(status, **changes):
        small.train(tmp_path / "run", status=status, report_to="wandb", **changes)
        for checkpoint in tmp_path.glob("run/model_*"):
            shutil.rmtree(checkpoint)
        last = segments(tmp_path / "run")[-1]
        return last.run.run_id, [row["_step"] for row in last.rows]

    first, steps = start(75, stop_after=3)
    assert steps == [1, 2, 3] and start(75, stop_after=5, wall_time=1000) == (first, [4, 5])
    second, steps = start(75, stop_after=2, lr=1e-3)
    assert second != first and steps == [1, 2]
    shutil.rmtree(tmp_path / "run")
    third, steps = start(75, stop_after=2, lr=1e-3)
    assert third not in (first, second) and steps == [1, 2]


def test_signals_to_every_process_of_the_job_lose_no_step(small, tmp_path):
    """SLURM sends SIGTERM so. It also ends the client's service."""
    with started("lm-train", *small.arguments(tmp_path, {"report_to": "wandb", **ENDLESS})) as job:
        read_up_to(job, "wandb: writing the run")
        companion, service = descendants(job.pid)
        os.kill(service, signal.SIGTERM)
        for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM):
            os.kill(companion, number)
        os.killpg(job.pid, signal.SIGINT)
        log = job.stderr.read()
        assert job.wait() == 75 and "warning" not in log, log
    assert sent_rows(tmp_path) == recorded_rows(tmp_path)


@pytest.mark.parametrize("with_companion", [False, True] if FULL else [True])
def test_a_killed_job(small, tmp_path, with_companion):
    with started("lm-train", *small.arguments(tmp_path, {"report_to": "wandb", **ENDLESS})) as job:
        read_up_to(job, "wandb: writing the run")
        for pid in [job.pid, *(descendants(job.pid) if with_companion else [])]:
            os.kill(pid, signal.SIGKILL)
        job.wait()
    if with_companion:
        run("lm-wandb", tmp_path)
    wait_until(lambda: json.loads((tmp_path / "wandb/lmsuite.json").read_text())["next_step"] > 0)
    assert sent_rows(tmp_path) == recorded_rows(tmp_path)
    assert [segment.exit_codes for segment in segments(tmp_path)] == [[0 if with_companion else 1]]


def test_a_follower_waits_for_the_run_and_outlasts_its_jobs(small, tmp_path):
    save_dir = tmp_path / "run"
    with started("lm-wandb", save_dir, "--follow", "--name", "mine") as follower:
        read_up_to(follower, "waiting for the first step")
        small.train(save_dir, status=75, stop_after=5, save_every=2, name="its own")
        read_up_to(follower, "writing the run")
        assert "another lm-wandb" in run("lm-wandb", save_dir, status=1).stderr
        shutil.rmtree(save_dir / "model_5")
        small.train(save_dir, **evaluated(small))
        assert follower.wait(120) == 0
    (segment,) = segments(save_dir)
    assert losses(segment.rows) == losses(recorded_rows(save_dir))
    assert segment.run.display_name == "mine" and segment.config["val_data_path"] == str(small.validation)
    assert segment.rows[-1]["eval_loss"] == metrics(save_dir)[-1]["eval_loss"]


def test_runs_of_the_first_release_upload_by_hand(tmp_path):
    copies = [shutil.copytree(ROOT / "tests/samples" / name, tmp_path / name) for name in ("run-v1", "run-v1-scores")]
    run("lm-wandb", *copies, "--tags", "old")
    for copy in copies:
        (segment,) = segments(copy)
        assert segment.rows == recorded_rows(copy)
        assert (segment.run.project, segment.run.display_name, segment.run.tags) == ("lmsuite", copy.name, ["old"])


@pytest.mark.parametrize("name", ["", "web="] if FULL else ["web="])
def test_odd_lines_and_a_step_that_awaits_its_evaluation(small, tmp_path, name):
    save_dir = tmp_path / "run"
    small.train(save_dir, **evaluated(small) | {"val_data_path": f"{name}{small.validation}"})
    first = (save_dir / "metrics.jsonl").read_text().splitlines()[0]
    second = json.dumps({"update_step": 2, "loss": None, "optimizer/new": 0.5, "note": "text", "list": [1]})
    third = json.dumps({"update_step": 3, "loss": 1})
    (save_dir / "metrics.jsonl").write_text(f'{first}\n\0\0\0\n{second}\n{third}\n{{"update_step": 3, "eval_lo')
    (save_dir / "tensors.jsonl").write_text(json.dumps({"update_step": 2, "tensor": "mine", "secret": 2.5}) + "\n")
    elsewhere = {"WANDB_DIR": str(tmp_path)}
    log = run("lm-wandb", save_dir, env=elsewhere).stderr
    assert "metrics.jsonl: left out 1 damaged lines" in log and "step 3 waits" in log
    _, row = sent_rows(tmp_path)
    assert math.isnan(row.pop("loss"))
    assert row == {"_step": 2, "update_step": 2, "optimizer/new": 0.5}

    with (save_dir / "metrics.jsonl").open("a") as file:
        file.write('ss": 4}\n')
    run("lm-wandb", save_dir, env=elsewhere)
    assert sent_rows(tmp_path)[2:] == [{"_step": 3, "update_step": 3, "loss": 1, "eval_loss": 4}]


def test_online_the_server_says_which_step_is_next(small, tmp_path):
    with wandb_server() as server:
        log = small.train(tmp_path, status=75, stop_after=5, report_to="wandb", env=server.environment).stderr
        (line,) = (line for line in log.splitlines() if "wandb" in line)
        assert "run wandb login" in line and not server.history

        env = server.environment | {"WANDB_API_KEY": "0123456789" * 4}
        assert "sent steps 1 to 5" in run("lm-wandb", tmp_path, env=env).stderr
        small.train(tmp_path)
        server.refuses_steps = True
        assert "403" in run("lm-wandb", tmp_path, status=1, env=env).stderr
        server.refuses_steps = False
        shutil.rmtree(tmp_path / "wandb")
        assert "sent steps 6 to 12" in run("lm-wandb", tmp_path, env=env).stderr
    assert losses(map(json.loads, server.history)) == losses(recorded_rows(tmp_path))
    assert server.files == {"config.yaml", "wandb-summary.json"}


def test_bad_folders_are_refused(finished, tmp_path):
    refused("lm-wandb", saying=["give the save_dir"])
    refused("lm-wandb", finished, finished, "--follow", saying=["one run"])
    refused("lm-wandb", finished / "model_6", saying=["model_6", "no settings.json"])
    (tmp_path / "settings.json").write_text("[" * 10**5)
    refused("lm-wandb", tmp_path, saying=[tmp_path / "settings.json", "damaged"])
    assert not (finished / "model_6/wandb").exists() and not (tmp_path / "wandb").exists()


def with_client(folder, source):
    (folder / "wandb.py").write_text(source)
    return {"PYTHONPATH": str(folder)}


FAULTS = {
    "no Python": (lambda folder: {"LMSUITE_PYTHON": str(folder / "none")}, "set LMSUITE_PYTHON"),
    "old Python": (lambda folder: stand_in(folder, "echo SyntaxError >&2; exit 1"), "(SyntaxError)"),
    "no client": (lambda folder: with_client(folder, "import absent"), "pip install"),
    "crash": (lambda folder: with_client(folder, "import os; print('noise'); os.abort()"), "was killed"),
    "hang": (lambda folder: stand_in(folder, "exec sleep 1000"), "--report_timeout"),
    "bad project": (lambda folder: {"WANDB_PROJECT": "a/b"}, "a/b"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_client_costs_one_line(small, finished, tmp_path, fault):
    make, remedy = FAULTS[fault]
    timeout = 1 if fault == "hang" else 120
    result = small.train(tmp_path / "run", env=make(tmp_path), report_to="wandb", report_timeout=timeout)
    (line,) = (line for line in result.stderr.splitlines() if "wandb" in line or not line.startswith("lm-train"))
    assert remedy in line and result.stdout == ""
    assert metrics(tmp_path / "run") == metrics(finished)


def test_a_missing_companion_costs_one_line(small, tmp_path):
    (tmp_path / "bin").mkdir()
    alone = shutil.copy(BUILD / "bin/lm-train", tmp_path / "bin")
    words = [alone, *small.arguments(tmp_path / "run", {"report_to": "wandb", "stop_after": 2})]
    result = subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 75 and f"cannot start {tmp_path}/bin/lm-wandb" in result.stderr
