"""A resume honours or refuses the first weights and the device that its command names."""

import json
import shutil

import pytest
from support.programs import run
from support.small_run import folder_bytes, metrics


@pytest.fixture(scope="module")
def sources(small, tmp_path_factory):
    """Two stopped runs, a and b, with checkpoints 2 and 4, and an export of each."""
    folder = tmp_path_factory.mktemp("sources")
    for seed, name in enumerate("ab"):
        small.train(folder / name, seed=seed, save_every=2, stop_after=4, status=75)
        run("lm-convert", folder / name, folder / f"{name}-export")
    return folder


def resumes(small, save_dir, **options):
    step = metrics(save_dir)[-1]["update_step"]
    assert "resuming from" in small.train(save_dir, stop_after=step + 1, status=75, **options).stderr
    assert metrics(save_dir)[-1]["update_step"] == step + 1


def settings(save_dir):
    return json.loads((save_dir / "settings.json").read_text())


@pytest.mark.parametrize(("option", "suffix"), [("init_from", ""), ("init_from", "-export"), ("continue_from", "")])
def test_other_first_weights_are_refused_and_the_same_are_known_anywhere(small, sources, tmp_path, option, suffix):
    source, save_dir = shutil.copytree(sources / f"a{suffix}", tmp_path / "source"), tmp_path / "run"
    small.train(save_dir, stop_after=5, status=75, **{option: source})
    before, first = folder_bytes(save_dir), settings(save_dir)["source"]
    other_option = "continue_from" if option == "init_from" else "init_from"
    others = [sources / f"b{suffix}", sources / "a" / "model_2", tmp_path / "nowhere"]
    for changed in [*({option: path} for path in others), {other_option: source}, {}]:
        small.refuse(save_dir, [save_dir, f"began from --{option} {source}", *changed.values()], **changed)
    if option == "continue_from":
        small.refuse(save_dir, ["without --reset_schedule"], continue_from=source, reset_schedule=True)
    assert folder_bytes(save_dir) == before

    moved = source.rename(tmp_path / "moved")
    resumes(small, save_dir, **{option: source})
    resumes(small, save_dir, **{option: moved})
    shutil.rmtree(moved)
    resumes(small, save_dir, **{option: moved})
    assert settings(save_dir)["options"][option] == str(source) and settings(save_dir)["source"] == first


def test_a_source_that_was_trained_further_is_still_the_source(small, sources, tmp_path):
    source, save_dir = shutil.copytree(sources / "a", tmp_path / "source"), tmp_path / "run"
    small.train(save_dir, init_from=source, stop_after=1, status=75)
    resumes(small, source, seed=0)
    resumes(small, save_dir, init_from=source)
    resumes(small, save_dir, init_from=source / "model_4")
    small.refuse(save_dir, ["began from"], init_from=source / "model_5")


def test_a_run_from_random_weights_takes_no_source_even_when_finished(small, sources, tmp_path):
    small.train(tmp_path, num_training_steps=2)
    small.refuse(tmp_path, ["random weights", "leave --init_from out"], num_training_steps=2, init_from=tmp_path)
    small.refuse(tmp_path, ["random weights"], ranks=2, num_training_steps=2, continue_from=sources / "a")


def test_a_rewind_is_refused_but_the_newest_checkpoint_may_be_named(small, sources, tmp_path):
    save_dir = shutil.copytree(sources / "a", tmp_path / "run")
    before = folder_bytes(save_dir)
    small.refuse(save_dir, ["model_4", "model_2", "a new --save_dir"], seed=0, resume_from=save_dir / "model_2")
    assert folder_bytes(save_dir) == before
    for _ in range(2):  # The second job is a requeue of the first, whose checkpoint is gone by then.
        resumes(small, save_dir, seed=0, resume_from=save_dir / "model_4", keep_checkpoints=1)
    resumes(small, save_dir, seed=0, continue_from=save_dir)
    small.refuse(save_dir, ["a new --save_dir"], seed=0, resume_from=save_dir / "model_6")
    assert settings(save_dir)["options"]["continue_from"] is None


def test_a_second_phase_in_place_keeps_the_first_phases_command(small, sources, tmp_path):
    small.train(tmp_path, init_from=sources / "a", stop_after=2, status=75)
    phase = {"data_path": small.validation, "reset_schedule": True}
    small.train(tmp_path, init_from=sources / "a", stop_after=3, status=75, **phase)
    resumes(small, tmp_path, init_from=sources / "a", **phase)
    small.refuse(tmp_path, [sources / "b"], init_from=sources / "b", **phase)


def test_a_record_without_hashes_is_compared_by_its_path(small, sources, tmp_path):
    small.train(tmp_path, init_from=sources / "a", stop_after=1, status=75)
    released = {key: value for key, value in settings(tmp_path).items() if "source" not in key}
    (tmp_path / "settings.json").write_text(json.dumps(released))
    small.refuse(tmp_path, ["began from"], init_from=sources / "b")
    resumes(small, tmp_path, init_from=f"{sources}/b/../a/")


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_run_leaves_its_gpus_only_when_told_to(small, tmp_path, has_checkpoint):
    small.train(tmp_path, stop_after=1, status=75)
    record = settings(tmp_path)
    record["hardware"][-1]["device"] = "cuda (NVIDIA H100 80GB HBM3, 79 GiB)"
    (tmp_path / "settings.json").write_text(json.dumps(record))
    if not has_checkpoint:
        shutil.rmtree(tmp_path / "model_1")
    small.refuse(tmp_path, [tmp_path, "was on GPUs", "--device cpu"], ranks=2)
    small.train(tmp_path, device="cpu", stop_after=2, status=75)
    resumes(small, tmp_path)
