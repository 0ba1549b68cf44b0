"""Each usual way to ask a real SLURM for resources: what the ranks get, and what a successor keeps.

The programs are stand-ins that record what they get.
"""

import json
import re
import shlex
import shutil
from collections import Counter

import pytest
from support.programs import BUILD, FULL

# Under srun, or as a batch script's one process, it notes what it was given in place of doing the work.
RECORDER = """#!/bin/bash
[[ " $* " != *" --help "* && " $* " != *" --print_options "* ]] || exec {real} "$@"
printf '{{"job": "%s", "node": "%s", "gpus": "%s", "cores": "%s", "memory": "%s"}}\\n' "$SLURM_JOB_ID" \\
    "$SLURMD_NODENAME" "$CUDA_VISIBLE_DEVICES" "$SLURM_CPUS_PER_TASK" "$SLURM_MEM_PER_NODE" >>"${{0##*/}}.jsonl"
[[ $0 != */lm-eval ]] || echo '{{"loss": 1, "perplexity": 3}}'
[[ $0 != */lm-train || ! -e stop || $SLURM_JOB_ID != "$LMSUITE_FIRST_JOB" ]] || exit 75
"""

# Each request has the ranks, the GPUs and the cores a rank that it must give. A node has 4 GPUs and 32 cores, and a
# request for GPUs that gives each rank a core of its own is left as it is.
REQUESTS = [
    ("", 1, 1, 4),
    ("--gpus-per-node=4", 4, 4, 4),
    ("--gpus=6 --cpus-per-gpu=3 --mem-per-cpu=100M", 6, 6, 3),
    ("--ntasks=2 --gpus-per-task=1 --cpus-per-task=2", 2, 2, 2),
    ("--gres=none --ntasks=2 -c 1", 2, 0, 1),
]
MORE_REQUESTS = [
    ("--gpus-per-node=4 --cpus-per-gpu=2", 4, 4, 2),
    ("--gpus-per-node=4 --ntasks-per-node=4", 4, 4, 1),
    ("--nodes=2 --gpus-per-node=a100:2 --cpus-per-gpu=4", 4, 4, 4),
    ("--nodes=2 --ntasks=4 --gpus-per-node=2", 4, 4, 4),
    ("--nodes=2 --ntasks-per-node=2 --gres=gpu:2 -c 3", 4, 4, 3),
    ("--gres=gpu:a100:2 --mem-per-gpu=1G", 2, 2, 4),
    ("--gres=gpu", 1, 1, 1),
    ("--gres=none", 1, 0, 4),
    ("--gres=none --ntasks=3", 3, 0, 4),
    ("--gres=gpu:0", 1, 0, 4),
    ("-G 2", 2, 2, 4),
    ("--gpus=8", 8, 8, 4),
    ("--gpus=5", 5, 5, 4),
    ("--gpus=a100:4 --cpus-per-task=3", 4, 4, 3),
    ("--gpus=4 --ntasks=4 -c 2", 4, 4, 2),
    ("--gpus=4 --ntasks=4 --nodes=2", 4, 4, 1),
    ("--gpus=2 --ntasks-per-gpu=1", 2, 2, 1),
    ("--ntasks=6 --gpus-per-task=1", 6, 6, 1),
    ("--nodes=2 --ntasks-per-node=2 --gpus-per-task=1", 4, 4, 1),
    ("--ntasks=2 --gpus-per-task=1 --cpus-per-gpu=3", 2, 2, 3),
    ("--ntasks=2", 2, 2, 4),
    ("--ntasks=6", 6, 6, 4),
    ("--ntasks=5 -c 1", 5, 5, 1),
    ("--ntasks-per-node=2", 2, 2, 4),
    ("--nodes=2", 2, 2, 4),
    ("--cpus-per-task=2", 1, 1, 2),
    ("--cpus-per-gpu=6", 1, 1, 6),
    ("--mem-per-cpu=1G", 1, 1, 4),
]
# sbatch gives these one task, whose cores the ranks divide.
WHOLE_NODE_REQUESTS = [
    ("--gpus-per-node=4 --cpus-per-task=24", 4, 4, 6),
    ("--exclusive", 4, 4, 8),
    ("--exclusive --gpus-per-node=2 --mem=0", 2, 2, 16),
]
ALL_REQUESTS = REQUESTS + MORE_REQUESTS * FULL


