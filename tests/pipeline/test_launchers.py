"""What lm-train and lm-eval ask of MPI, and take from SLURM's variables."""

import os
from signal import SIGKILL

import pytest
from support.programs import run
from support.rank_faults import EVERY, Fault, with_faults

MPI_CANNOT_START = with_faults(Fault(EVERY, "init", 1, "signal", SIGKILL))
PLAN = ["--model_config", "llama_9m", "--plan"]
ONE_CHECK = ["--self_test", "--self_test_only", "allocate"]


@pytest.mark.parametrize(
    "question",
    [
        ["lm-train", *PLAN],
        ["lm-train", "--recipe", "galore_60m", "--print-options"],
        ["lm-train", "--list_methods"],
        ["lm-train", "--list-recipes=true"],
        ["lm-train", "--version"],
        ["lm-eval", "generate", "--help"],
    ],
    ids=lambda words: words[-1],
)
def test_a_question_on_a_login_node_or_in_a_batch_script_starts_no_mpi(question):
    assert run(*question, prefix=MPI_CANNOT_START, env={"SLURM_JOB_ID": "7", "SLURM_PROCID": "0"}).stdout


def test_a_question_under_a_launcher_starts_mpi():
    run("lm-train", *PLAN, prefix=MPI_CANNOT_START, env={"SLURM_STEP_NUM_TASKS": "1"}, status=-SIGKILL)
    assert run("lm-train", "--list_methods", ranks=2).stdout == run("lm-train", "--list_methods").stdout


def test_an_mpi_without_support_for_threads_gets_a_warning():
    assert "warning" not in run("lm-train", *ONE_CHECK).stderr
    log = run("lm-train", *ONE_CHECK, prefix=with_faults(Fault(0, "init", 1, "spoil"))).stderr
    assert "warning: this MPI does not support threads" in log


@pytest.mark.parametrize(("given", "threads"), [("1", 1), ("100000", len(os.sched_getaffinity(0)))])
def test_a_task_keeps_to_the_cores_that_slurm_gave_it(given, threads):
    env = {"SLURM_CPUS_PER_TASK": given}
    assert f"({threads} thread" in run("lm-train", *ONE_CHECK, prefix=["env", "-u", "OMP_NUM_THREADS"], env=env).stdout
