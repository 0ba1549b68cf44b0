"""A run that is made longer in place is the run that had that length from the start."""

import re
import shutil

import pytest
from support.programs import FULL, run
from support.results import checkpoint_weights, saved_settings
from support.small_run import folder_bytes, metrics

CONSTANT = {"scheduler": "constant"}
WSD = {"scheduler": "wsd", "cooldown": 3}
GOLORE = CONSTANT | {"optimizer": "golore_adamw", "rank": 4, "update_proj_gap": 2, "rand_ratio": 0.5}
RESTARTS = CONSTANT | {"peft_model": "restart_lora", "rank": 4, "restart_every": 4}


def steps(count):
    return {"num_training_steps": count}


def length_in(option, value):
    return steps(None) | {option: value}


# Each case has the first command, the step at which that stops if it does, and what the second changes.
EXTENSIBLE = {
    "tokens": (CONSTANT | length_in("max_train_tokens", 3000), None, {"max_train_tokens": 5000}),
    "epochs": (CONSTANT | length_in("max_epochs", 0.4), None, {"max_epochs": 1.2}),
    "wsd": (WSD | steps(8), 5, steps(11)),
    "a new cooldown": (WSD | steps(5) | {"cooldown": 0}, None, steps(9) | {"cooldown": 4}),
    "golore": (GOLORE | steps(8), 4, steps(12)),
    "schedule-free": (steps(5) | {"optimizer": "schedule_free_adamw"}, None, steps(9)),
    "whole cycles": (steps(4) | {"cycle_length": 4}, None, steps(8)),
}
if FULL:
    EXTENSIBLE |= {
        "warm-up": (steps(8) | {"warmup_steps": 4}, 5, steps(10)),
        "extra steps": (steps(5), None, {"num_extra_training_steps": 3}),
        "nanogpt": (steps(5) | {"scheduler": "cosine_nanogpt", "lr_decay_iters": 7}, None, steps(9)),
        "relora": (CONSTANT | steps(5) | {"peft_model": "relora", "rank": 4, "relora": 2}, None, steps(9)),
        "restarts": (RESTARTS | steps(4), None, steps(9)),
        "ademamix": (CONSTANT | steps(5) | {"optimizer": "ademamix", "ademamix_alpha_warmup": 7}, None, steps(9)),
        "stable-spam": (CONSTANT | steps(5) | {"optimizer": "stablespam"}, None, steps(9)),
        "float16": (CONSTANT | steps(5) | {"dtype": "float16", "loss_scale_window": 2}, None, steps(9)),
        "sharded": (CONSTANT | steps(5) | {"ranks": 2, "sharding": "full"}, None, steps(9)),
    }


@pytest.mark.parametrize("name", EXTENSIBLE)
def test_an_extended_run_ends_on_the_bits_of_the_longer_one(small, tmp_path, name):
    first, stop, longer = EXTENSIBLE[name]
    small.train(tmp_path / "extended", **first, stop_after=stop, status=75 if stop else 0)
    assert "is extended to" in small.train(tmp_path / "extended", **first | longer).stderr
    small.train(tmp_path / "straight", **first | longer)
    (last,) = (tmp_path / "straight").glob("model_*")
    assert folder_bytes(tmp_path / "extended" / last.name) == folder_bytes(last)
    assert metrics(tmp_path / "extended") == metrics(tmp_path / "straight")


