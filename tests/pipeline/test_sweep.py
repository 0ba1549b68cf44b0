"""lm-sweep and slurm/sweep.sh --local: grids, folders, tuning, and carrying on."""

import json
import math
import os
import shlex
import shutil
import signal
import subprocess

import pytest
from support.comparing import compare
from support.programs import BUILD, ENVIRONMENT, FULL, command, full_only, refused, run
from support.results import saved_settings
from support.slurm_cluster import wait_until
from support.slurm_site import Site
from support.small_run import CONFIG, folder_bytes, metrics
from support.studies import METHODS, check_c4_study, check_tuned, final_loss, grid_of, write_c4_study


class Sweeps:
    """Commands in one folder, over the small model."""

    def __init__(self, small, folder):
        self.folder, self.runs = folder, folder / "runs"
        options = {"save_dir": None, "lr": None, "val_data_path": small.validation, "num_training_steps": 4}
        self.common = small.arguments(None, options | {"max_length": 16, "total_batch_size": 4, "eval_max_tokens": 200})

    def __call__(self, *arguments, **options):
        return run("lm-sweep", *self.common, *arguments, cwd=self.folder, **options)

    def plan(self, *arguments):
        """Maps each run's folder to its state."""
        lines = self(*arguments, "--dry_run").stdout.splitlines()
        return {name.removeprefix("runs/"): state for state, name in (line.split(maxsplit=1) for line in lines)}

    def reserve(self, *arguments):
        """Gives the folders of a sweep that has been queued."""
        return [word[5:] for word in self(*arguments, "--list_runs").stdout.split("\0") if word[:5] == "runs/"][::2]

    def options_of(self, name):
        return saved_settings(self.runs / name)["options"]

    def with_wrapper(self, body):
        """Gives the command of an lm-sweep whose lm-train runs these lines of shell before it trains."""
        programs = self.folder / "bin"
        programs.mkdir()
        shutil.copy(BUILD / "bin/lm-sweep", programs)
        (programs / "lm-eval").symlink_to(BUILD / "bin/lm-eval")
        (programs / "lm-train").write_text(
            f"#!/bin/bash\nif [[ $1 != --print_options && $1 != --list_methods* ]]; then\n{body}\nfi\n"
            f'CUDA_VISIBLE_DEVICES= exec {shlex.quote(str(BUILD / "bin/lm-train"))} "$@"\n'
        )
        (programs / "lm-train").chmod(0o755)
        return [programs / "lm-sweep", *self.common]


@pytest.fixture
def sweep(small, tmp_path):
    return Sweeps(small, tmp_path)


def test_each_method_has_its_own_grid_and_main_learning_rate(sweep, small, tmp_path):
    methods = ["--method", "muon --lr 0.002", "--method", "low --optimizer galore_adamw --vary rank=4,8 --lrs 1e-1"]
    first = sweep(*methods, "--lrs", "0.01,0.02", "--seeds", "7")
    expected = {
        "muon-muon_lr0.01-seed7": {"optimizer": "muon", "muon_lr": 0.01, "lr": 0.002},
        "muon-muon_lr0.02-seed7": {"optimizer": "muon", "muon_lr": 0.02, "lr": 0.002},
        "low-rank4-lr1e-1-seed7": {"optimizer": "galore_adamw", "rank": 4, "lr": 0.1},
        "low-rank8-lr1e-1-seed7": {"optimizer": "galore_adamw", "rank": 8, "lr": 0.1},
    }
    assert {folder.name for folder in sweep.runs.iterdir()} == set(expected)
    for name, options in expected.items():
        assert sweep.options_of(name).items() >= (options | {"seed": 7}).items()
    by_hand = ["--optimizer=muon", "--lr=0.002", "--muon_lr=0.02", "--seed=7", "--save_dir", tmp_path / "by hand"]
    run("lm-train", *sweep.common, *by_hand)
    assert metrics(tmp_path / "by hand") == metrics(sweep.runs / "muon-muon_lr0.02-seed7")

    # A file that says the same, with its numbers spelt otherwise, finds the same runs and trains nothing.
    low = {"name": "low", "options": {"optimizer": "galore_adamw"}, "vary": {"rank": [4, 8]}, "lrs": [0.1]}
    study = {"methods": [{"name": "muon", "options": {"lr": 2e-3}}, low], "lrs": [0.01, "2e-2"], "seeds": [7.0]}
    (tmp_path / "study.json").write_text(json.dumps(study))
    before = folder_bytes(sweep.runs)
    assert sweep("--study", "study.json").stdout == first.stdout
    assert folder_bytes(sweep.runs) == before and (tmp_path / "results/study/table.tex").exists()
    assert list(sweep.plan("--study", "study.json", "--seeds", "8").values()) == ["due"] * 4


