"""The job scripts from raw C4 to the export, on a real SLURM."""

import json
import os
import shutil
import subprocess

import h5py
import pytest
from support.programs import BUILD
from support.results import evaluate, saved_settings, update_metrics
from support.slurm_site import DATA, EXPORTED_FILES, RUNS, SRUN_OPTIONS
from support.small_run import folder_bytes, metrics


def check_finished(save_dir, updates):
    """evaluation.json has the run's own last score."""
    assert len(update_metrics(save_dir)) == updates
    assert {path.name for path in (save_dir / "export").iterdir()} == EXPORTED_FILES
    score, own = json.loads((save_dir / "evaluation.json").read_text()), metrics(save_dir)[-1]
    assert score["tokens"] == own["eval_tokens"] and score["loss"] == pytest.approx(own["eval_loss"], rel=1e-6)
    return score


def run_pipeline(site, *arguments):
    jobs = site.jobs_of("pipeline.sh", *arguments)
    for job in jobs:
        job.expect_end()
    return [job.tasks()[0]["Name"] for job in jobs]


def times(folder, pattern):
    return {path: path.stat().st_mtime_ns for path in folder.glob(pattern)}


def test_the_cluster_has_no_network(cluster):
    """So the other tests show that the scripts need none."""
    if not cluster.prefix:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs the right to make a network namespace")
    assert [link["ifname"] for link in json.loads(cluster.run("ip", "-json", "link", "show", "up").stdout)] == ["lo"]


def test_from_raw_files_to_the_export_and_again(site):
    site.write_c4(train_files=10)
    site.set(NODES=2, CPU_JOB=["--cpus-per-task=1"])
    before, known_jobs = folder_bytes(site.folder), site.cluster.jobs("--states=all")
    plan = site.run("pipeline.sh", "--dry_run").stderr
    assert plan.count("would run: sbatch") == 3 and plan.count("--dependency=afterok") == 2
    assert folder_bytes(site.folder) == before and site.cluster.jobs("--states=all") == known_jobs

    assert run_pipeline(site) == ["tokenize", "shard", "pretrain"]
    save_dir = site.runs / "small"
    score = check_finished(save_dir, 6)
    assert saved_settings(save_dir)["ranks"] == 2
    with h5py.File(site.data / "train.h5") as dataset:
        assert len(dataset["document_offsets"]) == 10 * 100 + 1
    exported = evaluate(save_dir / "export", site.data / "validation.h5", "pad", 16, "10M")
    assert exported["loss"] == pytest.approx(score["loss"], rel=1e-6)
    assert run_pipeline(site) == []

    # Only what is missing is made again.
    data = folder_bytes(site.data)
    for path in [site.data / "train.h5", *site.data.glob("train-*.bin"), *site.data.glob("tokens-*/c4-train.00009-*")]:
        path.unlink()
    shutil.rmtree(save_dir / "export")
    kept = times(site.data, "tokens-*/*") | times(site.data, "validation*") | times(save_dir, "model_6/*")
    assert run_pipeline(site) == ["tokenize", "shard", "pretrain"]
    assert {path: path.stat().st_mtime_ns for path in kept} == kept and folder_bytes(site.data) == data
    check_finished(save_dir, 6)

    site.write_c4(train_files=11)
    assert "train.h5: was made from other files" in site.run("pipeline.sh", status=2).stderr
    shutil.rmtree(site.data / "c4")
    assert run_pipeline(site) == []
    assert "has 10 of C4's training files" in site.run("pipeline.sh").stderr


def test_a_damaged_file_ends_the_chain(site):
    site.write_c4(train_files=1)
    (damaged,) = site.data.glob("c4/c4-train*")
    damaged.write_bytes(damaged.read_bytes()[:-20])
    site.set(CPU_JOB=["--array=0"])
    tokenize, *later = site.jobs_of("pipeline.sh")
    assert damaged.name in tokenize.expect_end("FAILED")
    assert [job.expect_end("CANCELLED") for job in later] == ["", ""]