@pytest.fixture
def site(site, small):
    site.use_datasets_of(small)
    (site.folder / "recorders").mkdir()
    for name in ("lm-train", "lm-eval", "lm-convert", "lm-tokenize", "lm-shard"):
        recorder = site.folder / "recorders" / name
        recorder.write_text(RECORDER.format(real=shlex.quote(str(BUILD / "bin" / name))))
        recorder.chmod(0o755)
    (site.folder / "recorders/lm-sweep").symlink_to(BUILD / "bin/lm-sweep")
    site.set(BIN="recorders")
    return site


def records(site, program):
    site.cluster.wait_for_all_jobs()
    path = site.folder / f"{program}.jsonl"
    assert path.exists(), logs(site)
    return [json.loads(line) for line in path.read_text().splitlines()]


def logs(site):
    return "".join(log.read_text() for log in site.folder.glob("*.log"))


def check_ranks(site, found, ranks, gpus, cores):
    """A node has a GPU for each of its ranks, whether they see all of those or one each."""
    devices = {(rank["node"], gpu) for rank in found for gpu in rank["gpus"].split(",") if gpu.isdigit()}
    assert (len(found), len(devices), {rank["cores"] for rank in found}) == (ranks, gpus, {str(cores)}), logs(site)
    assert not gpus or Counter(node for node, _ in devices) == Counter(rank["node"] for rank in found)


@pytest.mark.parametrize(("asked", "ranks", "gpus", "cores"), ALL_REQUESTS + WHOLE_NODE_REQUESTS * FULL)
def test_training_gets_what_was_asked(site, asked, ranks, gpus, cores):
    site.sbatch("pretrain.sh", options=asked.split()).expect_end()
    for program in ("lm-train", "lm-eval"):
        check_ranks(site, records(site, program), ranks, gpus, cores)


@pytest.mark.parametrize(
    ("asked", "ranks", "gpus", "cores"), ALL_REQUESTS + WHOLE_NODE_REQUESTS if FULL else REQUESTS[2:4]
)
def test_a_successor_gets_the_same(site, asked, ranks, gpus, cores):
    """A job that may not be requeued is followed by a successor, also to get the GPU that it lacks."""
    (site.folder / "stop").touch()
    site.sbatch("pretrain.sh", options=["--no-requeue", *asked.split()])
    found = records(site, "lm-train")
    jobs = sorted({rank["job"] for rank in found})
    assert len(jobs) == 2, logs(site)
    if "--cpus-per-gpu" not in asked:  # Without a requeue, the first job has only the cores that SLURM gave it.
        cores = found[0]["cores"]
    for job in jobs:
        check_ranks(site, [rank for rank in found if rank["job"] == job], ranks, gpus, cores)


@pytest.mark.parametrize(("asked", "ranks", "gpus", "cores"), ALL_REQUESTS if FULL else REQUESTS[1:2])
def test_the_site_file_asks_in_the_same_ways(site, asked, ranks, gpus, cores):
    """A script that submits itself adds four cores a rank, unless cores are stated."""
    site.set(GPU_JOB=asked.split())
    cores = cores if re.search("--cpus-per|-c ", asked) else 4
    (job,) = site.jobs_of("evaluate.sh", ".")
    check_ranks(site, records(site, "lm-eval"), ranks, gpus, cores)
    assert job.restarts() == 0