def test_different_settings_never_share_a_folder(sweep):
    grid = ["--method", "galore_adamw", "--seeds", "1", "--lrs"]
    assert sweep.reserve(*grid, "1e-3", "--rank", "8") == ["galore_adamw-lr1e-3-seed1"]
    second = ["galore_adamw-rank16-lr0.001-seed1", "galore_adamw-rank16-lr0.1-seed1"]
    assert sweep.reserve(*grid, "0.001,0.1", "--rank", "16") == second
    assert sweep.reserve(*grid, "0.001", "--lora_r=8", "--save_every", "2") == ["galore_adamw-lr1e-3-seed1"]
    shutil.rmtree(sweep.runs / "galore_adamw-lr1e-3-seed1")
    assert sweep.reserve(*grid, "1e-3,1e-1", "--rank", "16") == second


def test_sweeps_that_start_together_take_different_folders(sweep):
    calls = [command("lm-sweep", *sweep.common, "--seeds=1,2", "--list_runs", f"--rank={rank}") for rank in range(1, 5)]
    started = [subprocess.Popen(call, cwd=sweep.folder, env=ENVIRONMENT, stdout=subprocess.DEVNULL) for call in calls]
    assert [process.wait() for process in started] == [0] * 4
    owners = [json.loads(file.read_text())["options"] for file in sweep.runs.glob("*/sweep.json")]
    assert sorted((owner["rank"], owner["seed"]) for owner in owners) == [(r, s) for r in range(1, 5) for s in (1, 2)]