def test_the_records_follow_two_extensions(small, tmp_path):
    save_dir = tmp_path / "run"
    options = CONSTANT | {"val_data_path": small.validation, "eval_every": 4, "save_every": 4, "keep_checkpoints": 3}
    for length in (5, 7, 10):
        small.train(save_dir, **options, **steps(length))
    small.train(tmp_path / "straight", **options, **steps(10))
    former_ends = [line for line in metrics(save_dir) if line not in metrics(tmp_path / "straight")]
    assert [(line["update_step"], "eval_loss" in line) for line in former_ends] == [(5, True), (7, True)]
    assert [line for line in metrics(save_dir) if line not in former_ends] == metrics(tmp_path / "straight")
    assert {path.name for path in save_dir.glob("model_*")} == {"model_7", "model_8", "model_10"}
    settings = saved_settings(save_dir)
    assert settings["last_update"] == settings["options"]["num_training_steps"] == 10
    assert [(entry["update_step"], entry["num_training_steps"]) for entry in settings["extensions"]] == [(5, 5), (7, 7)]
    run("lm-convert", save_dir / "model_7", tmp_path / "export")
    assert f"**{former_ends[1]['eval_perplexity']:.6g}**" in (tmp_path / "export" / "README.md").read_text()

    before = folder_bytes(save_dir)
    small.train(save_dir, **options, **steps(10))
    small.refuse(save_dir, ["--num_training_steps 10, not 7"], **options, **steps(7))
    small.refuse(save_dir, ["--lr 0.003, not 0.001"], **options, **steps(12), lr=1e-3)
    small.refuse(save_dir, ["--cooldown 0, not 2"], **options, **steps(10), cooldown=2)
    assert folder_bytes(save_dir) == before


def test_an_extension_that_left_no_checkpoint_can_be_given_up(small, tmp_path):
    small.train(tmp_path, **CONSTANT, **steps(3))
    before = saved_settings(tmp_path), metrics(tmp_path)
    small.train(tmp_path, **CONSTANT, **steps(6))
    shutil.rmtree(tmp_path / "model_6")
    small.train(tmp_path, **CONSTANT, **steps(3))
    assert (saved_settings(tmp_path), metrics(tmp_path)) == before


@pytest.mark.parametrize(
    ("options", "step", "cause"),
    [({}, 4, "--scheduler"), (WSD, 7, "cooldown"), (GOLORE, 5, "--rand_ratio"), (RESTARTS, 5, "restart")],
)
def test_a_step_that_depends_on_the_length_is_refused_and_the_remedy_is_exact(small, tmp_path, options, step, cause):
    save_dir = tmp_path / "run"
    small.train(save_dir, **options, **steps(8), save_every=1)
    before, branch = folder_bytes(save_dir), save_dir / f"model_{step - 1}"
    saying = ["--num_training_steps 8, not 11", f"step {step} depends", cause, "--continue_from", f"{branch} "]
    small.refuse(save_dir, saying, **options, **steps(11))
    assert folder_bytes(save_dir) == before
    small.train(tmp_path / "branch", **options, **steps(11), continue_from=branch)
    small.train(tmp_path / "straight", **options, **steps(11))
    found, expected = (checkpoint_weights(tmp_path / name, 11) for name in ("branch", "straight"))
    assert all((found[name] == expected[name]).all() for name in expected)


def test_a_continued_run_is_extended_on_its_own_schedule(small, tmp_path):
    small.train(tmp_path / "parent", **steps(4))
    options = WSD | {"continue_from": tmp_path / "parent", "reset_schedule": True}
    small.train(tmp_path / "extended", **options, **steps(10), stop_after=7, status=75)
    for name in ("extended", "straight"):
        small.train(tmp_path / name, **options, **steps(12))
    assert folder_bytes(tmp_path / "extended" / "model_12") == folder_bytes(tmp_path / "straight" / "model_12")
    assert "earlier" not in small.refuse(tmp_path / "straight", ["cooldown"], ranks=2, **options, **steps(13))


def test_the_log_gives_both_sides_of_a_jump(small, tmp_path):
    def jumps(name, step, **changes):
        log = small.train(tmp_path / name, optimizer="muon", continue_from=parent / f"model_{step}", **changes).stderr
        return re.findall(rf"learning rate(.*) jumps from (\S+) at step {step} to (\S+) at step {step + 1}\n", log)

    parent = tmp_path / "parent"
    small.train(parent, optimizer="muon", **steps(5), save_every=1)
    found = jumps("longer", 5, **steps(7))
    last, first = metrics(parent)[-1]["lr"], metrics(tmp_path / "longer")[0]["lr"]
    scales = {"": 1, " of --muon_lr": 0.02 / 3e-3}
    assert found == [(name, f"{last * scale:.4g}", f"{first * scale:.4g}") for name, scale in scales.items()]
    assert jumps("unchanged", 1, **steps(5)) == []
    assert jumps("other", 3, **steps(5), **CONSTANT, muon_lr=0.04) == [(" of --muon_lr", "0.02", "0.04")]
