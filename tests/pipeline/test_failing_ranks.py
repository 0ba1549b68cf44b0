"""One rank's error, death or freeze ends the job with one message; slow work and a suspension do not.

A case fails unless each of its injected faults has fired.
"""

import os
import re
import subprocess
import time
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import pytest
from support.programs import ENVIRONMENT, FULL, command, full_only, refused, run
from support.rank_faults import EVERY, UNNOTICED, Fault, errors, in_step
from support.sampling import sample
from support.small_run import folder_bytes, metrics

# A time-out that a busy machine does not reach by itself. The waiting rank's watchdog hurries once the fault is there.
TIMEOUT, HASTE = 100, 100


def hurrying(fault, rank):
    return fault._replace(rank=rank, action="hurry", amount=HASTE)


def check_ends(small, inject, save_dir, faults, saying, before=(), ranks=2, **options):
    """A hurried second deadline may beat MPI_Abort, and a launcher has its own status for that."""
    arguments = small.arguments(save_dir, {"watchdog_timeout": TIMEOUT} | options)
    words = command("lm-train", *arguments, ranks=ranks, prefix=inject(*faults, before=before))
    result = subprocess.run(words, capture_output=True, text=True, env=ENVIRONMENT, timeout=300)
    (error,) = errors(result.stderr)
    assert result.returncode not in (0, 2, 75) and re.search(saying, error), result.stderr
    return result.stderr


def test_a_frozen_rank_ends_the_job_with_status_1_and_the_run_resumes(small, inject, tmp_path):
    """Also on three ranks only one speaks."""
    small.train(tmp_path / "sound", ranks=3)
    options = {"ranks": 3, "save_every": 2, "watchdog_timeout": 2}
    frozen = inject(in_step(3, 1, "signal", SIGSTOP))
    (error,) = errors(small.train(tmp_path / "run", **options, prefix=frozen, status=1).stderr)
    assert re.search(r"rank 0 on \S+, in step 3: waited for 2.0s in MPI's all-reduce of tensors", error)
    small.train(tmp_path / "run", ranks=3)
    assert metrics(tmp_path / "run") == metrics(tmp_path / "sound")


@pytest.mark.parametrize(("action", "amount"), sample([("signal", SIGKILL), ("signal", SIGSTOP), ("hang", 0)], every=2))
def test_the_first_rank_is_frozen_dead_or_stuck(small, inject, tmp_path, action, amount):
    """The other gets SIGTERM, as it would from srun, which might not leave it until the time-out."""
    fault = in_step(2, 0, action, amount)
    saying = r"rank 1 on \S+, in step 2: waited for 1m42s in MPI's all-reduce of tensors.*--watchdog_timeout"
    faults = [fault, hurrying(fault, 1), in_step(2, 1, "signal", SIGTERM)]
    log = check_ends(small, inject, tmp_path, faults, saying, before=UNNOTICED)
    assert log.count("in step 2: has SIGTERM, but still waits for other ranks in MPI's all-reduce") == 1


@full_only
def test_a_stuck_rank_names_itself(small, inject, tmp_path):
    fault = in_step(2, 1, "hang")
    check_ends(small, inject, tmp_path, [hurrying(fault, 1), fault], r"rank 1 on \S+, in step 2: stood still for 1m40s")


@pytest.mark.parametrize(
    ("frozen_at", "haste", "saying"),
    sample(
        [
            (("init", 1), Fault(0, "init", 1, "hurry", 1000), "in the start: waited for 10m00s in MPI's start-up"),
            (
                ("totals", 3),
                Fault(0, "totals", 3, "hurry", HASTE),
                "in the evaluation after step 2: .*all-reduce of totals",
            ),
            (
                ("sync", 1),
                Fault(0, "totals", 6, "hurry", HASTE),
                "in the save of step 4: waited for 3m20s .*_slow_timeout",
            ),
        ],
        every=3,
        first=2,
    ),
    ids=lambda value: value[0] if len(value) == 2 else "",
)
def test_a_freeze_outside_an_update(small, inject, tmp_path, frozen_at, haste, saying):
    options = {"val_data_path": small.validation, "eval_every": 2, "save_every": 4, "watchdog_slow_timeout": 200}
    options["background_save"] = False  # Otherwise the freeze would show in some later step.
    check_ends(small, inject, tmp_path, [Fault(1, *frozen_at, "signal", SIGSTOP), haste], saying, **options)


SHUTDOWNS = [
    (Fault(1, "finalize", 1, "hang"), {}, 0),
    (Fault(1, "finalize", 1, "signal", SIGSTOP), {"stop_after": 2, "watchdog_timeout": 0}, 75),
    (Fault(0, "finalize", 1, "hang"), {"lr": -1}, 2),
]


@pytest.mark.parametrize(("fault", "options", "status"), sample(SHUTDOWNS, 3), ids=str)
def test_a_shutdown_of_mpi_that_hangs_changes_no_exit_status(small, inject, tmp_path, fault, options, status):
    faults = [Fault(EVERY, "finalize", 1, "hurry", HASTE), fault]
    log = small.train(tmp_path, ranks=2, prefix=inject(*faults), status=status, **options).stderr
    assert log.count("MPI's shutdown has not finished") == 1 and len(errors(log)) == (status == 2)


def test_mpi_s_own_error_is_placed_and_a_second_deadline_ends_an_abort_that_hangs(small, inject, tmp_path):
    """The first rank's MPI_Abort starts the haste."""
    faults = [Fault(0, "totals", 2, "mpi_error"), Fault(0, "abort", 1, "hurry", HASTE), Fault(0, "abort", 1, "hang")]
    check_ends(small, inject, tmp_path, faults, r"rank 0 on \S+, in step 2: MPI's .* failed: .*network")


