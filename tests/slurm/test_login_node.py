"""What the job scripts do before any job runs: help, the site file, and what they hand to sbatch."""

import json
import shutil

import pytest
from support.slurm_site import DATA, RUNS, Site

SCRIPTS = ["convert", "download", "evaluate", "pipeline", "pretrain", "shard", "sweep", "tokenize"]


def refusal(site, script, *arguments):
    result = site.run(script, *arguments, status=2)
    assert not result.stdout and not site.submitted()
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("name", SCRIPTS)
def test_help(login_node, name):
    text = login_node.run(f"{name}.sh", "--help").stdout
    assert text.startswith("usage: ") and f"slurm/{name}.sh" in text.splitlines()[0]
    assert "#" not in text and "SBATCH --" not in text and not login_node.submitted()


def test_a_script_submits_itself_with_the_sites_options(login_node, small):
    login_node.use_datasets_of(small)
    login_node.set(NODES=2, RANKS_PER_NODE=4, GPU_JOB=["--account=ours"], CPU_JOB=["--partition=cpu"])
    # These agree only on 8 ranks.
    batch = ["--batch_size", "2", "--gradient_accumulation", "2", "--total_batch_size", "32"]
    assert login_node.run("pretrain.sh", *batch).stdout == "1\n"
    login_node.run("convert.sh", ".")
    assert login_node.submitted() == [
        "--parsable --export=ALL --nodes=2 --ntasks-per-node=4 --gres=gpu:4 --account=ours "
        f"{login_node.scripts}/pretrain.sh {' '.join(batch)}",
        f"--parsable --export=ALL --partition=cpu {login_node.scripts}/convert.sh .",
    ]


def test_a_checkout_prefers_its_build_to_an_install_above_it(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/lm-train").symlink_to(shutil.which("false"))
    Site(tmp_path / "src").run("pipeline.sh", "--dry_run")


def test_a_job_waits_for_a_silent_controller_before_it_requeues(login_node, small):
    login_node.use_datasets_of(small)
    login_node.environment |= {"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "n1"}
    login_node.replace_program("srun", "echo task status 75")
    login_node.replace_program("sleep", "echo >>pauses; (($(wc -l <pauses) < 12)) || touch answering")
    login_node.replace_program("squeue", "[[ -e answering ]] && echo 'RUNNING|'")
    login_node.replace_program("scontrol", '[[ -e answering ]] && echo "$*" >requeued')
    login_node.run("pretrain.sh", status=75)
    assert (login_node.folder / "requeued").read_text() == "requeue 1\n"


def test_a_site_file_from_windows(login_node, small):
    login_node.use_datasets_of(small)
    login_node.file.write_bytes(b"\xef\xbb\xbf" + login_node.file.read_bytes().strip().replace(b"\n", b"\r\n"))
    login_node.run("pretrain.sh")


@pytest.mark.parametrize(
    ("line", "saying"),
    [
        ("DATA = elsewhere", "failed: DATA = elsewhere"),
        ("false\nNODES=1", "failed: false"),
        ("GPU_JOB=(--time=1", "my site.sh: line"),
        ("NODES=two", "NODES: 'two'"),
        ("RUNS=", "RUNS is empty"),
        ("BIN=nowhere", "lm-train is not in nowhere"),
    ],
)
def test_a_bad_site_file(login_node, line, saying):
    login_node.set(line)
    assert saying in refusal(login_node, "pipeline.sh")


@pytest.mark.parametrize(
    ("script", "arguments", "saying"),
    [
        ("pipeline.sh", ["--learning_rat", 1], "--learning_rat"),
        ("pretrain.sh", [], "pipeline.sh"),
        ("sweep.sh", [], "pipeline.sh"),
        ("sweep.sh", ["--recipes", "galor_60m"], "did you mean galore_60m"),
        ("sweep.sh", ["--data_path=x", "--lrs", "1e-3,fast"], "fast"),
        ("sweep.sh", ["--data_path=x", "--seeds", "1,1"], "two runs would share"),
        ("sweep.sh", ["--seeds", "1,,2"], "not a list"),
        ("sweep.sh", ["--lr", "1e-3"], "--lrs"),
        ("sweep.sh", ["--save_dir", "x"], "RUNS"),
        ("tokenize.sh", [], "download.sh"),
        ("shard.sh", [], "download.sh"),
        ("evaluate.sh", ["nowhere"], "not a folder"),
        ("convert.sh", [], "not a folder"),
    ],
)
def test_mistakes_are_refused_before_the_queue(login_node, script, arguments, saying):
    assert saying in refusal(login_node, script, *arguments)


def test_a_configs_own_data_needs_no_c4(login_node):
    (login_node.folder / "run.json").write_text(json.dumps({"model_config": "model.json", "data_path": "mine.bin"}))
    login_node.run("pipeline.sh", "--config=run.json")
    assert [line.split("/")[-1] for line in login_node.submitted()] == ["pretrain.sh --config=run.json"]


def test_a_sweeps_dry_run(login_node, small):
    login_node.use_datasets_of(small)
    lists = ["--recipes", "galore_60m, fira_60m", "--lrs=0.01,0.02", "--seeds", "1,2,3"]
    lines = login_node.run("sweep.sh", *lists, "--at_once", 2, "--dry_run").stderr.splitlines()
    names = [f"{recipe}_60m-lr0.0{lr}-seed{seed}" for recipe in ("galore", "fira") for lr in "12" for seed in "123"]
    assert lines[:-1] == [f"sweep.sh: task {task} is {RUNS}/{name}" for task, name in enumerate(names)]
    assert "--array=0,1,2,3,4,5,6,7,8,9,10,11%2" in lines[-1] and "--signal=B:USR1@" in lines[-1]
    assert not login_node.submitted() and not login_node.runs.exists() and DATA not in lines[-1]
