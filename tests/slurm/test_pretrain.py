"""slurm/pretrain.sh on a real SLURM: what it lives through, and what stops it.

One job is signalled, pre-empted, and loses a rank and a node. Its last checkpoint, export and metrics must equal an
undisturbed job's.
"""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support.programs import BUILD, FULL, full_only
from support.rank_faults import LIBRARY as RANK_FAULTS
from support.results import saved_settings, update_metrics
from support.slurm_site import RUNS, SRUN_OPTIONS, Job
from support.small_run import folder_bytes, metrics
from support.wandb_files import OFFLINE, segments

UPDATES = 600 if FULL else 300
RANKS_PER_NODE = 2 if FULL else 1
TWO_NODES = ["--nodes=2", f"--ntasks-per-node={RANKS_PER_NODE}", f"--gres=gpu:{RANKS_PER_NODE}"]
ONE_GPU = ["--gres=gpu:1"]  # a request that says nothing of GPUs is requeued once, to get one
NO_WARNING = "--signal=B:URG@1"  # it replaces the script's own, and bash ignores it


@pytest.fixture
def site(site, small):
    site.use_datasets_of(small)
    return site


@pytest.fixture
def slow_site(site):
    """Its run takes minutes, until `release`."""
    site.write_recipe("small", num_training_steps=UPDATES, save_every=UPDATES // 2, eval_max_tokens=500)
    site.set("export LD_PRELOAD", LD_PRELOAD=BUILD / "tests/libslow_updates.so")
    (site.folder / "slow").touch()
    return site


def release(job):
    (job.site.folder / "slow").unlink()
    return job.expect_end()


def logged_updates(job):
    path = job.site.runs / "small/metrics.jsonl"
    return path.read_text().count('"loss"') if path.exists() else 0


def wait_for_training(job, start):
    """Until lm-train, in its start of this number, has passed all that earlier ones logged."""
    job.wait_for(lambda: len(job.starts()) >= start)
    earlier = logged_updates(job)
    job.wait_for(lambda: logged_updates(job) > earlier + 1)
    assert len(job.starts()) == start, job.log()


def scancel(*options):
    return lambda job: job.cluster.run("scancel", *options, job.number)


def signal_rank(rank, number):
    return lambda job: os.kill(job.process_of_rank(rank), number)


def parent_of(process):
    return int(re.search(r"PPid:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])


def signal_task(job):
    """Under cgroups SLURM signals a task, and not its children."""
    os.kill(parent_of(job.process_of_rank(0)), signal.SIGTERM)


def preemption(mode, grace_seconds=0):
    def preempt(job):
        job.cluster.run(
            "scontrol", "update", "PartitionName=shared", f"PreemptMode={mode}", f"GraceTime={grace_seconds}"
        )
        job.cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")

    return preempt


def lose_node(job):
    """All of the node dies. A slurmd that lived on would report the old start's end late, and so spoil the next."""
    job.cluster.run("scontrol", "update", "PartitionName=shared", "State=DOWN")
    ranks = [job.process_of_rank(rank) for rank in range(RANKS_PER_NODE, 2 * RANKS_PER_NODE)]
    tasks = [parent_of(rank) for rank in ranks]
    lost = [parent_of(tasks[0]), *tasks, *ranks]  # slurmstepd first
    for process in lost:
        os.kill(process, signal.SIGSTOP)
    job.cluster.kill_node("n2")
    for process in lost:
        os.kill(process, signal.SIGKILL)
    job.wait_for(lambda: job.tasks()[0]["State"] == "PENDING")
    job.cluster.start_node("n2")
    job.cluster.wait_until_idle()
    job.cluster.run("scontrol", "update", "PartitionName=shared", "State=UP")


def reach_time_limit(job):
    """SLURM looks at the limits every 30 s."""
    job.cluster.run("scontrol", "update", f"JobId={job.number}", "EndTime=now")
    job.wait_for(lambda: "DUE TO TIME LIMIT" in job.log() and job.restarts() > 0)
    job.cluster.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=60")


# Each event, whether the job is requeued after it, and whether lm-train can save first.
EVENTS = [
    ("the warning at the batch shell", scancel("--batch", "--signal=USR1"), True, True),
    ("a killed rank", signal_rank(1, signal.SIGKILL), False, False),
    ("the warning at one rank", signal_rank(1, signal.SIGUSR1), True, True),
    ("TERM at the batch shell", scancel("--batch", "--signal=TERM"), True, True),
    ("TERM at one task", signal_task, True, True),
    ("pre-emption that cancels", preemption("CANCEL"), True, True),
    ("pre-emption with a grace time", preemption("CANCEL", 300), True, True),
    ("a lost node", lose_node, True, False),
]
MORE_EVENTS = [
    ("pre-emption that requeues", preemption("REQUEUE"), True, True),
    ("TERM at one rank", signal_rank(0, signal.SIGTERM), True, True),
    ("the warning at all ranks", scancel("--signal=USR1"), True, True),
    ("TERM at all ranks", scancel("--signal=TERM"), True, True),
    ("a killed first rank", signal_rank(0, signal.SIGKILL), False, False),
    ("the warning at every process", scancel("--full", "--signal=USR1"), True, True),
    ("TERM at every process", scancel("--full", "--signal=TERM"), True, False),
    ("the user's requeue", lambda job: job.cluster.run("scontrol", "requeue", job.number), True, True),
]


def test_a_disturbed_run_equals_an_undisturbed_one(slow_site):
    job = slow_site.sbatch("pretrain.sh", options=TWO_NODES)
    wait_for_training(job, 1)
    for start, (name, happen, requeues, saves) in enumerate(EVENTS + MORE_EVENTS * FULL, 2):
        restarts, reached = job.restarts(), logged_updates(job)
        happen(job)
        wait_for_training(job, start)
        assert job.restarts() == restarts + requeues, f"{name}:\n{job.log()}"
        assert not saves or job.starts()[-1] >= reached, f"{name}:\n{job.log()}"
    stops = re.findall(r"stopped after step (\d+)", release(job))
    assert len(set(stops)) == len(stops) and set(map(int, stops)) <= set(job.starts())

    slow_site.sbatch("pretrain.sh", "--save_dir", "calm", options=TWO_NODES).expect_end()
    disturbed, calm = slow_site.runs / "small", slow_site.folder / "calm"
    assert (
        saved_settings(calm)["ranks"] == 2 * RANKS_PER_NODE and 0 < saved_settings(calm)["options"]["wall_time"] < 14402
    )
    assert metrics(disturbed) == metrics(calm) and len(update_metrics(calm)) == UPDATES
    for folder in (f"model_{UPDATES}", "export"):
        assert folder_bytes(disturbed / folder) == folder_bytes(calm / folder) != {}
    assert (disturbed / "evaluation.json").read_text() == (calm / "evaluation.json").read_text()


@full_only
def test_wandb_s_companion_changes_no_status_and_sends_each_step_once(slow_site):
    for name, value in (OFFLINE | {"LMSUITE_PYTHON": sys.executable, "WANDB_CONFIG_DIR": slow_site.folder}).items():
        slow_site.set(f"export {name}", **{name: value})
    job = slow_site.sbatch("pretrain.sh", "--report_to=wandb", "--log_tensors_every=50", options=TWO_NODES)
    wait_for_training(job, 1)
    events = [scancel("--batch", "--signal=USR1"), scancel("--signal=TERM"), scancel("--full", "--signal=USR1")]
    for start, happen in enumerate([*events, preemption("REQUEUE")], 2):
        job.wait_for(lambda earlier=start - 2: job.log().count("wandb: writing the run") > earlier)
        happen(job)
        wait_for_training(job, start)
        assert job.restarts() == start - 1, job.log()
    log = release(job)
    assert job.exit_status() == 0 and "the run failed" not in log and "the run is unharmed" not in log, log
    sent = segments(slow_site.runs / "small")
    assert [row["_step"] for segment in sent for row in segment.rows] == list(range(1, UPDATES + 1))
    assert [segment.exit_codes for segment in sent] == [[0]] * 5


def test_a_time_out_with_no_warning_goes_on_and_scancel_stops(slow_site):
    job = slow_site.sbatch("pretrain.sh", "--wall_time=1e6", options=[*TWO_NODES, NO_WARNING])
    wait_for_training(job, 1)
    reach_time_limit(job)
    wait_for_training(job, 2)
    assert job.starts()[1] > 0

    scancel()(job)
    assert "the job was cancelled" in job.expect_end("CANCELLED")
    assert job.restarts() == 1 and not job.cluster.jobs()
    assert (slow_site.runs / f"small/model_{logged_updates(job)}").is_dir()


@full_only
def test_a_second_job_leaves_the_first_alone(slow_site):
    first = slow_site.sbatch("pretrain.sh")
    wait_for_training(first, 1)
    second = slow_site.sbatch("pretrain.sh")
    assert "is in use by" in second.expect_end("FAILED") and second.exit_status() == 2
    release(first)
    assert first.starts() == [0]


def test_without_scontrol_a_successor_goes_on(slow_site):
    slow_site.replace_program("scontrol", "exit 127")
    request = [*TWO_NODES, "--cpus-per-task=3", "--mem=1G", "--time=77", "--job-name=mine"]
    job = slow_site.sbatch("pretrain.sh", "--lr", "1e-3", options=request)
    wait_for_training(job, 1)
    scancel("--batch", "--signal=USR1")(job)
    wait_for_training(job, 2)
    (successor,) = [Job(slow_site, task["JobID"]) for task in job.cluster.jobs()]

    def shape(of):
        return job.cluster.run("squeue", "-h", "-t", "all", "-j", of.number, "-o", "%j %P %l %D %C %m %b").stdout

    assert successor.number != job.number and shape(successor) == shape(job)
    release(successor)
    assert "finished: " in job.log() and len(update_metrics(slow_site.runs / "small")) == UPDATES
    assert saved_settings(slow_site.runs / "small")["options"]["lr"] == 1e-3


@pytest.mark.parametrize("has_scontrol", [True, False] if FULL else [True])
def test_a_task_of_a_sweep_requeues_only_itself(slow_site, has_scontrol):
    if not has_scontrol:
        slow_site.replace_program("scontrol", "exit 127")
    (sweep,) = slow_site.jobs_of("sweep.sh", "--seeds", "1,2")
    folders = [slow_site.runs / f"small-seed{seed}" for seed in (1, 2)]
    sweep.wait_for(lambda: all((folder / "metrics.jsonl").exists() for folder in folders))
    sweep.cluster.run("scancel", "--batch", "--signal=USR1", f"{sweep.number}_1")
    sweep.wait_for(lambda: len(sweep.starts()) > 2)
    (slow_site.folder / "slow").unlink()
    sweep.wait_for(lambda: not sweep.cluster.jobs())
    assert re.findall(r"job \d+_0 starts", sweep.log()) == [f"job {sweep.number}_0 starts"]
    assert len(sweep.starts()) == 3 and all((folder / "export").is_dir() for folder in folders)


def test_stop_after_stops_and_the_same_command_resumes(site):
    first = site.sbatch("pretrain.sh", "--stop_after", 3, options=ONE_GPU)
    assert "stopping at --stop_after 3" in first.expect_end("FAILED")
    assert (first.exit_status(), first.starts(), first.restarts()) == (75, [0], 0)
    second = site.sbatch("pretrain.sh", "--stop_after", 3, options=ONE_GPU)
    assert f"finished: {RUNS}/small/export" in second.expect_end()
    assert (second.starts(), second.restarts()) == ([3], 0)

    changed = site.sbatch("pretrain.sh", "--lr", 1, options=ONE_GPU)
    assert "was trained with --lr" in changed.expect_end("FAILED")
    assert (changed.exit_status(), changed.starts()) == (2, [6])


def test_a_run_from_other_weights_gets_its_own_folder(site, small):
    small.train(site.runs / "small")
    own = ["--data_path", small.tokens, "--num_training_steps=2", "--max_length=8", "--batch_size=2"]
    starts = {
        "from-small": ["--init_from", f"{RUNS}/small/"],
        "small-from-small-model_12": [f"--init_from={RUNS}/small/model_12/", "--recipe=small.json"],
    }
    jobs = {name: site.sbatch("pretrain.sh", *own, *start) for name, start in starts.items()}
    for name, job in jobs.items():
        assert job.expect_end().endswith(f"finished: {RUNS}/{name}/export\n")

    site.run("pipeline.sh", *own, "--init_from", site.runs / "small", "--dry_run")
    namesake = shutil.copytree(site.runs / "small", site.folder / "small")
    assert "holds a run from" in site.run("pretrain.sh", *own, "--init_from", namesake, status=2).stderr


@pytest.mark.parametrize("option", ["--init_from", "--continue_from"] if FULL else ["--init_from"])
def test_a_sweep_from_other_weights_resumes_once_they_are_gone(site, small, option):
    """Its user's text reaches lm-train whole, through sbatch and srun."""
    small.train(site.folder / "trunk")
    prompt = "Run df -h : --seeds 3 --help $(touch ran) *\n'a' \"b\""
    arguments = ["--seeds", "1", option, "trunk", "--num_training_steps=16", "--stop_after=14", "--prompt", prompt]
    (first,) = site.jobs_of("sweep.sh", *arguments)
    assert "stopping at --stop_after 14" in first.expect_end("FAILED")
    shutil.rmtree(site.folder / "trunk")
    (second,) = site.jobs_of("sweep.sh", *arguments)
    assert "finished: " in second.expect_end() and second.starts() == [14]
    assert (
        saved_settings(site.runs / "small-seed1")["options"].items() >= {"prompt": prompt, option[2:]: "trunk"}.items()
    )
    assert site.jobs_of("sweep.sh", *arguments) == [] and not (site.folder / "ran").exists()


def test_labels_a_talkative_library_a_full_log_and_chdir(site):
    talker = site.folder / "prolog"
    talker.write_text("#!/bin/sh\necho print NCCL version 2\n")
    talker.chmod(0o755)
    site.set(SRUN_OPTIONS=[*SRUN_OPTIONS, "--label", f"--task-prolog={talker}"], STARTS_WITHOUT_PROGRESS=1)
    site.set(DATA=site.data, RUNS=site.runs, RECIPE=site.folder / "small.json")
    labelled = site.sbatch("pretrain.sh", options=[*TWO_NODES, "--chdir=..", f"--output={site.folder}/%x-%j.log"])
    unlogged = site.sbatch("pretrain.sh", "--save_dir=unlogged", options=["--output=/dev/full"])
    assert "1: NCCL version 2" in labelled.expect_end()
    unlogged.expect_end()
    for save_dir in (site.runs / "small", site.folder / "unlogged"):
        assert json.loads((save_dir / "evaluation.json").read_text())["tokens"] == metrics(save_dir)[-1]["eval_tokens"]


def test_a_missing_shard_is_named_before_the_first_update(site):
    (site.data / "train-00002.bin").unlink()
    job = site.sbatch("pretrain.sh", options=TWO_NODES)
    assert job.expect_end("FAILED").count("train-00002.bin") == 1
    assert (job.exit_status(), job.starts(), job.restarts()) == (2, [0], 0)
    assert not list(site.runs.rglob("*"))


def test_ranks_that_mpi_does_not_join_are_refused(site):
    site.set(SRUN_OPTIONS=["--mpi=none"])
    job = site.sbatch("pretrain.sh", options=TWO_NODES)
    assert "--mpi=pmi2" in job.expect_end("FAILED")
    assert (job.exit_status(), job.starts()) == (2, [0])


@pytest.mark.parametrize("status", [0, 2, 75] if FULL else [0])
def test_starts_without_progress_stop_whatever_srun_returns(site, status):
    site.set(STARTS_WITHOUT_PROGRESS=3)
    site.replace_program("srun", f"exit {status}")
    job = site.sbatch("pretrain.sh", options=ONE_GPU)
    assert "giving up: 3 starts have not got past step 0" in job.expect_end("FAILED")
    assert (job.exit_status(), job.starts(), job.restarts()) == (1, [0, 0, 0], 1)


def test_a_save_dir_that_cannot_be_written_stops(site):
    site.runs.touch()
    job = site.sbatch("pretrain.sh", options=ONE_GPU)
    assert "cannot be written" in job.expect_end("FAILED") and job.restarts() == 0


def freeze_a_rank(site):
    """In the third update of each start, until the job is requeued."""
    faults = {"LMSUITE_RANK_FAULTS": "1 gradient 9 hang 0", "LD_PRELOAD": RANK_FAULTS}
    site.set("[[ $SLURM_RESTART_COUNT ]] || export LMSUITE_RANK_FAULTS LD_PRELOAD", **faults)


@full_only
def test_a_frozen_rank_is_retried(site):
    freeze_a_rank(site)
    job = site.sbatch(
        "pretrain.sh", "--watchdog_timeout=3", "--save_every=2", "--background_save=false", options=TWO_NODES
    )
    assert "in step 3: " in job.expect_end()
    assert (job.starts(), job.restarts()) == ([0, 2, 4], 0)


@full_only
def test_a_frozen_rank_at_the_time_limit(site):
    """KILL ends the job's script too, so it must have requeued itself by then."""
    freeze_a_rank(site)
    job = site.sbatch("pretrain.sh", options=TWO_NODES)
    job.wait_for(lambda: logged_updates(job) == 2)
    reach_time_limit(job)
    job.expect_end()
    assert job.starts() == [0, 0]


@full_only
@pytest.mark.parametrize(
    ("warning", "arguments", "cause"),
    [("--signal=B:USR1@50", ["--wall_time=1e6"], "USR1"), (NO_WARNING, [], "--wall_time")],
)
def test_a_real_time_limit(slow_site, warning, arguments, cause):
    job = slow_site.sbatch("pretrain.sh", *arguments, options=[*TWO_NODES, "--time=1", warning])
    job.wait_for(lambda: len(job.starts()) > 1)
    assert re.search(f"stopped after step {job.starts()[1]} by .*{cause}", release(job))
    assert "TIME LIMIT" not in job.log() and len(update_metrics(slow_site.runs / "small")) == UPDATES