def test_a_sweep_and_the_single_steps(site, small):
    site.use_datasets_of(small)
    site.write_recipe("other one", optimizer="adafactor")
    lists = ["--recipes", "./small.json,./other one.json", "--lrs", "0.01", "--seeds", "1,2", "--layout=pack"]
    (sweep,) = site.jobs_of("sweep.sh", *lists)
    sweep.expect_end()
    scores = set()
    for recipe, optimizer in (("small", "adamw"), ("other one", "adafactor")):
        for seed in (1, 2):
            save_dir = site.runs / f"{recipe}-lr0.01-seed{seed}"
            scores.add(check_finished(save_dir, 6)["loss"])
            assert (
                saved_settings(save_dir)["options"].items()
                >= {"optimizer": optimizer, "lr": 0.01, "seed": seed}.items()
            )
    assert len(scores) == 4

    shutil.rmtree(save_dir / "export")
    assert "--array=3 " in site.run("sweep.sh", *lists, "--dry_run").stderr
    steps = [
        site.sbatch("convert.sh", save_dir, "--dtype", "bfloat16"),
        site.sbatch("evaluate.sh", save_dir / "model_6", "--max_length", 8, options=["--nodes=2"]),
        site.sbatch("evaluate.sh", save_dir, "--all_checkpoints", "--stride", 8, "--max_tokens", 99),
    ]
    for job in steps:
        job.expect_end()
    check_finished(save_dir, 6)
    last = json.loads((save_dir / "evaluations.jsonl").read_text().splitlines()[-1])
    assert last["update_step"] == 6 and "bits_per_byte" in last
    assert "bfloat16" in (save_dir / "export/config.json").read_text()
    expected = evaluate(save_dir, site.data / "validation.h5", "pad", 8, "10M")
    assert json.loads((save_dir / "model_6/evaluation.json").read_text()) == pytest.approx(expected, rel=1e-6)
    again = site.run("sweep.sh", *lists)
    assert not again.stdout and again.stderr.count('"perplexity"') == 4

    # The same command does not pass off old results as those of changed files.
    assert "/small-init_from_other_one" in site.run("sweep.sh", *lists, "--init_from", save_dir, "--dry_run").stderr
    recipe = site.folder / "other one.json"
    recipe.write_text(recipe.read_text().replace("adafactor", "sgd"))
    assert "--array=2,3 " in site.run("sweep.sh", *lists, "--dry_run").stderr
    os.utime(site.data / "train.h5", (0, 0))
    assert "--array=0,1,2,3 " in site.run("sweep.sh", *lists, "--dry_run").stderr


def test_an_installed_copy_with_no_arguments(site, shared, tmp_path):
    """The shipped recipe on real C4, shortened. The install is moved, and the checkout's copy is gone."""
    cmake = os.environ.get("LMSUITE_CMAKE", "cmake")
    subprocess.run([cmake, "--install", BUILD, "--prefix", tmp_path / "prefix"], check=True, capture_output=True)
    prefix = (tmp_path / "prefix").rename(site.folder / "the install")
    if (BUILD / "lib/lmsuite-cuda.so").exists():
        assert "not found" not in site.command("ldd", prefix / "lib/lmsuite-cuda.so").stdout
    shutil.rmtree(site.scripts)
    (site.folder / "build").unlink()
    site.scripts = prefix / "share/lmsuite/slurm"
    site.file.unlink()
    short = ["--num_training_steps=2", "--warmup_steps=1", "--total_batch_size=2", "--eval_max_tokens=200"]
    site.set(
        f"TRAIN_OPTIONS+=({' '.join(short)} --device=cpu)", DATA=DATA, RUNS=RUNS, TOKENIZER=shared / "tokenizers/t5"
    )
    site.set(SRUN_OPTIONS=SRUN_OPTIONS)

    job = site.sbatch("pretrain.sh")
    (message,) = job.expect_end("FAILED").splitlines()
    assert "pipeline.sh" in message and job.exit_status() == 2

    site.data.mkdir()
    (site.data / "c4").symlink_to(shared / "data/c4")
    assert run_pipeline(site, "--data_only") == ["tokenize", "shard"]
    site.sbatch("pretrain.sh").expect_end()
    save_dir = site.runs / "full_rank_60m"
    check_finished(save_dir, 2)
    assert saved_settings(save_dir)["options"]["model_config"] == str(prefix / "share/lmsuite/configs/llama_60m.json")
    shutil.rmtree(save_dir)
