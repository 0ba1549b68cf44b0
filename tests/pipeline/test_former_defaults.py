"""A stored run keeps the defaults and the recipe that it began with."""

import json
import shutil

import pytest
from support.programs import ROOT, refused, run
from support.results import reseal, resolved_options, saved_settings

SAMPLES = ROOT / "tests" / "samples"
# What the first release's --print_options gave: all options of a plain command, and how other commands differed.
RELEASED = json.loads((SAMPLES / "defaults-v1.json").read_text())
DATA = ["--data_path", SAMPLES / "dataset-v1" / "train.h5"]
TINY = ["--model_config", SAMPLES / "run-v1" / "model_2" / "config.json", "--max_length", 8, "--total_batch_size", 2]
SHORT = [*DATA, *TINY, "--num_training_steps", 4, "--warmup_steps", 1, "--threads", 1]
RECIPE = ["--recipe", "relora_warm_start_250m"]  # It did not clip in version 1.


def settings_of(save_dir, step):
    return json.loads((save_dir / f"model_{step}" / "training_state.json").read_text())["settings"]


@pytest.fixture
def released_run(tmp_path):
    """The first release began it with RECIPE and SHORT, and stopped it after update 2."""
    return shutil.copytree(SAMPLES / "run-v1-recipe", tmp_path / "run")


def test_every_command_means_for_a_stored_run_what_it_meant_in_its_release():
    for words, own in RELEASED["commands"].items():
        options = resolved_options(*words.split(), "--save_dir", SAMPLES / "run-v1")
        expected = RELEASED["plain"] | own
        if expected["max_epochs"]:
            expected["num_training_steps"] = None  # That release printed the default, which such a run does not use.
        assert {name: options[name] for name in expected} == expected, words


def test_the_unchanged_command_resumes_with_the_former_value(released_run):
    for stop, status in ((3, 75), (4, 0)):
        log = run("lm-train", *RECIPE, *SHORT, "--save_dir", released_run, "--stop_after", stop, status=status).stderr
        assert "resuming from" in log and "keeps that release's defaults" in log
        assert settings_of(released_run, stop)["grad_clipping"] == 0
    assert saved_settings(released_run)["options"]["grad_clipping"] == 0


def test_all_ranks_take_the_former_value_also_of_a_recipe_that_is_given_by_its_path(released_run):
    path = ROOT / "configs" / "recipes" / f"{RECIPE[1]}.json"
    run("lm-train", "--recipe", path, *SHORT, "--save_dir", released_run, ranks=2)
    assert settings_of(released_run, 4)["grad_clipping"] == 0


def test_a_changed_command_is_still_refused(released_run, tmp_path):
    edited = json.loads((ROOT / "configs" / "recipes" / f"{RECIPE[1]}.json").read_text())
    edited["options"] |= {"grad_clipping": 0.5, "layout": "pad"}
    (tmp_path / f"{RECIPE[1]}.json").write_text(json.dumps(edited))
    for words, saying in [
        ([*RECIPE, "--grad_clipping", 1], "--grad_clipping 0.0, not 1.0"),
        (["--recipe", tmp_path / f"{RECIPE[1]}.json"], "--grad_clipping 0.0, not 0.5"),
        (["--recipe", "full_rank_60m"], "--lr 0.0005, not 0.001"),
        ([], "--lr 0.0005, not 0.0001"),
    ]:
        refused("lm-train", *words, *SHORT, "--save_dir", released_run, saying=[saying])


def test_a_new_run_takes_the_new_value_and_notices_a_dropped_flag(released_run, tmp_path):
    run("lm-train", *RECIPE, *SHORT, "--continue_from", released_run, "--save_dir", tmp_path / "continued")
    assert settings_of(tmp_path / "continued", 4)["grad_clipping"] == 1
    new = [*RECIPE, *SHORT, "--save_dir", tmp_path / "new"]
    run("lm-train", *new, "--grad_clipping", 0, "--stop_after", 1, status=75)
    refused("lm-train", *new, saying=["--grad_clipping 0.0, not 1.0"])


def test_an_option_that_is_newer_than_the_checkpoint_cannot_be_changed(tmp_path):
    save_dir = shutil.copytree(SAMPLES / "run-v1", tmp_path / "run")
    reseal(save_dir / "model_2", settings={k: v for k, v in settings_of(save_dir, 2).items() if k != "density"})
    words = ["--config", save_dir / "settings.json", *DATA, *TINY, "--save_dir", save_dir]
    refused("lm-train", *words, "--density", 0.5, saying=["--density 1.0, not 0.5"])
    run("lm-train", *words, "--density", 1)