def test_a_successor_keeps_the_rest_of_the_request(site):
    (site.folder / "stop").touch()
    asked = ["--job-name=a b|c", "--comment=x, y", "--nice=7", "--exclude=n1", "--time=77", "--time-min=70"]
    asked += ["--gpus=a100:2", "--mem-per-gpu=1G", "--cpus-per-gpu=2", "--mail-type=END", "--no-requeue"]
    first = site.sbatch("pretrain.sh", options=asked)
    jobs = sorted({rank["job"] for rank in records(site, "lm-train")})

    def request_of(job):
        keys = "JobName|Comment|Nice|ExcNodeList|TimeLimit|TimeMin|TresPerJob|MemPerTres|CpusPerTres|MailType|TRES"
        shown = site.cluster.run("scontrol", "show", "job", job).stdout
        return dict(re.findall(rf"\b({keys})=(.*?)(?= \w+=|$)", shown, re.MULTILINE))

    assert len(jobs) == 2, logs(site)
    request, successor = map(request_of, jobs)
    # SLURM's backfill scheduler may start a job with its --time-min, so the successor's limit is read from its command.
    assert f" --time={request['TimeLimit'].removeprefix('0')} " in logs(site)
    assert successor | {"TimeLimit": request["TimeLimit"]} == request, logs(site)
    assert len(request_of(first.number)) == 11


# Each has a script's request, and the cores and MiB of memory a node that it must give. A core brings 500 MiB.
CPU_REQUESTS = [("tokenize", "--cpus-per-task=2 --mem-per-cpu=1G", "2", ""), ("shard", "", "2", "4096")]
MORE_CPU_REQUESTS = [
    ("tokenize", "", "8", "4096"),
    ("tokenize", "--ntasks=3 --mem=1G", "3", "1024"),
    ("shard", "--gpus=1 --cpus-per-gpu=3 --mem-per-gpu=1G", "3", ""),
    ("shard", "--mem-per-cpu=1G", "2", ""),
    ("convert", "", "1", "8192"),
    ("convert", "--mem-per-cpu=1G", "1", ""),
]


@pytest.mark.parametrize("from_site_file", [False, True] if FULL else [False])
@pytest.mark.parametrize(("name", "asked", "cores", "memory"), CPU_REQUESTS + MORE_CPU_REQUESTS * FULL)
def test_a_script_of_one_process_gets_what_was_asked(site, name, asked, cores, memory, from_site_file):
    shutil.rmtree(site.data)
    site.write_c4(train_files=1)
    tokenize = [BUILD / "bin/lm-tokenize", "--tokenizer=bytes", "--output", site.data / "tokens-bytes"]
    site.command(*tokenize, *site.data.glob("c4/*"))
    options, arguments = ["--array=0-1"] * (name == "tokenize") + asked.split(), ["."] * (name == "convert")
    if from_site_file:
        site.set(CPU_JOB=options)
    job = (
        site.jobs_of(f"{name}.sh", *arguments)[0]
        if from_site_file
        else site.sbatch(f"{name}.sh", *arguments, options=options)
    )
    job.expect_end()
    assert {(task["cores"], task["memory"]) for task in records(site, f"lm-{name}")} == {(cores, memory)}, logs(site)


@pytest.mark.parametrize("script", ["sweep.sh", "pipeline.sh"] if FULL else ["sweep.sh"])
def test_a_script_that_submits_passes_the_sites_request_on(site, script):
    site.set(GPU_JOB=["-G2", "--cpus-per-gpu", "3"])
    site.run(script)
    check_ranks(site, records(site, "lm-train"), 2, 2, 3)


@pytest.mark.parametrize("script", ["sweep.sh", "pipeline.sh"] if FULL else ["pipeline.sh"])
def test_gpus_that_would_not_reach_the_runs_are_refused(site, script):
    assert "GPU_JOB" in site.sbatch(script, options=["--gpus=2"]).expect_end("FAILED")
