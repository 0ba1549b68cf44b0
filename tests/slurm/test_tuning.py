"""A tuning on a real SLURM: one command carries it through its rounds, and scancel stops it."""

import pytest
from support.programs import FULL, full_only
from support.results import saved_settings
from support.studies import METHODS, check_c4_study, check_tuned, write_c4_study


@pytest.fixture
def site(site):
    site.set(GPU_JOB=["--gres=none", "--cpus-per-task=1"])
    return site


def logs(site):
    return "".join(log.read_text() for log in site.folder.glob("*.log"))


def before_training(site, lines):
    """Each start of a run goes through these lines of shell."""
    site.replace_program("lm-train", f'if [[ $* == *--wall_time* ]]; then\n{lines}\nfi\nexec build/bin/lm-train "$@"')
    site.set(BIN="stand-ins")
    for name in ("lm-sweep", "lm-eval", "lm-convert"):
        (site.folder / "stand-ins" / name).symlink_to(f"../build/bin/{name}")


def test_the_whole_study_on_c4(site, shared):
    methods = list(METHODS)[: 3 if FULL else 1]
    (first_round,) = site.jobs_of("sweep.sh", "--study", write_c4_study(site.folder, shared, methods))
    first_round.wait_for((site.folder / "results/c4/table.tex").exists)
    site.cluster.wait_for_all_jobs()
    check_c4_study(site.folder, site.runs, methods)
    assert logs(site).count(" --array=") >= (2 if FULL else 1) and all(
        (run / "export").is_dir() for run in site.runs.glob("[!.]*")
    )


@full_only
def test_scancel_stops_a_tuning(site, small):
    site.use_datasets_of(small)
    before_training(site, "trap 'exit 75' USR1 TERM; touch waiting; while true; do sleep 0.05; done")
    arguments = ["--tune", "--lrs=0.001,0.01", "--at_once=1"]
    (first_round,) = site.jobs_of("sweep.sh", *arguments)
    first_round.wait_for((site.folder / "waiting").exists)
    again = site.run("sweep.sh", *arguments)
    assert again.stdout.split() == [first_round.number] and "submitted" not in again.stderr
    site.cluster.run("scancel", first_round.number)
    site.cluster.wait_for_all_jobs()
    assert "was cancelled or has failed, so the study stops" in logs(site) and "submitted" not in logs(site)
    assert "--array=0,1%1 " in site.run("sweep.sh", *arguments, "--dry_run").stderr


@full_only
@pytest.mark.parametrize("has_scontrol", [True, False])
def test_a_tuning_outlasts_requeues_and_runs_that_diverge(site, small, has_scontrol):
    site.use_datasets_of(small)
    before_training(site, "[[ $* != *-lr1-* ]] || ! mkdir stopped || exit 75")
    if not has_scontrol:
        site.replace_program("scontrol", "exit 127")
    arguments = ["--tune", "--lrs=1e-10,1,1e30", "--seeds=1,2", "--optimizer=sgd", "--max_bad_updates=1"]
    (first_round,) = site.jobs_of("sweep.sh", *arguments)
    first_round.wait_for((site.folder / "results/small/table.tex").exists)
    assert check_tuned(site.runs, "small") == 1 and "diverged_after" in saved_settings(site.runs / "small-lr1e30-seed1")
    assert logs(site).count("the run has diverged, which the sweep counts") == 1 and "trying again" not in logs(site)
    assert logs(site).count("requeueing this job") == 1 and ("submitting a successor" in logs(site)) != has_scontrol