@full_only
def test_lm_eval_is_watched_too(small, inject, finished):
    fault = Fault(1, "totals", 1, "signal", SIGSTOP)
    arguments = ["--checkpoint", finished, "--data_path", small.validation, "--watchdog_timeout", 2]
    (error,) = errors(run("lm-eval", *arguments, ranks=2, prefix=inject(fault), status=1).stderr)
    assert "in the evaluation: waited for 2.0s in MPI's all-reduce" in error


GALORE = {"optimizer": "galore_adamw", "rank": 4}
SLOW_WORK = [
    ("sync", {}),
    ("svd", GALORE | {"sharding": "optimizer"}),
    ("svd", GALORE),
    ("svd", GALORE | {"per_layer": True, "grad_clipping": 0, "batch_size": None}),
    ("svd", {"peft_model": "restart_lora", "rank": 4, "restart_every": 4, "sharding": "full"}),
    ("data", {}),
]


@pytest.mark.parametrize(("event", "options"), SLOW_WORK if FULL else SLOW_WORK[:2], ids=str)
def test_a_slow_save_svd_or_start_is_waited_for(small, inject, tmp_path, event, options):
    slow = inject(Fault(1, event, 1, "sleep", 3))
    small.train(tmp_path, ranks=2, watchdog_timeout=2, prefix=slow, **options)
    assert not inject.never_fired() and (tmp_path / "model_12").is_dir()


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0]


def test_a_job_that_is_suspended_for_longer_goes_on(small, inject, tmp_path):
    """Each rank stops itself in the same update."""
    telling = ["sh", "-c", 'echo $$; exec "$@"', "sh"]
    prefix = inject(in_step(3, EVERY, "signal", SIGSTOP), before=telling)
    words = command("lm-train", *small.arguments(tmp_path, {"watchdog_timeout": 2}), ranks=2, prefix=prefix)
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT) as job:
        ranks = [int(job.stdout.readline()) for _ in range(2)]
        while any(state_of(pid) != "T" for pid in ranks):
            time.sleep(0.01)
        time.sleep(2.5)
        for pid in ranks:
            os.kill(pid, SIGCONT)
            time.sleep(0.3)  # the first waits a few ticks for the second
    assert job.returncode == 0


@pytest.mark.parametrize(("read", "where"), [(1, "start"), (40, "update")])
def test_an_error_on_one_rank_ends_all_with_one_message(small, inject, tmp_path, read, where):
    log = small.train(tmp_path, ranks=3, prefix=inject(Fault(2, "data", read, "spoil")), status=1).stderr
    (error,) = errors(log)
    assert re.search(r"error: rank 2 on \S+: .*\.bin: byte \d+: Input/output error", error)
    assert log.splitlines()[-1] == error and ("loss" in log) == (where == "update")


def test_two_runs_on_two_ranks_agree_and_so_do_the_ranks(small, tmp_path):
    """Without sharding each rank saves half of the files from its own copy, and with it each weight has one owner."""
    runs = {"first": "none", "second": "none", "owned": "optimizer"}
    for name, sharding in runs.items():
        small.train(tmp_path / name, ranks=2, sharding=sharding, dropout=0.1, grad_clipping=0)
    first, second, owned = (folder_bytes(tmp_path / name / "model_12") for name in runs)
    assert metrics(tmp_path / "first") == metrics(tmp_path / "second") and first == second
    assert all(first[name] == owned[name] for name in first if name.endswith(".h5"))


BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_NPROCS": "8", "SLURM_PROCID": "0"}
STEP = BATCH_SCRIPT | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "8"}


@pytest.mark.parametrize(
    ("env", "ranks"),
    [(BATCH_SCRIPT, 1), (BATCH_SCRIPT, 2), (STEP, 2), (STEP | {"SLURM_PTY_PORT": "1"}, 1)],
    ids=["alone in a batch script", "mpiexec in a batch script", "mpiexec by way of srun", "alone in srun's shell"],
)
def test_launches_inside_an_allocation_work_beside_a_killed_job_s_files(small, inject, tmp_path, env, ranks):
    with_env = ["env", *(f"{name}={value}" for name, value in env.items())]
    killed = inject(Fault(0, "publish", 1, "signal", SIGKILL))
    small.train(tmp_path, num_training_steps=2, prefix=killed, status=-SIGKILL)
    assert f"on {ranks} x cpu" in small.train(tmp_path, num_training_steps=2, ranks=ranks, prefix=with_env).stderr


@pytest.mark.parametrize(
    "env",
    [
        STEP,
        STEP | {"SLURM_PROCID": "3", "SLURM_PTY_PORT": "1"},
        STEP | {"SLURM_STEP_NUM_TASKS": "1", "OMPI_COMM_WORLD_SIZE": "8"},
    ],
    ids=["srun without --mpi", "with --pty", "another MPI's launcher"],
)
def test_tasks_that_mpi_has_not_joined_are_refused(small, finished, tmp_path, env):
    saying = ["is 8, but MPI sees 1 rank;", "srun --mpi=pmi2"]
    small.refuse(tmp_path / "run", saying, env=env)
    refused("lm-eval", "--checkpoint", finished, "--data_path", small.validation, saying=saying, env=env)
    assert not (tmp_path / "run").exists()


def test_a_world_that_has_only_some_of_the_tasks_is_refused(small, tmp_path):
    """MPICH does not read this variable, and Open MPI does not go by it."""
    small.refuse(tmp_path, ["is 8, but MPI sees 2 ranks"], ranks=2, prefix=["env", "OMPI_COMM_WORLD_SIZE=8"])