def test_namesakes_and_awkward_values_get_folders_of_their_own(sweep, tmp_path):
    for name, width in (("a", 40), ("b", 48)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.json").write_text(json.dumps({"options": {"z_loss": width / 100}}))
        (tmp_path / name / "model.json").write_text(json.dumps(CONFIG | {"hidden_size": width}))
    assert sweep.reserve("--recipes", "a/mine.json,b/mine.json") == ["mine", "mine-z_loss0.48"]
    assert sweep.reserve("--recipes", "b/mine.json") == ["mine-z_loss0.48"]
    assert len(set(sweep.reserve("--vary", "model_config=a/model.json,b/model.json"))) == 2

    prompts = ["../../up", "a b", "a*b", "-$(touch ran)\n", "é" * 300 + "1", "é" * 300 + "2"]
    study = {"methods": [{"name": "../" + "ü" * 200, "options": {"rank": 2}}], "vary": {"prompt": prompts}}
    (tmp_path / "odd.json").write_text(json.dumps(study))
    names = sweep.reserve("--study", "odd.json")
    assert [
        json.loads((sweep.runs / name / "sweep.json").read_text())["options"]["prompt"] for name in names
    ] == prompts
    assert all("/" not in name for name in names) and sweep.reserve("--study", "odd.json") == names


def test_a_run_from_before_reservations_carries_on(sweep):
    folder = sweep.runs / "adamw-lr1e-2-seed1"
    run("lm-train", *sweep.common, "--lr=1e-2", "--seed=1", "--stop_after=2", "--save_dir", folder, status=75)
    grid = ["--method=adamw", "--lrs=0.01", "--seeds=1"]
    assert list(sweep.plan(*grid, "--weight_decay=0")) == ["adamw-weight_decay0-lr0.01-seed1"]
    sweep(*grid)
    assert list(sweep.runs.iterdir()) == [folder] and (folder / "model_2").exists() and (folder / "model_4").exists()


def test_results_on_other_data_are_not_passed_off(sweep, small, tmp_path):
    shutil.copy(small.tokens, tmp_path / "mine.bin")
    sweep("--data_path=mine.bin", "--layout=stream")
    (tmp_path / "mine.bin").write_bytes((tmp_path / "mine.bin").read_bytes()[:-2] + b"\1\0")
    assert sweep("--data_path=mine.bin", "--layout=stream", status=2).stdout == ""


def test_a_named_validation_set_counts_by_its_file(sweep, small, tmp_path):
    shutil.copy(small.validation, tmp_path / "web.bin")
    options = ["--layout=stream", "--allow_val_overlap"]
    sweep(*options, "--val_data_path=web=web.bin")
    assert sweep.plan(*options, "--val_data_path=web=./web.bin") == {"run": "finished"}
    assert list(sweep.plan(*options, "--val_data_path=news=web.bin").values()) == ["due"]
    shutil.copy(small.tokens, tmp_path / "web.bin")
    assert sweep.plan(*options, "--val_data_path=web=web.bin") == {"run": "due"}


def test_tuning_extends_the_grid_before_the_other_seeds(sweep):
    grid = ["--method=adamw", "--tune", "--lrs=1e-4,1e-3", "--seeds=1,2,3"]
    spent = sweep(*grid[:-1], "--seeds=1", "--tune_budget=3")
    assert list(grid_of(sweep.runs, "adamw")) == [1e-4, 1e-3, 1e-2] and "the budget is spent" in spent.stderr
    log = sweep(*grid).stderr
    best = check_tuned(sweep.runs, "adamw", other_seeds=(2, 3))
    assert max(grid_of(sweep.runs, "adamw")) == pytest.approx(10 * best) and "budget" not in log and "edge" not in log
    assert log.rindex("-seed1") < log.index("-seed2")
    tried = grid_of(sweep.runs, "adamw")
    assert f"adamw: the best --lr is {best:g}, with" in log and f"({len(tried)} values from " in log


@full_only
def test_a_grid_that_diverges_goes_down(sweep):
    grid = ["--method=sgd", "--grad_clipping=0", "--max_bad_updates=1", "--tune", "--lrs=1e20,1e30", "--seeds=1,2"]
    assert "diverged at every --lr" in sweep(*grid, "--tune_budget=2", status=1).stderr
    assert set(sweep.plan(*grid, "--tune_budget=2").values()) == {"diverged"}
    sweep(*grid)
    assert list(grid_of(sweep.runs, "sgd")) == [1e-10, 1, 1e10, 1e20, 1e30] and check_tuned(sweep.runs, "sgd") == 1


def test_a_finite_blow_up_is_no_score(sweep):
    grid = ["--method=adamw", "--tune", "--lrs=10,100", "--seeds=1,2"]
    log = sweep(*grid, "--tune_budget=2", status=1).stderr
    assert all(map(math.isfinite, grid_of(sweep.runs, "adamw").values()))
    assert "diverged at every --lr" in log and "every setting with a result has diverged" in log
    assert [name for name, state in sweep.plan(*grid).items() if state != "diverged"] == ["adamw-lr1-seed1"]


def test_muon_s_other_learning_rate_is_not_left_untuned_in_silence(sweep):
    log = sweep("--method=muon", "--method=given --optimizer muon --lr 0.01", "--tune", "--tune_budget=1").stderr
    assert "warning: muon: only --muon_lr is tuned" in log and "given: only --muon_lr is tuned" not in log


def test_a_learning_rate_that_changes_nothing_is_raised(sweep):
    log = sweep("--method=adamw", "--tune", "--lrs=1e-30,1e-16", "--seeds=1", "--tune_budget=3").stderr
    grid = grid_of(sweep.runs, "adamw")
    assert list(grid) == [1e-30, 1e-16, 0.01] and grid[1e-30] > math.log(CONFIG["vocab_size"]) and "diverged" not in log


def test_the_tuning_and_the_table_choose_on_the_same_seeds(sweep):
    """The scores are replaced by ones whose best on the first seed is not their best on both."""
    grid = ["--method=adamw", "--lrs=0.001,0.002,0.004", "--seeds=1,2"]
    sweep(*grid)
    for folder, score in zip(sorted(sweep.runs.iterdir()), (20, 30, 21, 21, 30, 30), strict=True):
        *lines, last = (folder / "metrics.jsonl").read_text().splitlines()
        last = json.dumps(json.loads(last) | {"eval_loss": math.log(score), "eval_perplexity": score})
        (folder / "metrics.jsonl").write_text("\n".join([*lines, last, ""]))
    tuned = sweep(*grid, "--tune")
    assert "is 0.002," in tuned.stderr and "training" not in tuned.stderr and "adamw-lr0.002-seed*" in tuned.stdout
    assert [row["lr"] for row in compare("--best", *sweep.runs.iterdir())[0]] == ["0.002"]


def test_the_table_has_a_row_for_each_method_with_all_its_seeds(sweep):
    methods = ["--lrs=0.01", *(f"--method=decay{decay} --optimizer adamw --weight_decay {decay}" for decay in (0, 1))]
    sweep(*methods, "--seeds=1")
    assert sweep(*methods, "--seeds=1,2", "--threads=2").stdout.count("±") == 2


def test_weights_that_overflow_in_a_save_are_a_divergence(sweep):
    sweep("--method=sgd", "--lrs=1e300", "--save_every=1", "--warmup_steps=0")
    assert "is not saved" in (sweep.runs / "sgd-lr1e300/train.log").read_text()
    assert final_loss(sweep.runs / "sgd-lr1e300") == float("inf")
    assert [row["diverged_seeds"] for row in compare(sweep.runs / "sgd-lr1e300")[0]] == ["1"]


def test_a_run_that_fails_is_an_error_and_no_score(sweep):
    call = sweep.with_wrapper('[[ $* != *adamw-lr0.1-* || -e mended ]] || { echo "the disk is full" >&2; exit 1; }')
    call += ["--method=adamw", "--tune", "--lrs=0.001,0.01,0.1", "--seeds=1,2"]
    failed = subprocess.run(call, cwd=sweep.folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert failed.returncode == 1 and failed.stderr.endswith("error: runs/adamw-lr0.1-seed1: the disk is full\n")
    assert not failed.stdout and not list(sweep.runs.glob("*-seed2"))
    (sweep.folder / "mended").touch()
    subprocess.run(call, cwd=sweep.folder, env=ENVIRONMENT, check=True)
    check_tuned(sweep.runs, "adamw")


@pytest.mark.parametrize(("visible", "gpus"), [("3,GPU-5", {"3", "GPU-5"}), (None, {"0", "1"})][: 2 if FULL else 1])
def test_each_gpu_has_one_run_at_a_time(sweep, visible, gpus):
    """A run holds its GPU's folder until both GPUs have been seen."""
    call = sweep.with_wrapper(
        'mkdir "busy-$CUDA_VISIBLE_DEVICES" || exit 1; echo "$CUDA_VISIBLE_DEVICES" >>seen\n'
        'until (($(wc -l <seen) > 1 || SECONDS > 60)); do sleep 0.05; done; rmdir "busy-$CUDA_VISIBLE_DEVICES"'
    )
    lister = sweep.folder / "bin/nvidia-smi"
    lister.write_text("#!/bin/sh\nprintf 'GPU 0: A100 (UUID: GPU-a)\\nGPU 1: A100 (UUID: GPU-b)\\n'\n")
    lister.chmod(0o755)
    environment = ENVIRONMENT | {"PATH": f"{lister.parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": visible}
    environment = {name: value for name, value in environment.items() if value is not None}
    subprocess.run([*call, "--seeds=1,2,3", "--at_once=3"], cwd=sweep.folder, env=environment, check=True)
    seen = (sweep.folder / "seen").read_text().split()
    assert len(seen) == 3 and set(seen[:2]) == set(seen) == gpus


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 75), (signal.SIGKILL, -9)][: 2 if FULL else 1])
def test_the_same_command_carries_on(sweep, number, status):
    """The second run waits, as lm-train does with its signals blocked, until the sweep has been stopped."""
    call = sweep.with_wrapper(
        "[[ $* != *-seed2* || -e waited ]] || { trap 'exit 75' TERM; echo $$ >waited; while sleep 0.05; do :; done; }"
    )
    call += ["--seeds=1,2,3", "--at_once=1"]
    waited = sweep.folder / "waited"
    with subprocess.Popen(call, cwd=sweep.folder, env=ENVIRONMENT) as process:
        wait_until(lambda: waited.exists() and waited.read_text(), lambda: "the second run has not begun")
        process.send_signal(number)
        assert process.wait() == status
    wait_until(lambda: not os.path.exists(f"/proc/{int(waited.read_text())}/cwd"), lambda: "a run outlives the sweep")
    assert list(sweep.plan("--seeds=1,2,3").values()) == ["finished", "due", "due"]
    first = folder_bytes(sweep.runs / "run-seed1")
    subprocess.run(call, cwd=sweep.folder, env=ENVIRONMENT, check=True)
    assert folder_bytes(sweep.runs / "run-seed1") == first and len(set(map(final_loss, sweep.runs.iterdir()))) == 3


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        (["--lrs", "1e-3,0.001"], "two runs would share"),
        (["--vary", "weight_decay=0.5,5e-1"], "two runs would share runs/run-weight_decay0.5"),
        (["--vary", "rnak=1,2"], "did you mean --rank"),
        (["--vary", "rank"], "rank=8,16"),
        (["--method", "muon --muon_lr 1", "--lrs", "2"], "--muon_lr: is given"),
        (["--method", "adamv"], "--recipe adamv"),
        (["--method", "a --prompt 'b"], "a quote is not closed"),
        (["--tune", "--lrs", "0,1"], "no learning rate of 0"),
        (["--tune", "--vary", "lr=1,2"], "--lrs"),
        (["--tune", "--vary", "seed=1,2"], "give --seeds"),
        (["--seeds", ",".join(map(str, range(1001)))], "over 1000 runs"),
        ({"lr": [1]}, "study.json: lr: is none of the keys"),
        ({"lrs": 0.1}, "study.json: lrs: is not a list"),
        ({"options": {"rank": [4, 8]}}, 'move it to "vary"'),
        ({"methods": ["adamw", {"options": {}}]}, "study.json: method 2: has no name"),
        ({"tune_budget": 0}, "study.json: --tune_budget"),
    ],
)
def test_a_bad_study_is_refused_before_any_folder_is_made(sweep, arguments, saying):
    if isinstance(arguments, dict):
        (sweep.folder / "study.json").write_text(json.dumps(arguments))
        arguments = ["--study", "study.json"]
    refused("lm-sweep", *sweep.common, *arguments, saying=[saying], cwd=sweep.folder)
    assert not sweep.runs.exists()


def test_a_users_table_is_not_replaced(sweep):
    (sweep.folder / "table.tex").write_text("mine")
    assert "table.tex" in sweep("--results", ".", status=2).stderr
    assert (sweep.folder / "table.tex").read_text() == "mine"


def test_the_whole_study_on_c4_without_slurm(shared, tmp_path):
    site, methods = Site(tmp_path), list(METHODS)[: 3 if FULL else 2]
    site.set(TRAIN_OPTIONS=["--device", "cpu", "--name", "Ann's run"])
    table = site.run("sweep.sh", "--local", "--study", write_c4_study(site.folder, shared, methods)).stdout
    assert table.count("±") == len(methods) and not site.submitted()
    check_c4_study(site.folder, site.runs, methods)
    assert {saved_settings(folder)["options"]["name"] for folder in site.runs.iterdir()} == {"Ann's run"}
