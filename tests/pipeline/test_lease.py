"""One job at a time has a save_dir. A holder is put on another node by editing its record."""

import errno
import json
import os
import shutil
import signal
import socket
from contextlib import ExitStack, contextmanager

import pytest
from support.file_faults import CHANGES, outcome, running, with_file_fault
from support.methods import options_of
from support.sampling import sample
from support.small_run import folder_bytes
from support.survival import Survivor, entries

ENDLESS = {"num_training_steps": 10**9, "save_every": 0}
PATIENT = 86400  # a --claim_timeout that no test could wait for


def slurm(job, restarts=0):
    return {"SLURM_JOB_ID": str(job), "SLURM_RESTART_COUNT": str(restarts)}


def move_to_another_node(save_dir):
    (path,) = save_dir.glob(".claim/*/holder.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "node17", "pid_space": "another"}))
    return path


def read_until(process, text):
    assert any(text in line for line in process.stderr)


@contextmanager
def training(small, save_dir, env=None, prefix=(), **changes):
    with running("lm-train", *small.arguments(save_dir, ENDLESS | changes), env=env, prefix=prefix) as process:
        read_until(process, "method:")
        yield process


@contextmanager
def frozen(victim, env=None, **fault):
    victim.rewind()
    with victim.launch(env=env, action="stop", **fault) as process:
        assert os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED
        yield process


def wake(process):
    process.send_signal(signal.SIGCONT)
    return outcome(process)


@pytest.fixture(scope="module")
def victim(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("claim")
    options = options_of("adamw", folder, num_training_steps=4, save_every=2, keep_checkpoints=1, claim_timeout=0.2)
    return Survivor(small, folder, **options).begin_after(2)


def test_a_second_job_is_refused_with_the_name_of_the_first(small, tmp_path):
    """Locks fail for both, and the path is spelt another way."""
    save_dir, no_locks = tmp_path / "run", with_file_fault(calls="lock", action="fail_from", amount=errno.ENOLCK)
    (tmp_path / "link").symlink_to(save_dir)
    with training(small, save_dir, env=slurm(41), prefix=no_locks) as first:
        saying = ["in use", f"process {first.pid} on {socket.gethostname()}", "SLURM job 41"]
        small.refuse(tmp_path / "link", saying, ranks=2, env=slurm(42, restarts=1), prefix=no_locks, **ENDLESS)
        move_to_another_node(save_dir)
        log = small.train(save_dir, status=2, prefix=no_locks, claim_timeout=0.1, **ENDLESS).stderr
        assert f"in use by process {first.pid} on node17" in log
        first.terminate()
        assert outcome(first)[0] == 75
    assert len(entries(save_dir)) == 4


def test_a_suspended_job_on_this_node_keeps_its_claim(victim):
    with frozen(victim, calls="write", occurrence=20) as first:
        assert f"in use by process {first.pid}" in victim.train(victim.save_dir, status=2)
        assert wake(first)[0] == 0
    victim.check_finished()


def test_a_copy_of_a_running_job_s_folder_can_be_used(small, tmp_path):
    with training(small, tmp_path / "run", claim_timeout=0.2) as first:
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        small.train(tmp_path / "copy")
        assert first.poll() is None


def test_of_jobs_that_start_together_one_runs(small, tmp_path):
    """They find a dead job's claim."""
    with training(small, tmp_path):
        pass
    with ExitStack() as stack:
        jobs = [stack.enter_context(running("lm-train", *small.arguments(tmp_path, ENDLESS))) for _ in range(4)]
        runs = [any("method:" in line for line in job.stderr) for job in jobs]
        assert sum(runs) == 1
        assert [job.wait() for job, ran in zip(jobs, runs, strict=True) if not ran] == [2] * 3


@pytest.mark.parametrize("fate", ["killed", "not_yet_reaped", "its_id_reused"])
def test_a_dead_job_on_this_node_is_not_waited_for(small, tmp_path, fate):
    with training(small, tmp_path, claim_timeout=PATIENT) as first:
        first.kill()
        os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
        if fate != "not_yet_reaped":
            first.wait()
        if fate == "its_id_reused":
            (path,) = tmp_path.glob(".claim/*/holder.json")
            path.write_text(json.dumps(json.loads(path.read_text()) | {"pid": os.getpid()}))
        assert "over from" not in small.train(tmp_path).stderr
    assert not list(tmp_path.glob(".claim*"))


@pytest.mark.parametrize("record", ["whole", "lost"])
def test_the_claim_of_a_dead_node_lapses(victim, record):
    victim.rewind()
    assert victim.suffer(calls="sync", occurrence=8, action="kill")[0] == -signal.SIGKILL
    path = move_to_another_node(victim.save_dir)
    if record == "lost":
        path.write_text("")
    assert f"{'on node17' if record == 'whole' else 'unknown process'}, which has fallen silent" in victim.finish()


def test_a_requeued_job_ousts_its_predecessor_and_not_the_reverse(small, tmp_path):
    with (
        training(small, tmp_path, env=slurm(7), claim_timeout=PATIENT) as old,
        training(small, tmp_path, env=slurm(7, restarts=1)) as new,
    ):
        status, log = outcome(old)
        assert status == 1 and "another job has taken it over" in log
        small.refuse(tmp_path, [f"process {new.pid}"], env=slurm(7), **ENDLESS)


def test_a_new_step_waits_for_the_last_one_of_its_job_to_end(small, tmp_path):
    with (
        training(small, tmp_path, env=slurm(7), claim_timeout=PATIENT) as old,
        running("lm-train", *small.arguments(tmp_path, ENDLESS), env=slurm(7)) as new,
    ):
        read_until(new, "waiting up to")
        old.terminate()
        assert outcome(old)[0] == 75
        read_until(new, "resuming from")


def test_a_signal_ends_the_wait_for_a_claim_and_leaves_it(small, tmp_path):
    with training(small, tmp_path, claim_timeout=PATIENT):
        pass
    record = move_to_another_node(tmp_path)
    with running("lm-train", *small.arguments(tmp_path, ENDLESS)) as new:
        read_until(new, "waiting up to")
        new.send_signal(signal.SIGINT)
        status, log = outcome(new)
    assert status == 75 and "stopped by SIGINT" in log and record.exists()


def test_a_frozen_node_that_wakes_after_its_claim_has_lapsed_says_so(victim):
    stage = next(stage for stage in victim.stages("write") if stage.path == "metrics.jsonl")
    with frozen(victim, calls="write", occurrence=stage.occurrence) as first:
        move_to_another_node(victim.save_dir)
        assert "fallen silent" in victim.finish()
        status, log = wake(first)
    assert status == 1 and f"error: {victim.save_dir}: another job has taken it over" in log
    victim.check_finished()


def test_wherever_a_job_was_frozen_it_writes_nothing_once_ousted(victim):
    stages = [stage for stage in victim.stages(CHANGES) if "claim" not in stage.path]
    decisive = [
        stage for stage in stages if stage.call in ("truncate", "mkdir") or stage[1:] == ("rename", "model_4.partial")
    ]
    for stage in sorted({*sample(stages, 13), *decisive}):
        with frozen(victim, env=slurm(7), calls=CHANGES, occurrence=stage.occurrence) as first:
            assert "was requeued" in victim.finish(env=slurm(7, restarts=1))
            before = folder_bytes(victim.save_dir), entries(victim.save_dir)
            status, log = wake(first)
        assert (folder_bytes(victim.save_dir), entries(victim.save_dir)) == before, stage
        assert "taken it over" in log if status else "saved" in log, (stage, log)
