"""What the job scripts do before any job runs: help, the site file, and what they hand to sbatch."""

import json
import shutil

import pytest
from support.manual import commands_of
from support.slurm_site import DATA, RUNS, Site
from support.small_run import metrics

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
        "--parsable --export=ALL --nodes=2 --ntasks-per-node=4 --cpus-per-task=4 --account=ours --gres=gpu:4 "
        f"{login_node.scripts}/pretrain.sh {' '.join(batch)}",
        f"--parsable --export=ALL --cpus-per-task=1 --mem=8192M --partition=cpu {login_node.scripts}/convert.sh .",
    ]


def test_a_checkout_prefers_its_build_to_an_install_above_it(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/lm-train").symlink_to(shutil.which("false"))
    Site(tmp_path / "src").run("pipeline.sh", "--dry_run")


@pytest.fixture
def in_job(login_node, small):
    """As a batch script of 2 x 4 ranks would be, but SLURM's commands are stand-ins."""
    login_node.use_datasets_of(small)
    login_node.environment |= {"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_NUM_NODES": 2}
    login_node.environment |= {"SLURM_NTASKS_PER_NODE": 4}
    login_node.replace_program("srun", "echo task status 75")
    login_node.replace_program("squeue", "echo 'RUNNING|'")
    login_node.replace_program("scontrol", 'echo "$*" >requeued')
    return login_node


def test_a_job_waits_for_a_silent_controller_before_it_requeues(in_job):
    in_job.replace_program("sleep", "echo >>pauses; (($(wc -l <pauses) < 12)) || touch answering")
    in_job.replace_program("squeue", "[[ -e answering ]] && echo 'RUNNING|'")
    in_job.replace_program("scontrol", '[[ -e answering ]] && echo "$*" >requeued')
    in_job.run("pretrain.sh", status=75)
    assert (in_job.folder / "requeued").read_text() == "requeue 1\n"


def test_a_step_that_slurm_will_not_start_is_tried_twice_and_then_requeued(in_job):
    in_job.replace_program("srun", 'printf "%s " "${@:1:6}" >>steps; echo >>steps; exit 1')
    in_job.set(SRUN_OPTIONS=["--immediate=900"])
    in_job.run("pretrain.sh", status=75)
    first, second = (in_job.folder / "steps").read_text().splitlines()
    assert first == second and "--immediate=300 --wait=300 --immediate=900" in first
    assert (in_job.folder / "requeued").exists()


def test_a_run_with_named_sets_is_scored_on_the_first_and_finishes_again_when_extended(in_job, small):
    def is_finished(*length):
        return "finished: " in in_job.run("pipeline.sh", *command, *length).stderr

    in_job.replace_program("srun", 'while [[ $1 == -* ]]; do shift; done; unset "${!SLURM@}"; exec "$@"')
    in_job.replace_program("scontrol", "exit 127")
    save_dir, sets = in_job.runs / "small", [f"a={DATA}/validation.h5", f"b={small.tokens}"]
    command = ["--data_path", small.dataset, "--scheduler=constant", "--allow_val_overlap", "--eval_max_tokens=99"]
    command += [f"--val_data_path={text}" for text in sets]
    in_job.run("pretrain.sh", *command)
    assert is_finished() and not is_finished("--num_training_steps=9")
    in_job.run("pretrain.sh", *command, "--num_training_steps=9", "--stop_after=7", status=75)
    assert not is_finished()
    in_job.run("pretrain.sh", *command, "--num_training_steps=9")
    assert is_finished("--num_training_steps=9") and "made 9 steps" in (save_dir / "export/README.md").read_text()
    score, last = json.loads((save_dir / "evaluation.json").read_text()), metrics(save_dir)[-1]
    assert score["loss"] == pytest.approx(last["eval_loss/a"], abs=1e-5) != last["eval_loss/b"]
    (in_job.data / "validation.h5").touch()
    assert not is_finished("--num_training_steps=9")


def test_a_job_without_slurm_ntasks_counts_its_ranks(in_job):
    """These agree only on 8 ranks."""
    in_job.run("pretrain.sh", "--batch_size=2", "--gradient_accumulation=2", "--total_batch_size=32", status=75)


@pytest.mark.parametrize(
    "state", ["COMPLETING|None|${SLURM_TIME_FORMAT:-2030-01-01T00:00:00}|0|", "RESIZING|None|N/A|0|"]
)
def test_a_job_that_was_not_cancelled_goes_on_whatever_the_user_prefers_of_squeue(in_job, state):
    in_job.environment |= {"SLURM_TIME_FORMAT": "Mon", "SQUEUE_PARTITION": "other"}
    in_job.replace_program("squeue", f'[[ $SQUEUE_PARTITION ]] && touch filtered; echo "{state}"')
    in_job.run("pretrain.sh", status=75)
    assert (in_job.folder / "requeued").exists() and not (in_job.folder / "filtered").exists()


@pytest.mark.parametrize(("script", "status"), [("pipeline.sh", 0), ("sweep.sh", 0), ("pretrain.sh", 75)])
def test_a_job_that_is_submitted_from_another_gets_none_of_its_variables(in_job, script, status):
    kept = {"SLURM_CONF": "slurm.conf", "SLURM_MPI_TYPE": "pmi2", "PMIX_MCA_psec": "native"}
    in_job.environment |= kept | {"SLURM_CPU_BIND": "mask_cpu:0x3", "SLURM_MEM_PER_CPU": 100, "SLURMD_NODENAME": "n1"}
    in_job.replace_program("scontrol", "exit 127")
    in_job.replace_program("sbatch", "env | grep -E '^(SLURM|PMI)' >inherited; echo 2")
    in_job.run(script, status=status)
    assert dict(line.split("=") for line in (in_job.folder / "inherited").read_text().splitlines()) == kept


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
        ("GPU_JOB='--time=1 --gpus=2'", "write GPU_JOB=(--time=1 --gpus=2)"),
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
        ("sweep.sh", ["--lr", "1e-3", "--lrs", "0.1"], "beside --lrs"),
        ("sweep.sh", ["--save_dir", "x"], "RUNS"),
        ("sweep.sh", ["--save-checkpoint-dir=x"], "RUNS"),
        ("sweep.sh", ["--lrs", "0.1,0.2", "--learning_rate", "0.5"], "beside --lrs"),
        ("sweep.sh", ["--max-lr=0.5", "--lrs", "0.1,0.2"], "beside --lrs"),
        ("sweep.sh", ["--seeds", "1,2", "-seed", "3"], "beside --seeds"),
        ("sweep.sh", ["--recipe=galore_60m"], "--recipes"),
        ("pretrain.sh", ["--data_path=x", "--plan"], "trains nothing"),
        ("pretrain.sh", ["--data_path=x", "--version"], "starts no job"),
        (
            "pretrain.sh",
            ["--model_config=llama_9m", "--model_config=llama_60m", "--batch_size=1"],
            "names the run's folder",
        ),
        ("evaluate.sh", [".", "--checkpoint", "other"], "the first argument names the model"),
        ("shard.sh", ["--output", "other.h5"], "set DATA"),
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


def test_a_training_config_takes_the_place_of_the_sites_recipe(login_node):
    (login_node.folder / "run.yaml").write_text("model_config: model.json\ndata_path: mine.bin\nbatch_size: 2\n")
    login_node.set(RECIPE="./missing.json")
    assert login_node.run("pretrain.sh", "--training_config", "run.yaml").stdout == "1\n"


def test_the_manuals_study_submits_an_array_and_a_job_that_follows_it(login_node, small):
    login_node.use_datasets_of(small)
    login_node.command("bash", "-ec", commands_of("docs/compare.md", "tests/slurm/test_login_node.py"))
    array, follower = login_node.submitted()
    assert "--array=0,1,2,3,4,5,6,7,8 " in array and "--dependency=" in follower


def test_a_sweeps_dry_run(login_node, small):
    login_node.use_datasets_of(small)
    lists = ["--recipes", "galore_60m, fira_60m", "--lrs=0.01,0.02", "--seeds", "1,2,3"]
    lines = login_node.run("sweep.sh", *lists, "--at_once", 2, "--dry_run").stderr.splitlines()
    names = [f"{recipe}_60m-lr0.0{lr}-seed{seed}" for recipe in ("galore", "fira") for lr in "12" for seed in "123"]
    assert lines[:-1] == [f"sweep.sh: task {task} is {RUNS}/{name}" for task, name in enumerate(names)]
    assert "--array=0,1,2,3,4,5,6,7,8,9,10,11%2" in lines[-1]
    assert not login_node.submitted() and not login_node.runs.exists() and DATA not in lines[-1]


@pytest.mark.parametrize(
    "seeds", [["1\n2\n3"], ["1 2\t3"], [" 1,\r\n2 , 3\r\n"], ["1", "2,3"], ["1", "--seeds", "2 3"]]
)
def test_a_sweeps_list_is_split_by_any_white_space(login_node, seeds):
    lines = login_node.run("sweep.sh", "--seeds", *seeds, "--data_path=x", "--dry_run").stderr.splitlines()
    assert lines[:3] == [f"sweep.sh: task {task} is {RUNS}/small-seed{task + 1}" for task in range(3)]
    assert "--array=0,1,2 " in lines[3]


@pytest.mark.parametrize("script", ["pretrain.sh", "pipeline.sh", "sweep.sh"])
@pytest.mark.parametrize("text", ["Run df -h to see", "Try --help or --init_from x"])
def test_a_prompt_stays_text(login_node, script, text):
    assert login_node.run(script, "--data_path=x", "--prompt", text).stdout == "1\n"
    assert login_node.submitted()[0].endswith(f"--prompt {text}")


@pytest.mark.parametrize("script", ["evaluate.sh", "convert.sh"])
def test_a_folders_name_stays_text(login_node, script):
    (login_node.folder / "a -h b").mkdir()
    assert login_node.run(script, "a -h b").stdout == "1\n"


@pytest.mark.parametrize(("script", "argument"), [("pretrain.sh", "--save_dir=mine"), ("evaluate.sh", "mine")])
def test_a_users_file_is_not_replaced_by_a_score(login_node, script, argument):
    (login_node.folder / "mine").mkdir()
    (login_node.folder / "mine/evaluation.json").write_text('{"accuracy": 0.5}')
    assert "mine/evaluation.json: was not written by" in refusal(login_node, script, argument, "--data_path=x")
